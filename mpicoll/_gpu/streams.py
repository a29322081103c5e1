"""Waits for a stream without blocking, and keeps arrays alive while a stream uses them."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from mpicoll._base.arrays import cupy
from mpicoll._gpu.transport import Host

_NOT_READY = 600  # cudaErrorNotReady

_held: list[tuple[Any, object]] = []
_lock = threading.Lock()


def mark(stream: Any = None) -> Any:
    """An event that follows all the work queued so far on the stream, or on the current one."""
    event = cupy().cuda.Event(disable_timing=True)
    event.record(stream)
    return event


def reached(event: Any) -> bool:
    """Raises if a kernel has crashed, where ``event.done`` would only stay false for ever."""
    runtime = cupy().cuda.runtime
    status = runtime.eventQuery(event.ptr)
    if status not in (0, _NOT_READY):
        raise runtime.CUDARuntimeError(status)
    return not status


def until(
    host: Host,
    event: Any,
    buffers: object,
    peers: Sequence[int],
    check: Callable[[], object] = bool,
) -> None:
    """Polls the event and ``check``. If the wait is given up, ``buffers`` outlive the event."""

    def ready() -> bool:
        if not (done := reached(event)):
            check()
        return done

    try:
        host.until(ready, peers)
    except BaseException:
        hold(event, buffers)
        raise


def hold(event: Any, buffers: object) -> None:
    """Keeps ``buffers`` until a later call finds that the event has passed.

    CuPy hands a freed block out again at once, on the stream that allocated it, whichever other
    stream is still using it.
    """
    release()
    with _lock:
        _held.append((event, buffers))


def release() -> None:
    """Lets go of the buffers that are no longer in use."""
    with _lock:
        while _held and _held[0][0].done:
            del _held[0]


def outlive(buffers: object, stream: Any = None) -> None:
    """Keeps ``buffers`` for the work queued so far on the stream, or on the current one.

    The null stream needs no help, since the streams that CuPy makes by default wait for it.
    """
    stream = stream or cupy().cuda.get_current_stream()
    if stream.ptr:
        hold(mark(stream), buffers)
    elif _held:
        release()
