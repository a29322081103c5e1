"""Fast, checked collectives for NumPy and CuPy arrays under MPI."""

import sys as _sys

# `python -m mpicoll` is the `mpicoll` command, for which a file such as random.py in the current
# folder does not hide a standard module.
if _sys.argv[:1] == ["-m"] and _sys.orig_argv[-len(_sys.argv)] == __name__:
    _sys.path[:] = _sys.path[not _sys.flags.safe_path :]

import importlib as _importlib
import typing as _typing

from mpicoll import strided
from mpicoll._api.communicator import Communicator
from mpicoll._api.init import init
from mpicoll._api.patterns import Ghosts, Halo
from mpicoll._base.wildcard import ANY
from mpicoll._layout import Layout
from mpicoll._mpi4py import wrap
from mpicoll._runtime.handles import Handle, wait_all, wait_any
from mpicoll.errors import (
    CheckpointError,
    CommTimeout,
    DeadlockError,
    Error,
    LaunchError,
    MismatchError,
    NcclError,
    PeerError,
)

if _typing.TYPE_CHECKING:
    from mpicoll import io, nccl, params

__all__ = [
    "ANY",
    "CheckpointError",
    "CommTimeout",
    "Communicator",
    "DeadlockError",
    "Error",
    "Ghosts",
    "Halo",
    "Handle",
    "LaunchError",
    "Layout",
    "MismatchError",
    "NcclError",
    "PeerError",
    "init",
    "io",
    "nccl",
    "params",
    "strided",
    "wait_all",
    "wait_any",
    "wrap",
]

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """Loads on first use what many programs never need."""
    if name in ("io", "nccl", "params"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
