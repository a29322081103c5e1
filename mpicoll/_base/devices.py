"""The GPU and the stream that a call belongs to, for whichever thread carries it out."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mpicoll._base.arrays import Array, as_array, cupy, on_device

_PER_THREAD = 2  # cudaStreamPerThread


class Captured(NamedTuple):
    device: int
    stream: Any
    arrays: list[list[Array]]  # Of each argument, in the caller's order.

    def current(self) -> contextlib.AbstractContextManager[None]:
        return using(self.device, self.stream)


def capture(*arguments: Any) -> Captured | None:
    """The GPU of these arguments, or else the current one if the program uses any."""
    if not arguments and ("cupy" not in sys.modules or not _has_gpu()):
        return None
    values = [given.values() if isinstance(given, Mapping) else [given] for given in arguments]
    arrays = [[as_array(value, "") for value in each] for each in values]
    gpus = [array.data.device_id for each in arrays for array in each if on_device(array)]
    return on(gpus[0] if gpus else cupy().cuda.runtime.getDevice())._replace(arrays=arrays)


def on(device: int) -> Captured:
    """This device, and its current stream."""
    cuda = cupy().cuda
    stream = cuda.get_current_stream(device)
    if stream.ptr == _PER_THREAD:
        stream = cuda.Stream.null  # It is ordered with that stream, and the same on every thread.
    return Captured(device, stream, [])


def check_one(call: str, gpus: Mapping[int, str]) -> None:
    """``gpus`` has the name of an array on each device."""
    (device, name), *others = gpus.items()
    if others:
        raise ValueError(
            f"{call}: {name} is on device {device} and {others[0][1]} on device {others[0][0]}; "
            "the arrays of one call must be on one GPU"
        )


class _Thread(threading.local):
    is_ours = False  # Then it has no device to go back to.


this_thread = _Thread()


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
        if device_before != device and not this_thread.is_ours:
            cuda.runtime.setDevice(device_before)


def _has_gpu() -> bool:
    try:
        return bool(sys.modules["cupy"].cuda.runtime.getDeviceCount())
    except (AttributeError, RuntimeError):
        return False
