"""cupy.ndarray: a NumPy view of device memory that host code cannot reach by accident."""

import math
import types

import numpy as np

from cupy import _machine, _memory, _streams

_SCALARS = (bool, int, float, complex, np.generic)


def _is_numeric(dtype):
    bfloat16 = dtype.name == "bfloat16" and _machine.VERSION >= 14
    return bfloat16 or (dtype.char in "?bhilqBHILQefdFD" and dtype.isnative)


def operand(value):
    """What a kernel sees of an argument. It takes no host array, and none of another device."""
    if isinstance(value, ndarray):
        if value.data.device_id != _machine.get_device():
            raise ValueError(
                f"The device where the array resides ({value.data.device_id}) is different from "
                f"the current device ({_machine.get_device()})."
            )
        if not _is_numeric(value.dtype):
            raise TypeError(f"Unsupported dtype {value.dtype}")
        return value._host
    if isinstance(value, _SCALARS):
        return value
    raise TypeError(f"Unsupported type {type(value)}")


def upload(host, order="K"):
    host = np.array(host, order=order)
    host = host.astype(host.dtype.newbyteorder("="), copy=False)
    result = ndarray(host.shape, host.dtype, order="F" if host.flags.fnc else "C")
    result.set(host)
    return result


def eagerly(function):
    """Runs a NumPy function once the current stream is idle. Even scalars stay on the device."""

    def unwrap(value):
        if isinstance(value, list | tuple):
            return type(value)(map(unwrap, value))
        return operand(value) if isinstance(value, ndarray | np.ndarray) else value

    def call(*args, **kwargs):
        _streams.get_current_stream().synchronize()
        result = function(*unwrap(args), **{k: unwrap(v) for k, v in kwargs.items()})
        if kwargs.get("out") is not None:
            return kwargs["out"]
        return tuple(map(upload, result)) if isinstance(result, tuple) else upload(result)

    return call


class ufunc:
    def __init__(self, host):
        self._host, self.nin, self.name = host, host.nin, host.__name__

    def __call__(self, *args, out=None, dtype=None, casting="same_kind"):
        if len(args) > self.nin:
            *args, out = args
        inputs = [operand(arg) for arg in args]
        empties = [np.empty(0, x.dtype) if isinstance(x, np.ndarray) else x for x in inputs]
        sample = None if out is None else np.empty(0, operand(out).dtype)
        sample = self._host(*empties, out=sample, dtype=dtype, casting=casting)
        shape = np.broadcast_shapes(*map(np.shape, inputs))
        if out is None:
            out = ndarray(shape, sample.dtype)
        elif np.broadcast_shapes(shape, out.shape) != out.shape:
            raise ValueError("Out shape is mismatched")
        target = out._host

        def step():
            with np.errstate(all="ignore"):
                self._host(*inputs, out=target, dtype=dtype, casting=casting)

        _streams.launch(step)
        return out


def assign(dst, src):
    target, source = operand(dst), operand(src)
    if math.prod(np.broadcast_shapes(target.shape, np.shape(source))) != target.size:
        raise ValueError(f"operands could not be broadcast: {np.shape(source)} {target.shape}")
    _streams.launch(lambda: np.copyto(target, source, casting="unsafe"))


def _is_fancy(index):
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, ndarray | np.ndarray | list) for part in parts)


def host_index(index):
    if isinstance(index, tuple):
        return tuple(map(host_index, index))
    return index.get() if isinstance(index, ndarray) else index


