"""A series in netCDF. Each step is a record, which the count in the header commits."""

import os
import struct
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from mpicoll._base.arrays import native
from mpicoll.io._arrays.dataset import Info
from mpicoll.io._formats import classic
from mpicoll.io._formats.zarr import SERIES
from mpicoll.io._series.file import FOREIGN, File
from mpicoll.io._storage import Local, Storage
from mpicoll.io._writers import flat, netcdf
from mpicoll.io._writers.content import Held, Ranks
from mpicoll.io._writers.draft import refusal
from mpicoll.io._writers.names import TIME

_TIME = struct.Struct(">d")
_COUNT_AT = len(netcdf.MAGIC)


class NetcdfFile(File):
    def __init__(self, storage: Storage, path: str) -> None:
        self.path = path
        if not os.path.isfile(path) or storage.read(path, _COUNT_AT) != netcdf.MAGIC:
            raise refusal(path, FOREIGN)
        with open(path, "rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            header = classic.Header(path, stream, size)
            length = stream.tell()
            stream.seek(0)
            self._header = bytearray(stream.read(length))
        recorded = {name: each for name, each in header.variables.items() if each.has_records}
        time = recorded.get(TIME)
        if (
            SERIES not in header.attributes
            or not time
            or time.dims != (TIME,)
            or time.dtype != ">f8"
        ):
            raise refusal(path, FOREIGN)
        self.variables = {
            name: Info(each.lengths[1:], native(each.dtype), each.dims[1:], each.attributes)
            for name, each in recorded.items()
        }
        self._begins = {name: each.begin for name, each in recorded.items()}
        self._record_bytes = header.record_bytes
        self._count = header.records or 0
        if size < self._size(self._count):
            raise OSError(f"{path} has been cut short: it lacks a part of its {self._count} steps")

    def _size(self, count: int) -> int:
        return min(self._begins.values()) + count * self._record_bytes

    def _offset(self, name: str, step: int) -> int:
        return self._begins[name] + step * self._record_bytes

    def read_times(self, storage: Storage, first: int = 0) -> list[float]:
        times = np.empty((self._count - first, 1), ">f8")
        with storage.open(self.path) as read_into:
            for step, time in enumerate(times.view(np.uint8), first):
                read_into(time.data, self._offset(TIME, step))
        return list(times[:, 0].tolist())

    def lock(self, storage: Local) -> AbstractContextManager[None]:
        return storage.lock(self.path, create=False)

    def is_unchanged(self, storage: Storage) -> bool:
        return storage.read(self.path, len(self._header)) == self._header

    def make_room(self, storage: Storage, step: int) -> None:
        assert isinstance(storage, Local)
        storage.resize(self.path, self._size(step + 1))

    def put(
        self, ranks: Ranks, storage: Storage, step: int, time: float, arrays: Mapping[str, Held]
    ) -> None:
        assert isinstance(storage, Local)
        places = {
            name: flat.Place(self._offset(name, step), netcdf.encoding(name, array.dtype))
            for name, array in arrays.items()
        }
        stamp = {self._offset(TIME, step): _TIME.pack(time)}
        flat.update(ranks, storage, self.path, arrays, places, stamp)
        ranks.run(lambda: storage.forget(self.path))

    def commit(self, storage: Storage, earlier: Sequence[float], time: float) -> None:
        self._set_count(storage, len(earlier) + 1)

    def cut(self, storage: Storage, count: int) -> None:
        assert isinstance(storage, Local)
        self._set_count(storage, count)
        storage.resize(self.path, self._size(count))

    def _set_count(self, storage: Storage, count: int) -> None:
        assert isinstance(storage, Local)
        with storage.update(self.path) as write_at:
            write_at(memoryview(netcdf.COUNT.pack(count)), _COUNT_AT)
        netcdf.COUNT.pack_into(self._header, _COUNT_AT, count)
        self._count = count
