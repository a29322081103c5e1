"""Python's side of one wrapped communicator. The entries call its methods."""

import functools
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

from mpi4py import MPI
from numpy.typing import NDArray

from mpicoll._backends.mpi import deadline
from mpicoll._base import locations
from mpicoll._core import entries
from mpicoll._diagnosis.channel import Origin
from mpicoll._mpi4py import comparison, log
from mpicoll._mpi4py.family import Family, State
from mpicoll._mpi4py.waits import RequestWatcher, Transfer

_TOPOLOGIES = {MPI.CART: MPI.Cartcomm, MPI.GRAPH: MPI.Graphcomm, MPI.DIST_GRAPH: MPI.Distgraphcomm}
_FIRST_QUESTION = 0.2  # Seconds for which a rank waits for a packet before it asks for the reason.

_freed: list["Wrapped"] = []  # By compiled code or another object, and not closed yet.


class Wrapped:
    """It belongs to the MPI handle of ``comm``, or with ``only_this`` to that one object."""

    state: State | None = None
    failed: tuple[object, int] = None, 0  # A constructor that met its peers and raised; its number.

    def __init__(
        self, comm: MPI.Intracomm, family: Family, origin: Origin, only_this: bool = False
    ) -> None:
        # An object of its own, since `Free` empties the one that it is called on.
        self.comm = comm if only_this else MPI.Intracomm(comm)
        self.family, self._origin, self._children = family, origin, 0
        self._key: tuple[int, bool] | None = id(comm) if only_this else comm.handle, only_this
        self._is_followed, self._opening = False, threading.Lock()
        self.link = entries.link(comm, self, only_this)

    def follow(self) -> None:
        """From now on MPI tells it when the handle is freed, by whomever."""
        if not self._is_followed:
            self._is_followed = True
            _followers(self.comm).append(self)

    def open(self) -> None:
        """Collective. Gives it a state on the engine, unless its family cannot have any yet."""
        while _freed:
            with suppress(IndexError):  # Another thread was quicker.
                _freed.pop().close(None)
        with self._opening:
            self.follow()
            if not self.state and self.family.join(self.comm):
                self._open()

    def _open(self) -> None:
        timeout = self.family.settings.timeout
        with deadline(timeout, "checking a new communicator") if timeout else nullcontext():
            state = self.state = self.family.state_for(self.comm, self._origin)
        edges: tuple[list[int], list[int]] = [], []
        if kind := _TOPOLOGIES.get(self.comm.Get_topology()):
            edges = kind(self.comm).inoutedges
        state.link, issued = self.link, state.context.counts()[0]
        entries.open(self.link, state.name, issued, *edges, state.for_entries)

    def close(self, call: str | None) -> None:
        """``call`` is the one that the program is in, if it closes the communicator itself."""
        if self.state and self.state.link is self.link:
            self.family.retire(self.state, call)
        self.unlink()

    def give_up(self, call: str) -> None:
        """Closes it without comparing the last calls, which ranks may have broken off."""
        if self.state:
            self.state.link = None
            self.state.close(f"called {call} at {locations.caller()}")
        self.unlink()

    def unlink(self) -> None:
        if self._key:
            key, self._key = self._key, None
            entries.unlink(*key)

    def adopt(self, made: MPI.Comm, call: str, color: Any) -> None:
        """Wraps a communicator that was made from this one. Collective over that."""
        if made and isinstance(made, MPI.Intracomm) and made.Get_size() > 1:
            Wrapped(made, self.family, self._next_origin(call, color)).open()

    def adopt_later(self, made: MPI.Intracomm, call: str) -> None:
        """Wraps a duplicate that cannot be used yet. It opens at its first blocking collective."""
        if not self.family.is_everything:
            Wrapped(made, self.family, self._next_origin(call, ""), only_this=True)

    # The rest is for an open one.

    def lock(self, name: str) -> Any:
        """The lock by which mpi4py lets several threads make a collective of objects."""
        return MPI._comm_lock(self.comm, name)

    def watch(self, name: str, repeat: int) -> RequestWatcher:
        timeout = self._opened.context.timeout
        return _RepeatWatcher(name, timeout, repeat) if repeat else RequestWatcher(name, timeout)

    def record(
        self, name: str, number: int, nbytes: int, entered: float, met: float, peer: int = -1
    ) -> None:
        if recorder := self._opened.recorder:
            times, (file, line, _) = (entered, met, time.monotonic()), locations.caller()
            group, rank = self._opened.id, self._opened.rank
            recorder.record(group, number, name, file, line, nbytes, *times, rank=rank, peer=peer)

    def send_pickle(self, data: NDArray[Any], dest: int) -> None:
        self._opened.caller.send(data, dest)

    def receive_pickle(self, room: NDArray[Any], source: int) -> None:
        self._opened.caller.recv(source, out=room)

    def refuse(self, name: str) -> None:
        self._opened.check_open(name)

    def break_off(self, error: BaseException) -> None:
        self._opened.abandon(error)

    def refuse_unbalanced(self, call: tuple[Any, ...], number: int) -> NoReturn:
        raise comparison.unbalanced(call, self._opened.rank, number)

    def refuse_packet(self, peer: int, number: int, term: str) -> NoReturn:
        state = self._opened
        logs = log.Question(state.group, state.name, [peer], number, number).wait()
        logs[state.rank] = log.calls(state.name, number, number)
        made = {r: next(iter(logs.get(r, ())), "gave no answer") for r in (peer, state.rank)}
        state.abandon(error := log.mismatch(state.group.name, number, term, made))
        raise error

    @property
    def _opened(self) -> State:
        assert self.state
        return self.state

    def _next_origin(self, call: str, color: Any) -> Origin:
        self._children += 1
        return self._origin, call, color, self._children


