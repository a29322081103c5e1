"""Reductions of all elements of all ranks to one value: argmax, argmin and the exact sums."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np

from mpicoll._base import limbs as _exact
from mpicoll._base.arrays import as_array, on_device, segments
from mpicoll._collectives import scalars
from mpicoll._collectives.call import Call
from mpicoll._collectives.ops import recipe
from mpicoll._collectives.values import ARRAY, NUMPY_SCALAR, Value, as_kind
from mpicoll._core import engine
from mpicoll._transport.steps import Steps

_STAGED = 1 << 22  # Elements of a device array that are on the host at one time.
# Elements up to which an exact sum tries the lane. If that declines, they are added up again.
_QUICK = 1 << 18


def argmax(call: Call, x: Any) -> Steps[tuple[Any, int, int]]:
    return _extreme(call, x, np.argmax)


def argmin(call: Call, x: Any) -> Steps[tuple[Any, int, int]]:
    return _extreme(call, x, np.argmin)


def exact_sum(call: Call, x: Any) -> Steps[float | complex]:
    return _exactly(call, x)


def exact_dot(call: Call, x: Any, y: Any) -> Steps[float | complex]:
    return _exactly(call, x, y)


def exact_vdot(call: Call, x: Any, y: Any) -> Steps[float | complex]:
    return _exactly(call, x, y, conjugate=True)


def exact_on_lane(lane: engine.Lane, general: Callable[..., Any]) -> Callable[..., Any]:
    """Stands in for the method of an exact sum, and spares short plain arrays the general path."""
    name = general.__name__
    add_up = engine.Shortcut(lane, name, None)
    count = 1 if name == "exact_sum" else 2
    conjugate = name == "exact_vdot"

    @wraps(general)
    def exact(*arrays: Any, **named: Any) -> Any:
        try:
            plain = len(arrays) == count and type(arrays[0]) is type(arrays[-1]) is np.ndarray
            quick = plain and not named and arrays[0].size <= _QUICK
            limbs = _exact.accumulate(name, *arrays, conjugate=conjugate) if quick else None
        except Exception:  # The general path raises it, on all ranks.
            limbs = None
        if limbs is None or add_up(limbs) is None:
            return general(*arrays, **named)
        return _exact.rounded(limbs)

    return exact


def _extreme(call: Call, x: Any, pick: Callable[..., Any]) -> Steps[tuple[Any, int, int]]:
    """The ranks merge their best candidates: one for each dtype, so that a mismatch shows."""
    value = Value(call.name, x, None)
    array, dtype = value.x, value.form().dtype
    if dtype.kind not in "mM":
        recipe(call.name, "max", dtype)
    call.nbytes = array.nbytes
    mine = {}
    if array.size:
        index = int(pick(array))
        best = array[(*np.unravel_index(index, array.shape), ...)]
        if on_device(best):
            best = best.get()
            if best != best:  # Of several NaNs, CuPy finds any.
                index = int(np.argmax(array != array))
        mine[dtype, scalars.masks_of(value)] = call.rank, index, best.astype(dtype)

    merged = yield from call.open((), pickle.dumps(mine), partial(_merge, pick))
    candidates = pickle.loads(merged)
    if not candidates:
        raise call.fail_together(ValueError(f"{call.name}: x is empty on all ranks"))
    dtypes, masks = zip(*candidates, strict=True)
    if len(set(dtypes)) > 1 and scalars.all_mix(masks) is None:
        raise (yield from call.dispute("dtype"))
    rank, index, best = _best(pick, list(candidates.values()))
    return as_kind(best, NUMPY_SCALAR if value.kind == ARRAY else value.kind), rank, index


def _merge(pick: Callable[..., Any], bodies: Sequence[bytes]) -> bytes:
    rivals: dict[Any, list[Any]] = {}
    for body in bodies:
        for key, candidate in pickle.loads(body).items():
            rivals.setdefault(key, []).append(candidate)
    return pickle.dumps({key: _best(pick, candidates) for key, candidates in rivals.items()})


def _best(pick: Callable[..., Any], candidates: list[Any]) -> Any:
    """NumPy picks the first NaN, or else the first of equals."""
    candidates.sort(key=lambda candidate: candidate[0])
    return candidates[pick(np.stack([value for _, _, value in candidates]))]


def _exactly(call: Call, *operands: Any, conjugate: bool = False) -> Steps[float | complex]:
    arrays = [
        as_array(operand, call.name, name) for operand, name in zip(operands, "xy", strict=False)
    ]
    call.nbytes = sum(array.nbytes for array in arrays)
    shapes = [array.shape for array in arrays]
    if len(set(shapes)) > 1:
        raise ValueError(
            f"{call.name} pairs elements by index, so x and y need one shape on each rank, "
            f"not {shapes[0]} and {shapes[1]}"
        )
    staged = any(map(on_device, arrays))
    limbs: Any = 0
    for index in segments(shapes[0], _STAGED) if staged else [...]:
        parts = [array[index].get() if on_device(array) else array[index] for array in arrays]
        limbs = limbs + _exact.accumulate(call.name, *parts, conjugate=conjugate)
    fold = recipe(call.name, "sum", limbs.dtype).fold
    merged = yield from call.open((), limbs.tobytes(), fold.merge)
    return _exact.rounded(np.frombuffer(merged, limbs.dtype))
