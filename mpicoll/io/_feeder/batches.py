"""Streams batches of samples from one file per variable.

A thread reads one *chunk* ahead: a whole number of rounds, in each of which every rank has a batch.
The ranks compare notes once a chunk, so that all of them end, or raise, after the same batch.
A file in which a rank cannot skip to its own samples is read by all as a team; see ``dealer``.
"""

import contextlib
import operator
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors, pieces
from mpicoll.errors import Error
from mpicoll.io import _fs, _opening
from mpicoll.io._feeder.arguments import checked_count, variables_of
from mpicoll.io._feeder.readers import Reader, open_reader, shared
from mpicoll.io._feeder.samples import Piece, Samples, Share, Team, Variable
from mpicoll.io._formats import source

_T = TypeVar("_T")
_Batch: TypeAlias = dict[str, NDArray[Any]]
_Decimal: TypeAlias = Literal[".", ","] | None
_Columns: TypeAlias = Sequence[int | str] | int | str | None

_CALL = "feed"
# The values that a rank takes in one chunk, of all variables together, unless a batch has more.
_CHUNK_VALUES = 1 << 18
_SAME_EVERYWHERE = (
    "With comm, every rank passes the same arguments and takes its share of the same files. "
    "To read different files on each rank, leave comm out."
)


class _Chunk(NamedTuple):
    samples: _Batch
    stop: int
    error: Exception | None


def feed(
    files: Mapping[str, _fs.Path | tuple[_fs.Path, str]],
    dims: Mapping[str, int | Sequence[int]],
    batch_size: int,
    *,
    comm: Communicator | None = None,
    dtype: DTypeLike | Mapping[str, DTypeLike | None] | None = "float64",
    drop_last: bool = False,
    fs: _fs.FileSystem | None = None,
    skip_lines: int | Mapping[str, int] = 0,
    decimal: _Decimal | Mapping[str, _Decimal] = None,
    columns: _Columns | Mapping[str, _Columns] = None,
    missing: float | Mapping[str, float | None] | None = None,
    decode: bool | Mapping[str, bool] = True,
) -> Generator[_Batch, None, None]:
    """Yields dicts of batches, of shape ``(batch_size, *dims[name])``, in constant memory.

    Each file is text, compressed or not, or any that ``read`` takes; ``(path, name)`` is one of its
    arrays. Text with column names is a table, and other text a stream of numbers, however its lines
    break. What is wrong or ambiguous raises with the file and line, once the batches before it have
    been given. The last batch may be short, unless ``drop_last`` leaves it out.

    With ``comm``, this call and the loop over it are collective. Ranks get disjoint samples and the
    same number of batches. The samples of a short last round are spread evenly, so a last batch is
    empty if fewer samples than ranks were left.

    These take one value, or a dict by name. ``dtype=None`` keeps that of a stored array.
    ``skip_lines`` skips the top of a text file unseen. ``decimal`` is ``","`` for decimal commas,
    or ``"."`` if every comma separates numbers. ``columns`` chooses columns by name or number.
    ``missing`` is the value for the empty and NA cells of text. ``decode`` is as for ``read``.
    """
    rank, ranks = collective_errors.place(comm)
    variables: dict[str, Variable] = {}

    def check() -> dict[str, str]:
        variables.update(
            variables_of(files, dims, dtype, skip_lines, decimal, columns, missing, decode)
        )
        settings = {
            "names": str(sorted(variables)),
            "batch_size": str(checked_count("batch_size", batch_size, least=1)),
            "drop_last": str(bool(drop_last)),
        }
        for name, variable in variables.items():
            settings |= {f"{key} of {name!r}": str(value) for key, value in vars(variable).items()}
            if "://" not in variable.path:
                settings[f"path of {name!r}"] = os.path.normpath(variable.path)
        return settings

    collective_errors.agree(comm, _CALL, check, _SAME_EVERYWHERE)
    share = Share(operator.index(batch_size), rank, ranks)
    batches = _batches(comm, variables, share, fs, drop_last)
    next(batches)
    return batches


