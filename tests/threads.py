"""Ranks as threads of one process, on the real planners and executor but without MPI.

This is how ThreadSanitizer can see both ends of the shared-memory protocol, and how a node of 128
ranks fits on a small machine.
"""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor

from mpicoll._algorithms import select
from mpicoll._api.methods import OwnCalls
from mpicoll._core import _process, engine
from mpicoll._schedule import ops, values
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.topology import Topology

TIMEOUT = 120


class Rank(OwnCalls):
    """It makes calls that succeed, and is its own state, with only the hooks that those need."""

    def __init__(self, process, topology, id):
        self.rank, self.size, self.topology, self.process = (
            topology.rank,
            topology.size,
            topology,
            process,
        )
        self.table = select.Table(topology)
        native = topology.native(range(topology.size), select.WIDEST_BOARD)
        self.context = engine.Context(*process[:2], native, id, engine.PlanCache(), 0, None)
        self.context.timeout, self.began = math.inf, time.monotonic()
        super().__init__(self, self.context)
        self.start = OwnCalls(self, self.context, starts=True)

    def plan(self, call, _):
        plan = Plan.of(call, self.table, True)
        self.instructions = len(plan.instructions)
        return plan.compile()

    def watch(self, call, _):
        if time.monotonic() - self.began > TIMEOUT:
            raise TimeoutError(f"rank {self.rank} is stuck in {call.holdup()}")

    def break_off(self, call, error):
        pass


class Node:
    def __init__(self, size, domains=(), one_mapping=True):
        """ThreadSanitizer needs `one_mapping`, so that a byte has the same address on all ranks."""
        fd = _process.memory_file()
        shared = engine.SharedFile(fd)
        self.processes, self._domains, self._ids = [], domains, iter(range(1, 1000))
        for rank in range(size):
            file = shared if one_mapping else engine.SharedFile(fd)
            runtime = engine.runtime(
                True, values.adapt, ops.op_name, lambda f: values.decode_form(f).native()
            )
            self.processes.append(
                (runtime, engine.endpoint(rank, range(size), file, None, True), file)
            )
        os.close(fd)

    def communicator(self):
        size, id, (runtime, endpoint, _) = len(self.processes), next(self._ids), self.processes[0]
        board = runtime.expect_group(endpoint)
        ranks = [
            Rank(process, Topology([0] * size, rank, self._domains), id)
            for rank, process in enumerate(self.processes)
        ]
        for rank in ranks:
            rank.context.open(board)
        runtime.stop_expecting(endpoint, 0)
        return ranks

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for runtime, _, _ in self.processes:
            runtime.stop()


def run(ranks, work):
    """Gives `work(rank)` for each, and closes their communicator."""
    with ThreadPoolExecutor(len(ranks)) as pool:

        def play(rank):
            try:
                return work(rank)
            finally:
                rank.context.close()

        return list(pool.map(play, ranks))
