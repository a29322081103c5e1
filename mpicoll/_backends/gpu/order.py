"""One order for the calls that share a GPU's scratch memory, or that use NCCL on it.

NCCL may deadlock unless every GPU runs the kernels of all communicators in the same order. So a
call launches only while all its ranks hold the turn of their GPUs, and its kernels follow those of
the call that held it before. That is two-phase locking, which puts all calls in one order. Ranks
that cannot all get the turn give it back and ask again, and the lowest id goes first.

A call holds the turn without asking if no other can want it: its communicator is the only one on
the GPU, or its process makes one call at a time. A communicator that comes later waits for it.

A plan's call hears only from neighbours, so it cannot know its place in that order. It takes the
turn before it greets them, and other communicators get it only once its kernels have ended.

Neither of these can give the turn back, so a call that they keep waiting for long goes round NCCL.
"""

import enum
import threading
import time
from threading import get_ident
from typing import Any

from mpicoll._base import devices, pacing
from mpicoll._base.arrays import cupy
from mpicoll._core import engine
from mpicoll._schedule.turn import Turn

# Seconds before a call goes round. A plan's gets the same bits that way, but a sum may not.
PATIENCE, PLANS_PATIENCE = 5.0, 0.05


class Outcome(enum.IntEnum):
    HELD, NOT_YET, GO_ROUND, FAILED = range(4)


class LaunchOrder:
    """Communicators are named by their ids, which are the same on all ranks."""

    def __init__(self) -> None:
        self.users: dict[int, engine.Context] = {}
        self._lock = threading.Lock()
        self._asking: set[int] = set()
        self._holder: int | None = None
        self._plan_of: int | None = None  # Whose plan holds the turn, or may still be on the GPU.
        self._threads, self._one_caller = 0, False
        # The stream and the thread of the latest call, and an event behind its kernels.
        self.latest: tuple[Any, int, Any] | None = None

    def is_held_unasked(self, comm: int, idle: bool) -> bool:
        """``idle`` says that the call blocks, and that its process has no started collectives."""
        if len(self.users) > 1:
            if (count := threading.active_count()) != self._threads:
                callers = [t for t in threading.enumerate() if not t.name.startswith("mpicoll-")]
                self._threads, self._one_caller = count, len(callers) == 1
            if not (idle and self._one_caller and self._holder is None):
                return False
        return self._plan_of in (None, comm) or self._plan_has_ended()

    def acquire(self, turn: Turn, comm: int, own: Outcome | None = None) -> Outcome:
        """Collective. A rank that has failed, or will launch nothing, gives its ``own`` outcome."""
        began = time.monotonic()
        while True:
            waited = time.monotonic() - began
            asked = self._ask(turn, comm, waited) if own is None else own
            worst = Outcome(turn.comm.allreduce(int(asked), "max"))
            if worst != Outcome.HELD:
                self.release(comm, asks_again=worst == Outcome.NOT_YET)
            if worst != Outcome.NOT_YET:
                return worst
            pacing.pause(waited)

    def claim(self, comm: int) -> bool:
        """For a plan's call: takes the turn, if it is free."""
        with self._lock:
            if self._is_free(comm):
                self._holder = self._plan_of = comm
            return self._holder == comm

    def await_claim(self, turn: Turn, comm: int) -> bool:
        """Gives False if the call has to go round."""
        end = time.monotonic() + PLANS_PATIENCE

        def is_decided() -> bool:
            return self.claim(comm) or (time.monotonic() > end and self._may_never_come(turn, comm))

        turn.until(is_decided, [turn.rank])
        return self._holder == comm

    def _ask(self, turn: Turn, comm: int, waited: float) -> Outcome:
        with self._lock:
            self._asking.add(comm)
            if comm == min(self._asking) and self._is_free(comm):
                self._holder = comm
                return Outcome.HELD
        gives_up = waited > PATIENCE and self._may_never_come(turn, comm)
        return Outcome.GO_ROUND if gives_up else Outcome.NOT_YET

    def _is_free(self, comm: int) -> bool:
        if self._holder is not None or (len(self.users) > 1 and self._is_promised(comm)):
            return False
        return self._plan_of in (None, comm) or self._plan_has_ended()

    def _is_promised(self, comm: int) -> bool:
        """Whether a call of another communicator holds the turn without having asked."""
        return any(user.promised for id, user in list(self.users.items()) if id != comm)

    def _plan_has_ended(self) -> bool:
        if self.latest is None or devices.reached(self.latest[2]):
            self._plan_of = None
        return self._plan_of is None

    def _may_never_come(self, turn: Turn, comm: int) -> bool:
        """Whether the call that is in the way may be waiting for this one, on another rank.

        A plan's cannot be if it has returned before this one was made.
        """
        by_plan = self._plan_of is not None and (self._holder == self._plan_of or turn.call.started)
        return by_plan or self._is_promised(comm)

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
