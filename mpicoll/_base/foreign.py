"""Other libraries' arrays as NumPy's or CuPy's, and true advice for what is no array."""

import contextlib
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mpicoll._base import labels

_DLPACK_HOST = (1, 3)  # Ordinary and pinned memory.
_DLPACK_CUDA = (2, 13)  # Device and managed memory.
_LEGACY, _PER_THREAD = 1, 2  # DLPack's numbers for the default streams.
_BY_PICKLE = "use the calls that end in _object"


def view(x: Any, cupy: Callable[[], Any]) -> Any:
    """Over the same memory. An object that can only give a copy gives a read-only one."""
    if hasattr(x, "__dlpack_device__"):
        device = int(x.__dlpack_device__()[0])
        if device not in _DLPACK_HOST + _DLPACK_CUDA:
            raise TypeError(f"its DLPack device type {device} is neither host memory nor CUDA")
        library = np if device in _DLPACK_HOST else cupy()
        name = str(getattr(x, "dtype", ""))
        if name.startswith(("torch.bfloat16", "torch.float8")):
            return _narrow_floats(x, name.removeprefix("torch."), library)
        try:
            return _from_dlpack(library, x)
        except (BufferError, RuntimeError, TypeError):  # DLPack lacks some dtypes.
            if library is not np or not hasattr(type(x), "__array__"):
                raise
    if hasattr(x, "__cuda_array_interface__"):
        return cupy().asarray(x)
    if hasattr(x, "__array_interface__"):
        return np.asarray(x)
    with contextlib.suppress(TypeError):
        return np.asarray(memoryview(x))
    if not hasattr(type(x), "__array__"):
        raise TypeError("it offers neither DLPack, the buffer protocol nor __array__")
    if hasattr(type(x), "magnitude") and hasattr(x, "units"):  # pint would warn of the unit.
        return np.asanyarray(x.magnitude)
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        return np.asanyarray(x.__array__(copy=False))
    copy = np.asanyarray(x.__array__()).view()
    copy.flags.writeable = False
    return copy


def has_mask(x: Any) -> bool:
    """Whether it marks missing values in a way that its numbers alone do not show."""
    mask = getattr(type(x), "mask", None)
    if mask is not None and not callable(mask) and x.mask is not None:  # NumPy's and astropy's.
        return True
    if hasattr(type(x), "null_count"):  # Arrow's and Polars'.
        nulls = x.null_count() if callable(x.null_count) else x.null_count
        return bool(np.any(np.asarray(nulls)))
    if (pandas := sys.modules.get("pandas")) and hasattr(type(x), "isna"):
        table = isinstance(x, pandas.DataFrame)
        return any(
            getattr(column.dtype, "na_value", None) is pandas.NA and column.isna().any()
            for column in ([column for _, column in x.items()] if table else [x])
        )
    return False


def rounded_column(x: Any, array: Any) -> str | None:
    """The name of a column of integers that lost digits when ``x`` became this array of floats."""
    if array.dtype.kind not in "fc" or array.ndim != 2:
        return None
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(x, pandas.DataFrame):
        whole = [(at, x.columns[at]) for at, dtype in enumerate(x.dtypes) if dtype.kind != "f"]
        columns = ((at, name, x.iloc[:, at]) for at, name in whole)
    else:
        columns = ((at, name, x[name]) for at, name in enumerate(labels.column_names(x)))
    for at, name, column in columns:
        if (given := np.asarray(column)).dtype.kind in "iu":
            floats = array[:, at].real
            too_large = floats >= float(np.iinfo(given.dtype).max + 1)
            if too_large.any() or (floats.astype(given.dtype) != given).any():
                return repr(name)
    return None


def advice(x: Any) -> str:
    """What would work in the place of ``x``, which cannot be read as an array."""
    if isinstance(x, Mapping):
        return f"pass one of its arrays, or {_BY_PICKLE}"
    if (jax := sys.modules.get("jax")) and isinstance(x, jax.core.Tracer):
        return (
            "under jax.jit, grad or vmap it has no values yet, so make the call between your "
            "compiled functions, or in jax.experimental.io_callback(..., ordered=True)"
        )
    if hasattr(x, "toarray"):
        return f"make it dense with toarray(), pass a dict of its parts, or {_BY_PICKLE}"
    if getattr(x, "requires_grad", False):
        return "pass its detach()"
    with contextlib.suppress(Exception):
        if not np.asarray(x).dtype.hasobject:
            return f"convert it with np.asarray, or {_BY_PICKLE}"
    return _BY_PICKLE


def _from_dlpack(library: Any, x: Any) -> Any:
    """torch refuses a per-thread default stream, so it gets the legacy one, which that follows."""
    if library is np:
        return np.from_dlpack(x)

    def export(*, stream: int | None = None, **options: Any) -> Any:
        return x.__dlpack__(stream=_LEGACY if stream == _PER_THREAD else stream, **options)

    producer = types.SimpleNamespace(__dlpack__=export, __dlpack_device__=x.__dlpack_device__)
    return library.from_dlpack(producer)


def _narrow_floats(tensor: Any, name: str, library: Any) -> Any:
    """NumPy's DLPack does not know these, so they cross as integers."""
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError(f"NumPy has {name} only with the package ml_dtypes") from None
    dtype, torch = np.dtype(getattr(ml_dtypes, name)), sys.modules["torch"]
    bits = tensor.view(torch.int16 if dtype.itemsize == 2 else torch.int8)
    return _from_dlpack(library, bits).view(dtype)
