"""Reads checkpoints. Rank 0 reads the manifest for all; each rank reads its own data."""

from __future__ import annotations

import operator
import posixpath
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from mpicoll._base.arrays import Array, as_output, native
from mpicoll._base.pieces import checked_axis
from mpicoll._layout import Box, Layout
from mpicoll.errors import CheckpointError
from mpicoll.io import _fs, _together
from mpicoll.io._checkpoint import dtypes, folder, manifest
from mpicoll.io._checkpoint.reader import Reader
from mpicoll.io._checkpoint.storage import Storage, locate
from mpicoll.io._checkpoint.values import check_layout

if TYPE_CHECKING:
    from mpicoll._api.communicator import Communicator

_T = TypeVar("_T")
_REMEDY = "Pass the same on every rank. To read something on one rank alone, pass comm=None."


class Info(NamedTuple):
    """A stored value's whole shape and its dtype. A plain Python value has ``()`` and None."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None


def load(
    comm: Communicator | None,
    path: _fs.Path,
    layouts: Mapping[str, Layout | int] | None = None,
    *,
    names: Iterable[str] | None = None,
    out: Mapping[str, Any] | None = None,
    fs: _fs.FileSystem | None = None,
) -> dict[str, Any]:
    """The checkpoint's values, or those in ``names``, whatever number of ranks saved them.

    Collective. For a name in ``layouts`` the result is this rank's block, and for any other the
    whole value. In place of a layout, an axis cuts the array as ``np.array_split`` does. ``out``
    gives arrays to fill, which may be strided or on a GPU; if a file turns out to be damaged, they
    may have been partly overwritten.
    """
    rank, size = _together.place(comm)
    cuts: dict[str, Layout | int] = {}
    given: dict[str, Any] = {}
    wanted: list[str] = []

    def check() -> dict[str, Hashable]:
        for name, cut in _by_name(layouts, "layouts").items():
            cuts[name] = _checked_cut(name, cut, size)
        given.update(_by_name(out, "out"))
        wanted.extend(_checked_names(names, given))
        return {
            "names": "all" if names is None else str(sorted(wanted)),
            **{f"layout of {name!r}": _setting(cut) for name, cut in cuts.items()},
        }

    def read(storage: Storage, where: str) -> manifest.Manifest:
        content = manifest.read(storage, where)
        content.require([*wanted, *cuts, *given], where)
        return content

    storage, where, content = _open(comm, "load", path, fs, check, read)
    chosen = {name: content.values[name] for name in (content.values if names is None else wanted)}

    def allocate() -> dict[str, tuple[Array, Box]]:
        targets = {}
        for name, stored in chosen.items():
            if isinstance(stored, manifest.Array):
                box = _box(name, stored.shape, cuts.get(name), rank, size)
                targets[name] = _target(name, stored, box, given.get(name)), box
            elif name in cuts or name in given:
                kind = type(stored.value).__name__
                raise TypeError(f"{name!r} is a plain {kind}, so it takes no layout and no out")
        return targets

    def fill() -> None:
        reader = Reader(storage, where, content.chunk_bytes)
        for name, stored in chosen.items():
            if isinstance(stored, manifest.Array):
                reader.fill(targets[name][0], stored, targets[name][1])

    def result(name: str, stored: manifest.Array | manifest.Plain) -> Any:
        if isinstance(stored, manifest.Plain):
            return stored.value
        x = targets[name][0]
        return given.get(name, x[()] if stored.is_scalar else x)

    targets = _together.run(comm, "load", allocate)
    _together.run(comm, "load", fill, error=CheckpointError)
    return {name: result(name, stored) for name, stored in chosen.items()}


def info(
    comm: Communicator | None, path: _fs.Path, *, fs: _fs.FileSystem | None = None
) -> dict[str, Info]:
    """The ``.shape`` and ``.dtype`` of each value, from the manifest alone. Collective."""

    def describe(storage: Storage, where: str) -> dict[str, Info]:
        return {
            name: Info(stored.shape, _dtype(name, stored))
            if isinstance(stored, manifest.Array)
            else Info((), None)
            for name, stored in manifest.read(storage, where).values.items()
        }

    return _open(comm, "info", path, fs, dict, describe)[2]


def latest(
    comm: Communicator | None, folder: _fs.Path, *, fs: _fs.FileSystem | None = None
) -> str | None:
    """The path of the checkpoint in ``folder`` that was completed last, or None. Collective.

    Unfinished saves are skipped, and so, with a warning, are damaged manifests.
    """
    name = _open(comm, "latest", folder, fs, dict, _newest)[2]
    if name is None:
        return None
    spelled = _fs.spell(folder)
    # In a chain of URLs the path belongs to the first link that has one.
    links = spelled.split("::") if "://" in spelled else [spelled]
    at = next((at for at, link in enumerate(links) if "://" in link), 0)
    links[at] = posixpath.join(links[at], name) if name else links[at]
    return "::".join(links)


def _newest(storage: Storage, parent: str) -> str | None:
    """A name in the folder, or "" if it has no checkpoints but is one."""
    try:
        found, troubles = folder.survey(storage, parent)
    except Exception as error:
        raise CheckpointError(str(error)) from error
    for trouble in troubles:
        if not isinstance(trouble, manifest.Damaged):
            raise trouble  # It may well be the newest, and sound.
        warnings.warn(f"latest skips a checkpoint: {trouble}", RuntimeWarning, stacklevel=1)
    if found:
        return found[-1].name
    try:
        manifest.read(storage, parent)
    except (manifest.Absent, manifest.Foreign):
        return None
    return ""


def _open(
    comm: Communicator | None,
    call: str,
    path: _fs.Path,
    fs: _fs.FileSystem | None,
    check: Callable[[], dict[str, Hashable]],
    read: Callable[[Storage, str], _T],
) -> tuple[Storage, str, _T]:
    """Agrees on the path and on what ``check`` gives. Then rank 0 reads for all."""
    _together.place(comm)
    located: list[tuple[Storage, str]] = []

    def say() -> _together.Opening:
        located.append(locate(path, fs))
        return _together.opening(call, {"path": located[0][1], **check()})

    def conclude(openings: list[_together.Opening]) -> _T:
        _together.compare(openings, _REMEDY)
        return read(*located[0])

    found = _together.decide(comm, call, say, conclude)
    return *located[0], found


def _by_name(mapping: Any, what: str) -> dict[str, Any]:
    if mapping is None:
        return {}
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{what} must be a dict by name, not a {type(mapping).__name__}")
    return {name: value for name, value in mapping.items() if value is not None}


def _checked_names(names: Any, out: Mapping[str, Any]) -> list[str]:
    if names is None:
        return []
    listed = [names] if isinstance(names, str) or not np.iterable(names) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"names must be a list of strings, not {names!r:.80}")
    if unused := [name for name in out if name not in listed]:
        raise ValueError(
            f"out has {unused[0]!r}, which names leaves out, so it would not be filled"
        )
    return list(dict.fromkeys(map(str.__str__, listed)))


def _checked_cut(name: str, cut: Any, size: int) -> Layout | int:
    if isinstance(cut, int | np.integer) and not isinstance(cut, bool):
        return operator.index(cut)
    check_layout(name, cut, size)
    return cut  # type: ignore[no-any-return]


def _setting(cut: Layout | int) -> Hashable:
    return f"axis {cut}" if isinstance(cut, int) else _together.Shown(cut._digest, repr(cut))


def _box(name: str, shape: tuple[int, ...], cut: Layout | int | None, rank: int, size: int) -> Box:
    if cut is None:
        return tuple((0, length) for length in shape)
    if isinstance(cut, int):
        axis = checked_axis(cut, len(shape), repr(name))
        cut = Layout(shape, [size if at == axis else 1 for at in range(len(shape))])
    leading = max(len(shape) - len(cut.shape), 0)
    if shape[leading:] != cut.shape:
        raise ValueError(
            f"{name!r} was saved with shape {shape}, but its layout is {cut!r}. "
            "io.info tells the shapes in a checkpoint."
        )
    return tuple((0, length) for length in shape[:leading]) + cut._box(rank)


def _dtype(name: str, stored: manifest.Array) -> dtypes.DType:
    try:
        return dtypes.decode(stored.dtype)
    except (ImportError, TypeError, ValueError) as error:
        raise CheckpointError(f"{name!r} cannot be read: {error}") from error


def _target(name: str, stored: manifest.Array, box: Box, out: Any) -> Array:
    shape, dtype = tuple(stop - start for start, stop in box), _dtype(name, stored)
    if out is None:
        return np.empty(shape, dtype)
    x = as_output(out, "load", f"out[{name!r}]")
    if x.shape != shape:
        raise ValueError(f"out[{name!r}] has shape {x.shape}, but this rank loads {shape}")
    if native(x.dtype) != native(dtype) and x.size:
        raise TypeError(
            f"out[{name!r}] has dtype {x.dtype}, but {dtype} was saved; load it without out, "
            "and convert it"
        )
    return x
