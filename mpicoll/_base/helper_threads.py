"""Threads of mpicoll's own that may call MPI, which must be known as such."""

import _thread
import threading
from collections.abc import Callable

from mpicoll._core import engine

unlisted: dict[int, int] = {}  # The kernel's id of each thread from `start_unlisted`, by Python's.


class Thread(threading.Thread):
    def run(self) -> None:
        engine.mark_helper_thread()
        super().run()


def start_unlisted(target: Callable[[], object]) -> Callable[[], None]:
    """Starts a daemon that ``threading`` does not list, and gives a function that joins it.

    Programs wait until ``threading.active_count()`` is 1, or join all that they can enumerate.
    ``target`` must not log or ask for ``threading.current_thread()``, which would list it.
    """
    started, ended = threading.Event(), threading.Event()

    def run() -> None:
        engine.mark_helper_thread()
        engine.name_thread()
        unlisted[threading.get_ident()] = threading.get_native_id()
        started.set()
        try:
            target()
        finally:
            del unlisted[threading.get_ident()]
            ended.set()

    def join() -> None:
        ended.wait()

    _thread.start_new_thread(run, ())
    started.wait()
    return join
