"""The interface of a transport, with algorithms that need nothing but ``exchange``.

A transport is called only after the ranks have agreed on the call, one operation at a time and in
the same order on all ranks, so it checks nothing. It overrides the algorithms that it can beat.

The arrays of one call are all on the host or all on a GPU, and in native byte order. Those that
are written overlap none that are read, except where a method says so.

Device arrays go to the transport that ``mpicoll._gpu.connect.connect`` makes on first use. Each
step of its operations runs under the device and the stream that were current when the call was
made, perhaps on another thread.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from mpicoll._base.arrays import Array, segments
from mpicoll._transport.fold import Fold
from mpicoll._transport.steps import Steps

# Arrays by peer. They may have any strides, and may be empty.
Parts: TypeAlias = Mapping[int, Sequence[Array]]
# Joins the bodies of neighbouring ranks into one. It is associative.
Merge: TypeAlias = Callable[[Sequence[bytes]], bytes]

_HALVE_FROM = 128 << 10  # Bytes from which a reduction is split among the ranks.
_DIRECT_FROM = 32 << 10  # Bytes per rank from which allgather skips the intermediaries.
_BATCH = 1 << 20  # Bytes in one stage of a pipelined broadcast.


class Transport(ABC):
    name: str
    rank: int
    size: int
    # The most bytes that one reduction should be given, which bounds its scratch arrays.
    segment = 8 << 20

    @abstractmethod
    def exchange(self, sends: Parts, recvs: Parts) -> Steps[None]:
        """Copies ``sends[b][i]`` on rank ``a`` into ``recvs[a][i]`` on rank ``b``, all at once.

        The two have the same shape and dtype. A rank may be its own peer, and ranks without parts
        need not call.
        """

    def close(self, failed: bool) -> None:  # noqa: B027
        """Frees what the transport holds, without waiting for peers if a call has failed."""

    def broadcast(self, parts: Sequence[Array], root: int) -> Steps[None]:
        """Copies the root's parts into everyone else's, as a pipeline down a binary tree."""
        place = (self.rank - root) % self.size
        parents = [((place - 1) // 2 + root) % self.size] if place else []
        below = range(2 * place + 1, min(2 * place + 3, self.size))
        children = [(child + root) % self.size for child in below]
        stages: Sequence[Sequence[Array]] = batches(parts, _BATCH) if self.size > 3 else [parts]
        for leaving, arriving in itertools.pairwise([(), *stages, ()]):
            yield from self.exchange(
                dict.fromkeys(children, leaving), dict.fromkeys(parents, arriving)
            )

    def allgather(
        self, mine: Sequence[Array] | None, into: Sequence[Sequence[Array]]
    ) -> Steps[None]:
        """Copies rank ``r``'s parts into ``into[r]`` everywhere. None: mine are in place already.

        Small parts spread in log2(size) rounds, in each of which a rank passes on all that it has.
        """
        rank, size = self.rank, self.size
        if size < 4 or sum(part.nbytes for parts in into for part in parts) >= _DIRECT_FROM * size:
            peers = [peer for peer in range(size) if peer != rank or mine is not None]
            sends = dict.fromkeys(peers, into[rank] if mine is None else mine)
            yield from self.exchange(sends, {peer: into[peer] for peer in peers})
            return
        if mine is not None:
            yield from self.exchange({rank: mine}, {rank: into[rank]})
        held = 1
        while held < size:
            offsets = range(min(held, size - held))
            leaving = [part for k in offsets for part in into[(rank + k) % size]]
            arriving = [part for k in offsets for part in into[(rank + held + k) % size]]
            yield from self.exchange(
                {(rank - held) % size: leaving}, {(rank + held) % size: arriving}
            )
            held *= 2

    def reduce(self, fold: Fold, x: Array, out: Array | None, root: int | None) -> Steps[None]:
        """Folds the ranks' ``x`` into ``out`` on the root, or on all ranks if that is None.

        Here and in the other reductions, arrays are flat and contiguous, and ``out`` may be ``x``.

        The ranks pair up as ``Cube`` describes. With each partner in turn, a rank swaps halves of
        its span and folds the half that it keeps; then the spans are joined in reverse. A small
        array is swapped whole, and needs no joining.
        """
        rank, cube = self.rank, _cube(self.rank, self.size)
        if cube.host is not None:
            yield from self.exchange({cube.host: [x]}, {})
            if out is not None:
                yield from self.exchange({}, {cube.host: [out]})
            return
        total = np.empty_like(x) if out is None else out
        arrived = np.empty_like(x)
        if cube.guest is not None:
            yield from self.exchange({}, {cube.guest: [arrived]})
            fold(total, [x, arrived])
            x = total
        elif not cube.partners:
            fold(total, [x])

        span, halves = slice(0, len(x)), []
        for partner in cube.partners:
            given = span
            if x.nbytes >= _HALVE_FROM:
                middle = (span.start + span.stop) // 2
                low, high = slice(span.start, middle), slice(middle, span.stop)
                span, given = (low, high) if rank < partner else (high, low)
                halves.append((partner, span, given))
            theirs = arrived[: span.stop - span.start]
            yield from self.exchange({partner: [x[given]]}, {partner: [theirs]})
            fold(total[span], [x[span], theirs] if rank < partner else [theirs, x[span]])
            x = total

        for partner, span, given in reversed(halves):
            sends, recvs = {partner: [total[span]]}, {partner: [total[given]]}
            if root is None:
                yield from self.exchange(sends, recvs)
            elif cube.nearer(root, partner):
                yield from self.exchange({}, recvs)
            else:
                yield from self.exchange(sends, {})
                return
        if cube.guest is not None and root in (None, cube.guest):
            yield from self.exchange({cube.guest: [total]}, {})

    def reduce_scatter(self, fold: Fold, pieces: Sequence[Array], out: Array) -> Steps[None]:
        """Folds the ranks' ``pieces[r]`` into ``out`` on rank ``r``, where it may be ``out``."""
        peers = [peer for peer in range(self.size) if peer != self.rank]
        sources = list(np.empty_like(out, shape=(len(peers), len(out))))
        recvs = {peer: [source] for peer, source in zip(peers, sources, strict=True)}
        yield from self.exchange({peer: [pieces[peer]] for peer in peers}, recvs)
        sources.insert(self.rank, pieces[self.rank])
        fold(out, sources)

    def scan(self, fold: Fold, x: Array, out: Array, exclusive: bool) -> Steps[None]:
        """Folds ``x`` over the ranks up to this one. Exclusive: ``out`` on rank 0 is left alone.

        In each round a rank doubles the number of ranks that its prefix covers.
        """
        rank, size = self.rank, self.size
        prefix = np.empty_like(x) if exclusive else out
        arrived = np.empty_like(x)
        fold(prefix, [x])

        def shift(distance: int, into: Array) -> Steps[None]:
            sends = {rank + distance: [prefix]} if rank + distance < size else {}
            return self.exchange(sends, {rank - distance: [into]} if rank >= distance else {})

        for distance in (1 << bit for bit in range((size - 1).bit_length())):
            yield from shift(distance, arrived)
            if rank >= distance:
                fold(prefix, [arrived, prefix])
        if exclusive:
            yield from shift(1, out)


