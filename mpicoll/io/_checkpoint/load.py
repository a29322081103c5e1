"""Reads checkpoints. Rank 0 reads the manifest for all; each rank reads its own data."""

import contextlib
import posixpath
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors
from mpicoll._base.collective_errors import agree_and_decide
from mpicoll.errors import CheckpointError
from mpicoll.io import _formats, _fs
from mpicoll.io._arrays import blocks, exchange, plain
from mpicoll.io._arrays.dataset import Info
from mpicoll.io._arrays.plain import Key
from mpicoll.io._checkpoint import folder, index, manifest
from mpicoll.io._checkpoint.reader import Reader, Stored, dtype_of
from mpicoll.io._storage import Storage, locate

_T = TypeVar("_T")


def load(
    comm: Communicator | None,
    path: _fs.Path,
    layouts: Mapping[str, Any] | None = None,
    *,
    names: Iterable[str] | None = None,
    out: Mapping[str, Any] | None = None,
    fs: _fs.FileSystem | None = None,
) -> dict[str, Any]:
    """The checkpoint's values, or those in ``names``, whatever number of ranks saved them.

    Collective. For a name in ``layouts`` the result is this rank's block, and for any other the
    whole value. In place of a layout, an axis cuts the array as ``np.array_split`` does. ``out``
    gives arrays to fill, which may be strided or on a GPU; if a file turns out to be damaged, they
    may have been partly overwritten. For arrays nested in a value, ``layouts`` and ``out`` are
    nested alike.
    """
    place = collective_errors.place(comm)
    cuts: dict[Key, blocks.Cut] = {}
    given: dict[Key, Any] = {}
    wanted: list[str] = []

    def check() -> dict[str, Hashable]:
        for key, cut in _by_key(layouts, "layouts").items():
            cuts[key] = blocks.checked_cut(str(key), cut, place[1])
        given.update(_by_key(out, "out"))
        wanted.extend(_checked_names(names, [key.name for key in given]))
        return {
            "names": "all" if names is None else str(sorted(wanted)),
            **{f"layout of {key}": blocks.setting(cut) for key, cut in cuts.items()},
        }

    def read(storage: Storage, where: str) -> manifest.Manifest:
        try:
            content = manifest.read(storage, where)
        except manifest.Absent:
            with contextlib.suppress(OSError, ValueError, ImportError):
                if _formats.describe(path, fs) is not None:
                    message = (
                        f"{where} holds arrays, but is not a checkpoint. Read it with io.read."
                    )
                    raise CheckpointError(message) from None
            raise
        content.require([*wanted, *(key.name for key in (*cuts, *given))], where)
        return content

    storage, where, content = _open(comm, "load", path, fs, check, read)
    chosen = list(content.values) if names is None else wanted

    def allocate() -> dict[Key, exchange.Wanted]:
        # In the manifest's order, since the ranks' lists of names may differ in theirs.
        listed = set(chosen)
        arrays = content.arrays(name for name in content.values if name in listed)
        for key in (*cuts, *given):
            if key.name in listed and key not in arrays:
                raise _no_array(key, content)
        reader = Reader(storage, where, content.chunk_bytes)
        return {key: want(key, Stored(reader, key, array)) for key, array in arrays.items()}

    def want(key: Key, stored: Stored) -> exchange.Wanted:
        x = given.get(key)
        label = "" if x is None else f"out[{key.name!r}]{key.indices}"
        return blocks.want("load", stored, str(key), cuts.get(key), x, label, place, stored.shape)

    def result(key: Key, array: index.Array) -> Any:
        x = targets[key].out
        return given.get(key, x[()] if array.is_scalar else x)

    targets = collective_errors.run(comm, "load", allocate)
    exchange.read(comm, "load", list(targets.values()), CheckpointError)
    return {name: plain.map_arrays(content.values[name], Key(name), result) for name in chosen}


def info(
    comm: Communicator | None, path: _fs.Path, *, fs: _fs.FileSystem | None = None
) -> dict[str, Info]:
    """Each value's ``.shape``, ``.dtype``, ``.dims`` and ``.attrs``, in a checkpoint or a file.

    Collective. No data is read. The dtype is that which ``read`` gives, with decoding. ``dims`` is
    None where the file does not name the axes.
    """

    def describe(storage: Storage, where: str) -> dict[str, Info]:
        try:
            content = manifest.read(storage, where)
        except (manifest.Absent, manifest.Foreign):
            if (described := _formats.describe(path, fs)) is None:
                raise
            return described
        return {
            name: Info(stored.shape, dtype_of(Key(name), stored))
            if isinstance(stored, index.Array)
            else Info((), None)
            for name, stored in content.values.items()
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
        found, troubles, _ = folder.survey(storage, parent)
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
    located: list[tuple[Storage, str]] = []

    def say() -> tuple[dict[str, Hashable], None]:
        located.append(locate(path, fs))
        return {"path": located[0][1], **check()}, None

    found = agree_and_decide(comm, call, say, lambda _: read(*located[0]), blocks.REMEDY)
    return *located[0], found


def _by_key(mapping: Any, what: str) -> dict[Key, Any]:
    if mapping is None:
        return {}
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{what} must be a dict by name, not a {type(mapping).__name__}")
    found = {}
    pending = [(Key(name), value) for name, value in mapping.items()]
    for key, value in pending:
        if isinstance(value, (dict, list, tuple, Mapping)) and len(key.path) <= plain.DEEPEST:
            parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            pending += [(Key(key.name, (*key.path, index)), part) for index, part in parts]
        elif value is not None:
            found[key] = value
    return found


def _no_array(key: Key, content: manifest.Manifest) -> TypeError:
    if arrays := content.arrays([key.name]):
        return TypeError(
            f"{key} is not one of the saved arrays, such as {next(iter(arrays))}, so it takes no "
            "layout and no out. Nest those as the value is nested."
        )
    kind = type(content.values[key.name]).__name__
    return TypeError(f"{key.name!r} is a plain {kind}, so it takes no layout and no out")


def _checked_names(names: Any, out: list[str]) -> list[str]:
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
