"""MATLAB's arrays, as its files of version 7.3 hold them in HDF5."""

from typing import Any

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll.io._formats.array import Converted, FileArray, Transposed
from mpicoll.io._formats.chunked import Chunked

#: The groups in which it keeps the contents of cells and objects.
HIDDEN = ("#refs#/", "#subsystem#/")

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {"double": "f8", "single": "f4", "logical": "?", "char": "U1"} | {n: n for n in _INTEGERS}


def array(found: Any, stored: FileArray, what: str) -> FileArray:
    """``stored`` has the numbers of the h5py dataset ``found``."""
    name = found.attrs["MATLAB_class"]
    name = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
    dtype = np.dtype(_DTYPES.get(name, object))
    if found.attrs.get("MATLAB_empty"):  # Its shape is stored in place of its numbers.
        shape = found[...].ravel().tolist() if found.size <= 64 else []
        if 0 not in shape:
            raise ValueError(f"{what} is marked as empty, but does not hold an empty shape")
        return Chunked(_Empty(tuple(shape), dtype), what)
    if stored.dtype.names == ("real", "imag") and not dtype.hasobject:
        if dtype.kind == "f" or dtype.itemsize < 8:  # No complex type holds all 64-bit integers.
            stored = Converted(stored, np.result_type(dtype, np.complex64), _complex)
    elif dtype.kind == "U":
        stored = Converted(stored, dtype, lambda x: x.astype(np.uint32).view(dtype))
    elif dtype.kind in "bO":  # An object's numbers only tell MATLAB where to find it.
        stored = Converted(stored, dtype, lambda x: x.astype(dtype))
    return Transposed(stored)


def _complex(x: Array) -> Array:
    values = np.empty(x.shape, np.result_type(x.dtype["real"], np.complex64))
    values.real, values.imag = x["real"], x["imag"]
    return values


class _Empty:
    chunks = None

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
