"""Rank 0's decision on what each array is as a whole, given the ranks' parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpicoll._base.arrays import native
from mpicoll._layout import Layout, Table
from mpicoll.io import _together
from mpicoll.io._arrays import blocks, dtypes
from mpicoll.io._arrays.plain import Key
from mpicoll.io._arrays.values import Part, Values


class Joined(NamedTuple):
    shape: tuple[int, ...]
    dtype: dtypes.DType
    #: Each rank's box, or None if every rank holds the whole.
    boxes: Table | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def join(openings: Sequence[_together.Opening], own: Values) -> dict[Key, Joined]:
    """The ranks' settings are known to agree, and each opening carries its rank's parts."""
    joined = {}
    for key, first in own.parts.items():
        parts = [opening.extra[key] for opening in openings]
        dtype = _common_dtype(openings, key, parts)
        if first.kind == "block":
            shape, table = _join(openings, key, parts, own.layouts.get(key))
            joined[key] = Joined(shape, dtype, table)
        else:
            joined[key] = Joined(first.shape, dtype, None)
    return joined


def _common_dtype(
    openings: Sequence[_together.Opening], key: Key, parts: list[Part]
) -> dtypes.DType:
    """Empty parts have no say. Byte order is kept where the others agree on it."""
    found = {part.dtype for part in parts if math.prod(part.shape)} or {parts[0].dtype}
    if len(found) > 1:
        found = set(map(native, found))
    if len(found) > 1:
        remedy = "The blocks of an array need one dtype."
        raise _together.disagreement(openings, f"dtype of {key}", _spell(parts), remedy)
    return found.pop()


def _join(
    openings: Sequence[_together.Opening], key: Key, parts: list[Part], layout: Layout | None
) -> tuple[tuple[int, ...], Table]:
    """The whole array's shape, and each rank's box."""
    first, axis = parts[0].shape, parts[0].axis or 0
    if layout is not None:
        shared = [part.shape[: len(part.shape) - len(layout.shape)] for part in parts]
        remedy = "The axes that come before those of the layout must be the same on all ranks."
    else:
        shared = [part.shape[:axis] + part.shape[axis + 1 :] for part in parts]
        remedy = f"The pieces may differ in length only on axis {axis}."
    if len(set(shared)) > 1:
        raise _together.disagreement(openings, f"shape of {key}", _spell(parts), remedy)

    if layout is not None:
        return shared[0] + layout.shape, blocks.boxes_of(layout, shared[0])
    table = np.zeros((len(parts), len(first), 2), np.int64)
    table[..., 1] = first
    edges = np.cumsum([0] + [part.shape[axis] for part in parts])
    table[:, axis, 0], table[:, axis, 1] = edges[:-1], edges[1:]
    return (*first[:axis], int(edges[-1]), *first[axis + 1 :]), table


def _spell(parts: list[Part]) -> list[str]:
    return [f"{part.dtype}{list(part.shape)}" for part in parts]
