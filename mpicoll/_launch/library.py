"""Loads the MPI library without starting it, says which one it is, and mends its known faults."""

import contextlib
import ctypes
import functools
import importlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from mpicoll._core import engine
from mpicoll._launch import serial
from mpicoll.errors import LaunchError

_OMPIO = (
    *(
        f"mca_common_ompio_{name}"
        for name in ("progress", "progress_is_registered", "pending_requests")
    ),
    *("opal_progress_register", "opal_progress_unregister"),
)


NO_LIBRARY = (
    "mpi4py cannot load an MPI library. On a cluster, load the site's MPI (as in `module load "
    "openmpi`) or set MPI4PY_LIBMPI to its libmpi.so. On a workstation, run "
    '`pip install "mpicoll[mpich]"`.'
)

_is_serial = False


def load_mpi(or_serial: bool = False) -> ModuleType:
    """``mpi4py.MPI``, which after this call can be imported without starting MPI.

    With ``or_serial``, a process that has no library does without one, from then on.
    """
    global _is_serial
    if _is_serial:
        return serial
    if "mpi4py.MPI" in sys.modules:
        return sys.modules["mpi4py.MPI"]
    try:
        import mpi4py

        before = mpi4py.rc.initialize, mpi4py.rc.finalize
        mpi4py.rc.initialize = mpi4py.rc.finalize = False
        try:
            return importlib.import_module("mpi4py.MPI")
        finally:
            mpi4py.rc.initialize, mpi4py.rc.finalize = before
    except (ImportError, RuntimeError) as error:
        if not or_serial:
            raise LaunchError(f"init: {NO_LIBRARY}") from error
    _is_serial = True
    return serial


def is_serial() -> bool:
    """Whether this process does without MPI."""
    return _is_serial


def library_name() -> str:
    """Such as ``MPICH 4.2.1``."""
    mpi = load_mpi()
    # get_vendor() tells what mpi4py was built against, which need not be what it has loaded.
    first_line = mpi.Get_library_version().strip("\0\n ").partition("\n")[0].partition(",")[0]
    # Cray's begins "MPI VERSION    : CRAY MPICH version 8.1.28.15".
    return " ".join(re.sub(r"^MPI VERSION *:|Version:| v(?=\d)", " ", first_line).split())


def library_path() -> str | None:
    """The file that the MPI library was loaded from."""
    return next((path for path in _mapped_files() if "/libmpi" in path), None)


def function_address(name: str, watched: bool = False) -> int:
    """Of an MPI function: a preloaded profiler's, or that of mpi4py's library.

    mpicoll's own calls are not the program's, and so go past the library of ``mpicoll run``,
    unless they are ``watched``.
    """
    watched |= name == "Finalize"
    if not watched and (find := getattr(ctypes.CDLL(None), "mpicoll_watch_next", None)):
        find.restype = ctypes.c_void_p
        if address := find(f"MPI_{name}".encode()):
            return int(address)
    for library in ctypes.CDLL(None), ctypes.CDLL(load_mpi().__file__):
        if found := getattr(library, f"MPI_{name}", None):
            return _address(found)
    raise LaunchError(f"init: the MPI library that mpi4py uses has no MPI_{name}")


def unlink_mpi_memory() -> None:
    """Removes the names of MPI's shared memory that it would leave in /dev/shm.

    MPICH 5 leaves its file when a job is killed; all ranks of a node have mapped that by the time
    MPI_Init returns on any of them. Open MPI 5 leaves one whenever it runs alone, with no launcher.
    """
    alone = load_mpi().COMM_WORLD.Get_size() == 1 and "PMIX_RANK" not in os.environ
    prefixes = ("/dev/shm/mpich_shm_", *(["/dev/shm/sm_segment."] if alone else []))
    for path in _mapped_files():
        if path.startswith(prefixes):
            with contextlib.suppress(OSError):
                os.unlink(path)


def limit_ucx_backlog() -> None:
    """Keeps UCX from leaking, if the library is linked to it. Call this before MPI_Init.

    UCX notes each ``munmap`` of the process, in 144 bytes, and by default reads its notes only
    when it next registers memory, which on one node is never. Before 1.16 it may call the variable
    unused, in a warning from every rank.
    """
    try:
        ucx = ctypes.CDLL("libucp.so.0", os.RTLD_NOLOAD)
    except OSError:
        return
    version = [ctypes.c_uint() for _ in range(3)]
    ucx.ucp_get_version(*map(ctypes.byref, version))
    if [part.value for part in version] >= [1, 16]:
        os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "64M")


def avoid_refused_reads() -> None:
    """Where seccomp refuses ``process_vm_readv``, tells MPI to do without. Call it before MPI_Init.

    The libraries look only at Yama, and otherwise fail in their first long message on a node.
    """
    if ctypes.CDLL(None).process_vm_readv(os.getpid(), *[ctypes.c_ulong(0)] * 5) < 0:
        os.environ.setdefault("MPIR_CVAR_CH4_CMA_ENABLE", "0")
        os.environ.setdefault("OMPI_MCA_smsc", "^cma")
        os.environ.setdefault("OMPI_MCA_btl_vader_single_copy_mechanism", "none")
        os.environ.setdefault("UCX_TLS", "^cma")


def _mapped_files() -> list[str]:
    try:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            return [line.split(maxsplit=5)[-1].strip() for line in maps]
    except OSError:
        return []


def lacks_pmix() -> bool:
    """Whether the library is an MPICH built without PMIx, which aborts under a PMIx launcher."""
    if not library_name().startswith("MPICH"):
        return False
    configured = load_mpi().Get_library_version().lower().replace("without-pmix", "")
    return "pmix" not in configured and not hasattr(ctypes.CDLL(library_path()), "PMIx_Init")


@functools.cache
def is_open_mpi() -> bool:
    """Whether the library is of Open MPI's family. All others descend from MPICH."""
    return bool(load_mpi().get_vendor()[0] == "Open MPI") or "Open MPI" in library_name()


def shield_ompio() -> None:
    """Keeps our threads from crashing Open MPI's file I/O: see ``csrc/transport/mpi/ompio.h``."""
    if _is_serial or not is_open_mpi() or not (path := library_path()):
        return
    # Before version 5, that is a library of its own, which is loaded with the first file.
    for file in path, *sorted(Path(path).parent.glob("libmca_common_ompio.so*")):
        with contextlib.suppress(AttributeError, OSError):
            library = ctypes.CDLL(str(file))
            return engine.shield_ompio(*(_address(getattr(library, name)) for name in _OMPIO))


def _address(symbol: Any) -> int:
    return ctypes.cast(symbol, ctypes.c_void_p).value or 0
