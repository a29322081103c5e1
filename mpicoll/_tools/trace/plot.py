"""A summary as a picture: each rank's time, the costliest lines, and who waits for whom."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mpicoll._tools.trace.report import PARTS, findings, place_of, times_of
from mpicoll._tools.trace.summary import Summary

_COLOURS = "#4477aa", "#ee7733", "#228833"
_MOST_APART = 64  # Bars with gaps between them.
_MOST_LINES = 20


@rc_context({"text.parse_math": False, "axes.titlesize": "medium", "font.size": 9})
def save(summary: Summary, top: int, path: Path) -> None:
    picture = Figure(figsize=(11, 3.4), layout="constrained")
    picture.suptitle(" ".join(findings(summary)), fontsize="large", wrap=True)
    ranks, lines, waits = picture.subplots(1, 3, width_ratios=[1.2, 1, 1])
    _ranks(ranks, summary)
    _lines(lines, summary, min(top, _MOST_LINES))
    _waits(waits, summary)
    picture.legend(*ranks.get_legend_handles_labels(), loc="outside lower left", ncols=3)
    for axis in ranks.yaxis, waits.xaxis, waits.yaxis:
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    picture.savefig(path, dpi=110)


def _ranks(axes: Any, summary: Summary) -> None:
    costs = sorted(summary.ranks, key=lambda cost: cost.rank)
    ranks, times = [cost.rank for cost in costs], np.array([times_of(cost) for cost in costs])
    starts = times.cumsum(axis=1) - times
    for part, colour, start, time in zip(PARTS, _COLOURS, starts.T, times.T, strict=True):
        style = {"color": colour, "label": part, "linewidth": 0}
        if len(ranks) <= _MOST_APART:
            axes.barh(ranks, time, left=start, **style)
        else:
            axes.fill_betweenx(ranks, start, start + time, step="mid", **style)
    if len(ranks) > _MOST_APART and (worst := summary.ranks[0]).waited_for:
        # Its bar may be thinner than a pixel.
        axes.hlines(worst.rank, 0, worst.compute, color=_COLOURS[0])
    axes.set(title="Each rank's time", xlabel="seconds", ylabel="rank")
    axes.set(xlim=(0, None), ylim=(summary.size - 0.5, -0.5))


def _lines(axes: Any, summary: Summary, top: int) -> None:
    lines = summary.lines[:top]
    places, waiting = range(len(lines)), [cost.waiting for cost in lines]
    axes.barh(places, waiting, color=_COLOURS[1])
    axes.barh(places, [cost.moving for cost in lines], left=waiting, color=_COLOURS[2])
    axes.set_yticks(places, [f"{cost.call}, {place_of(cost)[-32:]}" for cost in lines])
    axes.set(title="The costliest lines", xlabel="seconds, summed over ranks")
    axes.set(xlim=(0, None), ylim=(max(len(lines), 4) - 0.5, -0.5))


def _waits(axes: Any, summary: Summary) -> None:
    edge = len(summary.matrix) * summary.ranks_per_cell - 0.5
    most = np.max(summary.matrix) or 1
    image = axes.imshow(
        summary.matrix, "Oranges", vmin=0, vmax=most, extent=(-0.5, edge, edge, -0.5), aspect="auto"
    )
    axes.figure.colorbar(image, label="seconds")
    axes.set(title="Who waits for whom", xlabel="waits for this rank", ylabel="this rank")
