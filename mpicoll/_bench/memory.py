"""The memory that a call needs beyond what the process already holds."""

import contextlib
import ctypes
import gc
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mpicoll._bench.cases import Meter
from mpicoll._bench.units import KiB

_SAMPLE_SECONDS = 0.001


def _status(field: str) -> int:
    text = Path("/proc/self/status").read_text()
    return int(text.partition(f"{field}:")[2].split()[0]) * KiB


def _extra_memory(call: Callable[[], Any]) -> tuple[float, Any]:
    # Memory that was freed but is still resident would hide as much of the call's own.
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return _sampled(call)
    before = _status("VmRSS")
    result = call()
    return max(0, _status("VmHWM") - before), result


def _sampled(call: Callable[[], Any]) -> tuple[float, Any]:
    """For kernels that cannot reset the peak. It may miss one that lasts under a millisecond."""
    before = peak = _status("VmRSS")
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(_SAMPLE_SECONDS):
            peak = max(peak, _status("VmRSS"))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = call()
    finally:
        done.set()
        watcher.join()
    return max(peak, _status("VmRSS")) - before, result


#: The growth of peak resident memory, shared pages included. Write every buffer beforehand.
EXTRA_MEMORY = Meter("B", _extra_memory)
