"""The executor of strided copies for CuPy arrays: one kernel launch for any number of pieces."""

import bisect
import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from importlib import resources
from operator import attrgetter
from typing import Any

import numpy as np

from mpicoll._base import devices
from mpicoll._base.arrays import Array, cupy
from mpicoll.strided import _recipes
from mpicoll.strided._recipes import Batch, Geometry

OPTIONS = (
    "--std=c++17",
    f"-DTHREADS={_recipes.THREADS}",
    f"-DTILE_BYTES={_recipes.TILE_BYTES}",
    f"-DINLINE_WORDS={_recipes.INLINE_WORDS}",
)

_INLINE = np.dtype((np.void, 8 * _recipes.INLINE_WORDS))
_NO_INLINE = np.zeros(1, _INLINE)
_NO_UPLOAD = np.uint64(0)


def copy_pieces(pairs: Sequence[tuple[Array, Array]]) -> None:
    """Copies each (dst, src) of one shape and dtype, on the current stream of the dsts' GPU.

    Where sources overlap destinations, every source is read before anything is written.
    """
    pairs = [pair for pair in pairs if pair[0].nbytes]
    if not pairs:
        return
    with pairs[0][0].device as device, devices.graph_safe():
        pairs = [(d, s if s.data.device_id == device.id else _brought_over(s)) for d, s in pairs]
        batches = _batches(pairs)
        if not _overlap(batches):
            _launcher(batches)()
            return
        spares = [empty(src.shape, src.dtype) for _, src in pairs]
        copy_disjoint([(spare, src) for spare, (_, src) in zip(spares, pairs, strict=True)])
        copy_disjoint([(dst, spare) for spare, (dst, _) in zip(spares, pairs, strict=True)])


def copy_disjoint(pairs: Sequence[tuple[Array, Array]]) -> None:
    """The same for pairs on the current GPU, where no source shares a byte with a destination."""
    if launch := prepared(pairs):
        launch()


