"""Reads any box of a stored array from just the chunks that hold it, each checked once."""

from __future__ import annotations

import contextlib
import math
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from crc32c import crc32c

from mpicoll._layout import Box, intersect, slices_within
from mpicoll.errors import CheckpointError
from mpicoll.io import _together
from mpicoll.io._checkpoint import dtypes, manifest, memory
from mpicoll.io._checkpoint.storage import ReadInto, Storage

_REMEDY = "Restore the file from a copy, or use an earlier checkpoint."


class Reader:
    """The arrays of one checkpoint."""

    def __init__(self, storage: Storage, folder: str, chunk_bytes: int) -> None:
        self._storage = storage
        self._folder = folder
        self._chunk_bytes = chunk_bytes
        self._buffer = memoryview(b"")

    def fill(self, out: Any, array: manifest.Array, box: Box, *, opaque: bool = False) -> None:
        """Copies a box of the array into ``out``, which has its shape."""
        dtype = dtypes.decode(array.dtype, opaque=opaque)
        hits, overlaps = intersect(array.boxes, box)
        parts = slices_within(overlaps, (start for start, _ in box))
        for hit, overlap, part in zip(hits.tolist(), overlaps, parts, strict=True):
            starts, stops = array.boxes[hit].T
            shape = (stops - starts).tolist()
            strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
            first = int((overlap[:, 0] - starts) @ np.array(strides, np.int64))
            nbytes = math.prod(shape) * dtype.itemsize
            with self._open(array.files[hit], nbytes, dtype.itemsize) as chunks:
                self._copy(out[(*part, ...)], chunks, first, strides, dtype)

    def verify(self, file: manifest.File, nbytes: int, advance: Callable[[int], object]) -> None:
        """Checks a whole file with this much data, and reports the bytes done as it goes."""
        with self._open(file, nbytes, 1) as chunks:
            for start in range(0, nbytes, self._storage.window_bytes):
                advance(len(chunks.view(start, min(start + self._storage.window_bytes, nbytes))))
            if extra := self._storage.size(chunks.path) - file.offset - nbytes:
                raise CheckpointError(f"{chunks.path} is damaged: it is {extra} bytes too long.")

    @contextlib.contextmanager
    def _open(self, file: manifest.File, nbytes: int, itemsize: int) -> Iterator[_Chunks]:
        widest = max(self._storage.window_bytes, itemsize) + 2 * self._chunk_bytes
        if len(self._buffer) < min(widest, nbytes):
            self._buffer = memory.bytes_of(np.empty(min(widest, nbytes), np.uint8))
        path = posixpath.join(self._folder, file.path)
        try:
            with _together.naming(path), self._storage.open(path) as read_into:
                yield _Chunks(read_into, path, file, nbytes, self._chunk_bytes, self._buffer)
        except FileNotFoundError as error:
            raise CheckpointError(f"{path} is missing. {_REMEDY}") from error

    def _copy(
        self, out: Any, chunks: _Chunks, first: int, strides: list[int], dtype: dtypes.DType
    ) -> None:
        """Fills ``out`` from items that lie at these strides from byte ``first`` of the data.

        A part that is too wide for the buffer, or has gaps worth skipping, is cut along its
        outermost axis, where the gaps are widest.
        """
        extents = [(length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)]
        span = sum(extents) + dtype.itemsize
        if span == out.nbytes and self._storage.reads_in_place and memory.is_flat(out, dtype):
            chunks.read(memory.bytes_of(out), first, self._storage.window_bytes)
            return
        axis = next((axis for axis, extent in enumerate(extents) if extent), None)
        if axis is not None:
            stride, row = strides[axis], span - extents[axis]
            skips = stride - row > max(self._chunk_bytes, self._storage.skip_bytes)
            if skips or span > self._storage.window_bytes:
                step = 1 if skips else max(self._storage.window_bytes // stride, 1)
                for at in range(0, out.shape[axis], step):
                    part = out[(slice(None),) * axis + (slice(at, at + step),)]
                    self._copy(part, chunks, first + at * stride, strides, dtype)
                return
        memory.copy(out, np.ndarray(out.shape, dtype, chunks.view(first, first + span), 0, strides))


class _Chunks:
    """One file's checked data, for requests that move forwards. Offsets leave out the header."""

    def __init__(
        self,
        read_into: ReadInto,
        path: str,
        file: manifest.File,
        nbytes: int,
        chunk_bytes: int,
        buffer: memoryview,
    ) -> None:
        self.path = path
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

    def read(self, into: memoryview, start: int, window_bytes: int) -> None:
        """Whole chunks go straight to their destination, and the ragged ends through the buffer."""
        stop = start + len(into)
        first = min(start + -start % self._chunk, stop)
        last = stop if stop == self._nbytes else max(stop - stop % self._chunk, first)
        if start < first:
            into[: first - start] = self.view(start, first)
        step = max(window_bytes // self._chunk, 1) * self._chunk
        for at in range(first, last, step):
            self._read_whole(into[at - start : min(at + step, last) - start], at)
        if last < stop:
            into[last - start :] = self.view(last, stop)

    def _read_whole(self, into: memoryview, start: int) -> None:
        self._read_raw(into, self._offset + start)
        for index, at in enumerate(range(0, len(into), self._chunk), start // self._chunk):
            chunk = into[at : at + self._chunk]
            if crc32c(chunk, gil_release_mode=0) != self._checksums[index]:
                raise self._damaged(self._offset + start + at, len(chunk))

    def _read_raw(self, into: memoryview, position: int) -> None:
        if self._read_into(into, position) < len(into):
            size = self._offset + self._nbytes
            raise CheckpointError(
                f"{self.path} is cut short: it should have {size} bytes. {_REMEDY}"
            )

    def _damaged(self, position: int, count: int) -> CheckpointError:
        return CheckpointError(
            f"{self.path} is damaged: bytes {position} to {position + count - 1} do not match "
            f"their checksum. {_REMEDY}"
        )
