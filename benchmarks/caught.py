"""Counts the wrong mpi4py programs that end with an error, under python and under mpicoll run.

    python benchmarks/caught.py [--limit SECONDS] [--only python|run|strict] [NAME ...]

Its status is 1 if a correct program does not run to its end in silence.
"""

import argparse
import os
import signal
import subprocess
import sys
from collections import Counter

import mpi4py_programs as programs

RUN = ["-m", "mpicoll", "run"]
WAYS = {"python": [], "run": RUN, "strict": [*RUN, "--strict"]}


def outcome(way, name, limit):
    command = ["mpiexec", "-n", "2", sys.executable, *WAYS[way], programs.__file__, name]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as job:
        try:
            errors = job.communicate(timeout=limit)[1]
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)
            return "error, then hang" if "Traceback" in job.communicate()[1] else "hang"
    if job.returncode:
        return "error" if "Traceback" in errors or "Error: " in errors else "crash"
    return "warning" if "mpicoll" in errors else "silent"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, default=15, help="seconds after which a job hangs")
    parser.add_argument("--only", choices=WAYS)
    parser.add_argument("names", nargs="*", default=[*programs.WRONG, *programs.CORRECT])
    args = parser.parse_args()
    ways, counts, alarms = [args.only] if args.only else list(WAYS), Counter(), 0
    print(f"{'program':40}", *(f"{way:17}" for way in ways))
    for name in args.names:
        kind = "wrong" if name in programs.WRONG else "correct"
        found = {
            way: outcome(way, name, args.limit * (1 if kind == "wrong" else 4)) for way in ways
        }
        print(f"{name:40}", *(f"{each:17}" for each in found.values()), flush=True)
        counts.update((kind, *pair) for pair in found.items())
        alarms += kind == "correct" and set(found.values()) != {"silent"}
    for (kind, way, result), count in sorted(counts.items()):
        print(f"{kind} programs under {way}: {count} {result}")
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main())
