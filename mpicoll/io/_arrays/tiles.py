"""Cuts an array into tiles: boxes that are cheap to read or write in one go."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from mpicoll._layout import Box, Table

#: The most that a rank reads, writes or passes on at a time, unless a chunk is larger.
TILE_BYTES = 8 << 20
#: A shorter range of a file is not worth a request from a rank of its own.
LARGE_BYTES = 1 << 20


def whole(shape: Sequence[int]) -> Box:
    return tuple([(0, length) for length in shape])


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple([stop - start for start, stop in box])


def boxes_in(table: Table) -> Iterator[Box]:
    return (tuple(map(tuple, box)) for box in table.tolist())


def box_at(table: Table, index: int) -> Box:
    return tuple(map(tuple, table[index].tolist()))


def within(box: Box, outer: Box | None = None) -> tuple[slice, ...]:
    """The index of a box in an array that holds ``outer``, by default the whole."""
    origin = [0] * len(box) if outer is None else [start for start, _ in outer]
    return tuple(slice(a - at, b - at) for (a, b), at in zip(box, origin, strict=True))


def byte_strides(shape: Sequence[int], itemsize: int) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]


def run_axis(shape: Sequence[int], box: Box) -> int:
    """In C order, a box is one run of items for each of its indices before this axis."""
    cut = [axis for axis, length in enumerate(shape_of(box)) if length < shape[axis]]
    return max(cut, default=0)


def slab(shape: Sequence[int], most: int, chunks: Sequence[int] | None = None) -> tuple[int, ...]:
    """The shape of a run in C order of at most ``most`` items, or else of one chunk.

    It is made of whole chunks, and cuts the array as evenly as it can.
    """
    chunks = chunks or [1] * len(shape)
    room = max(most // math.prod(chunks), 1)
    lengths = []
    for length, chunk in zip(shape[::-1], chunks[::-1], strict=True):
        count = max(-(-length // chunk), 1)
        cuts = -(-count // room)
        lengths.append(-(-count // cuts) * chunk)
        room = max(room // count, 1)
    return tuple(lengths[::-1])


def grid(box: Box, steps: Sequence[int]) -> Table:
    """The parts into which cuts at the multiples of ``steps`` divide a box, in C order."""
    if 0 in shape_of(box):
        return np.empty((0, len(box), 2), np.int64)
    edges = [
        np.arange(start - start % step, stop + step, step, dtype=np.int64).clip(start, stop)
        for (start, stop), step in zip(box, steps, strict=True)
    ]
    return between(edges)


def between(edges: Sequence[NDArray[np.int64]]) -> Table:
    """The boxes between these edges along each axis, in C order."""
    counts = [len(each) - 1 for each in edges]
    table = np.empty((*counts, len(edges), 2), np.int64)
    for axis, each in enumerate(edges):
        pairs = np.stack([each[:-1], each[1:]], -1)
        table[..., axis, :] = pairs.reshape(-1, *[1] * (len(edges) - axis - 1), 2)
    return table.reshape(math.prod(counts), len(edges), 2)


def slabs(shape: Sequence[int], most: int, chunks: Sequence[int] | None = None) -> Table:
    return grid(whole(shape), slab(shape, most, chunks))


def size_for(nbytes: int, ranks: int) -> int:
    """The bytes in a tile, so that each rank has one if they can all be large."""
    return min(max(-(-nbytes // ranks), LARGE_BYTES), TILE_BYTES)
