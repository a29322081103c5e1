"""The Slurm task that this process runs in, as the kernel shows it.

``srun`` and ``sbatch`` pass on every variable of their caller, so the variables alone cannot tell a
batch script or a terminal from the step in which it was asked for. Slurm does set SLURM_TASK_PID
anew for each of them.
"""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple


class Task(NamedTuple):
    is_batch: bool
    is_shell: bool  # It has a terminal, and this process is one of its commands.
    variables: dict[str, str]  # As it was started.


def find_task() -> Task | None:
    """None outside Slurm, and in a container that hides the task."""
    wanted, pid = os.environ.get("SLURM_TASK_PID"), str(os.getpid())
    with contextlib.suppress(OSError):
        while wanted and pid != "0":
            _, parent, _, _, terminal, *_ = _read(pid, "stat").rpartition(")")[2].split()
            if pid == wanted:
                entries = (each.partition("=") for each in _read(pid, "environ").split("\0"))
                is_shell = terminal != "0" and pid != str(os.getpid())
                return Task(_is_batch(pid, parent), is_shell, {k: v for k, _, v in entries})
            pid = parent
    return None


def _is_batch(pid: str, parent: str) -> bool:
    """A script may have replaced itself by ``exec``, and the title may be hidden or cut short."""
    if any(word.endswith("/slurm_script") for word in _read(pid, "cmdline").split("\0")[:4]):
        return True
    with contextlib.suppress(OSError):
        title = _read(parent, "cmdline")  # As in "slurmstepd: [12.batch]".
        return title.startswith("slurmstepd: [") and title.partition(".")[2].startswith("b")
    return False


def _read(pid: str, name: str) -> str:
    return os.fsdecode(Path("/proc", pid, name).read_bytes())
