"""argmax and argmin, over all ranks' elements."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np

from mpicoll._base import collective_errors, subnormals
from mpicoll._base.arrays import as_array, on_device
from mpicoll._calls import adoption, composed, gathers, objects
from mpicoll._core import engine
from mpicoll._schedule import results
from mpicoll._schedule.ops import reduction
from mpicoll._schedule.plan import FORM, Plan
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import PYTHON_SCALAR, Values


def argmax(plan: Plan, x: Any) -> None:
    _extreme(plan, x, largest=True)


def argmin(plan: Plan, x: Any) -> None:
    _extreme(plan, x, largest=False)


def _extreme(plan: Plan, x: Any, largest: bool) -> None:
    """Every rank picks among all ranks' best: the first NaN, or else the first of equals."""
    if isinstance(x, Mapping):
        return composed.by_key(plan, x)
    (value,) = Values.read(plan.name, "x", x)
    if value.dtype.kind not in "mM":
        reduction(plan.name, "max", value.dtype)
    find: Callable[[bool, Any], bytes] = engine.candidate if type(x) is np.ndarray else _candidate
    plan.sign_optional(FORM, (value.dtype, value.unit))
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