class _RepeatWatcher(RequestWatcher):
    """A rank that has made another call sends no packet, so it is asked now and then."""

    def __init__(self, name: str, timeout: float, number: int) -> None:
        super().__init__(name, timeout)
        self._number, self._began = number, time.monotonic()
        self._due = self._began + _FIRST_QUESTION
        self._question: log.Question | None = None

    def look(self, awaited: Sequence[tuple[Any, ...]], either: bool) -> None:
        (wrapped, _, _, peer, *_), number = Transfer(*awaited[0]), self._number
        state, now = wrapped.state, time.monotonic()
        if self._question and (theirs := self._question.answers.get(peer)):
            self._question, self._due = None, float("inf")
            if any(own.kind != theirs[0].kind for own in log.calls(state.name, number, number)):
                wrapped.refuse_packet(peer, number, "call")
        if peer >= 0 and now > self._due:
            self._question = log.Question(state.group, state.name, [peer], number, number)
            self._due = now + max(_FIRST_QUESTION, (now - self._began) / 4)
        super().look(awaited, either)


def is_known(comm: MPI.Comm) -> bool:
    return comm.Get_attr(_keyval()) is not None


def pass_through(comm: MPI.Comm) -> None:
    """Notes that a handle is not to be checked, for as long as it lasts."""
    entries.link(comm, None, False)
    if comm:
        _followers(comm)


def _followers(comm: MPI.Comm) -> list[Wrapped]:
    found: Any = comm.Get_attr(_keyval())
    if found is None:
        comm.Set_attr(_keyval(), found := [])
    return found  # type: ignore[no-any-return]


@functools.cache
def _keyval() -> int:
    def forget(comm: MPI.Comm, keyval: int, followers: list[Wrapped]) -> None:
        """MPI may call it in the middle of any call, so it makes none itself."""
        for wrapped in followers:
            if (state := wrapped.state) and state.link is wrapped.link:
                state.detach()
                _freed.append(wrapped)
            wrapped.unlink()
        entries.unlink(comm.handle, False)

    return MPI.Comm.Create_keyval(delete_fn=forget)
