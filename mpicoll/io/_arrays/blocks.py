"""What a rank asks to read: its block of which layout, and into which array."""

import operator
import reprlib
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

from mpicoll._base.arrays import Array, as_output, native
from mpicoll._base.collective_errors import Shown
from mpicoll._base.pieces import checked_axis
from mpicoll._layout import Layout, Table
from mpicoll.io._arrays import tiles
from mpicoll.io._arrays.dataset import Dataset
from mpicoll.io._arrays.dtypes import DType
from mpicoll.io._arrays.exchange import Wanted

REMEDY = "Pass the same on every rank. To read something on one rank alone, pass comm=None."

#: A layout, the axis to split, or None for the whole array on every rank.
Cut: TypeAlias = Layout | int | None


def check_layout(label: str, layout: Any, size: int) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"the layout of {label} is {reprlib.repr(layout)}, not a mpicoll.Layout")
    if layout.size != size:
        raise ValueError(
            f"the layout of {label} is {layout!r}, which is for {layout.size} ranks, not {size}"
        )


def checked_cut(label: str, cut: Any, size: int) -> Cut:
    if isinstance(cut, int | np.integer) and not isinstance(cut, bool):
        return operator.index(cut)
    if cut is not None:
        check_layout(label, cut, size)
    return cut  # type: ignore[no-any-return]


def setting(cut: Cut) -> Hashable:
    """For the ranks to compare."""
    if isinstance(cut, Layout):
        return Shown(cut._digest, repr(cut))
    return "the whole" if cut is None else f"axis {cut}"


def boxes_of(layout: Layout, leading: tuple[int, ...]) -> Table:
    """Each rank's box of an array that has these axes before those of the layout."""
    table = np.zeros((layout.size, len(leading) + len(layout.shape), 2), np.int64)
    table[:, : len(leading), 1] = leading
    table[:, len(leading) :] = layout._table
    return table


def want(
    call: str,
    dataset: Dataset,
    label: str,
    cut: Cut,
    out: Any,
    out_label: str,
    place: tuple[int, int],
) -> Wanted:
    """Checks the layout and ``out`` against the stored array, and allocates if ``out`` is None."""
    return Wanted(
        dataset, *block(call, dataset.shape, dataset.dtype, label, cut, out, out_label, place)
    )


def block(
    call: str,
    whole: tuple[int, ...],
    dtype: DType,
    label: str,
    cut: Cut,
    out: Any,
    out_label: str,
    place: tuple[int, int],
) -> tuple[Array, Table | None]:
    """The array that this rank fills, and each rank's box."""
    boxes = _boxes(call, label, whole, cut, place[1])
    shape = whole if boxes is None else tiles.shape_of(tiles.box_at(boxes, place[0]))
    if out is None:
        return (np.zeros if dtype.names else np.empty)(shape, dtype), boxes
    x = as_output(out, call, out_label)
    if x.shape != shape:
        raise ValueError(f"{out_label} has shape {x.shape}, but this rank loads {shape}")
    if native(x.dtype) != native(dtype) and x.size:
        how = "was saved" if call == "load" else "is read"
        raise TypeError(
            f"{out_label} has dtype {x.dtype}, but {dtype} {how}; leave it out, and convert "
            "the result"
        )
    return x, boxes


def _boxes(call: str, label: str, shape: tuple[int, ...], cut: Cut, size: int) -> Table | None:
    if cut is None:
        return None
    if isinstance(cut, int):
        axis = checked_axis(cut, len(shape), label)
        cut = Layout(shape, [size if at == axis else 1 for at in range(len(shape))])
    leading = max(len(shape) - len(cut.shape), 0)
    if shape[leading:] != cut.shape:
        has = "was saved with" if call == "load" else "has"
        raise ValueError(
            f"{label} {has} shape {shape}, but its layout is {cut!r}. io.info tells the shapes."
        )
    return boxes_of(cut, shape[:leading])
