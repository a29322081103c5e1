"""Writes ordinary files from all ranks, for ``write``, ``Series`` and ``checkpoint export``.

A ``draft`` hides the file until it is whole. ``content`` brings each array's parts to a *sink*:
``flat`` has the one for ``.npy``, ``hdf5`` and ``netcdf``, and ``zarr`` its own.
"""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors
from mpicoll.io._storage import Storage, require_shared
from mpicoll.io._writers import draft, flat, hdf5, netcdf, zarr
from mpicoll.io._writers.content import Content, Form, Job, Ranks

BY_SUFFIX = {
    ".npy": "npy",
    ".h5": "hdf5",
    ".hdf": "hdf5",
    ".hdf5": "hdf5",
    ".nc": "netcdf",
    ".zarr": "zarr",
}

_FORMS: dict[str, tuple[Callable[[Job], None], bool]] = {  # And whether each makes a folder.
    "npy": (flat.write_npy, False),
    "npy folder": (flat.write_npy_folder, True),
    "hdf5": (hdf5.write, False),
    "netcdf": (netcdf.write, False),
    "zarr": (zarr.write, True),
}


def store(
    comm: Communicator | None,
    call: str,
    storage: Storage,
    target: str,
    form: str,
    arrays: Mapping[str, Content],
    attributes: Mapping[str, Any],
    attrs: Mapping[str, Any] | None = None,
    in_time: Mapping[str, Form] | None = None,
) -> None:
    """Collective. The attributes and all names are known to suit the format.

    With ``in_time`` it is a new series, which replaces nothing.
    """
    write, is_folder = _FORMS[form]
    begun = collective_errors.lead(
        comm, call, partial(draft.begin, storage, target, is_folder, not in_time)
    )
    try:
        # What cannot be written in parts is written by rank 0 alone.
        if is_folder or flat.has_offsets(storage):
            collective_errors.run(comm, call, lambda: require_shared(storage, begun.claim))
        ranks = Ranks(comm, call, begun.target)
        write(Job(ranks, storage, begun, arrays, attributes, attrs or {}, in_time or {}))
        collective_errors.lead(comm, call, lambda: begun.commit(storage))
    except BaseException as error:
        if collective_errors.is_on_all(error):  # Before any rank raises and so ends the job.
            collective_errors.lead(comm, call, lambda: begun.abandon(storage))
        elif collective_errors.place(comm)[0] == 0:
            begun.abandon(storage)
        raise
    collective_errors.lead(comm, call, lambda: begun.finish(storage))
    storage.refresh(posixpath.dirname(begun.target))
