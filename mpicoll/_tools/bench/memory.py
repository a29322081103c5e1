"""The memory that a call needs beyond what the process already holds."""

import contextlib
import ctypes
import gc
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mpicoll._tools.bench.cases import Meter
from mpicoll._tools.bench.units import KiB

_SAMPLE_SECONDS = 0.001


def resident(field: str = "VmRSS") -> int:
    """The bytes in a field of this process's status."""
    text = Path("/proc/self/status").read_text()
    return int(text.partition(f"{field}:")[2].split()[0]) * KiB


def release_free_memory() -> None:
    """Memory that is free but still resident would hide as much growth."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def _extra_memory(call: Callable[[], Any]) -> tuple[float, Any]:
    release_free_memory()
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return _sampled(call)
    before = resident()
    result = call()
    return max(0, resident("VmHWM") - before), result


def _sampled(call: Callable[[], Any]) -> tuple[float, Any]:
    """For kernels that cannot reset the peak. It may miss one that lasts under a millisecond."""
    before = peak = resident()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(_SAMPLE_SECONDS):
            peak = max(peak, resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = call()
    finally:
        done.set()
        watcher.join()
    return max(peak, resident()) - before, result


#: The growth of peak resident memory, shared pages included. Write every buffer beforehand.
EXTRA_MEMORY = Meter("B", _extra_memory)
