"""Reductions of all elements of all ranks to one value: argmax, argmin and the exact sums."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from mpicoll._base import limbs
from mpicoll._base.arrays import as_array, on_device, segments
from mpicoll._core import engine, exact
from mpicoll._plan import gathers, objects, reductions, results
from mpicoll._plan.ops import reduction
from mpicoll._plan.plan import FORM, Plan
from mpicoll._plan.turn import Turn
from mpicoll._plan.values import PYTHON_SCALAR, Form, Values

_STAGED = 1 << 22  # Elements of a device array that are on the host at one time.
_LIMBS = Form.of_one(np.dtype(np.int64))


def argmax(plan: Plan, x: Any) -> None:
    _extreme(plan, x, largest=True)


def argmin(plan: Plan, x: Any) -> None:
    _extreme(plan, x, largest=False)


def exact_sum(plan: Plan, x: Any) -> None:
    _exactly(plan, x=x)


def exact_dot(plan: Plan, x: Any, y: Any) -> None:
    _exactly(plan, x=x, y=y)


def exact_vdot(plan: Plan, x: Any, y: Any) -> None:
    _exactly(plan, conjugate=True, x=x, y=y)


def _extreme(plan: Plan, x: Any, largest: bool) -> None:
    """Every rank picks among all ranks' best: the first NaN, or else the first of equals."""
    (value,) = Values.read(plan.name, "x", x)
    if value.dtype.kind not in "mM":
        reduction(plan.name, "max", value.dtype)
    find: Callable[[bool, Any], bytes] = engine.candidate if type(x) is np.ndarray else _candidate
    plan.opinion(FORM, value.dtype)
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
    with array.device:
        index = int(np.argmax(array) if largest else np.argmin(array))
        best = array[(*np.unravel_index(index, array.shape), ...)].get()
        if best != best:  # Of several NaNs, CuPy finds any.
            index = int(np.argmax(array != array))
    return bytes(np.intp(index).tobytes() + best.tobytes())


def _all_empty(call: str, rank: int) -> NoReturn:
    error = ValueError(f"{call}: x is empty on all ranks")
    vars(error)["_echo"] = rank != 0
    raise error


def _reconcile(turn: Turn) -> Any:
    values = Values.read(turn.name, "x", turn.arguments["x"])
    best, rank, index = turn.again(x=gathers.adopt_dtypes(turn, values)[0])
    return best.item() if values[0].kind == PYTHON_SCALAR else best, rank, index


def _exactly(plan: Plan, conjugate: bool = False, **operands: Any) -> None:
    plain = all(type(operand) is np.ndarray for operand in operands.values())
    for name, operand in operands.items():
        array = as_array(operand, plan.name, name)
        limbs.check(plan.name, name, np.empty(0, array.dtype))
    accumulate: Callable[..., Any] = exact.accumulate
    if not plain or len(operands) > 1:
        accumulate = partial(
            limbs.accumulate if plain else _accumulate, plan.name, conjugate=conjugate
        )
    x = plan.made(accumulate, list(operands), _LIMBS)
    total = plan.provide(None, x, _LIMBS)
    reductions.reduce_data(plan, x, total, [reduction(plan.name, "sum", _LIMBS.dtypes[0])], None)
    plan.result = results.arrays(total, _LIMBS, then=exact.rounded)


def _accumulate(call: str, *operands: Any, conjugate: bool) -> Any:
    arrays = [as_array(operand, call) for operand in operands]
    limbs.check_shapes(call, *arrays)
    total: Any = 0
    for index in segments(arrays[0].shape, _STAGED) if any(map(on_device, arrays)) else [...]:
        parts = [array[index].get() if on_device(array) else array[index] for array in arrays]
        total = total + limbs.accumulate(call, *parts, conjugate=conjugate)
    return total
