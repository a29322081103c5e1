"""Writes a checkpoint: all ranks fill a fresh subfolder at once, then rank 0 commits it."""

from __future__ import annotations

import operator
import posixpath
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from mpicoll._base import collective_errors, unfinished
from mpicoll._layout import Table
from mpicoll._runtime.handles import Handle
from mpicoll.errors import CheckpointError
from mpicoll.io import _fs
from mpicoll.io._arrays import dtypes, joining, long_doubles, memory, plain
from mpicoll.io._arrays.plain import Key
from mpicoll.io._arrays.values import REMEDY, Values
from mpicoll.io._checkpoint import background, folder, manifest, plan, writer
from mpicoll.io._storage import locate

if TYPE_CHECKING:
    from mpicoll._api.communicator import Communicator

_CALL = "save"

_Written = dict[Key, manifest.File]


@overload
def save(
    comm: Communicator | None,
    path: _fs.Path,
    values: Mapping[str, Any],
    *,
    fs: _fs.FileSystem | None = None,
    keep: int | None = None,
    wait: Literal[True] = True,
) -> None: ...
@overload
def save(
    comm: Communicator | None,
    path: _fs.Path,
    values: Mapping[str, Any],
    *,
    fs: _fs.FileSystem | None = None,
    keep: int | None = None,
    wait: Literal[False],
) -> Handle: ...
def save(
    comm: Communicator | None,
    path: _fs.Path,
    values: Mapping[str, Any],
    *,
    fs: _fs.FileSystem | None = None,
    keep: int | None = None,
    wait: bool = True,
) -> Handle | None:
    """Writes ``values`` to the folder ``path``, replacing a checkpoint there in one step.

    Collective. Each value is a ``Block``, or is equal on all ranks: an array, a NumPy scalar, None,
    a bool, a number, a string or bytes. Or it is lists, tuples and dicts of all those. If the save
    fails or is killed, a checkpoint that was at ``path`` is still there.

    ``keep=N`` then removes all but the newest N checkpoints of the series: those beside ``path``
    whose names differ from its name in their numbers alone.
    ``wait=False`` returns a ``Handle`` as soon as the arrays have been copied.
    """
    unfinished.finish()  # So saves end in the order of their calls, and one copy is held at a time.
    job = _Save(comm, path, values, fs, keep, bool(wait))
    if wait:
        job.finish(comm, writer.WINDOW_BYTES)
        return None
    if not background.is_possible(comm, _CALL):
        job.finish(comm, writer.WINDOW_BYTES)
        return background.finished(job.path, comm)

    collective_errors.run(comm, _CALL, job.snapshot)
    private = None if comm is None else comm.split(0, comm.rank)

    def finish() -> None:
        try:
            job.finish(private, writer.BACKGROUND_WINDOW_BYTES)
        finally:
            if private is not None:
                private.close()

    return background.Saving(job.path, comm, finish)


class _Save:
    """One rank's share of a save. Making it is the collective check of the arguments."""

    def __init__(
        self,
        comm: Communicator | None,
        path: _fs.Path,
        values: Mapping[str, Any],
        fs: _fs.FileSystem | None,
        keep: int | None,
        wait: bool,
    ) -> None:
        self._rank, size = collective_errors.place(comm)
        self._boxes: dict[Key, Table] = {}  # On rank 0.
        self._has_tried = False  # To commit, on rank 0.

        def check() -> collective_errors.Opening:
            self._storage, self.path = locate(path, fs)
            self._keep = _checked_keep(keep)
            self._values = Values(_CALL, values, self._rank, size)
            settings = {"path": self.path, "keep": self._keep, "wait": wait}
            return collective_errors.opening(
                _CALL, settings | self._values.settings, self._values.parts
            )

        def conclude(openings: list[collective_errors.Opening]) -> plan.Plan:
            collective_errors.compare(openings, REMEDY)
            made, self._boxes = plan.make(joining.join(openings, self._values), size)
            for key, table in self._boxes.items():
                cells = np.diff(table).prod(axis=(1, 2)).max(initial=0)
                self._storage.check_size(int(cells) * made.arrays[key].dtype.itemsize)
            return made

        self._plan = collective_errors.decide(comm, _CALL, check, conclude)
        self._mine = {
            key: self._values.arrays[key]
            for key, planned in self._plan.arrays.items()
            if self._rank in planned.writers
        }
        self._values.arrays.clear()

    def snapshot(self) -> None:
        for key, x in self._mine.items():
            self._mine[key] = memory.snapshot(x, self._plan.arrays[key].dtype)

    def finish(self, comm: Communicator | None, window_bytes: int) -> None:
        storage, path = self._storage, self.path
        begun = collective_errors.lead(
            comm, _CALL, lambda: folder.begin(storage, path), error=CheckpointError
        )
        try:
            garbage = collective_errors.decide(
                comm,
                _CALL,
                lambda: self._write(begun.subfolder, window_bytes),
                lambda written: self._commit(begun, written),
                error=CheckpointError,
            )
        except CheckpointError:
            # Before any rank raises, since that may end the job.
            collective_errors.lead(
                comm, _CALL, lambda: folder.abandon(storage, path, begun, self._has_tried)
            )
            raise
        if garbage.files:
            collective_errors.run(
                comm, _CALL, lambda: garbage.remove_share(storage, *collective_errors.place(comm))
            )
        if garbage.subfolders or garbage.pruned:
            collective_errors.lead(comm, _CALL, lambda: garbage.remove_rest(storage))
        storage.refresh(path)

    def _write(self, subfolder: str, window_bytes: int) -> _Written:
        if self._mine:
            folder.check_claim(self._storage, self.path, subfolder)
        written = {}
        for key in list(self._mine):
            planned = self._plan.arrays[key]
            file = f"{subfolder}/{planned.stem}.{self._rank}.npy"
            offset, checksums = writer.write(
                self._storage,
                posixpath.join(self.path, file),
                self._mine.pop(key),  # Frees a snapshot as it goes.
                planned.dtype,
                self._plan.chunk_bytes,
                window_bytes,
            )
            written[key] = manifest.File(file, offset, checksums)
        return written

    def _commit(self, begun: folder.Begun, written: list[_Written]) -> folder.Garbage:
        storage, path = self._storage, self.path
        values = {
            name: plain.map_arrays(outline, Key(name), lambda key, _: self._entry(key, written))
            for name, outline in self._values.outlines.items()
        }
        completed = folder.completion(storage, path)
        content = manifest.Manifest(completed, self._plan.chunk_bytes, values)
        self._has_tried = True
        folder.commit(storage, path, begun.subfolder, content)
        return folder.retire(storage, path, begun, completed, self._keep)

    def _entry(self, key: Key, written: list[_Written]) -> manifest.Array:
        planned = self._plan.arrays[key]
        return manifest.Array(
            dtypes.encode(planned.dtype),
            planned.shape,
            self._values.parts[key].kind == "scalar",
            self._boxes[key],
            [written[rank][key] for rank in planned.writers],
            long_doubles.NATIVE if long_doubles.occur_in(planned.dtype) else None,
        )


def _checked_keep(keep: Any) -> int | None:
    if keep is None:
        return None
    if isinstance(keep, bool) or not hasattr(keep, "__index__"):
        raise TypeError(f"keep must be a number of checkpoints, or None for all, not {keep!r}")
    if keep < 1:
        raise ValueError(
            f"keep is {keep}, but must be at least 1, which keeps only this checkpoint"
        )
    return operator.index(keep)
