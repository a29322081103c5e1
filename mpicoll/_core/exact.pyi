"""Sums without rounding. The headers in ``csrc/kernels/exact`` tell how.

``kernels`` is an index into ``kernel_names()``. No result depends on it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

def accumulate(
    x: NDArray[Any], y: NDArray[Any] | None = None, conjugate: bool = False, kernels: int = 0, /
) -> NDArray[np.int64]:
    """The sum of ``x``, of ``x * y``, or with ``conjugate`` of ``x.conj() * y``, as integer limbs.

    The vector has one length for all inputs. The element-wise sum of up to 2**31 such vectors
    stands for the exact sum of all their terms.
    """

def rounded(limbs: NDArray[np.int64], /) -> float | complex:
    """The float64 nearest to a sum, ties to even. It is complex if any operand was."""

def bound(
    x: NDArray[Any],
    y: NDArray[Any] | None,
    conjugate: bool,
    axis: int,
    out: NDArray[np.complex128],
    kernels: int = 0,
    /,
) -> None:
    """Writes lower bounds on the sums along ``axis`` to ``out[0]``, and on their negatives to
    ``out[1]``, unless there are no terms. The last axis is for the real and imaginary parts.

    A bound is the sum of the two floats in a complex number. Elements are read in C order.
    """

add_below: np.ufunc
"""Of two lower bounds, one on their sum."""
round_between: np.ufunc
"""Of the two bounds on a sum, its nearest float64, or NaN if they do not tell."""

def kernel_names() -> tuple[str, ...]:
    """The instruction sets that this processor has kernels for, fastest first."""
