"""Opens a file as a stream of bytes, wherever it is and however it is compressed."""

import contextlib
import importlib
import io
import os
import stat
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from mpicoll.io import _fs, _together

_REMOTE_BLOCK = 4 << 20
_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_FOREIGN = {
    b"PK\3\4": "a zip archive, as .npz and .xlsx files are",
    b"\x89HDF": "an HDF5 file",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
}


class Source(NamedTuple):
    stream: io.BufferedReader
    #: In bytes. None for a pipe or a compressed file.
    size: int | None
    #: Whether it is cheap to read small pieces in any order.
    seeks_fast: bool

    def starts_with(self, magic: bytes) -> bool:
        return self.stream.peek(len(magic)).startswith(magic)


def open_source(path: str, fs: _fs.FileSystem | None, files: contextlib.ExitStack) -> Source:
    fs, name = _fs.resolve(path, fs)
    if _fs.is_local(fs):
        stream = files.enter_context(open(name, "rb"))  # noqa: SIM115
        status = os.fstat(stream.fileno())
        regular = stat.S_ISREG(status.st_mode)
        source = Source(stream, status.st_size if regular else None, regular)
    else:
        file = files.enter_context(fs.open(name, "rb", block_size=_REMOTE_BLOCK))
        source = Source(io.BufferedReader(_Cursor(file)), getattr(file, "size", None), False)

    for magic, codec in _CODECS.items():
        if source.starts_with(magic):
            # By name, since Python may have been built without some of them.
            plain = importlib.import_module(codec).open(source.stream)
            source = Source(files.enter_context(plain), None, False)
            break
    for magic, what in _FOREIGN.items():
        if source.starts_with(magic):
            raise ValueError(f"{path} is {what}. Save its numbers as .npy or as text.")
    return source


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Puts the path into errors, and makes those of decompression ``OSError``."""
    with _together.naming(path):
        try:
            yield
        except Exception as caught:
            if isinstance(caught, EOFError | zlib.error) or type(caught).__name__ == "LZMAError":
                raise OSError(f"{path} is damaged or cut short: {caught}") from caught
            raise


class _Cursor(io.RawIOBase):
    """A position of its own in an fsspec file: some file systems give all readers one object."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = {os.SEEK_SET: 0, os.SEEK_CUR: self._position}[whence] + offset
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        if self._file.tell() != self._position:
            self._file.seek(self._position)
        data = self._file.read(min(len(buffer), _REMOTE_BLOCK))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
