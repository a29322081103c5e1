"""Reads any box of a stored array from just the chunks that hold it, each checked once."""

from __future__ import annotations

import contextlib
import math
import posixpath
from collections.abc import Callable, Iterator

import numpy as np

from mpicoll._base.arrays import Array, on_device, segments
from mpicoll._layout import Box, Table, intersect
from mpicoll.errors import CheckpointError
from mpicoll.io import _messages
from mpicoll.io._arrays import dtypes, long_doubles, memory, ranges, tiles
from mpicoll.io._arrays.dataset import Dataset
from mpicoll.io._arrays.plain import Key
from mpicoll.io._checkpoint import manifest
from mpicoll.io._checkpoint.checksums import crc32c
from mpicoll.io._storage import Local, Storage

_SLAB_BYTES = 16 << 20  # Mapped at a time.
_REMEDY = "Restore the file from a copy, or use an earlier checkpoint."
_OTHER_PROCESSOR = "Load it on the kind of processor that saved it, and save it as float64."


class Reader:
    """The files of one checkpoint."""

    def __init__(self, storage: Storage, folder: str, chunk_bytes: int) -> None:
        self.access = storage.access._replace(
            skip_bytes=max(chunk_bytes - 1, storage.access.skip_bytes)
        )
        self.is_local = isinstance(storage, Local)
        self._storage = storage
        self._folder = folder
        self._chunk_bytes = chunk_bytes
        self._buffer = memoryview(b"")

    def verify(self, file: manifest.File, nbytes: int, advance: Callable[[int], object]) -> None:
        """Checks a whole file with this much data, and reports the bytes done as it goes."""
        with self.open(file, nbytes, 1) as chunks:
            for start in range(0, nbytes, self.access.window_bytes):
                advance(len(chunks.view(start, min(start + self.access.window_bytes, nbytes))))
            if extra := self._storage.size(chunks.path) - file.offset - nbytes:
                raise CheckpointError(f"{chunks.path} is damaged: it is {extra} bytes too long.")

    @contextlib.contextmanager
    def open(self, file: manifest.File, nbytes: int, itemsize: int) -> Iterator[_Chunks]:
        widest = max(self.access.window_bytes, itemsize) + 2 * self._chunk_bytes
        if len(self._buffer) < min(widest, nbytes):
            self._buffer = memory.bytes_of(np.empty(min(widest, nbytes), np.uint8))
        path = posixpath.join(self._folder, file.path)
        try:
            with _messages.naming(path), self._storage.open(path) as read_into:
                yield _Chunks(
                    read_into, self.access, path, file, nbytes, self._chunk_bytes, self._buffer
                )
        except FileNotFoundError as error:
            raise CheckpointError(f"{path} is missing. {_REMEDY}") from error


