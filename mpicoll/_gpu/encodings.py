"""Brings reductions that NCCL lacks, or gets wrong by NumPy's rules, to a dtype that it has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpicoll._base.arrays import Array, cupy
from mpicoll._gpu import library

_OPS = ("sum", "prod", "min", "max", "mean")


class Encoding(NamedTuple):
    reduction: library.Reduction
    wire: np.dtype[Any]  # What NCCL reduces.
    divisor: int  # For a mean.
    nan_key: int | None  # For floats that travel as integers: the key that beats all others.

    def wrap(self, x: Array, out: Array | None) -> tuple[Array, Array, Callable[[], None] | None]:
        """The arrays for NCCL, and what to call after it to complete ``out``."""
        sent = x if x.dtype == self.wire else self._encode(x)
        if out is None or (sent is x and self.divisor == 1):
            return sent, out, None
        got = out if sent is x else cupy().empty(out.shape, self.wire)
        return sent, got, lambda: self._decode(got, out)

    def _encode(self, x: Array) -> Array:
        if self.nan_key is None:
            return x.astype(self.wire)
        floats = x.astype(f"f{self.wire.itemsize}", copy=False)
        return cupy().where(cupy().isnan(floats), self.wire.type(self.nan_key), self._key(floats))

    def _decode(self, got: Array, out: Array) -> None:
        if self.nan_key is not None:
            got = self._key(got).view(f"f{self.wire.itemsize}")
        if self.divisor > 1:
            cupy().divide(got, self.divisor, out=got)
        if got is not out:
            cupy().copyto(out, got, casting="unsafe")

    def _key(self, x: Array) -> Array:
        """Swaps the bits of floats with integers in the same order. The extreme keys give NaNs."""
        bits = x.view(self.wire)
        return cupy().where(bits < 0, bits ^ self.wire.type(np.iinfo(self.wire).max), bits)


def choose(call: str, op: str, dtype: np.dtype[Any], size: int) -> Encoding:
    if not isinstance(op, str) or op not in _OPS:
        raise ValueError(f"{call}: op is {op!r}, but must be one of {', '.join(map(repr, _OPS))}")
    real = dtype.kind == "f" or dtype.name == "bfloat16"
    wire, nan_key = dtype, None
    if real and op in ("min", "max"):
        wire = np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)
        nan_key = int(getattr(np.iinfo(wire), op))
    elif dtype.itemsize == 2 and (real or dtype.kind in "iu"):
        wire = np.dtype(np.float32 if real else np.int32)
    reduction = library.reduction("sum" if op == "mean" else op, wire)
    if reduction is None or (op == "mean" and wire.kind not in "fc"):
        raise TypeError(
            f"{call}: NCCL has no {op} of {dtype} that keeps the dtype; convert the arrays, or use "
            "a communicator from mpicoll.init"
        )
    return Encoding(reduction, wire, size if op == "mean" else 1, nan_key)
