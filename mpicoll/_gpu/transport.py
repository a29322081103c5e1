"""The interface of a transport of device arrays, with algorithms that need only ``exchange``.

A transport is called only after the ranks have agreed on the call, one operation at a time and in
the same order on all ranks, so it checks nothing. It overrides the algorithms that it can beat.
Arrays that are written overlap none that are read, except where a method says so.

An operation runs under the device and the stream that were current when the call was made, perhaps
on another thread.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from mpicoll._base.arrays import Array, segments
from mpicoll._base.pieces import cut, even_sizes
from mpicoll._plan.ops import Reduction, apply
from mpicoll._plan.turn import Turn

# Arrays by peer. They may have any strides, and may be empty.
Parts: TypeAlias = Mapping[int, Sequence[Array]]


class Transport(ABC):
    name: str
    rank: int
    size: int
    # The most bytes that one reduction should be given, which bounds its scratch arrays.
    segment = 8 << 20

    @abstractmethod
    def exchange(self, sends: Parts, recvs: Parts) -> None:
        """Copies ``sends[b][i]`` on rank ``a`` into ``recvs[a][i]`` on rank ``b``, all at once.

        The two have the same shape and dtype. A rank may be its own peer, and ranks without parts
        need not call.
        """

    def close(self, failed: bool) -> None:  # noqa: B027
        """Frees what the transport holds, without waiting for peers if a call has failed."""

    def broadcast(self, parts: Sequence[Array], root: int) -> None:
        """Copies the root's parts into everyone else's, down a binary tree."""
        place = (self.rank - root) % self.size
        if place:
            self.exchange({}, {((place - 1) // 2 + root) % self.size: parts})
        below = range(2 * place + 1, min(2 * place + 3, self.size))
        self.exchange({(child + root) % self.size: parts for child in below}, {})

    def allgather(self, mine: Sequence[Array] | None, into: Sequence[Sequence[Array]]) -> None:
        """Copies rank ``r``'s parts into ``into[r]`` everywhere. None: mine are in place."""
        peers = [peer for peer in range(self.size) if peer != self.rank or mine is not None]
        sends = dict.fromkeys(peers, into[self.rank] if mine is None else mine)
        self.exchange(sends, {peer: into[peer] for peer in peers})

    def reduce(self, how: Reduction, x: Array, out: Array | None, root: int | None) -> None:
        """Reduces the ranks' ``x`` into ``out`` on the root, or on all ranks if that is None.

        Here and in the other reductions, arrays are flat and contiguous, ``out`` may be ``x``, and
        the order is that of the ranks.
        """
        sizes = even_sizes(len(x), self.size)
        shares = cut(np.empty_like(x) if out is None else out, 0, sizes)
        self.reduce_scatter(how, cut(x, 0, sizes), shares[self.rank])
        if root is None:
            Transport.allgather(self, None, [[share] for share in shares])
        elif root == self.rank:
            self.exchange({}, {rank: [share] for rank, share in enumerate(shares) if rank != root})
        else:
            self.exchange({root: [shares[self.rank]]}, {})

    def reduce_scatter(self, how: Reduction, pieces: Sequence[Array], out: Array) -> None:
        """Reduces the ranks' ``pieces[r]`` into ``out`` on rank ``r``, where it may be ``out``."""
        peers = [peer for peer in range(self.size) if peer != self.rank]
        sources = list(np.empty_like(out, shape=(len(peers), len(out))))
        recvs = {peer: [source] for peer, source in zip(peers, sources, strict=True)}
        self.exchange({peer: [pieces[peer]] for peer in peers}, recvs)
        sources.insert(self.rank, pieces[self.rank])
        combine(how, out, sources)

    def scan(self, how: Reduction, x: Array, out: Array, exclusive: bool) -> None:
        """Reduces ``x`` over the ranks up to this one. Exclusive: rank 0 writes nothing."""
        rank = self.rank
        before, prefix = np.empty_like(x), np.empty_like(x) if exclusive else out
        if rank:
            self.exchange({}, {rank - 1: [before]})
        combine(how, prefix, [before, x] if rank else [x])
        if rank + 1 < self.size:
            self.exchange({rank + 1: [prefix]}, {})
        if exclusive and rank:
            out[...] = before


class Host(Transport):
    """Host arrays, as messages of the collective that has its turn."""

    name = "host"
    turn: Turn

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def exchange(self, sends: Parts, recvs: Parts) -> None:
        start = self.turn.start
        handles = [start.recv(peer, out=part) for peer, parts in recvs.items() for part in parts]
        handles += [start.send(part, peer) for peer, parts in sends.items() for part in parts]
        for handle in handles:
            handle.wait()

    def until(self, ready: Callable[[], bool], peers: Sequence[int]) -> None:
        self.turn.until(ready, peers)


def combine(how: Reduction, out: Array, sources: Sequence[Array]) -> None:
    """Reduces the sources from left to right. ``out`` may be one of them."""
    total, *rest = sources
    for source in rest[:-1]:
        total = apply(how.ufunc, total, source, None)
    if rest:
        apply(how.ufunc, total, rest[-1], out)
    else:
        out[...] = total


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
