"""What each op means for each dtype."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mpicoll._collectives.values import DType
from mpicoll._transport.fold import UFUNCS, Fold

Op = str | np.ufunc

_NAMES = (*UFUNCS, "mean")
_FLOAT32, _FLOAT64, _INT64 = np.dtype("float32"), np.dtype("float64"), np.dtype("int64")


class Recipe(NamedTuple):
    fold: Fold  # Its dtype is the one in which the ranks' values are combined.
    result: DType
    mean: bool


def checked_op(call: str, op: Any) -> Op:
    if isinstance(op, np.ufunc):
        if (op.nin, op.nout, op.signature) != (2, 1, None):
            raise TypeError(f"{call}: op {op.__name__} does not map two elements to one")
        return op
    names = ", ".join(f'"{name}"' for name in _NAMES)
    if not isinstance(op, str):
        raise TypeError(f"{call}: op must be one of {names}, or a NumPy ufunc, not {op!r:.80}")
    if op not in _NAMES:
        raise ValueError(f'{call}: op is "{op}", but must be one of {names}, or a NumPy ufunc')
    return str(op)


@lru_cache(maxsize=256)
def recipe(call: str, op: Op, dtype: DType) -> Recipe:
    narrow = dtype.name.startswith(("float16", "bfloat16", "float8"))
    if dtype.kind not in "biufc" and not narrow:
        raise TypeError(
            f"{call}: dtype {dtype} cannot be reduced, only numeric and bool ones can. Any dtype "
            "can be gathered."
        )
    wide = _FLOAT32 if narrow else dtype
    if isinstance(op, np.ufunc):
        try:
            gives = op.resolve_dtypes((wide, wide, None))[2]
        except TypeError:
            raise TypeError(f"{call}: op {op.__name__} is not defined for dtype {dtype}") from None
        if gives != wide:
            raise TypeError(
                f"{call}: op {op.__name__} turns {dtype} into {gives}, but a reduction keeps its "
                "dtype; convert x first"
            )
    elif op in ("and", "or", "xor") and dtype.kind not in "biu":
        raise TypeError(f'{call}: op "{op}" is bitwise, for bools and integers, not for {dtype}')
    elif op == "mean" and dtype.kind in "biu":
        dtype = wide = _FLOAT64
    elif op == "sum" and dtype.kind == "b":
        dtype = wide = _INT64
    return Recipe(Fold("sum" if op == "mean" else op, wide), dtype, op == "mean")


def identity(call: str, op: Op, dtype: DType) -> np.ndarray[Any, Any]:
    """The result of an exclusive scan on rank 0."""
    value = None if op == "mean" else (UFUNCS[op] if isinstance(op, str) else op).identity
    if value is None:
        name = f'"{op}"' if isinstance(op, str) else op.__name__
        raise ValueError(
            f"{call}: op {name} has no identity for rank 0 to get, so it cannot be exclusive"
        )
    return np.asarray(value).astype(dtype)
