"""Inputs and expected results for timing collectives, whichever library runs them.

Element ``i`` of a rank's float64 input is ``i + rank * _RANK_STEP + stamp``, with a new stamp for
each call. Every element so has a value of its own, every sum is exact, and a result can be checked
a cache-sized piece at a time with no second array beside it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpicoll._tools.bench.cases import Bench, Contender, batch
from mpicoll._tools.bench.units import KiB

#: Short calls are timed in batches of up to this many, and of up to this many bytes.
BATCH_CALLS, _BATCH_BYTES = 32, 256 * KiB

_RANK_STEP = 1 << 28
_RAMP = np.arange(8192.0)
_ONE_WAY = {"reduce", "broadcast", "gather", "scatter", "scan"}

Array = NDArray[np.float64]


class _Run(NamedTuple):
    """A stretch of a result: the sum of some ranks' inputs from ``start`` on."""

    sources: Sequence[int]
    start: int
    length: int


def _work(name: str, rank: int, size: int, root: int, whole: int) -> tuple[int, list[_Run]]:
    """The length of this rank's input, and its result, where the largest array has ``whole``."""
    ranks = range(size)
    piece = max(1, whole // size)
    total = [_Run(ranks, 0, whole)]
    pieces = [_Run([source], 0, piece) for source in ranks]
    at_root = rank == root
    return {
        "allreduce": (whole, total),
        "reduce": (whole, total if at_root else []),
        "scan": (whole, [_Run(range(rank + 1), 0, whole)]),
        "reduce_scatter": (piece * size, [_Run(ranks, rank * piece, piece)]),
        "broadcast": (whole if at_root else 0, [_Run([root], 0, whole)]),
        "allgather": (piece, pieces),
        "gather": (piece, pieces if at_root else []),
        "scatter": (piece * size if at_root else 0, [_Run([root], rank * piece, piece)]),
        "alltoall": (piece * size, [_Run([source], rank * piece, piece) for source in ranks]),
        "sendrecv": (whole, [_Run([(rank - 1) % size], 0, whole)]),
        "argmax": (whole, []),
    }[name]


def element(rank: int, index: int, stamp: int) -> float:
    return float(index + rank * _RANK_STEP + stamp)


def _chunks(array: Array) -> Iterator[tuple[int, Array]]:
    for start in range(0, len(array), len(_RAMP)):
        yield start, array[start : start + len(_RAMP)]


@dataclass
class Round:
    """The buffers of one call. Those that this rank does not need are None."""

    x: Array | None
    out: Array | None
    root: int
    #: Whether the call is on a communicator that numbers the ranks backwards.
    backwards: bool
    rank: int
    runs: list[_Run]
    stamp: int = 0

    def write(self, stamp: int) -> None:
        self.stamp = stamp
        if self.x is not None:
            for start, chunk in _chunks(self.x):
                np.add(_RAMP[: len(chunk)], element(self.rank, start, stamp), out=chunk)

    def is_right(self) -> bool:
        if self.out is None:
            return True
        done = 0
        for sources, first, length in self.runs:
            for start, chunk in _chunks(self.out[done : done + length]):
                offset = sum(element(source, first + start, self.stamp) for source in sources)
                if not (chunk == _RAMP[: len(chunk)] * len(sources) + offset).all():
                    return False
            done += length
        return True


class Workload:
    """The calls of one span of a collective, each with freshly written buffers of its own.

    In a batch of calls whose data flows one way, the sender could run ahead and the batch would
    show throughput, not the time to a result. On two ranks the direction therefore alternates, so
    that each call waits for the one before it. On more, such calls are timed singly.
    """

    def __init__(
        self,
        bench: Bench,
        collective: str,
        nbytes: int,
        *,
        calls: int | None = None,
        in_place: bool = False,
        empty: Callable[[tuple[int], Any], Array] = np.empty,
    ) -> None:
        if calls is None:
            calls = max(1, min(BATCH_CALLS, _BATCH_BYTES // nbytes))
            if collective in _ONE_WAY and bench.size > 2:
                calls = 1

        def buffer(length: int) -> Array | None:
            if not length:
                return None
            array = empty((length,), np.float64)
            array.fill(np.nan)
            return array

        self.rounds = []
        for index in range(calls):
            root = index % bench.size
            backwards = collective == "scan" and index % 2 == 1
            rank = bench.size - 1 - bench.rank if backwards else bench.rank
            length, runs = _work(collective, rank, bench.size, root, max(1, nbytes // 8))
            x = buffer(length)
            if (in_place or collective == "broadcast") and x is not None:
                out = x if runs else None
            else:
                out = buffer(sum(run.length for run in runs))
            self.rounds.append(Round(x, out, root, backwards, rank, runs))

    def prepare(self, span: int) -> None:
        for stamp, each in enumerate(self.rounds, span * len(self.rounds)):
            each.write(stamp)

    def verify(self, _: object) -> bool:
        return all(each.is_right() for each in self.rounds)

    def contender(
        self, name: str, expression: str, names: Callable[[Round], Mapping[str, object]]
    ) -> Contender:
        """``expression`` may use ``x``, ``out``, ``root`` and what ``names`` gives for a round."""
        rounds = [{"x": r.x, "out": r.out, "root": r.root, **names(r)} for r in self.rounds]
        return Contender(name, batch(expression, rounds), self.verify, self.prepare, len(rounds))
