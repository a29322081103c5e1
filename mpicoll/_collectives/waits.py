"""The one wait loop, and the handles that run it for calls in a queue."""

import threading
import time
from collections.abc import Callable
from typing import Any

from mpicoll._collectives.call import QUEUED, Call
from mpicoll._collectives.queue import Queue, Task, advance_all
from mpicoll._control.channel import Group, waiting_in
from mpicoll._control.stalls import Watch
from mpicoll._runtime.handles import Handle, seconds
from mpicoll._runtime.pacing import pause
from mpicoll._transport.steps import Waiting
from mpicoll.errors import Error


class Wait:
    """What a thread does between two polls of a call.

    The deadline runs from its creation, and anew whenever data has moved.
    """

    def __init__(self, group: Group, call: Call, timeout: float | None) -> None:
        self._group, self._name = group, call.name
        self._watch = Watch(group, call.name, call.number, timeout, call.raised)
        self._waiting, self._since = QUEUED, 0.0

    def check(self, waiting: Waiting) -> float:
        """Raises if the call cannot finish, and otherwise tells how long it has stood still."""
        now = time.monotonic()
        if waiting is not self._waiting:
            self._waiting, self._since = waiting, now
            if waiting.moving:
                self._watch.began = now
        self._watch.check(waiting, now)
        return now - self._since

    def pause(self, waiting: Waiting) -> None:
        thread = threading.get_ident()
        waiting_in[thread] = self._name
        idle = self.check(waiting)
        # A rank that waits on shared memory must still drive MPI, for the program's own transfers.
        self._group.channel.comm.Iprobe()
        pause(idle, waiting.moving)

    @staticmethod
    def end() -> None:
        waiting_in.pop(threading.get_ident(), None)


class TaskHandle(Handle):
    def __init__(
        self, task: Task, queue: Queue, group: Group, fail: Callable[[BaseException], None]
    ) -> None:
        self.task, self._queue, self._group, self._fail = task, queue, group, fail
        # The task that this one was last held up by, whether that counts as waiting, and the wait.
        self._held: tuple[Task, bool, Wait] | None = None

    def done(self) -> bool:
        # A program may look for a message now and then for as long as it runs. That is no wait.
        return self._poll(Wait.check, timed=self.task.call.name != "recv")

    def _awaited(self) -> bool:
        return self._poll(Wait.check)

    def wait(self, timeout: float | None = None) -> Any:
        task = self.task
        deadline = time.monotonic() + seconds(timeout, "wait")
        try:
            while not self._poll(Wait.pause):
                if time.monotonic() >= deadline:
                    raise TimeoutError(
                        f"{task.call.name} has not finished in {timeout:g} s. It is still running, "
                        "and can be waited for again."
                    )
        finally:
            Wait.end()
        if task.error is not None:
            raise task.error
        return task.result

    def __repr__(self) -> str:
        state = "done" if self.task.finished else "running"
        return f"<mpicoll.Handle of {self.task.call.name}, {state}>"

    def _poll(self, between: Callable[[Wait, Waiting], object], timed: bool = True) -> bool:
        if not self.task.finished:
            advance_all()
        if not self.task.finished:
            blocker = self._queue.blocker(self.task)
            if self._held is None or self._held[:2] != (blocker, timed):
                timeout = self.task.call.timeout if timed else None
                self._held = blocker, timed, Wait(self._group, blocker.call, timeout)
            try:
                between(self._held[2], blocker.waiting)
            except Error as error:
                self._fail(error)
        return self.task.finished
