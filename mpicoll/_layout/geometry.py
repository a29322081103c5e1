"""Choosing a grid of ranks, and finding who holds a cell."""

import functools
import math
from typing import Any

import numpy as np
import numpy.typing as npt

from mpicoll._layout.boxes import Table

_Cells = npt.NDArray[np.int64]  # With shape (count, ndim).
_Ranks = npt.NDArray[np.intp]


def least_surface(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """A grid of ``size`` ranks. The fewest empty ones count first, and then the cuts' area."""
    small = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    divisors = sorted({*small, *(size // n for n in small)}, reverse=True)
    lengths = [max(length, 1) for length in shape]
    volume = math.prod(lengths)

    @functools.cache
    def best(axis: int, ranks: int) -> tuple[int, int, tuple[int, ...]]:
        """For the axes from this one: minus the ranks that hold cells, the area, and the grid."""
        if axis == len(shape):
            return -1, 0, ()
        options, length = [], lengths[axis]
        for count in [ranks] if axis == len(shape) - 1 else divisors:
            if ranks % count == 0:
                (held, area, rest), used = best(axis + 1, ranks // count), min(count, length)
                options.append((held * used, area + (used - 1) * volume // length, (count, *rest)))
        return min(options, key=lambda option: option[:2])

    return best(0, size)[2]


def checked_cells(indices: Any, shape: tuple[int, ...]) -> npt.NDArray[np.int64]:
    cells = np.asarray(indices)
    if cells.size and cells.dtype.kind not in "iu":
        raise TypeError(f"Layout.owner: indices must be integers, not {cells.dtype}")
    if cells.shape[-1:] != (len(shape),):
        raise ValueError(
            f"Layout.owner: indices has shape {cells.shape}, but its last axis needs an entry for "
            f"each axis of shape {shape}"
        )
    for axis, length in enumerate(shape if cells.size else ()):
        column = cells[..., axis]
        if not 0 <= int(column.min()) <= int(column.max()) < length:
            cell = cells[(column < 0) | (column >= length)][0]
            raise ValueError(f"Layout.owner: index {tuple(cell.tolist())} is outside shape {shape}")
    return np.require(cells, np.int64, ["C", "A"])


def owners_among_boxes(table: Table, cells: _Cells) -> _Ranks:
    """Halves the boxes again and again, with the cells that lie on each side."""
    owners = np.empty(len(cells), np.intp)
    filled = np.flatnonzero((table[..., 0] < table[..., 1]).all(axis=1))
    pending = [(filled, np.arange(len(cells)))]
    while pending:
        ranks, among = pending.pop()
        if len(ranks) == 1 or not len(among):
            owners[among] = ranks[:1]
            continue
        # Any two boxes are apart on some axis, so some box starts at a plane that has fewer than
        # all on each side. The one that leaves the fewest on its fuller side is best.
        choices = []
        for axis in range(table.shape[1]):
            starts, stops = np.sort(table[ranks, axis], axis=0).T
            below = np.searchsorted(starts, starts)
            above = len(ranks) - np.searchsorted(stops, starts, "right")
            at = np.argmin(fuller := np.maximum(below, above))
            choices.append((fuller[at], axis, starts[at]))
        _, axis, plane = min(choices)
        low = cells[among, axis] < plane
        pending.append((ranks[table[ranks, axis, 0] < plane], among[low]))
        pending.append((ranks[table[ranks, axis, 1] > plane], among[~low]))
    return owners
