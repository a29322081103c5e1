"""What a first wrapped communicator shares with all among its ranks, and their engine states."""

import array
import dataclasses
import os
from typing import Any

from mpi4py import MPI

from mpicoll._api.methods import OwnCalls
from mpicoll._base import locations
from mpicoll._core import entries
from mpicoll._diagnosis.channel import Origin, threaded
from mpicoll._launch import hooks
from mpicoll._launch.settings import Settings, resolve
from mpicoll._mpi4py import comparison, log
from mpicoll._mpi4py.waits import MpiGroup
from mpicoll._runtime import join, setup_calls
from mpicoll._runtime.callback import Callback
from mpicoll._runtime.endpoint import Endpoint
from mpicoll._runtime.state import CommState, open_states

# A closed state tells a rank that waits for it why. So states are kept for another communicator
# only in a program that has freed this many.
_FREED_BEFORE_REUSE = 8
_FREED = "freed the communicator"
_MOST_NOTED = 2  # Communicators, in the note on a failure.


class State(CommState):
    """It takes no communicator from MPI, and leaves the trace to the entries."""

    group_class = MpiGroup
    is_wrapped = True
    group: MpiGroup
    members: tuple[int, ...]
    caller: Any
    for_entries: tuple[Any, ...]
    name: int  # Of the communicator that it serves now, the same on all its ranks.
    link: object = None  # That communicator's, or None while it is spare.
    _was_ahead = False

    def detach(self) -> None:
        """Its MPI communicator is being freed."""
        self.group.comm, self._was_ahead = MpiGroup.comm, self._is_ahead()

    def arbitrate(self, turn: Callback) -> Any:
        return comparison.arbitrate(turn, self.group, self.name)

    def close(self, how: str, reported: bool = False) -> None:
        if self.link and not (self.closed or reported):
            log.close(self.group, self.name, self._is_ahead())
        super().close(how, reported)
        self.link = None

    def can_serve_again(self) -> bool:
        issued, settled = self.context.counts()
        is_awaited = self.id in self.group.channel.watchers
        return not (self.closed or self._is_ahead() or is_awaited or issued != settled)

    def _is_ahead(self) -> bool:
        """Whether its last collectives have had no agreement."""
        return entries.is_ahead(self.link) if self.group.comm else self._was_ahead


class Family:
    def __init__(self, comm: MPI.Intracomm, is_everything: bool) -> None:
        """Its communicators have only ranks of ``comm``."""
        self.is_everything = is_everything  # As under `mpicoll run`.
        self._group = comm.Get_group()
        self._endpoint: Endpoint | None = None
        self._spare: State | None = None
        self._freed = 0
        try:
            self.settings, self._refusal = _settings(), None
        except ValueError as error:
            self.settings, self._refusal = Settings(), error

    def members(self, comm: MPI.Intracomm) -> tuple[int, ...]:
        """``MPI.UNDEFINED`` stands for a rank of some other job."""
        group = comm.Get_group()
        members = tuple(group.Translate_ranks(None, self._group))
        group.Free()
        return members

    def join(self, comm: MPI.Intracomm) -> bool:
        """Collective. Sets the family up on the first communicator that has all its ranks."""
        if self._endpoint or comm.Get_size() < self._group.Get_size():
            return bool(self._endpoint)
        settings = self.settings
        if settings.abort_on_error is not False:
            hooks.install(exit_waits=self.is_everything)
        first = join.join(comm, settings, self._refusal, OwnCalls)
        try:
            # With these, every collective has an agreement. Some ranks alone may have them.
            agrees = bool(first.recorder or settings.same_line or settings.strict)
            self._runs_ahead = not setup_calls.SetupCalls(comm).allreduce(int(agrees), "max")
        finally:
            first.close("has been wrapped")
        first.endpoint.native.tuning.serves_mpi = True
        self._group.Free()
        self._endpoint, self._group = first.endpoint, comm.Get_group()
        return True

    def state_for(self, comm: MPI.Intracomm, origin: Origin) -> State:
        """Collective. The spare state serves again if it is of these ranks, and all have it."""
        members, spare, self._spare = self.members(comm), self._spare, None
        token = (spare.name + spare.context.counts()[0]) % 2**62 if spare else -1
        token = token if spare and spare.members == members and not spare.closed else -1
        extremes = array.array("q", (token, -token))
        comm.Allreduce(MPI.IN_PLACE, extremes, MPI.MAX)
        if spare and token >= 0 and extremes[0] == -extremes[1]:
            state = spare
            state.name = (state.name + 1) % 2**64
        else:
            if spare:
                spare.close(_FREED)
            state = self._new_state(comm, members)
        state.group.comm, state.group.origin = comm, origin
        return state

    def retire(self, state: State, call: str | None) -> None:
        self._freed += 1
        is_kept = self._freed > _FREED_BEFORE_REUSE and self._runs_ahead and not self._spare
        if is_kept and state.can_serve_again():
            log.close(state.group, state.name, False)
            state.link, self._spare = None, state
        else:
            state.close(f"called {call} at {locations.caller()}" if call else _FREED)
        state.group.comm = MpiGroup.comm

    def _new_state(self, comm: MPI.Intracomm, members: tuple[int, ...]) -> State:
        endpoint, settings = self._endpoint, self.settings
        assert endpoint
        # Whether a started agreement goes on while its rank is in MPI's own calls.
        advances = threaded() or not endpoint.native.networked
        with endpoint.expecting() as offer:
            topology = endpoint.site(members, settings.check, settings.algorithm).topology
            setup = setup_calls.agree_on_setup(comm, topology, offer.terms, advances)
            state = State(endpoint, members, setup.id, settings, OwnCalls)
            state.open(offer, setup.board, setup.same_spare)
        state.members, state.name, state.caller = members, setup.id, state.calls()
        starter = state.calls(starts=True) if setup.progresses else None
        state.for_entries = (
            *(state.caller, starter, state.calls(quiet=True), state.context),
            *(state.id, state.rank, state.size, state.recorder is not None),
            *(endpoint.native.oversubscribed, self._runs_ahead),
            state.site.table.limits_beside_mpi(),
        )
        return state


def note_on_failure() -> str:
    """On the communicators that this rank has used last."""
    states = {s.name: s for s in open_states if isinstance(s, State) and s.link}
    used = [name for name in entries.latest_used() if name in states][:_MOST_NOTED]
    return next(filter(None, (log.note_on_lines(states[name].group, name) for name in used)), "")


def _settings() -> Settings:
    """As for ``init``, but mpi4py's calls wait for ever unless a variable says otherwise."""
    limits = ("timeout", "init_timeout")
    unset = {name: None for name in limits if not os.environ.get(f"MPICOLL_{name.upper()}")}
    return dataclasses.replace(resolve(**unset), check=True)
