"""Copies between the user's arrays, wherever they live, and buffers on the host."""

from collections.abc import Iterator

import numpy as np
from crc32c import crc32c

from mpicoll import strided
from mpicoll._base import devices
from mpicoll._base.arrays import Array, cupy, native, on_device, segments
from mpicoll.io._arrays import dtypes
from mpicoll.io._arrays.dtypes import DType

# An array that is strided, on a GPU or in another byte order is written through a buffer this big.
_STAGING_BYTES = 8 << 20


def copy(dst: Array, src: Array) -> None:
    """At most one side is on a GPU. The two may differ in byte order."""
    if on_device(dst):
        with dst.device:
            dst[...] = cupy().asarray(np.asarray(src, dst.dtype, order="C"))
            # It may be a view of another library's array, whose stream is not known here.
            devices.hand_back(cupy().cuda.get_current_stream(), [None])
    elif on_device(src):
        with src.device:
            copy(dst, src.get())
    elif dst.dtype == src.dtype:
        strided.copy(dst, src)
    else:
        np.copyto(dst, src, casting="equiv")


def is_flat(x: Array, dtype: DType) -> bool:
    """Whether the array's memory is just what a file of this dtype holds."""
    return not on_device(x) and x.flags.c_contiguous and x.dtype == dtype


def bytes_of(x: Array) -> memoryview:
    """The memory of a flat array, also for dtypes that the buffer protocol lacks."""
    return memoryview(x.reshape(-1).view(np.uint8))


def stream(x: Array, dtype: DType) -> Iterator[memoryview]:
    """The array's items in C order, as ``dtype``. Each piece is valid until the next is taken."""
    return iter([bytes_of(x)]) if x.nbytes and is_flat(x, dtype) else staged(x, dtype)


def staged(x: Array, dtype: DType) -> Iterator[memoryview]:
    """Like ``stream``, but the pieces are always copies."""
    if not x.nbytes:
        return
    staging = np.zeros(min(x.size, max(_STAGING_BYTES // dtype.itemsize, 1)), dtype)
    for segment in segments(x.shape, len(staging)):
        part = x[segment]
        piece = staging[: part.size]
        copy(piece.reshape(part.shape), part)
        yield bytes_of(piece)


def snapshot(x: Array, dtype: DType) -> Array:
    """A flat copy on the host."""
    result = np.zeros(x.shape, dtype) if dtype.names else np.empty(x.shape, dtype)
    # A GPU's array comes in segments, so that neither side needs room for a second copy.
    for segment in segments(x.shape, _STAGING_BYTES // dtype.itemsize if on_device(x) else x.size):
        copy(result[segment], x[segment])
    return result


def fingerprint(x: Array) -> int:
    """A checksum of the elements, whatever their order in memory, byte order and padding."""
    dtype, checksum = native(x.dtype), 0
    is_padded = dtype.names is not None or dtype.char in "gG"
    for piece in staged(x, dtype) if is_padded else stream(x, dtype):
        if is_padded:
            items = np.frombuffer(piece, np.uint8).reshape(-1, dtype.itemsize)
            items &= dtypes.significant(dtype)
        checksum = crc32c(piece, checksum)
    return checksum
