"""Results as a picture, with one panel for each case. Needs matplotlib."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from mpicoll._tools.bench import units
from mpicoll._tools.bench.results import Row, contender_names, grouped

_COLUMNS = 4
_MARKERS = "os^Dv<>"


def save(rows: Sequence[Row], title: str, path: Path) -> None:
    cases = grouped(rows, "suite", "case", "unit")
    columns = min(_COLUMNS, len(cases))
    lines = math.ceil(len(cases) / columns)
    picture = Figure(figsize=(max(7, 3.8 * columns), 2.9 * lines + 0.8), layout="constrained")
    picture.suptitle(title, fontsize="medium")
    names = contender_names(rows)
    one_legend = len(names) <= len(_MARKERS)  # or else names would share colours and markers
    keys: dict[str, Any] = {}
    for place, ((_, case, unit), group) in enumerate(cases.items(), 1):
        axes = picture.add_subplot(lines, columns, place)
        axes.set_title(case, fontsize="medium")
        if len(group) > 1:
            _curves(axes, group, unit, names)
        else:
            _bars(axes, group[0], names)
        for handle, name in zip(*axes.get_legend_handles_labels(), strict=True):
            keys.setdefault(name, handle)
        if not one_legend:
            axes.legend(fontsize="x-small")
    if one_legend:
        picture.legend(keys.values(), keys, loc="outside lower center", ncols=min(len(keys), 4))
    picture.savefig(path, dpi=110)


def _curves(axes: Any, rows: Sequence[Row], unit: str, names: list[str]) -> None:
    rows = sorted(rows, key=lambda row: row.nbytes)
    for name in contender_names(rows):
        points = [
            (row.nbytes, each.median, each.low, each.high)
            for row in rows
            for each in row.figures
            if each.name == name
        ]
        sizes, medians, lows, highs = zip(*points, strict=True)
        index = names.index(name)
        marker = _MARKERS[index % len(_MARKERS)]
        axes.loglog(sizes, medians, color=f"C{index}", marker=marker, markersize=4, label=name)
        axes.fill_between(sizes, lows, highs, color=f"C{index}", alpha=0.2, linewidth=0)
    ticks = [row.nbytes for row in rows]
    axes.set_xticks(ticks, map(units.spell_bytes, ticks), rotation=45, ha="right")
    axes.yaxis.set_major_formatter(lambda value, _: units.spell(value, unit))
    axes.minorticks_off()
    axes.tick_params(labelsize="small")
    axes.grid(alpha=0.3)


def _bars(axes: Any, row: Row, names: list[str]) -> None:
    labels = [each.name for each in row.figures]
    medians = [each.median for each in row.figures]
    bars = axes.barh(labels, medians, color=[f"C{names.index(n)}" for n in labels], label=labels)
    axes.bar_label(bars, [units.spell(median, row.unit) for median in medians], padding=3)
    axes.set_xlabel(units.spell_bytes(row.nbytes) if row.nbytes else "")
    axes.set(xticks=[], yticks=[])
    axes.margins(x=0.4)
    axes.invert_yaxis()
