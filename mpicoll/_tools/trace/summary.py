"""How each rank spent its time, who kept the others waiting, and which lines cost most."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._tools.trace.causes import NOBODY, Causes
from mpicoll._tools.trace.reading import Calls, Site, Trace

_MOST_CELLS = 128  # Along each side of the matrix of waits.


@dataclasses.dataclass
class RankCost:
    rank: int
    host: str
    calls: int
    compute: float
    waiting: float
    moving: float
    #: Seconds, summed over the other ranks, that they waited because of this one.
    waited_for: float = 0.0
    #: The call to which it came late for most of that, as ``call at file:line``.
    late_at: str | None = None
    #: The call in which it was waiting when its trace ended.
    pending: str | None = None


@dataclasses.dataclass
class LineCost:
    """Sums over all ranks."""

    call: str
    file: str
    line: int
    algorithm: str = ""
    calls: int = 0
    bytes: int = 0
    waiting: float = 0.0
    moving: float = 0.0


@dataclasses.dataclass
class Summary:
    size: int
    ranks: list[RankCost]  # the most waited for first
    lines: list[LineCost]  # the costliest first
    #: Seconds that the ranks of each row waited for those of each column.
    matrix: list[list[float]]
    ranks_per_cell: int
    #: The calls of each MPI function that mpicoll did not check. None if they were not counted.
    unchecked: dict[str, int] | None
    notes: list[str]


def summarise(trace: Trace) -> Summary:
    numbering: dict[Site, int] = {}
    causes, stopped = Causes(len(trace.files)), False
    for row, calls in enumerate(trace.ranks()):
        causes.meet(row, *_aligned(calls, trace, numbering))
        stopped |= calls.unfinished > 0

    ranks, lines, counts = [], [LineCost(*site) for site in numbering], []
    per_cell = -(-trace.size // _MOST_CELLS)
    cells = np.array([file.rank // per_cell for file in trace.files])
    matrix = np.zeros([-(-trace.size // per_cell)] * 2)
    for row, calls in enumerate(trace.ranks()):
        records, sites = _aligned(calls, trace, numbering)
        matrix[cells[row]] += np.bincount(cells, causes.charge(row, records, sites), len(matrix))
        _add_to_lines(lines, records, sites)
        # A rank that others were left waiting for has computed until then.
        ranks.append(_cost(calls, records, causes.end if stopped else None))
        if calls.unchecked is not None:
            counts.append(Counter(calls.unchecked))

    names = list(map(str, numbering))
    for (row, site), seconds in sorted(causes.charges().items(), key=lambda charge: charge[1]):
        ranks[row].waited_for += seconds
        if site != NOBODY:
            ranks[row].late_at = names[site]
    return Summary(
        trace.size,
        sorted(ranks, key=lambda cost: -cost.waited_for),
        sorted((line for line in lines if line.calls), key=lambda c: -(c.waiting + c.moving)),
        matrix.tolist(),
        per_cell,
        dict(sum(counts, Counter()).most_common()) if counts else None,
        trace.notes,
    )


def _aligned(
    calls: Calls, trace: Trace, numbering: dict[Site, int]
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The records, timed from the job's start, and their sites' numbers among all ranks'."""
    records = calls.records
    for field in "entered", "met", "left", "awaited":
        records[field] -= trace.origins[calls.file.host]
    numbers = [numbering.setdefault(site, len(numbering)) for site in calls.sites]
    return records, np.array(numbers, np.int64)[records["site"]]


def _cost(calls: Calls, records: NDArray[Any], end: float | None) -> RankCost:
    cost = RankCost(calls.file.rank, calls.file.host, len(records), 0.0, 0.0, 0.0)
    if len(records):
        blocked = _covered(records["awaited"], records["left"])
        span = (records["left"].max() if end is None else end) - records["entered"].min()
        cost.waiting = _covered(records["awaited"], records["met"])
        cost.compute, cost.moving = max(float(span) - blocked, 0), max(blocked - cost.waiting, 0)
    if calls.unfinished:
        cost.pending = str(calls.sites[records["site"][-1]])
    return cost


def _covered(starts: NDArray[Any], ends: NDArray[Any]) -> float:
    """The time that lies in any of these intervals, which may overlap."""
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], np.maximum(ends, starts)[order]
    reached = np.append(-np.inf, np.maximum.accumulate(ends)[:-1])
    return float(np.maximum(ends - np.maximum(starts, reached), 0).sum())


def _add_to_lines(lines: list[LineCost], records: NDArray[Any], sites: NDArray[Any]) -> None:
    met = np.maximum(records["met"], records["awaited"])
    columns = records["nbytes"], met - records["awaited"], records["left"] - met
    calls, (nbytes, wait, move) = np.bincount(sites), (np.bincount(sites, c) for c in columns)
    for index in np.flatnonzero(calls):
        line = lines[index]
        line.calls += int(calls[index])
        line.bytes += int(nbytes[index])
        line.waiting += float(wait[index])
        line.moving += float(move[index])
