"""Rows picked by id: finding the distinct ones, and summing those that repeat."""

from typing import NamedTuple

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._core import rows as kernels
from mpicoll.params._variable import sum_dtype


class Route(NamedTuple):
    """The distinct ids of a list, each in a slot. Slots are grouped by block."""

    ids: Array  # by slot, counted from the start of the block
    firsts: Array  # by slot: where in the list the id first appears
    bounds: Array  # block b has the slots from bounds[b] to bounds[b + 1]
    repeats: Array  # the positions of ids that appeared before
    repeat_slots: Array


def add(dst: Array, dst_ids: Array, src: Array, src_ids: Array | None = None) -> None:
    """``np.add.at(dst, dst_ids, src[src_ids])`` for tables with contiguous rows."""
    if dst.dtype != src.dtype or not kernels.try_add(dst, dst_ids, src, src_ids):
        with np.errstate(all="ignore"):
            np.add.at(dst, dst_ids, src if src_ids is None else src[src_ids])


def take(table: Array, ids: Array) -> Array:
    taken = np.empty((len(ids), table.shape[1]), table.dtype)
    kernels.copy(taken, None, table, ids)
    return taken


def sum_by_slot(route: Route, values: Array) -> Array:
    """One row for each slot: the sum, in order, of the rows of ``values`` that have its id."""
    if not len(route.repeats):
        return values if len(route.bounds) == 2 else take(values, route.firsts)
    wide = values.astype(sum_dtype(values.dtype), copy=False)
    sums = take(wide, route.firsts)
    add(sums, route.repeat_slots, wide, route.repeats)
    with np.errstate(all="ignore"):
        return sums.astype(values.dtype, copy=False)
