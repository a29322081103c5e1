"""``mpicoll.init``. Nothing that needs an MPI library is imported before it is called."""

from typing import Any

from mpicoll._algorithms import select
from mpicoll._api.communicator import Communicator
from mpicoll._api.methods import OwnCalls
from mpicoll._core import entries
from mpicoll._launch import hooks
from mpicoll._launch.library import load_mpi
from mpicoll._launch.settings import UNSET, Settings, resolve
from mpicoll._launch.start import start_mpi


def init(
    mpi_comm: Any = None,
    *,
    timeout: float | None = UNSET,
    init_timeout: float | None = UNSET,
    check: bool = UNSET,
    same_line: bool = UNSET,
    abort_on_error: bool | None = None,
    transport: str = UNSET,
    gpu_transport: str = UNSET,
    gpu_sync: bool = UNSET,
    gpu_half: str = UNSET,
    iface: str | None = None,
    address: str | None = None,
    rank: int | None = None,
    size: int | None = None,
) -> Communicator:
    """A communicator over a private duplicate of ``mpi_comm``, by default the world.

    It is collective and repeatable, and starts MPI unless the program has. With no MPI library and
    no launcher, it gives a communicator of one rank. A keyword that is left out comes from the
    variable ``MPICOLL_<NAME>``, or else has the default given here.

    timeout: the seconds that a call may wait (1800). None waits for ever.
    init_timeout: the seconds that start-up may take, MPI's own included (300).
    check: whether to compare the ranks' arguments in every collective (True).
    same_line: whether ranks must also make each collective from the same source line (False).
    abort_on_error: whether an uncaught exception or a non-zero exit on one rank ends the job. By
        default it does if mpicoll started MPI.
    transport: "auto", "shm" or "mpi", for host arrays ("auto").
    gpu_transport: "auto", "nccl", "ipc" or "host", for device arrays ("auto").
    gpu_sync: whether a call on device arrays waits for the GPU, or only queues its work (True).
    gpu_half: "float32" or "native", in which 16-bit floats travel and add on a GPU ("float32").
    iface: the network interface for MPI and NCCL.
    address, rank, size: join processes that no launcher started, at rank 0's "host:port".
    """
    given = {name: value for name, value in locals().items() if name != "mpi_comm"}
    refusal = None
    try:
        settings = resolve(**given)
        select.parse(settings.algorithm)
    except (TypeError, ValueError) as error:
        if (address, rank, size) != (None, None, None):
            raise
        settings, refusal = Settings(), error
    started = start_mpi(settings, world=mpi_comm is None)
    if started if settings.abort_on_error is None else settings.abort_on_error:
        hooks.install()

    from mpicoll._runtime.join import join

    mpi = load_mpi()
    parent = mpi.COMM_WORLD if mpi_comm is None else mpi_comm
    if entries.owner(parent):  # What mpicoll derives from it for itself must not be wrapped.
        mpi_comm = mpi.Intracomm(parent)
    return Communicator(join(mpi_comm, settings, refusal, OwnCalls))
