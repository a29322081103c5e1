"""Python's numbers, and the NumPy scalars that mix with them.

Ranks may pass different types of these, and a Python int never wraps. While all pass one dtype and
no int can overflow, they are arrays like any other. Otherwise they meet in the dtype that NumPy
promotes them to, and if that is an integer of 64 bits they are reduced here, as Python ints.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._base.arrays import DType
from mpicoll._schedule.ops import Op, reduction
from mpicoll._schedule.values import ARRAY, PYTHON_SCALAR, Value

# What the ranks agree on in the place of a dtype.
TERM = "scalar"

# The native entry puts a Python int's class in the key: the first of these that bounds its bits.
_INT_CLASSES = 7, 15, 31, 39, 47, *range(48, 64)
_NEVER_GROW = {"min", "max", "and", "or", "xor"} | {
    *(np.minimum, np.maximum, np.fmin, np.fmax, np.gcd),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor),
}
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


class ScalarKind(NamedTuple):
    dtype: DType
    python: bool
    fixed: bool  # It cannot be widened, being an array or having an `out`.


_KINDS = [
    ScalarKind(np.dtype(code), python, fixed)
    for python, codes in ((False, "?bBhHiIqQefdgFDG"), (True, "?qdD"))
    for code in codes
    for fixed in (False, True)
]


def is_promotable(value: Value) -> bool:
    number = value.dtype.kind in "biufc" and value.dtype.isbuiltin != 2
    return number and not value.array.ndim and not value.device


def kind_of(value: Value) -> ScalarKind | None:
    if not is_promotable(value):
        return None
    return ScalarKind(value.dtype, value.kind == PYTHON_SCALAR, False)


def bit_of(value: Value, has_out: bool) -> int:
    """A set of the kinds of scalars to be reduced is these bits, or-ed together."""
    fixed = value.kind == ARRAY or has_out
    return 1 << _KINDS.index(ScalarKind(value.dtype, value.kind == PYTHON_SCALAR, fixed))


@functools.lru_cache(maxsize=256)
def meeting(bits: int) -> tuple[DType | None, bool]:
    """The dtype in which such a set meets, if it can, and whether none of it is Python's."""
    kinds = [kind for place, kind in enumerate(_KINDS) if bits >> place & 1]
    return common_dtype(kinds), not any(kind.python for kind in kinds)


def common_dtype(kinds: Iterable[ScalarKind | None]) -> DType | None:
    """The dtype in which these scalars meet, if they are all promotable and can."""
    distinct = set(kinds)
    promotable = [kind for kind in distinct if kind]
    if (
        len(promotable) < len(distinct)
        or len({kind.dtype for kind in promotable if not kind.python}) > 1
    ):
        return None
    common = np.result_type(*(k.dtype.type().item() if k.python else k.dtype for k in promotable))
    return None if any(kind.fixed and kind.dtype != common for kind in promotable) else common


def may_overflow(value: Value, op: Op, size: int) -> bool:
    """Whether 64 bits might not do for a Python int of this one's class, on this many ranks."""
    if value.kind != PYTHON_SCALAR or value.dtype.kind != "i":
        return False
    number = value.array.item()
    bits = next(n for n in _INT_CLASSES if max(number, ~number).bit_length() <= n)
    if op in ("sum", np.add, "mean"):
        return bits + (size - 1).bit_length() > (53 if op == "mean" else 63)
    if op in ("prod", np.multiply):
        return bits * size >= 63
    return op not in _NEVER_GROW or (op is np.gcd and bits == 63)


def prefixes(op: Op, numbers: Sequence[int]) -> list[Any]:
    """The reductions of the first one, two and more numbers. None stands for an overflow."""
    return list(itertools.accumulate(numbers, functools.partial(_join, op)))


def settle(call: str, op: Op, number: Any, count: int, dtype: DType, wraps: bool, key: str) -> Any:
    """The 0-d array for a reduction of ``count`` numbers that meet in ``dtype``."""
    dtype = reduction(call, op, dtype).result
    if op == "mean" and number is not None:
        number /= count
    if number is not None and dtype.kind in "iu":
        lowest = 0 if dtype.kind == "u" else -(2**63)
        wrapped = (number - lowest) % 2**64 + lowest
        number = wrapped if wraps or wrapped == number else None
    if number is None:
        raise OverflowError(
            f"{call}: the result{key and f' for x[{key}]'} does not fit in {dtype}, and a Python "
            "int never wraps. Use floats, or allgather_object for larger integers."
        )
    return np.array(number, dtype)


def _join(op: Op, a: Any, b: int) -> Any:
    if a is None:
        return None
    if isinstance(op, str):
        return _OPERATORS[op](a, b)
    with contextlib.suppress(ArithmeticError), np.errstate(all="ignore"):
        return op(a, b, dtype=object) if "OO->O" in op.types else op(a, b).item()
    return None
