"""Processors disagree on the bits of a long double, and NumPy calls them all ``<f16``."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BY_MANTISSA = {63: "x87", 112: "binary128", 105: "double-double", 52: "binary64"}
#: This machine's format.
NATIVE = _BY_MANTISSA.get(np.finfo(np.longdouble).nmant, "unknown")
REMEDY = "Load it on the kind of processor that saved it, and save it as float64."


def occur_in(dtype: np.dtype[Any]) -> bool:
    if dtype.names is None:
        return dtype.base.char in "gG" or (dtype.base.names is not None and occur_in(dtype.base))
    return any(occur_in(dtype[name]) for name in dtype.names)


def checked(x: NDArray[Any], owner: str = "the file") -> NDArray[Any]:
    """Raises if some have bits that only the other of the two common formats gives a number.

    An x87 number reads as a subnormal binary128, below 1e-4931. A binary128 often lacks the leading
    one that x87 stores.
    """
    for field in _fields(x):
        if field.itemsize == 16 and field.size:
            little = np.ascontiguousarray(field, field.dtype.newbyteorder("<"))
            words = little.reshape(-1).view("<u2").reshape(-1, 8)
            has_exponent, has_one = words[:, 4] & 0x7FFF != 0, words[:, 3] >> 15 != 0
            foreign = {"x87": ~has_one, "binary128": has_one & (words[:, 7] == 0)}.get(
                NATIVE, False
            )
            if (has_exponent & foreign).any():
                raise ValueError(
                    f"{owner} holds long doubles that are not in this processor's format, "
                    f"{NATIVE!r}. {REMEDY}"
                )
    return x


def _fields(x: NDArray[Any]) -> Iterator[NDArray[Any]]:
    for name in x.dtype.names or ():
        yield from _fields(x[name])
    if x.dtype.type in (np.longdouble, np.clongdouble):
        yield from (x.real, x.imag) if x.dtype.kind == "c" else (x,)
