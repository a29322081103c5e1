"""What all communicators among one set of processes share: shared memory, MPI, and plans.

An endpoint lasts as long as its process, so a new communicator costs little more than its id.
"""

import contextlib
import ctypes
import functools
import itertools
import logging
import math
import struct
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from mpicoll._algorithms import select
from mpicoll._backends.mpi import deadline
from mpicoll._base import locations
from mpicoll._calls import agreements
from mpicoll._core import engine
from mpicoll._diagnosis.channel import Channel, threaded
from mpicoll._launch.library import function_address, is_serial
from mpicoll._launch.mpi import MPI
from mpicoll._runtime import segment
from mpicoll._runtime.placement import Placement
from mpicoll._runtime.setup_calls import SetupCalls, Terms
from mpicoll._schedule import ops, values
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.topology import Topology
from mpicoll.errors import Error

_FUNCTIONS = ("Isend", "Issend", "Irecv", "Improbe", "Get_count", "Imrecv", "Test", "Cancel")
_FIRST_BYTES = 1 << 20  # Of the shared file, which then grows.
_SITES_KEPT, _CLOSINGS_KEPT = 64, 1024

endpoints: list["Endpoint"] = []
_latest: dict[tuple[Channel, Placement, bool], "Endpoint"] = {}
plans = engine.PlanCache()
_sites = itertools.count()
_heap: tuple[int, int, int] | None = None


class Site(NamedTuple):
    """What communicators of the same ranks in the same order share."""

    nodes: Topology
    topology: Topology  # The one that plans see, where a node is ranks that do share memory.
    table: select.Table
    native: engine.Topology
    number: int  # It is a part of its plans' keys.
    refusal: engine.Plan
    transport: str  # Its name, a comma, and the reason.


class Spare(NamedTuple):
    """The MPI communicator of one that has been closed, if the program never asked for it."""

    id: int
    members: tuple[int, ...]
    comm: MPI.Intracomm


class Endpoint:
    def __init__(self, channel: Channel, comm: MPI.Intracomm, places: Placement, shm: bool) -> None:
        """Collective over ``comm``, which has the channel's ranks."""
        self.channel, self.runtime, self._places = channel, runtime(), places
        rank, size = comm.Get_rank(), comm.Get_size()
        # Open MPI sends the messages of MPI_Comm_create_group under ordinary tags.
        self._packets, self._parent = comm.Dup(), comm.Dup()
        self._everyone = self._parent.Get_group()  # With any other's, MPICH 3.4 crashes.
        self.spares: list[Spare] = []
        self._closed: OrderedDict[int, str | None] = OrderedDict()
        self.site = functools.lru_cache(_SITES_KEPT)(self._site)

        nodes, file = Topology(places.nodes, rank), None
        self.no_shm = "" if shm else 'transport="mpi" was asked for'
        if shm and len(nodes.nodes) < size:
            calls = SetupCalls(comm)
            file, why = segment.on_each_node(calls, nodes, _FIRST_BYTES, engine.SharedFile)
            self.no_shm = why and f"shared memory cannot be had ({why})"
        self.file = file if len(nodes.local) > 1 else None
        local_ranks = [-1] * size
        for local_rank, member in enumerate(nodes.local if self.file else ()):
            local_ranks[member] = local_rank
        self.native = engine.endpoint(
            rank, local_ranks, self.file, _library(self._packets), places.oversubscribed
        )
        if _heap:
            self.runtime.declare_heap(self.native, *_heap)

    def expecting(self) -> "Offer":
        return Offer(self)

    def public(self, members: Sequence[int], id: int, timeout: float) -> MPI.Intracomm:
        """A new MPI communicator. Collective over its members."""
        group = self._everyone.Incl(members)
        waits = len(members) > 1 and timeout < math.inf
        try:
            with (
                deadline(timeout, "MPI made a communicator") if waits else contextlib.nullcontext()
            ):
                return MPI.Intracomm(self._parent.Create_group(group, id % 32768))
        except MPI.Exception as error:
            raise Error(
                "MPI cannot make another communicator. Close those that are no longer needed; each "
                f"uses one of MPI's.\n{error}"
            ) from None
        finally:
            group.Free()

    def keep(self, spare: Spare) -> None:
        self.spares.append(spare)
        while len(self.spares) > 1:
            self.spares.pop(0).comm.Free()

    def packets(self, process: int) -> tuple[int, int]:
        """How many have been sent to it, and how many have come from it."""
        return self.runtime.packets(self.native, process)

    def drain(self) -> bool:
        """Takes in the packets that have come, and tells whether its own have all left."""
        return self.runtime.drain(self.native)

    def note_closing(self, id: int, how: str | None) -> None:
        """``how`` is None after a failure, when unreceived messages are no surprise."""
        self._closed[id] = how
        if len(self._closed) > _CLOSINGS_KEPT:
            self._closed.popitem(last=False)
        self.report_unreceived()

    def report_unreceived(self) -> None:
        count, first = self.runtime.unreceived(self.native)
        if not count:
            return
        lines = [
            f"  tag {tag} from rank {source}; {how}"
            for id, source, tag in first
            if (how := self._closed.get(id, "its communicator has been closed"))
        ]
        if lines:
            count -= len(first) - len(lines)
            logging.getLogger("mpicoll").warning(
                "mpicoll: %s sent and never received\n%s",
                "a message was" if count == 1 else f"{count} messages were",
                "\n".join(lines + ["  ..."] * (count > len(lines))),
            )

    def _site(self, members: tuple[int, ...], check: bool, algorithm: str) -> Site:
        rank, places = members.index(self.channel.rank), self._places
        labels = places.nodes, places.domains, places.caches
        on_node, in_domain, on_cache = ([each[member] for member in members] for each in labels)
        nodes = Topology(on_node, rank, in_domain, on_cache)
        topology = Topology(members, rank) if self.no_shm else nodes
        count = len(nodes.nodes)
        if self.no_shm:
            transport = f"mpi, because {self.no_shm}"
        elif count == 1:
            transport = "shm, because all ranks share one node"
        elif count == len(members):
            transport = "mpi, because no two ranks share a node"
        else:
            transport = f"shm+mpi, because there are {count} nodes"
        table = select.Table(topology, select.parse(algorithm))
        agreements.refusal(refusal := Plan("refusal", {}, table, check))
        native = topology.native(members, select.WIDEST_BOARD)
        return Site(nodes, topology, table, native, next(_sites), refusal.compile(), transport)


