"""Plants bugs in the programs of packages.py, and tells how soon `mpicoll run` names each.

    python benchmarks/planted.py [NAME ...]

Seconds count from the bug to the end of the job, or to the report of a standstill. The status is 1
if a bug is not named with a line of the program, or if an unchanged program differs from `python`.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = Path(__file__).resolve().with_name("packages.py")
NAMES = ("dolfinx", "petsc", "hdf5", "numba_mpi", "libensemble", "futures")
BUGS = ("skip", "tag", "barrier")
RUN = ("-m", "mpicoll", "run")
STEPS, LIMIT = "6", 180  # The limit, in seconds, includes compiling.
ERROR, STANDSTILL = r"mpicoll\.(\w+(?:Error|Timeout)): ", "mpicoll: every rank waits"


def job(way, *arguments):
    """The status, stdout, stderr, and the time at which it ended or reported a standstill."""
    command = ["mpiexec", "-n", "3", sys.executable, *way, PROGRAM, *arguments]
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        with out.open("w") as stdout, err.open("w") as stderr:
            files = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            started = subprocess.Popen(command, cwd=folder, start_new_session=True, **files)
        deadline = time.time() + LIMIT
        while started.poll() is None and time.time() < deadline:
            if STANDSTILL in err.read_text(errors="replace"):
                break
            time.sleep(0.05)
        ended = time.time()
        if started.poll() is None:
            os.killpg(started.pid, signal.SIGTERM)
        return started.wait(), out.read_text(), err.read_text(errors="replace"), ended


def is_unchanged(name):
    plain, watched = (job(way, name, STEPS) for way in ((), RUN))
    same = plain[0] == watched[0] == 0 and plain[1].split()[0] == watched[1].split()[0]
    if not (quiet := not re.search(r"mpicoll[:.]", watched[2])) or not same:
        print(plain[2], watched[2], file=sys.stderr)
    return same and quiet


def outcome(name, bug, show):
    """How the bug was named and after how many seconds, or None."""
    _, out, err, ended = job(RUN, name, STEPS, bug)
    found, planted = re.search(f"{ERROR}|{STANDSTILL}", err), re.search(r"planted at (\S+)", out)
    if show:
        print(err[found.start() if found else 0 :], file=sys.stderr)
    if found and planted and f"{PROGRAM.name}:" in err[found.start() :]:
        return f"{found[1] or 'standstill'}, {ended - float(planted[1]):.1f} s"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--show", action="store_true", help="print the reports too")
    parser.add_argument("names", nargs="*", default=NAMES)
    args = parser.parse_args()
    print("| Package | Unchanged | Skipped collective | Wrong tag | Stray barrier |")
    print("|---" * 5 + "|", flush=True)
    named, alike = 0, True
    for name in args.names:
        alike &= (same := is_unchanged(name))
        found = [outcome(name, bug, args.show) for bug in BUGS]
        named += sum(map(bool, found))
        cells = name, "same" if same else "DIFFERS", *(each or "MISSED" for each in found)
        print("|", " | ".join(cells), "|", flush=True)
    print(f"\n{named} of {len(BUGS) * len(args.names)} bugs were named.")
    return not alike or named < len(BUGS) * len(args.names)


if __name__ == "__main__":
    sys.exit(main())
