"""Rank 0's decision on what each array is as a whole, given the ranks' parts."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from mpicoll._base.arrays import native
from mpicoll._base.collective_errors import Opening, disagreement
from mpicoll._base.pieces import checked_axis
from mpicoll._layout import Layout, Table
from mpicoll.io._arrays import blocks, dtypes, tiles
from mpicoll.io._arrays.labels import NONE, Labels
from mpicoll.io._arrays.plain import Key
from mpicoll.io._arrays.values import Part, Values

_Openings = Sequence[Opening]

# By a field of ``Part`` that must be alike, its name in a message and the remedy.
_ALIKE = {
    "unit": ("unit", "Convert the ranks' arrays to one unit."),
    "labels": (
        "labels",
        "Blocks are joined by position, so align them first, or pass plain arrays.",
    ),
    "described": ("dims or attrs", "An array has one set of them, so pass the same on all ranks."),
}


class Joined(NamedTuple):
    shape: tuple[int, ...]
    dtype: dtypes.DType
    #: Each rank's box, or None if every rank holds the whole.
    boxes: Table | None
    labels: Labels

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def join(openings: _Openings, own: Values) -> dict[Key, Joined]:
    """The ranks' settings are known to agree, and each opening carries its rank's summary."""
    joined = {}
    cuts: dict[Hashable, tuple[tuple[int, ...], Table]] = {}  # Many arrays are cut alike.
    for key in own.parts:
        parts = [Part._make(opening.extra[key]) for opening in openings]
        layout = own.layouts.get(key)
        first, dtype = _common(openings, key, parts)
        shape, table = first.shape, None
        if first.kind == "block":
            if (cut := (layout, *[(part.shape, part.axis) for part in parts])) not in cuts:
                cuts[cut] = (
                    _join_along_axis(openings, key, parts)
                    if layout is None
                    else _join_boxes(openings, key, parts, layout)
                )
            shape, table = cuts[cut]
        joined[key] = Joined(shape, dtype, table, first.described or NONE)
    return joined


def _common(openings: _Openings, key: Key, parts: list[Part]) -> tuple[Part, dtypes.DType]:
    """A part that stands for all, and their dtype. Empty parts have no say."""
    first, *others = [part for part in parts if 0 not in part.shape] or [_model(parts)]
    dtype = first.dtype
    for part in others:
        # Byte order is kept where all agree on it.
        if part.dtype != dtype and native(part.dtype) != (dtype := native(dtype)):
            remedy = "The blocks of an array need one dtype."
            raise disagreement(openings, f"dtype of {key}", _spell(parts), remedy)
        for field, (what, remedy) in _ALIKE.items():
            if getattr(part, field) != getattr(first, field):
                shown = [getattr(each, field) or "none" for each in parts]
                raise disagreement(openings, f"the {what} of {key}", shown, remedy)
    return first, dtype


def _model(parts: list[Part]) -> Part:
    return next((part for part in parts if not part.is_shapeless), parts[0])


def _join_boxes(
    openings: _Openings, key: Key, parts: list[Part], layout: Layout
) -> tuple[tuple[int, ...], Table]:
    """The whole array's shape, and each rank's box."""
    shapes = [part.shape for part in parts if not part.is_shapeless]
    leading = {shape[: len(shape) - len(layout.shape)] for shape in shapes}
    if len(leading) > 1:
        remedy = "The axes that come before those of the layout must be the same on all ranks."
        raise disagreement(openings, f"shape of {key}", _spell(parts), remedy)
    shared = next(iter(leading), ())
    return shared + layout.shape, blocks.boxes_of(layout, shared)


def _join_along_axis(
    openings: _Openings, key: Key, parts: list[Part]
) -> tuple[tuple[int, ...], Table]:
    model = _model(parts).shape
    axes = [
        checked_axis(part.axis, len(model), str(key)) if part.is_shapeless else part.axis or 0
        for part in parts
    ]
    if len(set(axes)) > 1:
        shown = [f"Block(x, axis={axis})" for axis in axes]
        raise disagreement(openings, f"value {key}", shown, "Pass one axis on all ranks.")
    axis = axes[0]
    if len({p.shape[:axis] + p.shape[axis + 1 :] for p in parts if not p.is_shapeless}) > 1:
        remedy = f"The pieces may differ in length only on axis {axis}."
        raise disagreement(openings, f"shape of {key}", _spell(parts), remedy)

    edges = [0, *itertools.accumulate(0 if p.is_shapeless else p.shape[axis] for p in parts)]
    whole = tiles.whole(model)
    boxes = [(*whole[:axis], ends, *whole[axis + 1 :]) for ends in itertools.pairwise(edges)]
    return (*model[:axis], edges[-1], *model[axis + 1 :]), np.array(boxes, np.int64)


def _spell(parts: list[Part]) -> list[str]:
    return [f"{part.dtype}{list(part.shape)}" for part in parts]
