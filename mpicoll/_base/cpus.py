"""How many cores this process can use without taking them from another rank."""

import os
import re
from functools import cache
from pathlib import Path

# What launchers say about the ranks on this node, for programs that never call init.
_LOCAL_SIZE_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "LOCAL_WORLD_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

_local_size = 1


def share_node(local_size: int) -> None:
    """Notes that at least this many ranks, this one among them, run on this node."""
    global _local_size
    _local_size = max(_local_size, local_size)


def own_cores() -> int:
    """The cores that this process may run on, but no more than its even share of the node's.

    The node's cores are those of the parent process, which for a rank is the launcher's daemon.
    So a rank bound to cores of its own gets them all, and ranks bound to one socket divide it.
    """
    allowed = os.sched_getaffinity(0)
    try:
        pool = len(allowed | os.sched_getaffinity(os.getppid()))
    except OSError:
        pool = len(allowed)
    ranks = max(_local_size, _launched_here())
    return max(1, min(len(allowed), min(pool, _quota() or pool) // ranks))


def _launched_here() -> int:
    for name in _LOCAL_SIZE_VARIABLES:
        # Slurm lists every node, as in "4(x2),3". The fullest one errs towards fewer threads.
        counts = re.findall(r"(?:^|,)([0-9]+)", os.environ.get(name, ""))
        if counts:
            return max(map(int, counts))
    return 1


@cache
def _quota() -> int | None:
    """A container's limit on CPU time, in whole cores."""
    try:
        limit, period = map(int, _CPU_QUOTA.read_text().split())
    except (OSError, ValueError):
        return None
    return max(1, limit // period)
