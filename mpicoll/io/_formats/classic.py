"""Classic netCDF: CDF-1, CDF-2 and CDF-5. Its header tells where each variable's numbers lie.

The header is parsed here because netCDF4 does not tell those places, and SciPy lacks CDF-5.
"""

import math
import unicodedata
from collections.abc import Collection, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from mpicoll._base.arrays import native
from mpicoll.io._arrays import tiles
from mpicoll.io._arrays.dataset import Info
from mpicoll.io._arrays.dtypes import DType
from mpicoll.io._formats import decoding
from mpicoll.io._formats.array import FileArray
from mpicoll.io._formats.container import Container
from mpicoll.io._formats.contiguous import Contiguous
from mpicoll.io._formats.source import Source

MAGICS = (b"CDF\1", b"CDF\2", b"CDF\5")

DIMENSIONS, VARIABLES, ATTRIBUTES = 10, 11, 12
TYPES = dict(
    enumerate(["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"], 1)
)
_LONGEST_HEADER = 16 << 20
_MOST_AXES = 64  # NumPy's limit.


class _Variable(NamedTuple):
    dims: tuple[str, ...]
    #: The first is 0 if it is a record variable.
    lengths: tuple[int, ...]
    attributes: dict[str, Any]
    dtype: DType
    begin: int

    @property
    def has_records(self) -> bool:
        return self.lengths[:1] == (0,)

    @property
    def nbytes(self) -> int:
        """In one record, or else in all."""
        return math.prod(self.lengths[self.has_records :]) * self.dtype.itemsize


class Classic(Container):
    def __init__(self, source: Source) -> None:
        header = Header(source.path, source.stream, source.size)
        self._attributes, self._variables = header.attributes, header.variables
        recorded = [each for each in self._variables.values() if each.has_records]
        self._record_bytes = header.record_bytes
        self._records = header.records or 0
        if recorded and header.records is None:
            if source.size is None:
                raise ValueError(f"{source.path} does not count its records. Unpack it first.")
            room = source.size - min(each.begin for each in recorded)
            self._records = max(room, 0) // self._record_bytes
        if source.file:  # The count may be of records that were appended after the file was opened.
            source = source._replace(size=source.file.size())
        self._source = source
        super().__init__(source.path, source.versions)
        for version in self.versions:
            version.may_grow = bool(recorded and source.file)

    def names(self) -> list[str]:
        return list(self._variables)

    def attribute_names(self) -> Collection[str]:
        return self._attributes

    def info(self, name: str) -> Info:
        found = self._variables[name]
        dtype = decoding.NETCDF.dtype(native(found.dtype), found.attributes, self.label(name))
        return Info(self._shape(found), dtype, found.dims, found.attributes)

    def find(self, name: str, *, decode: bool) -> FileArray | None:
        spellings = name, unicodedata.normalize("NFC", name.removeprefix("/"))
        if (found := next(filter(None, map(self._variables.get, spellings)), None)) is None:
            return None
        shape = self._shape(found)
        strides = tiles.byte_strides(shape, found.dtype.itemsize)
        if found.has_records:
            strides[0] = self._record_bytes
        array = Contiguous(self._source, found.begin, shape, found.dtype, strides=strides)
        array.dtype = native(found.dtype)  # The byte order is the format's, and nobody's choice.
        return decoding.NETCDF.apply(array, found.attributes, self.label(name)) if decode else array

    def _shape(self, variable: _Variable) -> tuple[int, ...]:
        return tuple(length or self._records for length in variable.lengths)


class Header:
    """Nothing is allocated for a count in it before the bytes that it counts have been read."""

    def __init__(self, path: str, stream: IO[bytes], size: int | None) -> None:
        self._path, self._stream, self._size, self._at = path, stream, size, 0
        version = self._bytes(4)[3]
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8
        count = self._integer(self._count_bytes)
        #: None if the writer could not go back to fill it in.
        self.records = None if count == 256**self._count_bytes - 1 else count
        self._dimensions = [(self._name(), self._count()) for _ in self._list(DIMENSIONS)]
        self.attributes = self._attributes()
        self.variables = {self._name(): self._variable() for _ in self._list(VARIABLES)}
        for name, variable in self.variables.items():
            if variable.begin < self._at:
                raise self._damaged(f"the data of {name!r:.80} would lie within it")
            if variable.nbytes * max((variable.has_records and self.records) or 0, 1) >= 2**63:
                raise self._damaged(f"{name!r:.80} is larger than any file")

    @property
    def record_bytes(self) -> int:
        """Each variable in a record is padded to four bytes, unless it is the only one."""
        sizes = [each.nbytes for each in self.variables.values() if each.has_records]
        return sizes[0] if len(sizes) == 1 else sum(n + -n % 4 for n in sizes)

    def _variable(self) -> _Variable:
        if (ndim := self._count()) > _MOST_AXES:
            raise self._damaged(f"a variable has {ndim} dimensions")
        numbers = [self._count() for _ in range(ndim)]
        if any(number >= len(self._dimensions) for number in numbers):
            raise self._damaged("a variable has a dimension that the file lacks")
        dims = tuple(self._dimensions[number][0] for number in numbers)
        lengths = tuple(self._dimensions[number][1] for number in numbers)
        if 0 in lengths[1:]:
            raise self._damaged("the unlimited dimension is not a variable's first")
        attributes, dtype = self._attributes(), self._dtype()
        self._count()  # Its size, which overflows in large files, and follows from its shape.
        return _Variable(dims, lengths, attributes, dtype, self._integer(self._offset_bytes))

    def _attributes(self) -> dict[str, Any]:
        return {(name := self._name()): self._value(name) for _ in self._list(ATTRIBUTES)}

    def _value(self, name: str) -> Any:
        """As netCDF4 gives it."""
        dtype = self._dtype()
        data = self._padded(self._count() * dtype.itemsize)
        if dtype.kind == "S":
            return data if name == "_FillValue" else data.decode(errors="replace").replace("\0", "")
        values = np.frombuffer(data, dtype).astype(native(dtype))
        return values[0] if len(values) == 1 else values

    def _list(self, tag: int) -> Iterator[int]:
        found, count = self._integer(4), self._count()
        if count and found != tag:
            raise self._damaged(f"a list has the tag {found}, not {tag}")
        return (at for at in range(count))

    def _dtype(self) -> DType:
        if (number := self._integer(4)) not in TYPES:
            raise self._damaged(f"there is no type {number}")
        return np.dtype(TYPES[number])

    def _name(self) -> str:
        if not (name := self._padded(self._count())):
            raise self._damaged("a name is empty")
        return name.partition(b"\0")[0].decode(errors="replace")

    def _count(self) -> int:
        return self._integer(self._count_bytes)

    def _integer(self, nbytes: int) -> int:
        return int.from_bytes(self._bytes(nbytes), "big")

    def _padded(self, nbytes: int) -> bytes:
        return self._bytes(nbytes + -nbytes % 4)[:nbytes]

    def _bytes(self, nbytes: int) -> bytes:
        self._at += nbytes
        is_within = self._size is None or self._at <= self._size
        if is_within and self._at > _LONGEST_HEADER:
            raise self._damaged(f"it is longer than {_LONGEST_HEADER >> 20} MiB")
        if not is_within or len(data := self._stream.read(nbytes)) < nbytes:
            raise self._damaged("the file ends within it")
        return data

    def _damaged(self, reason: str) -> ValueError:
        return ValueError(f"{self._path} has a damaged netCDF header: {reason}")
