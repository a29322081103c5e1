"""An array whose items lie at fixed strides in a file, in C order."""

import copy
import math
import operator
from collections.abc import Sequence
from typing import IO, Self

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._layout import Box, Table
from mpicoll.io._arrays import memory, ranges, tiles
from mpicoll.io._arrays.dtypes import DType
from mpicoll.io._formats.array import FileArray
from mpicoll.io._formats.source import Source, naming

_SMALLEST_MAP = 1 << 20


class Contiguous(FileArray):
    """Without ``strides`` it lies in one piece. With ``is_last``, nothing may follow it."""

    prefers_maps = True

    def __init__(
        self,
        source: Source,
        origin: int,
        shape: tuple[int, ...],
        dtype: DType,
        *,
        strides: Sequence[int] | None = None,
        is_last: bool = False,
    ) -> None:
        self.shape = shape
        #: ``dtype`` may be set to the same in another byte order.
        self.dtype = self.stored_dtype = dtype
        self.in_order = source.size is None
        self._first, self._strides = 0, strides or tiles.byte_strides(shape, dtype.itemsize)
        what = f"the {dtype} array of shape {shape} that its header describes"
        self.data = _Data(source, origin, self._end(), what, is_last)

    @property
    def has_gaps(self) -> bool:
        return self._end() != self.nbytes

    def copy_to(self, scratch: IO[bytes]) -> None:
        """Reads from a copy in this local file from now on."""
        self.data.copy_to(scratch)
        self.in_order = False

    def select(self, ranges: Sequence[range]) -> Self:
        part = copy.copy(self)
        part.shape = tuple(map(len, ranges))
        part._first = self._offset([each.start for each in ranges])
        part._strides = [each.step * n for each, n in zip(ranges, self._strides, strict=True)]
        part.data = copy.copy(self.data)
        part.data.wanted = part._end()
        return part

    def parts(self, box: Box, nbytes: int) -> Table:
        corner = np.array([start for start, _ in box], np.int64)
        return tiles.slabs(tiles.shape_of(box), nbytes // self.dtype.itemsize) + corner[:, None]

    def fill(self, out: Array, box: Box) -> None:
        self._fill(out, box, self.data)

    def cost(self, box: Box) -> int:
        lengths, skip_bytes = tiles.shape_of(box), self.data.access.skip_bytes
        if self.in_order:
            return self.nbytes if math.prod(lengths) else 0
        return ranges.strided_cost(lengths, self._strides, self.dtype.itemsize, skip_bytes)

    def can_map(self, box: Box) -> bool:
        if self.data.source.file is None or self.nbytes < _SMALLEST_MAP:
            return False
        return ranges.is_worth_mapping(tiles.shape_of(box), self._strides, self.dtype.itemsize)

    def fill_mapped(self, out: Array, box: Box, rank: int, size: int) -> None:
        self._fill(out, box, _Mapped(self.data) if out.nbytes >= _SMALLEST_MAP else self.data)

    def _fill(self, out: Array, box: Box, data: ranges.Data) -> None:
        first = self._offset([start for start, _ in box])
        with naming(self.data.source.path):
            ranges.read_strided(out, data, first, self._strides, self.stored_dtype)

    def _offset(self, index: Sequence[int]) -> int:
        return self._first + sum(map(operator.mul, index, self._strides))

    def _end(self) -> int:
        """The offset after its last item."""
        last = [length - 1 for length in self.shape]
        return self._offset(last) + self.dtype.itemsize if all(self.shape) else 0


class _Data:
    """The array's bytes, which must all be there."""

    def __init__(self, source: Source, origin: int, nbytes: int, what: str, is_last: bool) -> None:
        self.source, self.origin = source, origin
        self._nbytes, self._what, self._is_last = nbytes, what, is_last
        #: Where the last read will end.
        self.wanted = nbytes
        self._buffer = memoryview(b"")
        if source.size is not None and source.size < origin + nbytes and nbytes:
            raise self.cut_short()
        if source.size is not None and source.size > origin + nbytes and is_last:
            raise self._too_long()

    @property
    def access(self) -> ranges.Access:
        return ranges.REMOTE if self.source.is_remote else ranges.LOCAL

    def view(self, start: int, stop: int) -> memoryview:
        if len(self._buffer) < stop - start:
            self._buffer = memory.bytes_of(np.empty(stop - start, np.uint8))
        self.read(self._buffer[: stop - start], start)
        return self._buffer[: stop - start]

    def read(self, into: memoryview, start: int) -> None:
        if self.source.read_into(into, self.origin + start) < len(into):
            raise self.cut_short()
        if start + len(into) == self.wanted:
            self.check_end()

    def check_end(self) -> None:
        """Reading a stream to its very end also makes a decompressor verify its checksum."""
        if self.source.size is None:
            stream, end = self.source.stream, self.origin + self._nbytes
            while stream.read(tiles.LARGE_BYTES):
                if self._is_last and stream.tell() > end:
                    raise self._too_long()
            if self._nbytes and stream.tell() < end:
                raise self.cut_short()

    def copy_to(self, scratch: IO[bytes]) -> None:
        for at in range(0, self._nbytes, tiles.LARGE_BYTES):
            scratch.write(self.view(at, min(at + tiles.LARGE_BYTES, self._nbytes)))
        scratch.flush()
        file = ranges.File(scratch.fileno())
        self.source, self.origin = self.source._replace(size=self._nbytes, file=file), 0

    def cut_short(self) -> ValueError:
        return ValueError(f"{self.source.path} is cut short: it ends within {self._what}.")

    def _too_long(self) -> ValueError:
        return ValueError(
            f"{self.source.path} goes on after {self._what}. Save one array per file."
        )


class _Mapped:
    """The same bytes, a window of the page cache at a time."""

    access = ranges.MAPPED

    def __init__(self, data: _Data) -> None:
        self._data = data

    def read(self, into: memoryview, start: int) -> None:
        into[:] = self.view(start, start + len(into))

    def view(self, start: int, stop: int) -> memoryview:
        file, origin = self._data.source.file, self._data.origin
        assert file is not None
        if len(window := file.view(origin + start, origin + stop)) < stop - start:
            raise self._data.cut_short()
        return window
