"""A binary operation, ready to be applied to arrays of one dtype."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpicoll._base.arrays import Array, on_device
from mpicoll._core import engine

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Fold:
    def __init__(self, op: str | np.ufunc, dtype: np.dtype[Any]) -> None:
        # None for a caller's own ufunc, which need not commute.
        self.name = op if isinstance(op, str) else None
        self.ufunc = UFUNCS[op] if isinstance(op, str) else op
        self.dtype = dtype
        # The vectorised kernel for host arrays, where there is one.
        self.kernel = engine.kernel(op, dtype) if isinstance(op, str) else None
        # The same fold for arrays that travel as bytes.
        self.merge: Callable[[Sequence[bytes]], bytes] = (
            self._merge if self.kernel is None else partial(engine.fold_bytes, self.kernel)
        )

    def __call__(self, out: Array, sources: Sequence[Array]) -> None:
        """Folds flat, contiguous sources from left to right. ``out`` may be one of them."""
        if self.kernel is not None and not on_device(out):
            engine.fold(self.kernel, out, sources)
        elif len(sources) == 1:
            out[...] = sources[0]
        else:
            # A floating-point trap on one rank would strand the others in mid-call.
            with np.errstate(all="ignore"):
                total = sources[0]
                for source in sources[1:-1]:
                    total = self.ufunc(total, source)
                self.ufunc(total, sources[-1], out=out)

    def _merge(self, bodies: Sequence[bytes]) -> bytes:
        sources = [np.frombuffer(body, self.dtype) for body in bodies]
        out = np.empty_like(sources[0])
        self(out, sources)
        return out.tobytes()
