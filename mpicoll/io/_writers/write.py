"""Writes the ranks' blocks into one ordinary file."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mpicoll._base import collective_errors
from mpicoll._base.arrays import PYTHON_SCALARS
from mpicoll.io import _fs, _storage, _writers
from mpicoll.io._arrays.joining import Joined
from mpicoll.io._writers.variables import Variables, related

if TYPE_CHECKING:
    from mpicoll._api.communicator import Communicator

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
    job = _Write(path, values, coords, attrs, fs, collective_errors.place(comm))
    joined = collective_errors.decide(comm, _CALL, job.check, job.join)
    if isinstance(job.storage, _storage.Remote):
        _fs.note_written(job.target)
    own = job.variables
    arrays = own.held(joined)
    _writers.store(comm, _CALL, job.storage, job.target, job.form, arrays, own.plain, own.attrs)


class _Write:
    """One rank's arguments, which ``check`` turns into the other attributes."""

    def __init__(
        self,
        path: _fs.Path,
        values: Any,
        coords: Any,
        attrs: Any,
        fs: _fs.FileSystem | None,
        place: tuple[int, int],
    ) -> None:
        self._path, self._given, self._fs, self._place = path, (values, coords, attrs), fs, place

    def check(self) -> collective_errors.Opening:
        self.storage, self.target = _storage.locate(self._path, self._fs)
        self.form = _form(self.target)
        values, coords, attrs = self._given
        if self.form == "npy":
            if coords or attrs:
                raise ValueError("a .npy file has no coords or attrs. Write a .nc or a .zarr.")
            values = {posixpath.basename(self.target): _one_array(values)}
        self.variables = Variables(_CALL, self.form, values, coords, attrs, self._place)
        settings = {"path": self.target, **self.variables.settings}
        return collective_errors.opening(_CALL, settings, self.variables.values.summary())

    def join(self, openings: list[collective_errors.Opening]) -> dict[str, Joined]:
        return related(self.variables.join(openings), self.variables.coords)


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
