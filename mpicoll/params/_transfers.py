"""Turns a get, a send or a prefetch into exchanges with hosts, after checking its arguments."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from mpicoll import strided
from mpicoll._base.arrays import PYTHON_SCALARS, Array, as_array, as_output, cupy, native, on_device
from mpicoll._core import rows as kernels
from mpicoll.params import _rows, _tuning, _wire
from mpicoll.params._operations import Exchange, Transfer
from mpicoll.params._placement import Lane, Placed


def get(placed: Placed, out: Any) -> Transfer:
    then = None
    if out is None:
        out = target = np.empty(placed.shape, placed.dtype)
    else:
        target = _checked(as_output(out, "get"), placed, placed.shape, "get", "out")
        if on_device(target):
            target, then = _detour(target, placed)
    pieces = placed.get_pieces
    return [Exchange(p.host, p.header, target[p.index_], p.nbytes) for p in pieces], out, then


def send(placed: Placed, x: Any) -> Transfer:
    x, pieces = _values(x, placed, placed.shape), placed.send_pieces
    return (
        [Exchange(p.host, p.header, None, p.nbytes).carrying(x[p.index_]) for p in pieces],
        None,
        None,
    )


def send_rows(placed: Placed, x: Any, rows: Any) -> Transfer:
    route, rows_shape, _ = _route(placed, rows, "send")
    x = _values(x, placed, rows_shape + placed.shape[1:])
    if not x.size:
        return [], None, None
    table = np.ascontiguousarray(x, placed.dtype).reshape(math.prod(rows_shape), -1)
    sums = _rows.sum_by_slot(route, table).reshape(-1, *placed.shape[1:])
    exchanges = []
    for host, lane, slots, nbytes in _row_pieces(placed, route):
        ids = route.ids[slots]
        header = _row_header(_wire.SEND, placed, lane, ids, nbytes)
        exchange = Exchange(host, header, None, ids.nbytes + nbytes)
        exchanges.append(exchange.carrying(ids, sums[(slots, *lane.index_)]))
    return exchanges, None, None


def prefetch(placed: Placed, rows: Any, out: Any) -> Transfer:
    route, rows_shape, device = _route(placed, rows, "prefetch")
    shape = rows_shape + placed.shape[1:]
    if out is not None:
        target = _checked(as_output(out, "prefetch"), placed, shape, "prefetch", "out")
    elif device is None:
        out = target = np.empty(shape, placed.dtype)
    else:
        with device:
            out = target = cupy().empty(shape, placed.dtype)
    if not target.size:
        return [], out, None
    deliver = None
    if on_device(target) or not (target.flags.c_contiguous and target.dtype.isnative):
        target, deliver = _detour(target, placed)
    target = target.reshape(-1, *placed.shape[1:])

    exchanges = []
    for host, lane, slots, nbytes in _row_pieces(placed, route):
        ids, positions = route.ids[slots], route.firsts[slots]
        header = _row_header(_wire.GET, placed, lane, ids, 0)
        lanes = target[(slice(None), *lane.index_)]
        span = lanes[positions[0] : positions[-1] + 1]
        exchange = Exchange(host, header, None, nbytes + ids.nbytes)
        if len(span) == len(ids) and span.flags.c_contiguous:
            exchange.into = span.reshape(len(ids), -1)
        else:
            exchange.finish = partial(_put_rows, lanes, positions)
        exchanges.append(exchange.carrying(ids))

    def then() -> None:
        if len(route.repeats):
            table = target.reshape(len(target), -1)
            kernels.copy(table, route.repeats, table, route.firsts[route.repeat_slots])
        if deliver:
            deliver()

    return exchanges, out, then


def _put_rows(target: Array, positions: Array, rows: Array) -> None:
    if target[:1].flags.c_contiguous:
        kernels.copy(target.reshape(len(target), -1), positions, rows, None)
    else:
        target[positions] = rows.reshape(-1, *target.shape[1:])


def _row_pieces(placed: Placed, route: _rows.Route) -> Iterator[tuple[int, Lane, slice, int]]:
    """Each piece's host, lane, slots and bytes of values."""
    bounds = route.bounds.tolist()
    for number, (block, lanes) in enumerate(zip(placed.blocks, placed.lanes, strict=True)):
        low, high = bounds if len(bounds) == 2 else bounds[number : number + 2]
        for lane in lanes:
            lane_bytes = (lane.stop - lane.start) * placed.dtype.itemsize
            step = max(1, _tuning.ROW_PIECE_BYTES // (lane_bytes + _wire.ID_BYTES))
            for start in range(low, high, step):
                stop = min(start + step, high)
                yield block.rank, lane, slice(start, stop), (stop - start) * lane_bytes


def _row_header(kind: int, placed: Placed, lane: Lane, ids: Array, value_bytes: int) -> bytes:
    body = ids.nbytes + value_bytes
    return _wire.HEADER.pack(kind, placed.number, lane.start, lane.stop, len(ids), body)


def _route(placed: Placed, rows: Any, call: str) -> tuple[_rows.Route, tuple[int, ...], Any]:
    """The route of these rows, their shape as an index, and their GPU if they are on one."""
    if not placed.shape:
        raise IndexError(f"{call}: {placed.name!r} is 0-d, so it has no rows; use it whole")
    length = placed.shape[0]
    if isinstance(rows, list | tuple | range):
        try:
            given = np.asarray(rows)
        except ValueError:
            raise ValueError(f"{call}: rows has lists of unequal length: {rows!r:.80}") from None
        given = given if given.size else given.astype(np.int64)
    else:
        given = as_array(rows, call, "rows")
    device = given.device if on_device(given) else None
    given = _on_host(given)
    if given.dtype.kind == "b":
        if given.shape != (length,):
            raise IndexError(
                f"{call}: rows is a mask of shape {given.shape}, but {placed.name!r} has "
                f"{length} rows"
            )
        given = np.flatnonzero(given)
    elif given.dtype.kind not in "iu":
        raise TypeError(f"{call}: rows must be integers or a mask, but has dtype {given.dtype}")
    # The largest unsigned ids would turn into negative ones, which are in range.
    safe = given if np.can_cast(given.dtype, np.int64) else np.minimum(given, length)
    ids = np.require(safe, np.int64, ["C", "A"]).reshape(-1)
    found = kernels.route(ids, placed.row_edges)
    if isinstance(found, int):
        raise IndexError(
            f"{call}: row {given.flat[found]}, at position {found} of rows, is out of range: "
            f"{placed.name!r} has {length} rows"
        )
    return _rows.Route(*found), given.shape, device


def _values(x: Any, placed: Placed, shape: tuple[int, ...]) -> Array:
    # As in NumPy, a Python number has no precision of its own.
    if type(x) in PYTHON_SCALARS and np.result_type(placed.dtype, x) == placed.dtype:
        x = np.asarray(x, placed.dtype)
    return _on_host(_checked(as_array(x, "send"), placed, shape, "send", "x"))


def _checked(array: Array, placed: Placed, shape: tuple[int, ...], call: str, name: str) -> Array:
    if array.shape != shape:
        needs = "" if shape == placed.shape else f", so these rows have shape {shape}"
        raise ValueError(
            f"{call}: {name} has shape {array.shape}, but {placed.name!r} has shape "
            f"{placed.shape}{needs}"
        )
    if array.dtype != placed.dtype and native(array.dtype) != placed.dtype:
        raise TypeError(
            f"{call}: {name} has dtype {array.dtype}, but {placed.name!r} has dtype "
            f"{placed.dtype}; pass an array of that dtype, as from .astype({placed.dtype.name!r})"
        )
    return array


def _on_host(array: Array) -> Array:
    if not on_device(array):
        return array
    with array.device:
        return array.get()


def _detour(out: Array, placed: Placed) -> tuple[Array, Callable[[], None]]:
    """A plain host array to fill in the place of ``out``, and the call that delivers it."""
    plain = np.empty(out.shape, placed.dtype)
    if not on_device(out):
        return plain, partial(strided.copy if out.dtype == plain.dtype else np.copyto, out, plain)
    with out.device:
        stream = cupy().cuda.get_current_stream()

    def deliver() -> None:
        # Any thread may get here, and the caller may go on with any stream.
        with out.device, stream:
            out[...] = cupy().asarray(plain)
            stream.synchronize()

    return plain, deliver
