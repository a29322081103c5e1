"""Reads Zarr, versions 2 and 3."""

import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpicoll.io import _fs
from mpicoll.io._arrays.dataset import Dataset, Info
from mpicoll.io._formats import standins
from mpicoll.io._formats.chunked import Chunked
from mpicoll.io._formats.container import Container, need

#: A folder is a store if it has one of these.
METADATA = ("zarr.json", ".zgroup", ".zarray")


class Zarr(Container):
    """A store that is itself an array goes by its name, without folder or suffix."""

    def __init__(self, path: str, fs: _fs.FileSystem, folder: str) -> None:
        super().__init__(path)
        self._zarr = need("zarr", "zarr")
        if _fs.is_local(fs):
            store = self._zarr.storage.LocalStore(folder, read_only=True)
        else:
            # Zarr's own way would build another file system from this one's arguments.
            from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

            wrapped = AsyncFileSystemWrapper(fs, asynchronous=True)
            store = self._zarr.storage.FsspecStore(wrapped, read_only=True, path=folder)
        self._root = self._zarr.open(store, mode="r")
        self._name = posixpath.basename((folder or path).rstrip("/")).partition(".zarr")[0]

    def describe(self) -> dict[str, Info]:
        if isinstance(self._root, self._zarr.Array):
            members = [(self._name, self._root)]
        else:
            members = sorted(self._root.members(max_depth=None), key=lambda pair: pair[0])
        return {
            name: standins.info(Info(each.shape, np.dtype(each.dtype)), each.attrs)
            for name, each in members
            if isinstance(each, self._zarr.Array)
        }

    def attributes(self, name: str | None) -> Mapping[str, Any]:
        return dict((self._root if name is None else self._array(name)).attrs)

    def find(self, name: str) -> Dataset | None:
        if (found := self._array(name)) is None:
            return None
        return standins.restored(Chunked(found, f"{name!r} in {self.path}"), found.attrs)

    def _array(self, name: str) -> Any:
        if isinstance(self._root, self._zarr.Array):
            return self._root if name == self._name else None
        if {"", ".", ".."} & set(name.strip("/").split("/")):
            return None
        found = self._root.get(name.strip("/"))
        return found if isinstance(found, self._zarr.Array) else None
