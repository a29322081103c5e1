"""Measures what `import mpicoll` and `mpicoll.init()` add to MPI's own start.

    python benchmarks/init_time.py --ranks 2 [--two-hosts]

Each run is a new job. A rank times MPI_Init_thread inside init, and the rest of init is what
mpicoll adds. The figures are medians, over the runs, of the slowest rank's.
"""

import argparse
import contextlib
import json
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import hosts
import jobs

RANK = """
import json, time
import mpi4py, numpy

times = {}

def timed(name, call, *arguments):
    began = time.perf_counter()
    result = call(*arguments)
    times[name] = time.perf_counter() - began
    return result

mpi4py.rc.initialize = False
MPI = timed("loading MPI", __import__, "mpi4py.MPI").MPI
start = MPI.Init_thread
MPI.Init_thread = lambda level: timed("MPI_Init_thread", start, level)
mpicoll = timed("import mpicoll", __import__, "mpicoll")
comm = timed("added by init", mpicoll.init)
times["added by init"] -= times["MPI_Init_thread"]
slowest = comm.allreduce({name: numpy.array(time) for name, time in times.items()}, "max")
comm.print(json.dumps({name: float(slowest[name]) for name in times}))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--runs", type=int, default=11)
    parser.add_argument("--two-hosts", action="store_true", help="half of the ranks on each")
    args = parser.parse_args()
    if args.two_hosts and (reason := hosts.missing() or (args.ranks % 2 and "--ranks is odd")):
        parser.error(reason)

    with contextlib.ExitStack() as stack:
        launcher = ["mpiexec", "-n", args.ranks]
        if args.two_hosts:
            launcher = stack.enter_context(hosts.two_hosts()).mpiexec(args.ranks // 2)
        command = [*launcher, sys.executable, "-c", RANK]
        runs = [json.loads(jobs.run(command).stdout) for _ in range(args.runs)]
    for name in runs[0]:
        times = [1e3 * run[name] for run in runs]
        spread = f"({min(times):.1f} to {max(times):.1f})"
        print(f"{name:16} {statistics.median(times):8.1f} ms  {spread}")


if __name__ == "__main__":
    main()
