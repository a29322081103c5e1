"""A call's work on the GPU as a list of steps, which serves again for arrays at the same addresses.

Steps see the caller's arrays through views that do not keep them alive. They go on the current
stream, and except for unusual ufuncs allocate nothing: scratch arrays are cut from one buffer,
which a communicator's programs share because they run one after another.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from mpicoll._base.arrays import Array, DType, bounds, cupy, on_device, same_elements
from mpicoll.strided._gpu import prepared

Pairs: TypeAlias = list[tuple[Array, Array]]  # Each is a destination and its source.

_ALIGNMENT = 256


class Program:
    def __init__(self, device: int, scratch: Any) -> None:
        """``scratch`` is a pointer to device memory, or None."""
        self.steps: list[Callable[[], object]] = []
        self.peers: set[int] = set()  # Whom its kernels wait for.
        self.scratch_bytes = 0
        self.has_run = self._ended = False
        self.reusable = True  # It depends on no values, only on where the arrays lie.
        self._device, self._scratch, self._used = device, scratch, 0

    @property
    def fits(self) -> bool:
        """If not, it has only measured the scratch memory that it needs, and must not run."""
        return self.scratch_bytes <= (self._scratch.mem.size if self._scratch else 0)

    def add(self, function: Callable[..., object], *arguments: Any) -> None:
        if not self._ended:
            self.steps.append(functools.partial(function, *arguments))

    def end(self) -> None:
        """Steps that are added from now on are left out."""
        self._ended = True

    def copy(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """One launch for all that keep their dtype. A pair is disjoint, or the same elements."""
        alike = []
        for dst, src in pairs:
            if not on_device(dst) or dst.dtype != src.dtype:
                self.add(_convert, dst, src)
            elif not same_elements(dst, src):
                alike.append((dst, src))
        if self.fits and not self._ended and (launch := prepared(alike)):
            self.steps.append(launch)

    def memory(self, nbytes: int) -> Any:
        """A pointer to scratch memory, which is this program's until the end of the scope."""
        address = (self._scratch.ptr if self._scratch else _ALIGNMENT) + self._used
        self._used += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        self.scratch_bytes = max(self.scratch_bytes, self._used)
        return _pointer(address, nbytes, self._device)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: bool) -> Array:
        if not device:
            return np.empty(shape, dtype)
        return cupy().ndarray(shape, dtype, self.memory(math.prod(shape) * dtype.itemsize))

    def empty_like(self, array: Array) -> Array:
        return self.empty(array.shape, array.dtype, on_device(array))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Later steps may reuse the scratch memory that is taken in the block."""
        used = self._used
        yield
        self._used = used


def borrowed(address: int, shape: tuple[int, ...], dtype: DType, device: int) -> Array:
    """A contiguous array in memory that it does not own."""
    nbytes = math.prod(shape) * dtype.itemsize
    return cupy().ndarray(shape, dtype, _pointer(address, nbytes, device))


def weak_view(array: Array) -> Array:
    """A view that does not keep a device array's memory alive."""
    if not on_device(array):
        return array
    address, device = array.data.ptr, array.data.device_id
    if not array.nbytes:
        return borrowed(address, array.shape, array.dtype, device)
    low, high = bounds(array)
    memory = _pointer(low, high - low, device) + (address - low)
    return cupy().ndarray(array.shape, array.dtype, memory, array.strides)


def _pointer(address: int, nbytes: int, device: int) -> Any:
    cuda = cupy().cuda
    return cuda.MemoryPointer(cuda.UnownedMemory(address, nbytes, None, device), 0)


def _convert(into: Array, array: Array) -> None:
    with np.errstate(all="ignore"):
        into[...] = array
