"""Turns named values into a file's arrays and attributes, at paths that the format can hold."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from mpicoll.io._arrays import plain
from mpicoll.io._arrays.plain import Key

#: The first dimension of a series, and its coordinate.
TIME = "time"

_LONGEST = 200
_UNSAFE = re.compile(r"[\x00-\x1f%\\\ud800-\udfff]|^\.|^_(?=_)|^z(?=arr\.json$)")
_REFUSED = {
    "netcdf": re.compile(r"[\0-\x1f\x7f/\ud800-\udfff]|\A(?![\w\x80-\U0010ffff])| \Z"),
    "hdf5": re.compile(r"[\0\ud800-\udfff]|\A\.{0,2}\Z"),
    "zarr": re.compile(r"[\0\\\ud800-\udfff]|\A(\.*|__.*|zarr\.json|\.z(array|group|attrs))\Z"),
}


def path_of(key: Key) -> str:
    """Each level of nesting makes a group, as a slash in a name does."""
    return "/".join([key.name, *map(str, key.path)])


def checked(keys: Iterable[Key], form: str) -> dict[Key, str]:
    """Each array's path as it is given. Raises if the format cannot hold one."""
    paths: dict[str, Key] = {}
    for key in keys:
        path = path_of(key).removeprefix("/")
        if form == "netcdf":
            if "/" in path:
                raise ValueError(f"{key} needs a group, which a .nc file lacks. Write a .zarr.")
            path = unicodedata.normalize("NFC", path)
        for part in path.split("/"):
            if _is_refused(part, form):
                raise ValueError(f"{key} cannot be stored: the format has no such name as {part!r}")
        if (other := paths.setdefault(path, key)) is not key:
            raise ValueError(f"{other} and {key} would both be stored as {path!r}")
    for path, key in paths.items():
        if outer := next((group for group in groups(path) if group in paths), None):
            raise ValueError(f"{key} needs a group {outer!r}, but {paths[outer]} is an array")
    return {key: path for path, key in paths.items()}


def _is_refused(name: str, form: str) -> bool:
    is_limited = form in ("netcdf", "zarr")
    return bool(_REFUSED[form].search(name)) or (is_limited and len(name.encode()) > 255)


def check_dimension(name: str, form: str) -> str:
    if "/" in name or _is_refused(name, form):
        raise ValueError(f"{name!r} cannot be stored: the format has no such name")
    return unicodedata.normalize("NFC", name) if form == "netcdf" else name


def dimensions(shape: tuple[int, ...], given: tuple[str, ...] | None) -> tuple[str, ...]:
    """The given names, and for further axes such names that each stands for one length."""
    usual = tuple(f"axis{at}_{length}" for at, length in enumerate(shape))
    return usual if given is None else given + usual[len(given) :]


def check_attribute(name: str, form: str) -> str:
    if form == "netcdf":
        return check_dimension(name, form)
    if form == "hdf5" and (not name or re.search(r"[\0\ud800-\udfff]", name)):
        raise ValueError(f"{name!r} cannot be stored: the format has no such name")
    return name


def escaped(keys: Iterable[Key]) -> dict[Key, str]:
    """A path for each array, whatever its name."""
    paths: dict[Key, str] = {}
    taken: set[str] = set()
    for key in sorted(keys, key=lambda key: len(key.path)):
        path = path_of(key)
        while path in taken:  # As with "a/b" beside {"a": {"b": ...}}.
            path += "'"
        taken.add(paths.setdefault(key, path))
    return {key: escape(path, taken) for key, path in paths.items()}


def escape(name: str, others: Collection[str] = ()) -> str:
    """Slashes make groups where they can, and what is unsafe becomes ``%XX``."""

    def safe(part: str) -> str:
        text = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", part)
        if len(text.encode()) <= _LONGEST:
            return text
        return f"{text[:40]}%%{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"

    parts = name.split("/")
    nests = all(parts) and not any(group in others for group in groups(name))
    return ("/" if nests else "%2F").join(map(safe, parts)) or "%"


def attributes(
    values: Mapping[str, Any], paths: Mapping[Key, str], form: str, spell: Callable[[str], str]
) -> dict[str, Any]:
    """The values that hold more than arrays. An array among them is given by its path.

    They are JSON values, but for the numbers that the format's own library takes as they are.
    """
    found = {}
    for name, value in values.items():
        marked = plain.map_arrays(value, Key(name), lambda key, _: key)
        if (form == "hdf5" and isinstance(marked, complex)) or (
            form in ("hdf5", "netcdf") and _is_real(marked)
        ):
            found[spell(name)] = marked
        elif not _only_arrays(marked):
            found[spell(name)] = plain.encode(
                marked, paths.__getitem__, as_is=lambda part: form == "zarr" and _is_real(part)
            )
    return found


def _is_real(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**64)


def _only_arrays(value: Any) -> bool:
    if isinstance(value, dict | list | tuple) and not isinstance(value, Key):
        parts = value.values() if isinstance(value, dict) else value
        return bool(value) and all(map(_only_arrays, parts))
    return isinstance(value, Key)


def groups(path: str) -> list[str]:
    """Those that hold an array, from the outside in."""
    return [path[:at] for at, letter in enumerate(path) if letter == "/"]
