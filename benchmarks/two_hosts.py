"""Runs `mpicoll bench` across two hosts made of network namespaces, so over real TCP.

    sudo python benchmarks/two_hosts.py --case allreduce --sizes 8,1KiB,1MiB,16MiB

Options that this script does not know go to `mpicoll bench`. It needs root, iproute2 and MPICH.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import hosts
import jobs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--per-host", type=int, default=1, help="ranks on each host (default: 1)")
    args, options = parser.parse_known_args()
    if reason := hosts.missing():
        parser.error(reason)

    # Both hosts have the machine's cores, and mpiexec's binding would start each at the first.
    cores = " ".join(map(str, sorted(os.sched_getaffinity(0))))
    pin = f'cores=({cores}); exec taskset -c "${{cores[PMI_RANK % ${{#cores[@]}}]}}" "$@"'
    bench = ["bash", "-c", pin, "pin", sys.executable, "-m", "mpicoll", "bench", *options]
    with hosts.two_hosts() as pair:
        command = [*pair.mpiexec(args.per_host), *bench]
        return subprocess.run(command, env={**os.environ, **jobs.ENV}).returncode


if __name__ == "__main__":
    sys.exit(main())