def prepared(pairs: Sequence[tuple[Array, Array]]) -> Callable[[], None] | None:
    """What queues ``copy_disjoint`` for these addresses, any number of times. None: no bytes."""
    pairs = [pair for pair in pairs if pair[0].nbytes]
    if len(pairs) == 1 and pairs[0][0].flags.c_contiguous and pairs[0][1].flags.c_contiguous:
        dst, src = pairs[0]
        return functools.partial(copy_bytes, dst.data.ptr, src.data.ptr, dst.nbytes)
    return _launcher(_batches(pairs)) if pairs else None


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An empty array, also of the dtypes that CuPy can hold but will not allocate."""
    return cupy().ndarray(shape, dtype, cupy().cuda.alloc(dtype.itemsize * math.prod(shape)))


def copy_bytes(dst: int, src: int, nbytes: int) -> None:
    """Queues a copy between two addresses in device or pinned memory."""
    if nbytes:
        cuda = cupy().cuda
        stream = cuda.get_current_stream().ptr
        cuda.runtime.memcpyAsync(dst, src, nbytes, cuda.runtime.memcpyDefault, stream)


def join_alike(parts: Sequence[Any], axis: Any, out: Any) -> Array | None:
    """Concatenates CuPy arrays that differ only in address, without the cost of a view for each.

    Gives None, having done nothing, for any other arguments.
    """
    kind = getattr(sys.modules.get("cupy"), "ndarray", None)
    if set(map(type, parts)) != {kind}:
        return None
    first = parts[0]
    if type(axis) is not int or not -first.ndim <= axis < first.ndim or not first.nbytes:
        return None
    for read in map(attrgetter, ("shape", "strides", "dtype", "data.device_id")):
        if list(map(read, parts)).count(read(first)) < len(parts):
            return None
    shape = list(first.shape)
    shape[axis] *= len(parts)
    with first.device:
        fresh = out is None
        if fresh:
            out = empty(shape, first.dtype)
        elif type(out) is not kind or 0 in out.strides:
            return None
        if (out.shape, out.dtype, out.device) != (tuple(shape), first.dtype, first.device):
            return None
        start, step = out.data.ptr, out.strides[axis] * first.shape[axis]
        batch = Batch(
            (first.shape, first.itemsize, out.strides, first.strides),
            range(start, start + step * len(parts), step),
            list(map(attrgetter("data.ptr"), parts)),
        )
        if not fresh and _overlap([batch]):
            return None
        _launcher([batch])()
    return out


def source() -> str:
    return resources.files(__package__).joinpath("_copy.cu").read_text()


@functools.cache
def _kernel() -> Any:
    return cupy().RawKernel(source(), "copy_pieces", options=OPTIONS)


def _launcher(batches: Sequence[Batch]) -> Callable[[], None]:
    table, blocks = _recipes.table(batches)
    if len(table) <= _INLINE.itemsize:
        arguments = np.frombuffer(table.ljust(_INLINE.itemsize, b"\0"), _INLINE), _NO_UPLOAD
    else:
        arguments = _NO_INLINE, _uploaded(table)
    return functools.partial(_kernel(), (blocks,), (_recipes.THREADS,), arguments)


def _uploaded(table: bytes) -> Array:
    """The pool hands this memory out again only on this stream, so after the kernel."""
    cuda, words = cupy().cuda, np.frombuffer(table, np.int64)
    if not devices.capturing(cuda.get_current_stream()):
        return cupy().asarray(words)
    # Each replay of the graph repeats the upload.
    pinned = devices.keep_for_graph(cuda.alloc_pinned_memory(len(table)))
    np.frombuffer(pinned, np.int64, len(words))[:] = words
    uploaded = devices.keep_for_graph(empty(words.shape, words.dtype))
    copy_bytes(uploaded.data.ptr, pinned.ptr, len(table))
    return uploaded


def _brought_over(src: Array) -> Array:
    """A copy on this GPU of an array on another, in order with the current streams of both.

    CuPy's own copy packs on the one stream and sends on the other, with no event between them.
    """
    cuda = cupy().cuda
    here, arrived = cuda.get_current_stream(), empty(src.shape, src.dtype)
    with src.device:
        there, packed = cuda.get_current_stream(), src
        if not src.flags.c_contiguous:
            packed = empty(src.shape, src.dtype)
            copy_disjoint([(packed, src)])
        ready = devices.fence(there.ptr)
    here.wait_event(ready)
    arrived.data.copy_from_device_async(packed.data, packed.nbytes, here)
    read = devices.fence(here.ptr)
    with src.device:
        there.wait_event(read)
    return arrived


def _batches(pairs: Sequence[tuple[Array, Array]]) -> list[Batch]:
    addresses: dict[Geometry, tuple[list[int], list[int]]] = {}
    for dst, src in pairs:
        geometry = dst.shape, dst.itemsize, dst.strides, src.strides
        dsts, srcs = addresses.setdefault(geometry, ([], []))
        dsts.append(dst.data.ptr)
        srcs.append(src.data.ptr)
    return [Batch(geometry, *lists) for geometry, lists in addresses.items()]


def _overlap(batches: Sequence[Batch]) -> bool:
    """Whether the bounds of any source meet those of any destination."""
    written, read = [], []
    for (shape, itemsize, dst_strides, src_strides), dsts, srcs in batches:
        low, high = _bounds(shape, itemsize, dst_strides)
        written.append((min(dsts) + low, max(dsts) + high))
        read.append((_bounds(shape, itemsize, src_strides), srcs))
    written.sort()
    starts = [start for start, _ in written]
    ends = [0, *itertools.accumulate((end for _, end in written), max)]
    return any(
        ends[bisect.bisect_left(starts, src + high)] > src + low
        for (low, high), srcs in read
        for src in srcs
    )


@functools.lru_cache(maxsize=1024)
def _bounds(shape: tuple[int, ...], itemsize: int, strides: tuple[int, ...]) -> tuple[int, int]:
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(r, 0) for r in reaches) + itemsize
