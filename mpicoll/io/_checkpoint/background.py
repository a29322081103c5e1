"""Saves that finish on a thread of their own."""

import atexit
import concurrent.futures.thread  # noqa: F401 - see _prepare_to_exit
import contextlib
import ctypes
import functools
import logging
import math
import os
import threading
import weakref
from collections.abc import Callable

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors, helper_threads, shutdown, unfinished
from mpicoll._runtime.handles import Handle, seconds


class _Outcome:
    """Logs a failure if it is about to be lost: nobody asked, and now nobody can."""

    error: Exception | None = None
    _is_logged = False

    def report(self) -> None:
        if (
            self in _unseen
            and not self._is_logged
            and not collective_errors.is_duplicate(self.error)
        ):
            self._is_logged = True
            logging.getLogger("mpicoll").error(
                "a save that nobody waited for failed: %s", self.error
            )


_unseen: set[_Outcome] = set()  # Failures that no ``wait`` has raised.


@functools.cache
def _prepare_to_exit() -> None:
    os.register_at_fork(after_in_child=_unseen.clear)
    shutdown.add(shutdown.Stage.EXIT_STATUS, _exit_with_failure)
    # These run last to first, so saves end before the thread pools of remote clients shut down.
    with contextlib.suppress(RuntimeError):  # Python is already exiting.
        getattr(threading, "_register_atexit", atexit.register)(unfinished.finish)


def _exit_with_failure() -> None:
    """Makes the status 1 if a checkpoint was lost and the program never learned of it.

    Python's exit handlers cannot set the status, and ``os._exit`` would skip the rest of them and
    MPI_Finalize. So C's ``exit`` is called again from its own list of handlers, and resumes it.
    """
    for outcome in list(_unseen):
        outcome.report()  # Now, before another rank's exit can end the job.
    if _unseen:
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)


class Saving(Handle):
    """The rest of a save. Closing ``owner``, the caller's communicator, waits for it."""

    def __init__(self, path: str, owner: object, finish: Callable[[], None]) -> None:
        self._path = path
        self._outcome = _Outcome()
        self._done = threading.Event()
        _prepare_to_exit()
        weakref.finalize(self, self._outcome.report)
        # Not a daemon, so a program that ends first still gets its checkpoint.
        thread = helper_threads.Thread(
            target=self._run, args=[finish], name="mpicoll save", daemon=False
        )
        unfinished.start(thread, owner)

    def _run(self, finish: Callable[[], None]) -> None:
        try:
            finish()
        except Exception as error:
            # Its frames would keep the snapshot and this handle alive.
            self._outcome.error = error.with_traceback(None)
            error.__cause__ = error.__context__ = None
            _unseen.add(self._outcome)
        finally:
            self._done.set()

    def done(self) -> bool:
        return self._done.is_set()

    def wait(self, timeout: float | None = None) -> None:
        limit = seconds(timeout, "wait")
        if not self._done.wait(None if math.isinf(limit) else min(limit, threading.TIMEOUT_MAX)):
            raise TimeoutError(f"the save to {self._path} is still running after {limit:g} s")
        if self._outcome.error:
            _unseen.discard(self._outcome)
            raise self._outcome.error

    def join(self) -> None:
        """Waits, and leaves a failure to be raised later."""
        self._done.wait()

    def raise_if_unseen(self) -> None:
        """Like ``wait``, but a failure that has been raised once is not raised again."""
        self.join()
        if self._outcome in _unseen:
            self.wait()


def finished(path: str, owner: object) -> Saving:
    """The handle of a save that could not be left to a thread, and has ended."""
    handle = Saving(path, owner, lambda: None)
    handle.wait()
    return handle


def is_possible(comm: Communicator | None, call: str) -> bool:
    """Whether every rank's MPI allows a second thread. Collective."""

    def has_threads() -> bool:
        from mpicoll._launch.mpi import MPI

        return MPI.Query_thread() == MPI.THREAD_MULTIPLE

    return comm is None or collective_errors.decide(comm, call, has_threads, all)
