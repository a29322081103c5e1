"""An argument that is an array, a scalar or a dict of them, and what results are made of."""

import math
import pickle
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from mpicoll._base import labels, units
from mpicoll._base.arrays import (
    PYTHON_SCALARS,
    Array,
    DType,
    as_array,
    as_output,
    native,
    on_device,
)
from mpicoll._base.labels import Axis, Digests
from mpicoll._base.units import Unit
from mpicoll._core import engine
from mpicoll._schedule.dtypes import digest

# Kinds of value. A result is of the same kind as the input.
ARRAY, NUMPY_SCALAR, PYTHON_SCALAR = map(int, engine.ValueKind)

# With more labels it is quicker to plan each call, which reads only those that matter to it.
_MOST_KEYED = 1024
_NO_KEY: set[None] = set()  # No key stands for what can change.


class Value(NamedTuple):
    array: Array
    dtype: DType  # In native byte order.
    device: bool
    kind: int
    name: str  # The repr of its key, or "" outside a dict.
    place: int  # In the caller's dict.
    unit: units.Unit = units.NONE
    axes: tuple[Axis, ...] = ()  # Empty unless they are labelled.

    def label(self, argument: str) -> str:
        """``x``, or ``x['mass']``."""
        return f"{argument}[{self.name}]" if self.name else argument

    def term(self, term: str) -> str:
        return f"{term} of {self.name}" if self.name else term


class Form(NamedTuple):
    """What a rank must know of a value, beyond its shapes, to make one like it.

    All but ``keys`` and ``order`` have an entry for each array, in an order that all ranks share.
    """

    keys: tuple[Hashable, ...] | None
    order: tuple[int, ...]  # For each key, the number of its array.
    dtypes: tuple[DType, ...]
    devices: tuple[bool, ...]
    kinds: tuple[int, ...]
    units: tuple[Unit, ...] = ()  # Empty if no array has one.
    labels: tuple[Digests, ...] = ()  # The same, and only in a message.

    @classmethod
    def of_one(cls, dtype: DType, device: bool = False, kind: int = ARRAY) -> Self:
        return cls(None, (0,), (dtype,), (device,), (kind,))

    def of_arrays(self) -> Self:
        return self._replace(kinds=(ARRAY,) * len(self.kinds))

    def on_host(self) -> Self:
        return self._replace(devices=(False,) * len(self.kinds))

    def fit(self, *more: Any) -> int:
        """A digest of what an ``out`` must share with it."""
        names = None if self.keys is None else sorted(map(_name, self.keys))
        return digest((names, self.dtypes, self.devices, *filter(None, more)), 32)

    def native(self) -> engine.Form:
        return engine.Form(self.keys, self.order, self.dtypes, self.kinds)

    def encode(self) -> bytes:
        """A few bytes for one array of a simple dtype."""
        if self.keys is None and not (self.units or self.labels) and _is_simple(self.dtypes[0]):
            return bytes([self.devices[0], self.kinds[0]]) + self.dtypes[0].str.encode()
        return pickle.dumps(tuple(self), pickle.HIGHEST_PROTOCOL)


@lru_cache(maxsize=256)
def decode_form(code: bytes) -> Form:
    if code.startswith(pickle.PROTO):
        return Form(*pickle.loads(code))
    return Form.of_one(np.dtype(code[2:].decode()), bool(code[0]), code[1])


