"""Reads HDF5, and so netCDF-4, with an h5py that knows nothing of MPI."""

import atexit
import contextlib
import os
from collections.abc import Mapping
from typing import Any

from mpicoll.io import _fs
from mpicoll.io._arrays.dataset import Dataset, Info
from mpicoll.io._formats import standins
from mpicoll.io._formats.chunked import Chunked
from mpicoll.io._formats.container import Container, need
from mpicoll.io._formats.contiguous import Contiguous
from mpicoll.io._formats.source import Source

_MAGIC = b"\x89HDF\r\n\x1a\n"
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"


def has_signature(source: Source) -> bool:
    """It comes first, or after a block of the user's, as in MATLAB's files."""
    head = source.head()
    places = [0, *(512 << shift for shift in range(4))]
    if any(head.startswith(_MAGIC, at) for at in places):
        return True
    further = (8192 << shift for shift in range(12)) if source.file else ()
    return any(os.pread(source.stream.fileno(), len(_MAGIC), at) == _MAGIC for at in further)


class Hdf5(Container):
    def __init__(
        self, source: Source, fs: _fs.FileSystem | None, files: contextlib.ExitStack
    ) -> None:
        super().__init__(source.path)
        self._source, self._h5py = source, need("h5py", "hdf5")
        # By name where possible, so that HDF5 can follow links to the files beside it.
        where = _fs.resolve(source.path, fs)[1] if source.file else source.stream
        self._file = files.enter_context(self._h5py.File(where, "r"))
        if not source.file:  # HDF5 would close it once Python has gone, and crash in the attempt.
            files.callback(atexit.unregister, atexit.register(lambda: self._file.close()))

    def describe(self) -> dict[str, Info]:
        names: list[str] = []
        self._file.visit_links(names.append)
        found = {}
        for name in names:
            if isinstance(name, str) and (each := self._dataset(name)) is not None:
                with contextlib.suppress(TypeError, ValueError):  # A type that NumPy lacks.
                    stored = Info(each.shape + each.dtype.shape, each.dtype.base)
                    found[name] = standins.info(stored, each.attrs)
        return found

    def attributes(self, name: str | None) -> Mapping[str, Any]:
        return self._file[name or "/"].attrs  # type: ignore[no-any-return]

    def find(self, name: str) -> Dataset | None:
        if (found := self._dataset(name)) is None:
            return None
        what = f"{name!r} in {self.path}"
        self._check_sources(found, what)
        dataset: Dataset
        if self._lies_as_in_memory(found):
            dataset = Contiguous(self._source, found.id.get_offset(), found.shape, found.dtype)
        else:
            dataset = Chunked(found, what, self._filter_hint(found))
        return standins.restored(dataset, found.attrs)

    def _dataset(self, name: str) -> Any:
        try:
            found = self._file[name]
        except (
            KeyError,
            ValueError,
            RuntimeError,
        ):  # Also a link that leads nowhere, or in circles.
            return None
        if not isinstance(found, self._h5py.Dataset) or found.shape is None:
            return None
        label = found.attrs.get("NAME") if "CLASS" in found.attrs else None
        return None if isinstance(label, bytes) and label.startswith(_BARE_DIMENSION) else found

    def _lies_as_in_memory(self, found: Any) -> bool:
        """Whether its bytes can be read straight from this file, with no conversion."""
        properties, dtype = found.id.get_create_plist(), found.dtype
        return bool(
            properties.get_layout() == self._h5py.h5d.CONTIGUOUS
            and not properties.get_external_count()
            and found.id.fileno == self._file.id.fileno
            and not (dtype.hasobject or dtype.shape)
            and 0 < found.id.get_storage_size() == found.size * dtype.itemsize
            and found.id.get_type() == self._h5py.h5t.py_create(dtype, logical=True)
        )

    def _check_sources(self, found: Any, what: str) -> None:
        """HDF5 would give the fill value for each part of a virtual dataset that it cannot find."""
        sources = found.virtual_sources() if found.is_virtual else []
        for name in {source.file_name for source in sources} - {"."}:
            if not self._source.file:
                raise OSError(f"{what} is made of other files, which must be local: {name}")
            if "%" in name or "HDF5_VDS_PREFIX" in os.environ:  # Only HDF5 knows where those are.
                continue
            tail = os.path.basename(name) if os.path.isabs(name) else name
            beside = os.path.join(os.path.dirname(found.file.filename), tail)
            if not any(map(os.path.exists, (name, beside, tail))):
                raise FileNotFoundError(f"{what} has some of its data in {name}, which is missing")

    def _filter_hint(self, found: Any) -> str:
        properties = found.id.get_create_plist()
        for number, *_ in map(properties.get_filter, range(properties.get_nfilters())):
            if not self._h5py.h5z.filter_avail(number):
                return (
                    f". It needs HDF5's filter {number}; `import hdf5plugin` adds the usual ones."
                )
        return ""
