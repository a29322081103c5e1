"""Calls that have been started, and the thread that moves them on while the caller computes."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from mpicoll._collectives.call import QUEUED, Call, Settled
from mpicoll._control.channel import threaded
from mpicoll._runtime.pacing import pause
from mpicoll._transport.steps import Steps, Waiting

_BACKGROUND_NAP = 5e-4  # Seconds, while no data moves or the caller is doing the work itself.
_STALLED = 0.1


class Task:
    def __init__(self, call: Call, steps: Steps[Any]) -> None:
        self.call, self._steps = call, steps
        self.waiting: Waiting = QUEUED
        self.finished = False
        self.result: Any = None
        self.error: BaseException | None = None

    def step(self) -> None:
        """Raises only errors that leave the ranks out of step."""
        try:
            self.waiting = next(self._steps)
        except StopIteration as stop:
            self.result, self.finished = stop.value, True
        except Settled as settled:
            self.error, self.finished = settled.error, True

    def stop(self) -> None:
        self._steps.close()

    def fail(self, error: BaseException) -> None:
        self.error, self.finished = error, True


class Queue:
    """One communicator's tasks. Collectives run one at a time, and messages side by side."""

    def __init__(self, release: Callable[[], None], fail: Callable[[BaseException], None]) -> None:
        self.collectives: deque[Task] = deque()
        self.messages: list[Task] = []
        self.lock = threading.RLock()
        self._release, self._fail = release, fail

    def add(self, task: Task) -> None:
        with self.lock:
            (self.messages if task.call.number is None else self.collectives).append(task)
            _busy[self] = None

    def blocker(self, task: Task) -> Task:
        """The task that has to advance before this one can."""
        with contextlib.suppress(IndexError):
            return task if task.call.number is None else self.collectives[0]
        return task

    def advance(self) -> None:
        if not self.lock.acquire(blocking=False):
            return
        try:
            while self.collectives:
                self.collectives[0].step()
                if not self.collectives[0].finished:
                    break
                self.collectives.popleft()
                self._release()
            for task in self.messages:
                task.step()
            self.messages[:] = [task for task in self.messages if not task.finished]
            if not self.collectives and not self.messages:
                _busy.pop(self, None)
        except BaseException as error:
            self._fail(error)
            if not isinstance(error, Exception):
                raise
        finally:
            self.lock.release()

    def stop(self) -> list[Task]:
        """Empties the queue, and gives the tasks that it broke off, which have still to fail."""
        with self.lock:
            stopped = [task for task in self.tasks() if not task.finished]
            for task in stopped:
                task.stop()
            self.collectives.clear()
            self.messages.clear()
            _busy.pop(self, None)
            return stopped

    def tasks(self) -> list[Task]:
        with self.lock:
            return [*self.collectives, *self.messages]


_busy: dict[Queue, None] = {}
_wake = threading.Event()
_worker: threading.Thread | None = None
# When a caller last advanced the queues. The worker would only compete with it for the GIL.
_attended = 0.0


def advance_all() -> None:
    """Every wait calls this, so that no started call depends on the worker."""
    global _attended
    if _busy:
        _attended = time.monotonic()
        for queue in list(_busy):
            queue.advance()


def wake_worker() -> None:
    global _worker
    if _worker is None and threaded():
        _worker = threading.Thread(target=_work, name="mpicoll-progress", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python may be shutting down.
            _worker.start()
    _wake.set()


def _work() -> None:
    seen: list[Waiting] = []
    changed = 0.0
    while _wake.wait():
        _wake.clear()
        while queues := list(_busy):
            now = time.monotonic()
            if now - _attended > _BACKGROUND_NAP:
                for queue in queues:
                    queue.advance()
                moving = [t.waiting for q in queues for t in q.tasks() if t.waiting.moving]
                if list(map(id, moving)) != list(map(id, seen)):
                    seen, changed = moving, now
                if moving and now - changed < _STALLED:
                    pause(0)
                    continue
            time.sleep(_BACKGROUND_NAP)


def forget_all() -> None:
    _busy.clear()
