"""A collective's callback: Python's part of a call, during which it keeps the communicator."""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from mpicoll._algorithms.gpu import Movement
from mpicoll._base import collective_errors, locations, pacing, sameness
from mpicoll._core import engine
from mpicoll._diagnosis import history, mismatches, neighbors, notebooks
from mpicoll._diagnosis.channel import name_of
from mpicoll._runtime import segment
from mpicoll._schedule import values
from mpicoll._schedule.dtypes import canonical
from mpicoll._schedule.plan import DISAGREED, REFUSED, Plan
from mpicoll._schedule.turn import Settled
from mpicoll.errors import PeerError, _summary

if TYPE_CHECKING:
    from mpicoll._runtime.state import CommState

_T = TypeVar("_T")

_FEW_RANKS = 16  # Among these, one allgather is quicker than a tree.


class Callback:
    """``mpicoll._schedule.turn.Turn`` describes it."""

    def __init__(self, state: CommState, call: engine.Call, outer: Callback | None) -> None:
        self.call, self.arguments, self.name = call, call.arguments, call.method.planner.__name__
        self.rank, self.size, self.nodes = state.rank, state.size, state.nodes
        self.comm, self.start = state.calls(nested=True), state.calls(starts=True, nested=True)
        self.awaited: Sequence[int] = ()
        self._state, self._plan = state, call.source
        self._outer = outer

    @property
    def _outermost(self) -> Callback:
        """The call that the user made. A reference to itself would keep its arguments alive."""
        return self._outer._outermost if self._outer else self

    def run(self) -> Any:
        call = self.call
        plan: Plan = self._plan
        if call.callback >= 0:
            callback = plan.callbacks[call.callback]
            return self._move(callback) if isinstance(callback, Movement) else callback(self)
        return self.reconcile() if call.nested else self._state.arbitrate(self)

    def reconcile(self) -> Any:
        call, plan = self.call, self._plan
        if plan.reconcile and not call.flags & (DISAGREED | REFUSED):
            return plan.reconcile(self)
        refusal = call.refusal or self._lack()
        statements = self._statements(refusal)
        if any(each.failure for each in statements):
            return self._meet_failed_cell(statements)
        if self.name == "guard" and self.arguments["failed"]:
            # Whether it has to come again, since the others are still making the block's calls.
            return all(each.guards >= self.arguments["depth"] for each in statements)
        raise self.verdict(statements, None, refusal)

    def everyone(self, value: _T) -> list[_T]:
        pickles = self.comm.allgather_pickles(value)
        loaded = {each: pickle.loads(each) for each in set(pickles)}
        return [loaded[each] for each in pickles]

    def distinct(self, value: _T) -> list[_T]:
        if self.size <= _FEW_RANKS:
            pickles = self.comm.allgather_pickles(value)
            own = pickles[self.rank]
            return [value if each == own else pickle.loads(each) for each in dict.fromkeys(pickles)]
        comm, rank, own = self.comm, self.rank, pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if sameness.holds(own, lambda words: comm.allreduce(words, "max")):
            return [value]
        # A binomial tree towards rank 0, in which a rank speaks for a run of those after it.
        seen, run = {own: None}, 1
        while not rank & run and rank + run < self.size:
            seen |= comm.recv_object(rank + run)
            run *= 2
        if rank:
            comm.send_object(seen, rank & (rank - 1))
        return list(map(pickle.loads, comm.broadcast_object(seen)))

    def again(self, **changes: Any) -> Any:
        try:
            return self.call.method(self.comm, **self.arguments | changes)
        except Exception as error:
            if self._state.closed:
                raise
            raise Settled(error) from None

    def confirm(self, step: Callable[[], _T]) -> _T:
        error = None
        try:
            value = step()
        except Exception as raised:
            error = raised
        if self.comm.allreduce(error is not None, "or"):
            raise self.verdict(self._statements(error), None, error)
        return value

    def dispute(self, term: str) -> Settled:
        return self.verdict(self._statements(None), term, None)

    def compare(
        self, refusal: Exception | None, captured: bool
    ) -> tuple[list[int], Settled | None]:
        call = self.call
        more = (neighbors.ORDER, call.greetings), ("graph capture", captured), *self._line()
        own = neighbors.side(call, refusal, more)
        sent = [self.start.send_object(own, peer) for peer in call.differing]
        sides = {peer: self.comm.recv_object(peer) for peer in call.differing}
        for handle in sent:
            handle.wait()
        others = {p: s for p, s in sides.items() if refusal or s.refusal or s.terms != own.terms}
        if refusal is None and others:
            refusal = neighbors.verdict(call, self.rank, {self.rank: own, **others})
        return list(others), None if refusal is None else Settled(refusal)

    def fail_together(self, error: Exception) -> Settled:
        return Settled(collective_errors.on_all(error, self.rank))

    def shared_memory(self, nbytes: int) -> Any:
        mapped = segment.on_each_node(
            self.comm, self.nodes, nbytes, lambda fd: engine.map_file(fd, nbytes)
        )
        return mapped[0]

    def until(self, ready: Callable[[], bool], peers: Sequence[int]) -> None:
        state, call, began = self._state, self._outermost.call, time.monotonic()
        self.awaited = peers
        try:
            while not ready():
                if not call.started:
                    state.watch(call, True)
                state.check_open(self.name)
                pacing.pause(time.monotonic() - began, moving=True)
        finally:
            self.awaited = ()
        state.context.note_progress()

    def _meet_failed_cell(self, statements: Sequence[mismatches.Statement]) -> None:
        try:
            if notebooks.settle(self.name, self.rank, [(s.cell, s.failure) for s in statements]):
                self.call.retry()
        except PeerError as error:
            raise Settled(error) from None

    def _move(self, movement: Movement) -> Any:
        from mpicoll._backends.gpu.executor import Executor

        state = self._state
        if state.gpu is None:
            state.check_open(self.name)
            state.gpu = Executor(self, state.id, state.context, state.settings, state.fail_later)
        return state.gpu.run(self, self._plan, movement)

    def _lack(self) -> Exception | None:
        """Why this rank has no room for a result whose shapes came from its peers."""
        call = self.call
        if call.unprovided >= 0:
            form = self._plan.forms.get(call.unprovided) or values.decode_form(call.form)
            shapes = call.shapes(call.unprovided)
            try:
                values.explain_lack(self.name, self.arguments.get("out"), form, shapes)
            except Exception as error:
                return error
        return None

    def _statements(self, refusal: Exception | None) -> list[mismatches.Statement]:
        terms = self._plan.terms
        with contextlib.suppress(Exception):  # The cached plan was made for other shapes.
            terms = self._state.run_planner(self.call).terms
        outer = self._outermost
        shown = locations.public_call() or mismatches.show(outer.name, outer.arguments)
        return self.everyone(self.statement(canonical(terms), shown, refusal))

    def statement(
        self, terms: mismatches.Terms, shown: str, refusal: Exception | None
    ) -> mismatches.Statement:
        """This rank's side, for a report."""
        state, outer = self._state, self._outermost
        place, raised = locations.Place(*outer.call.place), outer.arguments.get("error")
        return mismatches.Statement(
            self.name,
            terms + self._line(),
            shown,
            str(place) if outer.call.started else locations.of_thread(threading.get_ident()),
            None if refusal is None else _summary(refusal),
            None if raised is None else _summary(raised),
            state.guards,
            history.last_calls(name_of, outer.name),
            outer.call.cell,
            outer.arguments.get("failure"),
        )

    def _line(self) -> mismatches.Terms:
        if not self._state.settings.same_line:
            return ()
        place = locations.Place(*self._outermost.call.place)
        return (("source line", (os.path.basename(place.file), place.line)),)

    def verdict(
        self,
        statements: Sequence[mismatches.Statement],
        term: str | None,
        own: Exception | None,
        remedy: str | None = None,
    ) -> Settled:
        number, comm = self._outermost.call.number, self._state.group.name
        return Settled(mismatches.verdict(statements, self.rank, number, term, own, comm, remedy))
