"""NumPy's ``.npy`` files, and ``.npz`` archives of them."""

import contextlib
import io
import posixpath
import struct
import zipfile
from typing import Any, NamedTuple

import numpy as np

from mpicoll.io._arrays import dtypes, long_doubles
from mpicoll.io._arrays.dataset import Info
from mpicoll.io._formats.array import Converted, FileArray, Transposed
from mpicoll.io._formats.container import Container
from mpicoll.io._formats.contiguous import Contiguous
from mpicoll.io._formats.source import Source

MAGIC = np.lib.format.MAGIC_PREFIX

_LONGEST_HEADER = 9900  # np.load refuses more than 10,000 characters.
_LONGEST_READ = 1 << 20


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: dtypes.DType
    nbytes: int


class Npy(Container):
    """Its one array goes by the file's name, without folder or suffix."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.path, source.versions)
        self._source, self._header = source, _read_header(source)
        link = source.path.partition("::")[0] if "://" in source.path else source.path
        self._name = posixpath.basename(link).partition(".npy")[0]

    def names(self) -> list[str]:
        return [self._name]

    def info(self, name: str) -> Info:
        return Info(self._header.shape, self._header.dtype)

    def find(self, name: str, *, decode: bool) -> FileArray | None:
        return _dataset(self._source, self._header) if name == self._name else None


class Npz(Container):
    """Members are read as streams, also if not compressed, so that their checksums are verified."""

    def __init__(
        self, source: Source, archive: zipfile.ZipFile, files: contextlib.ExitStack
    ) -> None:
        super().__init__(source.path, source.versions)
        self._archive, self._files = archive, files
        self._names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]

    def names(self) -> list[str]:
        return self._names

    def info(self, name: str) -> Info:
        with (source := self._member(name)).stream:
            header = _read_header(source)
        return Info(header.shape, header.dtype)

    def find(self, name: str, *, decode: bool) -> FileArray | None:
        if (name := name if name in self._names else name.removesuffix(".npy")) not in self._names:
            return None
        source = self._member(name)
        self._files.enter_context(source.stream)
        return _dataset(source, _read_header(source))

    def _member(self, name: str) -> Source:
        stream: Any = self._archive.open(f"{name}.npy")
        return Source(self.path, stream)


def header(dtype: dtypes.DType, shape: tuple[int, ...]) -> bytes:
    """Of version 1.0. Where the format cannot describe the dtype, items are opaque bytes."""
    plain = describable(dtype)
    fields = {"descr": plain.descr if plain.names else plain.str, "fortran_order": False}
    text = ascii(fields | {"shape": shape}).encode()
    if len(text) > _LONGEST_HEADER + 36:  # With padding, that is still short enough.
        return header(np.dtype(f"V{dtype.itemsize}"), shape)
    text += b" " * (-(len(MAGIC) + 4 + len(text) + 1) % 64) + b"\n"
    return MAGIC + b"\1\0" + struct.pack("<H", len(text)) + text


def describable(dtype: dtypes.DType) -> dtypes.DType:
    """The nearest dtype with the same bytes that a header can spell."""
    plain = dtypes.decode(dtypes.encode(dtype), opaque=True)
    with contextlib.suppress(ValueError):  # Fields that overlap or are out of order.
        if len(ascii(plain.descr)) <= _LONGEST_HEADER - 100:
            return plain
    return np.dtype(f"V{dtype.itemsize}")


def _dataset(source: Source, header: _Header) -> FileArray:
    shape, fortran, dtype, origin = header
    if dtype.hasobject:  # A pickle follows, of any length. The container refuses it.
        source = source._replace(size=None)
    fortran = fortran and sum(length > 1 for length in shape) > 1
    array: FileArray = Contiguous(
        source, origin, shape[:: -1 if fortran else 1], dtype, is_last=True
    )
    if long_doubles.occur_in(dtype):  # A header does not say which processor's they are.
        array = Converted(array, dtype, long_doubles.checked)
    return Transposed(array) if fortran else array


def _read_header(source: Source) -> _Header:
    npy: Any = np.lib.format
    stream = source.stream
    try:
        major, minor = npy.read_magic(stream)
        if major not in (1, 2, 3):
            raise ValueError(f"version {major}.{minor} is not known")
        width = 2 if major == 1 else 4
        length = int.from_bytes(stream.read(width), "little")
        if length > _LONGEST_READ or len(text := stream.read(length)) < length:
            raise ValueError(f"its length is {length}")
        if major == 3:  # It differs only in being UTF-8, and NumPy has no public reader for it.
            text = text.decode().encode("ascii", "backslashreplace")
        version_2 = io.BytesIO(struct.pack("<I", len(text)) + text)
        shape, fortran, dtype = npy.read_array_header_2_0(version_2, max_header_size=60_000)
        if any(count < 0 for count in shape):
            raise ValueError(f"its shape is {shape}")
    except (OSError, zipfile.BadZipFile):
        raise
    except Exception as caught:  # NumPy lets the errors of Python's own tokenizer through.
        raise ValueError(f"{source.path} has a damaged .npy header: {caught}") from caught
    return _Header(shape, fortran, dtype, npy.MAGIC_LEN + width + length)
