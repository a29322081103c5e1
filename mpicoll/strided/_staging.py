"""Copies between a GPU and pageable host memory, through two pinned chunks that are reused.

While the host empties or fills one chunk, the current stream works on the other.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpicoll._base.arrays import Array, cupy, segments
from mpicoll.strided._gpu import copy_bytes, copy_disjoint, empty

CHUNK_BYTES = 4 << 20
_MOST_PAIRS = 4  # On one GPU, beyond one for each thread. Then a copy waits for an earlier one.


class _Chunk:
    def __init__(self, nbytes: int) -> None:
        self.memory = cupy().cuda.alloc_pinned_memory(nbytes)
        self.event = cupy().cuda.Event(disable_timing=True)  # Behind the stream's last use of it.

    def like(self, part: Array) -> Array:
        """Its memory as such an array, once the stream has done with it."""
        if not self.event.done:
            self.event.synchronize()
        return np.ndarray(part.shape, part.dtype, np.frombuffer(self.memory, np.uint8))


_idle: dict[int, collections.deque[list[_Chunk]]] = collections.defaultdict(collections.deque)


def to_host(host: Array, array: Array) -> None:
    """``host[...] = array``, once the current stream has come to it."""
    filling: collections.deque[tuple[Array, _Chunk]] = collections.deque()
    with array.device, _turns(array) as turns:
        for index, chunk in turns:
            part = packed = array[index]
            if not part.flags.c_contiguous:
                packed = empty(part.shape, part.dtype)
                copy_disjoint([(packed, part)])
            copy_bytes(chunk.like(part).ctypes.data, packed.data.ptr, part.nbytes)
            chunk.event.record()
            filling.append((host[index], chunk))
            if len(filling) == 2:
                _drain(*filling.popleft())
        for each in filling:
            _drain(*each)


def to_device(into: Array, host: Array) -> None:
    """Queues ``into[...] = host`` on the current stream. ``host`` is free once it returns."""
    with into.device, _turns(into) as turns:
        for index, chunk in turns:
            part = into[index]
            packed = part if part.flags.c_contiguous else empty(part.shape, part.dtype)
            pinned = chunk.like(part)
            pinned[...] = host[index]
            copy_bytes(packed.data.ptr, pinned.ctypes.data, part.nbytes)
            chunk.event.record()
            if packed is not part:
                copy_disjoint([(part, packed)])


def _drain(room: Array, chunk: _Chunk) -> None:
    room[...] = chunk.like(room)


@contextlib.contextmanager
def _turns(array: Array) -> Iterator[Iterator[tuple[Any, _Chunk]]]:
    """The indices of the array's segments, each with the chunk that it goes through."""
    idle, nbytes = _idle[array.data.device_id], max(CHUNK_BYTES, array.itemsize)
    pair = None
    with contextlib.suppress(IndexError):
        if len(idle) >= _MOST_PAIRS or all(chunk.event.done for chunk in idle[0]):
            pair = idle.popleft()
    if pair is None or pair[0].memory.size() < nbytes:
        for chunk in pair or ():
            chunk.event.synchronize()
        pair = [_Chunk(nbytes), _Chunk(nbytes)]
    indices = segments(array.shape, nbytes // array.itemsize) if array.nbytes else iter(())
    try:
        yield zip(indices, itertools.cycle(pair))
    finally:
        idle.append(pair)
