"""How netCDF-4 lays out its names, dimensions and attributes in HDF5."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll.io._formats import decoding
from mpicoll.io._formats.container import need

# Before the name of a variable that shares it with a dimension, but is not its coordinate.
_NOT_A_COORDINATE = "_nc4_non_coord_"
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_INTERNAL = {"DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}
_INTERNAL |= {"_Netcdf4Coordinates", "_Netcdf4Dimid", "_nc3_strict", "_NCProperties"}


class Attributes(Mapping[str, Any]):
    """A dataset's. Their names are fetched once, since most that are looked for are not there."""

    def __init__(self, found: Any) -> None:
        h5a, self._found = need("h5py", "hdf5").h5a, found
        # To iterate over them, HDF5 would open the dataset in its default way.
        opened = (h5a.open(found.id, index=at) for at in range(h5a.get_num_attrs(found.id)))
        self._names = dict.fromkeys([each.name.decode(errors="replace") for each in opened])

    def __getitem__(self, name: str) -> Any:
        self._names[name]
        return self._found.attrs[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def is_variable(found: Any, attrs: Attributes) -> bool:
    """Whether netCDF wrote this dataset. Before version 4.4.1 it left no mark but its habits."""
    exists = need("h5py", "hdf5").h5a.exists
    if any(exists(found.id, mark, obj_name=b"/") for mark in (b"_NCProperties", b"_nc3_strict")):
        return True
    if found.shape and not ("DIMENSION_LIST" in attrs or _is_scale(attrs)):
        return False
    file = found.file
    if not file["/"].id.get_create_plist().get_link_creation_order():
        return False
    return bool(found.shape or file.visit(lambda name: _is_scale(file[name].attrs) or None))


def public_name(path: str) -> str:
    group, name = posixpath.split(path)
    return posixpath.join(group, name.removeprefix(_NOT_A_COORDINATE))


def stored_name(path: str) -> str:
    """That of a variable which shares its name with a dimension."""
    group, name = posixpath.split(path)
    return posixpath.join(group, _NOT_A_COORDINATE + name)


def is_bare_dimension(attrs: Mapping[str, Any]) -> bool:
    label = attrs.get("NAME") if "CLASS" in attrs else None
    return isinstance(label, bytes) and label.startswith(_BARE_DIMENSION)


def attributes(attrs: Attributes, names: Sequence[str] | None = None) -> dict[str, Any]:
    """All, or these, as netCDF4 gives them: text is a string, and a lone number is no array."""
    hidden = _INTERNAL | {"CLASS", "NAME"} if _is_scale(attrs) else _INTERNAL
    values = {}
    for name in attrs:
        if name not in hidden and (names is None or name in names):
            try:
                value = attrs[name]
                is_item = name == "_FillValue" and isinstance(value, bytes)
                values[name] = bytes(value) if is_item else _plain(value)
            except (OSError, TypeError, KeyError):  # An odd type, or a name not in UTF-8.
                if name in decoding.NAMES:
                    raise
    return {name: value for name, value in values.items() if value is not None}


def _plain(value: Any) -> Any:
    """None for a reference, which means nothing once the file is closed."""
    if type(value).__name__ == "Empty":
        return "" if value.dtype.kind in "SO" else np.empty(0, value.dtype)
    if isinstance(value, np.ndarray) and value.shape == (1,):
        value = value[0]
    if isinstance(value, bytes):
        return value.decode(errors="replace").replace("\0", "")
    if isinstance(value, str):
        return str(value)
    if not np.asarray(value).dtype.hasobject:
        return value
    items = np.ravel(value).tolist()
    return items if all(isinstance(each, str) for each in items) else None


class Dimensions:
    """Those of one file's variables. HDF5 calls them scales."""

    def __init__(self) -> None:
        self._lengths: dict[Any, int] = {}
        self._names: dict[Any, str] = {}

    def names(self, found: Any, attrs: Attributes) -> tuple[str, ...] | None:
        if not attrs:  # Which is where scales and labels are kept.
            return None if found.shape else ()
        names = [
            self._name(scale) if scale is not None else found.dims[axis].label
            for axis, scale in enumerate(_scales(found, attrs))
        ]
        return tuple(names) if all(names) else None

    def shape(self, found: Any, attrs: Attributes) -> tuple[int, ...]:
        """An unlimited dimension is as long as the longest variable that has it."""
        axes = zip(found.shape, found.maxshape, _scales(found, attrs), strict=True)
        return tuple(
            length if most is not None or scale is None else max(length, self._length(scale))
            for length, most, scale in axes
        )

    def _name(self, scale: Any) -> str:
        if scale.id not in self._names:  # HDF5 searches the file for it.
            self._names[scale.id] = posixpath.basename(scale.name or "")
        return self._names[scale.id]

    def _length(self, scale: Any) -> int:
        if scale.id not in self._lengths:
            file, users = scale.file, scale.attrs.get("REFERENCE_LIST", ())
            lengths = [file[reference].shape[axis] for reference, axis in users]
            own = 0 if is_bare_dimension(scale.attrs) else scale.shape[0]
            self._lengths[scale.id] = max([own, *lengths])
        return self._lengths[scale.id]


def _is_scale(attrs: Mapping[str, Any]) -> bool:
    label = attrs["CLASS"] if "CLASS" in attrs else None  # noqa: SIM401 - it is far quicker
    return isinstance(label, bytes) and label == b"DIMENSION_SCALE"


def _scales(found: Any, attrs: Attributes) -> list[Any]:
    """For each axis, the dataset that stands for its dimension, or None."""
    scales: list[Any] = [None] * found.ndim
    if not _is_scale(attrs):
        for axis, references in enumerate(attrs.get("DIMENSION_LIST", ())):
            try:
                scales[axis] = found.file[references[0]]
            except (LookupError, ValueError):  # It has none, or that has been deleted.
                continue
    elif scales:
        scales[0] = found
        # A scale can have no scales, so a coordinate with more axes lists theirs by number.
        for axis, number in enumerate(attrs.get("_Netcdf4Coordinates", ())[1:], 1):
            scales[axis] = _numbered(found.parent, number)
    return scales


def _numbered(group: Any, number: int) -> Any:
    for each in group.values():
        if each is not None and _is_scale(each.attrs) and each.attrs.get("_Netcdf4Dimid") == number:
            return each
    return None if group.name == "/" else _numbered(group.parent, number)


class Padded:
    """A variable whose last records were never written. They hold its fill value."""

    def __init__(self, found: Any, shape: tuple[int, ...]) -> None:
        self._found, self.shape, self.dtype, self.chunks = found, shape, found.dtype, found.chunks

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        wanted = [range(length)[each] for length, each in zip(self.shape, index, strict=True)]
        x = np.empty([len(each) for each in wanted], self.dtype)
        default = decoding.DEFAULT_FILL.get(self.dtype.str[1:], self._found.fillvalue)
        x[...] = np.ravel(self._found.attrs.get("_FillValue", default))[0]
        if all(each.start < length for each, length in zip(wanted, self._found.shape, strict=True)):
            held = self._found[index]
            x[tuple(map(slice, held.shape))] = held
        return x
