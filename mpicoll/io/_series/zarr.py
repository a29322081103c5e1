"""A series in Zarr. A step has chunks of its own, and the root's consolidated metadata commits it.

Each array's own metadata follows, and never counts more steps than the root's. The times share
their chunks, of which the last is replaced at each step.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from posixpath import join

import numpy as np

from mpicoll.io import _storage
from mpicoll.io._arrays.dataset import Info
from mpicoll.io._formats.container import need
from mpicoll.io._formats.zarr import SERIES
from mpicoll.io._series.file import FOREIGN, File
from mpicoll.io._storage import Local, Storage
from mpicoll.io._writers import zarr
from mpicoll.io._writers.content import Held, Ranks, deliver
from mpicoll.io._writers.draft import refusal
from mpicoll.io._writers.names import TIME

_CHUNK = re.compile(r"c\.(\d+)(\.\d+)*")
_DRAFT = re.compile(r".+\.[0-9a-f]{16}\.tmp(\.new)?")  # Of ``_storage.replace``.
_KEYS = {"name": "default", "configuration": {"separator": "."}}


class ZarrFile(File):
    def __init__(self, storage: Storage, path: str) -> None:
        self.path, self._root_path = path, join(path, zarr.METADATA)
        if not storage.exists(self._root_path):
            raise refusal(path, FOREIGN)
        self._text = storage.read(self._root_path)
        try:
            self._root = json.loads(self._text)
            self._root["attributes"][SERIES]
            nodes = self._root["consolidated_metadata"]["metadata"].items()
            self._nodes = {n: x for n, x in nodes if x.get("dimension_names", [])[:1] == [TIME]}
            self._count: int = self._nodes[TIME]["shape"][0]
        except (ValueError, LookupError, TypeError):
            raise refusal(path, FOREIGN) from None
        self.variables = {}
        for name, node in self._nodes.items():
            array = zarr.in_memory(node, {})
            is_apart = name == TIME or (array.chunks[0] == 1 and not array.shards)
            if not is_apart or node["chunk_key_encoding"] != _KEYS:
                raise refusal(path, "has been rewritten by another program")
            dims = tuple(node["dimension_names"][1:])
            self.variables[name] = Info(array.shape[1:], array.dtype, dims, node["attributes"])
        self._times_in_chunk: int = zarr.in_memory(self._nodes[TIME], {}).chunks[0]

    def read_times(self, storage: Storage, first: int = 0) -> list[float]:
        buffer = need("zarr.buffer", "zarr").default_buffer_prototype().buffer
        length = self._times_in_chunk
        keys = [f"c.{number}" for number in range(first // length, -(-self._count // length))]
        files = {key: buffer.from_bytes(storage.read(join(self.path, TIME, key))) for key in keys}
        return list(zarr.in_memory(self._nodes[TIME], files)[first:].tolist())

    def lock(self, storage: Local) -> AbstractContextManager[None]:
        """Every other file is replaced now and then, and Zarr warns of a stray one in a group."""
        return storage.lock(join(self.path, TIME, ".lock"), create=True)

    def is_unchanged(self, storage: Storage) -> bool:
        storage.refresh(self.path)
        return storage.read(self._root_path) == self._text

    def put(
        self, ranks: Ranks, storage: Storage, step: int, time: float, arrays: Mapping[str, Held]
    ) -> None:
        def sink(name: str, array: Held) -> zarr.Sink:
            how = zarr.encoding(name, array.dtype)
            put = partial(zarr.put_file, storage, join(self.path, name))
            return zarr.Sink(self._node(name, step + 1), array.shape, how, put, step)

        deliver(ranks, ranks.run(lambda: [(x, sink(name, x)) for name, x in arrays.items()]))

    def commit(self, storage: Storage, earlier: Sequence[float], time: float) -> None:
        count, files = len(earlier) + 1, {}  # type: ignore[var-annotated]
        first = len(earlier) - len(earlier) % self._times_in_chunk
        zarr.in_memory(self._node(TIME, count), files)[first:] = np.array([*earlier[first:], time])
        for key, chunk in files.items():
            _storage.replace(storage, join(self.path, TIME, key), chunk.to_bytes())
        for name in self._nodes:
            storage.sync_folder(join(self.path, name))
        self._count_in_root(storage, count)
        with _storage.tidying(self.path):
            self._count_in_arrays(storage, count)

    def cut(self, storage: Storage, count: int) -> None:
        def late(name: str, files: Iterable[str]) -> list[str]:
            kept = -(-count // self._times_in_chunk) if name == TIME else count
            return [f for f in files if (key := _CHUNK.fullmatch(f)) and int(key[1]) >= kept]

        def remove_late() -> None:
            for name in ("", *self._nodes):
                storage.refresh(folder := join(self.path, name).rstrip("/"))
                files = storage.names(folder)
                unwanted = [*late(name, files), *filter(_DRAFT.fullmatch, files)]
                storage.remove_many([join(folder, file) for file in unwanted])

        # With no step to drop, chunks go first: on a full disk, the metadata needs their room.
        is_counted = count == self._count and self.is_unchanged(storage)
        if is_counted:
            remove_late()
        self._count_in_arrays(storage, count)
        if not is_counted:
            self._count_in_root(storage, count)
            remove_late()

    def refresh(self, storage: Storage) -> None:
        storage.refresh(self.path)

    def _node(self, name: str, count: int) -> zarr.Metadata:
        return {**self._nodes[name], "shape": [count, *self._nodes[name]["shape"][1:]]}

    def _count_in_root(self, storage: Storage, count: int) -> None:
        nodes = {name: self._node(name, count) for name in self._nodes}
        self._root["consolidated_metadata"]["metadata"].update(nodes)
        text = zarr.dumps(self._root)
        _storage.replace(storage, self._root_path, text)
        self._text, self._nodes, self._count = text, nodes, count

    def _count_in_arrays(self, storage: Storage, count: int) -> None:
        for name in self._nodes:
            path = join(self.path, name, zarr.METADATA)
            _storage.replace(storage, path, zarr.dumps(self._node(name, count)))
