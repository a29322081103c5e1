"""The other files in which an HDF5 dataset has data. HDF5 gives zeros for what it cannot find."""

import contextlib
import importlib
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from mpicoll.io._formats.container import need

_ORIGIN = "${ORIGIN}"  # HDF5's word for the folder of the file that names another.
_MOST_LINKS = 16  # In a row. It is HDF5's limit too.


def dataset_at(file: Any, name: str) -> Any:
    """None if there is none. Its raw files are sought beside ``file``, not where the job runs."""
    h5py = need("h5py", "hdf5")
    # Also for a group, for a link that leads nowhere or in circles, and if it is open as below.
    absent = contextlib.suppress(KeyError, ValueError, RuntimeError)
    with absent:
        found = h5py.Dataset(h5py.h5d.open(file.id, name.encode()), readonly=not file.swmr_mode)
        if found.shape is None:
            return None
        if not found.external:
            return found
        del found  # HDF5 keeps the properties with which a dataset was first opened.
    with absent:
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_efile_prefix(_ORIGIN.encode())
        return h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access))
    return None


def external_link(file: Any, name: str) -> str | None:
    """Where the first link to another file on the way to this name leads."""
    h5py = need("h5py", "hdf5")
    group, parts, hops = file, name.split("/"), 0
    while parts and isinstance(group, h5py.Group) and hops <= _MOST_LINKS:
        if (part := parts.pop(0)) in ("", "."):
            continue
        link = group.get(part, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            return f"{link.filename}:{link.path}"
        if isinstance(link, h5py.SoftLink):
            group = file if link.path.startswith("/") else group
            parts, hops = [*link.path.split("/"), *parts], hops + 1
        else:
            group = group.get(part)
    return None


def missing_filter(found: Any) -> int | None:
    """The number of one that HDF5 lacks, even with the plugins that are installed."""
    properties, is_there = found.id.get_create_plist(), need("h5py", "hdf5").h5z.filter_avail
    numbers = [properties.get_filter(at)[0] for at in range(properties.get_nfilters())]
    if any(number >= 256 and number != 32000 for number in numbers):  # Not HDF5's or h5py's own.
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")
    return next((number for number in numbers if not is_there(number)), None)


class _Mapping(NamedTuple):
    """A part of a virtual dataset."""

    #: Its first and last index. None if it grows with its sources, and so lacks none.
    bounds: tuple[tuple[int, ...], tuple[int, ...]] | None
    file: str
    name: str
    #: The last index that it takes from the source, unless it takes all.
    last: tuple[int, ...] | None


class Sources:
    """A rank opens only the sources of which it reads something."""

    def __init__(self, found: Any, what: str, *, is_local: bool, depth: int = 0) -> None:
        self._is_local = is_local
        self._file, self._what, self._depth = found.file, what, depth
        self._folder = os.path.dirname(os.path.abspath(found.file.filename))
        self._unchecked = list(self._mappings(found)) if found.is_virtual else []
        virtual = {each.file for each in self._unchecked} - {self._file.filename}
        self.files = [*self._raw_files(found), *sorted(virtual)]

    def check(self, index: tuple[slice, ...] = ()) -> None:
        """Raises if a source within these slices is missing, or one of its own sources is."""
        untouched = []
        for mapping in self._unchecked:
            axes = zip(index, *mapping.bounds or (), strict=False) if mapping.bounds else ()
            if all(first < each.stop and each.start <= last for each, first, last in axes):
                self._check(mapping)
            else:
                untouched.append(mapping)
        self._unchecked = untouched

    def _check(self, mapping: _Mapping) -> None:
        place = f"{self._what} has some of its data in {mapping.file}:{mapping.name}"
        if self._depth > _MOST_LINKS:
            raise OSError(f"{mapping.file}:{mapping.name} is among its own sources")
        with contextlib.ExitStack() as files:
            file = self._file
            if mapping.file != file.filename:
                try:
                    opened = need("h5py", "hdf5").File(mapping.file, "r", swmr=file.swmr_mode)
                except OSError as error:
                    raise OSError(f"{place}, which cannot be opened: {error}") from error
                file = files.enter_context(opened)
            if (found := dataset_at(file, mapping.name)) is None:
                raise FileNotFoundError(f"{place}, but that file has no such dataset")
            if any(at >= n for at, n in zip(mapping.last or (), found.shape, strict=False)):
                raise OSError(f"{place}, whose shape {found.shape} is too small")
            missing_filter(found)
            Sources(
                found, f"{place}, which", is_local=self._is_local, depth=self._depth + 1
            ).check()

    def _mappings(self, found: Any) -> Iterator[_Mapping]:
        h5s, properties = need("h5py", "hdf5").h5s, found.id.get_create_plist()

        def bounds(space: Any) -> Any:
            is_slab = space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
            if is_slab and any(h5s.UNLIMITED in each for each in space.get_regular_hyperslab()):
                return None
            return space.get_select_bounds()

        for at in range(properties.get_virtual_count()):
            names = properties.get_virtual_filename(at), properties.get_virtual_dsetname(at)
            space = properties.get_virtual_vspace(at)
            is_pattern = any("%b" in re.findall("%.", each) for each in names)
            if names[0] != ".":
                self._require_local(names[0])
            if is_pattern or space.get_select_type() == h5s.SEL_NONE:
                continue  # It ends before the first source that is not there.
            file, name = (each.replace("%%", "%") for each in names)
            taken = properties.get_virtual_srcspace(at)
            corners = bounds(taken) if taken.get_select_type() == h5s.SEL_HYPERSLABS else None
            yield _Mapping(bounds(space), self._locate(file), name, corners and corners[1])

    def _locate(self, name: str) -> str:
        """A virtual dataset's source, in the order in which HDF5 seeks it."""
        if name == ".":
            return str(self._file.filename)
        tail = os.path.basename(name) if os.path.isabs(name) else name
        given = os.environ.get("HDF5_VDS_PREFIX", "").replace(_ORIGIN, self._folder + "/")
        linked = os.path.dirname(os.path.realpath(self._file.filename))
        folders = [*filter(None, given.split(":")), self._folder, "", linked]
        places = [name] * os.path.isabs(name) + [os.path.join(each, tail) for each in folders]
        if place := next(filter(os.path.exists, places), None):
            return place
        raise FileNotFoundError(f"{self._what} has some of its data in {name}, which is missing")

    def _raw_files(self, found: Any) -> Iterator[str]:
        given = os.environ.get("HDF5_EXTFILE_PREFIX") or _ORIGIN
        folder = given.replace(_ORIGIN, self._folder + "/")
        rest = found.size * found.id.get_type().get_size()
        for name, offset, size in found.external or ():
            if not (size := min(size, rest)):
                continue
            self._require_local(name)
            path, rest = os.path.join(folder, name), rest - size
            place = f"{self._what} has some of its data in {path}"
            if not os.path.exists(path):
                raise FileNotFoundError(f"{place}, which is missing")
            if os.path.getsize(path) < offset + size:
                raise OSError(f"{place}, which is cut short: it should have {offset + size} bytes")
            # HDF5 opens a virtual dataset's sources itself, and seeks theirs where the job runs.
            sought = os.path.join(folder if "HDF5_EXTFILE_PREFIX" in os.environ else "", name)
            if self._depth and not (os.path.exists(sought) and os.path.samefile(sought, path)):
                raise OSError(f"{place}. Set HDF5_EXTFILE_PREFIX='{_ORIGIN}' for HDF5 to find it.")
            yield path

    def _require_local(self, name: str) -> None:
        if not self._is_local:
            raise OSError(f"{self._what} is made of other files, which must be local: {name}")
