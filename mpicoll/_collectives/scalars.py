"""Reductions of Python's numbers, and of the 64-bit NumPy scalars that mix with them.

These are folded as Python numbers while the ranks meet. So ranks may pass different types, and
integers are exact until the end, where a Python int that overflowed is caught on all ranks.
"""

import contextlib
import functools
import itertools
import marshal
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpicoll._base.arrays import on_device
from mpicoll._collectives.call import Call
from mpicoll._collectives.ops import Op, recipe
from mpicoll._collectives.values import ARRAY, PYTHON_SCALAR, DType, Value
from mpicoll._transport.steps import Steps

# What the ranks agree on in the place of a dtype.
TERM = "Python or 64-bit scalar"

# In the order in which they widen. A set of them is a bit mask.
_DTYPES = [np.dtype(name) for name in ("bool", "int64", "uint64", "float64", "complex128")]
_BITS = {dtype: 1 << index for index, dtype in enumerate(_DTYPES)}
_FLOAT = _BITS[np.dtype("float64")]

# A *term* stands for one rank's scalar, or for the fold of several. It holds the dtypes of the
# Python numbers among them; those of the others; those that cannot be widened, being arrays or
# having an `out`; and the value, which is None after an overflow.


def is_loose(value: Value) -> bool:
    x = value.x
    return not x.ndim and not on_device(x) and value.form().dtype in _BITS


def term_of(value: Value) -> tuple[Any, ...]:
    bit = _BITS[value.form().dtype]
    fixed = value.kind == ARRAY or value.target is not None
    python = value.kind == PYTHON_SCALAR
    return bit * python, bit * (not python), bit * fixed, value.x.item()


def term_of_float(value: float, python: bool) -> tuple[Any, ...]:
    return (_FLOAT, 0, 0, value) if python else (0, _FLOAT, 0, value)


def common_dtype(python: int, numpy: int, fixed: int) -> DType | None:
    """The dtype in which scalars of these dtypes meet, if they can."""
    widest = (python | numpy).bit_length() - 1
    if numpy.bit_count() > 1 or fixed not in (0, 1 << widest):
        return None
    return _DTYPES[widest]


def all_mix(masks: Sequence[Sequence[int] | None]) -> DType | None:
    """The common dtype of terms' first two fields. None stands for a value that is not loose."""
    python = numpy = 0
    for pair in masks:
        if pair is None:
            return None
        python, numpy = python | pair[0], numpy | pair[1]
    return common_dtype(python, numpy, 0)


def masks_of(value: Value) -> tuple[int, ...] | None:
    return term_of(value)[:2] if is_loose(value) else None


@functools.cache
def merger(op: Op) -> Callable[[Sequence[bytes]], bytes]:
    """Merges bodies that are lists of terms, entry by entry."""

    def merge(bodies: Sequence[bytes]) -> bytes:
        columns = zip(*map(marshal.loads, bodies), strict=True)
        return marshal.dumps([functools.reduce(functools.partial(_join, op), c) for c in columns])

    return merge


def prefixes(op: Op, terms: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """The folds of the first one, two and more terms, each with the dtypes of all."""
    folds = list(itertools.accumulate(map(tuple, terms), functools.partial(_join, op)))
    return [(*folds[-1][:3], fold[3]) for fold in folds]


def settle(call: Call, op: Op, fold: Sequence[Any], count: int, key: str) -> Steps[Any]:
    """The 0-d array for a fold of ``count`` terms. It raises on all ranks or on none."""
    python, numpy, fixed, value = fold
    dtype = common_dtype(python, numpy, fixed)
    if dtype is None:
        raise (yield from call.dispute("dtype" + (key and f" of {key[1:-1]}")))
    try:
        dtype = recipe(call.name, op, dtype).result
    except TypeError as error:
        raise call.fail_together(error) from None
    if op == "mean" and value is not None:
        value /= count
    if value is not None and dtype.kind in "iu":
        lowest = 0 if dtype.kind == "u" else -(2**63)
        wrapped = (value - lowest) % 2**64 + lowest
        value = wrapped if wrapped == value or not python else None
    if value is None:
        raise call.fail_together(
            OverflowError(
                f"{call.name}: the result{key and ' for x' + key} does not fit in {dtype}, and a "
                "Python int never wraps. Use floats, or allgather_object for larger integers."
            )
        )
    return np.array(value, dtype)


def _least(a: Any, b: Any) -> Any:
    if isinstance(a, complex) or isinstance(b, complex):
        return np.minimum(complex(a), complex(b)).item()
    return a if a != a or a < b else b


def _greatest(a: Any, b: Any) -> Any:
    if isinstance(a, complex) or isinstance(b, complex):
        return np.maximum(complex(a), complex(b)).item()
    return a if a != a or a > b else b


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "min": _least,
    "max": _greatest,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def _join(op: Op, low: Sequence[Any], high: Sequence[Any]) -> tuple[Any, ...]:
    a, b, value = low[3], high[3], None
    if a is not None and b is not None:
        with contextlib.suppress(ArithmeticError):
            value = _OPERATORS[op](a, b) if isinstance(op, str) else _apply(op, a, b)
    return low[0] | high[0], low[1] | high[1], low[2] | high[2], value


def _apply(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    if type(a) is type(b) is int and "OO->O" in ufunc.types:
        return ufunc(a, b, dtype=object)
    with np.errstate(all="ignore"):
        return ufunc(a, b).item()
