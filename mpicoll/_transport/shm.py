"""The transport within a node: Python starts the engine's meetings and jobs, and polls them."""

import mmap
from collections.abc import Callable, Sequence

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._core import engine
from mpicoll._transport.base import HostTransport, Merge, Parts
from mpicoll._transport.fold import Fold
from mpicoll._transport.steps import Steps, Waiting
from mpicoll._transport.topology import Topology, ring_bytes

# The most ranks that one rank polls. On a larger node they meet in groups of this size.
GROUP = 16
# A long swap leaves the rings if direct reads are quicker with their time multiplied by this.
# Tests change it to force either way.
DIRECT_HANDICAP = 1.0

_ADVANCED = 1


class ShmTransport(HostTransport):
    """Its ranks are the local ranks of one node."""

    name = "shm"

    def __init__(self, memory: mmap.mmap, topology: Topology) -> None:
        self.rank, self.size = topology.local_rank, len(topology.local)
        self.node = engine.Node(
            memory, self.rank, self.size, ring_bytes(), GROUP, topology.crowded, DIRECT_HANDICAP
        )
        self._members = topology.local
        self._peers = [rank for local, rank in enumerate(topology.local) if local != self.rank]

    @staticmethod
    def bytes_needed(topology: Topology) -> int:
        return engine.segment_bytes(len(topology.local), ring_bytes())

    def arrival(self) -> Steps[None]:
        """Waits until all ranks are at the meeting that this one has come to."""
        node = self.node
        absent = None
        while not node.arrived(False):
            if absent != (absent := node.absent()):
                waiting = Waiting([self._members[rank] for rank in absent], moving=False)
            yield waiting

    def transfer(self, peers: Callable[[], list[int]] | None = None) -> Steps[None]:
        """Finishes the job that has been planned, which needs all ranks or only ``peers()``."""
        waiting = None
        while state := self.node.advance():
            if waiting is None or state == _ADVANCED:
                waiting = Waiting(peers() if peers else self._peers)
            yield waiting

    def meet(self, digest: int, body: bytes, merge: Merge) -> Steps[bytes | None]:
        self.node.arrive(digest, body)
        if not self.node.arrived(True):
            yield from self.arrival()
        bodies = self.node.bodies()
        if bodies is None:
            return None
        if int in map(type, bodies):
            spilled = {
                rank: [
                    np.frombuffer(body, np.uint8) if rank == self.rank else np.empty(n, np.uint8)
                ]
                for rank, n in enumerate(bodies)
                if isinstance(n, int)
            }
            yield from self.allgather(None, [spilled.get(rank, []) for rank in range(self.size)])
            for rank, (array,) in spilled.items():
                bodies[rank] = array.tobytes()
        return merge(bodies)

    def exchange(self, sends: Parts, recvs: Parts) -> Steps[None]:
        self.node.move(sends, recvs, False)
        yield from self.transfer()

    def broadcast(self, parts: Sequence[Array], root: int) -> Steps[None]:
        legs = {root: parts}
        self.node.move(*((legs, {}) if root == self.rank else ({}, legs)), True)
        yield from self.transfer()

    def allgather(
        self, mine: Sequence[Array] | None, into: Sequence[Sequence[Array]]
    ) -> Steps[None]:
        recvs = dict(enumerate(into))
        self.node.move({self.rank: recvs.pop(self.rank) if mine is None else mine}, recvs, True)
        yield from self.transfer()

    def reduce(self, fold: Fold, x: Array, out: Array | None, root: int | None) -> Steps[None]:
        if fold.kernel is None:
            yield from super().reduce(fold, x, out, root)
        else:
            self.node.reduce(fold.kernel, x, out, -1 if root is None else root)
            yield from self.transfer()

    def reduce_scatter(self, fold: Fold, pieces: Sequence[Array], out: Array) -> Steps[None]:
        if fold.kernel is None:
            yield from super().reduce_scatter(fold, pieces, out)
        else:
            self.node.reduce_scatter(fold.kernel, pieces, out)
            yield from self.transfer()

    def scan(self, fold: Fold, x: Array, out: Array, exclusive: bool) -> Steps[None]:
        if fold.kernel is None:
            yield from super().scan(fold, x, out, exclusive)
        else:
            self.node.scan(fold.kernel, x, out, exclusive)
            yield from self.transfer()
