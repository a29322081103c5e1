"""The memory of ``shared_empty``: one sparse file per process, which its node's ranks can map."""

import bisect
import contextlib
import math
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from mpicoll._runtime.endpoint import declare_heap
from mpicoll._runtime.segment import private_file

_PAGE = mmap.PAGESIZE


class _Heap:
    def __init__(self) -> None:
        self._pid = os.getpid()
        # Address space only: a page costs memory from when it is written until its array is freed.
        self._nbytes = os.sysconf("SC_PHYS_PAGES") * _PAGE
        self._fd = private_file(self._nbytes)
        try:
            self._memory = mmap.mmap(self._fd, self._nbytes)
        except OSError:
            os.close(self._fd)
            raise
        self._address = np.frombuffer(self._memory, np.uint8, 1).ctypes.data
        self._free = [(0, self._nbytes)]
        # Finalisers run at any moment, even inside `take`, so they only append here.
        self._returned: list[tuple[int, int]] = []
        self._used = 0

    def take(self, nbytes: int) -> np.ndarray[Any, Any] | None:
        if os.getpid() != self._pid:
            return None
        self._merge_returned()
        length = -(-nbytes // _PAGE) * _PAGE
        index = next((i for i, (lo, hi) in enumerate(self._free) if hi - lo >= length), None)
        if index is None:
            return None
        start, stop = self._free[index]
        self._free[index : index + 1] = [(start + length, stop)] if stop - start > length else []
        if start + length > self._used:
            # Peers map the heap anew whenever it grows, so it grows by doubling.
            self._used = min(1 << (start + length - 1).bit_length(), self._nbytes)
            declare_heap(self._fd, self._address, self._used)
        block = np.frombuffer(self._memory, np.uint8, nbytes, start)
        weakref.finalize(block, self._give_back, start, start + length).atexit = False
        return block

    def _give_back(self, start: int, stop: int) -> None:
        if os.getpid() == self._pid:  # A forked child shares the pages with their owner.
            with contextlib.suppress(OSError):
                self._memory.madvise(mmap.MADV_REMOVE, start, stop - start)
            self._returned.append((start, stop))

    def _merge_returned(self) -> None:
        free = self._free
        while self._returned:
            start, stop = self._returned.pop()
            index = bisect.bisect(free, (start, stop))
            if index < len(free) and free[index][0] == stop:
                stop = free.pop(index)[1]
            if index and free[index - 1][1] == start:
                index -= 1
                start = free.pop(index)[0]
            free.insert(index, (start, stop))


_lock = threading.Lock()
_heap: _Heap | None = None


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], shared: bool) -> np.ndarray[Any, Any]:
    """An array in the heap, or an ordinary one unless it is to be ``shared`` and fits."""
    global _heap
    nbytes = math.prod(shape) * dtype.itemsize
    with _lock, contextlib.suppress(OSError):
        _heap = _heap or (_Heap() if shared else None)
        if _heap and shared and nbytes and (block := _heap.take(nbytes)) is not None:
            return np.ndarray(shape, dtype, block)
    return np.empty(shape, dtype)
