"""A dtype that a format lacks is stored as one that keeps every value, and restored on reading."""

import contextlib
import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._layout import Box, Table
from mpicoll.io._arrays import dtypes, long_doubles, memory, tiles
from mpicoll.io._arrays.dataset import Dataset, Info
from mpicoll.io._arrays.dtypes import DType

_ATTRIBUTE = "mpicoll_dtype"


class Encoding(NamedTuple):
    real: DType
    stored: DType
    as_bytes: bool = False  # Along a new last axis.

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape, self.real.itemsize) if self.as_bytes else shape

    def attributes(self) -> dict[str, str]:
        """One for people, and one for ``restored``."""
        if self.stored == self.real:
            return {}
        spec = {"dtype": dtypes.encode(self.real)}
        if long_doubles.occur_in(self.real):
            spec["long_double"] = long_doubles.NATIVE
        return {"numpy_dtype": str(self.real), _ATTRIBUTE: json.dumps(spec)}

    def encode(self, x: Array) -> Array:
        """``x`` is flat, and of the real dtype but perhaps for ml_dtypes' names."""
        if self.as_bytes:
            return x[..., None].view(np.uint8)
        return x if self.stored == self.real else x.view(self.real).astype(self.stored)

    def warn(self, name: str) -> None:
        if self.stored != self.real:
            what = "its bytes, along a new last axis" if self.as_bytes else self.stored
            warnings.warn(
                f"{name}: the format lacks {self.real}, so it is stored as {what}", stacklevel=1
            )


def choose(real: DType, holds: Callable[[DType], bool]) -> Encoding:
    opaque = dtypes.decode(dtypes.encode(real), opaque=True)
    if holds(opaque):
        return Encoding(real, real)
    if real.kind in "mM":
        return Encoding(real, np.dtype(np.int64))
    if real != opaque and real.names is None and np.can_cast(real, np.float32):
        return Encoding(real, np.dtype(np.float32))
    return Encoding(real, np.dtype(np.uint8), as_bytes=True)


def info(stored: Info, attributes: Mapping[str, Any]) -> Info:
    """What was given to ``write``, if the attributes tell and the array is still as it wrote it."""
    if _ATTRIBUTE in attributes:
        with contextlib.suppress(ImportError, LookupError, TypeError, ValueError):
            spec = json.loads(attributes[_ATTRIBUTE])
            real = dtypes.decode(spec["dtype"])
            encoding = choose(real, lambda _: False)
            shape = stored.shape[: -1 if encoding.as_bytes else None]
            is_native = spec.get("long_double", long_doubles.NATIVE) == long_doubles.NATIVE
            if is_native and Info(encoding.shape(shape), encoding.stored) == stored:
                return Info(shape, real)
    return stored


def restored(dataset: Dataset, attributes: Mapping[str, Any]) -> Dataset:
    shape, real = info(Info(dataset.shape, dataset.dtype), attributes)
    return dataset if real is None or real == dataset.dtype else _Restored(dataset, shape, real)


class _Restored(Dataset):
    def __init__(self, stored: Dataset, shape: tuple[int, ...], dtype: DType) -> None:
        self._stored, self.shape, self.dtype = stored, shape, dtype
        self._bytes_axis = tiles.whole(stored.shape[len(shape) :])
        self.chunks = stored.chunks and stored.chunks[: len(shape)]

    def fill(self, out: Array, box: Box) -> None:
        if not out.nbytes:
            return
        steps = tiles.slab(self.shape, tiles.TILE_BYTES // self.dtype.itemsize, self.chunks)
        for part in tiles.boxes_in(tiles.grid(box, steps)):
            x = np.empty(tiles.shape_of(part + self._bytes_axis), self._stored.dtype)
            self._stored.fill(x, part + self._bytes_axis)
            items = x.view(self.dtype)[..., 0] if self._bytes_axis else x.astype(self.dtype)
            memory.copy(out[(*tiles.within(part, box), ...)], items)

    def cost(self, box: Box) -> int:
        return self._stored.cost(box + self._bytes_axis)

    def tiles(self, nbytes: int) -> Table:
        return tiles.slabs(self.shape, nbytes // self.dtype.itemsize, self.chunks)
