"""Memory that the ranks of a node share, and that nobody else can open.

It is a memfd, which the other ranks reach through /proc and which leaves nothing behind however the
job ends. Where /proc does not allow that, it is a file in /dev/shm, unlinked once all have it.
"""

import contextlib
import mmap
import os
import tempfile
from typing import NamedTuple

from mpicoll._core import _process
from mpicoll._transport import notes
from mpicoll._transport.base import HostTransport
from mpicoll._transport.steps import Steps
from mpicoll._transport.topology import Topology


class Ticket(NamedTuple):
    path: str
    # In another namespace the same path can mean another file.
    identity: tuple[int, int]


def create(nbytes: int, named: bool, cleanup: contextlib.ExitStack) -> Ticket:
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
    return Ticket(path, _identity(os.fstat(fd)))


def private_file(nbytes: int) -> int:
    fd = _process.memory_file()
    try:
        os.fchmod(fd, 0o600)
        os.ftruncate(fd, nbytes)
    except OSError:
        os.close(fd)
        raise
    return fd


def attach(ticket: Ticket, nbytes: int) -> mmap.mmap:
    status = os.stat(ticket.path)
    if _identity(status) != ticket.identity or status.st_size != nbytes:
        raise OSError(f"{ticket.path} is not the file that the node's first rank made")
    with open(ticket.path, "r+b", buffering=0) as file:
        return mmap.mmap(file.fileno(), nbytes)


def on_each_node(host: HostTransport, topology: Topology, nbytes: int) -> Steps[mmap.mmap | str]:
    """This node's zeroed memory, or on all ranks the reason why some rank cannot have it."""
    for named in (False, True):
        with contextlib.ExitStack() as cleanup:
            ticket = memory = trouble = None
            try:
                if topology.local_rank == 0:
                    ticket = topology.node, create(nbytes, named, cleanup)
            except OSError as error:
                trouble = str(error)
            tickets = dict((yield from notes.pool(host, ticket)))
            try:
                if topology.node in tickets:
                    memory = attach(tickets[topology.node], nbytes)
            except OSError as error:
                trouble = str(error)
            troubles = yield from notes.pool(host, trouble and (host.rank, trouble))
        if memory is not None and not troubles:
            return memory
    return "rank {}: {}".format(*min(troubles))


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
