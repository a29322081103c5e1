"""cupy.cuda.runtime. What `malloc` gives is a memfd, which peers map to imitate CUDA IPC."""

import mmap
import os
import struct

import numpy as np

from cupy import _machine, _memory, _streams
from cupy._machine import CUDARuntimeError

getDevice = _machine.get_device
setDevice = _machine.set_device
memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice, memcpyDefault = 1, 2, 3, 4

_HANDLE = struct.Struct("4q32x")
_exportable = {}  # pointer -> (descriptor, size, GPU)
_opened = set()


def getDeviceCount():
    return len(_machine.visible())


def runtimeGetVersion():
    return 13000


def driverGetVersion():
    return 13000


def deviceGetPCIBusId(device):
    return _machine.Device(device).pci_bus_id


def getDeviceProperties(device):
    """CuPy reads the UUID as a C string: it ends at a zero byte, or runs on into the next field."""
    uuid = (_machine.uuid(_machine.gpu_of(device)) + b"\x7f").partition(b"\0")[0]
    return {"name": b"Double", "uuid": uuid, "totalGlobalMem": 1 << 34, "major": 9, "minor": 0}


def deviceSynchronize():
    _streams.synchronize_device(getDevice())


def eventQuery(event):
    """The raw status: 0 when done, 600 while not ready, or the fault that a kernel met."""
    return _streams.event_at(event).status()


def memcpyAsync(dst, src, size, kind, stream):
    if not size:
        return
    places = _memory.place(src, size), _memory.place(dst, size)
    on_device = tuple(isinstance(place, int) for place in places)
    if kind != memcpyDefault and on_device != (kind != 1, kind != 2):
        raise CUDARuntimeError(1)
    source, target = _memory.raw(src, size), _memory.raw(dst, size)
    if np.may_share_memory(source, target):
        raise AssertionError("memcpyAsync is undefined for ranges that overlap")
    if places[0] == "host":
        source = source.copy()
    mark = _streams.queue_at(stream).put(lambda: np.copyto(target, source))
    if places[1] == "host":
        _streams.wait(mark)


def _map(descriptor, size):
    store = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
    _memory.register(store.ctypes.data, size, getDevice(), store)
    return store.ctypes.data


def malloc(size):
    descriptor = os.memfd_create("cupy-double")
    os.ftruncate(descriptor, size)
    pointer = _map(descriptor, size)
    _exportable[pointer] = descriptor, size, _machine.gpu_of(getDevice())
    return pointer


def free(ptr):
    if ptr not in _exportable:
        raise CUDARuntimeError(1)
    deviceSynchronize()
    _memory.unregister(ptr)
    os.close(_exportable.pop(ptr)[0])


def ipcGetMemHandle(devPtr):
    if devPtr not in _exportable:
        raise CUDARuntimeError(1)
    return _HANDLE.pack(os.getpid(), *_exportable[devPtr])


def ipcOpenMemHandle(handle, flags=1):
    if type(handle) is not bytes:
        raise TypeError("Argument 'handle' has incorrect type (expected bytes)")
    pid, descriptor, size, gpu = _HANDLE.unpack(handle)
    if "ipc" in _machine.faults:
        raise CUDARuntimeError(801)
    if pid == os.getpid():
        raise CUDARuntimeError(201)
    if gpu not in _machine.visible():
        raise CUDARuntimeError(1)
    with open(f"/proc/{pid}/fd/{descriptor}", "r+b") as file:
        pointer = _map(file.fileno(), size)
    _opened.add(pointer)
    return pointer


def ipcCloseMemHandle(devPtr):
    if devPtr not in _opened:
        raise CUDARuntimeError(1)
    _opened.remove(devPtr)
    _memory.unregister(devPtr)
