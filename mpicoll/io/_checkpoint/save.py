"""Writes a checkpoint: all ranks fill a fresh subfolder at once, then rank 0 commits it."""

import itertools
import operator
import posixpath
from collections.abc import Hashable, Mapping
from typing import Any, Literal, overload

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors, unfinished
from mpicoll._runtime.handles import Handle
from mpicoll.errors import CheckpointError
from mpicoll.io import _fs
from mpicoll.io._arrays import dtypes, joining, long_doubles, memory, plain, tiles
from mpicoll.io._arrays.plain import Key
from mpicoll.io._arrays.values import REMEDY, Values
from mpicoll.io._checkpoint import background, folder, index, manifest, plan, writer
from mpicoll.io._storage import locate, require_shared

_CALL = "save"

# For each array of the plan, the offset and the checksums of this rank's block, if it has one.
_Written = list[tuple[int, bytes] | None]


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
        self._joined: dict[Key, joining.Joined] = {}  # On rank 0.
        self._has_tried = False  # To commit, on rank 0.

        def check() -> tuple[collective_errors.Settings, object]:
            self._storage, self.path = locate(path, fs)
            self._keep = _checked_keep(keep)
            self._values = Values(_CALL, values, self._rank, size)
            settings = {"path": self.path, "keep": self._keep, "wait": wait}
            return settings | self._values.settings, self._values.summary()

        def conclude(openings: list[collective_errors.Opening]) -> plan.Plan:
            self._joined = joining.join(openings, self._values)
            return plan.make(self._joined, size)

        self._plan = collective_errors.agree_and_decide(comm, _CALL, check, conclude, REMEDY)
        #: The blocks that this rank writes, by their place in the plan.
        self._mine = {
            at: (x, dtype)
            for at, (key, dtype, writer) in enumerate(self._plan.arrays)
            if writer in (None, self._rank) and (x := self._values.arrays[key]).nbytes
        }
        self._values.release()
        self._nbytes = sum([x.nbytes for x, _ in self._mine.values()])
        if self._storage.holds_objects:
            collective_errors.run(comm, _CALL, lambda: self._storage.check_size(self._nbytes))

    def snapshot(self) -> None:
        for at, (x, dtype) in self._mine.items():
            self._mine[at] = memory.snapshot(x, dtype), dtype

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
        written: _Written = [None] * len(self._plan.arrays)
        if places := list(self._mine):
            require_shared(self._storage, posixpath.join(self.path, subfolder, folder.CLAIM))
            offsets = [0, *itertools.accumulate([x.nbytes for x, _ in self._mine.values()])]
            checksums = writer.write(
                self._storage,
                posixpath.join(self.path, index.file_of(subfolder, self._rank).path),
                map(self._mine.pop, places),  # Frees the snapshots as it goes.
                self._nbytes,
                self._plan.chunk_bytes,
                window_bytes,
            )
            for at, offset, sums in zip(places, offsets, checksums, strict=False):
                written[at] = offset, sums
        return written

    def _commit(self, begun: folder.Begun, written: list[_Written]) -> folder.Garbage:
        storage, path = self._storage, self.path
        files = [index.file_of(begun.subfolder, rank) for rank in range(len(written))]
        arrays = self._index(written, files)
        values = {
            name: plain.map_arrays(outline, Key(name), lambda key, _: arrays[key])
            for name, outline in self._values.outlines.items()
        }
        completed = folder.completion(storage, path)
        content = manifest.Manifest(completed, self._plan.chunk_bytes, values)
        self._has_tried = True
        folder.commit(
            storage, path, begun.subfolder, manifest.dump(content, begun.subfolder, files)
        )
        return folder.retire(storage, path, begun, completed, self._keep)

    def _index(self, written: list[_Written], files: list[index.File]) -> dict[Key, index.Array]:
        arrays = {}
        tilings: dict[Hashable, index.Tiling] = {}
        for (key, joined), *by_rank in zip(self._joined.items(), *written, strict=True):
            shape, dtype, table, _ = joined
            ranks = [rank for rank, block in enumerate(by_rank) if block]
            # Arrays that are cut alike share their table.
            if not (tiling := tilings.get(cut := (shape, id(table), *ranks))):
                boxes = None if table is None else list(tiles.boxes_in(table))
                tiling = tilings[cut] = index.Tiling(
                    [boxes[rank] if boxes else tiles.whole(shape) for rank in ranks],
                    [files[rank] for rank in ranks],
                )
            arrays[key] = index.Array(
                dtypes.encode(dtype),
                dtype.itemsize,
                shape,
                self._values.parts[key].kind == "scalar",
                tiling,
                [by_rank[rank][0] for rank in ranks],
                b"".join([by_rank[rank][1] for rank in ranks]),
                long_doubles.NATIVE if long_doubles.occur_in(dtype) else None,
            )
        return arrays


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
