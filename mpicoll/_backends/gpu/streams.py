"""Waits for a stream without blocking, and watches over work that the host has left behind."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mpicoll._backends.gpu.transport import Host
from mpicoll._base import clock, devices, shutdown
from mpicoll._base.arrays import cupy

_PERIOD = 0.01  # Seconds between the watchdog's looks.


def until(host: Host, event: Any, peers: Sequence[int], check: Callable[[], object] = bool) -> None:
    """Polls the event and ``check``, under the call's deadline."""

    def ready() -> bool:
        if not (done := devices.reached(event)):
            check()
        return done

    host.turn.until(ready, peers)


class Pending:
    """Work that finishes in the order in which it was queued, and the buffers that it uses.

    CuPy hands a freed block out again at once, on the stream that allocated it, whichever other
    stream is still using it. So buffers are kept here until the watchdog sees their event pass.
    """

    def __init__(self, device: int, events: int = 0) -> None:
        self.device = device
        # Each has its event, when it was queued, what it is about, and its buffers.
        self._entries: collections.deque[tuple[Any, float, Any, object]] = collections.deque()
        self._spare = [cupy().cuda.Event(disable_timing=True) for _ in range(events)]
        self._moved, self._lock = 0.0, threading.RLock()

    @property
    def busy(self) -> bool:
        return bool(self._entries)

    def add(self, stream: Any, buffers: object, about: Any = None) -> Any:
        """Gives an event behind the stream's work so far. Its GPU must be the current one."""
        if not self._spare:
            self.release()
        event = self._spare.pop() if self._spare else cupy().cuda.Event(disable_timing=True)
        event.record(stream)
        self._entries.append((event, clock.now(), about, buffers))
        if self not in _watchdog.watched:
            _watchdog.watch(self)
        return event

    def release(self) -> tuple[Any, float] | None:
        """Lets go of what has finished. Gives what the oldest of the rest is about, and its age."""
        with self._lock:
            while self._entries and devices.reached(self._entries[0][0]):
                self._spare.append(self._entries.popleft()[0])
                self._moved = clock.now()
            if not self._entries:
                return None
            _, queued, about, _ = self._entries[0]
            return about, clock.now() - max(queued, self._moved)

    def look(self) -> bool:
        """The watchdog's visit. Gives whether there is reason for another."""
        try:
            return self.release() is not None
        except RuntimeError:  # The GPU is lost, which the program's own next call will hear.
            return False


_by_stream: dict[Hashable, Pending] = {}


def hold(buffers: object) -> None:
    """Keeps ``buffers`` for the work queued so far on the current stream."""
    cuda = cupy().cuda
    device, stream = cuda.runtime.getDevice(), cuda.get_current_stream()
    key = device, stream.ptr, stream.ptr <= devices.PER_THREAD and threading.get_ident()
    pending = _by_stream.setdefault(key, Pending(device))
    pending.release()
    pending.add(stream, buffers)


def outlive(arrays: object) -> None:
    """The same for device arrays. In a graph they are the caller's to keep.

    The legacy stream needs no help, since the streams that CuPy makes by default wait for it.
    """
    stream = cupy().cuda.get_current_stream()
    if stream.ptr > devices.LEGACY and not devices.capturing(stream):
        hold(arrays)


class _Watchdog:
    """One thread, which sleeps while nothing is pending."""

    def __init__(self) -> None:
        self.watched: set[Pending] = set()
        self._thread = threading.Thread(target=self._work, name="mpicoll-gpu", daemon=True)
        self._changed, self._stopping = threading.Condition(), False
        shutdown.add(shutdown.Stage.SERVICES, self._stop)

    def watch(self, pending: Pending) -> None:
        with self._changed:
            self.watched.add(pending)
            self._changed.notify()
            if not (self._thread.ident or self._stopping):
                with contextlib.suppress(RuntimeError):  # Python is exiting.
                    self._thread.start()

    def _work(self) -> None:
        devices.adopt_thread()
        while not self._stopping:
            time.sleep(_PERIOD)
            with self._changed:
                self._changed.wait_for(lambda: self.watched or self._stopping)
                # What is added from now on is watched anew, however the look at it ends.
                visits, self.watched = self.watched, set()
            self._visit(visits)

    def _visit(self, visits: set[Pending]) -> None:
        while visits:
            pending = visits.pop()
            cupy().cuda.runtime.setDevice(pending.device)
            if pending.look():
                self.watch(pending)
            else:
                for key in [key for key, each in list(_by_stream.items()) if each is pending]:
                    del _by_stream[key]

    def _stop(self) -> None:
        """CUDA must not be called while the process exits."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        if self._thread.ident:
            self._thread.join(1)


_watchdog = _Watchdog()
