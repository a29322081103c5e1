"""A store's shards in the checkpoint format of ``mpicoll.io``."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll import io
from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors
from mpicoll._base.arrays import Array, native
from mpicoll._layout import Layout
from mpicoll.errors import CheckpointError
from mpicoll.io import _fs
from mpicoll.io._checkpoint.save import _checked_keep
from mpicoll.params import _wire
from mpicoll.params._placement import Placed
from mpicoll.params._program import state_name
from mpicoll.params._shard import Shard
from mpicoll.params._variable import sum_dtype


class _Entry(NamedTuple):
    """An array of the checkpoint: a variable, or its optimiser's state."""

    name: str
    placed: Placed
    local: Array  # this rank's block, or an empty array


def note_for(path: _fs.Path, fs: _fs.FileSystem | None, keep: int | None) -> _wire.SaveNote:
    """Where to save, in a form that means the same to a host with another working directory."""
    found, name = _fs.resolve(path, fs)
    keep = _checked_keep(keep)
    try:
        return _wire.SaveNote(name, keep, pickle.dumps(found))
    except Exception as error:
        raise TypeError(f"fs must be picklable, since the hosts use it: {error}") from None


def save(
    hosts: Communicator,
    ranks: Sequence[int],
    variables: Mapping[str, Placed],
    shards: Mapping[int, Shard],
    note: _wire.SaveNote,
) -> None:
    """Collective on ``hosts``, whose ranks are ``ranks`` in the store's communicator."""
    fs = collective_errors.run(hosts, "save", lambda: pickle.loads(note.fs), error=CheckpointError)
    values: dict[str, Any] = {}
    for name, placed, local in _entries(variables, shards):
        if placed.shape:
            values[name] = io.Block(local, _layout(placed, ranks))
        else:
            values[name] = hosts.broadcast(local, root=ranks.index(placed.blocks[0].rank))
    io.save(hosts, note.path, values, fs=fs, keep=note.keep)


def restore(
    comm: Communicator,
    variables: Mapping[str, Placed],
    shards: Mapping[int, Shard],
    path: _fs.Path,
    fs: _fs.FileSystem | None,
) -> None:
    """Fills the shards. Collective on the store's communicator."""
    stored = io.info(comm, path, fs=fs)
    entries = [e for e in _entries(variables, shards) if e.name in stored or e.name in variables]
    for name, placed, local in entries:
        wanted = _spell(placed.shape, local.dtype)
        if name not in stored:
            fault = f"it has no {name!r}, only {', '.join(map(repr, stored)):.400}"
        elif (found := _spell(*stored[name])) != wanted:
            fault = f"{name!r} is {found} there, but {wanted} in the program"
        else:
            continue
        error = CheckpointError(f"params.open cannot restore {_fs.spell(path)}: {fault}")
        raise collective_errors.on_all(error, comm.rank)
    layouts = {e.name: _layout(e.placed, range(comm.size)) for e in entries if e.placed.shape}
    out = {entry.name: entry.local for entry in entries}
    io.load(comm, path, layouts, names=list(out), out=out, fs=fs)


def _spell(shape: tuple[int, ...], dtype: np.dtype[Any] | None) -> str:
    return "a plain Python value" if dtype is None else f"{native(dtype)}{list(shape)}"


def _entries(variables: Mapping[str, Placed], shards: Mapping[int, Shard]) -> Iterator[_Entry]:
    for name, placed in variables.items():
        shard = shards.get(placed.number)
        nothing = np.zeros((0,) * len(placed.shape), placed.dtype)
        yield _Entry(name, placed, shard.data.reshape(shard.shape) if shard else nothing)
        if shard and shard.state is not None:
            yield _Entry(state_name(name), placed, shard.state.reshape(shard.shape))
        elif placed.variable._has_state:
            yield _Entry(state_name(name), placed, nothing.astype(sum_dtype(placed.dtype)))


def _layout(placed: Placed, ranks: Sequence[int]) -> Layout:
    boxes = {block.rank: block.slices for block in placed.blocks}
    nothing = (slice(0, 0),) * len(placed.shape)
    return Layout.from_boxes(placed.shape, [boxes.get(rank, nothing) for rank in ranks])
