"""Rank 0's decision on what each array is as a whole, and who writes which file."""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpicoll._base.arrays import native
from mpicoll._layout import Layout, Table, table_of
from mpicoll.io import _together
from mpicoll.io._checkpoint import dtypes, manifest
from mpicoll.io._checkpoint.values import Part, Values

# Small chunks let a rank skip more of what it does not need, but make the manifest longer.
_SMALLEST_CHUNK = 64 << 10
_CHUNKS_WANTED = 1 << 16


class Planned(NamedTuple):
    stem: str  # Of the files' names.
    shape: tuple[int, ...]
    dtype: dtypes.DType
    writers: Sequence[int]  # The ranks that write a file.


class Plan(NamedTuple):
    arrays: dict[str, Planned]
    chunk_bytes: int


def make(openings: Sequence[_together.Opening], own: Values) -> tuple[Plan, dict[str, Table]]:
    """The plan, which all ranks need, and the box of each file, which only the manifest does.

    The ranks' settings are known to agree, and each opening carries its rank's parts.
    """
    arrays, boxes = {}, {}
    loads = [(0, rank) for rank in range(len(openings))]  # Of whole arrays, as a heap.
    total = 0
    for index, (name, first) in enumerate(own.parts.items()):
        parts = [opening.extra[name] for opening in openings]
        dtype = _common_dtype(openings, name, parts)
        if first.kind == "block":
            shape, table = _join(openings, name, parts, own.layouts.get(name))
            writers = [rank for rank, part in enumerate(parts) if math.prod(part.shape)]
            table = table[writers]
        else:
            shape, table = first.shape, table_of([[(0, n) for n in first.shape]], len(first.shape))
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + math.prod(shape) * dtype.itemsize, rank))
            writers = [rank]
        total += (nbytes := math.prod(shape) * dtype.itemsize)
        if not nbytes:
            writers, table = [], table[:0]
        stem = f"{index}-{re.sub(r'[^0-9A-Za-z_-]', '_', name[:40])}"
        arrays[name], boxes[name] = Planned(stem, shape, dtype, writers), table
    chunk_bytes = 1 << (total // _CHUNKS_WANTED).bit_length()
    return Plan(arrays, min(max(chunk_bytes, _SMALLEST_CHUNK), manifest.LARGEST_CHUNK)), boxes


def _common_dtype(
    openings: Sequence[_together.Opening], name: str, parts: list[Part]
) -> dtypes.DType:
    """Empty parts have no say. Byte order is kept where the others agree on it."""
    found = {part.dtype for part in parts if math.prod(part.shape)} or {parts[0].dtype}
    if len(found) > 1:
        found = set(map(native, found))
    if len(found) > 1:
        remedy = "The blocks of an array need one dtype."
        raise _together.disagreement(openings, f"dtype of {name!r}", _spell(parts), remedy)
    return found.pop()


def _join(
    openings: Sequence[_together.Opening], name: str, parts: list[Part], layout: Layout | None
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
        raise _together.disagreement(openings, f"shape of {name!r}", _spell(parts), remedy)

    table = np.zeros((len(parts), len(first), 2), np.int64)
    table[..., 1] = first
    if layout is not None:
        table[:, len(shared[0]) :] = layout._table
        return shared[0] + layout.shape, table
    edges = np.cumsum([0] + [part.shape[axis] for part in parts])
    table[:, axis, 0], table[:, axis, 1] = edges[:-1], edges[1:]
    return (*first[:axis], int(edges[-1]), *first[axis + 1 :]), table


def _spell(parts: list[Part]) -> list[str]:
    return [f"{part.dtype}{list(part.shape)}" for part in parts]
