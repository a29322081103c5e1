"""Reductions of arrays with any strides and dtype, by a transport that takes only flat ones."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mpicoll._backends.gpu.program import Pairs, Program
from mpicoll._backends.gpu.transport import Flat, Transport
from mpicoll._base import subnormals
from mpicoll._base.arrays import Array, on_device, segments
from mpicoll._base.pieces import cut
from mpicoll._schedule.ops import Reduction

_FUSED = 256 << 10  # A dict's arrays up to this many bytes are packed together.
_LEAST_SEGMENT = 16 << 10


class Item(NamedTuple):
    how: Reduction
    x: Array
    out: Array | None  # The room for its result on this rank.

    @property
    def nbytes(self) -> int:
        return int(self.x.size * self.how.wire.itemsize)


def reduce(program: Program, transport: Transport, items: Sequence[Item], root: int | None) -> None:
    """The transport gets as many arrays at once as the bound on scratch memory allows."""
    for batch in _batches(items, transport.segment):
        with program.scope():
            flattener = _Flattener(program)
            flats = [flattener.flat(bundle) for bundle in _bundles(batch)]
            flattener.pack()
            transport.reduce(program, flats, root)
            flattener.unpack(flats, transport.size)


def reduce_scatter(
    program: Program, transport: Transport, how: Reduction, pieces: Sequence[Array], out: Array
) -> None:
    most = max(transport.segment // transport.size, _LEAST_SEGMENT) // how.wire.itemsize
    nothing = program.empty((0,), how.wire, on_device(out))
    for indices in itertools.zip_longest(*(segments(piece.shape, most) for piece in pieces)):
        views = [
            nothing if i is None else piece[i] for piece, i in zip(pieces, indices, strict=True)
        ]
        index = indices[transport.rank]
        with program.scope():
            flattener = _Flattener(program)
            if all(_suits(view, how) for view in views):
                flats = [view.reshape(-1) for view in views]
            else:
                flats = cut(flattener.packed(how, views), 0, [view.size for view in views])
            room = flattener.room(how, [nothing if index is None else out[index]])
            flattener.pack()
            transport.reduce_scatter(program, how, flats, room)
            flattener.unpack([Flat(how, room, room)], transport.size)


def scan(program: Program, transport: Transport, item: Item, exclusive: bool) -> None:
    for part in _segments(item, transport.segment):
        with program.scope():
            flattener = _Flattener(program)
            flat = flattener.flat([part])
            flattener.pack()
            transport.scan(program, flat, exclusive)
            if count := transport.rank + (not exclusive):
                flattener.unpack([flat], count)


def _segments(item: Item, nbytes: int) -> Iterator[Item]:
    how, x, out = item
    for index in segments(x.shape, nbytes // how.wire.itemsize):
        yield Item(how, x[index], None if out is None else out[index])


def _batches(items: Iterable[Item], most: int) -> Iterator[list[Item]]:
    """They follow from the shapes alone, so all ranks make the same ones."""
    batch: list[Item] = []
    held = 0
    for part in (part for item in items for part in _segments(item, most)):
        if batch and held + part.nbytes > most:
            yield batch
            batch, held = [], 0
        batch.append(part)
        held += part.nbytes
    if batch:
        yield batch


def _bundles(batch: Sequence[Item]) -> Iterator[list[Item]]:
    """Large arrays alone, and small ones that are reduced alike together."""
    for _, run in itertools.groupby(batch, lambda item: item.how):
        alike = list(run)
        yield from ([item] for item in alike if item.nbytes > _FUSED)
        if small := [item for item in alike if item.nbytes <= _FUSED]:
            yield small


class _Flattener:
    """Gives flat arrays: the caller's own memory where that suits, and otherwise scratch arrays."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._packing: Pairs = []
        self._unpacking: Pairs = []

    def flat(self, bundle: Sequence[Item]) -> Flat:
        how, x, out = bundle[0]
        direct = len(bundle) == 1 and _suits(x, how)
        sent = x.reshape(-1) if direct else self.packed(how, [item.x for item in bundle])
        if out is None:
            return Flat(how, sent, None)
        outs = [item.out for item in bundle]
        return Flat(how, sent, self.room(how, outs, None if direct else sent))

    def packed(self, how: Reduction, views: Sequence[Array]) -> Array:
        flat = self._scratch(how, views)
        self._packing += zip(_shaped(flat, views), views, strict=True)
        return flat

    def room(self, how: Reduction, outs: Sequence[Array], spare: Array | None = None) -> Array:
        if len(outs) == 1 and _suits(outs[0], how):
            return outs[0].reshape(-1)
        flat = self._scratch(how, outs) if spare is None else spare
        self._unpacking += zip(outs, _shaped(flat, outs), strict=True)
        return flat

    def pack(self) -> None:
        self._program.copy(self._packing)

    def unpack(self, flats: Iterable[Flat], count: int) -> None:
        """``count`` is the number of ranks that a mean is over."""
        for how, _, out in flats:
            if how.mean and out is not None and count > 1:
                self._program.add(subnormals.divide, out, count)
        self._program.copy(self._unpacking)

    def _scratch(self, how: Reduction, views: Sequence[Array]) -> Array:
        length = sum(view.size for view in views)
        return self._program.empty((length,), how.wire, on_device(views[0]))


def _shaped(flat: Array, likes: Sequence[Array]) -> list[Array]:
    pieces = cut(flat, 0, [like.size for like in likes])
    return [piece.reshape(like.shape) for piece, like in zip(pieces, likes, strict=True)]


def _suits(array: Array, how: Reduction) -> bool:
    return bool(array.dtype == how.wire and array.flags.c_contiguous)
