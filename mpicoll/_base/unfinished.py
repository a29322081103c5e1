"""Threads whose work must end before their communicator closes, or MPI does."""

import threading
import weakref

from mpicoll._base import shutdown

_owners: weakref.WeakKeyDictionary[threading.Thread, object] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def start(thread: threading.Thread, owner: object) -> None:
    with _lock:
        thread.start()
        _owners[thread] = owner
    shutdown.add(shutdown.Stage.SAVES, finish)


def finish(owner: object = None) -> None:
    """Waits for the threads of one communicator, or for all."""
    if not _owners:
        return
    with _lock:
        threads = [thread for thread, its in _owners.items() if owner is None or its is owner]
    for thread in threads:
        thread.join()