class ndarray:
    __module__ = "cupy"
    __slots__ = ("__weakref__", "_host", "base", "data")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        dtype = np.dtype(dtype)
        shape = tuple(shape) if np.iterable(shape) else (shape,)
        if min(shape, default=0) < 0:
            raise ValueError("Negative dimensions are not allowed")
        if memptr is None:
            if strides is not None:
                raise ValueError("memptr is required if strides is given.")
            if not _is_numeric(dtype) and (dtype.kind != "V" or dtype.hasobject):
                raise ValueError(f"Unsupported dtype {dtype}")
            memptr = _memory.alloc(math.prod(shape) * dtype.itemsize)
        elif not isinstance(memptr, _memory.MemoryPointer):
            raise TypeError(f"Cannot convert {type(memptr)} to cupy.cuda.memory.MemoryPointer")
        self.data, self.base = memptr, None
        if math.prod(shape):
            # NumPy checks that the array stays inside the allocation.
            whole = _memory.raw(memptr.mem.ptr, memptr.mem.size)
            offset = memptr.ptr - memptr.mem.ptr
            self._host = np.ndarray(shape, dtype, whole, offset, strides, order)
        else:
            self._host = np.empty(shape, dtype)

    def _view(self, host):
        view = object.__new__(ndarray)
        shift = host.ctypes.data - self._host.ctypes.data if host.size else 0
        view._host, view.data = host, self.data + shift
        view.base = self if self.base is None else self.base
        return view

    shape = property(lambda self: self._host.shape)
    strides = property(lambda self: self._host.strides)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    itemsize = property(lambda self: self._host.itemsize)
    nbytes = property(lambda self: self._host.nbytes)
    device = property(lambda self: self.data.device)
    T = property(lambda self: self.transpose())
    real = property(lambda self: self._view(self._host.real))

    @property
    def imag(self):
        return self._view(self._host.imag) if self.dtype.kind == "c" else upload(self._host.imag)

    @property
    def flags(self):
        """There is no `writeable` and no `aligned`."""
        flags = self._host.flags
        names = ("c_contiguous", "f_contiguous", "fnc", "forc")
        return types.SimpleNamespace(
            owndata=self.base is None, **{name: getattr(flags, name) for name in names}
        )

    @property
    def __cuda_array_interface__(self):
        interface = {**self._host.__array_interface__, "data": (self.data.ptr, False)}
        return {**interface, "stream": _streams.get_current_stream().ptr or 1}

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __dlpack__(self, *, stream=None, **options):
        if stream != -1:
            produced = _streams.queue_at(_streams.get_current_stream().ptr).mark()
            _streams.queue_at(stream or 0).put(lambda: None, after=[produced])
        return types.SimpleNamespace(tensor=self)

    def __array__(self, *args, **kwargs):
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    def __array_ufunc__(self, host, method, *inputs, out=(None,), **kwargs):
        import cupy

        if method != "__call__" or not isinstance(vars(cupy).get(host.__name__), ufunc):
            return NotImplemented
        return vars(cupy)[host.__name__](*inputs, out=out[0], **kwargs)

    def __array_function__(self, function, kinds, args, kwargs):
        import cupy

        own = vars(cupy).get(function.__name__)
        return NotImplemented if own is None else own(*args, **kwargs)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index):
        if _is_fancy(index):
            return eagerly(lambda host: host[host_index(index)])(self)
        parts = index if isinstance(index, tuple) else (index,)
        return self._view(self._host[parts if any(p is ... for p in parts) else (*parts, ...)])

    def __setitem__(self, index, value):
        if _is_fancy(index):
            target, where = operand(self), host_index(index)
            source = operand(value) if isinstance(value, ndarray) else np.array(value)
            _streams.launch(lambda: target.__setitem__(where, source))
        elif isinstance(value, ndarray):
            assign(self[index], value)
        else:
            self[index].fill(value)

    def fill(self, value):
        if np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        assign(self, value if isinstance(value, ndarray) else np.asarray(value, self.dtype)[()])

    def get(self, stream=None, order="C", out=None, blocking=True):
        if out is None:
            out = np.empty(self.shape, self.dtype, order)
        self._check_host(out)
        if not out.flags.forc:
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        stream, source = stream or _streams.get_current_stream(), self._host
        with self.device:
            if not source.flags.forc:
                operand(self)
            mark = _streams.launch(lambda: np.copyto(out, source), stream)
        if blocking:
            _streams.wait(mark)
        return out

    def set(self, arr, stream=None):
        self._check_host(arr)
        if not self._host.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        stream, target = stream or _streams.get_current_stream(), self._host
        if _memory.place(arr.ctypes.data, 0) != "pinned":
            arr = arr.copy()  # pageable memory is read before the call returns
        else:
            arr = np.ndarray(arr.shape, arr.dtype, _memory.raw(arr.ctypes.data, arr.nbytes))
        with self.device:
            _streams.launch(lambda: np.copyto(target, arr), stream)

    def _check_host(self, host):
        if not isinstance(host, np.ndarray) or host.dtype != self.dtype:
            raise TypeError(f"a {self.dtype} array is copied only to and from a like numpy.ndarray")
        if host.shape != self.shape:
            raise ValueError(f"Shape mismatch. Expected {self.shape}, actual {host.shape}")

    def view(self, dtype=None):
        return self._view(self._host.view(dtype or self.dtype))

    def reshape(self, *shape, order="C"):
        host = self._host.reshape(*shape, order=order)
        if self.size and not np.may_share_memory(host, self._host):
            return self.copy(order).reshape(*shape, order=order)
        return self._view(host)

    def ravel(self, order="C"):
        return (self if self._host.flags[order] else self.copy(order)).reshape(-1, order=order)

    def flatten(self):
        return self.copy().reshape(-1)

    def transpose(self, *axes):
        return self._view(self._host.transpose(*axes))

    def swapaxes(self, first, second):
        return self._view(self._host.swapaxes(first, second))

    def squeeze(self, axis=None):
        return self._view(self._host.squeeze(axis))

    def copy(self, order="C"):
        if self.data.device_id != _machine.get_device():
            with self.device:
                host = self.get()
            return upload(host, order)
        return self.astype(self.dtype, order)

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if casting is not None or subok is not None:
            raise TypeError("casting and subok are not supported yet")
        if not copy and dtype == self.dtype and (order in "KA" or self._host.flags[order]):
            return self
        fortran = order == "F" or (order in "KA" and self._host.flags.fnc)
        result = ndarray(self.shape, dtype, order="F" if fortran else "C")
        assign(result, self)
        return result

    def __reduce__(self):
        return upload, (self.get(),)

    def __repr__(self):
        return repr(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)


