"""Fast, checked collectives for NumPy and CuPy arrays under MPI."""

from mpicoll._handles import Handle, wait_all, wait_any
from mpicoll._layout import Layout
from mpicoll.errors import (
    CheckpointError,
    CommTimeout,
    Error,
    LaunchError,
    MismatchError,
    NcclError,
    PeerError,
)

__all__ = [
    "CheckpointError",
    "CommTimeout",
    "Error",
    "Handle",
    "LaunchError",
    "Layout",
    "MismatchError",
    "NcclError",
    "PeerError",
    "wait_all",
    "wait_any",
]
