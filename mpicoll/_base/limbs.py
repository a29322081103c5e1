"""The local halves of exact sums: an array to integer limbs, and summed limbs to a float."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._core import exact

# Bools, integers, and the real and complex floats that float64 holds without loss.
_TYPE_CODES = frozenset("?bBhHiIlLqQefdFD")


def accumulate(
    call: str, x: NDArray[Any], y: NDArray[Any] | None = None, *, conjugate: bool = False
) -> NDArray[np.int64]:
    """The sum of ``x``, of ``x * y``, or with ``conjugate`` of ``x.conj() * y``, unrounded.

    The vector has one length for all inputs. The element-wise sum of up to 2**31 such vectors
    stands for the exact sum of all their terms. ``call`` is the name that errors give.
    """
    check(call, "x", x)
    if y is not None:
        check(call, "y", y)
        check_shapes(call, x, y)
    return exact.accumulate(x, y, conjugate)


def rounded(limbs: NDArray[np.int64]) -> float | complex:
    """The float64 nearest to a sum, ties to even. It is complex if any operand was."""
    return exact.rounded(limbs)


def check_shapes(call: str, x: NDArray[Any], y: NDArray[Any] | None = None) -> None:
    if y is not None and x.shape != y.shape:
        raise ValueError(
            f"{call} pairs elements by index, so x and y need one shape on each rank, "
            f"not {x.shape} and {y.shape}."
        )


def check(call: str, name: str, array: NDArray[Any]) -> None:
    if type(array) is not np.ndarray:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{call} needs an array as {name}, not {type(array).__name__}.")
        masked = sys.modules.get("numpy.ma")
        if masked and isinstance(array, masked.MaskedArray):
            raise TypeError(f"{call} would ignore the mask of {name}. Pass {name}.filled(0).")
    if array.dtype.char not in _TYPE_CODES and array.dtype.name != "bfloat16":
        raise TypeError(
            f"{call} takes bools, integers, and real or complex floats of up to double precision, "
            f"but {name} is {array.dtype}. Convert it with astype."
        )