def _batches(
    comm: Communicator | None,
    variables: dict[str, Variable],
    share: Share,
    fs: _fs.FileSystem | None,
    drop_last: bool,
) -> Generator[_Batch, None, None]:
    """Yields once with the files open, so that ``feed`` itself raises if they cannot be."""
    sample_size = sum(variable.size for variable in variables.values())
    step = share.round_size * max(1, _CHUNK_VALUES // (share.batch_size * sample_size))
    with contextlib.closing(_ReadAhead()) as ahead:
        ahead.open(comm, variables, share, fs)
        start, stop = 0, step
        pending = ahead.read(start, stop)
        yield {}
        while True:
            chunk = ahead.complete(pending.result(), start, stop)
            sound, failed = _agree_on_end(comm, chunk)
            last = failed or sound < stop
            if not last:
                pending = ahead.read(stop, stop + step)
            rounds, rest = divmod(sound - start, share.round_size)
            yield from _cut(chunk.samples, rounds, share.batch_size)
            if last:
                break
            start, stop = stop, stop + step

    if failed:
        collective_errors.run(
            comm, _CALL, lambda: _raise(chunk.error if chunk.stop == sound else None)
        )
    if rest and not drop_last:
        tail = {name: x[rounds * share.batch_size :].copy() for name, x in chunk.samples.items()}
        yield tail if comm is None else _spread(comm, tail, rest, share)


class _ReadAhead:
    """The open files, and the thread that reads them."""

    def __init__(self) -> None:
        self._files = contextlib.ExitStack()
        self._opened: dict[str, _opening.Opened] = {}
        self._readers: dict[str, Samples] = {}
        # Their reads are collective, so the caller's thread makes them.
        self._joint: list[str] = []
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="mpicoll-feed")
        self._latest: Future[Any] | None = None

    def open(
        self,
        comm: Communicator | None,
        variables: dict[str, Variable],
        share: Share,
        fs: _fs.FileSystem | None,
    ) -> None:
        readers: dict[str, Reader] = {}

        def open_some(limits: Mapping[str, _opening.Limit]) -> dict[str, _opening.Opened]:
            for name, limit in limits.items():
                readers[name], opened = open_reader(variables[name], share, fs, self._files, limit)
                self._opened[name] = opened._replace(signature=readers[name].signature())
            self._readers = dict(readers)
            known = {name: r.length for name, r in readers.items() if r.length is not None}
            if len(set(known.values())) > 1:
                raise self._unequal(known)
            return self._opened

        alike = _opening.open_alike(comm, _CALL, list(variables), open_some)
        if comm is not None and comm.size > 1:
            self._joint = sorted(alike)
            for name in self._joint:
                team = Team(comm, _CALL, variables[name].path, self._submit)
                self._readers[name] = shared(readers[name], team)

    def read(self, start: int, stop: int) -> Future[dict[str, Piece | Exception]]:
        names = [name for name in self._readers if name not in self._joint]
        return self._submit(lambda: {name: self._read(name, start, stop) for name in names})

    def close(self) -> None:
        """Never waits: the garbage collector may call this, on any thread."""
        self._thread.shutdown(wait=False)
        latest, self._latest = self._latest, None
        if latest is None:
            self._files.close()
        else:
            latest.add_done_callback(lambda _: self._files.close())

    def _submit(self, work: Callable[[], _T]) -> Future[_T]:
        self._latest = future = self._thread.submit(work)
        return future

    def _read(self, name: str, start: int, stop: int) -> Piece | Exception:
        def read() -> Piece:
            piece = self._readers[name].read(start, stop)
            self._opened[name].check()
            return piece

        return self._attempt(name, read)

    def _attempt(self, name: str, work: Callable[[], Piece]) -> Piece | Exception:
        """A fault of this rank's file is given, to be raised once the others know of it."""
        try:
            return work()
        except Exception as caught:
            if isinstance(caught, Error) or collective_errors.is_on_all(caught):
                raise
            return source.named(self._readers[name].variable.path, caught)

    def complete(self, read: dict[str, Piece | Exception], start: int, stop: int) -> _Chunk:
        """Adds the variables that the ranks read together."""
        read |= {name: self._read(name, start, stop) for name in self._joint}
        pieces: dict[str, Piece] = {}
        for name in self._readers:
            if isinstance(piece := read[name], Piece) and piece.finish:
                piece = self._attempt(name, piece.finish)
            if isinstance(piece, Exception):
                return _Chunk({}, start, piece)
            pieces[name] = piece
        first = min(pieces.values(), key=lambda piece: (piece.stop, piece.error is None))
        error = first.error
        if error is None and any(piece.stop > first.stop for piece in pieces.values()):
            error = self._unequal({name: piece.stop for name, piece in pieces.items()})
        return _Chunk({name: piece.samples for name, piece in pieces.items()}, first.stop, error)

    def _unequal(self, lengths: dict[str, int]) -> ValueError:
        short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
        longer = self._readers[long]
        return ValueError(
            f"the variables differ in length: {short!r} ends in {self._readers[short].ending()} "
            f"after {lengths[short]} samples, but {long!r} has {longer.length or 'more'} in "
            f"{longer.variable.path}. Check dims, and that the files are complete."
        )


def _agree_on_end(comm: Communicator | None, chunk: _Chunk) -> tuple[int, bool]:
    """The sample up to which all ranks have read well, and whether an error comes next."""
    ends = collective_errors.gather(comm, _CALL, lambda: (chunk.stop, chunk.error is not None))
    sound = min(stop for stop, _ in ends)
    if (sound, True) in ends:
        return sound, True
    if len(set(ends)) > 1:
        length = {"the length of the files": f"{sound} samples" if chunk.stop == sound else "more"}
        remedy = "Every rank must see the same files, and they must not change while they are read."
        collective_errors.agree(comm, _CALL, lambda: length, remedy)
    return sound, False


def _raise(error: Exception | None) -> None:
    if error:
        raise error


def _cut(samples: _Batch, rounds: int, batch_size: int) -> Iterator[_Batch]:
    for at in range(0, rounds * batch_size, batch_size):
        # Copies, so that a batch which the caller keeps does not keep its whole chunk.
        yield {
            name: x if len(x) == batch_size else x[at : at + batch_size].copy()
            for name, x in samples.items()
        }


def _spread(comm: Communicator, tail: _Batch, samples: int, share: Share) -> _Batch:
    """Evens out a last round of this many samples, which only the first ranks have read."""
    first = min(share.rank * share.batch_size, samples)
    bounds = np.cumsum([0, *pieces.even_sizes(samples, share.ranks)])
    sizes = np.diff(bounds.clip(first, first + share.among(samples))).tolist()
    spread = {name: comm.alltoall(tail[name], sizes=sizes) for name in sorted(tail)}
    return {name: spread[name].astype(x.dtype, copy=False) for name, x in tail.items()}
