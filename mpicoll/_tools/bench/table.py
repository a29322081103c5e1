"""Results as tables for a terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mpicoll._tools.bench import units
from mpicoll._tools.bench.results import Results, Row, contender_names, grouped, mean_ratios


def show(results: Results, console: Console) -> None:
    machine = results.machine
    console.print(
        f"{machine['ranks']} rank(s) on {machine['hosts']} host(s), {machine['cpu']}, "
        f"{machine['mpi']}"
    )
    if not machine["bound"] and machine["ranks"] > 1:
        console.print("Ranks are not bound to separate cores, so times may be noisy.")
    for (suite,), rows in grouped(results.rows, "suite").items():
        # One table for each set of contenders keeps tables narrow and full.
        contests: dict[tuple[str, ...], list[Row]] = {}
        for row in rows:
            contests.setdefault((row.unit, *contender_names([row])), []).append(row)
        for contest in contests.values():
            console.print(_table(suite, contest))
    if any(row.ratios() for row in results.rows):
        console.print("Times are medians, for the slowest rank. Above 1x, mpicoll is faster.")
    for name, reason in results.skipped.items():
        console.print(f"skipped {name}: {reason}")
    for name, reason in results.wrong.items():
        console.print(f"FAILED {name}: {reason}", style="bold red")


def _table(suite: str, rows: Sequence[Row]) -> Table:
    ours, *others = contender_names(rows)
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(suite, overflow="fold")
    for heading in ("size", ours, *(cell for name in others for cell in (name, ""))):
        table.add_column(heading, justify="right", overflow="fold")

    def add_mean(label: str, group: Sequence[Row]) -> None:
        if len(group) > 1 and (means := mean_ratios(group)):
            cells = (cell for name in others for cell in ("", _ratio(means[name])))
            table.add_row(label, "", "", *cells, style="bold", end_section=True)

    cases = grouped(rows, "case")
    for (case,), group in cases.items():
        for row in group:
            ratios = row.ratios()
            cells: list[str | Text] = [units.spell(row.figures[0].median, row.unit)]
            for figure in row.figures[1:]:
                cells += [units.spell(figure.median, row.unit), _ratio(ratios.get(figure.name))]
            table.add_row(case, units.spell_bytes(row.nbytes) if row.nbytes else "", *cells)
        add_mean("  geometric mean", group)
    if len(cases) > 1:
        add_mean("geometric mean of all", rows)
    return table


def _ratio(ratio: float | None) -> Text:
    if ratio is None:
        return Text()
    return Text(f"{units.spell_number(ratio)}x", style="green" if ratio >= 1 else "red")
