"""Ends the whole job when one rank fails.

Left alone, a failed rank would wait in MPI_Finalize for peers that are waiting for it.
"""

import atexit
import contextlib
import fcntl
import gc
import io
import os
import signal
import socket
import stat
import sys
import termios
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from mpicoll._base import collective_errors
from mpicoll._core import _process
from mpicoll._launch.library import load_mpi
from mpicoll._launch.watchdog import flush_streams

# Seconds. A rank that fails aborts between _GRACE and _CLEANUP later.
_GRACE = 0.5  # for ranks that are failing too to say why, and for traces to be written
_CLEANUP = 1.5  # for the program's atexit handlers
_HOLD = 2.5  # a duplicate waits this long for the original error to end the job,
_TURN = 0.4  # and this much more for each of the
_TURNS = 4  # first few ranks before it
_DRAIN = 0.5  # for the launcher to read the last output
_ABORT = 3.0  # for MPI_Abort itself

_pid: int | None = None
_failing = False
_aborting = threading.Lock()
_previous_hook = sys.__excepthook__


def install() -> None:
    """From now on, an uncaught exception or a non-zero exit ends the job. MPI must be running."""
    global _pid, _previous_hook
    if _pid is not None or load_mpi().COMM_WORLD.Get_size() == 1:
        return
    _pid = os.getpid()
    _previous_hook, sys.excepthook = sys.excepthook, _on_exception
    _process.set_exit_hook(_on_exit)
    _process.catch_signal(signal.SIGUSR2)  # It asks where the ranks are.
    # Unlike atexit's handlers, these run before the interpreter waits for other threads.
    with contextlib.suppress(RuntimeError):
        getattr(threading, "_register_atexit", atexit.register)(_on_shutdown)
    # An abort kills the other ranks without warning, and their buffers with them.
    if isinstance(sys.stdout, io.TextIOWrapper):
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.reconfigure(line_buffering=True)


def failing() -> bool:
    """Whether this rank is about to abort. Exit handlers must then not wait for, or tell, peers."""
    return _failing


def abort(status: int) -> NoReturn:
    """Ends the job now, with this process's output delivered."""
    _aborting.acquire()
    _process.arm(_DRAIN + _ABORT, b"", status)
    try:
        flush_streams()
        _drain()
        # MPI's notice that it is aborting would only bury the cause.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        mpi = load_mpi()
        if not mpi.Is_finalized():
            mpi.COMM_WORLD.Abort(status)
    finally:
        os._exit(status)


def _armed() -> bool:
    interactive = sys.flags.inspect or hasattr(sys, "ps1")
    return os.getpid() == _pid and not (_failing or interactive or load_mpi().Is_finalized())


def _on_exception(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    def report() -> None:
        if _previous_hook is sys.__excepthook__:
            _say("failed", "".join(traceback.format_exception(kind, error, frames)))
        else:
            _say("failed")
            _previous_hook(kind, error, frames)

    if _armed() and frames is not None and _has_unwound(frames):
        _end_job(_status_of(error), report, duplicate=collective_errors.is_duplicate(error))
    _previous_hook(kind, error, frames)


def _on_exit(error: SystemExit) -> None:
    def report() -> None:
        frames = error.__traceback__ or _find_exit_frames()
        text = "".join(traceback.format_exception(type(error), error, frames))
        _say(f"exited with status {status}", text)

    status = _status_of(error)
    if status and _armed():
        _end_job(status, report)


def _on_shutdown() -> None:
    """Covers a program that has replaced sys.excepthook since ``install``."""
    frames = getattr(sys, "last_traceback", None)
    if frames is not None and _has_unwound(frames) and _armed():
        _end_job(_status_of(sys.last_value), lambda: _say("failed"))


def _has_unwound(frames: TracebackType) -> bool:
    """Whether this error ended the main program. Some call sys.excepthook only to show one."""
    top = frames.tb_frame
    return (
        top.f_back is None
        and top.f_code.co_name in ("<module>", "_run_module_as_main")
        and all(frame is not top for frame, _ in traceback.walk_stack(sys._getframe()))
    )


def _find_exit_frames() -> TracebackType | None:
    """Python 3.11 does not attach the traceback to a SystemExit that nothing has caught."""
    for found in gc.get_objects():
        if (
            type(found) is TracebackType
            and _has_unwound(found)
            and found.tb_lasti == found.tb_frame.f_lasti
        ):
            return found
    return None


def _status_of(error: BaseException | None) -> int:
    if isinstance(error, SystemExit):
        code = error.code
        return 0 if code is None else code & 0xFF if isinstance(code, int) else 1
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _say(what: str, details: str = "") -> None:
    """One write, so that other ranks' output cannot cut into it."""
    world = load_mpi().COMM_WORLD
    who = f"rank {world.Get_rank()} of {world.Get_size()} on {socket.gethostname()}"
    sys.stderr.write(f"mpicoll: {who} {what}, which ends the job\n{details}")
    flush_streams()


def _end_job(status: int, report: Callable[[], None], duplicate: bool = False) -> NoReturn:
    global _failing
    _failing = True
    try:
        hold = _HOLD + _TURN * min(load_mpi().COMM_WORLD.Get_rank(), _TURNS) if duplicate else 0.0
        earliest = time.monotonic() + max(hold, _GRACE)
        _process.arm(hold + _CLEANUP + _DRAIN + _ABORT, b"", status)
        flush_streams()
        if duplicate:
            _flush_files()
            time.sleep(max(0.0, earliest - time.monotonic()))
        try:
            with contextlib.suppress(RuntimeError):  # no new threads once Python shuts down
                threading.Timer(_CLEANUP, abort, [status]).start()
            report()
        except Exception:
            traceback.print_exc()
        atexit._run_exitfuncs()
        _flush_files()
        time.sleep(max(0.0, earliest - time.monotonic()))
    finally:
        abort(status)


def _flush_files() -> None:
    """Writes out the files that the program left open, as an ordinary exit would."""
    for found in gc.get_objects():
        if issubclass(type(found), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(Exception):
                found.flush()


def _drain() -> None:
    """Waits until the launcher has read stdout and stderr: an abort may overtake unread text."""
    deadline = time.monotonic() + _DRAIN
    for fd in (1, 2):
        with contextlib.suppress(OSError):
            while (
                stat.S_ISFIFO(os.fstat(fd).st_mode)
                and any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))
                and time.monotonic() < deadline
            ):
                time.sleep(0.005)
