"""What a rank asks to read: its block of which layout, and into which array."""

import operator
import reprlib
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from mpicoll._base.arrays import as_output, native
from mpicoll._base.collective_errors import Shown
from mpicoll._base.pieces import checked_axis
from mpicoll._layout import Layout, Table
from mpicoll.io._arrays import tiles
from mpicoll.io._arrays.dataset import Dataset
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
    whole: tuple[int, ...],
) -> Wanted:
    """Checks the layout and ``out`` against the ``whole`` shape, and allocates if need be."""
    rank, size = place
    box, dtype = tiles.whole(whole), dataset.dtype
    boxes: Callable[[], Table] | None = None
    if isinstance(cut, int):
        axis = checked_axis(cut, len(whole), label)
        least, longer = divmod(whole[axis], size)
        ends = rank * least + min(rank, longer), (rank + 1) * least + min(rank + 1, longer)
        box, boxes = (*box[:axis], ends, *box[axis + 1 :]), partial(_split, whole, axis, size)
    elif cut is not None:
        leading = max(len(whole) - len(cut.shape), 0)
        if whole[leading:] != cut.shape:
            has = "was saved with" if call == "load" else "has"
            raise ValueError(
                f"{label} {has} shape {whole}, but its layout is {cut!r}. io.info tells the shapes."
            )
        box = box[:leading] + tiles.box_at(cut._table, rank)
        boxes = partial(boxes_of, cut, whole[:leading])
    shape = tiles.shape_of(box)
    if out is None:
        return Wanted(dataset, (np.zeros if dtype.names else np.empty)(shape, dtype), box, boxes)
    x = as_output(out, call, out_label)
    if x.shape != shape:
        raise ValueError(f"{out_label} has shape {x.shape}, but this rank loads {shape}")
    if native(x.dtype) != native(dtype) and x.size:
        how = "was saved" if call == "load" else "is read"
        raise TypeError(
            f"{out_label} has dtype {x.dtype}, but {dtype} {how}; leave it out, and convert "
            "the result"
        )
    return Wanted(dataset, x, box, boxes)


def _split(shape: tuple[int, ...], axis: int, size: int) -> Table:
    return Layout(shape, [size if at == axis else 1 for at in range(len(shape))])._table
