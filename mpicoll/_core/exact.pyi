"""Sums without rounding. ``mpicoll._base.limbs`` checks the arguments and explains the results."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

def accumulate(
    x: NDArray[Any], y: NDArray[Any] | None, conjugate: bool, kernels: int = 0, /
) -> NDArray[np.int64]:
    """``kernels`` is an index into ``kernel_names()``. The result does not depend on it."""

def rounded(limbs: NDArray[np.int64], /) -> float | complex: ...
def kernel_names() -> tuple[str, ...]:
    """The instruction sets that this processor has kernels for, fastest first."""