class Offer:
    """Surrounds the making of a communicator, for which peers may send packets early.

    It holds a board for the agreements, and perhaps a spare. What is not taken goes back.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self.board_taken = endpoint, False
        try:
            self._spare: Spare | None = endpoint.spares.pop()
        except IndexError:
            self._spare = None
        self._board = endpoint.runtime.expect_group(endpoint.native)
        self.terms: Terms = (*self._board, self._spare.id if self._spare else 0)

    def public(
        self, members: tuple[int, ...], id: int, same_spare: bool, timeout: float
    ) -> MPI.Intracomm:
        """Collective. The spare serves again if it is of these ranks, and all still have it."""
        spare = self._spare
        if spare and spare.members == members and same_spare:
            self._spare = None
            return spare.comm
        return self._endpoint.public(members, id, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        endpoint = self._endpoint
        endpoint.runtime.stop_expecting(endpoint.native, 0 if self.board_taken else self._board[0])
        if self._spare:
            endpoint.keep(self._spare)


def endpoint_for(channel: Channel, comm: MPI.Intracomm, places: Placement, asked: str) -> Endpoint:
    """Collective, because the first call makes it. To insist on "shm" is to try for it again."""
    key = channel, places._replace(oversubscribed=False), asked != "mpi"
    if key not in _latest or (asked == "shm" and _latest[key].no_shm):
        _latest[key] = Endpoint(channel, comm, places, asked != "mpi")
        endpoints.append(_latest[key])
    return _latest[key]


def declare_heap(fd: int, address: int, nbytes: int) -> None:
    """Lets peers read this memory where it lies."""
    global _heap
    _heap = fd, address, nbytes
    for endpoint in endpoints:
        endpoint.runtime.declare_heap(endpoint.native, *_heap)


def enter_cell(running: int, failed: Sequence[int]) -> None:
    runtime().enter_cell([each.native for each in endpoints], running, failed)


@functools.cache
def runtime() -> engine.Runtime:
    engine.pass_over(locations.OURS)
    engine.use_huge_pages(np._core.multiarray._get_madvise_hugepage())  # type: ignore[attr-defined]
    return engine.runtime(
        threaded(), values.adapt, ops.op_name, lambda code: values.decode_form(code).native()
    )


def _library(comm: MPI.Intracomm) -> engine.Mpi | None:
    if is_serial():
        return None
    addresses = [function_address(name) for name in _FUNCTIONS]
    status, mark = MPI.Status(), 0x5A17C0DE
    status.Set_source(mark)
    offset = ctypes.string_at(MPI._addressof(status), MPI._sizeof(status)).index(
        struct.pack("i", mark)
    )
    last_tag = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
    return engine.Mpi(addresses, comm.handle, MPI.BYTE.handle, MPI.ANY_SOURCE, last_tag, offset)
