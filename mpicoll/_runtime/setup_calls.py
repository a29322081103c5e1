"""The calls that set-up makes on an MPI communicator, before mpicoll has one of its own."""

import pickle
import secrets
from typing import Any, NamedTuple

import numpy as np

from mpicoll._launch.mpi import MPI
from mpicoll._schedule.topology import Topology

Terms = tuple[int, int, int]  # Of an offer: the two numbers that name a board, and a spare's id.

_OPS = {"min": MPI.MIN, "max": MPI.MAX}


class SetupCalls:
    """They have the names and meanings of a communicator's.

    mpi4py's own calls for objects will not do, since a program may have replaced ``MPI.pickle``.
    """

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm, self.rank, self.size = comm, comm.Get_rank(), comm.Get_size()

    def allreduce(self, x: Any, op: str) -> Any:
        total = np.array(x)
        self._comm.Allreduce(MPI.IN_PLACE, total, _OPS[op])
        return total[()]

    def gather_object(self, obj: Any) -> Any:
        data, lengths = pickle.dumps(obj), np.zeros(self.size, int)
        self._comm.Gather(np.array(len(data)), lengths)
        joined = np.empty(lengths.sum(), np.uint8)
        self._comm.Gatherv([data, MPI.BYTE], [joined, lengths, MPI.BYTE])
        if self.rank:
            return None
        return [pickle.loads(piece.data) for piece in np.split(joined, lengths.cumsum()[:-1])]

    def broadcast_object(self, obj: Any, *, root: int = 0) -> Any:
        data = pickle.dumps(obj) if self.rank == root else b""
        self._comm.Bcast(length := np.array(len(data)), root)
        self._comm.Bcast([room := bytearray(data or int(length)), MPI.BYTE], root)
        return pickle.loads(room)

    def send_object(self, obj: Any, dest: int) -> None:
        self._comm.Send([pickle.dumps(obj), MPI.BYTE], dest)

    def recv_object(self, source: int) -> Any:
        message = self._comm.Mprobe(source, status=(status := MPI.Status()))
        message.Recv([data := bytearray(status.count), MPI.BYTE])
        return pickle.loads(data)


class Setup(NamedTuple):
    """What the ranks of a new communicator have settled."""

    id: int
    board: tuple[int, int]  # That of this node's first rank.
    same_spare: bool
    progresses: bool  # On every rank, started calls go on while it is in calls of MPI's.


def agree_on_setup(
    comm: MPI.Intracomm, topology: Topology, terms: Terms, progresses: bool = True
) -> Setup:
    """Collective: one reduction, of two words for each node."""
    words, at = np.zeros(4 + 2 * len(topology.nodes), np.uint64), 4 + 2 * topology.node
    id = 0 if topology.rank else secrets.randbits(64)
    words[:4] = id, terms[2], terms[2] ^ (2**64 - 1), not progresses
    if not topology.local_rank:
        words[at : at + 2] = terms[:2]
    comm.Allreduce(MPI.IN_PLACE, words, MPI.BOR)
    id, ones, zeros, stalling = words[:4].tolist()
    return Setup(id, tuple(words[at : at + 2].tolist()), not ones & zeros, not stalling)
