"""``MPI``, for modules that are imported after ``init`` has started it or has done without."""

from typing import TYPE_CHECKING

from mpicoll._launch.library import load_mpi

__all__ = ["MPI"]

if TYPE_CHECKING:
    from mpi4py import MPI
else:
    MPI = load_mpi()
