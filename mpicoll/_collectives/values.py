"""A call's inputs and outputs as arrays that a transport can use, and the way back."""

import bisect
import itertools
import math
import pickle
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll import strided
from mpicoll._base import arrays as _arrays
from mpicoll._base.arrays import PYTHON_SCALARS, Array, as_array, as_output, native, on_device

DType = np.dtype[Any]

# Kinds of value. A result is of the same kind as the input.
ARRAY, NUMPY_SCALAR, PYTHON_SCALAR = range(3)

_PAIRS_COMPARED = 16


class Form(NamedTuple):
    """What a rank must know of an array to make one like it."""

    shape: tuple[int, ...]
    dtype: DType
    device: bool
    kind: int = ARRAY

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self) -> Array:
        return _arrays.empty(self.shape, self.dtype, self.device)

    def resized(self, axis: int, length: int) -> "Form":
        return Form((*self.shape[:axis], length, *self.shape[axis + 1 :]), self.dtype, self.device)

    def flat(self) -> tuple[Any, ...]:
        """As data that marshal can carry, and that pickles many times faster."""
        dtype = self.dtype
        plain = dtype.kind in "biufcmMSU" and dtype.isbuiltin != 2
        return self.shape, dtype.str if plain else pickle.dumps(dtype), self.device, self.kind

    @staticmethod
    def of(flat: Sequence[Any]) -> "Form":
        shape, code, device, kind = flat
        dtype = np.dtype(code) if isinstance(code, str) else pickle.loads(code)
        return Form(shape, dtype, device, kind)


class Value:
    """One array of a call: an input, an ``out``, or both."""

    def __init__(self, call: str, x: Any, out: Any, key: str = "") -> None:
        self.call, self.key, self.out = call, key, out
        self.x: Array = None
        self.kind = ARRAY
        self.target: Array = None if out is None else as_output(out, call, "out" + key)
        self._result: Array = None
        if x is not _ABSENT:
            self.x = as_array(x, call, "x" + key)
            if self.x is not x:
                self.kind = kind_of(x)
            if self.target is not None and on_device(self.target) != on_device(self.x):
                raise TypeError(
                    f"{call}: x{key} is {side(on_device(self.x))} and out{key} is not; "
                    "copy one of them across"
                )

    @classmethod
    def without_input(cls, call: str, out: Any, key: str = "") -> "Value":
        return cls(call, _ABSENT, out, key)

    @classmethod
    def in_place(cls, call: str, x: Any) -> "Value":
        return cls(call, as_output(x, call, "x"), None)

    def form(self) -> Form:
        x = self.x
        return Form(x.shape, native(x.dtype), on_device(x), self.kind)

    def out_form(self) -> tuple[Any, ...] | None:
        target = self.target
        if target is None:
            return None
        return Form(target.shape, native(target.dtype), on_device(target)).flat()

    def source(self) -> Array:
        """The input in native byte order."""
        dtype = native(self.x.dtype)
        return self.x if dtype == self.x.dtype else self.x.astype(dtype)

    def work(self) -> Array:
        """The input, or a copy of it if a transport could not write to the input itself."""
        return self.x if _takes_bytes(self.x) else self.x.astype(native(self.x.dtype))

    def room(self, form: Form, any_order: bool = False) -> Array:
        """Checks ``out``, and gives the array that the result is to be written into."""
        target = self.target
        if target is not None:
            name = f"{self.call}: out{self.key}"
            if target.shape != form.shape:
                raise ValueError(
                    f"{name} has shape {target.shape}, but the result has shape {form.shape}"
                )
            if native(target.dtype) != form.dtype:
                raise TypeError(f"{name} has dtype {target.dtype}, but the result is {form.dtype}")
            if on_device(target) != form.device:
                raise TypeError(f"{name} is {side(not form.device)}, but the result is not")
        if target is None or not (any_order or _takes_bytes(target)):
            target = form.empty()
        self._result = target
        return target

    def result(self, kind: int = ARRAY) -> Any:
        """What the call returns, once ``room`` has been filled."""
        if self.target is None:
            return self._result if kind == ARRAY else as_kind(self._result, kind)
        if self._result is not self.target:
            self.target[...] = self._result
        return self.out


_ABSENT: Any = object()


