"""Rank 0's decision on what each array is as a whole, given the ranks' parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpicoll._base import collective_errors
from mpicoll._base.arrays import native
from mpicoll._base.pieces import checked_axis
from mpicoll._layout import Layout, Table
from mpicoll.io._arrays import blocks, dtypes
from mpicoll.io._arrays.labels import Labels
from mpicoll.io._arrays.plain import Key
from mpicoll.io._arrays.values import Part, Values


class Joined(NamedTuple):
    shape: tuple[int, ...]
    dtype: dtypes.DType
    #: Each rank's box, or None if every rank holds the whole.
    boxes: Table | None
    labels: Labels

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def join(openings: Sequence[collective_errors.Opening], own: Values) -> dict[Key, Joined]:
    """The ranks' settings are known to agree, and each opening carries its rank's parts."""
    joined = {}
    for key, first in own.parts.items():
        parts = [opening.extra[key] for opening in openings]
        voters = [part for part in parts if math.prod(part.shape)] or [_model(parts)]
        dtype = _common_dtype(openings, key, parts, voters)
        if len({part.unit for part in voters}) > 1:
            units = [part.unit for part in parts]
            remedy = "Convert the ranks' arrays to one unit."
            raise collective_errors.disagreement(openings, f"the unit of {key}", units, remedy)
        if len({part.labels for part in voters}) > 1:
            shown = [part.labels for part in parts]
            remedy = "Blocks are joined by position, so align them first, or pass plain arrays."
            raise collective_errors.disagreement(openings, f"the labels of {key}", shown, remedy)
        if len({part.described for part in voters}) > 1:
            given = [part.described for part in parts]
            remedy = "An array has one set of them, so pass the same on all ranks."
            raise collective_errors.disagreement(
                openings, f"the dims or attrs of {key}", given, remedy
            )
        if first.kind == "block":
            if key in own.layouts:
                shape, table = _join_boxes(openings, key, parts, own.layouts[key])
            else:
                shape, table = _join_along_axis(openings, key, parts)
            joined[key] = Joined(shape, dtype, table, voters[0].described)
        else:
            joined[key] = Joined(first.shape, dtype, None, first.described)
    return joined


def _model(parts: list[Part]) -> Part:
    return next((part for part in parts if not part.is_shapeless), parts[0])


def _common_dtype(
    openings: Sequence[collective_errors.Opening], key: Key, parts: list[Part], voters: list[Part]
) -> dtypes.DType:
    """Empty parts have no say. Byte order is kept where the others agree on it."""
    found = {part.dtype for part in voters}
    if len(found) > 1:
        found = set(map(native, found))
    if len(found) > 1:
        remedy = "The blocks of an array need one dtype."
        raise collective_errors.disagreement(openings, f"dtype of {key}", _spell(parts), remedy)
    return found.pop()


def _join_boxes(
    openings: Sequence[collective_errors.Opening], key: Key, parts: list[Part], layout: Layout
) -> tuple[tuple[int, ...], Table]:
    """The whole array's shape, and each rank's box."""
    shapes = [part.shape for part in parts if not part.is_shapeless]
    leading = {shape[: len(shape) - len(layout.shape)] for shape in shapes}
    if len(leading) > 1:
        remedy = "The axes that come before those of the layout must be the same on all ranks."
        raise collective_errors.disagreement(openings, f"shape of {key}", _spell(parts), remedy)
    shared = next(iter(leading), ())
    return shared + layout.shape, blocks.boxes_of(layout, shared)


def _join_along_axis(
    openings: Sequence[collective_errors.Opening], key: Key, parts: list[Part]
) -> tuple[tuple[int, ...], Table]:
    model = _model(parts).shape
    axes = [
        checked_axis(part.axis, len(model), str(key)) if part.is_shapeless else part.axis or 0
        for part in parts
    ]
    if len(set(axes)) > 1:
        shown = [f"Block(x, axis={axis})" for axis in axes]
        raise collective_errors.disagreement(
            openings, f"value {key}", shown, "Pass one axis on all ranks."
        )
    axis = axes[0]
    if len({p.shape[:axis] + p.shape[axis + 1 :] for p in parts if not p.is_shapeless}) > 1:
        remedy = f"The pieces may differ in length only on axis {axis}."
        raise collective_errors.disagreement(openings, f"shape of {key}", _spell(parts), remedy)

    table = np.zeros((len(parts), len(model), 2), np.int64)
    table[..., 1] = model
    edges = np.cumsum([0] + [0 if part.is_shapeless else part.shape[axis] for part in parts])
    table[:, axis, 0], table[:, axis, 1] = edges[:-1], edges[1:]
    return (*model[:axis], int(edges[-1]), *model[axis + 1 :]), table


def _spell(parts: list[Part]) -> list[str]:
    return [f"{part.dtype}{list(part.shape)}" for part in parts]
