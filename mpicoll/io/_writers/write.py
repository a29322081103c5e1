"""Writes the ranks' blocks into one ordinary file."""

import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors
from mpicoll._base.arrays import PYTHON_SCALARS
from mpicoll.io import _fs, _storage, _writers
from mpicoll.io._arrays.values import REMEDY
from mpicoll.io._writers.variables import Variables, related

_CALL = "write"


def write(
    comm: Communicator | None,
    path: _fs.Path,
    values: Any,
    *,
    coords: Mapping[Any, Any] | None = None,
    attrs: Mapping[Any, Any] | None = None,
    fs: _fs.FileSystem | None = None,
) -> None:
    """Writes one ``.npy``, HDF5 (``.h5``), netCDF (``.nc``) or Zarr (``.zarr``) from all ranks.

    Collective. ``values`` is a dict as for ``save``, or for ``.npy`` one array or ``Block``. Plain
    values and ``attrs`` become the file's attributes. Each of ``coords`` is an array, or a pair of
    an array and its attributes. The file appears whole or not at all: if the call fails or is
    killed, a file that was at ``path`` is still there.
    """
    own: Variables
    storage: _storage.Storage
    target = ""

    def check() -> tuple[collective_errors.Settings, object]:
        nonlocal own, storage, target
        storage, target = _storage.locate(path, fs)
        named = values
        if (form := _form(target)) == "npy":
            if coords or attrs:
                raise ValueError("a .npy file has no coords or attrs. Write a .nc or a .zarr.")
            named = {posixpath.basename(target): _one_array(values)}
        own = Variables(_CALL, form, named, coords, attrs, collective_errors.place(comm))
        return {"path": target, **own.settings}, own.values.summary()

    joined = collective_errors.agree_and_decide(
        comm, _CALL, check, lambda openings: related(own.join(openings), own.coords), REMEDY
    )
    if isinstance(storage, _storage.Remote):
        _fs.note_written(target)
    arrays = own.held(joined)
    _writers.store(comm, _CALL, storage, target, _form(target), arrays, own.plain, own.attrs)


def _form(target: str) -> str:
    suffix = posixpath.splitext(target)[1]
    if form := _writers.BY_SUFFIX.get(suffix.lower()):
        return form
    raise ValueError(
        f"{target} must end in .npy, .h5, .hdf5, .nc or .zarr, which tells the format. "
        "For a checkpoint, use io.save."
    )


def _one_array(value: Any) -> Any:
    if isinstance(value, PYTHON_SCALARS):
        return np.asarray(value)
    if value is None or isinstance(value, Mapping | list | tuple | str | bytes):
        raise TypeError(
            f"a .npy file holds one array or io.Block, not a {type(value).__name__}. "
            "For several values, write a .h5 or a .zarr."
        )
    return value
