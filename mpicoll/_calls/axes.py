"""reduce_axes: NumPy's reductions along the axes of an array that is held in blocks.

Each rank reduces its own block into its place in an array of the result's shape, which elsewhere
holds the op's identity. One allreduce of those arrays gives the result.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpicoll._base import subnormals
from mpicoll._base.arrays import Array, DType, cupy, on_device
from mpicoll._base.pieces import checked_axes
from mpicoll._calls import blocks, composed, reductions
from mpicoll._layout import Layout
from mpicoll._schedule import ops, results
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import ARRAY, NUMPY_SCALAR, Value, Values

_EXTREMES = {np.minimum: True, np.fmin: True, np.maximum: False, np.fmax: False}  # Is it the least?


class _AxisReduction(NamedTuple):
    """How one array is reduced."""

    how: ops.Reduction  # Of the ranks' partial results.
    axes: tuple[int, ...]
    shape: tuple[int, ...]  # Of the result.
    place: tuple[Any, ...] | None  # This rank's part of the result. None if its block is empty.
    identity: Any  # None if that part is all of the result.
    divisor: int | None  # The number of cells, for a mean.
    dtype: DType  # Of the result.

    def partial_result(self, x: Array) -> Array:
        ufunc, wire = self.how.ufunc, self.how.wire
        dtype = None if wire.kind in "mM" else wire  # NumPy refuses one with a unit of time.
        if self.identity is None:
            return ufunc.reduce(x, self.axes, dtype)
        (room := np.empty(self.shape, wire))[...] = self.identity
        if self.place:
            ufunc.reduce(x, self.axes, dtype, room[self.place])
        return room

    def partial_result_on_gpu(self, x: Array) -> Array:
        xp, wire = cupy(), self.how.wire
        fill = 0 if self.identity is None else self.identity.item()
        room = xp.full(self.shape, fill, wire)
        if self.place is None:
            return room
        if self.how.name in ("sum", "prod"):
            room[self.place] = subnormals.total(self.how.name, x, self.axes, wire)
            return room
        # CuPy reduces with few ufuncs, so each axis is folded in half until one layer is left.
        x, ufunc = x.astype(wire, copy=False), self.how.ufunc
        for axis in reversed(self.axes):
            x = xp.moveaxis(x, axis, 0)
            while half := len(x) // 2:
                folded = xp.empty_like(x[:half])
                subnormals.apply(ufunc, x[:half], x[half : 2 * half], folded)
                if len(x) % 2:
                    subnormals.apply(ufunc, folded[:1], x[-1:], folded[:1])
                x = folded
            x = x[0]
        room[self.place] = x
        return room

    def finish(self, total: Array) -> Array:
        if self.divisor is not None:
            cells = self.divisor or math.nan  # The mean of no cells is NaN.
            on_gpu = on_device(total) and not isinstance(total, np.generic)
            total = subnormals.divide(total, cells) if on_gpu else total / cells
        return total if total.dtype == self.dtype else total.astype(self.dtype)


def reduce_axes(plan: Plan, x: Any, layout: Any, axis: Any, op: Any) -> None:
    blocks.check_layout(plan, layout, "layout")
    plan.same("layout", layout)
    values = Values.read(plan.name, "x", x, dicts=True)
    blocks.check_block(plan, values, blocks.cut_axes(layout), layout.local_shape(plan.rank))
    given = zip(values, values.for_each(plan.name, "op", op), strict=True)
    recipes = [_recipe(plan, value, layout, axis, each) for value, each in given]
    if any(value.device for value in values):
        return composed.in_python(plan, partial(_on_gpu, recipes), values)

    kinds = tuple([ARRAY if each.shape else NUMPY_SCALAR for each in recipes])
    form = values.form()._replace(dtypes=tuple(each.how.wire for each in recipes), kinds=kinds)
    plain = type(x) is np.ndarray
    reduce = recipes[0].partial_result if plain else partial(_partial_results, recipes)
    partials = plan.made(reduce, ["x"], form)
    totals = plan.provide(None, partials, form)
    reductions.reduce_data(plan, partials, totals, [each.how for each in recipes], None)
    if values.keys is not None:
        by_key = {values.key(value): each for value, each in zip(values, recipes, strict=True)}
        plan.result = results.arrays(totals, form, then=partial(_finish_each, by_key))
    elif recipes[0].divisor is not None or recipes[0].dtype != recipes[0].how.wire:
        plan.result = results.arrays(totals, form, then=recipes[0].finish)


def _recipe(plan: Plan, value: Value, layout: Layout, axis: Any, op: Any) -> _AxisReduction:
    block = value.array.shape
    leading = block[: len(block) - len(layout.shape)]
    whole, box = leading + layout.shape, (slice(None),) * len(leading) + layout.slices(plan.rank)
    axes = checked_axes(range(len(whole)) if axis is None else axis, len(whole), plan.name)
    kept = [each for each in range(len(whole)) if each not in axes]
    shape, count = tuple([whole[each] for each in kept]), math.prod(whole[each] for each in axes)

    op = ops.checked_op(plan.name, op, value.dtype)
    how, dtype = _reduction(plan.name, op, value)
    plan.same(value.term("axis"), axes)
    plan.same(value.term("op"), op)
    if not count and how.ufunc in _EXTREMES:
        raise ValueError(
            f"{plan.name}: {value.label('x')} has no cells along axes {axes} of shape {whole}, and "
            f"{how.ufunc.__name__} has no value for none"
        )
    place = (*(box[each] for each in kept), ...) if value.array.size else None
    covers = place is not None and all(block[each] == whole[each] for each in kept)
    identity = None if covers else _identity(how.ufunc, how.wire)
    return _AxisReduction(how, axes, shape, place, identity, count if op == "mean" else None, dtype)


def _reduction(call: str, op: Any, value: Value) -> tuple[ops.Reduction, DType]:
    """How partial results are combined, and the dtype that NumPy gives the result."""
    ufunc = np.add if op == "mean" else ops.UFUNCS[op] if isinstance(op, str) else op
    if not isinstance(ufunc, np.ufunc) or (ufunc.identity is None and ufunc not in _EXTREMES):
        raise TypeError(
            f"{call}: op is {getattr(op, '__name__', op)!s:.80}, but cells are reduced in no fixed "
            'order, which needs a name such as "sum", or a ufunc with an identity'
        )
    if value.device:
        ops.check_on_gpu(call, ufunc)
    dtype, chosen = value.dtype, ops.NAMES.get(ufunc, ufunc)
    if dtype.kind in "biu" and op == "mean":
        dtype = np.dtype(np.float64)
    elif dtype.kind in "biu" or ufunc.__name__.startswith("logical"):
        dtype = ufunc.reduce(np.ones(1, dtype)).dtype  # Sums and products of integers are wider.
    return ops.reduction(call, chosen, ops.reduction(call, chosen, dtype).wire), dtype


def _identity(ufunc: np.ufunc, dtype: DType) -> Any:
    """What changes no result, as an array without axes."""
    if ufunc not in _EXTREMES:
        return np.asarray(ufunc.identity).astype(dtype)
    least, skips_nan = _EXTREMES[ufunc], ufunc in (np.fmin, np.fmax)
    if dtype.kind in "fc":
        part = np.nan if skips_nan else np.inf if least else -np.inf
        return np.array(complex(part, part) if dtype.kind == "c" else part, dtype)
    if dtype.kind in "mM":  # NaT is the lowest integer.
        return np.array(-(2**63) if skips_nan else 2**63 - 1 if least else 1 - 2**63).view(dtype)
    if dtype.kind == "b":
        return np.array(least)
    return np.array(np.iinfo(dtype).max if least else np.iinfo(dtype).min, dtype)


def _partial_results(recipes: list[_AxisReduction], x: Any) -> dict[int, Array]:
    values = Values.read("reduce_axes", "x", x, dicts=True)
    return {at: recipes[at].partial_result(value.array) for at, value in enumerate(values)}


def _finish_each(recipes: dict[Any, _AxisReduction], totals: dict[Any, Array]) -> dict[Any, Array]:
    return {key: recipes[key].finish(total) for key, total in totals.items()}


def _on_gpu(recipes: list[_AxisReduction], turn: Turn) -> Any:
    values = Values.read(turn.name, "x", turn.arguments["x"], dicts=True)

    def reduce(value: Value, recipe: _AxisReduction) -> Array:
        return (recipe.partial_result_on_gpu if value.device else recipe.partial_result)(
            value.array
        )

    partials = turn.confirm(lambda: dict(enumerate(map(reduce, values, recipes))))
    chosen = {at: each.how.name or each.how.ufunc for at, each in enumerate(recipes)}
    totals = turn.comm.allreduce(partials, chosen)
    return values.replaced(lambda at, _: recipes[at].finish(totals[at]))