def _install_methods():
    def on_host(name):
        return lambda self, *args: getattr(self.get(), name)(*args)

    def operator(host, swap=False, in_place=False):
        def method(self, *other):
            args = (*other, self) if swap else (self, *other)
            return ufunc(host)(*args, out=self if in_place else None)

        return method

    methods = {}
    for name in [
        "__bool__",
        "__int__",
        "__float__",
        "__complex__",
        "__str__",
        "item",
        "tolist",
        "tobytes",
    ]:
        methods[name] = on_host(name)
    for name in [
        "all",
        "any",
        "argmax",
        "argmin",
        "cumsum",
        "dot",
        "max",
        "mean",
        "min",
        "prod",
        "sum",
        "__matmul__",
    ]:
        methods[name] = eagerly(getattr(np.ndarray, name))
    binary = {
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "truediv": np.divide,
        "floordiv": np.floor_divide,
        "mod": np.remainder,
        "pow": np.power,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
    }
    for name, host in binary.items():
        methods[f"__{name}__"] = operator(host)
        methods[f"__r{name}__"] = operator(host, swap=True)
        methods[f"__i{name}__"] = operator(host, in_place=True)
    plain = {
        "eq": np.equal,
        "ne": np.not_equal,
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
        "neg": np.negative,
        "abs": np.absolute,
        "invert": np.invert,
    }
    methods.update({f"__{name}__": operator(host) for name, host in plain.items()})
    methods["conj"] = operator(np.conjugate)
    for name, method in methods.items():
        setattr(ndarray, name, method)


_install_methods()
