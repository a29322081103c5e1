"""Rows picked from a table by id. A table is 2-d, and each of its rows is contiguous."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

_Table: TypeAlias = npt.NDArray[Any]
_Ids: TypeAlias = npt.NDArray[np.int64]

def copy(dst: _Table, dst_ids: _Ids | None, src: _Table, src_ids: _Ids | None, /) -> None:
    """``dst[dst_ids] = src[src_ids]``, where None stands for all rows."""

def try_add(dst: _Table, dst_ids: _Ids | None, src: _Table, src_ids: _Ids | None, /) -> bool:
    """``np.add.at(dst, dst_ids, src[src_ids])``, or False if the dtype has no kernel."""

def route(ids: _Ids, edges: _Ids, /) -> tuple[_Ids, _Ids, _Ids, _Ids, _Ids] | int:
    """The fields of ``Route`` in rows.h, or the position of the first id that is out of range."""

def homes(ids: _Ids, ranks: int, /) -> npt.NDArray[np.uint32]:
    """A rank for each id, which spreads any set of them evenly."""

def owners(cells: npt.NDArray[Any], axes: _Ids, /) -> _Ids | None:
    """The rank of each cell in a grid, where ``axes`` has the fields of each axis's ``GridAxis``.

    None unless the cells are a contiguous array of int64, of shape ``(..., ndim)``, in the grid.
    """

def look_up(known: _Ids, asked: _Ids, /) -> _Ids | int:
    """Where each asked id is in ``known``, or -1. If ``known`` repeats an id, where it does."""
