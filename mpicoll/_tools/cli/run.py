"""Run an unchanged mpi4py program with mpicoll's checks and speed.

Start it as you would start python: mpiexec -n 4 mpicoll run script.py. The program's
MPI.COMM_WORLD, and the communicators made from it, are then checked and watched for deadlocks.
"""

import argparse
import ctypes
import math
import os
import re
import sys
from pathlib import Path

from mpicoll import _mpi4py
from mpicoll._core import engine


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script | -m module) [args]"
    add = parser.add_argument
    add("--timeout", type=_seconds, metavar="S", help="end a call that has waited this long")
    add("--trace", type=Path, metavar="DIR", help="record every call, for `mpicoll trace DIR`")
    add("--same-line", action="store_true", help="ranks must make a collective from one line")
    add("--strict", action="store_true", help="find errors in messages that MPI lets pass")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module, as for python -m")
    add("script", nargs=argparse.REMAINDER, help="the program and its arguments")
    parser.set_defaults(refuse=parser.error)


def _seconds(text: str) -> str:
    try:
        if 0 < float(text) <= math.inf:
            return text
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a number of seconds above 0, not {text!r}")


def run(args: argparse.Namespace) -> int:
    """Becomes Python itself, so that the program is run exactly as that would."""
    if not (args.module or (args.script and args.module is None)):
        args.refuse("name a script, or a module after -m")
    program = ["-m", *args.module, *args.script] if args.module else args.script
    site = str(Path(_mpi4py.__file__).absolute().with_name("site"))
    chosen = {
        "PYTHONPATH": _ahead_in("PYTHONPATH", site),
        "LD_PRELOAD": (library := _watch_library()) and _preloading(library),
        "MPICOLL_TIMEOUT": args.timeout,
        "MPICOLL_TRACE": args.trace and str(args.trace.absolute()),
        "MPICOLL_SAME_LINE": "1" if args.same_line else None,
        "MPICOLL_STRICT": "1" if args.strict else None,
    }
    given = {name: value for name, value in chosen.items() if value}
    os.execve(sys.executable, [sys.executable, *program], os.environ | given)


def _ahead_in(variable: str, path: str) -> str:
    """The program takes the path out again, and so finds the variable as it was."""
    return f"{path}:{os.environ[variable]}" if variable in os.environ else path


def _preloading(library: str) -> str:
    """It goes before other tools, but AddressSanitizer ends a process unless it is the first."""
    given = os.environ.get("LD_PRELOAD", "")
    if first := re.match(r"[^ :]*asan[^ :/]*(?![^ :])", given):
        return f"{first[0]}:{library}{given[first.end() :]}"
    return _ahead_in("LD_PRELOAD", library)


def _watch_library() -> str | None:
    """``csrc/watch/exports.cpp`` explains the choice. The program says so if there is none."""
    binding = "eager" if hasattr(ctypes.CDLL(None), "MPI_Send_c") else "lazy"
    path = str(Path(engine.__file__).absolute().with_name(f"watch.{binding}.so"))
    if not os.access(path, os.R_OK):
        return None
    if not set(path) & set(" :$"):  # LD_PRELOAD has no way to quote these.
        return path
    os.set_inheritable(fd := os.open(path, os.O_RDONLY), True)
    return f"/proc/self/fd/{fd}"
