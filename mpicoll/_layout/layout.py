"""Which box of an array each rank holds."""

import hashlib
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from mpicoll._base.pieces import checked_axes
from mpicoll._core import rows
from mpicoll._layout import geometry
from mpicoll._layout.boxes import Box, Table, check_tiling, checked_shape, spell_box, table_of

_MOST_RANKS = 2**31 - 1  # MPI numbers ranks with a C int.
_BOXES_SHOWN = 4


class Layout:
    """A tiling of an array of ``shape`` with one box for each rank.

    ``grid`` gives the number of ranks along each axis. Axes are cut as ``np.array_split`` cuts
    them, and rank ``r`` sits at ``np.unravel_index(r, grid)``. Layouts are immutable, and equal if
    they give every rank the same box of the same shape, however they were made.
    """

    __slots__ = ("_axes", "_digest", "_faces", "_grid", "_hash", "_table", "shape", "size")

    shape: tuple[int, ...]
    """The shape of the whole array."""
    size: int
    """The number of ranks."""
    _table: Table
    _grid: tuple[int, ...] | None
    _faces: tuple[int, ...]  # How much longer `staggered` has made each axis of a grid.
    _axes: npt.NDArray[np.int64]  # Of a grid, as `rows.owners` takes them.
    _digest: bytes
    _hash: int

    def __init__(self, shape: int | Sequence[int], grid: int | Sequence[int]) -> None:
        shape = checked_shape(shape, "Layout: shape")
        grid = checked_shape(grid, "Layout: grid")
        if len(grid) != len(shape):
            raise ValueError(
                f"Layout: grid {grid} needs one entry for each axis of shape {shape}; "
                "give 1 for an axis that is not split"
            )
        if not 1 <= math.prod(grid) <= _MOST_RANKS:
            raise ValueError(
                f"Layout: grid {grid} has {math.prod(grid)} ranks; it needs at least 1 on each "
                f"axis and at most {_MOST_RANKS} in all"
            )
        self._fill(shape, _grid_table(shape, grid), grid)

    @classmethod
    def from_boxes(cls, shape: int | Sequence[int], boxes: Iterable[Sequence[slice]]) -> "Layout":
        """The layout in which rank ``r`` holds ``whole[boxes[r]]``.

        Each box has one slice for each axis, and may be empty. Together they must tile ``shape``.
        """
        shape = checked_shape(shape, "Layout.from_boxes: shape")
        if not np.iterable(boxes):
            raise TypeError(f"Layout.from_boxes: boxes must list one box per rank, not {boxes!r}")
        parsed = [_parse_box(box, shape, rank) for rank, box in enumerate(boxes)]
        if not parsed:
            raise ValueError("Layout.from_boxes: boxes is empty; give one box for each rank")
        table = table_of(parsed, len(shape))
        check_tiling(shape, table, "Layout.from_boxes", "box")
        return _restore(shape, table)

    @classmethod
    def balanced(
        cls, shape: int | Sequence[int], size: int, *, whole: int | Sequence[int] = ()
    ) -> "Layout":
        """The grid of ``size`` ranks whose cuts have the least surface, and spare axes ``whole``.

        It leaves no rank empty if it can. Of equal grids, it takes the one that cuts earlier axes.
        """
        shape = checked_shape(shape, "Layout.balanced: shape")
        try:
            size = operator.index(size)
        except TypeError:
            raise TypeError(f"Layout.balanced: size must be an integer, not {size!r}") from None
        spared = checked_axes(whole, len(shape), "Layout.balanced", "whole")
        free = [axis for axis in range(len(shape)) if axis not in spared]
        if spared and not free and size > 1:
            raise ValueError(
                f"Layout.balanced: whole is {whole}, which leaves no axis of shape {shape} to cut "
                f"for {size} ranks"
            )
        most = _MOST_RANKS if shape else 1
        if not 1 <= size <= most:
            raise ValueError(f"Layout.balanced: size is {size}, but must be from 1 to {most}")
        counts = iter(geometry.least_surface(tuple([shape[axis] for axis in free]), size))
        return cls(shape, [1 if axis in spared else next(counts) for axis in range(len(shape))])

    def staggered(self, *axes: int) -> "Layout":
        """The layout of the faces between these cells: one more on each of ``axes``.

        The cuts stay where they are, so a rank holds the face before each of its cells. The last
        rank along an axis holds the face after the last cell too.
        """
        chosen = checked_axes(axes, len(self.shape), "Layout.staggered", "axis")
        added = [int(axis in chosen) for axis in range(len(self.shape))]
        shape = tuple(map(operator.add, self.shape, added))
        if self._grid is not None:
            return _restore_grid(shape, self._grid, tuple(map(operator.add, self._faces, added)))
        table = self._table.copy()
        starts, stops = table[..., 0], table[..., 1]
        stops += ((starts < stops) & (stops == self.shape)) * np.array(added, np.int64)
        check_tiling(shape, table, "Layout.staggered", "box")  # An axis may have no cells.
        return _restore(shape, table)

    @property
    def grid(self) -> tuple[int, ...] | None:
        """The number of ranks along each axis, or None for a layout from ``from_boxes``."""
        return self._grid

    def coords(self, rank: int) -> tuple[int, ...]:
        """This rank's place in the grid."""
        rank, places = self._checked(rank), []
        for count in reversed(self._need_grid("coords")):
            rank, place = divmod(rank, count)
            places.append(place)
        return tuple(places[::-1])

    def neighbor(
        self, rank: int, offset: int | Sequence[int], periodic: bool | Sequence[bool] = False
    ) -> int | None:
        """The rank at ``coords(rank) + offset``, or None past an edge that is not periodic."""
        grid = self._need_grid("neighbor")
        given = offset if isinstance(offset, tuple) or np.iterable(offset) else [offset]
        try:
            steps = list(map(operator.index, given))
        except TypeError:
            raise TypeError(f"Layout.neighbor: offset must be integers, not {offset!r}") from None
        for_all = isinstance(periodic, bool) or not np.iterable(periodic)
        wraps: Any = [periodic] * len(grid) if for_all else periodic
        if not len(steps) == len(wraps) == len(grid):
            raise ValueError(
                f"Layout.neighbor: offset {offset!r} needs an entry for each axis of grid {grid}, "
                f"and periodic {periodic!r} that or a single one"
            )
        found = 0
        for count, at, step, wrap in zip(grid, self.coords(rank), steps, wraps, strict=True):
            if not wrap and not 0 <= at + step < count:
                return None
            found = found * count + (at + step) % count
        return found

    def owner(self, indices: npt.ArrayLike) -> npt.NDArray[np.intp]:
        """The rank that holds each cell, for integer indices of shape ``(..., ndim)``."""
        cells = np.asarray(indices)
        if self._grid is None:
            cells = geometry.checked_cells(cells, self.shape)
            flat = cells.reshape(math.prod(cells.shape[:-1]), len(self.shape))
            owners: Any = geometry.owners_among_boxes(self._table, flat).reshape(cells.shape[:-1])
        elif (owners := rows.owners(cells, self._axes)) is None:
            owners = rows.owners(geometry.checked_cells(cells, self.shape), self._axes)
        found: npt.NDArray[np.intp] = owners[()]
        return found

    def slices(self, rank: int) -> tuple[slice, ...]:
        """The index of this rank's block in the whole array."""
        return tuple([slice(start, stop) for start, stop in self._box(rank)])

    def local_shape(self, rank: int) -> tuple[int, ...]:
        """The shape of this rank's block."""
        return tuple([stop - start for start, stop in self._box(rank)])

    def _need_grid(self, call: str) -> tuple[int, ...]:
        if self._grid is None:
            raise ValueError(f"Layout.{call}: {self!r} has no grid; owner() works on any layout")
        return self._grid

    def _box(self, rank: int) -> Any:
        """A start and a stop for each axis."""
        return self._table[self._checked(rank)].tolist()

    def _checked(self, rank: int) -> int:
        try:
            rank = operator.index(rank)
        except TypeError:
            raise TypeError(f"rank must be an integer, not {rank!r}") from None
        if not 0 <= rank < self.size:
            raise ValueError(f"rank is {rank}, but {self!r} has ranks 0 to {self.size - 1}")
        return rank

    def _fill(
        self,
        shape: tuple[int, ...],
        table: Table,
        grid: tuple[int, ...] | None,
        faces: tuple[int, ...] | None = None,
    ) -> None:
        table.flags.writeable = False
        hasher = hashlib.blake2b(repr((shape, len(table))).encode(), digest_size=16)
        hasher.update(table.astype("<i8", copy=False).tobytes())
        digest = hasher.digest()
        faces = faces or (0,) * len(shape)
        axes = zip(shape, map(operator.sub, shape, faces), grid or (), strict=False)
        fields = {
            "shape": shape,
            "size": len(table),
            "_table": table,
            "_grid": grid,
            "_faces": faces,
            "_axes": np.array(list(axes), np.int64).ravel(),
            "_digest": digest,
            "_hash": int.from_bytes(digest[:7]),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a Layout is immutable; make a new one instead of setting {name}")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a Layout is immutable; {name} cannot be deleted")

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, Layout) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        if any(self._faces):
            return _restore_grid, (self.shape, self._grid, self._faces)
        if self._grid is not None:
            return Layout, (self.shape, self._grid)
        return _restore, (self.shape, self._table)

    def __repr__(self) -> str:
        if self._grid is not None:
            text = f"Layout({tuple(self._axes[1::3].tolist())}, {self._grid})"
            for times in range(max(self._faces, default=0)):
                axes = [str(axis) for axis, faces in enumerate(self._faces) if faces > times]
                text += f".staggered({', '.join(axes)})"
            return text
        boxes = ", ".join(map(spell_box, self._table[:_BOXES_SHOWN]))
        if self.size > _BOXES_SHOWN:
            # The digest tells apart, in an error, layouts that differ only in boxes not shown.
            boxes += f", ... {self.size} boxes, digest {self._digest[:4].hex()}"
        return f"Layout.from_boxes({self.shape}, <{boxes}>)"


