"""Python's side of one wrapped communicator. The entries call its methods."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from mpicoll._api.methods import OwnCalls
from mpicoll._base import locations
from mpicoll._core import engine, entries
from mpicoll._diagnosis.channel import Origin, threaded
from mpicoll._launch.settings import Settings
from mpicoll._mpi4py import comparison
from mpicoll._mpi4py.waits import MpiGroup, RequestWatcher
from mpicoll._runtime import setup_calls
from mpicoll._runtime.endpoint import Endpoint
from mpicoll._runtime.state import CommState
from mpicoll._runtime.turn import Turn
from mpicoll._schedule.dtypes import digest


def plain(comm: MPI.Intracomm) -> MPI.Intracomm:
    """The same handle, not wrapped."""
    return MPI.Intracomm(comm)


class _State(CommState):
    """It takes no communicator from MPI, and leaves the trace to the entries."""

    group_class = MpiGroup
    bare = True
    comm: MPI.Intracomm

    def arbitrate(self, turn: Turn) -> Any:
        return comparison.arbitrate(turn, self.comm)


class Wrapped:
    state: _State

    def __init__(
        self,
        comm: MPI.Intracomm,
        endpoint: Endpoint,
        settings: Settings,
        members: Sequence[int],
        origin: Origin,
    ) -> None:
        """``members`` are the ranks' numbers on the endpoint."""
        self.comm, self._endpoint, self._settings = comm, endpoint, settings
        self._members, self._origin = tuple(members), origin
        self._is_open, self._children = False, 0
        entries.link(comm, self)

    def open(self) -> None:
        """Collective. Gives it a state on the engine."""
        comm, endpoint = self.comm, self._endpoint
        # Whether a started agreement goes on while its rank is in MPI's own calls.
        advances = threaded() or not endpoint.native.networked
        with endpoint.expecting() as offer:
            members, settings = self._members, self._settings
            topology = endpoint.site(members, settings.check, settings.algorithm).topology
            founding = setup_calls.found(plain(comm), topology, offer.terms, advances)
            state = self.state = _State(endpoint, members, founding.id, settings, OwnCalls)
            state.origin, state.comm = self._origin, comm
            state.open(offer, founding.board, founding.same_spare)
        assert isinstance(state.group, MpiGroup)
        state.group.attach(plain(comm))
        self._is_open = True
        starter = state.calls(starts=True) if founding.willing else None
        self._callers = state.calls(), starter, state.calls(quiet=True)
        sources, destinations = comm.inoutedges if isinstance(comm, MPI.Topocomm) else ([], [])
        entries.open(
            *(comm, self._callers, state.id, state.rank, state.size, state.recorder is not None),
            *(endpoint.native.oversubscribed, list(sources), list(destinations)),
            state.site.table.limits_beside_mpi(),
        )

    def close(self, call: str) -> None:
        if self._is_open:
            self.state.close(f"called {call} at {locations.caller()}")
        entries.unlink(self.comm)

    def adopt(self, made: MPI.Comm, call: str, color: Any) -> None:
        """Wraps a communicator that was made from this one. Collective over that."""
        if made and isinstance(made, MPI.Intracomm) and made.size > 1:
            own, whole = made.Get_group(), self.comm.Get_group()
            members = list(map(self._members.__getitem__, own.Translate_ranks(None, whole)))
            own.Free()
            whole.Free()
            self._child(made, members, call, color).open()

    def adopt_later(self, made: MPI.Intracomm, call: str) -> None:
        """Wraps a duplicate that cannot be used yet. It opens at its first blocking collective."""
        self._child(made, self._members, call, "")

    @contextlib.contextmanager
    def meeting(self, check: engine.Method, call: comparison.Constructor) -> Iterator[None]:
        """Agrees on the collective that the block leaves to MPI."""
        if not self._is_open:
            self.open()
        entered, number = time.monotonic(), entries.count_collective(self.comm)
        self._agree(check, self._callers[0], call)
        met = time.monotonic()
        yield
        self.record(call.name, number, 0, entered, met)

    def start_meeting(
        self,
        check: engine.Method,
        call: comparison.Constructor,
        entry: entries.Entry,
        request: MPI.Request,
    ) -> None:
        """The same without blocking. A wait for the request sees the outcome."""
        if self._is_open and self._callers[1]:
            entries.count_collective(self.comm)
            entries.expect(self.comm, entry, request, self._agree(check, self._callers[1], call))

    def lock(self, name: str) -> Any:
        """The lock by which mpi4py lets several threads make a collective of objects."""
        locks = MPI._comm_lock_table(self.comm)
        return locks.setdefault(name, threading.Lock())

    def watch(self, name: str) -> RequestWatcher:
        return RequestWatcher(name, self.state.context.timeout)

    def record(
        self, name: str, number: int, nbytes: int, entered: float, met: float, peer: int = -1
    ) -> None:
        if recorder := self.state.recorder:
            times, (file, line, _) = (entered, met, time.monotonic()), locations.caller()
            group, rank = self.state.id, self.state.rank
            recorder.record(group, number, name, file, line, nbytes, *times, rank=rank, peer=peer)

    def refuse_unbalanced(self, call: tuple[Any, ...], number: int) -> None:
        raise comparison.unbalanced(call, self.state.rank, number)

    def _agree(self, check: engine.Method, caller: Any, call: comparison.Constructor) -> Any:
        words = np.array([digest(call.terms, 32), 0], np.int64)
        return check(caller, words, call, *[None] * 6)

    def _child(
        self, made: MPI.Intracomm, members: Sequence[int], call: str, color: Any
    ) -> "Wrapped":
        self._children += 1
        origin = self._origin, call, color, self._children
        return Wrapped(made, self._endpoint, self._settings, members, origin)
