"""Device and pinned memory. As in CuPy's pool, a freed block is reused at once on its stream."""

import bisect
import collections
import ctypes
import threading

import numpy as np

from cupy import _machine, _streams

_UNIT = 512
_POISON = 0xCD
_lock = threading.RLock()
_starts = []
_regions = {}  # start -> (size, device or None if pinned, what keeps the memory mapped)
_free = collections.defaultdict(list)


class OutOfMemoryError(MemoryError):
    pass


def register(start, size, device, keep):
    with _lock:
        bisect.insort(_starts, start)
        _regions[start] = size, device, keep


def unregister(start):
    with _lock:
        _starts.remove(start)
        return _regions.pop(start)[2]


def place(pointer, size):
    """The device that holds these bytes, "pinned" or "host". They must lie in one allocation."""
    with _lock:
        at = bisect.bisect_right(_starts, pointer)
        if at:
            start = _starts[at - 1]
            length, device, _ = _regions[start]
            if pointer < start + length:
                if pointer + size > start + length:
                    raise _machine.CUDARuntimeError(1)
                return "pinned" if device is None else device
    return "host"


def raw(pointer, size):
    """These bytes as a NumPy array that, like a kernel, keeps nothing alive."""
    if not size:
        return np.empty(0, np.uint8)
    return np.frombuffer((ctypes.c_char * size).from_address(pointer), np.uint8)


class _Block:
    def __init__(self, size, device, stream):
        self.size = -(-size // _UNIT) * _UNIT
        self.device_id, self.ptr = device, 0
        self._shelf = _free[self.size, device, stream]
        if not size:
            return
        try:
            self.ptr = self._shelf.pop()
        except IndexError:
            if self.size > 1 << 34:
                raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes") from None
            store = np.full(self.size + _UNIT, _POISON, np.uint8)
            self.ptr = -(-store.ctypes.data // _UNIT) * _UNIT
            register(self.ptr, self.size, device, store)

    def __del__(self):
        if self.ptr:
            self._shelf.append(self.ptr)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner
        self.device_id = place(ptr, size) if device_id < 0 else device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        assert mem.ptr != 0 or offset == 0
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    @property
    def device(self):
        return _machine.Device(self.device_id)


def alloc(size):
    return MemoryPointer(_Block(size, _machine.get_device(), _streams.get_current_stream().ptr), 0)


def alloc_pinned_memory(size):
    """The buffer is as large as the pool's block, which may be larger than was asked."""
    _machine.visible()
    block = _Block(size and 1 << (size - 1).bit_length(), None, None)
    pointer = (ctypes.c_byte * block.size).from_address(block.ptr)
    pointer.mem, pointer.ptr = block, block.ptr
    return pointer