class Values(list[Value]):
    """The arrays of one argument, in an order that all ranks share."""

    def __init__(self, argument: str, keys: Iterable[Hashable] | None, items: Iterable[Value]):
        super().__init__(items)
        self.argument = argument
        self.keys = None if keys is None else tuple(keys)

    @classmethod
    def read(
        cls, call: str, argument: str, given: Any, dicts: bool = False, written: bool = False
    ) -> Self:
        view = as_output if written else as_array
        if not (dicts and isinstance(given, Mapping)):
            return cls(argument, None, [_value(view(given, call, argument), given, "", 0)])
        items = []
        for place, (key, each) in enumerate(given.items()):
            label = f"{argument}[{_name(key)}]"
            if written and each is None:
                raise TypeError(f"{call}: {label} is None, not an array")
            items.append(_value(view(each, call, label), each, _name(key), place))
        return cls(argument, given, sorted(items, key=lambda value: value.name))

    def outputs(self, call: str, out: Any, cut: Collection[int] = ()) -> "Values | None":
        """``out``, in this order, if it has these keys and is on the same side of the bus.

        Along the axes in ``cut`` it gets other elements than these, and so may have other labels.
        """
        if out is None:
            return None
        outs = outputs_with_keys(call, out, self.keys)
        by_name = {value.name: value for value in outs}
        outs[:] = [by_name[value.name] for value in self]
        for value, target in zip(self, outs, strict=True):
            if value.device != target.device:
                raise TypeError(
                    f"{call}: {value.label(self.argument)} is {side(value.device)} and "
                    f"{target.label('out')} is not; copy one of them across"
                )
            check_unit(call, target, value.unit)
            pair = {value.label(self.argument): value.axes, target.label("out"): target.axes}
            labels.check(call, pair, cut)
        return outs

    def check_keys(self, call: str, name: str, given: Mapping[Any, Any]) -> None:
        if self.keys is None or set(given) != set(self.keys):
            own = "is not a dict" if self.keys is None else f"has keys {list(self.keys)}"
            raise ValueError(f"{call}: {self.argument} {own}, but {name} has {list(given)}")

    def for_each(self, call: str, name: str, given: Any) -> list[Any]:
        """An option for each array, from one for all or from a dict with the same keys."""
        if not isinstance(given, Mapping):
            return [given] * len(self)
        self.check_keys(call, name, given)
        return [given[self.key(value)] for value in self]

    def require_host(self, call: str) -> None:
        for label in (value.label(self.argument) for value in self if value.device):
            raise TypeError(
                f"{call}: {label} is on a GPU, but this call takes only arrays on the host; copy "
                f"it there with {label}.get()"
            )

    def on_gpu(self, call: str) -> bool:
        """Whether the arrays are, for a call that takes no mixture."""
        for value in self:
            if value.device != self[0].device:
                raise TypeError(
                    f"{call}: {value.label(self.argument)} is {side(value.device)} and "
                    f"{self[0].label(self.argument)} is not; copy one of them across"
                )
        return bool(self) and self[0].device

    def key(self, value: Value) -> Hashable:
        return (self.keys or ())[value.place]

    def plain(self) -> Any:
        """An argument like this one, of bare arrays."""
        return self.replaced(lambda _, value: value.array)

    def emptied(self) -> "Values":
        """For a plan, which must not keep a call's arrays alive."""
        return Values(self.argument, self.keys, [v._replace(array=None, axes=()) for v in self])

    def units(self) -> tuple[Unit, ...]:
        return tuple(v.unit for v in self) if any(v.unit for v in self) else ()

    def labels(self, cut: Collection[int] = ()) -> tuple[Digests, ...]:
        return tuple(labels.digests(v.axes, cut) for v in self) if any(v.axes for v in self) else ()

    def rows(self) -> dict[str, Sequence[Axis]]:
        """The labels of each array's rows, by its name."""
        return {v.label(self.argument): [Axis(None, a.index) for a in v.axes[:1]] for v in self}

    def names(self) -> tuple[str, ...] | None:
        return None if self.keys is None else tuple(sorted(value.name for value in self))

    def form(self) -> Form:
        order = sorted(range(len(self)), key=lambda index: self[index].place)
        dtypes, devices = tuple(v.dtype for v in self), tuple(v.device for v in self)
        return Form(
            self.keys, tuple(order), dtypes, devices, tuple(v.kind for v in self), self.units()
        )

    def replaced(self, convert: Callable[[int, Value], Any]) -> Any:
        """An argument like this one, with ``convert(index, value)`` for each value."""
        items = {value.place: convert(index, value) for index, value in enumerate(self)}
        return items[0] if self.keys is None else {k: items[i] for i, k in enumerate(self.keys)}


def outputs_with_keys(call: str, out: Any, keys: Sequence[Hashable] | None) -> Values:
    if keys is not None and (not isinstance(out, Mapping) or out.keys() != set(keys)):
        found = f"has keys {list(out)}" if isinstance(out, Mapping) else "is not a dict"
        raise ValueError(f"{call}: x has keys {list(keys)}, but out {found}")
    return Values.read(call, "out", out, dicts=keys is not None, written=True)


