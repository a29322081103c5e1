"""Starts MPI, once, and finalises it at exit."""

import contextlib
import os
import threading
import warnings
from types import ModuleType

from mpicoll._base import clock, shutdown
from mpicoll._core import _process
from mpicoll._launch import hooks, launchers
from mpicoll._launch.library import (
    NO_LIBRARY,
    avoid_refused_reads,
    function_address,
    is_serial,
    limit_ucx_backlog,
    load_mpi,
    unlink_mpi_memory,
)
from mpicoll._launch.network import use_interface
from mpicoll._launch.settings import Settings, switch
from mpicoll._launch.slurm import short_pmi_values
from mpicoll._launch.watchdog import bounded
from mpicoll.errors import LaunchError

_FINALIZING = "Finalized", "Finalize"

_lock = threading.Lock()
_pid: int | None = None  # of the process in which MPI was first seen running
_started_with: Settings | None = None  # None unless mpicoll started MPI


def start_mpi(settings: Settings, world: bool) -> bool:
    """Makes sure that MPI is running, and tells whether mpicoll started it, now or earlier.

    With ``world``, the caller is going to use COMM_WORLD, so that must be what was launched. A
    process that nothing has launched needs no MPI library.
    """
    global _pid
    if _pid not in (None, os.getpid()):
        raise LaunchError(
            "init: this process was forked from a rank, and MPI does not survive a fork. "
            "Call mpicoll only in the ranks themselves."
        )
    with _lock:
        independent = switch(launchers.INDEPENDENT)
        if settings.iface is not None:
            use_interface(settings.iface)
        # Whoever names a library, a communicator or peers expects MPI.
        alone = world and settings.address is None and not os.environ.get("MPI4PY_LIBMPI")
        mpi = load_mpi(or_serial=alone and (independent or not launchers.is_launched()))
        if is_serial():
            if not alone:
                raise LaunchError(f"init: {NO_LIBRARY}")
            _pid = os.getpid()
            return False
        if mpi.Is_finalized():
            raise LaunchError("init: MPI has been finalised, and a process can start it only once.")
        if mpi.Is_initialized():
            _check_running(settings)
        else:
            _start(mpi, settings, independent)
        _pid = os.getpid()
        if world and not independent and not (_started_with and _started_with.address):
            launchers.refuse_wrong_launch(mpi.COMM_WORLD.Get_size())
        return _started_with is not None


def _check_running(settings: Settings) -> None:
    """Objects to settings that only apply while MPI starts."""
    first = _started_with or Settings()
    asked = settings.address, settings.rank, settings.size
    if settings.address is not None and asked != (first.address, first.rank, first.size):
        raise LaunchError(
            f"init: cannot join {settings.address} as rank {settings.rank} of {settings.size}, "
            "because MPI is already running in this process. Make this the first call of init, "
            "and make it before importing mpi4py.MPI."
        )
    if settings.iface not in (None, first.iface):
        warnings.warn(
            f"mpicoll.init: iface={settings.iface!r} cannot reach MPI, which is already running. "
            "Give it to the first call of init, before importing mpi4py.MPI.",
            RuntimeWarning,
            stacklevel=4,
        )


def _start(mpi: ModuleType, settings: Settings, independent: bool) -> None:
    global _started_with
    if launchers.place_is_taken(settings.address, settings.rank):
        if not independent or settings.address is not None:
            raise LaunchError(
                "init: this process is the child of a rank, and joining the job under its "
                "parent's rank would break the job. With multiprocessing, call init under "
                '`if __name__ == "__main__":`. To run the child as a job of one rank, set '
                f"{launchers.INDEPENDENT}=1 for it."
            )
        alone = True
    elif settings.address is not None:
        alone = False
    elif launchers.is_foreign():
        if not independent:
            launchers.refuse_wrong_launch(world_size=1)
        alone = True
    else:
        alone = independent and not launchers.launched_by_independent()

    limit_ucx_backlog()
    avoid_refused_reads()
    seconds = settings.init_timeout
    with contextlib.ExitStack() as stack:
        if settings.address is not None:
            from mpicoll._launch import rendezvous

            began = clock.now()
            stack.enter_context(rendezvous.joined(settings))
            if seconds is not None:
                seconds = round(max(seconds - (clock.now() - began), min(seconds, 5.0)), 1)
        else:
            unwanted = launchers.variables() if alone else launchers.inherited()
            stack.enter_context(launchers.hidden(unwanted))
            stack.enter_context(short_pmi_values())
        with bounded(seconds, "MPI's own start (MPI_Init)"):
            mpi.Init_thread(_thread_level(mpi))
        unlink_mpi_memory()
    _started_with = settings
    launchers.take_place(settings.address, settings.rank, alone)
    # Without a launcher, rank 0 has more to do in Python after that.
    if settings.address or not _process.finalize_last(*map(function_address, _FINALIZING)):
        shutdown.add(shutdown.Stage.MPI, _finalize)


def _thread_level(mpi: ModuleType) -> int:
    """THREAD_MULTIPLE, unless the program has asked mpi4py for less."""
    from mpi4py import rc

    level = rc.thread_level if rc.threads else "single"
    return int(getattr(mpi, f"THREAD_{level.upper()}", mpi.THREAD_MULTIPLE))


def _finalize() -> None:
    mpi = load_mpi()
    if not hooks.failing() and not mpi.Is_finalized():
        mpi.Finalize()
