"""The few file operations that checkpoints need, by system calls or through fsspec."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import glob
import os
import posixpath
import shutil
import stat
from collections.abc import Callable, Iterator
from io import FileIO
from typing import TypeAlias

from mpicoll.io import _fs

Write: TypeAlias = Callable[[memoryview], object]
# Fills a buffer from an offset in the file, and tells how many bytes there were.
ReadInto: TypeAlias = Callable[[memoryview, int], int]

_WRITEBACK_BYTES = 8 << 20  # The disk is set to work each time that this much has been written.
_SYNC_FILE_RANGE_WRITE = 2
_LIBC = ctypes.CDLL(None)
_PART_BYTES = 16 << 20  # Of a multipart upload.
_MOST_PARTS = 9000  # S3 takes 10,000.
# These have no folders, and replace an object in one step.
_OBJECT_STORES = {"abfs", "az", "gcs", "gs", "memory", "oci", "oss", "s3", "s3a"}


def locate(path: _fs.Path, fs: _fs.FileSystem | None) -> tuple[Storage, str]:
    fs, name = _fs.resolve(path, fs)
    return Local() if _fs.is_local(fs) else Remote(fs), name.rstrip("/") or name


class Local:
    """A local or shared POSIX file system."""

    # Reads go through a buffer of this size, which should stay in the cache.
    window_bytes = 1 << 20
    # Unwanted bytes are read along with their neighbours unless there are this many in a row.
    skip_bytes = 0
    # Whether it is worth some more reads to have the data arrive at its destination.
    reads_in_place = True

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def size(self, path: str) -> int:
        return os.stat(path).st_size

    def folders(self, path: str) -> dict[str, bool]:
        """The names of the folders in this one, and whether each is a link."""
        with os.scandir(path) as entries:
            return {entry.name: entry.is_symlink() for entry in entries if os.path.isdir(entry)}

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[ReadInto]:
        with _open_regular(path) as file:

            def read_into(buffer: memoryview, offset: int) -> int:
                done = 0
                while done < len(buffer):
                    if not (count := os.preadv(file.fileno(), [buffer[done:]], offset + done)):
                        break
                    done += count
                return done

            yield read_into

    def read(self, path: str) -> bytes:
        with _open_regular(path) as file:
            return file.readall()

    @contextlib.contextmanager
    def create(self, path: str, size: int) -> Iterator[Write]:
        """A new file, which is on the disk once the block has ended."""
        with FileIO(path, "x") as file:
            written = started = 0

            def write(data: memoryview) -> None:
                nonlocal written, started
                written += len(data)
                while data:
                    data = data[file.write(data) :]
                if written - started >= _WRITEBACK_BYTES:
                    edge = written - written % _WRITEBACK_BYTES  # Leaves no page half written.
                    _start_writeback(file.fileno(), started, edge - started)
                    started = edge

            yield write
            os.fsync(file.fileno())

    def make_folder(self, path: str) -> None:
        parent = posixpath.dirname(path)
        if not os.path.lexists(parent):
            self.make_folder(parent)
        os.makedirs(path, exist_ok=True)
        _sync_folder(parent)

    def publish(self, data: bytes, claim: str, target: str) -> None:
        """Replaces ``target`` in one step, unless the file ``claim`` is gone."""
        with open(claim, "r+b") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(posixpath.dirname(claim))
        os.replace(claim, target)
        _sync_folder(posixpath.dirname(target))

    def remove(self, path: str) -> None:
        """Removes a file for good, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
            _sync_folder(posixpath.dirname(path))

    def files_to_unlink(self, folder: str) -> list[str]:
        """Files that many ranks remove sooner than ``remove_tree`` does."""
        return [posixpath.join(folder, name) for name in os.listdir(folder)]

    def remove_tree(self, path: str) -> None:
        shutil.rmtree(path)

    def remove_if_empty(self, path: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(path)


class Remote:
    """The same operations on any fsspec file system, where each request is taken to be slow."""

    window_bytes = 16 << 20
    skip_bytes = 1 << 20
    reads_in_place = False

    def __init__(self, fs: _fs.FileSystem) -> None:
        self._fs = fs
        protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
        self._holds_objects = not _OBJECT_STORES.isdisjoint(protocols)

    def _fresh(self, path: str) -> _fs.FileSystem:
        """The file system, without the listings that other processes may have outdated."""
        self._fs.invalidate_cache(path)
        self._fs.invalidate_cache(posixpath.dirname(path))
        return self._fs

    def exists(self, path: str) -> bool:
        return bool(self._fresh(path).exists(path))

    def size(self, path: str) -> int:
        return int(self._fresh(path).size(path) or 0)

    def folders(self, path: str) -> dict[str, bool]:
        found = {}
        for entry in self._fresh(path).ls(path, detail=True):
            name = entry["name"].rstrip("/")
            if entry["type"] == "directory" and name != path:
                found[posixpath.basename(name)] = bool(entry.get("islink"))
        return found

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[ReadInto]:
        def read_into(buffer: memoryview, offset: int) -> int:
            data = self._fs.cat_file(path, start=offset, end=offset + len(buffer))
            if len(data) > len(buffer):
                raise OSError(f"{path} is on a server that cannot send a part of a file")
            buffer[: len(data)] = data
            return len(data)

        yield read_into

    def read(self, path: str) -> bytes:
        return bytes(self._fs.cat_file(path))

    @contextlib.contextmanager
    def create(self, path: str, size: int) -> Iterator[Write]:
        options = {"block_size": max(_PART_BYTES, size // _MOST_PARTS)}
        with self._fs.open(path, "wb", **options if self._holds_objects else {}) as file:
            yield file.write
            _sync_if_local(file)

    def make_folder(self, path: str) -> None:
        if not self._holds_objects:  # There it would create a bucket whose name was mistyped.
            self._fs.makedirs(path, exist_ok=True)

    def publish(self, data: bytes, claim: str, target: str) -> None:
        if not self.exists(claim):
            raise FileNotFoundError(claim)
        if self._holds_objects:
            self._fs.pipe_file(target, data)
            return
        with self.create(claim, len(data)) as write:
            write(memoryview(data))
        self._fs.mv(claim, target)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(path)

    def files_to_unlink(self, folder: str) -> list[str]:
        return []  # One request removes many.

    def remove_tree(self, path: str) -> None:
        if not glob.has_magic(path):
            self._fresh(path).rm(path, recursive=True)
            return
        for file in self._fresh(path).find(path):  # rm would take the path for a pattern.
            self.remove(file)
        self.remove_if_empty(path)

    def remove_if_empty(self, path: str) -> None:
        if not self._holds_objects:  # There it would remove a bucket.
            with contextlib.suppress(OSError):
                self._fs.rmdir(path)


Storage: TypeAlias = Local | Remote


def _open_regular(path: str) -> FileIO:
    """Refuses a pipe or a device, which might never end."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(f"{path} is not a regular file")
    return FileIO(path)


def _start_writeback(descriptor: int, offset: int, count: int) -> None:
    """Does not wait for the disk. It is only a hint: fsync reports what went wrong."""
    if call := getattr(_LIBC, "sync_file_range", None):
        call(descriptor, ctypes.c_int64(offset), ctypes.c_int64(count), _SYNC_FILE_RANGE_WRITE)


def _sync_folder(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:  # One may write in a folder that one may not list.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not all file systems can.
            raise
    finally:
        os.close(descriptor)


def _sync_if_local(file: FileIO) -> None:
    try:
        descriptor = file.fileno()
    except (AttributeError, OSError):
        return
    file.flush()
    os.fsync(descriptor)
