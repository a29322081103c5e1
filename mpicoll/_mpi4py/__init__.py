"""mpi4py's own communicators, with mpicoll's checks and speed.

``methods`` puts a native entry in the place of each of mpi4py's methods that communicates. Given
a communicator that is not wrapped, an entry only calls the method. Nothing that needs an MPI
library is imported before ``wrap`` is called.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from mpicoll._launch.library import load_mpi
from mpicoll.errors import LaunchError

if TYPE_CHECKING:
    from mpi4py import MPI

_Comm = TypeVar("_Comm", bound="MPI.Intracomm")


def wrap(comm: _Comm) -> _Comm:
    """An mpi4py communicator on the same MPI handle, whose calls are checked and watched.

    It is collective. Communicators that are made from the result are wrapped too, and ``comm``
    itself stays as it is.
    """
    mpi = load_mpi()
    if not isinstance(comm, mpi.Intracomm) or not comm:
        raise TypeError(f"wrap: comm must be an mpi4py intracommunicator, not {comm!r:.80}")
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise LaunchError("wrap: MPI is not running. Call it between MPI.Init and MPI.Finalize.")

    from mpicoll._mpi4py import start

    return start.wrap_copy(comm)  # type: ignore[return-value]
