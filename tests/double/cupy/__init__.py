"""A host-side double of the part of CuPy that mpicoll uses. Passing on it is no run on a GPU.

It refuses what CuPy refuses, and runs work late, in stream order. Its settings:

CUPY_DOUBLE_GPUS     GPUs in the machine (4); CUDA_VISIBLE_DEVICES chooses among them
CUPY_DOUBLE_VERSION  the CuPy to imitate, 13 or 14
CUPY_DOUBLE_FAULTS   failures to inject, as _machine.faults lists them
"""

import types

import numpy as np

from cupy import _array, _machine, _streams, cuda
from cupy._array import ndarray, ufunc
from cupy._kernels import RawKernel, RawModule

__all__ = ["RawKernel", "RawModule", "cuda", "ndarray", "ufunc"]
__version__ = f"{_machine.VERSION}.0.0+double"

_UFUNCS = """absolute add bitwise_and bitwise_or bitwise_xor conjugate cos divide equal exp
floor_divide fmax fmin gcd greater greater_equal hypot invert isfinite isnan lcm less less_equal
log logaddexp logaddexp2 logical_and logical_not logical_or logical_xor maximum minimum multiply
negative not_equal power remainder sin sqrt square subtract true_divide"""
_EAGER = """all allclose any arange array_equal concatenate cumsum dot eye linspace
max mean min nonzero prod stack sum take unique vdot where"""
_TYPES = """bool_ complex64 complex128 dtype float16 float32 float64 inf int8 int16 int32 int64 nan
newaxis pi uint8 uint16 uint32 uint64"""

globals().update({name: ufunc(getattr(np, name)) for name in _UFUNCS.split()})
globals().update({name: _array.eagerly(getattr(np, name)) for name in _EAGER.split()})
globals().update({name: getattr(np, name) for name in _TYPES.split()})


def _add_at(array, index, values):
    if array.dtype.char not in "ilILqQefd":
        raise TypeError("cupy.add.at only supports int32, float16, float32, float64 and the like")
    target, where, source = _array.operand(array), _array.host_index(index), _array.operand(values)
    _streams.launch(lambda: np.add.at(target, where, source))


def _last_nan_first(pick):
    """Of several NaNs, CuPy's argmax and argmin may give any."""

    def index(host):
        nans = np.flatnonzero(host != host)
        return nans[-1] if len(nans) else pick(host)

    return _array.eagerly(index)


argmax, argmin = _last_nan_first(np.argmax), _last_nan_first(np.argmin)
globals()["add"].at = _add_at


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def full(shape, fill_value, dtype=None, order="C"):
    result = empty(shape, dtype or np.array(fill_value).dtype, order)
    result.fill(fill_value)
    return result


def zeros(shape, dtype=float, order="C"):
    return full(shape, 0, dtype, order)


def ones(shape, dtype=float, order="C"):
    return full(shape, 1, dtype, order)


def empty_like(prototype, dtype=None, order="K", shape=None):
    order = order if order in "CF" else "F" if prototype.flags.fnc else "C"
    return empty(prototype.shape if shape is None else shape, dtype or prototype.dtype, order)


def zeros_like(prototype, dtype=None):
    return zeros(prototype.shape, dtype or prototype.dtype)


def _imported(host, owner, device=-1):
    low, high = np.lib.array_utils.byte_bounds(host)
    memory = cuda.UnownedMemory(low, high - low, owner, device)
    pointer = cuda.MemoryPointer(memory, host.ctypes.data - low)
    return ndarray(host.shape, host.dtype, pointer, host.strides)


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        return (a if a.device == cuda.Device() else a.copy()).astype(
            dtype or a.dtype, order or "K", copy=False
        )
    if interface := getattr(a, "__cuda_array_interface__", None):
        host = np.asarray(types.SimpleNamespace(__array_interface__=interface))
        return asarray(_imported(host, a), dtype, order)
    return _array.upload(np.asarray(a, dtype), order or "K")


def array(obj, dtype=None, order="K"):
    return asarray(obj, dtype).copy(order)


def ascontiguousarray(a, dtype=None):
    """Unlike NumPy's, it takes device arrays only. Like NumPy's, it gives at least one axis."""
    _array.operand(a)
    result = a.astype(dtype or a.dtype, "C", copy=False)
    return result if result.ndim else result.reshape(1)


def asfortranarray(a):
    return a.astype(a.dtype, "F", copy=False)


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def copyto(dst, src, casting="same_kind"):
    source = _array.operand(src)
    if isinstance(src, ndarray) and not np.can_cast(source.dtype, dst.dtype, casting):
        raise TypeError(f"Cannot cast {src.dtype} to {dst.dtype} in {casting} casting mode")
    _array.assign(dst, src)


def from_dlpack(array):
    kind, device = array.__dlpack_device__()
    if kind != 2:
        raise TypeError("CPU arrays cannot be directly imported to CuPy.")
    with cuda.Device(device):
        tensor = array.__dlpack__(stream=cuda.get_current_stream().ptr or 1).tensor
    return _imported(tensor._host, tensor, device)


def broadcast_to(array, shape):
    strides = np.broadcast_to(array._host, shape).strides
    return ndarray(shape, array.dtype, array.data, strides)


def moveaxis(a, source, destination):
    return a._view(np.moveaxis(a._host, source, destination))


def may_share_memory(a, b):
    """Like CuPy's, it misses an overlap between arrays that were imported one by one."""
    both = isinstance(a, ndarray) and isinstance(b, ndarray)
    return both and a.data.mem.ptr == b.data.mem.ptr and np.may_share_memory(a._host, b._host)


def ndim(a):
    return a.ndim


def shape(a):
    return a.shape


def get_array_module(*args):
    import cupy

    return cupy if [arg for arg in args if isinstance(arg, ndarray)] else np
