"""Boxes of an array's index space: how they intersect, and whether they tile it."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

# One (start, stop) pair for each axis.
Box = tuple[tuple[int, int], ...]
# Many boxes, with shape (count, ndim, 2).
Table = npt.NDArray[np.int64]

_LONGEST_AXIS = 2**62  # Leaves room to pad and wrap a box within int64.


def checked_shape(value: Any, name: str) -> tuple[int, ...]:
    """An integer or a sequence of them as a tuple, with none negative."""
    try:
        entries = tuple(map(operator.index, value if np.iterable(value) else [value]))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {value!r}") from None
    if not all(0 <= entry <= _LONGEST_AXIS for entry in entries):
        raise ValueError(f"{name} is {entries}, but each entry must be from 0 to 2**62")
    return entries


def table_of(boxes: Sequence[Sequence[Sequence[int]]], ndim: int) -> Table:
    """Boxes as a table, also when there are no boxes or no axes."""
    return np.array(boxes, dtype=np.int64).reshape(len(boxes), ndim, 2)


def intersect(table: Table, box: Box | Table) -> tuple[npt.NDArray[np.intp], Table]:
    """The rising indices of the table's boxes that share a cell with ``box``, and the overlaps."""
    bounds = np.asarray(box, dtype=np.int64).reshape(-1, 2)
    hits = np.arange(len(table))
    for axis, (start, stop) in enumerate(bounds):
        shared = np.maximum(table[:, axis, 0], start) < np.minimum(table[:, axis, 1], stop)
        if not shared.all():
            hits, table = hits[shared], table[shared]
    return hits, np.minimum(np.maximum(table, bounds[:, :1]), bounds[:, 1:])


def slices_within(table: Table, origin: Iterable[int]) -> list[tuple[slice, ...]]:
    """Each box as an index into an array whose first cell lies at ``origin``."""
    axes = [map(slice, *(table[:, axis] - at).T.tolist()) for axis, at in enumerate(origin)]
    return list(zip(*axes, strict=True)) if axes else [()] * len(table)


def spell_box(box: Box | Table) -> str:
    """``[0:4, 2:6]``."""
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in box) + "]"


def check_tiling(shape: tuple[int, ...], table: Table, call: str, noun: str) -> None:
    """Raises ValueError unless each cell of ``shape`` lies in exactly one box.

    Messages start with ``call``, and name a box by ``noun`` and its index.
    """
    starts, stops = table[..., 0], table[..., 1]
    outside = ((starts < 0) | (starts > stops) | (stops > shape)).any(axis=1)
    if outside.any():
        index = int(outside.argmax())
        raise ValueError(
            f"{call}: {noun} {index} spans {spell_box(table[index])}, which does not lie within "
            f"shape {shape}"
        )
    cell = _first_fault(shape, table[(starts < stops).all(axis=1)])
    if cell is None:
        return
    owners, _ = intersect(table, tuple((at, at + 1) for at in cell))
    if len(owners):
        one, other = (f"{noun} {i} {spell_box(table[i])}" for i in owners[:2])
        fault = f"{one} and {other} overlap at index {cell}"
    else:
        fault = f"there is a gap at index {cell}"
    held = sum(map(math.prod, (stops - starts).tolist()))
    raise ValueError(
        f"{call}: {fault}. Each of the {math.prod(shape)} elements of shape {shape} must lie in "
        f"exactly one {noun}; together they hold {held}"
    )


def _first_fault(shape: tuple[int, ...], table: Table) -> tuple[int, ...] | None:
    """The first cell in C order that these boxes, none of them empty, do not cover exactly once.

    An interval is the half-line from its start minus the half-line from its stop. Expanding every
    axis so turns "all boxes minus the whole shape" into a weighted sum of orthants, which is zero
    only if the weights cancel at every corner. At the first corner where they do not, the weight
    is that cell's excess cover. Cancelling after each axis keeps the number of terms small.
    """
    if 0 in shape:
        return None
    if not shape:
        return None if len(table) == 1 else ()
    terms = np.concatenate([table, table_of([[(0, length) for length in shape]], len(shape))])
    weights = np.append(np.ones(len(table), np.int64), -1)
    for axis, length in enumerate(shape):
        inner = terms[:, axis, 1] < length
        beyond = terms[inner]
        beyond[:, axis, 0] = beyond[:, axis, 1]
        terms = np.concatenate([terms, beyond])
        terms[:, axis, 1] = length
        weights = np.concatenate([weights, -weights[inner]])

        order = np.lexsort(terms.reshape(len(terms), -1).T[::-1])
        terms, weights = terms[order], weights[order]
        firsts = np.flatnonzero(np.append(True, (terms[1:] != terms[:-1]).any(axis=(1, 2))))
        weights = np.add.reduceat(weights, firsts)
        terms, weights = terms[firsts[weights != 0]], weights[weights != 0]
        if not len(terms):
            return None
    return tuple(terms[0, :, 0].tolist())
