"""Point-to-point messages: their envelopes, and which receive gets which."""

import marshal
from typing import Any, NamedTuple

from mpicoll._base.wildcard import ANY, Wildcard
from mpicoll._collectives.values import Form
from mpicoll._transport.post import MpiPost, NodePost
from mpicoll._transport.steps import Steps, Waiting
from mpicoll._transport.wire import Wire


class Envelope(NamedTuple):
    source: int
    tag: int
    about: Any  # What the data is, as marshal can carry it.
    # The data itself if it is short, or else the MPI tag on which it follows.
    data: bytes | int


class _Want:
    def __init__(self, source: int | Wildcard, tag: int | Wildcard) -> None:
        self.source, self.tag = source, tag
        self.envelope: Envelope | None = None

    def suits(self, envelope: Envelope) -> bool:
        return self.source in (ANY, envelope.source) and self.tag in (ANY, envelope.tag)


class Mailbox:
    """Matches in the order of arrival and of asking, so order holds for each source and tag."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self._rank, self._size = wire.comm.Get_rank(), wire.comm.Get_size()
        self.unclaimed: list[Envelope] = []
        self._wants: list[_Want] = []
        self.post_office: MpiPost | NodePost = MpiPost(wire)
        self._tags_used = wire.envelope_tag

    def data_tag(self) -> int:
        self._tags_used += 1
        return self.wire.spare_tags[self._tags_used % len(self.wire.spare_tags)]

    def post(self, dest: int, tag: int, about: Any, data: bytes | int) -> Steps[None]:
        return self.post_office.send(dest, marshal.dumps((tag, about, data)))

    def claim(self, source: int | Wildcard, tag: int | Wildcard) -> Steps[Envelope]:
        if (envelope := self.peek(source, tag)) is not None:
            self.unclaimed.remove(envelope)
            return envelope
        want = _Want(source, tag)
        self._wants.append(want)
        waiting = self.waiting_for(source)
        while want.envelope is None:
            yield waiting
            self._collect()
        return want.envelope

    def put_back(self, envelope: Envelope) -> None:
        self._deliver(envelope, 0)

    def peek(self, source: int | Wildcard, tag: int | Wildcard) -> Envelope | None:
        self._collect()
        return next(filter(_Want(source, tag).suits, self.unclaimed), None)

    def waiting_for(self, source: int | Wildcard) -> Waiting:
        peers = [r for r in range(self._size) if r != self._rank] if source is ANY else [source]
        return Waiting(peers, moving=False, either=True)

    def _collect(self) -> None:
        for source, letter in self.post_office.collect():
            if isinstance(letter, bytes):
                envelope = Envelope(source, *marshal.loads(letter))
            else:
                tag, shape, dtype, kind, data = letter
                envelope = Envelope(
                    source, tag, (Form(shape, dtype, False, kind).flat(), False), data
                )
            self._deliver(envelope, len(self.unclaimed))

    def _deliver(self, envelope: Envelope, position: int) -> None:
        for want in self._wants:
            if want.suits(envelope):
                want.envelope = envelope
                self._wants.remove(want)
                return
        self.unclaimed.insert(position, envelope)
