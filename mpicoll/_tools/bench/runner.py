"""Runs cases and collects their results."""

import contextlib
import gc
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from types import ModuleType

from mpi4py import MPI
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from mpicoll._tools.bench import machine, units
from mpicoll._tools.bench.cases import Bench, Case, Skip
from mpicoll._tools.bench.results import Figure, Results, Row
from mpicoll._tools.bench.timing import Effort, Referee, WrongResult


def label(suite: str, case: Case) -> str:
    return f"{suite}: {case.name}" + (f", {units.spell_bytes(case.nbytes)}" if case.nbytes else "")


def select(
    bench: Bench, suites: Mapping[str, ModuleType], patterns: Sequence[str]
) -> tuple[list[tuple[str, Case]], dict[str, str]]:
    """The cases whose names match a pattern, if there is any, and why suites were skipped."""
    chosen, skipped = [], {}
    for name, suite in suites.items():
        try:
            chosen += [(name, case) for case in suite.cases(bench) if _matches(case, patterns)]
        except Skip as reason:
            skipped[name] = str(reason)
    return chosen, skipped


def _matches(case: Case, patterns: Sequence[str]) -> bool:
    return not patterns or any(case.name == p or fnmatchcase(case.name, p) for p in patterns)


def run(mpi: MPI.Intracomm, cases: Sequence[tuple[str, Case]], effort: Effort) -> Results:
    results = Results(machine.describe(mpi))
    referee = Referee(mpi, effort)
    for suite, case in _with_progress(cases) if mpi.rank == 0 else cases:
        try:
            with contextlib.contextmanager(case.setup)() as contenders:
                try:
                    turns = referee.contest(case, contenders)
                except WrongResult as error:
                    results.wrong[label(suite, case)] = str(error)
                else:
                    figures = [
                        Figure.of(each.name, values, each.yardstick)
                        for each, values in zip(contenders, turns, strict=True)
                    ]
                    unit = case.meter.unit if case.meter else "s"
                    results.rows.append(Row(suite, case.name, case.nbytes, unit, figures))
            del contenders
        except Skip as reason:
            results.skipped[label(suite, case)] = str(reason)
        gc.collect()
    return results


def _with_progress(cases: Sequence[tuple[str, Case]]) -> Iterable[tuple[str, Case]]:
    """Draws only between cases: a thread that refreshed the bar would disturb their timing."""
    console = Console(stderr=True, highlight=False, markup=False)
    if not console.is_terminal:  # as under most launchers, which give ranks a pipe
        for done, (suite, case) in enumerate(cases):
            filled = 20 * done // len(cases)
            console.out(f"[{'#' * filled:<20}] {done + 1}/{len(cases)} {label(suite, case)}")
            yield suite, case
        return
    name = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), name
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for done, (suite, case) in enumerate(cases):
            progress.update(task, completed=done, description=label(suite, case), refresh=True)
            yield suite, case
