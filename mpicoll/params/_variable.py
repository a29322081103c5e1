"""The description of one variable."""

import contextlib
import functools
import hashlib
import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from mpicoll._base.arrays import Array, as_array, on_device
from mpicoll._base.pieces import checked_axis
from mpicoll._layout import checked_shape
from mpicoll.params._rules import SGD, Adagrad, Optimiser, Update

_KINDS = "biufc"


class Variable:
    """A variable's shape, dtype, update rule, split axis and starting value. It is immutable.

    ``update`` is ``"add"``, ``"assign"``, ``SGD(lr)`` or ``Adagrad(lr)``. ``init`` is a number or
    an array that broadcasts to ``shape``, and is copied.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    update: Update
    axis: int
    init: Array

    def __init__(
        self,
        shape: int | Sequence[int],
        dtype: npt.DTypeLike = "float64",
        update: Update = "add",
        axis: int = 0,
        init: Any = 0,
    ) -> None:
        shape = checked_shape(shape, "Variable: shape")
        dtype = _checked_dtype(dtype)
        if math.prod(shape) * dtype.itemsize >= 2**63:
            raise ValueError(f"Variable: {dtype}{list(shape)} would take 2**63 bytes or more")
        _check_update(update, dtype)
        if shape or axis != 0:
            axis = checked_axis(axis, len(shape), "Variable")
        init = _checked_init(init, shape, dtype)
        vars(self).update(
            shape=shape, dtype=dtype, update=update, axis=operator.index(axis), init=init
        )

    @property
    def nbytes(self) -> int:
        """The size of the whole variable, without an optimiser's state."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def _has_state(self) -> bool:
        return isinstance(self.update, Optimiser) and self.update._has_state

    @functools.cached_property
    def _init_text(self) -> str:
        if not self.init.ndim:
            return repr(self.init.item())
        digest = hashlib.blake2b(self.init.reshape(-1).view(np.uint8).data, digest_size=8)
        return f"<array of shape {self.init.shape}, digest {digest.hexdigest()}>"

    def __repr__(self) -> str:
        return (
            f"Variable({self.shape}, {self.dtype.name!r}, update={self.update!r}, "
            f"axis={self.axis}, init={self._init_text})"
        )

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other) if isinstance(other, Variable) else NotImplemented

    def __hash__(self) -> int:
        return hash(repr(self))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a Variable is immutable; make a new one instead of setting {name}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.shape, self.dtype, self.update, self.axis, self.init)


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's letter for the kind of a dtype, with bfloat16 among the floats."""
    return "f" if dtype.name == "bfloat16" else dtype.kind


def sum_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which updates are summed and optimisers work."""
    return np.dtype(np.float32) if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype


def _checked_dtype(given: Any) -> np.dtype[Any]:
    if isinstance(given, str) and given == "bfloat16":
        with contextlib.suppress(ImportError):
            import ml_dtypes  # noqa: F401  (It teaches NumPy the name.)
    try:
        dtype: np.dtype[Any] | None = np.dtype(given)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    # A long double has padding, and another meaning on each kind of processor.
    if dtype is None or kind_of(dtype) not in _KINDS or dtype.char in "gG":
        raise TypeError(
            f"Variable: dtype is {given!r}, but must be bool, an integer, float16 to float64, "
            "complex64, complex128, or with ml_dtypes installed bfloat16"
        )
    return np.dtype(dtype.name)


def _check_update(update: object, dtype: np.dtype[Any]) -> None:
    choices = '"add", "assign", params.SGD(lr) or params.Adagrad(lr)'
    if isinstance(update, SGD | Adagrad):
        kinds = update._kinds
    elif not isinstance(update, str):
        raise TypeError(f"Variable: update must be {choices}, not {update!r}")
    elif update in ("add", "assign"):
        kinds = "iufc" if update == "add" else _KINDS
    else:
        raise ValueError(f"Variable: update is {update!r}, but must be {choices}")
    if kind_of(dtype) not in kinds:
        raise TypeError(
            f"Variable: update={update!r} cannot work on {dtype}; use a float dtype, or "
            'update="assign"'
        )


def _checked_init(init: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if isinstance(init, int | float | complex | list | tuple | np.generic):
        try:
            given = np.asarray(init)
        except ValueError:
            raise ValueError(f"Variable: init has rows of unequal length: {init!r:.80}") from None
    else:
        given = as_array(init, "Variable", "init")
        if on_device(given):
            given = given.get()
    source, target = kind_of(given.dtype), kind_of(dtype)
    if source not in _KINDS or (source == "c" and target != "c"):
        raise TypeError(f"Variable: init must be numbers that {dtype} can hold, not {init!r:.80}")
    try:
        np.broadcast_to(given, shape)
    except ValueError:
        raise ValueError(
            f"Variable: init has shape {given.shape}, which does not broadcast to {shape}"
        ) from None
    with np.errstate(all="ignore"):
        value = given.astype(dtype, order="C")
        lost = (np.isfinite(value) != np.isfinite(given)) if target in "fc" else (value != given)
    if np.any(lost):
        raise ValueError(f"Variable: init has {given[lost][0]}, which {dtype} cannot hold")
    value.flags.writeable = False
    return value
