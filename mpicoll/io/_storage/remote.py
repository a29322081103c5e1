"""The operations of ``Local`` on any fsspec file system, where each request is taken to be slow."""

import contextlib
import glob
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from io import FileIO

from mpicoll.io import _fs
from mpicoll.io._arrays.ranges import REMOTE, ReadInto

_PART_BYTES = 16 << 20  # Of a multipart upload.
_MOST_PARTS = 9000  # S3 takes 10,000.
# These have no folders, and replace an object in one step.
_OBJECT_STORES = {"abfs", "az", "gcs", "gs", "memory", "oci", "oss", "s3", "s3a"}


class Remote:
    """Only ``open`` goes through a cache that the user has put in front, such as ``simplecache``.

    It reads files that never change. A cache's copy of any other could be out of date.
    """

    access = REMOTE

    def __init__(self, fs: _fs.FileSystem) -> None:
        self._cached, self._fs = fs, _fs.uncached(fs)
        protocol = _fs.underneath(self._fs).protocol
        protocols = [protocol] if isinstance(protocol, str) else protocol
        self.holds_objects = not _OBJECT_STORES.isdisjoint(protocols)

    def _fresh(self, path: str) -> _fs.FileSystem:
        """The file system, without the listings that other processes may have outdated."""
        self._fs.invalidate_cache(path)
        self._fs.invalidate_cache(posixpath.dirname(path))
        if (inner := _fs.underneath(self._fs)) is not self._fs:
            inner.invalidate_cache()
        return self._fs

    def exists(self, path: str) -> bool:
        return bool(self._fresh(path).exists(path))

    def is_folder(self, path: str) -> bool:
        return bool(self._fresh(path).isdir(path))

    def size(self, path: str) -> int:
        return int(self._fresh(path).size(path) or 0)

    def folders(self, path: str) -> dict[str, bool]:
        found = {}
        for entry in self._fresh(path).ls(path, detail=True):
            name = entry["name"].rstrip("/")
            if entry["type"] == "directory" and name != path:
                found[posixpath.basename(name)] = bool(entry.get("islink"))
        return found

    def names(self, path: str) -> list[str]:
        listed = (name.rstrip("/") for name in self._fresh(path).ls(path, detail=False))
        return [posixpath.basename(name) for name in listed if name != path]

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[ReadInto]:
        def read_into(buffer: memoryview, offset: int) -> int:
            data = self._cached.cat_file(path, start=offset, end=offset + len(buffer))
            if len(data) > len(buffer):
                raise OSError(f"{path} is on a server that cannot send a part of a file")
            buffer[: len(data)] = data
            return len(data)

        yield read_into

    def read(self, path: str, most: int | None = None) -> bytes:
        return bytes(self._fs.cat_file(path, end=most))

    @contextlib.contextmanager
    def create(self, path: str, size: int) -> Iterator[Callable[[memoryview], object]]:
        options = {"block_size": max(_PART_BYTES, size // _MOST_PARTS)}
        with self._fs.open(path, "wb", **options if self.holds_objects else {}) as file:
            yield file.write
            _sync_if_local(file)

    def make_folder(self, path: str) -> None:
        if not self.holds_objects:  # There it would create a bucket whose name was mistyped.
            self._fs.makedirs(path, exist_ok=True)

    def sync_folder(self, path: str) -> None:
        """fsspec has no such call."""

    def publish(self, data: bytes, claim: str, target: str) -> None:
        if not self.exists(claim):
            raise FileNotFoundError(claim)
        if self.holds_objects:
            self._fs.pipe_file(target, data)
            return
        with self.create(claim, len(data)) as write:
            write(memoryview(data))
        self.move(claim, target)

    def move(self, source: str, target: str) -> None:
        if self.holds_objects:  # There mv would take the paths for patterns.
            self._fresh(source).cp_file(source, target)
            self.remove(source)
        else:
            self._fs.mv(source, target, recursive=self.is_folder(source))

    def swap(self, source: str, target: str) -> bool:
        return False

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(path)

    def remove_many(self, paths: Sequence[str]) -> None:
        if paths and not any(map(glob.has_magic, paths)):  # rm would take those for patterns.
            with contextlib.suppress(FileNotFoundError):
                self._fresh(paths[0]).rm(list(paths))
                return
        for path in paths:
            self.remove(path)

    def remove_tree(self, path: str) -> None:
        self.remove_many(self._fresh(path).find(path))
        if not self.holds_objects:
            for folder in sorted({path, *self._fs.find(path, withdirs=True)}, reverse=True):
                self.remove_if_empty(folder)

    def remove_if_empty(self, path: str) -> None:
        if not self.holds_objects:  # There it would remove a bucket.
            with contextlib.suppress(OSError):
                if not self.names(path):  # The rmdir of some, such as HDFS, takes all within.
                    self._fs.rmdir(path)


def _sync_if_local(file: FileIO) -> None:
    try:
        descriptor = file.fileno()
    except (AttributeError, OSError):
        return
    file.flush()
    os.fsync(descriptor)
