"""Merges files from `mpicoll bench --json` into tables.md and one plot for each suite.

A ratio is the fastest peer's time over mpicoll's in the same run, so above 1x mpicoll is faster.
Of repeated runs on one MPI, the one with the median ratio counts, case by case. Against the best of
several MPIs, the lowest of their ratios counts. Times from different runs are never divided.
"""

import argparse
import dataclasses
import importlib.util
import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mpicoll._tools.bench import units
from mpicoll._tools.bench.results import Figure, Results, Row, contender_names, grouped

#: A suite's rows, by the name of the MPI.
ByMpi = dict[str, list[Row]]

_ALIKE = ("ranks", "hosts", "cpu")


def standing(row: Row) -> float:
    """Orders runs of one case from mpicoll's worst to its best."""
    return row.ratio_to_best() or -row.figures[0].median


def by_case(rows: Iterable[Row]) -> Iterable[list[Row]]:
    """The runs of each case and size, worst first."""
    return [sorted(runs, key=standing) for runs in grouped(rows, "case", "nbytes").values()]


def merge(runs: Sequence[Results]) -> dict[str, ByMpi]:
    suites: dict[str, ByMpi] = {}
    for run in runs:
        for row in run.rows:
            suites.setdefault(row.suite, {}).setdefault(run.machine["mpi"], []).append(row)
    return {
        suite: {
            mpi: [repeats[(len(repeats) - 1) // 2] for repeats in by_case(rows)]
            for mpi, rows in by_mpi.items()
        }
        for suite, by_mpi in suites.items()
    }


def worst(by_mpi: ByMpi) -> list[Row]:
    return [runs[0] for runs in by_case(row for rows in by_mpi.values() for row in rows)]


def markdown(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *lines))


def spell_ratio(ratio: float | None) -> str:
    """Losses are bold."""
    if ratio is None:
        return ""
    text = f"{units.spell_number(ratio)}x"
    return text if ratio >= 1 else f"**{text}**"


def spell_size(row: Row) -> str:
    return units.spell_bytes(row.nbytes) if row.nbytes else ""


def ratio_tables(rows: Sequence[Row]) -> Iterator[str]:
    """A grid for the cases that have several sizes, and a list for the rest."""
    cases: dict[str, dict[int, float]] = {}
    for row in rows:
        if ratio := row.ratio_to_best():
            cases.setdefault(row.case, {})[row.nbytes] = ratio
    if curves := {case: ratios for case, ratios in cases.items() if len(ratios) > 1}:
        sizes = sorted({size for ratios in curves.values() for size in ratios})
        yield markdown(
            ["", *map(units.spell_bytes, sizes), "Geometric mean"],
            (
                [
                    case,
                    *(spell_ratio(ratios.get(size)) for size in sizes),
                    spell_ratio(statistics.geometric_mean(ratios.values())),
                ]
                for case, ratios in curves.items()
            ),
        )
    if singles := [row for row in rows if row.case in cases and row.case not in curves]:
        yield markdown(
            ["", "Size", "Ratio"],
            ([row.case, spell_size(row), spell_ratio(row.ratio_to_best())] for row in singles),
        )


def figure_table(rows: Sequence[Row]) -> str:
    names = contender_names(rows)

    def cells(row: Row) -> list[str]:
        ratios = row.ratios()
        spelled = {
            each.name: units.spell(each.median, row.unit)
            + (f" ({spell_ratio(ratios[each.name])})" if each.name in ratios else "")
            for each in row.figures
        }
        return [row.case, spell_size(row), *(spelled.get(name, "") for name in names)]

    return markdown(["", "Size", *names], map(cells, rows))


def sections(runs: Sequence[Results]) -> Iterator[str]:
    yield from dict.fromkeys(
        "{ranks} rank(s) on {hosts} host(s), {binding}; {cpu}; {mpi}, mpi4py {mpi4py}, "
        "NumPy {numpy}, Python {python}.".format(
            binding="bound to cores" if run.machine["bound"] else "**not bound to cores**",
            **run.machine,
        )
        for run in runs
    )
    for suite, by_mpi in merge(runs).items():
        yield f"## {suite}"
        contests = {f"the best peer on {mpi}": rows for mpi, rows in by_mpi.items()}
        if len(by_mpi) > 1:
            contests = {"the best peer on any MPI": worst(by_mpi), **contests}
        for title, rows in contests.items():
            if tables := list(ratio_tables(rows)):
                yield f"### Against {title}"
                yield from tables
        for mpi, rows in by_mpi.items():
            yield f"### Figures on {mpi}"
            yield figure_table(rows)
    skipped = {
        f"- {name} ({run.machine['mpi']}): {reason}": None
        for run in runs
        for name, reason in run.skipped.items()
    }
    if skipped:
        yield "## Skipped"
        yield "\n".join(skipped)


def side_by_side(by_mpi: ByMpi) -> list[Row]:
    """Rows with the peers of every MPI, and mpicoll's figure from the run where it did worst."""
    peers: dict[tuple[str, int], list[Figure]] = {}
    for mpi, rows in by_mpi.items():
        for row in rows:
            peers.setdefault((row.case, row.nbytes), []).extend(
                dataclasses.replace(each, name=f"{each.name}, {mpi}") for each in row.figures[1:]
            )
    return [
        dataclasses.replace(row, figures=[row.figures[0], *peers[row.case, row.nbytes]])
        for row in worst(by_mpi)
    ]


def load(files: Sequence[Path]) -> list[Results]:
    runs = [Results.load(file) for file in files]
    for file, run in zip(files, runs, strict=True):
        if run.wrong:
            raise ValueError(f"{file} has wrong results: {', '.join(run.wrong)}")
        for fact in _ALIKE:
            if run.machine[fact] != runs[0].machine[fact]:
                raise ValueError(
                    f"{file} and {files[0]} differ in {fact} ({run.machine[fact]} against "
                    f"{runs[0].machine[fact]}): give each set-up its own report"
                )
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="JSON")
    parser.add_argument("--into", type=Path, default=Path(), help="a folder (default: here)")
    args = parser.parse_args()
    try:
        runs = load(args.files)
        args.into.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    (args.into / "tables.md").write_text("\n\n".join(sections(runs)) + "\n", encoding="utf-8")
    print(f"Wrote {args.into / 'tables.md'}")
    if not importlib.util.find_spec("matplotlib"):
        print("No plots: they need matplotlib.", file=sys.stderr)
        return

    from mpicoll._tools.bench import plot

    title = "{ranks} rank(s), {cpu}".format_map(runs[0].machine)
    for suite, by_mpi in merge(runs).items():
        plot.save(side_by_side(by_mpi), title, args.into / f"{suite}.png")
        print(f"Wrote {args.into / suite}.png")


if __name__ == "__main__":
    main()
