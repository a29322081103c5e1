"""An array that a library decodes for us, chunk by chunk."""

import math
from typing import Any

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._layout import Box, Table
from mpicoll.io._arrays import memory, tiles
from mpicoll.io._arrays.dataset import Dataset
from mpicoll.io._arrays.dtypes import DType


class Chunked(Dataset):
    """``array`` gives a NumPy array for a tuple of slices. ``what`` names it in errors."""

    def __init__(self, array: Any, what: str, hint: str = "") -> None:
        self._array, self._what, self._hint = array, what, hint
        self._ndim = len(array.shape)
        # HDF5 has items that are arrays, which NumPy shows as further axes.
        dtype: DType = np.dtype(array.dtype)
        self.shape, self.dtype = (*array.shape, *dtype.shape), dtype.base
        # Rows of an array without chunks are read whole, and so are those items.
        lengths = array.chunks or (1, *array.shape[1:])[: self._ndim]
        self.chunks = tuple(max(length, 1) for length in (*lengths, *dtype.shape))
        if not array.chunks and math.prod(self.chunks) * dtype.base.itemsize > tiles.LARGE_BYTES:
            self.chunks = tiles.slab(self.shape, tiles.LARGE_BYTES // dtype.base.itemsize)

    def fill(self, out: Array, box: Box) -> None:
        if not out.nbytes:
            return
        assert self.chunks is not None
        # The slab is made for the chunks that the box touches, but cuts only at their edges.
        touched = [
            count * chunk for count, chunk in zip(self._counts(box), self.chunks, strict=True)
        ]
        corner = np.array([a - a % c for (a, _), c in zip(box, self.chunks, strict=True)], np.int64)
        steps = tiles.slab(touched, tiles.TILE_BYTES // self.dtype.itemsize, self.chunks)
        shifted = tuple((a - at, b - at) for (a, b), at in zip(box, corner.tolist(), strict=True))
        for part in tiles.boxes_in(tiles.grid(shifted, steps) + corner[:, None]):
            index = tiles.within(part)
            try:
                found: Array = np.asarray(self._array[index[: self._ndim] or ...])
            except MemoryError:
                raise
            except Exception as error:  # Each codec has errors of its own.
                raise OSError(f"{self._what} cannot be read: {error}{self._hint}") from error
            found = found[(..., *index[self._ndim :])].astype(self.dtype, copy=False)
            memory.copy(out[(*tiles.within(part, box), ...)], found)

    def cost(self, box: Box) -> int:
        assert self.chunks is not None
        return math.prod(self._counts(box)) * math.prod(self.chunks) * self.dtype.itemsize

    def tiles(self, nbytes: int) -> Table:
        return tiles.slabs(self.shape, nbytes // self.dtype.itemsize, self.chunks)

    def _counts(self, box: Box) -> list[int]:
        """Of the chunks that it touches along each axis."""
        pairs = zip(box, self.chunks or (), strict=True)
        return [
            -(-stop // chunk) - start // chunk if start < stop else 0
            for (start, stop), chunk in pairs
        ]
