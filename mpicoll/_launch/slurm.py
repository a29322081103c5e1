"""Keeps MPICH within what Slurm's pmi2 plugin can read.

The plugin offers values of 1024 bytes, but reads requests of only 1024 bytes in all. MPICH 5 sends
4 KiB for each network address, padded with whatever follows it in memory and cut into values of the
length offered. When a value does not compress, its request is too long, and MPI_Init hangs or
crashes. So while MPI starts, a relay in the connection lowers the offer.
"""

import contextlib
import os
import socket
from collections.abc import Iterator

from mpicoll._core import _process
from mpicoll._launch.launchers import find_launcher, pmi_socket
from mpicoll._launch.library import library_name

_OFFERED = b"vallen_max=1024"
_SAFE = b"vallen_max=896"  # leaves room for the command, the job's name and the longest key


@contextlib.contextmanager
def short_pmi_values() -> Iterator[None]:
    """Does nothing unless this is MPICH under ``srun --mpi=pmi2``."""
    fd, launcher = pmi_socket(), find_launcher()
    under_pmi2 = launcher is not None and launcher.name == "srun --mpi=pmi2"
    if fd is None or not under_pmi2 or not library_name().startswith("MPICH"):
        yield
        return
    near, far = socket.socketpair()
    with near, socket.socket(fileno=os.dup(fd)) as slurm:
        _process.relay(far.detach(), os.dup(fd), _OFFERED, _SAFE)
        os.dup2(near.fileno(), fd)
        try:
            yield
        finally:
            # An abort must reach Slurm even if the process exits right after sending it.
            near.shutdown(socket.SHUT_WR)
            os.dup2(slurm.fileno(), fd)
