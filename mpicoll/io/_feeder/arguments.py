"""Checks the arguments of ``feed``, and sorts them by variable."""

import os
from collections.abc import Mapping, Set
from typing import Any, TypeVar

import numpy as np

from mpicoll.io import _fs
from mpicoll.io._feeder.samples import Variable

_T = TypeVar("_T")


def variables_of(
    files: Any,
    dims: Any,
    dtype: Any,
    skip_lines: Any,
    decimal: Any,
    columns: Any,
    missing: Any,
    decode: Any,
) -> dict[str, Variable]:
    for what, given in (("files", files), ("dims", dims)):
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise TypeError(f"{what} must be a dict by the variables' names, not {given!r:.80}")
    if not files:
        raise ValueError("files is empty. Name at least one variable and its file.")
    if files.keys() != dims.keys():
        raise ValueError(f"files names {sorted(files)}, but dims names {sorted(dims)}.")
    dtypes = _by_name("dtype", dtype, files, "float64")
    skips = _by_name("skip_lines", skip_lines, files, 0)
    decimals = _by_name("decimal", decimal, files, None)
    for mark in decimals.values():
        if mark not in (None, ".", ","):
            raise ValueError(f'decimal must be ".", "," or None, not {mark!r}')
    chosen = _by_name("columns", columns, files, None)
    fillers = _by_name("missing", missing, files, None)
    decodes = _by_name("decode", decode, files, True)
    places = {name: _file(files[name]) for name in files}
    is_paired = len({os.path.normpath(path) for path, _ in places.values()}) > 1
    return {
        name: Variable(
            *places[name],
            _dims(name, dims[name]),
            _dtype(dtypes[name]),
            checked_count("skip_lines", skips[name], least=0),
            decimals[name],
            _columns(chosen[name]),
            _missing(fillers[name]),
            bool(decodes[name]),
            is_paired,
        )
        for name in files
    }


def _by_name(
    what: str, given: _T | Mapping[str, _T], files: Mapping[str, object], default: _T
) -> dict[str, _T]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(files, given)
    if unknown := [name for name in given if name not in files]:
        raise ValueError(f"{what} names {unknown}, but files names {sorted(files)}.")
    return {name: given.get(name, default) for name in files}


def _dims(name: str, dims: Any) -> tuple[int, ...]:
    lengths = dims if np.iterable(dims) else [dims]
    return tuple(
        checked_count(f"each length in dims[{name!r}]", length, least=1) for length in lengths
    )


def _dtype(given: Any) -> np.dtype[Any] | None:
    dtype = None if given is None else np.dtype(given)
    if dtype is not None and dtype.kind not in "biufc":
        raise TypeError(f"dtype must be one of NumPy's numbers or bool, not {dtype}")
    return dtype


def checked_count(what: str, given: Any, *, least: int) -> int:
    if isinstance(given, bool) or not isinstance(given, int | np.integer):
        raise TypeError(f"{what} must be an integer, not {given!r:.80}")
    if given < least:
        raise ValueError(f"{what} must be at least {least}, not {given}")
    return int(given)


def _file(given: Any) -> tuple[str, str | None]:
    if not isinstance(given, tuple):
        return _fs.spell(given), None
    if len(given) != 2 or not isinstance(given[1], str):
        raise TypeError(f"a file is a path or a URL, or (path, name), not {given!r:.80}")
    return _fs.spell(given[0]), str.__str__(given[1])


def _columns(given: Any) -> tuple[int | str, ...] | None:
    if given is None:
        return None
    listed: list[Any] = (
        [given] if isinstance(given, str | Set) or not np.iterable(given) else list(given)
    )
    if not all(isinstance(c, str | int | np.integer) and not isinstance(c, bool) for c in listed):
        raise TypeError(f"columns must be a list of names or numbers, not {given!r:.80}")
    if not listed:
        raise ValueError("columns is empty. Choose at least one, or pass None for all.")
    return tuple(str.__str__(each) if isinstance(each, str) else int(each) for each in listed)


def _missing(given: Any) -> float | None:
    number = given.item() if isinstance(given, np.generic) else given
    if number is not None and not isinstance(number, int | float):
        raise TypeError(
            "missing must be the number to put in place of a missing value, such as np.nan, "
            f"not {given!r:.80}"
        )
    return number
