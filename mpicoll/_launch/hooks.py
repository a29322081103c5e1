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

from mpicoll._base import collective_errors, locations
from mpicoll._core import _process
from mpicoll._launch.library import load_mpi
from mpicoll._launch.watchdog import flush_streams
from mpicoll.errors import Error

# Seconds. A rank that fails aborts between _GRACE and _CLEANUP later.
_GRACE = 0.5  # for ranks that are failing too to say why, and for traces to be written
_CLEANUP = 1.5  # for the program's atexit handlers
_HOLD = 2.5  # a duplicate waits this long for the original error to end the job,
_TURN = 0.4  # and this much more for each of the
_TURNS = 4  # first few ranks before it
_DRAIN = 0.5  # for the launcher to read the last output
_ABORT = 3.0  # for MPI_Abort itself

# What a rank that has failed adds to its traceback.
notes: list[Callable[[], str]] = []
# Where an exit waits: the status of this rank's, and that of a rank which this one has waited for.
exit_status = peer_status = 0

_pid: int | None = None
_exit_waits = True
_failing = False
_aborting = threading.Lock()
_cleanup_watchdogs: list[object] = []
_previous_hook = sys.__excepthook__


def install(exit_waits: bool = False) -> None:
    """From now on, an uncaught exception or a non-zero exit ends the job. MPI must be running.

    If all callers say that the ``exit_waits``, such an exit lets the other ranks finish, as under
    plain Python. It then ends the job only when one of them fails for want of this rank.
    """
    global _pid, _previous_hook, _exit_waits
    _exit_waits &= exit_waits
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


def fail() -> None:
    """For an error that has been reported, and that no call can raise."""
    if _pid == os.getpid():
        abort(exit_status or peer_status or 1)


def abort(status: int) -> NoReturn:
    """Ends the job now, with this process's output delivered."""
    _aborting.acquire()
    _exit_within(_DRAIN + _ABORT, status)
    while _cleanup_watchdogs:
        _process.disarm(_cleanup_watchdogs.pop())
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
            _say("failed", _format(error, frames) + noted)
        else:
            _say("failed", noted)
            _previous_hook(kind, error, frames)

    if _armed() and frames is not None and _has_unwound(frames):
        noted = _notes_on(error)
        _end_job(_status_of(error), report, duplicate=collective_errors.is_duplicate(error))
    _previous_hook(kind, error, frames)


def _format(error: BaseException, frames: TracebackType | None) -> str:
    """mpicoll's own errors are shown from the program's call, without the frames within it."""
    shown = traceback.TracebackException(type(error), error, frames, compact=True)
    while isinstance(error, Error) and len(shown.stack) > 1:
        if not shown.stack[-1].filename.startswith(locations.OURS):
            break
        shown.stack.pop()
    return "".join(shown.format())


def _notes_on(error: BaseException) -> str:
    if isinstance(error, Exception) and not isinstance(error, Error):
        with contextlib.suppress(BaseException):  # Nothing may keep the job from ending.
            return "".join(note() for note in notes)
    return ""


def _on_exit(error: SystemExit) -> None:
    global exit_status

    def report() -> None:
        frames = error.__traceback__ or _find_exit_frames()
        text = "".join(traceback.format_exception(type(error), error, frames))
        _say(f"exited with status {status}", text)

    status = _status_of(error)
    if status and _exit_waits:
        exit_status = status
    elif status and _armed():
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
    if isinstance(error, Error) and peer_status:
        return peer_status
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
        _exit_within(hold + _CLEANUP + _DRAIN + _ABORT, status)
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
        # A handler such as PETSc's may wait for the other ranks with the GIL, stopping the timer.
        _cleanup_watchdogs.extend(_exit_within(_CLEANUP + _GRACE, status))
        atexit._run_exitfuncs()
        _flush_files()
        time.sleep(max(0.0, earliest - time.monotonic()))
    finally:
        abort(status)


def _exit_within(seconds: float, status: int) -> list[object]:
    """Gives the watchdog. A process that can start no thread has to end without one."""
    try:
        return [_process.arm(seconds, b"", status)]
    except OSError:
        return []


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
