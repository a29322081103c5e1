"""Writes a checkpoint: all ranks fill a fresh subfolder at once, then rank 0 commits it."""

from __future__ import annotations

import operator
import posixpath
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from mpicoll._layout import Table
from mpicoll._runtime.handles import Handle
from mpicoll.errors import CheckpointError
from mpicoll.io import _fs, _together
from mpicoll.io._checkpoint import background, dtypes, folder, manifest, memory, plan, writer
from mpicoll.io._checkpoint.storage import locate
from mpicoll.io._checkpoint.values import Values

if TYPE_CHECKING:
    from mpicoll._api.communicator import Communicator

_CALL = "save"
_REMEDY = (
    "All ranks pass the same path, options and names, and a value outside a Block must be equal on "
    "all of them. For an array that is split among ranks, pass io.Block(x, axis=0)."
)

_Written = dict[str, manifest.File]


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

    Collective. Each value is a ``Block``, or is equal on all ranks: an array, a NumPy scalar, or
    None, a bool, a number, a string, bytes, or lists, tuples and dicts of those. If the save fails
    or is killed, a checkpoint that was at ``path`` is still there.

    ``keep=N`` then removes all but the newest N checkpoints in the parent of ``path``.
    ``wait=False`` returns a ``Handle`` as soon as the arrays have been copied.
    """
    background.wait_for_earlier()
    job = _Save(comm, path, values, fs, keep, bool(wait))
    if wait:
        job.finish(comm, writer.WINDOW_BYTES)
        return None
    if comm is not None and not job.has_threads:
        job.finish(comm, writer.WINDOW_BYTES)
        finished = background.Saving(job.path, lambda: None)
        finished.wait()
        return finished

    _together.run(comm, _CALL, job.snapshot)
    private = None if comm is None else comm.split(0, comm.rank)

    def finish() -> None:
        try:
            job.finish(private, writer.BACKGROUND_WINDOW_BYTES)
        finally:
            if private is not None:
                private.close()

    return background.Saving(job.path, finish)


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
        self._rank, size = _together.place(comm)
        self._boxes: dict[str, Table] = {}  # On rank 0.

        def check() -> _together.Opening:
            self._storage, self.path = locate(path, fs)
            self._keep = _checked_keep(keep)
            self._values = Values(values, self._rank, size)
            settings = {"path": self.path, "keep": self._keep, "wait": wait}
            return _together.opening(_CALL, settings | self._values.settings, self._values.parts)

        def conclude(openings: list[_together.Opening]) -> plan.Plan:
            _together.compare(openings, _REMEDY)
            made, self._boxes = plan.make(openings, self._values)
            return made

        self._plan = _together.decide(comm, _CALL, check, conclude)
        self._mine = {
            name: self._values.arrays[name]
            for name, planned in self._plan.arrays.items()
            if self._rank in planned.writers
        }
        self._values.arrays.clear()
        self.has_threads = wait or comm is None or _together.decide(comm, _CALL, _has_threads, all)

    def snapshot(self) -> None:
        for name, x in self._mine.items():
            self._mine[name] = memory.snapshot(x, self._plan.arrays[name].dtype)

    def finish(self, comm: Communicator | None, window_bytes: int) -> None:
        storage, path = self._storage, self.path
        subfolder = _together.lead(
            comm, _CALL, lambda: folder.begin(storage, path), error=CheckpointError
        )

        def abandon() -> None:
            with folder.tidying(path):
                folder.sweep(storage, path, [subfolder])

        try:
            garbage = _together.decide(
                comm,
                _CALL,
                lambda: self._write(subfolder, window_bytes),
                lambda written: self._commit(subfolder, written),
                error=CheckpointError,
            )
        except CheckpointError:
            # Before any rank raises, since that may end the job.
            _together.lead(comm, _CALL, abandon)
            raise
        if garbage.files:
            _together.run(comm, _CALL, lambda: garbage.remove_share(*_together.place(comm)))
        if garbage.subfolders or garbage.pruned:
            _together.lead(comm, _CALL, lambda: garbage.remove_rest(storage))

    def _write(self, subfolder: str, window_bytes: int) -> _Written:
        if self._mine:
            folder.check_claim(self._storage, self.path, subfolder)
        written = {}
        for name in list(self._mine):
            planned = self._plan.arrays[name]
            file = f"{subfolder}/{planned.stem}.{self._rank}.npy"
            offset, checksums = writer.write(
                self._storage,
                posixpath.join(self.path, file),
                self._mine.pop(name),  # Frees a snapshot as it goes.
                planned.dtype,
                self._plan.chunk_bytes,
                window_bytes,
            )
            written[name] = manifest.File(file, offset, checksums)
        return written

    def _commit(self, subfolder: str, written: list[_Written]) -> folder.Garbage:
        storage, path = self._storage, self.path
        values = {name: self._entry(name, written) for name in self._values.names}
        completed = folder.completion(storage, path)
        content = manifest.Manifest(completed, self._plan.chunk_bytes, values)
        folder.commit(storage, path, subfolder, content)
        return folder.retire(storage, path, completed, self._keep)

    def _entry(self, name: str, written: list[_Written]) -> manifest.Array | manifest.Plain:
        if name in self._values.plain:
            return manifest.Plain(self._values.plain[name])
        planned = self._plan.arrays[name]
        return manifest.Array(
            dtypes.encode(planned.dtype),
            planned.shape,
            self._values.parts[name].kind == "scalar",
            self._boxes[name],
            [written[rank][name] for rank in planned.writers],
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


def _has_threads() -> bool:
    from mpi4py import MPI

    return MPI.Query_thread() == MPI.THREAD_MULTIPLE
