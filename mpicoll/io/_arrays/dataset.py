"""A stored array, as those who read it see it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._layout import Box, Table
from mpicoll.io._arrays.dtypes import DType


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None


class Info(_Form):
    """A stored value's whole shape and its dtype. A plain Python value has ``()`` and None.

    It unpacks and compares as that pair.
    """

    #: The names of the axes, or None if the file has none.
    dims: tuple[str, ...] | None
    attrs: dict[str, Any]

    def __new__(
        cls,
        shape: tuple[int, ...],
        dtype: np.dtype[Any] | None,
        dims: tuple[str, ...] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Self:
        info = super().__new__(cls, shape, dtype)
        info.dims, info.attrs = dims, dict(attrs or {})
        return info

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, dims={self.dims}, attrs={self.attrs})"


class Dataset(ABC):
    shape: tuple[int, ...]
    dtype: DType
    #: The boxes that are stored in one piece, so that it is wasteful to read a part of one.
    chunks: tuple[int, ...] | None = None
    #: Whether it is a stream, which only one rank should read, from start to end.
    in_order = False
    #: Whether ``fill_mapped`` is the better way even where ``fill`` would waste nothing.
    prefers_maps = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def fill(self, out: Array, box: Box) -> None:
        """Copies a box into ``out``, which may be strided, on a GPU or in another byte order."""

    @classmethod
    def fill_all(cls, reads: Sequence[tuple[Self, Array, Box]]) -> None:
        """``fill`` for several arrays of one file."""
        for dataset, out, box in reads:
            dataset.fill(out, box)

    @abstractmethod
    def cost(self, box: Box) -> int:
        """About the bytes that ``fill`` fetches or decodes."""

    @abstractmethod
    def tiles(self, nbytes: int) -> Table:
        """A tiling with boxes of at most about this size, which are read with no waste."""

    def can_map(self, box: Box) -> bool:
        """Whether ``fill_mapped`` is a good way to read this box."""
        return False

    def fill_mapped(self, out: Array, box: Box, rank: int, size: int) -> None:
        """Like ``fill``, from pages that the ranks of one node share. All must call it."""
        self.fill(out, box)
