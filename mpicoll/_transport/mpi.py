"""The transport through mpi4py.

It uses point-to-point messages only. MPI's collectives could not be given a deadline or abandoned,
and they do not all agree with NumPy, for example on NaN.
"""

from collections.abc import Callable, Sequence

from mpicoll import strided
from mpicoll._transport.base import Cube, HostTransport, Merge, Parts
from mpicoll._transport.steps import Steps, Waiting
from mpicoll._transport.wire import Leg, Wire, abandon, complete

_DIGEST_BYTES = 8
_DISAGREED = bytes(_DIGEST_BYTES)
# Digests of the lane have this bit. Ranks on the lane that meet others leave it and come again.
_LANE_BIT = 0x80
_AGAIN = bytes([_LANE_BIT]).ljust(_DIGEST_BYTES, b"\0")

_Join = Callable[[bytes, bytes, Merge], bytes]


class MpiTransport(HostTransport):
    """Its ranks are ``members`` of the wire's communicator."""

    name = "mpi"

    def __init__(self, wire: Wire, members: Sequence[int]) -> None:
        self.rank, self.size = members.index(wire.comm.Get_rank()), len(members)
        self._wire, self._members = wire, members
        cube = Cube(self.rank, self.size)
        # In each round a rank may send to a peer, and then may hear from it and join or adopt that.
        rounds = [
            (partner, True, _join if self.rank < partner else _join_to) for partner in cube.partners
        ]
        self._rounds: list[tuple[int, bool, _Join | None]] = list(rounds)
        if cube.host is not None:
            self._rounds = [(cube.host, True, _adopt)]
        elif cube.guest is not None:
            self._rounds = [(cube.guest, False, _join), *rounds, (cube.guest, True, None)]
        self._rounds = [(members[peer], sends, join) for peer, sends, join in self._rounds]
        self._peers = [peer for peer, _, _ in self._rounds]

    def meet(self, digest: int, body: bytes, merge: Merge) -> Steps[bytes | None]:
        """A message is a digest and a body. Two that disagree join into one with digest 0."""
        wire = self._wire
        mine = digest.to_bytes(_DIGEST_BYTES) + body
        sent = []
        try:
            for peer, sends, join in self._rounds:
                if sends:
                    sent.append(wire.comm.Isend(mine, peer, wire.meet_tag))
                if join is not None:
                    waiting = None
                    while (theirs := wire.take(peer)) is None:
                        yield (waiting := waiting or Waiting(self._peers, moving=False))
                    mine = join(mine, theirs, merge)
        except BaseException:
            abandon(sent)
            raise
        for request in sent:
            if not request.Test():
                yield from complete([request], self._peers)
        if mine == _AGAIN:
            return (yield from self.meet(digest, body, merge))
        return None if mine.startswith(_DISAGREED) else mine[_DIGEST_BYTES:]

    def exchange(self, sends: Parts, recvs: Parts) -> Steps[None]:
        if self.rank in recvs:
            for dst, src in zip(recvs[self.rank], sends[self.rank], strict=True):
                strided.copy(dst, src)
        return self._wire.transfer(self._legs(sends, 1), self._legs(recvs, -1), self._wire.data_tag)

    def _legs(self, parts: Parts, direction: int) -> list[Leg]:
        """In order of how far ahead the receiver is, on which both of its ends agree."""
        peers = [peer for peer in parts if peer != self.rank]
        if len(peers) > 1:
            peers.sort(key=lambda peer: (peer - self.rank) * direction % self.size)
        return [(self._members[peer], parts[peer]) for peer in peers]


def _join(low: bytes, high: bytes, merge: Merge) -> bytes:
    if (low[0] | high[0]) & _LANE_BIT:
        return _AGAIN
    digest = low[:_DIGEST_BYTES]
    if digest == _DISAGREED or not high.startswith(digest):
        return _DISAGREED
    return digest + merge([low[_DIGEST_BYTES:], high[_DIGEST_BYTES:]])


def _join_to(high: bytes, low: bytes, merge: Merge) -> bytes:
    return _join(low, high, merge)


def _adopt(mine: bytes, whole: bytes, merge: Merge) -> bytes:
    return whole
