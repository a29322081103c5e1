"""The transport through mpi4py.

It uses point-to-point messages only. MPI's collectives could not be given a deadline or abandoned,
and they do not all agree with NumPy, for example on NaN.
"""

from collections.abc import Sequence

from mpicoll import strided
from mpicoll._transport.base import Cube, HostTransport, Merge, Parts
from mpicoll._transport.steps import Steps, Waiting
from mpicoll._transport.wire import Leg, Wire, abandon, complete

_DIGEST_BYTES = 8
_DISAGREED = bytes(_DIGEST_BYTES)


class MpiTransport(HostTransport):
    """Its ranks are ``members`` of the wire's communicator."""

    name = "mpi"

    def __init__(self, wire: Wire, members: Sequence[int]) -> None:
        self.rank, self.size = members.index(wire.comm.Get_rank()), len(members)
        self._wire, self._members = wire, members
        cube = Cube(self.rank, self.size)
        self._host = None if cube.host is None else members[cube.host]
        self._guest = None if cube.guest is None else members[cube.guest]
        self._partners = [(members[partner], self.rank < partner) for partner in cube.partners]
        heard = [cube.host] if cube.host is not None else [cube.guest, *cube.partners]
        self._heard = [members[rank] for rank in heard if rank is not None]

    def meet(self, digest: int, body: bytes, merge: Merge) -> Steps[bytes | None]:
        """A message is a digest and a body. Two that disagree join into one with digest 0."""
        wire = self._wire
        send, tag = wire.comm.Isend, wire.meet_tag
        mine = digest.to_bytes(_DIGEST_BYTES) + body
        sent = []
        try:
            if self._host is not None:
                sent.append(send(mine, self._host, tag))
                mine = yield from wire.take(self._host, Waiting(self._heard, False))
            else:
                if self._guest is not None:
                    theirs = yield from wire.take(self._guest, Waiting(self._heard, False))
                    mine = _join(mine, theirs, merge)
                for partner, lower in self._partners:
                    sent.append(send(mine, partner, tag))
                    theirs = yield from wire.take(partner, Waiting(self._heard, False))
                    mine = _join(mine, theirs, merge) if lower else _join(theirs, mine, merge)
                if self._guest is not None:
                    sent.append(send(mine, self._guest, tag))
        except BaseException:
            abandon(sent)
            raise
        for request in sent:
            if not request.Test():
                yield from complete([request], self._heard)
        return None if mine.startswith(_DISAGREED) else mine[_DIGEST_BYTES:]

    def exchange(self, sends: Parts, recvs: Parts) -> Steps[None]:
        for dst, src in zip(recvs.get(self.rank, ()), sends.get(self.rank, ()), strict=True):
            strided.copy(dst, src)
        wire = self._wire
        yield from wire.transfer(self._legs(sends, 1), self._legs(recvs, -1), wire.data_tag)

    def _legs(self, parts: Parts, direction: int) -> list[Leg]:
        """In order of how far ahead the receiver is, on which both of its ends agree."""
        peers = [peer for peer in parts if peer != self.rank]
        if len(peers) > 1:
            peers.sort(key=lambda peer: (peer - self.rank) * direction % self.size)
        return [(self._members[peer], parts[peer]) for peer in peers]


def _join(low: bytes, high: bytes, merge: Merge) -> bytes:
    digest = low[:_DIGEST_BYTES]
    if digest == _DISAGREED or not high.startswith(digest):
        return _DISAGREED
    return digest + merge([low[_DIGEST_BYTES:], high[_DIGEST_BYTES:]])
