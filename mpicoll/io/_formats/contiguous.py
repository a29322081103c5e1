"""An array that lies in one piece in a file, in C or Fortran order."""

import math
import shutil
from typing import IO

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._layout import Box, Table
from mpicoll.io._arrays import memory, ranges, tiles
from mpicoll.io._arrays.dataset import Dataset
from mpicoll.io._arrays.dtypes import DType
from mpicoll.io._formats.source import Source, naming

_SMALLEST_MAP = 1 << 20


class Contiguous(Dataset):
    """With ``is_last``, nothing may follow the array in the file."""

    prefers_maps = True

    def __init__(
        self,
        source: Source,
        origin: int,
        shape: tuple[int, ...],
        dtype: DType,
        *,
        fortran: bool = False,
        is_last: bool = False,
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self.fortran = fortran and sum(length > 1 for length in shape) > 1
        self.in_order = source.size is None
        what = f"the {dtype} array of shape {shape} that its header describes"
        self.data = _Data(source, origin, self.nbytes, what, is_last)
        self._order = slice(None, None, -1 if self.fortran else 1)  # Turns it into C order.

    def copy_to(self, scratch: IO[bytes]) -> None:
        """Reads from a copy in this local file from now on."""
        self.data.copy_to(scratch)
        self.in_order = False

    def fill(self, out: Array, box: Box) -> None:
        self._fill(out, box, self.data)

    def cost(self, box: Box) -> int:
        if self.in_order:
            return self.nbytes if math.prod(tiles.shape_of(box)) else 0
        order, skip_bytes = self._order, self.data.access.skip_bytes
        return ranges.cost(self.shape[order], box[order], self.dtype.itemsize, skip_bytes)

    def tiles(self, nbytes: int) -> Table:
        order = self._order
        return tiles.slabs(self.shape[order], nbytes // self.dtype.itemsize)[:, order]

    def can_map(self, box: Box) -> bool:
        order = self._order
        return self.data.source.file is not None and ranges.is_worth_mapping(
            self.shape[order], box[order], self.dtype.itemsize
        )

    def fill_mapped(self, out: Array, box: Box, rank: int, size: int) -> None:
        self._fill(out, box, _Mapped(self.data) if out.nbytes >= _SMALLEST_MAP else self.data)

    def _fill(self, out: Array, box: Box, data: ranges.Data) -> None:
        order = self._order
        with naming(self.data.source.path):
            target = out.T if self.fortran else out
            ranges.read_box(target, data, self.shape[order], box[order], self.dtype)


class _Data:
    """The array's bytes, which must all be there."""

    def __init__(self, source: Source, origin: int, nbytes: int, what: str, is_last: bool) -> None:
        self.source, self.origin = source, origin
        self._nbytes, self._what, self._is_last = nbytes, what, is_last
        self._buffer = memoryview(b"")
        if source.size is not None and source.size < origin + nbytes:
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
        if start + len(into) == self._nbytes:
            self.check_end()

    def check_end(self) -> None:
        """Reading a stream to its very end also makes a decompressor verify its checksum."""
        if self.source.size is None:
            more = self.source.read_into(memoryview(bytearray(1)), self.origin + self._nbytes)
            if more and self._is_last:
                raise self._too_long()

    def copy_to(self, scratch: IO[bytes]) -> None:
        self.source.stream.seek(self.origin)
        shutil.copyfileobj(self.source.stream, scratch, tiles.LARGE_BYTES)
        scratch.flush()
        if scratch.tell() != self._nbytes:
            raise self.cut_short() if scratch.tell() < self._nbytes else self._too_long()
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
