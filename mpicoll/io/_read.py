"""Reads each rank's block of an array in an ordinary file."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

from mpicoll._base import collective_errors
from mpicoll._layout import Layout
from mpicoll.io import _formats, _fs, _opening
from mpicoll.io._arrays import blocks, exchange, selection
from mpicoll.io._formats import source

if TYPE_CHECKING:
    from mpicoll._api.communicator import Communicator

_CALL = "read"


def read(
    comm: Communicator | None,
    path: _fs.Path,
    layout: Layout | int | None = 0,
    *,
    name: str | None = None,
    index: selection.Index | None = None,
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
            "index": repr(None if index is None else selection.checked(index)),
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
        chosen = selection.select(
            selection.checked(... if index is None else index), array.shape, label
        )
        if index is not None:
            label = f"what index selects of {label}"
        # A scalar has no first axis for the default to cut.
        cut = (
            None
            if not chosen.shape and layout == 0
            else blocks.checked_cut(label, layout, place[1])
        )
        result, boxes = blocks.block(
            _CALL, chosen.shape, array.dtype, label, cut, out, "out", place
        )
        opened = _opening.Opened.of(container.versions, array)
        target = result
        if index is not None:
            boxes = None if boxes is None else chosen.boxes(boxes)
            array, target = array.select(chosen.ranges), chosen.target(result)
        wanted[:] = [exchange.Wanted(array, target, boxes, opened.check)]
        return {_CALL: opened}

    collective_errors.agree(comm, _CALL, check, blocks.REMEDY)
    with contextlib.ExitStack() as files:
        _opening.open_alike(comm, _CALL, [_CALL], prepare)
        exchange.read(comm, _CALL, wanted)
    return result if out is None else out
