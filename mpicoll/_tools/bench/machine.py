"""The facts about a job without which its figures mean nothing."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import mpi4py
import numpy as np
from mpi4py import MPI

from mpicoll._launch.library import library_name


def describe(mpi: MPI.Intracomm) -> dict[str, Any]:
    places = mpi.allgather((MPI.Get_processor_name(), os.sched_getaffinity(0)))
    cores = [(host, core) for host, allowed in places for core in allowed]
    return {
        "ranks": mpi.size,
        "hosts": len({host for host, _ in places}),
        "bound": len(cores) == len(set(cores)),
        "cpu": _cpu(),
        "mpi": re.sub(r"\(R\)| Library| for Linux.*", "", library_name()),
        "mpi4py": mpi4py.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
    }


def _cpu() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
