"""cupy.cuda. As in CuPy, `nccl` is there only once it has been imported by name."""

from cupy._machine import Device
from cupy._memory import (
    MemoryPointer,
    OutOfMemoryError,
    UnownedMemory,
    alloc,
    alloc_pinned_memory,
)
from cupy._streams import Event, Stream, get_current_stream, get_elapsed_time
from cupy.cuda import runtime

__all__ = [
    "Device",
    "Event",
    "MemoryPointer",
    "OutOfMemoryError",
    "Stream",
    "UnownedMemory",
    "alloc",
    "alloc_pinned_memory",
    "get_current_stream",
    "get_elapsed_time",
    "runtime",
]
