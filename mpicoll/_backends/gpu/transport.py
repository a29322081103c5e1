"""The interface of a transport of device arrays, with algorithms that need only ``exchange``.

A transport is asked only after the ranks have agreed on the call, one operation at a time and in
the same order on all ranks, so it checks nothing. It overrides the algorithms that it can beat.
Arrays that are written overlap none that are read, except where a method says so.

An algorithm moves nothing itself: it adds steps to a program, which may run many times.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from mpicoll._algorithms.scan import neighbors, scan_steps
from mpicoll._backends.gpu.program import Program
from mpicoll._base import subnormals
from mpicoll._base.arrays import Array, same_elements, segments
from mpicoll._base.pieces import cut, even_sizes
from mpicoll._schedule.ops import Reduction
from mpicoll._schedule.turn import Turn

# Arrays by peer. They may have any strides, and may be empty.
Parts: TypeAlias = Mapping[int, Sequence[Array]]


class Flat(NamedTuple):
    """Contiguous arrays of one axis, in the dtype in which they are combined."""

    how: Reduction
    x: Array
    out: Array | None  # It may be x. None on a rank that gets no result.


class Transport(ABC):
    name: str
    # The most bytes that one reduction should be given, which bounds its scratch arrays.
    segment = 8 << 20

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.others = [peer for peer in range(size) if peer != rank]

    @abstractmethod
    def exchange(self, program: Program, sends: Parts, recvs: Parts) -> None:
        """Copies ``sends[b][i]`` on rank ``a`` into ``recvs[a][i]`` on rank ``b``, all at once.

        The two have the same shape and dtype. A rank may be its own peer, and ranks without parts
        need not call.
        """

    @abstractmethod
    def broadcast(self, program: Program, parts: Sequence[Array], root: int) -> None:
        """Copies the root's parts into everyone else's."""

    def allgather(
        self, program: Program, mine: Sequence[Array] | None, into: Sequence[Sequence[Array]]
    ) -> None:
        """Copies rank ``r``'s parts into ``into[r]`` everywhere. None: mine are in place."""
        self.exchange(program, *self.to_all(mine, into))

    def to_all(
        self, mine: Sequence[Array] | None, into: Sequence[Sequence[Array]]
    ) -> tuple[Parts, Parts]:
        """An allgather as an exchange."""
        peers = self.others if mine is None else range(self.size)
        sends = dict.fromkeys(peers, into[self.rank] if mine is None else mine)
        return sends, {peer: into[peer] for peer in peers}

    def reduce(self, program: Program, flats: Sequence[Flat], root: int | None) -> None:
        """Reduces the ranks' arrays onto the root, or onto all ranks if that is None."""
        for flat in flats:
            with program.scope():
                self.reduce_one(program, flat, root)

    def reduce_one(self, program: Program, flat: Flat, root: int | None) -> None:
        how, x, out = flat
        sizes = even_sizes(len(x), self.size)
        shares = cut(program.empty_like(x) if out is None else out, 0, sizes)
        self.reduce_scatter(program, how, cut(x, 0, sizes), shares[self.rank])
        if root is None:
            self.exchange(program, *self.to_all(None, [[share] for share in shares]))
        elif root == self.rank:
            self.exchange(program, {}, {peer: [shares[peer]] for peer in self.others})
        else:
            self.exchange(program, {root: [shares[self.rank]]}, {})

    def reduce_scatter(
        self, program: Program, how: Reduction, pieces: Sequence[Array], out: Array
    ) -> None:
        """Reduces the ranks' flat ``pieces[r]`` into ``out`` on rank ``r``, where it may be it."""
        sources = [program.empty_like(out) for _ in self.others]
        recvs = {peer: [source] for peer, source in zip(self.others, sources, strict=True)}
        self.exchange(program, {peer: [pieces[peer]] for peer in self.others}, recvs)
        sources.insert(self.rank, pieces[self.rank])
        combine(program, how, out, sources)

    def scan(self, program: Program, flat: Flat, exclusive: bool) -> None:
        """Reduces over the ranks up to this one. Exclusive: rank 0 writes nothing."""
        how, x, out = flat
        prefix, before = program.empty_like(x) if exclusive else out, program.empty_like(x)
        program.copy([(prefix, x)])
        for ahead, behind in scan_steps(self.rank, self.size, how.in_order):
            self.exchange(
                program, dict.fromkeys(ahead, (prefix,)), dict.fromkeys(behind, (before,))
            )
            if behind:
                combine(program, how, prefix, [before, prefix])
        if exclusive:
            ahead, behind = neighbors(self.rank, self.size, 1)
            self.exchange(program, dict.fromkeys(ahead, (prefix,)), dict.fromkeys(behind, (out,)))


class Host(Transport):
    """Host arrays, as messages of the collective that has its turn."""

    name = "host"
    turn: Turn

    def exchange(self, program: Program, sends: Parts, recvs: Parts) -> None:
        program.add(self.trade, sends, recvs)

    def broadcast(self, program: Program, parts: Sequence[Array], root: int) -> None:
        for part in parts:
            program.add(self.spread, part, root)

    def spread(self, array: Array, root: int) -> None:
        mine = self.rank == root
        self.turn.comm.broadcast(array if mine else None, root=root, out=array)

    def trade(self, sends: Parts, recvs: Parts) -> None:
        start = self.turn.start
        handles = [start.recv(peer, out=part) for peer, parts in recvs.items() for part in parts]
        handles += [start.send(part, peer) for peer, parts in sends.items() for part in parts]
        for handle in handles:
            handle.wait()


def combine(program: Program, how: Reduction, out: Array, sources: Sequence[Array]) -> None:
    """Reduces the sources from left to right. ``out`` may be one of them."""
    # CuPy copies an input that overlaps the output, unless the two are one object.
    total, *rest = [out if same_elements(out, source) else source for source in sources]
    if not rest:
        program.copy([(out, total)])
    with program.scope():
        spare = program.empty_like(out) if any(source is out for source in rest[1:]) else out
        for count, source in enumerate(rest, 1):
            into = out if count == len(rest) else spare
            program.add(subnormals.apply, how.ufunc, total, source, into)
            total = into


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