def _restore(shape: tuple[int, ...], table: Table) -> Layout:
    """A layout from a table that is known to tile ``shape``."""
    layout = object.__new__(Layout)
    layout._fill(shape, table, None)
    return layout


def _restore_grid(shape: tuple[int, ...], grid: tuple[int, ...], faces: tuple[int, ...]) -> Layout:
    """A grid in which the last ``faces`` of each axis go to the last rank along it."""
    table = _grid_table(tuple(map(operator.sub, shape, faces)), grid)
    by_place = table.reshape(*grid, len(shape), 2)
    for axis, length in enumerate(shape):
        np.moveaxis(by_place, axis, 0)[-1, ..., axis, 1] = length
    layout = object.__new__(Layout)
    layout._fill(shape, table, grid, faces)
    return layout


def _grid_table(shape: tuple[int, ...], grid: tuple[int, ...]) -> Table:
    ranks = np.arange(math.prod(grid), dtype=np.int64)
    table = np.empty((len(ranks), len(shape), 2), np.int64)
    for axis in reversed(range(len(shape))):
        ranks, place = np.divmod(ranks, grid[axis])
        least, longer = divmod(shape[axis], grid[axis])
        edges = place[:, None] + (0, 1)
        table[:, axis] = edges * least + np.minimum(edges, longer)
    return table


def _parse_box(box: Any, shape: tuple[int, ...], rank: int) -> Box:
    """Reads slices as NumPy does, but refuses those that it would clip."""
    call = "Layout.from_boxes"
    cuts = tuple(box) if np.iterable(box) else (box,)
    if not all(isinstance(cut, slice) for cut in cuts):
        raise TypeError(f"{call}: box {rank} must be a tuple of slices, not {box!r}")
    if len(cuts) != len(shape):
        raise ValueError(f"{call}: box {rank} is {box}, but shape {shape} needs one slice per axis")
    pairs = []
    for cut, length in zip(cuts, shape, strict=True):
        try:
            start, stop, step = cut.indices(length)
        except TypeError:
            raise TypeError(f"{call}: box {rank} has {cut}; its bounds must be integers") from None
        clipped = any(abs(end) > length for end in (cut.start, cut.stop) if end is not None)
        if step != 1 or start > stop or clipped:
            raise ValueError(
                f"{call}: box {rank} has {cut} on an axis of length {length}; a slice must lie "
                "within its axis and run forwards with step 1"
            )
        pairs.append((start, stop))
    return tuple(pairs)
