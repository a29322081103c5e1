"""Whether anything in this process, other than its waiting calls, could still act."""

import contextlib
import os
import platform
import signal
import sys
import threading
from collections.abc import Collection
from pathlib import Path

from mpicoll._base import helper_threads

_TASKS = Path("/proc/self/task")
_FUTEX = {"x86_64": "202", "aarch64": "98", "riscv64": "98", "ppc64le": "221"}
_PRIVATE, _COMMAND, _WAITS = 128, 127, (0, 9)
_HELPERS = ("mpicoll",)  # They never send of their own accord.
_ALARM_SOON = 30.0  # Seconds. A later one is taken for a watchdog.

_of_libraries: set[int] = set()


def note_library_threads() -> None:
    """The compiled threads that there are when the ranks first meet are MPI's own, or BLAS's."""
    with contextlib.suppress(OSError):
        _of_libraries.update(_tasks() - {each.native_id or 0 for each in threading.enumerate()})


def at_rest(waiting: Collection[int]) -> tuple[tuple[int, str], ...] | None:
    """None if a thread other than these may act. Otherwise a value that changes if one has run.

    A thread is at rest if only another thread of the process can wake it, as in an idle pool.
    """
    known = threading.enumerate()
    if 0 < signal.getitimer(signal.ITIMER_REAL)[0] < _ALARM_SOON:
        return None
    if not sys._current_frames().keys() <= {*helper_threads.unlisted, *(t.ident for t in known)}:
        return None
    helpers = set(helper_threads.unlisted.values())
    switches = []
    try:
        for task in sorted(_tasks() - _of_libraries - helpers - set(waiting)):
            status = dict(line.partition(":\t")[::2] for line in _read(task, "status").splitlines())
            if status["Name"] in _HELPERS and task not in {each.native_id for each in known}:
                continue
            if not _is_parked(_read(task, "syscall").split()):
                return None
            switches.append((task, status["voluntary_ctxt_switches"]))
    except (OSError, KeyError):
        return None
    return tuple(switches)


def _is_parked(call: list[str]) -> bool:
    """Whether a system call is a wait without a time limit on a futex of this process's own."""
    if len(call) < 5 or call[0] != _FUTEX.get(platform.machine()):
        return False
    operation, timeout = int(call[2], 16), int(call[4], 16)
    return bool(operation & _PRIVATE) and operation & _COMMAND in _WAITS and not timeout


def _tasks() -> set[int]:
    return set(map(int, os.listdir(_TASKS)))


def _read(task: int, name: str) -> str:
    return (_TASKS / str(task) / name).read_text(errors="replace")
