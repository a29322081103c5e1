"""Measure mpicoll beside its peers.

Run it under a launcher, with one rank bound to each core:
`mpiexec -n 2 -bind-to core mpicoll bench`. Contenders take turns, each call is timed until the
slowest rank has its result, and every result is verified. The status is 1 if one was wrong.
"""

import argparse
import math
import os
import sys
from pathlib import Path
from types import ModuleType

import mpicoll
from mpicoll._launch.library import load_mpi
from mpicoll._tools.bench import Bench, suites, units
from mpicoll._tools.cli import _pictures

_TURNS, _SECONDS = 5, 0.25
_QUICK_TURNS, _QUICK_SECONDS = 3, 0.05


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--suite",
        type=_words,
        action="extend",
        metavar="NAMES",
        help=f"any of {', '.join(suites.names())}, or all, or a .py file; with commas between "
        "(default: collectives, or every GPU suite with --device gpu)",
    )
    add(
        "--case",
        action="append",
        metavar="NAME",
        help="only the cases with this name, in which * is a wildcard; may be repeated",
    )
    add("--sizes", type=_sizes, default=[], help="in place of the suites' own, as in 8,64KiB,1MiB")
    add("--device", choices=["cpu", "gpu"], default="cpu", help="where the arrays are")
    add("--quick", action="store_true", help="a few small cases, briefly")
    add("--turns", type=_turns, help=f"fewest turns for each case (default: {_TURNS})")
    add("--seconds", type=_seconds, help=f"least time for each case (default: {_SECONDS})")
    add("--folder", type=Path, default=Path(), help="where suites put files (default: here)")
    add("--list", action="store_true", help="name the chosen cases without running them")
    add("--json", type=Path, metavar="FILE", help="save the figures")
    add("--plot", type=Path, metavar="FILE", help="save a picture: .png, .svg or .pdf")


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _sizes(text: str) -> list[int]:
    try:
        return sorted({units.parse_bytes(word) for word in _words(text)})
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _turns(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a number from 0 up, not {text!r}")


def run(args: argparse.Namespace) -> int:
    try:
        load_mpi()  # The peers need it.
        comm = mpicoll.init()
    except mpicoll.LaunchError as error:
        print(f"mpicoll bench: {error}", file=sys.stderr)
        return 2
    bench = Bench(comm, quick=args.quick, sizes=args.sizes, scratch=args.folder)
    try:
        status = _run(args, bench)
        comm.barrier()
    finally:
        bench.remove_folder()
    comm.close()
    load_mpi().Finalize()  # or else a status other than 0 would abort the job, with tracebacks
    return status


def _run(args: argparse.Namespace, bench: Bench) -> int:
    from mpi4py import MPI
    from rich.console import Console

    from mpicoll._tools.bench import runner, table, timing

    def refuse(problem: str) -> int:
        if bench.rank == 0:
            print(f"mpicoll bench: {problem}", file=sys.stderr)
        return 2

    chosen: dict[str, ModuleType] = {}
    problem = None
    try:
        chosen = _suites(args.suite, args.device)
        if bench.rank == 0:
            _check_outputs(args)
    except ValueError as error:
        problem = str(error)
    if problem := next(filter(None, bench.mpi.allgather(problem)), None):
        return refuse(problem)

    cases, skipped = runner.select(bench, chosen, args.case or [])
    if not cases:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in skipped.items())
        return refuse(reasons or "no case matches; --list without --case names them all")
    if args.list:
        if bench.rank == 0:
            print(*(runner.label(suite, case) for suite, case in cases), sep="\n")
        return 0

    turns, seconds = (_QUICK_TURNS, _QUICK_SECONDS) if args.quick else (_TURNS, _SECONDS)
    effort = timing.Effort(args.turns or turns, seconds if args.seconds is None else args.seconds)
    results = runner.run(MPI.COMM_WORLD, cases, effort)
    results.skipped.update(skipped)
    if bench.rank == 0:
        width = None if sys.stdout.isatty() else 160
        table.show(results, Console(highlight=False, markup=False, width=width))
        if args.json:
            results.save(args.json)
        if args.plot and results.rows:
            from mpicoll._tools.bench import plot

            title = "{ranks} rank(s), {cpu}, {mpi}".format_map(results.machine)
            plot.save(results.rows, title, args.plot)
    return 1 if results.wrong else 0


def _suites(names: list[str] | None, device: str) -> dict[str, ModuleType]:
    names = names or ["collectives" if device == "cpu" else "all"]
    chosen: dict[str, ModuleType] = {}
    for name in names:
        if name == "all":
            every = {each: suites.load(each) for each in suites.names()}
            chosen |= {
                each: suite for each, suite in every.items() if suites.device(suite) == device
            }
        else:
            chosen[Path(name).stem] = suites.load(name)
    return chosen


def _check_outputs(args: argparse.Namespace) -> None:
    """Finds now what would otherwise lose the figures after the run."""
    if not args.folder.is_dir():
        raise ValueError(f"--folder: {args.folder} is not a folder")
    for path in filter(None, (args.json, args.plot)):
        place = path if path.exists() else path.parent
        if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
            raise ValueError(f"cannot write {path}: name a file in a folder that you may write to")
    if args.plot:
        _pictures.check(args.plot)
