"""Reads any box of a stored array from just the chunks that hold it, each checked once."""

from __future__ import annotations

import contextlib
import posixpath
import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from crc32c import crc32c

from mpicoll._base.arrays import Array, on_device, segments
from mpicoll._layout import Box, Table, intersect
from mpicoll.errors import CheckpointError
from mpicoll.io import _messages
from mpicoll.io._arrays import dtypes, long_doubles, memory, ranges, tiles
from mpicoll.io._arrays.dataset import Dataset
from mpicoll.io._arrays.plain import Key
from mpicoll.io._checkpoint import index
from mpicoll.io._storage import Local, Storage

_SLAB_BYTES = 16 << 20  # Mapped at a time.
_CHECKSUM = struct.Struct("<I")
_REMEDY = "Restore the file from a copy, or use an earlier checkpoint."


class Reader:
    """The files of one checkpoint."""

    def __init__(self, storage: Storage, folder: str, chunk_bytes: int) -> None:
        self.access = storage.access._replace(
            skip_bytes=max(chunk_bytes - 1, storage.access.skip_bytes)
        )
        self.is_local = isinstance(storage, Local)
        self._storage = storage
        self._folder = folder
        self.chunk_bytes = chunk_bytes
        self._buffer = memoryview(b"")

    def verify(self, blocks: list[index.Block], advance: Callable[[int], object]) -> None:
        """Checks the whole file that holds these blocks, and reports the bytes done as it goes."""
        file, size = blocks[0].file, max(block.start + block.nbytes for block in blocks)
        with self.open(blocks) as opened:
            header, expected = bytearray(file.header_bytes), file.header_checksum
            opened.read(memoryview(header), 0)
            if expected is None:
                expected = crc32c(index.header(size - len(header)))
            if crc32c(header) != expected:
                raise opened.damaged(0, len(header))
            for block in blocks:
                chunks, window = self.chunks(opened, block, 1), self.access.window_bytes
                for start in range(0, block.nbytes, window):
                    advance(len(chunks.view(start, min(start + window, block.nbytes))))
            if extra := self._storage.size(opened.path) - size:
                raise CheckpointError(f"{opened.path} is damaged: it is {extra} bytes too long.")

    @contextlib.contextmanager
    def open(self, blocks: list[index.Block]) -> Iterator[_File]:
        """The file of these blocks, which are to be read in their order."""
        path = posixpath.join(self._folder, blocks[0].file.path)
        runs: dict[int, int] = {}
        for block in blocks[::-1]:
            if block.nbytes <= self.chunk_bytes:
                stop = runs.get(block.start + block.nbytes, block.start + block.nbytes)
                runs[block.start] = stop
        try:
            with _messages.naming(path), self._storage.open(path) as read_into:
                yield _File(path, read_into, runs, self.access.window_bytes)
        except FileNotFoundError as error:
            raise CheckpointError(f"{path} is missing. {_REMEDY}") from error

    def chunks(self, file: _File, block: index.Block, itemsize: int) -> _Chunks:
        needed = min(max(self.access.window_bytes, itemsize) + 2 * self.chunk_bytes, block.nbytes)
        if len(self._buffer) < needed:
            self._buffer = memory.bytes_of(np.empty(needed, np.uint8))
        return _Chunks(file, block, self.access, self.chunk_bytes, self._buffer)