def check_outputs(call: str, outs: Values, form: Form, shapes: Iterable[Sequence[int]]) -> None:
    """Raises unless they can take a result of this form and these shapes."""
    for out, dtype, device, shape in zip(outs, form.dtypes, form.devices, shapes, strict=True):
        name = f"{call}: {out.label('out')}"
        if out.array.shape != tuple(shape):
            raise ValueError(
                f"{name} has shape {out.array.shape}, but the result has shape {tuple(shape)}"
            )
        check_dtype(call, out, dtype)
        if out.device != device:
            raise TypeError(f"{name} is {side(out.device)}, but the result is not")


def check_dtype(call: str, out: Value, dtype: DType) -> None:
    if out.dtype != dtype:
        raise TypeError(
            f"{call}: {out.label('out')} has dtype {out.array.dtype}, but the result is {dtype}"
        )


def check_unit(call: str, out: Value, unit: Unit) -> None:
    if units.conflict(out.unit, unit):
        raise ValueError(
            f"{call}: {out.label('out')} {units.spell(out.unit)}, but the result "
            f"{units.spell(unit)}; convert one of them"
        )


def explain_lack(call: str, out: Any, form: Form, shapes: Sequence[Sequence[int]]) -> None:
    """Raises the reason why the executor found no room for a result."""
    if out is not None:
        check_outputs(call, outputs_with_keys(call, out, form.keys), form, shapes)
    nbytes = sum(math.prod(s) * d.itemsize for s, d in zip(shapes, form.dtypes, strict=True))
    what = f"{form.dtypes[0]}{list(shapes[0])}" if form.keys is None else f"{len(shapes)} arrays"
    raise MemoryError(f"{call}: cannot allocate {nbytes:,} bytes for the result, {what}")


def adapt(given: Any) -> Any:
    """An argument of a type that the native entry does not know, as one that it does.

    Another library's array on a GPU gives a stand-in of its shape and dtype. That, a quantity and a
    labelled array come with what else the key has to hold. What cannot be read gives None, and is
    left to the planner to refuse.
    """
    if type(given) is not memoryview and isinstance(given, Mapping):
        return dict(given)
    if type(given) in (list, tuple, range):  # To word their refusal would convert them.
        return None
    try:
        array = as_array(given, "")
    except Exception:
        return None
    unit, axes = units.of(given), labels.of(given)
    labelled = repr(labels.digests(axes)) if labels.count(axes) <= _MOST_KEYED else _NO_KEY
    if not on_device(array):
        return (array, (unit, labelled)) if unit or axes else array
    return _stand_in(array, unit, labelled)


def _stand_in(array: Array, unit: Any, labelled: Any) -> tuple[Array, tuple[Any, ...]]:
    stand_in = np.ndarray(array.shape, array.dtype, bytes(array.itemsize), 0, (0,) * array.ndim)
    axes = zip(array.shape, array.strides, strict=True)
    repeats = 0 in array.strides and any(n > 1 and not step for n, step in axes)
    return stand_in, (array.data.device_id, repeats, unit, labelled)


def as_kind(array: Array, kind: int) -> Any:
    return array if kind == ARRAY else array[()] if kind == NUMPY_SCALAR else array.item()


def side(device: bool) -> str:
    return "on a GPU" if device else "on the host"


def _value(array: Array, given: Any, name: str, place: int) -> Value:
    kind = ARRAY
    if array is not given and isinstance(given, (np.generic, *PYTHON_SCALARS)):
        kind = NUMPY_SCALAR if isinstance(given, np.generic) else PYTHON_SCALAR
    dtype = native(array.dtype)
    if dtype.metadata and _is_simple(dtype):  # The key does not hold it.
        dtype = np.dtype(dtype.str)
    if type(given) is np.ndarray:
        return Value(array, dtype, on_device(array), kind, name, place)
    unit, axes = units.of(given), labels.of(given)
    return Value(array, dtype, on_device(array), kind, name, place, unit, axes)


def _is_simple(dtype: DType) -> bool:
    """Whether its ``str`` says all."""
    return dtype.kind in "biufcmMSU" and dtype.isbuiltin != 2


def _name(key: Hashable) -> str:
    return repr(key.item() if isinstance(key, np.generic) else key)
