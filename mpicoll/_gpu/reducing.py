"""Reductions of arrays with any strides and dtype, by a transport that takes only flat ones."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from mpicoll._base import arrays
from mpicoll._base.arrays import Array, on_device, segments
from mpicoll._gpu.transport import Transport
from mpicoll._plan.ops import Reduction

_FUSED = 256 << 10  # A dict's arrays up to this many bytes are packed together.
_LEAST_SEGMENT = 16 << 10

Pair = tuple[Array, Array | None]  # An array, and the room for its result on this rank.


def reduce(transport: Transport, how: Reduction, pairs: Sequence[Pair], root: int | None) -> None:
    for batch in _batches(pairs, how, transport.segment):
        if len(batch) == 1:
            _reduce_one(transport, how, *batch[0], root)
            continue
        flats = [x.reshape(-1) for x, _ in batch]
        packed = np.concatenate(flats, dtype=how.wire, casting="unsafe")
        wanted = root in (None, transport.rank)
        _reduce_one(
            transport, how._replace(result=how.wire), packed, packed if wanted else None, root
        )
        start = 0
        for _, out in batch:
            if out is not None:
                _convert(out, packed[start : (start := start + out.size)].reshape(out.shape))


def reduce_scatter(
    transport: Transport, how: Reduction, pieces: Sequence[Array], out: Array
) -> None:
    most = max(transport.segment // transport.size, _LEAST_SEGMENT) // how.wire.itemsize
    nothing = arrays.empty((0,), how.wire, on_device(out))
    for indices in itertools.zip_longest(*(segments(piece.shape, most) for piece in pieces)):
        views = [
            nothing if i is None else piece[i] for piece, i in zip(pieces, indices, strict=True)
        ]
        index = indices[transport.rank]
        own = _Segment(how, views[transport.rank], nothing if index is None else out[index])
        flats = [own.x if r == transport.rank else _flat(v, how) for r, v in enumerate(views)]
        transport.reduce_scatter(how, flats, own.out)
        own.finish(transport.size)


def scan(transport: Transport, how: Reduction, x: Array, out: Array, exclusive: bool) -> None:
    for index in segments(x.shape, transport.segment // how.wire.itemsize):
        segment = _Segment(how, x[index], out[index])
        transport.scan(how, segment.x, segment.out, exclusive)
        if count := transport.rank + (not exclusive):
            segment.finish(count)


def _reduce_one(
    transport: Transport, how: Reduction, x: Array, out: Array | None, root: int | None
) -> None:
    for index in segments(x.shape, transport.segment // how.wire.itemsize):
        if out is None:
            transport.reduce(how, _flat(x[index], how), None, root)
        else:
            segment = _Segment(how, x[index], out[index])
            transport.reduce(how, segment.x, segment.out, root)
            segment.finish(transport.size)


def _batches(pairs: Sequence[Pair], how: Reduction, most: int) -> Iterator[list[Pair]]:
    """Large arrays alone, and small ones together."""
    batch, held = [], 0
    for pair in pairs:
        nbytes = pair[0].size * how.wire.itemsize
        if nbytes > _FUSED:
            yield [pair]
            continue
        batch.append(pair)
        if (held := held + nbytes) >= most:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


class _Segment:
    """Part of an array and of its result, flat and in the dtype in which they are combined.

    They are the caller's own memory where that suits, and otherwise scratch arrays.
    """

    def __init__(self, how: Reduction, x: Array, room: Array) -> None:
        self._how, self._room, self.x = how, room, _flat(x, how)
        self._direct = _suits(room, how)
        self.out = room.reshape(-1) if self._direct else np.empty_like(self.x)

    def finish(self, count: int) -> None:
        if self._how.mean:
            with np.errstate(all="ignore"):
                self.out /= count
        if not self._direct:
            _convert(self._room, self.out.reshape(self._room.shape))


def _suits(array: Array, how: Reduction) -> bool:
    return bool(array.dtype == how.wire and array.flags.c_contiguous)


def _flat(x: Array, how: Reduction) -> Array:
    if _suits(x, how):
        return x.reshape(-1)
    flat = arrays.empty((math.prod(x.shape),), how.wire, on_device(x))
    _convert(flat.reshape(x.shape), x)
    return flat


def _convert(into: Array, array: Array) -> None:
    with np.errstate(all="ignore"):
        into[...] = array
