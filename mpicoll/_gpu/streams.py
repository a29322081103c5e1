"""Waits for a stream without blocking, and keeps arrays alive while a stream uses them."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mpicoll._base.arrays import cupy
from mpicoll._transport.steps import Steps, Waiting

_NOT_READY = 600  # cudaErrorNotReady

_held: list[tuple[Any, object]] = []
_lock = threading.Lock()


@contextlib.contextmanager
def using(device: int, stream: Any) -> Iterator[None]:
    """Makes the device and the stream current. CuPy's own ``with`` blocks would each do harm.

    Leaving a stream's block forgets one that the caller chose with ``use()``. Leaving a device's on
    one of mpicoll's threads selects device 0, which gives every rank of the node a context there.
    """
    cuda = cupy().cuda
    device_before, stream_before = cuda.runtime.getDevice(), cuda.get_current_stream(device)
    cuda.runtime.setDevice(device)
    stream.use()
    try:
        yield
    finally:
        stream_before.use()
        if device_before != device and not threading.current_thread().name.startswith("mpicoll-"):
            cuda.runtime.setDevice(device_before)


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
    event: Any, buffers: object, peers: Sequence[int], check: Callable[[], object] = bool
) -> Steps[None]:
    """Polls the event and ``check``. If the wait is given up, ``buffers`` outlive the event."""
    waiting = Waiting(peers)
    try:
        while not reached(event):
            check()
            yield waiting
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
