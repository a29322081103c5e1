"""exact_sum, exact_dot and exact_vdot.

One sum is held in integer limbs, which an allreduce adds. The many sums along an axis are first
held between close bounds, and only those that the bounds do not settle get limbs.
"""

import math
import operator
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._base import labels, units
from mpicoll._base.arrays import Array, as_array, cupy, on_device, segments
from mpicoll._base.pieces import checked_axis
from mpicoll._calls import composed, reductions
from mpicoll._core import exact
from mpicoll._schedule import results
from mpicoll._schedule.ops import reduction
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import Form, Values

# Bools, integers, and the real and complex floats that float64 holds without loss.
_TYPE_CODES = frozenset("?bBhHiIlLqQefdFD")
_STAGED = 1 << 22  # Elements of a device array that are on the host at one time.
_SUMS_AT_ONCE = 1 << 10  # In limbs, each takes over 2 KB until it is rounded.
_LONG_RUN = 64  # Elements. Fewer than these are not worth reading in the order of memory.
_LIMBS = Form.of_one(np.dtype(np.int64))


def exact_sum(plan: Plan, x: Any, axis: Any) -> None:
    _exactly(plan, axis, x=x)


def exact_dot(plan: Plan, x: Any, y: Any, axis: Any) -> None:
    _exactly(plan, axis, x=x, y=y)


def exact_vdot(plan: Plan, x: Any, y: Any, axis: Any) -> None:
    _exactly(plan, axis, conjugate=True, x=x, y=y)


def _exactly(plan: Plan, axis: Any, conjugate: bool = False, **operands: Any) -> None:
    if isinstance(operands["x"], Mapping):
        return composed.by_key(plan, **operands)
    for name, operand in operands.items():
        dtype = as_array(operand, plan.name, name).dtype
        if dtype.char not in _TYPE_CODES and dtype.name != "bfloat16":
            raise TypeError(
                f"{plan.name} takes bools, integers, and real or complex floats of up to double "
                f"precision, but {name} is {dtype}. Convert it with astype."
            )
        plan.same(f"unit of {name}", units.of(operand))
    axes = {name: labels.of(operand) for name, operand in operands.items()}
    labels.check(plan.name, axes)
    if axis is not None:
        values = Values.read(plan.name, "x", operands["x"])
        plan.same("axis", checked_axis(axis, values[0].array.ndim, plan.name))
        for name, own in axes.items():
            plan.same(f"labels of {name}", labels.shared(own, [operator.index(axis)]))
        return composed.in_python(plan, partial(_along_axis, conjugate), values)
    plan.same("axis", None)
    plain = len(operands) == 1 and type(operands["x"]) is np.ndarray
    accumulate: Any = exact.accumulate if plain else partial(_accumulate, plan.name, conjugate)
    x = plan.made(accumulate, list(operands), _LIMBS)
    total = plan.provide(None, x, _LIMBS)
    reductions.reduce_data(plan, x, total, [reduction(plan.name, "sum", _LIMBS.dtypes[0])], None)
    plan.result = results.arrays(total, _LIMBS, then=exact.rounded)


def _paired(call: str, x: Any, y: Any) -> tuple[Array, Array | None]:
    x, y = as_array(x, call), None if y is None else as_array(y, call, "y")
    if y is not None and x.shape != y.shape:
        raise ValueError(
            f"{call} pairs elements by index, so x and y need one shape on each rank, "
            f"not {x.shape} and {y.shape}."
        )
    return x, y


def _on_host(array: Array | None, index: Any = ...) -> Any:
    return None if array is None else array[index].get() if on_device(array) else array[index]


def _accumulate(call: str, conjugate: bool, x: Any, y: Any = None) -> Any:
    x, y = _paired(call, x, y)
    if not on_device(x) and (y is None or not on_device(y)):
        return exact.accumulate(x, y, conjugate)
    parts = segments(x.shape, _STAGED)
    return sum(exact.accumulate(_on_host(x, at), _on_host(y, at), conjugate) for at in parts)


def _along_axis(conjugate: bool, turn: Turn) -> Any:
    call, given, comm = turn.name, turn.arguments, turn.comm
    x, y = turn.confirm(lambda: list(map(_on_host, _paired(call, given["x"], given.get("y")))))
    axis = operator.index(given["axis"]) % x.ndim
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    told = turn.distinct((shape, x.dtype.kind == "c" or (y is not None and y.dtype.kind == "c")))
    if any(theirs != shape for theirs, _ in told):
        raise turn.dispute("shape off the axis")
    dtype = np.dtype(complex if any(is_complex for _, is_complex in told) else float)

    bounds = turn.confirm(lambda: _bounds(x, y, conjugate, axis, dtype.itemsize // 8))
    comm.allreduce(bounds, exact.add_below, out=bounds)
    sums = exact.round_between(bounds[0], bounds[1]).view(dtype).reshape(shape)
    if (unsure := np.isnan(sums)).any():
        x, y = np.moveaxis(x, axis, -1), None if y is None else np.moveaxis(y, axis, -1)
        if dtype.kind == "f":  # A NaN, such as a mask leaves in many sums, settles them.
            with np.errstate(invalid="ignore"):
                unsure &= ~comm.allreduce(np.isnan(x.max(-1, initial=0)), "or")
        places = np.argwhere(unsure)
        for start in range(0, len(places), _SUMS_AT_ONCE):
            some = list(map(tuple, places[start : start + _SUMS_AT_ONCE].tolist()))
            limbs = [exact.accumulate(x[at], _on_host(y, at), conjugate) for at in some]
            for at, total in zip(some, comm.allreduce(np.array(limbs)), strict=True):
                sums[at] = exact.rounded(total)
    return cupy().asarray(sums) if on_device(as_array(given["x"], call)) else sums


def _bounds(
    x: NDArray[Any], y: NDArray[Any] | None, conjugate: bool, axis: int, parts: int
) -> NDArray[np.complex128]:
    """As ``exact.bound`` has them, for the sums in C order."""
    kept = [each for each in range(x.ndim) if each != axis]
    bounds = np.empty((2, math.prod(x.shape[each] for each in kept), parts), complex)
    if not x.size:
        bounds[...] = -0.0
    # The axis goes where it lies in memory, unless that makes the runs between two results short.
    place = sum(abs(x.strides[each]) > abs(x.strides[axis]) for each in kept)
    if x.shape[axis] * math.prod(x.shape[each] for each in kept[place:]) < _LONG_RUN:
        place = 0
    order = (*kept[:place], axis, *kept[place:])
    x, y = x.transpose(order), None if y is None else y.transpose(order)
    exact.bound(x, y, conjugate, place, bounds)
    return bounds
