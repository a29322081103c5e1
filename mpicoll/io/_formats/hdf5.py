"""Reads HDF5, and so netCDF-4 and MATLAB 7.3, with an h5py that knows nothing of MPI."""

import atexit
import contextlib
import functools
import os
import unicodedata
from collections.abc import Collection
from typing import Any

from mpicoll.io import _fs
from mpicoll.io._arrays.dataset import Info
from mpicoll.io._formats import decoding, hdf5_sources, matlab, netcdf4, standins, versions
from mpicoll.io._formats.array import FileArray
from mpicoll.io._formats.chunked import Chunked
from mpicoll.io._formats.container import Container, need
from mpicoll.io._formats.contiguous import Contiguous
from mpicoll.io._formats.netcdf4 import Attributes
from mpicoll.io._formats.source import Source, spelled_alike

_MAGIC = b"\x89HDF\r\n\x1a\n"


def has_signature(source: Source) -> bool:
    """It comes first, or after a block of the user's, as in MATLAB's files."""
    head = source.head()
    places = [0, *(512 << shift for shift in range(4))]
    if any(head.startswith(_MAGIC, at) for at in places):
        return True
    further = (8192 << shift for shift in range(12)) if source.file else ()
    return any(os.pread(source.stream.fileno(), len(_MAGIC), at) == _MAGIC for at in further)


@functools.cache
def _access() -> Any:
    """HDF5's plain driver, whatever the environment asks for, so that a file has a descriptor."""
    h5p = need("h5py", "hdf5").h5p
    (properties := h5p.create(h5p.FILE_ACCESS)).set_fapl_sec2()
    return properties


def _rules(found: Any, attrs: Attributes) -> decoding.Rules:
    return decoding.NETCDF if netcdf4.is_variable(found, attrs) else decoding.HDF5


