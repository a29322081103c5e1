"""Opens a file as a stream of bytes, wherever it is and however it is compressed."""

import contextlib
import importlib
import io
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from mpicoll.io import _fs, _messages
from mpicoll.io._arrays import ranges
from mpicoll.io._formats import versions
from mpicoll.io._formats.versions import Version

#: What a remote file fetches beyond each request: if it is read from start to end, and if in parts.
STREAMING, SEEKING = 4 << 20, 32 << 10

_HEAD = 8 << 10
_SPAN = 1 << 20
_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}


class Source(NamedTuple):
    path: str  # As the user wrote it.
    stream: "io.BufferedReader[Any]"
    #: In bytes. None for a pipe or a compressed file, which can only be read forwards.
    size: int | None = None
    #: If it is a plain, local one.
    file: ranges.File | None = None
    #: The file's, unless it has none, as a pipe has none.
    versions: tuple[Version, ...] = ()

    @property
    def is_remote(self) -> bool:
        return self.file is None and self.size is not None

    def head(self) -> bytes:
        """The first bytes, as a rule some thousands, which stay in the stream."""
        return self.stream.peek(16)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        if self.file:
            return self.file(buffer, offset)
        self.stream.seek(offset)
        # In spans, because a decompressor reads into a copy.
        done, step = 0, _SPAN if self.size is None else len(buffer)
        while done < len(buffer) and (count := self.stream.readinto(buffer[done : done + step])):
            done += count
        return done


def open_source(
    path: str, fs: _fs.FileSystem | None, files: contextlib.ExitStack, read_ahead: int
) -> Source:
    """``files`` closes what it opens."""
    fs, name = _fs.resolve_to_read(path, fs)
    if _fs.is_local(fs):
        stream = files.enter_context(io.BufferedReader(io.FileIO(name), _HEAD))
        source = Source(path, stream)
        if stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            version = versions.of_descriptor(spelled_alike(path), stream.fileno())
            file = ranges.File(stream.fileno())
            source = Source(path, stream, version.stamp.size, file, (version,))
    else:
        source = _remote(path, fs, name, files, read_ahead)

    head = source.head()
    for magic, codec in _CODECS.items():
        if head.startswith(magic):
            # By name, since Python may have been built without some of them.
            plain = importlib.import_module(codec).open(source.stream)
            return Source(path, files.enter_context(plain), versions=source.versions)
    return source


def spelled_alike(path: str) -> str:
    """The name by which ranks compare a file's versions."""
    return path if "://" in path else os.path.normpath(path)


def _remote(
    path: str, fs: _fs.FileSystem, name: str, files: contextlib.ExitStack, read_ahead: int
) -> Source:
    found: tuple[Version, ...] = ()
    trouble = None
    try:  # Each request finds the file by its name anew, so the stamp must be older than the first.
        found = (versions.of_names(spelled_alike(path), fs, [name]),)
    except NotImplementedError:  # It sends files, but tells nothing about them.
        pass
    except Exception as error:  # A cache can do without its server.
        trouble = error
    file = files.enter_context(fs.open(name, "rb", block_size=read_ahead))
    with contextlib.suppress(AttributeError, OSError):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # It is a local one after all.
            found, trouble = (versions.of_descriptor(spelled_alike(path), file.fileno()),), None
    if trouble:
        raise trouble
    return Source(path, io.BufferedReader(_Cursor(fs, file), _HEAD), _size(file), versions=found)


def _size(file: Any) -> int | None:
    if isinstance(file, zipfile.ZipExtFile):  # It seeks by decompressing, and has a checksum.
        return None
    if hasattr(file, "size"):
        return None if file.size is None else int(file.size)
    return int(file.seek(0, os.SEEK_END)) if file.seekable() else None


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Puts the path into errors, and makes those of decompression ``OSError``."""
    with _messages.naming(path):
        try:
            yield
        except Exception as caught:
            damage = EOFError | zlib.error | zipfile.BadZipFile
            if isinstance(caught, damage) or type(caught).__name__ == "LZMAError":
                raise OSError(f"{path} is damaged or cut short: {caught}") from caught
            raise


def named(path: str, error: Exception) -> Exception:
    """The error as ``naming`` would raise it."""
    try:
        with naming(path):
            raise error
    except Exception as caught:
        return caught


class _Cursor(io.RawIOBase):
    """A position of its own in an fsspec file: some file systems give all readers one object."""

    def __init__(self, fs: _fs.FileSystem, file: Any) -> None:
        self._fs = fs  # That of an archive closes its files when it is collected.
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence == os.SEEK_END:
            self._file.seek(0, os.SEEK_END)
            self._position = self._file.tell()
        self._position = offset if whence == os.SEEK_SET else self._position + offset
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        if self._file.tell() != self._position:
            self._file.seek(self._position)
        data = self._file.read(min(len(buffer), ranges.REMOTE.window_bytes))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
