"""Turns a call's values, coordinates and attributes into a file's labelled arrays."""

import posixpath
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from mpicoll._base import collective_errors, units
from mpicoll.io._arrays import joining, labels
from mpicoll.io._arrays.joining import Joined
from mpicoll.io._arrays.plain import Key
from mpicoll.io._arrays.values import Block, Values, dims_and_attrs
from mpicoll.io._writers import names
from mpicoll.io._writers.content import Held


class Variables:
    """One rank's arguments, checked. Arrays go by their paths in the file."""

    def __init__(
        self, call: str, form: str, values: Any, coords: Any, attrs: Any, place: tuple[int, int]
    ) -> None:
        coords = {} if coords is None else coords
        if not isinstance(coords, Mapping):
            raise TypeError(f"coords must be a dict by name, not a {type(coords).__name__}")
        extra = {}
        if coords and isinstance(values, Mapping):
            if both := [name for name in coords if name in values]:
                raise ValueError(f"{both[0]!r} is both a value and a coordinate")
            values = dict(values)
            for name, value in coords.items():
                values[name], extra[name] = _coordinate(name, value)
        self.values = Values(call, values, *place)
        keys = self.values.arrays
        self.paths = {key: key.name for key in keys} if form == "npy" else names.checked(keys, form)
        self.coords = [path for key, path in self.paths.items() if key.name in coords]
        for key in self.paths if form != "npy" else ():
            self._label(key, form, extra.get(key.name))

        def spell(name: str) -> str:
            return names.check_attribute(name, form)

        #: The plain values, and the file's own attributes.
        self.plain = names.attributes(self.values.outlines, self.paths, form, spell)
        self.attrs = {spell(n): x for n, x in labels.attributes("the file", attrs).items()}
        if both := [name for name in self.attrs if name in self.plain]:
            raise ValueError(f"{both[0]!r} is both a value and an attribute")
        self.settings: dict[str, Hashable] = {
            "coords": str(sorted(self.coords)),
            "attrs": collective_errors.Shown(text := labels.spell(self.attrs), text[:200]),
            **self.values.settings,
        }

    def _label(self, key: Key, form: str, extra: Mapping[str, Any] | None) -> None:
        part = self.values.parts[key]
        dims, attrs = dims_and_attrs(self.values.given[key])
        found = labels.checked(str(key), dims, attrs)
        attrs = {**found.attrs, **(extra or {})}
        if part.unit:
            attrs.setdefault("units", part.unit.text)
        spelled = {names.check_attribute(name, form): x for name, x in attrs.items()}
        dims = found.dims and tuple(names.check_dimension(dim, form) for dim in found.dims)
        if dims != found.dims or extra or spelled.keys() != found.attrs.keys():
            found = labels.checked(str(key), dims, spelled)
        self.values.parts[key] = part._replace(described=found)

    def join(self, openings: Sequence[collective_errors.Opening]) -> dict[str, Joined]:
        """For rank 0."""
        joined = joining.join(openings, self.values)
        return {self.paths[key]: each for key, each in joined.items()}

    def held(self, joined: Mapping[str, Joined]) -> dict[str, Held]:
        arrays = {path: self.values.arrays[key] for key, path in self.paths.items()}
        return {path: Held(arrays[path], *each) for path, each in joined.items()}


def _coordinate(name: str, value: Any) -> tuple[Any, dict[str, Any]]:
    """An array or a Block, and the attributes that were given beside it."""
    attrs = None
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping):
        value, attrs = value
    attrs = labels.attributes(repr(name), attrs)
    if isinstance(value, Block) or hasattr(value, "__cuda_array_interface__") or units.of(value):
        return value, attrs
    x = np.asarray(value)
    if x.dtype.kind in "OT" and all(isinstance(each, str) for each in x.flat):
        x = np.array(x.tolist(), str)
    elif x.dtype.kind in "mM":
        x = _in_coarse_unit(x)
    elif hasattr(value, "dtype"):
        return value, attrs
    return (
        x if labels.own(value)[1] is None else value.variable.to_base_variable().copy(data=x)
    ), attrs


def _in_coarse_unit(times: Any) -> Any:
    """CF has no months of true length, and most of its readers have no nanoseconds."""
    for unit in ("s", "ms", "us"):
        coarse = times.astype(f"{times.dtype.kind}8[{unit}]")
        if np.array_equal(coarse.astype(times.dtype), times, equal_nan=True):
            return coarse
    return times


def related(arrays: Mapping[str, Joined], coords: Collection[str]) -> dict[str, Joined]:
    """With the labels that tie arrays to their coordinates. Raises if dimensions do not fit."""
    named = {dim for each in arrays.values() for dim in each.labels.dims or ()}
    found = dict(arrays)
    for path, each in arrays.items():
        name = posixpath.basename(path)
        if len(each.shape) == 1 and (path in coords or name in named):
            found[path] = each._replace(labels=each.labels.with_defaults((name,)))
    _check_dimensions(found)

    # CF lists those that are not a dimension's own, such as a curved grid's latitudes.
    others = {p: dims for p in coords if (dims := dims_of(found[p])) != (posixpath.basename(p),)}
    for path, each in found.items():
        along = set(dims_of(each))
        if path not in coords and (its := [p for p in others if along.issuperset(others[p])]):
            tied = each.labels.with_defaults(None, coordinates=" ".join(its))
            found[path] = each._replace(labels=tied)
    return found


def dims_of(array: Joined) -> tuple[str, ...]:
    return names.dimensions(array.shape, array.labels.dims)


def _check_dimensions(arrays: Mapping[str, Joined]) -> None:
    """Within a group, a name stands for one length."""
    lengths: dict[str, tuple[int, str]] = {}
    for path, each in arrays.items():
        dims = dims_of(each)
        if each.labels.dims is not None and len(each.labels.dims) != len(each.shape):
            raise ValueError(
                f"{path!r} has the dims {each.labels.dims}, but the shape {each.shape}"
            )
        for dim, length in zip(dims, each.shape, strict=True):
            full = posixpath.join(posixpath.dirname(path), dim)
            known, other = lengths.setdefault(full, (length, path))
            if known != length:
                raise ValueError(
                    f"the dimension {dim!r} has length {known} in {other!r}, but {length} in "
                    f"{path!r}. Give one of them another name."
                )
    for path, each in arrays.items():
        if path in lengths and posixpath.basename(path) not in dims_of(each):
            raise ValueError(
                f"{path!r} has the name of a dimension of {lengths[path][1]!r}, but does not lie "
                "along it. Give one of them another name."
            )
