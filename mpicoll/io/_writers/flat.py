"""Writes a file in which each array lies in one piece, in C order, at a known offset."""

import contextlib
import itertools
import json
import math
import posixpath
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mpicoll._base import collective_errors
from mpicoll._base.arrays import Array
from mpicoll._layout import Box, Table
from mpicoll.io._arrays import memory, tiles
from mpicoll.io._formats import npy
from mpicoll.io._formats.standins import Encoding
from mpicoll.io._storage import Local, Storage
from mpicoll.io._writers.content import Content, Job, Ranks, deliver

_WriteAt = Callable[[memoryview, int], object]

_CACHED_BYTES = 512 << 10  # So much is converted at a time, and written while it is in the cache.


class Place(NamedTuple):
    offset: int
    encoding: Encoding


class Outline(NamedTuple):
    """A file but for its arrays' data."""

    size: int
    #: All other bytes, by their offset.
    metadata: dict[int, bytes]
    #: Of the arrays that have any bytes.
    places: dict[str, Place]


def has_offsets(storage: Storage) -> bool:
    """Whether several ranks can write into one file."""
    return isinstance(storage, Local)


def write(job: Job, path: str, outline: Callable[[], Outline]) -> None:
    """Collective. Rank 0 calls ``outline``."""
    storage = job.storage
    metadata: dict[int, bytes] = {}  # On rank 0.
    streams: list[_Stream] = []
    file = contextlib.ExitStack()

    def create() -> dict[str, Place]:
        size, others, places = outline()
        metadata.update(others)
        if isinstance(storage, Local):
            storage.allocate(path, size)
        else:
            streams.append(_Stream(file.enter_context(storage.create(path, size)), metadata))
            # These come before the close, at which an upload may appear.
            file.callback(job.draft.check, storage)
            file.callback(streams[0].write, memoryview(b""), size)
        return places

    with _closing(job.ranks, file) if not has_offsets(storage) else contextlib.nullcontext():
        places = job.ranks.lead(create)
        if isinstance(storage, Local):
            update(job.ranks, storage, path, job.arrays, places, metadata)
        else:
            _deliver(job.ranks, job.arrays, places, lambda *x: streams[0].write(*x), True)


def update(
    ranks: Ranks,
    storage: Local,
    path: str,
    arrays: Mapping[str, Content],
    places: Mapping[str, Place],
    metadata: Mapping[int, bytes],
) -> None:
    """Collective. Writes arrays and rank 0's metadata into a file that has room, and syncs it."""
    writers: list[_WriteAt] = []
    file = contextlib.ExitStack()

    def write_at(data: memoryview, offset: int) -> None:
        if not writers:  # A rank with nothing to write neither opens nor syncs the file.
            writers.append(file.enter_context(storage.update(path)))
        writers[0](data, offset)

    def end() -> None:
        for offset, data in metadata.items() if collective_errors.place(ranks.comm)[0] == 0 else ():
            write_at(memoryview(data), offset)

    with _closing(ranks, file, end):
        _deliver(ranks, arrays, places, write_at, False)


def _deliver(
    ranks: Ranks,
    arrays: Mapping[str, Content],
    places: Mapping[str, Place],
    write_at: _WriteAt,
    in_order: bool,
) -> None:
    ordered = [
        (arrays[name], places[name]) for name in sorted(places, key=lambda n: places[n].offset)
    ]
    deliver(ranks, [(x, _Sink(x.shape, place, write_at, in_order)) for x, place in ordered])


@contextlib.contextmanager
def _closing(
    ranks: Ranks, file: contextlib.ExitStack, last: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """If the block succeeds, a failure of ``last`` or of the close raises on all ranks."""

    def close() -> None:
        last()
        file.close()

    try:
        yield
        ranks.run(close)
    except BaseException as error:
        with contextlib.suppress(Exception):  # The first error says more.
            file.__exit__(type(error), error, None)
        raise


def write_npy(job: Job) -> None:
    [name] = job.arrays
    _write_npy(job, job.draft.content, name)


def write_npy_folder(job: Job) -> None:
    """For one process."""
    job.storage.make_folder(job.draft.content)
    if job.attributes:
        text = (json.dumps(job.attributes, indent=2) + "\n").encode()
        with job.storage.create(posixpath.join(job.draft.content, "values.json"), len(text)) as put:
            put(memoryview(text))
    for name in job.arrays:
        path = posixpath.join(job.draft.content, f"{name}.npy")
        job.storage.make_folder(posixpath.dirname(path))
        _write_npy(job, path, name)
        job.storage.sync_folder(posixpath.dirname(path))


def _write_npy(job: Job, path: str, name: str) -> None:
    shape, dtype = job.arrays[name].shape, job.arrays[name].dtype

    def outline() -> Outline:
        if (plain := npy.describable(dtype)) != dtype:
            message = (
                f"{name}: .npy cannot describe {dtype!s:.200}, so it is stored as {plain!s:.200}"
            )
            warnings.warn(message, stacklevel=1)
        head, nbytes = npy.header(dtype, shape), math.prod(shape) * dtype.itemsize
        places = {name: Place(len(head), Encoding(dtype, dtype))} if nbytes else {}
        return Outline(len(head) + nbytes, {0: head}, places)

    write(job, path, outline)


class _Sink:
    def __init__(
        self, shape: tuple[int, ...], place: Place, write_at: _WriteAt, in_order: bool
    ) -> None:
        self._shape, self._place, self._write_at = shape, place, write_at
        self.in_order = in_order
        encoding = place.encoding
        self._itemsize = (encoding.real if encoding.as_bytes else encoding.stored).itemsize
        self._piece_bytes = tiles.TILE_BYTES if encoding.stored == encoding.real else _CACHED_BYTES

    def tiles(self, nbytes: int) -> Table:
        return tiles.slabs(self._shape, nbytes // self._place.encoding.real.itemsize)

    def suits(self, box: Box) -> bool:
        run = math.prod(tiles.shape_of(box)[tiles.run_axis(self._shape, box) :])
        return run * self._itemsize >= tiles.LARGE_BYTES or box == tiles.whole(self._shape)

    def put(self, x: Array, box: Box) -> None:
        origin, encoding = self._place
        strides = tiles.byte_strides(self._shape, self._itemsize)
        origin += sum(start * stride for (start, _), stride in zip(box, strides, strict=True))
        for index in itertools.product(*map(range, x.shape[: tiles.run_axis(self._shape, box)])):
            offset = origin + sum(at * stride for at, stride in zip(index, strides, strict=False))
            for piece in memory.stream(x[(*index, ...)], encoding.real):
                items = np.frombuffer(piece, encoding.real)
                step = max(self._piece_bytes // items.itemsize, 1)
                for at in range(0, len(items), step):
                    data = memory.bytes_of(encoding.encode(items[at : at + step]))
                    self._write_at(data, offset)
                    offset += len(data)


class _Stream:
    """Puts the metadata in between the arrays, for a file that can only be written in order."""

    def __init__(self, put: Callable[[memoryview], object], metadata: Mapping[int, bytes]) -> None:
        self._put, self._metadata = put, metadata
        self._position = 0

    def write(self, data: memoryview, offset: int) -> None:
        while self._position < offset and self._position in self._metadata:
            self._append(memoryview(self._metadata[self._position]))
        if self._position != offset:
            raise OSError(f"bytes {self._position} to {offset} were not written")
        if data:
            self._append(data)

    def _append(self, data: memoryview) -> None:
        self._put(data)
        self._position += len(data)