class Stored(Dataset):
    """One array of a checkpoint. With ``opaque``, ml_dtypes' types are void."""

    def __init__(
        self, reader: Reader, key: Key, array: manifest.Array, *, opaque: bool = False
    ) -> None:
        self._reader, self._key, self._array = reader, key, array
        self.shape, self.dtype = array.shape, dtype_of(key, array, opaque=opaque)
        if array.long_double not in (None, long_doubles.NATIVE):
            raise CheckpointError(
                f"{key} holds long doubles in the {array.long_double!r:.40} format, but this "
                f"processor's is {long_doubles.NATIVE!r}. {_OTHER_PROCESSOR}"
            )

    def fill(self, out: Array, box: Box) -> None:
        for hit, shape, overlap, local in self._overlaps(box):
            with self._open(hit, shape) as chunks:
                part = out[(*tiles.within(overlap, box), ...)]
                ranges.read_box(part, chunks, shape, local, self.dtype)
        self._check_long_doubles(out)

    def cost(self, box: Box) -> int:
        itemsize, request_bytes = self.dtype.itemsize, self._reader.access.skip_bytes
        found = self._overlaps(box)
        return sum(ranges.cost(shape, part, itemsize, request_bytes) for _, shape, _, part in found)

    def tiles(self, nbytes: int) -> Table:
        tables = [
            tiles.slabs((stops - starts).tolist(), nbytes // self.dtype.itemsize) + starts[:, None]
            for starts, stops in self._array.boxes.transpose(0, 2, 1)
        ]
        return np.concatenate(tables)

    def can_map(self, box: Box) -> bool:
        itemsize = self.dtype.itemsize
        return self._reader.is_local and all(
            ranges.is_worth_mapping(
                tiles.shape_of(part), tiles.byte_strides(shape, itemsize), itemsize
            )
            for _, shape, _, part in self._overlaps(box)
        )

    def fill_mapped(self, out: Array, box: Box, rank: int, size: int) -> None:
        """The ranks check the files' slabs in turn, and each copies its part of every slab."""
        itemsize, turn = self.dtype.itemsize, 0
        for index, (starts, stops) in enumerate(self._array.boxes.transpose(0, 2, 1)):
            shape = tuple((stops - starts).tolist())
            strides = np.array(tiles.byte_strides(shape, itemsize), np.int64)
            slabs = tiles.slabs(shape, _SLAB_BYTES // itemsize)
            edges = [*(slabs[..., 0] @ strides).tolist(), int(strides[0]) * shape[0]]
            hits, overlaps = intersect(slabs + starts[:, None], box)
            parts = dict(zip(hits.tolist(), tiles.boxes_in(overlaps), strict=True))
            checked = range((rank - turn) % size, len(slabs), size)
            turn += len(slabs)
            if not parts and not checked:
                continue
            with self._open(index, shape) as chunks:
                for at in sorted({*parts, *checked}):
                    slab = chunks.map(edges[at], edges[at + 1], check=at in checked)
                    if at in parts:
                        held = tiles.box_at(slabs[at, None] + starts[:, None], 0)
                        items = np.ndarray(tiles.shape_of(held), self.dtype, slab)
                        part = tiles.within(parts[at], box)
                        memory.copy(out[part], items[tiles.within(parts[at], held)])
        self._check_long_doubles(out)

    def _overlaps(self, box: Box) -> Iterator[tuple[int, tuple[int, ...], Box, Box]]:
        """Each file that meets the box: its index, its shape, and their overlap in both frames."""
        hits, overlaps = intersect(self._array.boxes, box)
        files = self._array.boxes[hits]
        shapes = map(tiles.shape_of, tiles.boxes_in(files))
        local = tiles.boxes_in(overlaps - files[..., :1])
        return zip(hits.tolist(), shapes, tiles.boxes_in(overlaps), local, strict=True)

    def _open(
        self, index: int, shape: tuple[int, ...]
    ) -> contextlib.AbstractContextManager[_Chunks]:
        itemsize = self.dtype.itemsize
        return self._reader.open(self._array.files[index], math.prod(shape) * itemsize, itemsize)

    def _check_long_doubles(self, out: Array) -> None:
        """For manifests that do not name their format."""
        if self._array.long_double or not long_doubles.occur_in(self.dtype) or on_device(out):
            return
        for segment in segments(out.shape, tiles.TILE_BYTES // self.dtype.itemsize):
            if long_doubles.are_foreign(out[segment]):
                raise CheckpointError(
                    f"{self._key} holds long doubles that are not in this processor's format, "
                    f"{long_doubles.NATIVE!r}. {_OTHER_PROCESSOR}"
                )


def dtype_of(key: Key, array: manifest.Array, *, opaque: bool = False) -> dtypes.DType:
    try:
        return dtypes.decode(array.dtype, opaque=opaque)
    except (ImportError, TypeError, ValueError) as error:
        raise CheckpointError(f"{key} cannot be read: {error}") from error


class _Chunks:
    """One file's checked data, for requests that move forwards. Offsets leave out the header."""

    def __init__(
        self,
        read_into: ranges.ReadInto,
        access: ranges.Access,
        path: str,
        file: manifest.File,
        nbytes: int,
        chunk_bytes: int,
        buffer: memoryview,
    ) -> None:
        self.path, self.access = path, access
        self._read_into = read_into
        self._offset = file.offset
        self._nbytes = nbytes
        self._chunk = chunk_bytes
        self._buffer = buffer
        self._start = self._stop = 0  # What the buffer holds.
        expected, *self._checksums = np.frombuffer(file.checksums, "<u4").tolist()
        header = memoryview(bytearray(file.offset))
        self._read_raw(header, 0)
        if crc32c(header) != expected:
            raise self._damaged(0, file.offset)

    def view(self, start: int, stop: int) -> memoryview:
        """These bytes, in the buffer."""
        if stop > self._stop:
            first = start - start % self._chunk
            last = min(stop + -stop % self._chunk, self._nbytes)
            if kept := max(self._stop - first, 0):
                self._buffer[:kept] = self._buffer[first - self._start : self._stop - self._start]
            self._read_whole(self._buffer[kept : last - first], first + kept)
            self._start, self._stop = first, last
        return self._buffer[start - self._start : stop - self._start]

    def read(self, into: memoryview, start: int) -> None:
        """Whole chunks go straight to their destination, and the ragged ends through the buffer."""
        stop = start + len(into)
        first = min(start + -start % self._chunk, stop)
        last = stop if stop == self._nbytes else max(stop - stop % self._chunk, first)
        if start < first:
            into[: first - start] = self.view(start, first)
        step = max(self.access.window_bytes // self._chunk, 1) * self._chunk
        for at in range(first, last, step):
            self._read_whole(into[at - start : min(at + step, last) - start], at)
        if last < stop:
            into[last - start :] = self.view(last, stop)

    def map(self, start: int, stop: int, *, check: bool) -> memoryview:
        """These bytes of a local file, in place. ``check`` is for the chunks that begin in them."""
        assert isinstance(self._read_into, ranges.File)
        last = min(stop + -stop % self._chunk, self._nbytes)
        data = self._read_into.view(self._offset + start, self._offset + last)
        if len(data) < last - start:
            raise self._cut_short()
        if check:
            ragged = -start % self._chunk
            self._check(data[ragged:], start + ragged)
        return data[: stop - start]

    def _read_whole(self, into: memoryview, start: int) -> None:
        self._read_raw(into, self._offset + start)
        self._check(into, start)

    def _check(self, data: memoryview, start: int) -> None:
        for index, at in enumerate(range(0, len(data), self._chunk), start // self._chunk):
            chunk = data[at : at + self._chunk]
            if crc32c(chunk) != self._checksums[index]:
                raise self._damaged(self._offset + start + at, len(chunk))

    def _read_raw(self, into: memoryview, position: int) -> None:
        if self._read_into(into, position) < len(into):
            raise self._cut_short()

    def _cut_short(self) -> CheckpointError:
        size = self._offset + self._nbytes
        return CheckpointError(f"{self.path} is cut short: it should have {size} bytes. {_REMEDY}")

    def _damaged(self, position: int, count: int) -> CheckpointError:
        return CheckpointError(
            f"{self.path} is damaged: bytes {position} to {position + count - 1} do not match "
            f"their checksum. {_REMEDY}"
        )
