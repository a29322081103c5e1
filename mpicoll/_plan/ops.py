"""What each op means for each dtype."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mpicoll._base.arrays import DType
from mpicoll._core import engine

Op = str | np.ufunc

# In the order of the native kernels.
UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}

_NAMES = (*UFUNCS, "mean")
_FLOAT32, _FLOAT64, _INT64 = np.dtype("float32"), np.dtype("float64"), np.dtype("int64")
# Shares of an array are multiples of this many elements, which keeps them apart in the cache.
_SHARE_UNIT = 64


class Reduction(NamedTuple):
    name: str | None  # None for a caller's own ufunc, which is applied strictly in rank order.
    ufunc: np.ufunc
    wire: DType  # In which the ranks' values travel and are combined.
    result: DType
    mean: bool
    reducer: engine.Reducer

    @property
    def unit(self) -> int:
        return _SHARE_UNIT * self.wire.itemsize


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
def reduction(call: str, op: Op, dtype: DType) -> Reduction:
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
    name = None if isinstance(op, np.ufunc) else "sum" if op == "mean" else op
    ufunc = op if isinstance(op, np.ufunc) else UFUNCS[name or ""]
    return Reduction(name, ufunc, wide, dtype, op == "mean", _reducer(name, ufunc, wide))


def identity(call: str, op: Op, dtype: DType) -> np.ndarray[Any, Any]:
    """The result of an exclusive scan on rank 0."""
    value = None if op == "mean" else (UFUNCS[op] if isinstance(op, str) else op).identity
    if value is None:
        name = f'"{op}"' if isinstance(op, str) else op.__name__
        raise ValueError(
            f"{call}: op {name} has no identity for rank 0 to get, so it cannot be exclusive"
        )
    return np.asarray(value).astype(dtype)


def apply(ufunc: np.ufunc, left: Any, right: Any, out: Any) -> Any:
    # A floating-point trap on one rank would strand the others in mid-call.
    with np.errstate(all="ignore"):
        return ufunc(left, right, out=out)


@lru_cache(maxsize=256)
def _reducer(name: str | None, ufunc: np.ufunc, dtype: DType) -> engine.Reducer:
    # A negative exponent makes this loop raise, which only Python would notice.
    native = not (ufunc is np.power and dtype.kind == "i")
    kernel = -1 if name is None else list(UFUNCS).index(name)
    return engine.reducer(kernel, ufunc, dtype, native, apply)
