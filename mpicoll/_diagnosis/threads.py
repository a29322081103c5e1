"""Whether anything in this process, other than its waiting calls, could still act."""

import contextlib
import os
import platform
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from mpicoll._base import helper_threads, locations

HELPER = "mpicoll"  # The kernel's name for those of our threads that only answer.

_TASKS = Path("/proc/self/task")
_FUTEX = {"x86_64": "202", "aarch64": "98", "riscv64": "98", "ppc64le": "221"}
_PRIVATE, _COMMAND, _WAITS = 128, 127, (0, 9)
_ALARM_SOON = 30.0  # Seconds. A later one is taken for a watchdog.

# Threads are known by a function on their stack: the last two parts of its file's path, and its
# name. These wake by themselves, but only for a progress bar, a store or a notebook.
_NEVER_SEND = {
    ("tqdm/_monitor.py", "run"),
    ("rich/live.py", "run"),
    ("rich/progress.py", "run"),
    *((f"ipykernel/{name}.py", "run") for name in ("heartbeat", "parentpoller", "thread")),
    ("ipykernel/iostream.py", "_thread_main"),
    ("ipykernel/iostream.py", "_watch_pipe_fd"),
    ("devices/basedevice.py", "run"),  # ZeroMQ's, which is an ipyparallel engine's heartbeat.
    ("params/_session.py", "_serve"),
    ("params/_session.py", "_refill"),
}
# These wait on a pipe or a socket. Given the function's variables, do they have nothing to do?
_IDLE: Mapping[tuple[str, str], Callable[[Mapping[str, Any]], bool]] = {
    ("multiprocessing/pool.py", "_handle_workers"): lambda given: not given["cache"],
    ("multiprocessing/pool.py", "_handle_results"): lambda given: not given["cache"],
    ("futures/process.py", "run"): lambda given: not given["self"].pending_work_items,
    ("asyncio/base_events.py", "run_forever"): lambda given: _is_idle_loop(given["self"]),
}
_FILE_LOOPS = ("zarr_io", "fsspecIO")  # Another loop may be a server, which anyone can wake.

_of_libraries: set[int] = set()


def note_library_threads() -> None:
    """The compiled threads that there are when the ranks first meet are MPI's own, or BLAS's."""
    with contextlib.suppress(OSError):
        _of_libraries.update(_tasks() - {each.native_id or 0 for each in threading.enumerate()})


def is_alarm_soon(seconds: float) -> bool:
    return 0 < seconds < _ALARM_SOON


def never_sends(stack: Sequence[locations.Place]) -> bool:
    return any(_key(place.file, place.function) in _NEVER_SEND for place in stack)


def at_rest(waiting: Collection[int]) -> tuple[tuple[int, str], ...] | None:
    """None if a thread other than these may act. Otherwise a value that changes if one has run.

    A thread is at rest if it cannot send, or if only another thread of the process can wake it.
    """
    if is_alarm_soon(signal.getitimer(signal.ITIMER_REAL)[0]):
        return None
    frames, known = sys._current_frames(), threading.enumerate()
    if not frames.keys() <= {*helper_threads.unlisted, *(each.ident for each in known)}:
        return None
    harmless = {each.native_id for each in known if _is_harmless(frames.get(each.ident or 0))}
    switches = []
    try:
        for task in sorted(_tasks() - _of_libraries - harmless - set(waiting)):
            status = dict(line.partition(":\t")[::2] for line in _read(task, "status").splitlines())
            if status["Name"] == HELPER and task not in {each.native_id for each in known}:
                continue
            if not _is_parked(_read(task, "syscall").split()):
                return None
            switches.append((task, status["voluntary_ctxt_switches"]))
    except (OSError, KeyError):
        return None
    return tuple(switches)


def _is_harmless(innermost: FrameType | None) -> bool:
    for frame, _ in traceback.walk_stack(innermost) if innermost else ():
        key = _key(frame.f_code.co_filename, frame.f_code.co_name)
        with contextlib.suppress(AttributeError, KeyError):  # In a version that is not known.
            if key in _NEVER_SEND or (key in _IDLE and _IDLE[key](frame.f_locals)):
                return True
    return False


def _is_idle_loop(loop: Any) -> bool:
    names = {each.ident: each.name for each in threading.enumerate()}
    is_files = names.get(loop._thread_id) in _FILE_LOOPS
    return is_files and not loop._ready and not sys.modules["asyncio"].all_tasks(loop)


def _key(file: str, function: str) -> tuple[str, str]:
    return "/".join(file.split(os.sep)[-2:]), function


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
