"""Bytes and arrays as MPI point-to-point messages, none of which ever blocks."""

import contextlib
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from mpicoll._base.arrays import Array
from mpicoll._core import engine
from mpicoll._transport.base import batches
from mpicoll._transport.recalls import Recalls
from mpicoll._transport.steps import Steps, Waiting

CHUNK = 4 << 20  # Bytes in one message, far below the limit of MPIs without large counts.
# What may be in flight in each direction. Only bytes that had to be packed count.
_WINDOW_BYTES, _WINDOW_MESSAGES = 12 << 20, 32
_POLLS, _POLLS_IF_CROWDED = 64, 4  # Tests of a request before the wait loop gets a turn.

_RECALLED = (
    "its data under way, and may have changed it since, so what has arrived cannot be trusted\n"
    "The communicator is now closed."
)

# Requests of abandoned calls. MPI may still touch their buffers, which the requests keep alive.
_abandoned: list[Any] = []

# A rank of the MPI communicator, and what goes to it or comes from it.
Leg = tuple[int, Sequence[Array]]


class Wire:
    """A private MPI communicator, and the tags of its kinds of traffic.

    MPI recycles communicators, and with them messages that nobody received. So the tags depend on
    ``salt``, which differs from one communicator to the next.
    """

    def __init__(self, comm: MPI.Intracomm, salt: int, crowded: bool) -> None:
        self.comm = comm
        tags = range(salt % 4096 * 4, 4096 * 4)
        self.meet_tag, self.data_tag, self.envelope_tag, recall_tag = tags[:4]
        self.recalls = Recalls(comm, recall_tag, _RECALLED)
        spare = range(tags.stop, MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767)
        self.spare_tags, self.lane_tags = spare[::2], spare[1::2]
        # Letters that the lane has taken from MPI and could not use, each with its source.
        self.strays: list[tuple[int, bytes]] = []
        self._status = MPI.Status()
        self._polls = range(_POLLS_IF_CROWDED if crowded else _POLLS)
        self._taking: tuple[MPI.Request, bytearray] | None = None

    def take(self, peer: int) -> bytes | None:
        """The peer's next message of a meeting, if it comes soon."""
        if self._taking is None:
            probe, tag, status = self.comm.Improbe, self.meet_tag, self._status
            for _ in self._polls:
                if (message := probe(peer, tag, status)) is not None:
                    break
            else:
                return None
            buffer = bytearray(status.Get_count())
            self._taking = message.Irecv(buffer), buffer
        request, buffer = self._taking
        if not request.Test():
            return None
        self._taking = None
        return bytes(buffer)

    def transfer(
        self, sends: Sequence[Leg], recvs: Sequence[Leg], tag: int, matched: bool = True
    ) -> Steps[None]:
        """Works through both lists in order, with a bounded amount in flight.

        This cannot deadlock if one order of all the ranks' legs agrees with each of the lists.
        Unless the peers are known to have ``matched`` the call, other work gets its turn at once.
        """
        polls = self._polls if matched else range(1)
        if len(sends) + len(recvs) <= _WINDOW_MESSAGES and all(
            map(_is_one_message, [*sends, *recvs])
        ):
            return self._transfer_at_once(sends, recvs, tag, polls)
        return self._transfer_in_turn(sends, recvs, tag, polls)

    def _transfer_at_once(
        self, sends: Sequence[Leg], recvs: Sequence[Leg], tag: int, polls: range
    ) -> Steps[None]:
        incoming = [self.comm.Irecv(_message(parts[0]), peer, tag) for peer, parts in recvs]
        requests = incoming + [
            self.comm.Isend(_message(parts[0]), peer, tag) for peer, parts in sends
        ]
        test, waiting = MPI.Request.Testall, None
        try:
            while True:
                for _ in polls:
                    if test(requests):
                        self.recalls.check(peer for peer, _ in recvs)
                        return
                waiting = waiting or Waiting([peer for peer, _ in (*recvs, *sends)])
                yield waiting
        except BaseException:
            for request in filter(None, incoming):
                request.Cancel()
            abandon(requests)
            self.recalls.owed.update(peer for peer, _ in sends)
            raise

    def _transfer_in_turn(
        self, sends: Sequence[Leg], recvs: Sequence[Leg], tag: int, polls: range
    ) -> Steps[None]:
        outgoing = _Flow(self.comm.Isend, sends, tag, False)
        flows = [_Flow(self.comm.Irecv, recvs, tag, True), outgoing]
        waiting = None
        try:
            while flows := [flow for flow in flows if flow.pending or flow.posted]:
                for _ in polls:
                    if any([flow.advance() for flow in flows]):  # noqa: C419 - all must advance
                        waiting = None
                        break
                else:
                    waiting = waiting or Waiting([leg[0] for f in flows for leg in f.posted])
                    yield waiting
        finally:
            for flow in flows:
                flow.abandon()
            self.recalls.owed.update(leg[0] for leg in outgoing.posted)
        self.recalls.check(peer for peer, _ in recvs)


