"""Reductions over all ranks' elements: argmax, argmin and the exact sums."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np

from mpicoll._base import collective_errors, labels, limbs, subnormals, units
from mpicoll._base.arrays import as_array, cupy, on_device, segments
from mpicoll._base.pieces import checked_axis
from mpicoll._calls import adoption, composed, gathers, objects, reductions
from mpicoll._core import engine, exact
from mpicoll._schedule import results
from mpicoll._schedule.ops import reduction
from mpicoll._schedule.plan import FORM, Plan
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import PYTHON_SCALAR, Form, Values

_STAGED = 1 << 22  # Elements of a device array that are on the host at one time.
_SUMS_AT_ONCE = 1 << 10  # Along an axis. Each takes over 2 KB until it is rounded.
_LIMBS = Form.of_one(np.dtype(np.int64))


def argmax(plan: Plan, x: Any) -> None:
    _extreme(plan, x, largest=True)


def argmin(plan: Plan, x: Any) -> None:
    _extreme(plan, x, largest=False)


def exact_sum(plan: Plan, x: Any, axis: Any) -> None:
    _exactly(plan, axis, x=x)


def exact_dot(plan: Plan, x: Any, y: Any, axis: Any) -> None:
    _exactly(plan, axis, x=x, y=y)


def exact_vdot(plan: Plan, x: Any, y: Any, axis: Any) -> None:
    _exactly(plan, axis, conjugate=True, x=x, y=y)


def _extreme(plan: Plan, x: Any, largest: bool) -> None:
    """Every rank picks among all ranks' best: the first NaN, or else the first of equals."""
    if isinstance(x, Mapping):
        return composed.by_key(plan, x)
    (value,) = Values.read(plan.name, "x", x)
    if value.dtype.kind not in "mM":
        reduction(plan.name, "max", value.dtype)
    find: Callable[[bool, Any], bytes] = engine.candidate if type(x) is np.ndarray else _candidate
    plan.opinion(FORM, (value.dtype, value.unit))
    plan.reconcile = _reconcile
    out, _ = gathers.gather_data(
        plan, plan.made(partial(find, largest), ["x"], objects.BYTES), 0, None
    )
    assert out
    nothing = partial(_all_empty, plan.name, plan.rank)
    pick = partial(engine.winner, largest, value.dtype, value.kind == PYTHON_SCALAR, nothing)
    plan.result = results.of_bytes(out, pick)


def _candidate(largest: bool, x: Any) -> bytes:
    array = as_array(x, "")
    if not on_device(array):
        return engine.candidate(largest, array)
    if not array.size:
        return engine.candidate(largest, np.empty(0, array.dtype))
    find = np.argmax if largest else np.argmin

    def at(index: int) -> Any:
        return array[(*np.unravel_index(index, array.shape), ...)].get()

    with array.device:
        best = at(index := int(find(array)))
        if subnormals.at_risk(array.dtype) and (
            array.dtype.kind == "c" or abs(best) < np.finfo(np.float32).tiny
        ):  # CuPy has compared subnormal values as zeros.
            best = at(index := int(find(subnormals.widened(array))))
        if best != best:  # Of several NaNs, CuPy finds any.
            index = int(np.argmax(array != array))
    return bytes(np.intp(index).tobytes() + best.tobytes())


def _all_empty(call: str, rank: int) -> NoReturn:
    raise collective_errors.on_all(ValueError(f"{call}: x is empty on all ranks"), rank)


def _reconcile(turn: Turn) -> Any:
    values = Values.read(turn.name, "x", turn.arguments["x"])
    best, rank, index = turn.again(x=adoption.adopt(turn, values).plain())
    return best.item() if values[0].kind == PYTHON_SCALAR else best, rank, index


def _exactly(plan: Plan, axis: Any, conjugate: bool = False, **operands: Any) -> None:
    if isinstance(operands["x"], Mapping):
        return composed.by_key(plan, **operands)
    plain = all(type(operand) is np.ndarray for operand in operands.values())
    for name, operand in operands.items():
        array = as_array(operand, plan.name, name)
        limbs.check(plan.name, name, np.empty(0, array.dtype))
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
    accumulate: Callable[..., Any] = exact.accumulate
    if not plain or len(operands) > 1:
        accumulate = partial(
            limbs.accumulate if plain else _accumulate, plan.name, conjugate=conjugate
        )
    x = plan.made(accumulate, list(operands), _LIMBS)
    total = plan.provide(None, x, _LIMBS)
    reductions.reduce_data(plan, x, total, [reduction(plan.name, "sum", _LIMBS.dtypes[0])], None)
    plan.result = results.arrays(total, _LIMBS, then=exact.rounded)


def _along_axis(conjugate: bool, turn: Turn) -> Any:
    def read() -> list[Any]:
        given = [as_array(turn.arguments[n], turn.name, n) for n in "xy" if n in turn.arguments]
        limbs.check_shapes(turn.name, *given)
        on_host = [array.get() if on_device(array) else array for array in given]
        return [np.moveaxis(array, turn.arguments["axis"], -1) for array in on_host]

    arrays = turn.confirm(read)
    shape = arrays[0].shape[:-1]
    told = set(turn.distinct((shape, any(array.dtype.kind == "c" for array in arrays))))
    if any(theirs != shape for theirs, _ in told):
        raise turn.dispute("shape off the axis")
    dtype = complex if any(is_complex for _, is_complex in told) else float
    sums, indices = np.empty(math.prod(shape), dtype), np.ndindex(shape)
    x, y = arrays[0], arrays[1] if len(arrays) > 1 else None
    for start in range(0, len(sums), _SUMS_AT_ONCE):
        own = [
            exact.accumulate(x[index], None if y is None else y[index], conjugate)
            for index in itertools.islice(indices, _SUMS_AT_ONCE)
        ]
        sums[start : start + len(own)] = list(
            map(exact.rounded, turn.comm.allreduce(np.array(own)))
        )
    result = sums.reshape(shape)
    return cupy().asarray(result) if on_device(as_array(turn.arguments["x"], "")) else result


def _accumulate(call: str, *operands: Any, conjugate: bool) -> Any:
    arrays = [as_array(operand, call) for operand in operands]
    limbs.check_shapes(call, *arrays)
    total: Any = 0
    for index in segments(arrays[0].shape, _STAGED) if any(map(on_device, arrays)) else [...]:
        parts = [array[index].get() if on_device(array) else array[index] for array in arrays]
        total = total + limbs.accumulate(call, *parts, conjugate=conjugate)
    return total