class Bundle:
    """The values of a call that takes an array or a dict, in an order that all ranks share."""

    def __init__(self, call: str, x: Any, out: Any) -> None:
        self.out = out
        self.keys: list[Hashable] | None = None
        self.names: tuple[str, ...] | None = None
        if not isinstance(x, Mapping):
            self.values = [Value(call, x, out)]
            return
        self.keys = list(x)
        if out is not None and (not isinstance(out, Mapping) or out.keys() != x.keys()):
            found = f"has keys {list(out)}" if isinstance(out, Mapping) else "is not a dict"
            raise ValueError(f"{call}: x has keys {self.keys}, but out {found}")
        named = sorted(zip(map(_name, x), x, strict=True), key=lambda pair: pair[0])
        self.names, self.order = tuple(name for name, _ in named), [key for _, key in named]
        if out is not None and (lacking := [key for key in x if out[key] is None]):
            raise TypeError(f"{call}: out[{lacking[0]!r}] is None, not an array")
        self.values = [
            Value(call, x[key], None if out is None else out[key], f"[{name}]")
            for name, key in named
        ]

    @classmethod
    def without_input(cls, call: str, keys: Iterable[Hashable] | None, out: Any) -> "Bundle":
        return cls(call, _ABSENT if keys is None else dict.fromkeys(keys, _ABSENT), out)

    def terms(self, terms: Iterable[Iterable[tuple[str, Hashable]]]) -> tuple[Any, ...]:
        """The keys, and then each value's own terms under its name."""
        if self.names is None:
            return ("keys", None), *itertools.chain(*terms)
        named = zip(self.names, terms, strict=True)
        return ("keys", self.names), *((f"{t} of {n}", v) for n, own in named for t, v in own)

    def arrange(self, items: Sequence[Any]) -> Any:
        """One item for each value, as the caller arranged the values."""
        if self.keys is None:
            return items[0]
        by_key = dict(zip(self.order, items, strict=True))
        return {key: by_key[key] for key in self.keys}

    def results(self, results: Sequence[Any]) -> Any:
        return self.arrange(results) if self.out is None else self.out


def kind_of(x: Any) -> int:
    if isinstance(x, np.generic):
        return NUMPY_SCALAR
    return PYTHON_SCALAR if isinstance(x, PYTHON_SCALARS) else ARRAY


def as_kind(array: Array, kind: int) -> Any:
    return array if kind == ARRAY else array[()] if kind == NUMPY_SCALAR else array.item()


def side(device: bool) -> str:
    return "on a GPU" if device else "on the host"


def convert(dst: Array, src: Array) -> None:
    """Copies by index, rounding to the dtype of ``dst``."""
    if dst.dtype == src.dtype:
        strided.copy(dst, src)
    else:
        with np.errstate(all="ignore"):
            dst[...] = src


def apart(
    sources: Sequence[Array], targets: Sequence[Array], in_place: Sequence[Array] = ()
) -> list[Array]:
    """The sources, with a copy in the place of each that a target would overwrite.

    Source ``i`` is kept if the one target that it overlaps is ``in_place[i]``, element for element.
    """
    targets = [target for target in targets if target is not None]
    if not targets:
        return list(sources)
    suspects = _suspects(sources, targets)
    kept = list(sources)
    for index, source in enumerate(sources):
        clashes = sum(_arrays.overlap(source, target) for target in suspects[index])
        own = in_place[index] if in_place else None
        if clashes > (own is not None and _arrays.same_elements(source, own)):
            kept[index] = source.copy()
    return kept


def _takes_bytes(array: Array) -> bool:
    """Whether whole native elements may be written over the array's."""
    dtype = array.dtype
    return bool(dtype == native(dtype) and not _arrays.has_holes(dtype))


def _suspects(sources: Sequence[Array], targets: Sequence[Array]) -> list[Sequence[Array]]:
    """For each source, the targets whose addresses come near it."""
    if len(sources) * len(targets) <= _PAIRS_COMPARED:
        return [targets] * len(sources)
    spans = sorted((*_arrays.bounds(t), i) for i, t in enumerate(targets) if t.nbytes)
    reach = list(itertools.accumulate((high for _, high, _ in spans), max))
    found: list[Sequence[Array]] = []
    for source in sources:
        low, high = _arrays.bounds(source) if source.nbytes else (0, 0)
        near = spans[bisect.bisect(reach, low) : bisect.bisect(spans, (high,))]
        found.append([targets[index] for _, _, index in near])
    return found


def _name(key: Hashable) -> str:
    return repr(key.item() if isinstance(key, np.generic) else key)
