"""Reads each rank's block of an array in an ordinary file."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from mpicoll._layout import Layout
from mpicoll.io import _formats, _fs, _together
from mpicoll.io._arrays import blocks, exchange
from mpicoll.io._formats import source

if TYPE_CHECKING:
    from mpicoll._api.communicator import Communicator

_CALL = "read"
_SAME_FILE = "Every rank must see the same file, and it must not change while it is read."


def read(
    comm: Communicator | None,
    path: _fs.Path,
    layout: Layout | int | None = 0,
    *,
    name: str | None = None,
    out: Any = None,
    fs: _fs.FileSystem | None = None,
) -> Any:
    """This rank's block of an array in a ``.npy``, ``.npz``, HDF5 or netCDF-4 file, or in Zarr.

    Collective. ``layout`` is a ``Layout``, an axis to cut as ``np.array_split`` does, or None for
    the whole array on every rank. ``name`` may be left out if the file has only one array. ``out``
    may be strided or on a GPU; if the file turns out to be damaged, it may have been partly
    overwritten. Values are those stored: netCDF's scale, offset and fill value are not applied.
    """
    rank, size = _together.place(comm)
    wanted: list[exchange.Wanted] = []

    def check() -> dict[str, Hashable]:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r:.80}")
        cut = blocks.checked_cut(_fs.spell(path), layout, size)
        return {"path": _fs.resolve(path, fs)[1], "name": repr(name), "layout": blocks.setting(cut)}

    def prepare() -> dict[str, Hashable]:
        spelled = _fs.spell(path)
        with source.naming(spelled):
            container = _formats.open_any(spelled, fs, files, source.SEEKING)
            if isinstance(container, source.Source):
                raise ValueError(
                    f"{spelled} is not .npy, .npz, HDF5 or Zarr. For text, use io.feed."
                )
            dataset = container.open(name, "name=", warn=rank == 0)
        label = spelled if name is None else f"{name!r} in {spelled}"
        # A scalar has no first axis for the default to cut.
        cut = None if not dataset.shape and layout == 0 else blocks.checked_cut(label, layout, size)
        wanted.append(blocks.want(_CALL, dataset, label, cut, out, "out", (rank, size)))
        return {"the array": f"{dataset.dtype}{list(dataset.shape)}", "chunks": dataset.chunks}

    _together.agree(comm, _CALL, check, blocks.REMEDY)
    with contextlib.ExitStack() as files:
        _together.agree(comm, _CALL, prepare, _SAME_FILE)
        exchange.read(comm, _CALL, wanted)
    return wanted[0].out if out is None else out