class HostTransport(Transport):
    """A transport of host arrays, which also carries the opening of every collective."""

    @abstractmethod
    def meet(self, digest: int, body: bytes, merge: Merge) -> Steps[bytes | None]:
        """Waits for all ranks, and gives the merge of their bodies if their digests are equal.

        Digests are below 2**63, and 0 equals nothing. Bodies with different digests are never
        merged. All ranks get the same bytes, or all get None.
        """


class Cube:
    """A rank's partners in log2(size) rounds after which everyone has heard from everyone.

    A power of two of the ranks sit at the corners of a hypercube. Each of the rest is the guest of
    the rank below it, its host, which speaks for both. Partners always stand for neighbouring runs
    of ranks, so whatever they join stays in rank order.
    """

    def __init__(self, rank: int, size: int) -> None:
        rounds = size.bit_length() - 1
        self._pairs = size - (1 << rounds)
        self._corner = self._corner_of(rank)
        paired = rank < 2 * self._pairs
        self.host = rank - 1 if paired and rank % 2 else None
        self.guest = rank + 1 if paired and not rank % 2 else None
        corners = [self._corner ^ (1 << bit) for bit in range(rounds)]
        self.partners = [corner + min(corner, self._pairs) for corner in corners]

    def nearer(self, root: int, partner: int) -> bool:
        """Whether the root is on this rank's side of the edge to its partner."""
        edge = self._corner ^ self._corner_of(partner)
        return not (self._corner ^ self._corner_of(root)) & edge

    def _corner_of(self, rank: int) -> int:
        return max(rank // 2, rank - self._pairs)


_cube = functools.lru_cache(maxsize=64)(Cube)


class Subset(Transport):
    """Some of a transport's ranks, numbered from 0 in the order given."""

    def __init__(self, whole: Transport, members: Sequence[int]) -> None:
        self.name, self.rank, self.size = whole.name, members.index(whole.rank), len(members)
        self._whole, self._members = whole, members

    def exchange(self, sends: Parts, recvs: Parts) -> Steps[None]:
        return self._whole.exchange(
            {self._members[peer]: parts for peer, parts in sends.items()},
            {self._members[peer]: parts for peer, parts in recvs.items()},
        )


def batches(parts: Sequence[Array], nbytes: int) -> list[list[Array]]:
    """Views of the parts, in lists of about ``nbytes`` that are the same on every rank."""
    lists: list[list[Array]] = [[]]
    held = 0
    for part in parts:
        for index in segments(part.shape, nbytes // max(part.itemsize, 1)):
            view = part[index]
            if lists[-1] and held + view.nbytes > nbytes:
                lists.append([])
                held = 0
            lists[-1].append(view)
            held += view.nbytes
    return lists
