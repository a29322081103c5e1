"""A file in memory that the ranks of a node share, and that nobody else can open.

It is a memfd, which the other ranks reach through /proc and which leaves nothing behind however the
job ends. Where /proc does not allow that, it is a file in /dev/shm, unlinked once all have it.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

from mpicoll._base import trees
from mpicoll._core import _process
from mpicoll._schedule.topology import Topology


class Location(NamedTuple):
    path: str
    # In another namespace the same path can mean another file.
    identity: tuple[int, int]


def create(nbytes: int, named: bool, cleanup: contextlib.ExitStack) -> Location:
    """A file that can be attached until ``cleanup`` ends."""
    if named:
        fd, path = tempfile.mkstemp(prefix="mpicoll-", dir="/dev/shm")
        cleanup.callback(os.close, fd)
        cleanup.callback(os.unlink, path)
        # Without the reservation, a full /dev/shm would answer a later write with SIGBUS.
        os.posix_fallocate(fd, 0, nbytes)
    else:
        fd = private_file(nbytes)
        cleanup.callback(os.close, fd)
        path = f"/proc/{os.getpid()}/fd/{fd}"
    return Location(path, _identity(os.fstat(fd)))


def private_file(nbytes: int) -> int:
    fd = _process.memory_file()
    try:
        os.fchmod(fd, 0o600)
        os.ftruncate(fd, nbytes)
    except OSError:
        os.close(fd)
        raise
    return fd


def attach(location: Location, use: Callable[[int], Any]) -> Any:
    """``use`` of a descriptor of the file."""
    if _identity(os.stat(location.path)) != location.identity:
        raise OSError(f"{location.path} is not the file that the node's first rank made")
    with open(location.path, "r+b", buffering=0) as file:
        return use(file.fileno())


def on_each_node(
    comm: Any, nodes: Topology, nbytes: int, use: Callable[[int], Any]
) -> tuple[Any, str]:
    """``use`` of this node's zeroed file, or on all ranks None and why some rank cannot have it.

    It is collective over ``comm``, of which it needs the calls in ``SetupCalls``.
    """
    parent, children = trees.binary(nodes.local_rank, len(nodes.local))
    for named in (False, True):
        with contextlib.ExitStack() as cleanup:
            location = found = trouble = None
            try:
                if nodes.local_rank == 0:
                    location = create(nbytes, named, cleanup)
            except OSError as error:
                trouble = str(error)
            if parent is not None:
                location = comm.recv_object(nodes.local[parent])
            for child in children:
                comm.send_object(location, nodes.local[child])
            try:
                found = location and attach(location, use)
            except OSError as error:
                trouble = str(error)
            first = int(comm.allreduce(nodes.size if trouble is None else nodes.rank, "min"))
        if first == nodes.size:
            return found, ""
    return None, f"rank {first}: {comm.broadcast_object(trouble, root=first)}"


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
