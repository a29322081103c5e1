"""Sets up the native lane over a transport, and sees out those of its waits that last."""

import ctypes
import functools
import mmap
from typing import Any

from mpi4py import MPI

from mpicoll._core import engine
from mpicoll._transport.base import Cube, HostTransport
from mpicoll._transport.shm import ShmTransport
from mpicoll._transport.steps import Steps, Waiting
from mpicoll._transport.topology import Topology
from mpicoll._transport.two_level import TwoLevelTransport
from mpicoll._transport.wire import CHUNK, Wire

_MESSAGES = ("send", "recv", "sendrecv")
_CALLS = (
    *("barrier", "allreduce", "reduce", "scan", "reduce_scatter"),
    *("broadcast", "scatter", "allgather", "gather", "alltoall"),
    *("argmax", "argmin", *_MESSAGES),
)
_FUNCTIONS = ("Isend", "Irecv", "Improbe", "Get_count", "Imrecv", "Test", "Cancel")
_NODE, _JOB, _MAIL, _NODES, _TRANSFER = range(5)  # What the lane can wait for.


def in_collective(lane: engine.Lane) -> bool:
    return lane.serving not in (None, *_MESSAGES)


class LaneOver:
    """``arguments`` are those of ``engine.Lane`` after its node."""

    def __init__(
        self, host: HostTransport, wire: Wire, topology: Topology, *arguments: Any
    ) -> None:
        nodes, self._peers = topology.nodes, list[int]()
        if isinstance(host, ShmTransport):
            self._local = host
        elif isinstance(host, TwoLevelTransport):
            self._local = host.local
        else:  # Each rank is a node by itself.
            nodes, alone = [[rank] for rank in range(host.size)], Topology([0], 0, topology.crowded)
            self._local = ShmTransport(mmap.mmap(-1, ShmTransport.bytes_needed(alone)), alone)
        self.lane = engine.Lane(self._local.node, *arguments)
        self.calls = _CALLS if host is self._local or _addresses() else ()
        if self.calls and host is not self._local:
            self._connect(wire, nodes, host.rank)

    def steps(self, awaiting: int) -> Steps[None]:
        if awaiting == _NODE:
            yield from self._local.arrival()
        elif awaiting == _JOB:
            yield from self._local.transfer()
        elif awaiting == _MAIL:
            yield from self._local.transfer(self.lane.correspondents)
        else:
            waiting = Waiting(self.lane.correspondents() or self._peers, awaiting == _TRANSFER)
            while not self.lane.poll(waiting.moving):
                yield waiting

    def _connect(self, wire: Wire, nodes: list[list[int]], rank: int) -> None:
        """A rank works with those that have its place on their nodes, if all nodes are alike."""
        even = len(set(map(len, nodes))) == 1
        likes = [node[self._local.rank if even else 0] for node in nodes]
        index = next(index for index, node in enumerate(nodes) if rank in node)
        cube = Cube(index, len(nodes))
        host, guest = (-1 if other is None else likes[other] for other in (cube.host, cube.guest))
        partners = [(likes[other], other > index) for other in cube.partners]
        heard = [host] if host >= 0 else [guest, *(peer for peer, _ in partners)]
        self._peers = [peer for peer in heard if peer >= 0]
        tags = wire.meet_tag, wire.data_tag, wire.envelope_tag
        self.lane.connect(
            _addresses(),
            (wire.comm.handle, MPI.BYTE.handle, CHUNK),
            (*tags, wire.lane_tags[0], len(wire.lane_tags)),
            (host, guest, partners),
            *(rank, nodes, wire.strays, wire.recalls.owed, wire.recalls.check),
        )


@functools.cache
def _addresses() -> list[int | None]:
    """Of the functions that mpi4py itself calls: a preloaded profiler's, or its library's."""
    libraries = ctypes.CDLL(None), ctypes.CDLL(MPI.__file__)
    found: list[Any] = [
        getattr(libraries[0], f"MPI_{name}", None) or getattr(libraries[1], f"MPI_{name}", None)
        for name in _FUNCTIONS
    ]
    return [ctypes.cast(each, ctypes.c_void_p).value for each in found] if all(found) else []
