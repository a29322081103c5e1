"""Streams batches of samples from one file per variable.

A thread reads one *chunk* ahead: a whole number of rounds, in each of which every rank has a batch.
The ranks compare notes once a chunk, so that all of them end, or raise, after the same batch.
"""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mpicoll._base import pieces, rank_sets
from mpicoll.io import _fs, _together
from mpicoll.io._readers import Piece, Reader, Share, Variable, open_reader, source

if TYPE_CHECKING:
    from mpicoll._api.communicator import Communicator

_T = TypeVar("_T")
_Batch: TypeAlias = dict[str, NDArray[Any]]
_Decimal: TypeAlias = Literal[".", ","] | None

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
    files: Mapping[str, _fs.Path],
    dims: Mapping[str, int | Sequence[int]],
    batch_size: int,
    *,
    comm: Communicator | None = None,
    dtype: DTypeLike | Mapping[str, DTypeLike | None] | None = "float64",
    drop_last: bool = False,
    fs: _fs.FileSystem | None = None,
    skip_lines: int | Mapping[str, int] = 0,
    decimal: _Decimal | Mapping[str, _Decimal] = None,
) -> Generator[_Batch, None, None]:
    """Yields dicts of batches, of shape ``(batch_size, *dims[name])``, in constant memory.

    Each file is ``.npy`` or text, compressed or not. Text is a stream of numbers, however its lines
    break; a title or header above them is skipped. What is wrong or ambiguous raises with the file
    and line, once the batches before it have been given. The last batch may be short, unless
    ``drop_last`` leaves it out.

    With ``comm``, this call and the loop over it are collective. Ranks get disjoint samples and the
    same number of batches. The samples of a short last round are spread evenly, so a last batch is
    empty if fewer samples than ranks were left.

    These take one value, or a dict by name. ``dtype=None`` keeps that of a ``.npy`` file.
    ``skip_lines`` skips the top of a text file unseen. ``decimal`` is ``","`` for decimal commas,
    or ``"."`` if every comma separates numbers.
    """
    rank, ranks = _together.place(comm)
    variables: dict[str, Variable] = {}

    def check() -> dict[str, str]:
        variables.update(_variables(files, dims, dtype, skip_lines, decimal))
        settings = {
            "names": str(sorted(variables)),
            "batch_size": str(_count("batch_size", batch_size, least=1)),
            "drop_last": str(bool(drop_last)),
        }
        for name, variable in variables.items():
            settings |= {f"{key} of {name!r}": str(value) for key, value in vars(variable).items()}
            if "://" not in variable.path:
                settings[f"path of {name!r}"] = os.path.normpath(variable.path)
        return settings

    _together.agree(comm, _CALL, check, _SAME_EVERYWHERE)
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
        _together.run(comm, _CALL, lambda: ahead.open(variables, share, fs))
        start, stop = 0, step
        pending = ahead.read(start, stop)
        yield {}
        while True:
            chunk = pending.result()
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
        _together.run(comm, _CALL, lambda: _raise(chunk.error if chunk.stop == sound else None))
    if rest and not drop_last:
        tail = {name: x[rounds * share.batch_size :].copy() for name, x in chunk.samples.items()}
        yield tail if comm is None else _spread(comm, tail, rest, share)


class _ReadAhead:
    """The open files, and the thread that reads them."""

    def __init__(self) -> None:
        self._files = contextlib.ExitStack()
        self._readers: dict[str, Reader] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="mpicoll-feed")
        self._latest: Future[_Chunk] | None = None

    def open(self, variables: dict[str, Variable], share: Share, fs: _fs.FileSystem | None) -> None:
        for name, variable in variables.items():
            self._readers[name] = open_reader(variable, share, fs, self._files)
        known = {name: r.length for name, r in self._readers.items() if r.length is not None}
        if len(set(known.values())) > 1:
            raise self._unequal(known)

    def read(self, start: int, stop: int) -> Future[_Chunk]:
        self._latest = self._thread.submit(self._read, start, stop)
        return self._latest

    def close(self) -> None:
        """Never waits: the garbage collector may call this, on any thread."""
        self._thread.shutdown(wait=False)
        latest, self._latest = self._latest, None
        if latest is None:
            self._files.close()
        else:
            latest.add_done_callback(lambda _: self._files.close())

    def _read(self, start: int, stop: int) -> _Chunk:
        pieces: dict[str, Piece] = {}
        for name, reader in self._readers.items():
            try:
                with source.naming(reader.variable.path):
                    pieces[name] = reader.read(start, stop)
            except Exception as caught:
                return _Chunk({}, start, caught)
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
    ends = _together.gather(comm, _CALL, lambda: (chunk.stop, chunk.error is not None))
    sound = min(stop for stop, _ in ends)
    if (sound, True) in ends:
        return sound, True
    if len(set(ends)) > 1:
        rows = (
            (r, (f"{sound} samples" if end[0] == sound else "more",)) for r, end in enumerate(ends)
        )
        raise _together.mismatch(
            comm,
            f"ranks disagree in {_CALL}: the length of the files\n{rank_sets.table(rows)}\n"
            "Every rank must see the same files, and they must not change while they are read.",
        )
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


def _variables(
    files: Mapping[str, _fs.Path], dims: Any, dtype: Any, skip_lines: Any, decimal: Any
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
    return {
        name: Variable(
            _fs.spell(files[name]),
            _dims(name, dims[name]),
            _dtype(dtypes[name]),
            _count("skip_lines", skips[name], least=0),
            decimals[name],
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
    return tuple(_count(f"each length in dims[{name!r}]", length, least=1) for length in lengths)


def _dtype(given: Any) -> np.dtype[Any] | None:
    dtype = None if given is None else np.dtype(given)
    if dtype is not None and dtype.kind not in "biufc":
        raise TypeError(f"dtype must be one of NumPy's numbers or bool, not {dtype}")
    return dtype


def _count(what: str, given: Any, *, least: int) -> int:
    if isinstance(given, bool) or not isinstance(given, int | np.integer):
        raise TypeError(f"{what} must be an integer, not {given!r:.80}")
    if given < least:
        raise ValueError(f"{what} must be at least {least}, not {given}")
    return int(given)
