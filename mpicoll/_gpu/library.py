"""CuPy's binding of NCCL: loading it, its codes, and its errors."""

import contextlib
import ctypes
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mpicoll.errors import NcclError

BYTE = 1  # ncclUint8
LARGEST_BROADCAST = 1 << 30  # Bytes in one call. CuPy 13 takes the count as a C int.

_TYPES = {"i1": 0, "u1": 1, "i4": 2, "u4": 3, "i8": 4, "u8": 5, "f4": 7, "f8": 8}
_OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3}
_ON_BOOLS = {"prod": "min", "and": "min", "min": "min", "or": "max", "max": "max"}


class Reduction(NamedTuple):
    type: int
    op: int
    per_item: int  # NCCL's elements in one of the array's.


@functools.cache
def reduction(op: str | None, dtype: np.dtype[Any]) -> Reduction | None:
    """NCCL's codes, where it gives NumPy's answer. Its min and max of floats drop NaN."""
    kind, size, per_item = dtype.kind, dtype.itemsize, 1
    if kind == "b":
        kind, op = "u", _ON_BOOLS.get(op or "")
    elif kind == "c" and op == "sum":
        kind, size, per_item = "f", size // 2, 2
    if f"{kind}{size}" not in _TYPES or op not in _OPS or (kind == "f" and op in ("min", "max")):
        return None
    return Reduction(_TYPES[f"{kind}{size}"], _OPS[op], per_item)


@functools.cache
def load() -> Any:
    """``cupy.cuda.nccl``, which imports even where NCCL is missing."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = importlib.import_module("cupy.cuda.nccl")
    except ImportError as error:
        reason = f"CuPy did not load ({error})"
    else:
        if module.available:
            return module
        reason = "CuPy did not find libnccl.so.2"
    raise NcclError(
        f"NCCL is not available: {reason}; install mpicoll with the extra cuda12 or cuda13"
    )


def version() -> tuple[int, int, int]:
    with failures("asking for its version"):
        code = load().get_version()
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return major, *divmod(rest, 100)


@contextlib.contextmanager
def failures(doing: str) -> Iterator[None]:
    """Turns CuPy's errors in the block into ``NcclError``."""
    try:
        yield
    except (load().NcclError, KeyError) as error:
        raise explained(error, doing) from None


def explained(error: Exception, doing: str) -> NcclError:
    # CuPy raises KeyError for a code that is newer than its table.
    status = f"error {error}" if isinstance(error, KeyError) else str(error)
    reason = _last_warning() or "set NCCL_DEBUG=WARN for its reason"
    return NcclError(f"NCCL failed while {doing}: {status}; {reason}")


@contextlib.contextmanager
def grouped() -> Iterator[None]:
    """NCCL launches the calls of the block together, at its end."""
    load().groupStart()
    try:
        yield
    finally:
        load().groupEnd()


def _last_warning() -> str:
    """The reason behind a status code, which CuPy does not wrap."""
    try:
        function = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetLastError
    except (OSError, AttributeError):
        return ""
    function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_char_p
    return str((function(None) or b"").decode(errors="replace").strip())
