"""One order for the calls that share a GPU's scratch memory, or that use NCCL on it.

NCCL may deadlock unless every GPU runs the kernels of all communicators in the same order. So a
call launches only while all its ranks hold the turn of their GPUs, and its kernels follow those of
the call that held it before. That is two-phase locking, which puts all calls in one order. Ranks
that cannot all get the turn give it back and ask again, and the lowest id goes first.

A process that can make only one call at a time holds the turn without asking.
"""

import threading
import time
from threading import get_ident
from typing import Any

from mpicoll._base.arrays import cupy
from mpicoll._schedule.turn import Turn

_READY, _NOT_ITS_TURN, _FAILED = range(3)
_RETRY_SECONDS = 1e-3


class LaunchOrder:
    """Communicators are named by their ids, which are the same on all ranks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asking: set[int] = set()
        self._holder: int | None = None
        self._threads, self._one_caller = 0, False
        # The stream and the thread of the latest call, and an event behind its kernels.
        self.latest: tuple[Any, int, Any] | None = None

    def has_one_caller(self) -> bool:
        """Whether the program has no other thread, which could want the turn meanwhile."""
        if (count := threading.active_count()) != self._threads:
            callers = [t for t in threading.enumerate() if not t.name.startswith("mpicoll-")]
            self._threads, self._one_caller = count, len(callers) == 1
        return self._one_caller

    def acquire(self, turn: Turn, comm: int, failed: bool = False) -> bool:
        """Collective. Gives True once all ranks hold the turn, or False if any has ``failed``."""
        while True:
            with self._lock:
                self._asking.add(comm)
                if self._holder is None and comm == min(self._asking):
                    self._holder = comm
                own = _FAILED if failed else _READY if self._holder == comm else _NOT_ITS_TURN
            if (worst := turn.comm.allreduce(own, "max")) == _READY:
                return True
            self.release(comm, asks_again=worst != _FAILED)
            if worst == _FAILED:
                return False
            time.sleep(_RETRY_SECONDS)

    def follow(self, stream: Any) -> None:
        """For the holder of the turn: orders the stream behind all earlier calls."""
        if self.latest:
            earlier, thread, event = self.latest
            if earlier is not stream or thread != get_ident():  # A default stream may be its own.
                stream.wait_event(event)

    def release(self, comm: int, asks_again: bool = False) -> None:
        with self._lock:
            if not asks_again:
                self._asking.discard(comm)
            if self._holder == comm:
                self._holder = None


_orders: dict[int, LaunchOrder] = {}


def of_current_gpu() -> LaunchOrder:
    """That of all the communicators that use NCCL on it."""
    return _orders.setdefault(cupy().cuda.runtime.getDevice(), LaunchOrder())
