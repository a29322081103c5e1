"""The optimisers: update rules that treat what workers send as a gradient."""

import dataclasses
import math
import numbers
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from mpicoll._base.arrays import Array


@dataclasses.dataclass(frozen=True)
class Optimiser:
    lr: float

    _name: ClassVar[str]
    _kinds: ClassVar[str]  # of the dtypes that it can update
    _has_state: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, what = getattr(self, field.name), f"{type(self).__name__}: {field.name}"
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise TypeError(f"{what} must be a real number, not {value!r}")
            if not 0 <= float(value) < math.inf:
                raise ValueError(f"{what} is {value}, but must be finite and not negative")
            object.__setattr__(self, field.name, float(value))

    def _descent(self, gradient: Array, state: Array) -> Array:
        """What to subtract from the elements that this gradient and state belong to."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class SGD(Optimiser):
    """Gradient descent: ``w -= lr * g``."""

    _name = "sgd"
    _kinds = "fc"

    def _descent(self, gradient: Array, state: Array) -> Array:
        return self.lr * gradient


@dataclasses.dataclass(frozen=True)
class Adagrad(Optimiser):
    """``s += g * g; w -= lr * g / (sqrt(s) + eps)``, with an ``s`` for each element, from 0."""

    eps: float = 1e-10

    _name = "adagrad"
    _kinds = "f"
    _has_state = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.eps:
            raise ValueError("Adagrad: eps is 0, but must be positive: a zero gradient gives 0/0")

    def _descent(self, gradient: Array, state: Array) -> Array:
        state += gradient * gradient
        return self.lr * gradient / (np.sqrt(state) + self.eps)


Update: TypeAlias = Literal["add", "assign"] | SGD | Adagrad
OPTIMISERS: dict[str, type[SGD] | type[Adagrad]] = {SGD._name: SGD, Adagrad._name: Adagrad}
