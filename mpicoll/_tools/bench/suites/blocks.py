"""Redistribution and halo exchange, beside the MPI code that they replace.

A redistribution's size is that of the whole array, and a halo's that of one rank's block. The peers
make their datatypes and buffers before the clock starts.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._layout import Layout, Moves, halo, redistribution
from mpicoll._tools.bench import EXTRA_MEMORY, Bench, Case, Contender, KiB, MiB, Skip

_Contest = Iterator[Sequence[Contender]]
_Block = NDArray[Any]

_LARGE_GRID = (100, 100)


def cases(bench: Bench) -> Iterator[Case]:
    for nbytes in bench.sizes(64 * MiB, 256 * MiB, quick=[64 * KiB]):
        for dtype, axes in [("complex128", (0, 1)), ("complex128", (1, 2)), ("float32", (2, 0))]:
            setup = partial(_redistribute, bench, nbytes, np.dtype(dtype), *axes)
            yield Case(f"redistribute axis {axes[0]} to {axes[1]} {dtype}", nbytes, setup)
    for nbytes in bench.sizes(1024 * MiB, quick=[64 * KiB]):
        setup = partial(_redistribute, bench, nbytes, np.dtype("complex128"), 0, 2)
        yield Case("redistribute extra memory", nbytes, setup, meter=EXTRA_MEMORY)
    side = 8 if bench.quick else 128
    for periodic in (False, True):
        for axis in range(3):
            name = f"halo axis {axis}{' periodic' if periodic else ''}"
            yield Case(name, 8 * side**3, partial(_halo, bench, side, axis, periodic))
    for kind in ("redistribute", "halo"):
        yield Case(f"plan {kind} for 10,000 ranks", 0, partial(_plan, kind), solo=True)


def _slabs(shape: tuple[int, ...], axis: int, ranks: int) -> Layout:
    return Layout(shape, [ranks if a == axis else 1 for a in range(len(shape))])


def _cells(indices: Sequence[NDArray[np.intp]], dtype: np.dtype[Any]) -> _Block:
    """Values that tell apart the cells at these global indices, and are exact in float32."""
    i, j, k = np.ix_(*indices)
    return np.asarray((i * 1_000_003 + j * 1009 + k) % (2**22 - 3), dtype)


def _block(layout: Layout, rank: int, dtype: np.dtype[Any]) -> _Block:
    return _cells([np.arange(cut.start, cut.stop) for cut in layout.slices(rank)], dtype)


def _redistribute(
    bench: Bench, nbytes: int, dtype: np.dtype[Any], split_before: int, split_after: int
) -> _Contest:
    count = nbytes // dtype.itemsize
    side = 1 << max(count.bit_length() - 1, 0) // 3
    shape = (count // side**2, side, side)
    if min(shape) < bench.size:
        raise Skip("subarray types need a slab for every rank")
    bench.need_memory(6 * nbytes // bench.size)
    src, dst = (_slabs(shape, axis, bench.size) for axis in (split_before, split_after))
    before, after = _block(src, bench.rank, dtype), _block(dst, bench.rank, dtype)
    x, out = before.copy(), after.copy()
    added = 0

    def prepare(span: int) -> None:
        nonlocal added
        added = 1 + span % 1000
        np.add(before, added, out=x)

    def verify(_: object) -> bool:
        return np.array_equal(out - added, after)

    with contextlib.ExitStack() as stack:
        ways: dict[str, Callable[[], object]] = {
            "mpicoll": partial(bench.comm.redistribute, x, src, dst, out=out),
            "Alltoallw": _alltoallw(bench, stack, x, out, redistribution(src, dst, bench.rank)),
        }
        if transfer := _mpi4py_fft(bench, stack, shape, dtype, split_before, split_after):
            ways["mpi4py-fft"] = partial(transfer, x, out)
        yield [Contender(name, call, verify, prepare) for name, call in ways.items()]


def _alltoallw(
    bench: Bench, stack: contextlib.ExitStack, x: _Block, out: _Block, plan: Moves
) -> Callable[[], object]:
    from mpi4py.util.dtlib import from_numpy_dtype

    element = from_numpy_dtype(x.dtype)
    stack.callback(element.free)
    messages: list[Any] = []
    for array, transfers in ((x, plan.sends), (out, plan.recvs)):
        types = []
        for (box,) in transfers.values():
            starts = [cut.start for cut in box]
            types.append(element.Create_subarray(array.shape, array[box].shape, starts).Commit())
            stack.callback(types[-1].Free)
        messages.append([array, ([1] * bench.size, [0] * bench.size), types])
    return partial(bench.mpi.Alltoallw, *messages)


def _mpi4py_fft(
    bench: Bench,
    stack: contextlib.ExitStack,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    split_before: int,
    split_after: int,
) -> Any:
    """Its transfer between the slabs, or None unless it is installed for every rank."""
    pencils: Any = None
    with contextlib.suppress(ImportError):
        pencils = importlib.import_module("mpi4py_fft.pencil")
    if not all(bench.mpi.allgather(pencils is not None)):
        return None
    grid = pencils.Subcomm(bench.mpi, [0 if axis == split_before else 1 for axis in range(3)])
    stack.callback(grid.destroy)
    # It names a pencil by an axis that is whole, which is the one that the other pencil splits.
    first = pencils.Pencil(grid, shape, axis=split_after)
    transfer = first.transfer(first.pencil(split_before), dtype)
    stack.callback(transfer.destroy)
    return transfer.forward


def _halo(bench: Bench, side: int, axis: int, periodic: bool) -> _Contest:
    shape = tuple(side * bench.size if a == axis else side for a in range(3))
    layout = _slabs(shape, axis, bench.size)
    indices = [np.arange(cut.start - 1, cut.stop + 1) for cut in layout.slices(bench.rank)]
    filled = _cells([at % n for at, n in zip(indices, shape, strict=True)], np.dtype(float))
    inside = [periodic | (at % n == at) for at, n in zip(indices, shape, strict=True)]
    in_array = functools.reduce(np.logical_and.outer, inside)
    own = (slice(1, -1),) * 3
    x = np.zeros_like(filled)
    added = 0

    def prepare(span: int) -> None:
        nonlocal added
        added = 1 + span
        np.add(filled[own], added, out=x[own])

    def verify(_: object) -> bool:
        return np.array_equal(x, (filled + added) * in_array)

    ways: dict[str, Callable[[], object]] = {
        "mpicoll": partial(bench.comm.exchange_halo, x, layout, 1, periodic),
        "Sendrecv": _sendrecv(bench, x, axis, periodic),
    }
    # One call for each write of the block, as in a solver. Calls in a row would find it cached.
    yield [Contender(name, exchange, verify, prepare) for name, exchange in ways.items()]


def _sendrecv(bench: Bench, x: _Block, split: int, periodic: bool) -> Callable[[], None]:
    """The usual exchange: axis by axis, so that later faces carry the corners along."""
    from mpi4py.MPI import PROC_NULL

    across = slice(None) if periodic else slice(1, -1)

    def face(axis: int, at: int) -> _Block:
        return x[tuple(at if a == axis else across for a in range(3))]

    def neighbour(step: int) -> int | None:
        rank = bench.rank + step
        return rank % bench.size if periodic or 0 <= rank < bench.size else None

    wraps = [
        (face(axis, ghost), face(axis, edge))
        for axis in range(3)
        for ghost, edge in ((0, -2), (-1, 1))
        if periodic and axis != split
    ]
    shifts = [
        (face(split, edge), neighbour(step), face(split, ghost), neighbour(-step))
        for ghost, edge, step in ((0, -2, 1), (-1, 1, -1))
    ]
    packed, arrived = face(split, 0).copy(), face(split, 0).copy()

    def exchange() -> None:
        for ghost, edge in wraps:
            ghost[...] = edge
        for edge, dest, ghost, source in shifts:
            if dest is not None:
                packed[...] = edge
            to, origin = (PROC_NULL if peer is None else peer for peer in (dest, source))
            bench.mpi.Sendrecv(packed, to, recvbuf=arrived, source=origin)
            if source is not None:
                ghost[...] = arrived

    return exchange


def _plan(kind: str) -> _Contest:
    """One rank's first plan, the making of the layouts included."""
    shape, rank = (4000, 4000, 4000), 5050

    def plan() -> Moves:
        pencils = Layout(shape, (*_LARGE_GRID, 1))
        if kind == "halo":
            return halo(pencils, rank, (2, 2, 2), (True, True, True))
        return redistribution(pencils, Layout(shape, (1, *_LARGE_GRID)), rank)

    def forget(span: int) -> None:
        halo.cache_clear()
        redistribution.cache_clear()

    # A halo comes from 8 neighbours and the rank itself; a pencil, from one row of the grid.
    peers = 9 if kind == "halo" else _LARGE_GRID[0]
    yield [Contender("mpicoll", plan, lambda made: len(made.recvs) == peers, forget)]