class Stored(Dataset):
    """One array of a checkpoint. With ``opaque``, ml_dtypes' types are void."""

    def __init__(
        self, reader: Reader, key: Key, array: index.Array, *, opaque: bool = False
    ) -> None:
        self._reader, self._key, self._array, self._tiling = reader, key, array, array.tiling
        self.shape, self.dtype = array.shape, dtype_of(key, array, opaque=opaque)
        if array.long_double not in (None, long_doubles.NATIVE):
            raise CheckpointError(
                f"{key} holds long doubles in the {array.long_double!r:.40} format, but this "
                f"processor's is {long_doubles.NATIVE!r}. {long_doubles.REMEDY}"
            )

    def fill(self, out: Array, box: Box) -> None:
        self.fill_all([(self, out, box)])

    @classmethod
    def fill_all(cls, reads: Sequence[tuple[Stored, Array, Box]]) -> None:
        """Each file is opened once, and read forwards."""
        reader = reads[0][0]._reader
        by_file: dict[index.File, list[tuple[index.Block, int, Box, Stored, Array, Box]]] = {}
        for stored, out, box in reads:
            for at, overlap in stored._tiling.overlaps(box):
                block = stored._array.block(at, reader.chunk_bytes)
                by_file.setdefault(block.file, []).append((block, at, overlap, stored, out, box))
        for parts in by_file.values():
            parts.sort(key=lambda part: part[0].start)
            with reader.open([part[0] for part in parts]) as file:
                for block, at, overlap, stored, out, box in parts:
                    chunks = reader.chunks(file, block, stored.dtype.itemsize)
                    part = out if overlap == box else out[(*tiles.within(overlap, box), ...)]
                    held = stored._tiling.boxes[at]
                    if overlap == held and chunks.is_short and memory.is_flat(part, stored.dtype):
                        chunks.read_whole(memory.bytes_of(part), 0)
                    else:
                        strides = tiles.byte_strides(tiles.shape_of(held), stored.dtype.itemsize)
                        axes = zip(overlap, held, strides, strict=True)
                        first = sum([(a[0] - b[0]) * stride for a, b, stride in axes])
                        ranges.read_strided(part, chunks, first, strides, stored.dtype)
        for stored, out, _ in reads:
            stored._check_long_doubles(out)

    def cost(self, box: Box) -> int:
        if tiles.shape_of(box) == self.shape:
            return self.nbytes
        itemsize, request_bytes = self.dtype.itemsize, self._reader.access.skip_bytes
        return sum(
            [ranges.strided_cost(*each, itemsize, request_bytes) for each in self._parts(box)]
        )

    def tiles(self, nbytes: int) -> Table:
        most, corners = nbytes // self.dtype.itemsize, self._tiling.table[..., :1]
        pairs = zip(self._tiling.shapes, corners, strict=True)
        return np.concatenate([tiles.slabs(shape, most) + corner for shape, corner in pairs])

    def can_map(self, box: Box) -> bool:
        return self._reader.is_local and all(
            ranges.is_worth_mapping(*each, self.dtype.itemsize) for each in self._parts(box)
        )

    def fill_mapped(self, out: Array, box: Box, rank: int, size: int) -> None:
        """The ranks check the blocks' slabs in turn, and each copies its part of every slab."""
        reader, itemsize, turn = self._reader, self.dtype.itemsize, 0
        for number, shape in enumerate(self._tiling.shapes):
            strides = np.array(tiles.byte_strides(shape, itemsize), np.int64)
            slabs = tiles.slabs(shape, _SLAB_BYTES // itemsize)
            edges = [*(slabs[..., 0] @ strides).tolist(), int(strides[0]) * shape[0]]
            slabs += self._tiling.table[number, :, :1]
            hits, overlaps = intersect(slabs, box)
            parts = dict(zip(hits.tolist(), tiles.boxes_in(overlaps), strict=True))
            checked = range((rank - turn) % size, len(slabs), size)
            turn += len(slabs)
            if not parts and not checked:
                continue
            with reader.open([block := self._array.block(number, reader.chunk_bytes)]) as file:
                chunks = reader.chunks(file, block, itemsize)
                for at in sorted({*parts, *checked}):
                    slab = chunks.map(edges[at], edges[at + 1], check=at in checked)
                    if at in parts:
                        held = tiles.box_at(slabs, at)
                        items = np.ndarray(tiles.shape_of(held), self.dtype, slab)
                        part = tiles.within(parts[at], box)
                        memory.copy(out[part], items[tiles.within(parts[at], held)])
        self._check_long_doubles(out)

    def _parts(self, box: Box) -> Iterator[tuple[tuple[int, ...], list[int]]]:
        """The shape of the box's part in each block that it meets, and that block's strides."""
        for at, overlap in self._tiling.overlaps(box):
            strides = tiles.byte_strides(self._tiling.shapes[at], self.dtype.itemsize)
            yield tiles.shape_of(overlap), strides

    def _check_long_doubles(self, out: Array) -> None:
        """For manifests that do not name their format."""
        if self._array.long_double or not long_doubles.occur_in(self.dtype) or on_device(out):
            return
        for segment in segments(out.shape, tiles.TILE_BYTES // self.dtype.itemsize):
            long_doubles.checked(out[segment], str(self._key))


def dtype_of(key: Key, array: index.Array, *, opaque: bool = False) -> dtypes.DType:
    try:
        return dtypes.decode(array.dtype, opaque=opaque)
    except (ImportError, TypeError, ValueError) as error:
        raise CheckpointError(f"{key} cannot be read: {error}") from error


class _File:
    """Short blocks that follow one another are fetched together.

    ``runs`` has, by the start of each short block that is wanted, the end of its run.
    """

    def __init__(
        self, path: str, read_into: ranges.ReadInto, runs: dict[int, int], window_bytes: int
    ) -> None:
        self.path, self._read_into = path, read_into
        self._runs, self._window_bytes = runs, window_bytes
        self._start, self._held = 0, memoryview(b"")

    def read(self, into: memoryview, start: int) -> None:
        stop = start + len(into)
        if not self._start <= start < stop <= self._start + len(self._held):
            if (ahead := min(self._runs.get(start, 0) - start, self._window_bytes)) <= len(into):
                return self._require(self._read_into(into, start), len(into), start)
            room = memoryview(bytearray(ahead))
            self._start, self._held = start, room[: self._read_into(room, start)]
            self._require(len(self._held), len(into), start)
        into[:] = self._held[start - self._start : stop - self._start]

    def map(self, start: int, stop: int) -> memoryview:
        assert isinstance(self._read_into, ranges.File)
        data = self._read_into.view(start, stop)
        self._require(len(data), stop - start, start)
        return data

    def damaged(self, start: int, count: int) -> CheckpointError:
        return CheckpointError(
            f"{self.path} is damaged: bytes {start} to {start + count - 1} do not match "
            f"their checksum. {_REMEDY}"
        )

    def _require(self, found: int, wanted: int, start: int) -> None:
        if found < wanted:
            raise CheckpointError(
                f"{self.path} is cut short: it should have at least {start + wanted} bytes. "
                f"{_REMEDY}"
            )


class _Chunks:
    """One block's checked data, for requests that move forwards."""

    def __init__(
        self,
        file: _File,
        block: index.Block,
        access: ranges.Access,
        chunk_bytes: int,
        buffer: memoryview,
    ) -> None:
        self.access, self.is_short = access, block.nbytes <= chunk_bytes
        self._file, self._chunk, self._buffer = file, chunk_bytes, buffer
        _, self._offset, self._nbytes, self._checksums = block
        self._start = self._stop = 0  # What the buffer holds.

    def view(self, start: int, stop: int) -> memoryview:
        """These bytes, in the buffer."""
        if stop > self._stop:
            first = start - start % self._chunk
            last = min(stop + -stop % self._chunk, self._nbytes)
            if kept := max(self._stop - first, 0):
                self._buffer[:kept] = self._buffer[first - self._start : self._stop - self._start]
            self.read_whole(self._buffer[kept : last - first], first + kept)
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
            self.read_whole(into[at - start : min(at + step, last) - start], at)
        if last < stop:
            into[last - start :] = self.view(last, stop)

    def map(self, start: int, stop: int, *, check: bool) -> memoryview:
        """These bytes of a local file, in place. ``check`` is for the chunks that begin in them."""
        last = min(stop + -stop % self._chunk, self._nbytes)
        data = self._file.map(self._offset + start, self._offset + last)
        if check:
            ragged = -start % self._chunk
            self._check(data[ragged:], start + ragged)
        return data[: stop - start]

    def read_whole(self, into: memoryview, start: int) -> None:
        """Chunks, from the start of one."""
        self._file.read(into, self._offset + start)
        self._check(into, start)

    def _check(self, data: memoryview, start: int) -> None:
        for number, at in enumerate(range(0, len(data), self._chunk), start // self._chunk):
            chunk = data[at : at + self._chunk]
            if crc32c(chunk, 0, 0) != _CHECKSUM.unpack_from(self._checksums, 4 * number)[0]:
                raise self._file.damaged(self._offset + start + at, len(chunk))
