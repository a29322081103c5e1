"""Runs a communicator's call on the GPU of its arrays, and on the caller's stream there."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from mpicoll._base.arrays import cupy
from mpicoll._gpu import streams
from mpicoll._transport.steps import Steps

_DLPACK_CUDA = (2, 13)
_PER_THREAD = 2  # cudaStreamPerThread


class Call(Protocol):
    name: str
    arguments: Mapping[str, Any]
    number: int | None  # Only collectives have one.
    place: Any  # Only queued calls have one.
    on_device: bool


def placed(call: Call, operation: Callable[..., Steps[Any]], bound: int | None) -> Steps[Any]:
    """The operation's steps. ``bound`` is the communicator's GPU, once it has one."""
    gpus = _gpus(call.arguments)
    if gpus:
        _check(call, gpus, bound)
    elif bound is None and (call.place is None or not _has_gpu()):
        return operation(call, **call.arguments)
    call.on_device = bool(gpus) or bound is not None
    return _on_gpu(call, _holding(call, operation, bool(gpus)), next(iter(gpus), bound))


def _holding(call: Call, operation: Callable[..., Steps[Any]], hold: bool) -> Steps[Any]:
    result = yield from operation(call, **call.arguments)
    if hold:
        streams.outlive(call.arguments)
    return result


def _on_gpu(call: Call, steps: Steps[Any], device: int | None) -> Steps[Any]:
    cuda = cupy().cuda
    current = cuda.runtime.getDevice()
    device = current if device is None else device
    if call.place is None and device == current:
        return (yield from steps)
    stream = cuda.get_current_stream(device)
    if stream.ptr == _PER_THREAD:
        stream = cuda.Stream.null  # It is ordered with that stream, and the same on every thread.

    def there() -> contextlib.AbstractContextManager[None]:
        """A call on host arrays must not wake the GPU."""
        return streams.using(device, stream) if call.on_device else contextlib.nullcontext()

    try:
        while True:
            with there():
                waiting = next(steps)
            yield waiting
    except StopIteration as stop:
        return stop.value
    except GeneratorExit:
        with there():
            steps.close()
        raise


def _gpus(arguments: Mapping[str, Any]) -> dict[int, str]:
    """The devices that the call's arrays are on, each with the name of one of them."""
    found = {}
    for name in ("x", "y", "out"):
        given = arguments.get(name)
        if given is None or type(given) is np.ndarray:
            continue
        for key, array in given.items() if isinstance(given, Mapping) else [(None, given)]:
            if (device := _gpu_of(array)) is not None and device not in found:
                found[device] = name if array is given else f"{name}[{key!r}]"
    return found


def _gpu_of(array: Any) -> int | None:
    """Leaves it to the operation to say what is wrong with an argument."""
    if type(array) is getattr(sys.modules.get("cupy"), "ndarray", None):
        return int(array.data.device_id)  # Its DLPack method would ask the driver.
    try:
        if hasattr(array, "__dlpack_device__"):
            kind, device = array.__dlpack_device__()
            return int(device) if kind in _DLPACK_CUDA else None
        if hasattr(array, "__cuda_array_interface__"):
            return int(cupy().asarray(array).device.id)
    except Exception:
        pass
    return None


def _has_gpu() -> bool:
    try:
        return bool(sys.modules["cupy"].cuda.runtime.getDeviceCount())
    except (KeyError, AttributeError, RuntimeError):
        return False


def _check(call: Call, gpus: dict[int, str], bound: int | None) -> None:
    (device, name), *others = gpus.items()
    if others:
        raise ValueError(
            f"{call.name}: {name} is on device {device} and {others[0][1]} on device "
            f"{others[0][0]}; the arrays of one call must be on one GPU"
        )
    if call.number is not None and bound not in (None, device):
        raise ValueError(
            f"{call.name}: {name} is on device {device}, but this communicator has been using "
            f"device {bound}; move the array, or give that GPU a communicator from comm.split(0)"
        )
    op = call.arguments.get("op")
    if isinstance(op, np.ufunc) and not hasattr(cupy(), op.__name__):
        raise TypeError(f"{call.name}: CuPy has no {op.__name__}, so it cannot be op on a GPU")
