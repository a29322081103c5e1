"""Saves that finish on a thread of their own."""

from __future__ import annotations

import logging
import math
import threading
import weakref
from collections.abc import Callable

from mpicoll._runtime.handles import Handle, seconds

_running: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_lock = threading.Lock()


def wait_for_earlier() -> None:
    """Saves finish in the order of their calls, and only one snapshot is held at a time."""
    with _lock:
        threads = list(_running)
    for thread in threads:
        thread.join()


class _Outcome:
    """Logs a failure if it is about to be lost: nobody asked, and now nobody can."""

    error: Exception | None = None
    seen = False

    def report(self) -> None:
        if self.error and not self.seen and not getattr(self.error, "_echo", False):
            logging.getLogger("mpicoll").error(
                "a save that nobody waited for failed: %s", self.error
            )


class Saving(Handle):
    """The rest of a save."""

    def __init__(self, path: str, finish: Callable[[], None]) -> None:
        self._path = path
        self._outcome = _Outcome()
        self._done = threading.Event()
        weakref.finalize(self, self._outcome.report)
        # Not a daemon, so a program that ends first still gets its checkpoint.
        thread = threading.Thread(
            target=self._run, args=[finish], name="mpicoll save", daemon=False
        )
        with _lock:
            thread.start()
            _running.add(thread)

    def _run(self, finish: Callable[[], None]) -> None:
        try:
            finish()
        except Exception as error:
            # Its frames would keep the snapshot and this handle alive.
            self._outcome.error = error.with_traceback(None)
            error.__cause__ = error.__context__ = None
        finally:
            self._done.set()

    def done(self) -> bool:
        return self._done.is_set()

    def wait(self, timeout: float | None = None) -> None:
        limit = seconds(timeout, "wait")
        if not self._done.wait(None if math.isinf(limit) else min(limit, threading.TIMEOUT_MAX)):
            raise TimeoutError(f"the save to {self._path} is still running after {limit:g} s")
        if self._outcome.error:
            self._outcome.seen = True
            raise self._outcome.error