def complete(requests: list[MPI.Request], peers: Sequence[int], moving: bool = True) -> Steps[None]:
    waiting = Waiting(peers, moving)
    try:
        while not MPI.Request.Testall(requests):
            yield waiting
    except BaseException:
        abandon(requests)
        raise


def free(comm: MPI.Comm) -> None:
    """Frees a communicator, unless it holds a message that nobody received, as MPICH demands."""
    with contextlib.suppress(MPI.Exception):  # One can still arrive in between.
        if comm and not comm.Iprobe():
            comm.Free()


def abandon(requests: Iterable[object]) -> None:
    _abandoned.extend(request for request in requests if request)


def _is_one_message(leg: Leg) -> bool:
    parts = leg[1]
    return len(parts) == 1 and 0 < parts[0].nbytes <= CHUNK and parts[0].flags.c_contiguous


def _message(array: Array) -> tuple[Array, MPI.Datatype]:
    """Not every dtype supports the buffer protocol."""
    numeric = array.dtype.char in "?bBhHiIlLqQefdFD"
    return array if numeric else array.reshape(-1).view(np.uint8), MPI.BYTE


class _Flow:
    """The messages of one direction. A contiguous array goes as it is; the rest are packed."""

    def __init__(self, post: Any, legs: Iterable[Leg], tag: int, incoming: bool) -> None:
        self._post, self._tag, self._incoming = post, tag, incoming
        self.pending: deque[tuple[int, Sequence[Array], int]] = deque()
        self.posted: deque[tuple[int, MPI.Request, Sequence[Array] | None, Array]] = deque()
        self._bytes = 0
        for peer, parts in legs:
            nbytes = sum([part.nbytes for part in parts])
            if nbytes > CHUNK:
                for batch in batches(parts, CHUNK):
                    if nbytes := sum(part.nbytes for part in batch):
                        self.pending.append((peer, batch, nbytes))
            elif nbytes:
                self.pending.append((peer, parts, nbytes))

    def advance(self) -> bool:
        """Posts what the window allows, and tells whether the oldest message has completed."""
        while self.pending and self._bytes < _WINDOW_BYTES and len(self.posted) < _WINDOW_MESSAGES:
            peer, parts, nbytes = self.pending.popleft()
            direct = len(parts) == 1 and parts[0].flags.c_contiguous
            buffer = parts[0] if direct else np.empty(nbytes, np.uint8)
            if not direct and not self._incoming:
                engine.pack(parts, buffer)
            request = self._post(_message(buffer), peer, self._tag)
            self.posted.append((peer, request, None if direct else parts, buffer))
            self._bytes += 0 if direct else nbytes
        if not self.posted[0][1].Test():
            return False
        _, _, packed, buffer = self.posted.popleft()
        self._bytes -= buffer.nbytes if packed else 0
        if packed and self._incoming:
            engine.unpack(packed, buffer)
        return True

    def abandon(self) -> None:
        for _, request, _, _ in self.posted:
            if self._incoming and request:
                request.Cancel()
            abandon([request])