class Hdf5(Container):
    def __init__(self, source: Source, files: contextlib.ExitStack) -> None:
        super().__init__(source.path, source.versions)
        self._source, self._h5py, self._files = source, need("h5py", "hdf5"), files
        self._dimensions = netcdf4.Dimensions()
        if source.file:  # By name, so that HDF5 can follow links to the files beside it.
            self._file = files.enter_context(self._open(os.fsencode(source.stream.name)))
            # Another file may have taken that name since the source was opened.
            self.versions = [self._version(spelled_alike(source.path), self._file)]
        else:  # HDF5 would close it once Python has gone, and crash in the attempt.
            self._file = files.enter_context(self._h5py.File(source.stream, "r"))
            files.callback(atexit.unregister, atexit.register(lambda: self._file.close()))

    def names(self) -> list[str]:
        links: list[str] = []
        self._file.visit_links(links.append)
        names = []
        for name in links:
            if isinstance(name, str) and not name.startswith(matlab.HIDDEN):
                with contextlib.suppress(TypeError, ValueError):  # A type that NumPy lacks.
                    if (found := self._dataset(name)) and found[0].dtype is not None:
                        names.append(netcdf4.public_name(name))
        return list(dict.fromkeys(names))

    def attribute_names(self) -> Collection[str]:
        return list(self._file.attrs)

    def info(self, name: str) -> Info:
        variable, what = self._variable(name), self.label(name)
        assert variable
        found, attrs = variable
        attributes, stored = netcdf4.attributes(attrs), self._padded(found, attrs)
        array = self._meant(found, attrs, Chunked(stored, what), what)
        dims = self._dimensions.names(found, attrs) if array.shape == stored.shape else None
        dtype = _rules(found, attrs).dtype(array.dtype, attributes, what)
        return Info(array.shape, dtype, dims, standins.public(attributes))

    def find(self, name: str, *, decode: bool) -> FileArray | None:
        what = self.label(name)
        if not (variable := self._variable(name)):
            if link := hdf5_sources.external_link(self._file, name):
                if self._source.file:
                    raise FileNotFoundError(f"{what} is a link to {link}, where there is no array")
                raise OSError(f"{what} is a link to {link}, so both files must be local")
            return None
        found, attrs = variable
        array = self._meant(found, attrs, self._stored(found, attrs, what), what)
        if decode and not array.dtype.hasobject:
            attributes = netcdf4.attributes(attrs, decoding.NAMES)
            return _rules(found, attrs).apply(array, attributes, what)
        return array

    def _open(self, name: bytes) -> Any:
        h5f = self._h5py.h5f
        try:
            return self._h5py.File(h5f.open(name, h5f.ACC_RDONLY, _access()))
        except OSError as error:
            # Only in this mode does HDF5 open a file to which a writer is appending.
            if "already open for write" in str(error) or "SWMR" in str(error):
                with contextlib.suppress(OSError):
                    return self._h5py.File(name, "r", driver="sec2", swmr=True)
            raise

    def _version(self, label: str, file: Any) -> versions.Version:
        self._files.callback(os.close, descriptor := os.dup(file.id.get_vfd_handle()))
        version = versions.of_descriptor(label, descriptor)
        version.may_grow = file.swmr_mode
        return version

    def _variable(self, name: str) -> tuple[Any, Attributes] | None:
        return (
            self._dataset(name)
            or self._dataset(netcdf4.stored_name(name))
            or self._dataset(unicodedata.normalize("NFC", name))
        )

    def _dataset(self, name: str) -> tuple[Any, Attributes] | None:
        # For a file that it knows by no name, HDF5 would follow such a link into the same file.
        if not self._source.file and hdf5_sources.external_link(self._file, name):
            return None
        if (found := hdf5_sources.dataset_at(self._file, name)) is None:
            return None
        return None if netcdf4.is_bare_dimension(attrs := Attributes(found)) else (found, attrs)

    def _padded(self, found: Any, attrs: Attributes) -> Any:
        if not (found.chunks and None in found.maxshape and netcdf4.is_variable(found, attrs)):
            return found
        shape = self._dimensions.shape(found, attrs)
        return found if shape == found.shape else netcdf4.Padded(found, shape)

    def _meant(self, found: Any, attrs: Attributes, stored: FileArray, what: str) -> FileArray:
        """The array that was given to the program which wrote the file."""
        if "MATLAB_class" in attrs:
            return matlab.array(found, stored, what)
        return standins.restored(stored, attrs)

    def _stored(self, found: Any, attrs: Attributes, what: str) -> FileArray:
        if self._lies_as_in_memory(found):
            return Contiguous(self._source, found.id.get_offset(), found.shape, found.dtype)
        if found.id.fileno != self._file.id.fileno:
            self.versions.append(self._version(f"the file of {what}", found.file))
        hint = ""
        if number := hdf5_sources.missing_filter(found):
            hint = (
                f". It needs HDF5's filter {number}; `pip install hdf5plugin` has the usual ones."
            )
        if not (found.is_virtual or found.external):
            return Chunked(self._padded(found, attrs), what, hint)
        sources = hdf5_sources.Sources(found, what, is_local=bool(self._source.file))
        if sources.files and not self._file.swmr_mode:
            local = _fs.resolve(sources.files[0])[0]
            self.versions.append(versions.of_names(f"a source of {what}", local, sources.files))
        return Chunked(found, what, hint, before=sources.check)

    def _lies_as_in_memory(self, found: Any) -> bool:
        """Whether its bytes can be read straight from the source, with no conversion."""
        dtype = found.dtype
        return bool(
            found.id.get_offset() is not None  # It is neither chunked, compact nor elsewhere.
            and not found.external
            and found.id.fileno == self._file.id.fileno
            and [each.stamp for each in self._source.versions] == [v.stamp for v in self.versions]
            and not (dtype.hasobject or dtype.shape)
            and 0 < found.id.get_storage_size() == found.size * dtype.itemsize
            and found.id.get_type() == self._h5py.h5t.py_create(dtype, logical=True)
        )
