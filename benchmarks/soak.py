"""A seeded stress test: many calls of every kind, with every result verified.

    mpiexec -n 5 python benchmarks/soak.py --calls 1000000

It mixes collectives, sizes, dtypes, memory layouts, sub-communicators, non-blocking calls,
deliberate mistakes and delays. It fails on a wrong value, a hang, or growth in memory, descriptors
or threads. The same seed and number of ranks make the same calls. MPICOLL_TRANSPORT and the other
variables apply as usual.
"""

import argparse
import contextlib
import ctypes
import faulthandler
import importlib
import os
import sys
import time
from collections import Counter
from random import Random
from typing import NamedTuple

import numpy as np
from soak_calls import Call, Draw

import mpicoll
from mpicoll._tools.bench import MiB, memory, units

GROUPS = 4  # the world, and up to three communicators split from it or from each other
MOST_PENDING = 6
CHECKPOINTS = 20
M_ARENA_MAX = -8  # from glibc's malloc.h
WARM_UP = 0.25  # the share of the run in which caches and buffers may still grow


class Usage(NamedTuple):
    private_memory: int
    shared_memory: int
    descriptors: int
    threads: int

    @classmethod
    def now(cls) -> "Usage":
        memory.release_free_memory()
        return cls(
            memory.resident("RssAnon"),
            memory.resident("RssShmem"),
            len(os.listdir("/proc/self/fd")),
            len(os.listdir("/proc/self/task")),
        )

    def __str__(self) -> str:
        return (
            f"{units.spell_bytes(self.private_memory)} private, "
            f"{units.spell_bytes(self.shared_memory)} shared, "
            f"{self.descriptors} descriptors, {self.threads} threads"
        )


#: Shared buffers are bounded, but become resident only as rare large calls reach into them.
#: The pool for started calls gains a thread when more communicators than ever need one at once.
ALLOWED_GROWTH = Usage(16 * MiB, shared_memory=64 * MiB, descriptors=0, threads=GROUPS)


class Soak:
    def __init__(self, world: mpicoll.Communicator, seed: int, largest: int, wraps: bool) -> None:
        self.world = world
        self.wrapped = mpicoll.wrap(world.mpi.Dup()) if wraps else None
        self.largest = largest
        self.plan = Random(seed)  # the same draws on all ranks
        self.whim = Random(f"{seed} {world.rank}")  # what ranks need not agree on
        self.groups: list[mpicoll.Communicator | None] = [world] + [None] * (GROUPS - 1)
        self.colors = [0] * GROUPS
        self.pending: list[tuple[Call, mpicoll.Handle]] = []
        self.counts: Counter[str] = Counter()

    def warm_up(self) -> None:
        """Makes what is made on first use, so that a late first use does not look like a leak."""
        world = self.world
        with world.split(world.node_rank) as node:
            node.start.allreduce(node.shared_empty(MiB, "u1")).wait()
        pending = world.start.recv(world.rank)  # The thread that advances started calls.
        world.send(0, world.rank)
        pending.wait()
        for shift in range(1, world.size):  # MPI's connections
            dest, source = (world.rank + shift) % world.size, (world.rank - shift) % world.size
            world.sendrecv(bytes(MiB), dest, source)
        world.alltoall(np.zeros(world.size * MiB, "u1"))  # The watch over MPI's collectives.

    def step(self, number: int) -> None:
        slot = self.plan.choice([0, self.plan.randrange(GROUPS)])
        seed = self.plan.getrandbits(64)
        if self.plan.random() < 0.004:
            self.regroup(self.plan.randrange(1, GROUPS), slot, Random(seed))
        if self.whim.random() < 0.004:  # from within a wait's spinning to well into its sleep
            time.sleep(10 ** self.whim.uniform(-5, -2))
        if self.wrapped and self.plan.random() < 0.3:
            self.counts["wrapped"] += 1
            draw = Draw(self.world, Random(seed), self.whim, self.largest)
            importlib.import_module("soak_wrapped").run(self.wrapped, draw)  # It imports MPI.
        elif comm := self.groups[slot]:
            call = Draw(comm, Random(seed + self.colors[slot]), self.whim, self.largest).call()
            call.where = f"call {number}, as rank {comm.rank} of {comm.size}"
            self.counts[call.kind] += 1
            if call.startable and self.whim.random() < 0.25:
                self.counts["non-blocking"] += 1
                self.pending.append((call, call.start(comm)))
            else:
                call.run(comm)
        while self.pending and (len(self.pending) > MOST_PENDING or self.whim.random() < 0.3):
            self.finish_one()

    def finish_one(self) -> None:
        index = self.whim.randrange(len(self.pending))
        if self.whim.random() < 0.3:
            index = mpicoll.wait_any([handle for _, handle in self.pending])
        call, handle = self.pending.pop(index)
        call.check(handle.wait)

    def regroup(self, slot: int, parent: int, rng: Random) -> None:
        """Replaces one sub-communicator with a split of another, which leaves some ranks out."""
        new, color = None, None
        if comm := self.groups[parent]:
            colors = rng.choices([0, 1, None], [6, 3, 1], k=comm.size)
            keys = [rng.randrange(3) for _ in colors]
            color = colors[comm.rank]
            new = comm.split(color, keys[comm.rank])
            members = [rank for rank in range(comm.size) if colors[rank] == color]
            members.sort(key=keys.__getitem__)
            expected = None if color is None else (members.index(comm.rank), len(members))
            if (new and (new.rank, new.size)) != expected:
                raise AssertionError(f"split of colors {colors} and keys {keys} gave {new}")
            self.counts["split"] += 1
        self.close(slot)
        self.groups[slot], self.colors[slot] = new, 2 * self.colors[parent] % 1024 + (color or 0)

    def close(self, slot: int) -> None:
        while self.pending:
            self.finish_one()
        if comm := self.groups[slot]:
            comm.close()
        self.groups[slot] = None

    def rest(self) -> Usage:
        """Returns to the state at the start, in which usage can be compared."""
        for slot in range(1, GROUPS):
            self.close(slot)
        self.world.barrier()
        return Usage.now()


