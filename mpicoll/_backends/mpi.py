"""The communicators on which MPI's own collectives carry data, and the watch over those."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mpicoll._base import clock, collective_errors, helper_threads
from mpicoll._core import engine
from mpicoll._diagnosis.channel import Group, threaded
from mpicoll._diagnosis.stalls import Waiting, Watch
from mpicoll._launch import hooks
from mpicoll._launch.library import function_address
from mpicoll._launch.mpi import MPI
from mpicoll._schedule.instructions import MPI_DATATYPES, MPI_OPS
from mpicoll._schedule.topology import Topology
from mpicoll.errors import CommTimeout, Error, _summary

# In the order of csrc/transport/mpi/collectives.h.
_FUNCTIONS = (
    *("Bcast", "Reduce", "Allreduce", "Reduce_scatter"),
    *(name + v for name in ("Allgather", "Gather", "Scatter", "Alltoall") for v in ("", "v")),
)
_MOST_CONNECTED = 64  # In one process. The program needs MPI's communicators for itself, too.
_LEAST_TO_MAKE = 30  # Seconds that MPI gets for a communicator, however short the timeout.
_PERIOD = 0.25  # Seconds between the watchdog's looks.

_connected: set["Connection"] = set()
_deadlines: dict[int, tuple[float, str]] = {}  # By thread, with what it is doing.


class Connection:
    """MPI's communicators for one of ours: of all its ranks, and of this rank's lane."""

    def __init__(self, group: Group) -> None:
        self._group, self._comms = group, list[MPI.Intracomm]()
        self._seen: tuple[int, int] | None = None

    def open(
        self,
        topology: Topology,
        make: Callable[[Sequence[int]], MPI.Intracomm],
        calls: Any,
        possible: bool,
    ) -> None:
        """Collective. Unless it is ``possible`` on all ranks, our own schedules do all the work."""
        context, library = self._group.context, None
        if calls.allreduce(possible and len(_connected) < _MOST_CONNECTED, "and"):
            teams: list[Sequence[int]] = [range(topology.size)]
            if topology.congruent and topology.lanes > 1:
                teams.append([node[topology.local_rank] for node in topology.nodes])
            calls.barrier()  # A rank that came late learns here that another has given up.
            _connected.add(self)
            _start_watchdog()
            with contextlib.suppress(Error):  # MPI has run out of them.
                for team in teams:
                    self._comms.append(make(team))
            if calls.allreduce(len(self._comms) == len(teams), "and"):
                handles = self._comms[0].handle, self._comms[-1].handle
                library = engine.MpiCollectives(*_library(), *handles)
        context.connect(library)

    def close(self, failed: bool) -> None:
        """After a failure, MPI may still have a collective under way."""
        _connected.discard(self)
        while self._comms and not failed:
            self._comms.pop().Free()

    def look(self) -> None:
        """Raises if this rank is in a collective of MPI's that will not finish."""
        if (call := self._group.context.committed()) is None:
            return
        name, (number, timeout, peers, moves) = call
        if self._seen != (number, moves):
            self._seen = number, moves
            self._watch = Watch(self._group, name, number, timeout, None)
        elif threaded():
            self._watch.check(Waiting(peers, False, moves))
        elif clock.now() > self._watch.deadline:
            raise CommTimeout(f"{name} (collective {number}) timed out after {timeout:g} s")


@contextlib.contextmanager
def deadline(timeout: float, doing: str) -> Iterator[None]:
    """Ends the job if a blocking call of MPI's in the block waits for a rank that has stopped.

    The ranks meet twice before it, so that one that came late has learnt who has given up.
    """
    _start_watchdog()
    thread = threading.get_ident()
    _deadlines[thread] = clock.now() + max(timeout, _LEAST_TO_MAKE), doing
    try:
        yield
    finally:
        del _deadlines[thread]


@functools.cache
def _library() -> tuple[list[int], list[int], list[int], list[int], int]:
    return (
        [function_address(name) for name in _FUNCTIONS],
        [function_address(f"I{name.lower()}") for name in _FUNCTIONS],
        [getattr(MPI, name).handle for name in MPI_DATATYPES],
        [getattr(MPI, name).handle for name in MPI_OPS],
        int(MPI.IN_PLACE) % 2**64,
    )


@functools.cache
def _start_watchdog() -> None:
    with contextlib.suppress(RuntimeError):  # The process may start no more threads.
        helper_threads.start_unlisted(_keep_watch)


def _keep_watch() -> None:
    try:
        while True:
            time.sleep(_PERIOD)
            for connection in list(_connected):
                connection.look()
            for limit, doing in list(_deadlines.values()):
                if clock.now() > limit:
                    raise CommTimeout(f"a rank stopped while {doing}")
    except Error as error:
        if collective_errors.is_duplicate(error):
            time.sleep(2)  # For the rank that has the first report.
        sys.stderr.write(
            f"mpicoll.{_summary(error)}\nThe call is inside MPI, which cannot be broken off, so "
            "this ends the job.\n"
        )
        hooks.abort(1)
