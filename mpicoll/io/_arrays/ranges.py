"""Reads any box of an array that lies in a file in C order, in few and large requests."""

import errno
import math
import mmap
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll.io._arrays import memory
from mpicoll.io._arrays.dtypes import DType

# Fills a buffer from an offset in the file, and tells how many bytes there were.
ReadInto: TypeAlias = Callable[[memoryview, int], int]

_MADV_POPULATE_READ = 22  # Since Linux 5.14.
_SPARSEST_MAP = 8  # To map this many bytes costs no more than to copy one.


class Access(NamedTuple):
    """How a kind of file is best read."""

    #: Reads go through a buffer of this size.
    window_bytes: int
    #: Unwanted bytes are read along with their neighbours unless there are more in a row.
    skip_bytes: int
    #: Whether it is worth some more reads to have the data arrive at its destination.
    in_place: bool


LOCAL = Access(1 << 20, 16 << 10, True)  # The window should stay in the processor's cache.
REMOTE = Access(16 << 20, 1 << 20, False)
MAPPED = Access(32 << 20, 1 << 20, False)


class Data(Protocol):
    """An array's bytes. Offsets leave out what comes before them in the file."""

    @property
    def access(self) -> Access: ...

    def view(self, start: int, stop: int) -> memoryview:
        """These bytes, until the next call."""

    def read(self, into: memoryview, start: int) -> None: ...


@dataclass(frozen=True)
class File:
    """The ``ReadInto`` of a local file, which can also be mapped."""

    descriptor: int

    def __call__(self, buffer: memoryview, offset: int) -> int:
        done = 0
        while done < len(buffer):
            if not (count := os.preadv(self.descriptor, [buffer[done:]], offset + done)):
                break
            done += count
        return done

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def view(self, start: int, stop: int) -> memoryview:
        """The page cache's own copy of these bytes. It is short if the file is."""
        stop = min(stop, self.size())
        if stop <= start:
            return memoryview(b"")
        first = start - start % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(self.descriptor, stop - first, access=mmap.ACCESS_READ, offset=first)
            # A bad disk is an error here, but would be a signal when the page is touched.
            pages.madvise(_MADV_POPULATE_READ)
        except OSError as error:
            if error.errno not in (errno.ENODEV, errno.EINVAL, errno.ENOSYS, errno.EFAULT):
                raise
            # A plain read does without either call, or else tells what is wrong.
            buffer = memory.bytes_of(np.empty(stop - start, np.uint8))
            return buffer[: self(buffer, start)]
        return memoryview(pages)[start - first :]


def read_strided(out: Array, data: Data, first: int, strides: Sequence[int], dtype: DType) -> None:
    """Fills ``out`` from items that lie at these strides from byte ``first``, reading forwards.

    A part that is too wide for the buffer, or has gaps worth skipping, is cut along its outermost
    axis.
    """
    if not out.nbytes:
        return
    window_bytes, skip_bytes, in_place = data.access
    extents = [(length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)]
    span = sum(extents) + dtype.itemsize
    if span == out.nbytes and in_place and memory.is_flat(out, dtype):
        data.read(memory.bytes_of(out), first)
        return
    axis = next((axis for axis, extent in enumerate(extents) if extent), None)
    if axis is not None:
        stride, row, skips = strides[axis], dtype.itemsize, False
        for inner in range(out.ndim - 1, axis - 1, -1):
            skips = skips or (extents[inner] > 0 and strides[inner] - row > skip_bytes)
            row += extents[inner]
        if skips or span > window_bytes:
            step = 1 if skips else max(window_bytes // stride, 1)
            for at in range(0, out.shape[axis], step):
                part = out[(slice(None),) * axis + (slice(at, at + step),)]
                read_strided(part, data, first + at * stride, strides, dtype)
            return
    memory.copy(out, np.ndarray(out.shape, dtype, data.view(first, first + span), 0, strides))


def strided_cost(
    lengths: Sequence[int], strides: Sequence[int], itemsize: int, request_bytes: int
) -> int:
    """About the bytes that ``read_strided`` fetches, if a further request counts as this many."""
    if 0 in lengths:
        return 0
    spent = span = itemsize
    for length, stride in zip(lengths[::-1], strides[::-1], strict=True):
        spent = length * spent + (length - 1) * min(stride - span, request_bytes)
        span += (length - 1) * stride
    return spent


def is_worth_mapping(lengths: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether these items fill enough of the pages that hold them."""
    spent = strided_cost(lengths, strides, itemsize, MAPPED.skip_bytes)
    return spent <= _SPARSEST_MAP * math.prod(lengths) * itemsize
