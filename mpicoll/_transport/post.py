"""Two ways to carry the envelopes of point-to-point messages, in order for each pair of ranks."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import TypeAlias

from mpi4py import MPI

from mpicoll._core import engine
from mpicoll._transport.steps import Steps, Waiting
from mpicoll._transport.wire import Wire, complete

# A source, and either an envelope or a letter from the lane.
Letter: TypeAlias = "tuple[int, bytes | engine.LaneLetter]"

_FRAGMENT = 4096


class MpiPost:
    def __init__(self, wire: Wire) -> None:
        self._comm, self._tag = wire.comm, wire.envelope_tag
        self._status, self._strays = MPI.Status(), wire.strays

    def send(self, dest: int, envelope: bytes) -> Steps[None]:
        yield from complete([self._comm.Isend(envelope, dest, self._tag)], [dest], moving=False)

    def collect(self) -> Iterator[Letter]:
        while self._strays:
            yield _read(*self._strays.pop(0))
        status = self._status
        while (message := self._comm.Improbe(MPI.ANY_SOURCE, self._tag, status)) is not None:
            buffer = bytearray(status.Get_count())
            message.Recv(buffer)
            yield _read(status.Get_source(), bytes(buffer))


def _read(source: int, message: bytes) -> Letter:
    return source, message if message[0] else engine.read_letter(message)


class NodePost:
    """An envelope goes in fragments, each tagged with the number of bytes that follow it."""

    def __init__(self, node: engine.Node) -> None:
        self._node = node
        self._turns: dict[int, deque[object]] = defaultdict(deque)
        self._begun: dict[int, bytes] = {}

    def send(self, dest: int, envelope: bytes) -> Steps[None]:
        turns, waiting = self._turns[dest], Waiting([dest], moving=False)
        turns.append(waiting)
        while envelope:
            fragment, rest = envelope[:_FRAGMENT], envelope[_FRAGMENT:]
            while turns[0] is not waiting or not self._node.post(dest, len(rest), fragment):
                yield waiting
            envelope = rest
        turns.popleft()

    def collect(self) -> Iterator[Letter]:
        for source, tag, content in self._node.collect():
            if not isinstance(content, bytes):
                yield source, content
            elif tag:
                self._begun[source] = self._begun.get(source, b"") + content
            else:
                yield source, self._begun.pop(source, b"") + content
