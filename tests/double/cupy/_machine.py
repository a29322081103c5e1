"""The imagined machine: its GPUs, which of them are visible, and the faults to inject."""

import functools
import hashlib
import os
import threading

VERSION = int(os.environ.get("CUPY_DOUBLE_VERSION", "14"))

# Any of: no-nccl, unique-id, init, launch, async-error, stall, ipc. A test may change the set.
faults = set(filter(None, os.environ.get("CUPY_DOUBLE_FAULTS", "").split(",")))

woken = set()  # for tests: the GPUs on which cudaSetDevice would have made a context

_ERRORS = {
    1: "cudaErrorInvalidValue: invalid argument",
    2: "cudaErrorMemoryAllocation: out of memory",
    9: "cudaErrorInvalidConfiguration: invalid configuration argument",
    100: "cudaErrorNoDevice: no CUDA-capable device is detected",
    101: "cudaErrorInvalidDevice: invalid device ordinal",
    201: "cudaErrorDeviceUninitialized: invalid device context",
    400: "cudaErrorInvalidResourceHandle: invalid resource handle",
    700: "cudaErrorIllegalAddress: an illegal memory access was encountered",
    801: "cudaErrorNotSupported: operation not supported",
}
_thread = threading.local()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_ERRORS[status])
        self.status = status


def uuid(gpu):
    """The odd GPUs have a zero byte in theirs, as one real GPU in sixteen does."""
    digest = bytes(byte or 1 for byte in hashlib.md5(bytes([gpu])).digest())
    return digest[:5] + b"\0" + digest[6:] if gpu % 2 else digest


def uuid_text(gpu):
    text = uuid(gpu).hex()
    return f"GPU-{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"


@functools.cache
def _visible():
    gpus = range(int(os.environ.get("CUPY_DOUBLE_GPUS", "4")))
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(gpus)
    found = []
    for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
        by_uuid = entry.startswith("GPU-")
        named = [
            g for g in gpus if (uuid_text(g).startswith(entry) if by_uuid else entry == str(g))
        ]
        if len(named) != 1:
            break
        found += named
    return found


def visible():
    """The GPU behind each device number. CUDA reads the variable once, at its first call."""
    if not _visible():
        raise CUDARuntimeError(100)
    return _visible()


def gpu_of(device):
    if not 0 <= device < len(visible()):
        raise CUDARuntimeError(101)
    return visible()[device]


def get_device():
    """Each thread has its own current device, and starts on device 0."""
    visible()
    return getattr(_thread, "device", 0)


def set_device(device):
    woken.add(gpu_of(device))
    _thread.device = int(device)


class Device:
    def __init__(self, device=None):
        self.id = get_device() if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        before = get_device()
        set_device(self.id)
        vars(_thread).setdefault("stack", []).append(before)
        return self

    def __exit__(self, *exc):
        set_device(_thread.stack.pop())

    def use(self):
        set_device(self.id)
        return self

    def synchronize(self):
        from cupy import _streams

        _streams.synchronize_device(self.id)

    @property
    def pci_bus_id(self):
        return f"0000:{0x18 + 0x10 * gpu_of(self.id):02X}:00.0"