def growth(before: Usage, after: Usage) -> list[str]:
    return [
        f"{name.replace('_', ' ')} grew from {old:,} to {new:,}"
        for name, old, new, allowed in zip(
            Usage._fields, before, after, ALLOWED_GROWTH, strict=True
        )
        if new - old > allowed
    ]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--calls", type=int, default=200_000, help="default: 200000")
    add("--seed", type=int, default=0)
    add("--largest", default="8MiB", help="the size of the rare largest arrays (default: 8MiB)")
    add("--timeout", type=float, default=120, help="seconds that count as a hang (default: 120)")
    add("--wrapped", action="store_true", help="mix in calls of a wrapped mpi4py communicator")
    args = parser.parse_args()
    if args.calls < CHECKPOINTS or not args.timeout > 0:
        parser.error(f"--calls must be at least {CHECKPOINTS}, and --timeout above 0")
    try:
        args.largest = units.parse_bytes(args.largest)
    except ValueError as error:
        parser.error(f"--largest: {error}")
    return args


def main() -> None:
    args = parse()
    # glibc does not trim the top of another thread's heap, which would look like a leak.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    with mpicoll.init(timeout=args.timeout) as world:
        soak = Soak(world, args.seed, args.largest, args.wrapped)
        soak.warm_up()
        began = time.monotonic()
        history = []
        for part in range(CHECKPOINTS):
            first, last = (args.calls * each // CHECKPOINTS for each in (part, part + 1))
            for number in range(first, last):
                if (number - first) % 100 == 0:  # for a hang that mpicoll's own deadline misses
                    faulthandler.dump_traceback_later(2 * args.timeout, exit=True)
                soak.step(number)
            history.append(soak.rest())
            most = Usage(*map(max, zip(*world.allgather_object(history[-1]), strict=True)))
            world.print(f"{last:>9,} calls {time.monotonic() - began:7.1f} s  {most}")
        faulthandler.cancel_dump_traceback_later()

        warm = Usage(*map(max, zip(*history[: int(WARM_UP * CHECKPOINTS)], strict=True)))
        leaks = [f"rank {world.rank}: {text}" for text in growth(warm, history[-1])]
        leaks = [leak for each in world.allgather_object(leaks) for leak in each]
        counts = sorted(soak.counts.items())
        world.print("On rank 0:", ", ".join(f"{kind} {count:,}" for kind, count in counts))
        if not leaks:
            world.print(f"Passed: {args.calls:,} calls on {world.size} rank(s), seed {args.seed}.")
    if leaks and world.rank == 0:
        sys.exit("\n".join(leaks))


if __name__ == "__main__":
    main()
