"""Reads each rank's block of an array in an ordinary file."""

import contextlib
from collections.abc import Hashable, Mapping
from types import EllipsisType
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors
from mpicoll._layout import Layout, Table, table_of
from mpicoll._layout.selection import Selection, select
from mpicoll.io import _formats, _fs, _opening
from mpicoll.io._arrays import blocks, exchange, tiles
from mpicoll.io._formats import source
from mpicoll.io._formats.array import FileArray

_CALL = "read"

_Entry: TypeAlias = SupportsIndex | slice | EllipsisType


def read(
    comm: Communicator | None,
    path: _fs.Path,
    layout: Layout | int | None = 0,
    *,
    name: str | None = None,
    index: _Entry | tuple[_Entry, ...] | None = None,
    decode: bool = True,
    out: Any = None,
    fs: _fs.FileSystem | None = None,
) -> Any:
    """This rank's block of an array in a ``.npy``, ``.npz``, HDF5 or netCDF file, or in Zarr.

    Collective. ``layout`` is a ``Layout``, an axis to cut as ``np.array_split`` does, or None for
    the whole array on every rank. ``name`` may be left out if the file has only one array.
    ``index`` is a NumPy index of integers and slices; the layout applies to what it selects.
    ``decode`` applies scale, offset, fill values and valid ranges as netCDF4 or xarray does, with
    NaN for a missing cell. ``out`` may be strided or on a GPU; if the file turns out to be damaged,
    it may have been partly overwritten.
    """
    place = collective_errors.place(comm)
    wanted: list[exchange.Wanted] = []
    result = out

    def check() -> dict[str, Hashable]:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r:.80}")
        return {
            "path": _fs.resolve(path, fs)[1],
            "name": repr(name),
            "layout": blocks.setting(blocks.checked_cut(_fs.spell(path), layout, place[1])),
            "index": repr([*map(_plain, index if isinstance(index, tuple) else [index])])[1:-1],
            "decode": bool(decode),
        }

    def prepare(limits: Mapping[str, _opening.Limit]) -> dict[str, _opening.Opened]:
        nonlocal result
        spelled = _fs.spell(path)
        with source.naming(spelled):
            container = _formats.open_any(spelled, fs, files, source.SEEKING)
            if isinstance(container, source.Source):
                raise ValueError(
                    f"{spelled} is not .npy, .npz, HDF5, netCDF or Zarr. For text, use io.feed."
                )
            array = container.open(name, "name=", decode=decode).within(limits[_CALL])
        label = spelled if name is None else container.label(name)
        chosen = None if index is None else select(label, index, array.shape)
        shape = chosen.shape if chosen else array.shape
        label = f"what index selects of {label}" if chosen else label
        # A scalar has no first axis for the default to cut.
        cut = None if not shape and layout == 0 else blocks.checked_cut(label, layout, place[1])
        own = blocks.want(_CALL, array, label, cut, out, "out", place, shape)
        result, opened = own.out, _opening.Opened.of(container.versions, array)
        wanted[:] = [
            (_selected(own, array, chosen) if chosen else own)._replace(check=opened.check)
        ]
        return {_CALL: opened}

    collective_errors.agree(comm, _CALL, check, blocks.REMEDY)
    with contextlib.ExitStack() as files:
        _opening.open_alike(comm, _CALL, [_CALL], prepare)
        exchange.read(comm, _CALL, wanted)
    return result if out is None else out


def _plain(entry: Any) -> Any:
    """An entry of an index, with Python's own integers."""
    if isinstance(entry, slice):
        return slice(*map(_plain, (entry.start, entry.stop, entry.step)))
    return int(entry) if isinstance(entry, np.integer) else entry


def _selected(own: exchange.Wanted, array: FileArray, chosen: Selection) -> exchange.Wanted:
    """Files are read forwards. So a descending slice is read ascending, into a reversed view."""
    descending = [axis for axis, taken in enumerate(chosen.ranges) if taken.step < 0]
    ranges = [taken[::-1] if taken.step < 0 else taken for taken in chosen.ranges]
    view = [
        slice(None, None, -1 if axis in descending else 1) if axis in chosen.kept else None
        for axis in range(len(ranges))
    ]

    def in_ranges(table: Table) -> Table:
        boxes = np.zeros((len(table), len(ranges), 2), np.int64)
        boxes[..., 1] = 1
        boxes[:, chosen.kept] = table
        for axis in descending:
            boxes[:, axis] = len(ranges[axis]) - boxes[:, axis, ::-1]
        return boxes

    box, boxes = tiles.box_at(in_ranges(table_of([own.box], len(own.box))), 0), own.boxes
    everyone = None if boxes is None else lambda: in_ranges(boxes())
    return exchange.Wanted(array.select(ranges), own.out[(*view, ...)], box, everyone)
