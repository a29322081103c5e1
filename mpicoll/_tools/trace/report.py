"""A summary as text, in 80 columns however many ranks there are."""

import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mpicoll._base import rank_sets
from mpicoll._tools.bench.units import spell, spell_bytes
from mpicoll._tools.trace.summary import LineCost, RankCost, Summary

PARTS = "compute", "waiting", "transfer"
_COLOURS = "blue", "yellow", "green"
_MOVES_NOTHING = re.compile("init$|[Ww]ait")  # Nor are such calls among the unchecked.
_WIDTH, _BAR = 80, 36
_NOTABLE = 0.1  # A smaller share of the waiting is not pointed out.


def show(summary: Summary, top: int) -> None:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _WIDTH
    console = Console(highlight=False, markup=False, emoji=False, width=width)
    with console.capture() as captured:
        console.print(*findings(summary), *_coverage(summary), sep="\n")
        console.print("", _bars(summary, top, "#.=" if console.options.ascii_only else "█░="))
        console.print("", _lines(summary.lines[:top]))
        console.print("", *summary.notes, sep="\n")
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def findings(summary: Summary) -> Iterator[str]:
    """What a reader should know first, in sentences."""
    calls = sum(rank.calls for rank in summary.ranks)
    times = np.sum([times_of(rank) for rank in summary.ranks], axis=0)
    shares = ", ".join(map("{:.0%} {}".format, times / (times.sum() or 1), PARTS))
    yield f"{calls:,} calls on {summary.size:,} rank{'s' * (summary.size > 1)}: {shares}."
    if (worst := summary.ranks[0]).waited_for > _NOTABLE * times[1] / summary.size:
        where = f", mostly in {_short(worst.late_at)}" if worst.late_at else ""
        yield f"Others wait most for rank {worst.rank}: {_time(worst.waited_for)}{where}."


def _coverage(summary: Summary) -> Iterator[str]:
    """What the trace does not hold."""
    if any(cost.pending for cost in summary.ranks):
        rows = sorted((cost.rank, (_short(cost.pending or "no call"),)) for cost in summary.ranks)
        yield f"The trace ends while ranks wait. They were last seen in:\n{rank_sets.table(rows)}"

    if summary.unchecked is None:
        yield "Only checked calls were counted. `mpicoll run` also counts MPI's other calls."
    elif unchecked := sum(summary.unchecked.values()):
        calls = sum(cost.calls for cost in summary.lines if not _MOVES_NOTHING.match(cost.call))
        most = itertools.islice(summary.unchecked.items(), 3)
        names = ", ".join(f"{count:,} {name}" for name, count in most)
        share = 1000 * calls // (calls + unchecked) / 10  # Never rounded up to 100.
        yield f"{share:g}% of the MPI calls were checked. The rest count as compute: {names}."
    else:
        yield "100% of the MPI calls were checked."


def times_of(cost: RankCost) -> tuple[float, float, float]:
    return cost.compute, cost.waiting, cost.moving


def place_of(cost: LineCost) -> str:
    return f"{os.path.basename(cost.file)}:{cost.line}"


def _short(site: str) -> str:
    call, at, place = site.partition(" at ")
    return call + at + os.path.basename(place)


def _rows(ranks: list[RankCost], top: int) -> list[list[RankCost]]:
    """The ranks that are waited for most have rows of their own, and neighbours share the rest."""
    least = _NOTABLE * ranks[0].waited_for
    worst = [cost for cost in ranks[: (top + 1) // 2] if cost.waited_for > least]
    alone = ranks if len(ranks) <= top else worst
    rest = sorted(ranks[len(alone) :], key=lambda cost: cost.rank)
    count = min(max(top - len(alone), 1), len(rest))
    bands = [rest[len(rest) * i // count : len(rest) * (i + 1) // count] for i in range(count)]
    if not bands:
        alone = sorted(alone, key=lambda cost: cost.rank)
    return [[cost] for cost in alone] + bands


def _bars(summary: Summary, top: int, marks: str) -> Table:
    key = (Text.assemble((m, c), f" {p}") for m, c, p in zip(marks, _COLOURS, PARTS, strict=True))
    table = Table(box=None, pad_edge=False, caption_justify="left")
    table.add_column("rank", justify="right", no_wrap=True)
    table.add_column(Text("  ").join(key), no_wrap=True)
    table.add_column("waited for", justify="right", no_wrap=True)
    table.add_column("host", overflow="fold")
    rows = _rows(summary.ranks, top)
    means = np.array([np.mean([times_of(cost) for cost in row], axis=0) for row in rows])
    ends = np.rint(means.cumsum(axis=1) / (means.sum(axis=1).max() or 1) * _BAR).astype(int)
    for row, lengths in zip(rows, np.diff(ends, prepend=0).tolist(), strict=True):
        bar = ((mark * n, colour) for mark, n, colour in zip(marks, lengths, _COLOURS, strict=True))
        hosts = {cost.host for cost in row}
        table.add_row(
            f"{row[0].rank}-{row[-1].rank}" if len(row) > 1 else str(row[0].rank),
            Text.assemble(*bar),
            _time(sum(cost.waited_for for cost in row) / len(row)),
            f"{len(hosts)} hosts" if len(hosts) > 1 else row[0].host.partition(".")[0],
        )
    if len(rows) < len(summary.ranks):
        table.caption = "A range shows the mean of its ranks, less those with rows of their own."
    return table


def _lines(lines: list[LineCost]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in "line", "call":
        table.add_column(heading, overflow="fold")
    for heading in "calls", "bytes", "waiting", "transfer":
        table.add_column(heading, justify="right", no_wrap=True)
    for cost in lines:
        table.add_row(
            place_of(cost),
            f"{cost.call} ({cost.algorithm})" if cost.algorithm else cost.call,
            f"{cost.calls:,}",
            spell_bytes(cost.bytes),
            *map(_time, (cost.waiting, cost.moving)),
        )
    return table


def _time(seconds: float) -> str:
    return spell(seconds, "s") if seconds >= 1e-7 else "0"
