"""A worker's side: operations in flight, and the waits that drive them."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from mpicoll._api.communicator import Communicator
from mpicoll._base import clock, rank_sets
from mpicoll._core import engine
from mpicoll._diagnosis import choices
from mpicoll._launch.mpi import MPI
from mpicoll.errors import CommTimeout, DeadlockError, Error
from mpicoll.params import _tuning, _waiting, _wire
from mpicoll.params._link import Link
from mpicoll.params._operations import Exchange, Operation, Transfer

if TYPE_CHECKING:
    from mpicoll.params._host import Host


class Client:
    """Any thread that waits makes progress for all. One lock guards the links.

    A thread that waits also drives this rank's own host, if it has one, and so need not take turns
    at the GIL with the one in the background.
    """

    def __init__(
        self,
        comm: Communicator,
        wire: _wire.Wire,
        hosts: Iterable[int],
        attendance: _waiting.Attendance,
        own_host: Host | None,
    ) -> None:
        workers = len(attendance.workers)
        window = max(1, min(_tuning.WINDOW_BYTES, _tuning.HOST_WINDOW_BYTES // workers))
        self._comm = comm
        self._wire = wire
        self._host = own_host
        self._attendance, self.meetings = attendance, 0
        # The one thread that may call MPI, or 0 if any may.
        self._owner = threading.get_ident() if MPI.Query_thread() < MPI.THREAD_SERIALIZED else 0
        self._lock = threading.Lock()
        self._links = {host: Link(wire, host, window) for host in hosts}
        self._busy: list[Link] = []
        self._departures = _waiting.Departures(comm)
        self._next_watch = 0.0
        self._earliest = math.inf  # no later than any deadline
        self._overdue: tuple[Operation, int, float] | None = None
        self._has_sent = False
        self._left = False
        self.backlogged = threading.Event()  # Some exchange awaits room in its window.
        self.failure: Exception | None = None
        self.unseen: dict[Exception, None] = {}  # the errors that no wait has raised yet

    def start(self, call: str, name: str | None, limit: float, transfer: Transfer) -> Operation:
        operation = Operation(self, call, name, limit, transfer)
        with self._lock:
            if self._left or self._owner:
                self._admit(call)
            if call == "send":
                self._has_sent = True
            self._enqueue(operation, transfer[0])
        return operation

    def meet(self, kind: int, limit: float, note: bytes = b"") -> Operation:
        """Joins the other workers at a barrier or a save."""
        with self._lock:
            self._admit(_wire.MEETINGS[kind])
            self.meetings += 1
            self._attendance.come_to(self.meetings)
            return self._tell_all(kind, _wire.MEETINGS[kind], limit, note)

    def leave(self, limit: float) -> Operation | None:
        """Takes no more calls, and says so to the hosts after all that is under way."""
        with self._lock:
            if self._left:
                return None
            self._admit("close")
            self._left = True
            self._attendance.come_to(self._attendance.FOR_GOOD)
            return self._tell_all(_wire.CLOSE, "close", limit)

    def abandon(self) -> None:
        """Leaves without raising, and delivers what it can for as long as there is progress."""
        farewell = self.leave(math.inf)
        backlog = None
        while farewell is not None and not self.drive(farewell, _tuning.LEAVE_SECONDS):
            with self._lock:
                before, backlog = backlog, sum(each.remaining for each in self._operations())
                if backlog == before:
                    self._fail(Error("the store was left before this call had finished"))

    def drain(self, call: str, limit: float) -> None:
        """Waits for every operation so far, and raises the first error that no wait has raised."""
        with self._lock:
            if not self.unseen:
                self._admit(call)
            lasts = [(link.waiting or link.posted)[-1].operation for link in self._busy]
            deadline = clock.now() + limit
            for operation in lasts:
                if deadline < operation.deadline:
                    operation.deadline, operation.limit = deadline, limit
                    self._earliest = min(self._earliest, deadline)
        for operation in lasts:
            self.drive(operation, math.inf)
        self.raise_unseen()
        if self.failure is not None:  # Another thread has seen it.
            raise self.failure

    def raise_unseen(self) -> None:
        with self._lock:
            errors, self.unseen = list(self.unseen), {}
        if errors:
            raise errors[0]

    def drive(self, operation: Operation, limit: float) -> bool:
        """Makes progress until the operation is done, and says whether that was in time."""
        deadline, wait = clock.now() + limit, None
        try:
            while True:
                moved = self.nudge()
                if not operation.remaining:
                    return True
                if (now := clock.now()) > deadline:
                    return False
                if not moved and not self._sleep(operation, now, deadline) and math.isinf(limit):
                    self.offer(wait := wait or choices.Choice(1), operation)
        finally:
            if wait:
                wait.end()

    def offer(self, wait: choices.Choice, operation: Operation) -> None:
        """Says whom the operation needs, and fails if it is proved that they will never come."""
        with self._lock:
            needed = [
                link.host for link in self._busy if any(e.operation is operation for e in link)
            ]
            if any(each.call in _wire.MEETINGS.values() for each in self._operations()):
                needed += self._attendance.workers
        call = str(operation), needed, operation.meetings, operation.deadline
        try:
            wait.offer(operation, self._attendance.awaited(*call))
        except DeadlockError as error:
            with self._lock:
                self._fail(error.with_traceback(None))

    def nudge(self) -> bool:
        """Makes what progress it can, minds the deadlines, and says whether anything moved."""
        if self._owner:
            self._check_thread("wait")
        served = self._host is not None and self._host.step()
        with self._lock:
            moved = self._poll()
            now = clock.now()
            if self._busy and now > self._next_watch:
                self._check_peers(now)
            if self._busy and now > self._earliest:
                self._check_deadlines(now)
        return moved or served

    def refill(self) -> None:
        """Sends the exchanges that await room as it comes free, for the background thread."""
        with contextlib.suppress(Exception):  # It is in the handles by now.
            while any(link.waiting for link in self._busy) and (awaited := self._awaited()):
                engine.wait_any(awaited, _tuning.WATCH_SECONDS, True)
                with self._lock:
                    self._poll()
        engine.drop_priority()

    def _sleep(self, operation: Operation, now: float, deadline: float) -> bool:
        """Until a message comes, which gives True, or for a short while."""
        awaited = self._awaited() + (self._host.awaited() if self._host else [])
        if not (awaited and operation.remaining):
            return True
        end = now + _tuning.CATCH_UP_SECONDS if self._earliest <= now else self._earliest
        seconds = min(deadline, end, now + _tuning.WATCH_SECONDS) - now
        return engine.wait_any(awaited, seconds, False) >= 0

    def _awaited(self) -> list[Any]:
        with self._lock:
            return [link.posted[0].reply for link in self._busy]

    def _tell_all(self, kind: int, call: str, limit: float, note: bytes = b"") -> Operation:
        header = _wire.control(kind, _wire.HAS_SENT * self._has_sent, len(note))
        if kind == _wire.BATCH:
            self._has_sent = False
        body = np.frombuffer(note, np.uint8)
        exchanges = [Exchange(host, header).carrying(body) for host in self._links]
        operation = Operation(self, call, None, limit, (exchanges, None, None))
        self._enqueue(operation, exchanges)
        return operation

    def _enqueue(self, operation: Operation, exchanges: list[Exchange]) -> None:
        if operation.deadline < self._earliest:
            self._earliest = operation.deadline
        if not exchanges:
            return operation.conclude()
        backlogged = False
        try:
            for exchange in exchanges:
                exchange.operation = operation
                link = self._links[exchange.host]
                if not link.posted:
                    self._busy.append(link)
                link.push(exchange)
                backlogged = backlogged or bool(link.waiting)
        except BaseException as error:
            self._interrupted(error)
            raise
        if backlogged:
            self.backlogged.set()
            self._poll()  # So that a worker which never waits still moves.

    def _poll(self) -> bool:
        moved = False
        try:
            for link in self._busy:
                if link.poll():
                    moved = True
            if moved:
                self._busy = [link for link in self._busy if link.posted]
        except BaseException as error:
            self._interrupted(error)
            raise
        return moved

    def _check_peers(self, now: float) -> None:
        self._next_watch = now + _tuning.WATCH_SECONDS
        if notice := self._notice():
            self._fail(_waiting.located(self._comm, notice))
        elif gone := self._departures.among([link.host for link in self._busy], now):
            operation = self._links[gone[0]].posted[0].operation
            what = f"{operation} needs {rank_sets.spell(gone)}, which"
            self._fail(self._departures.error(what, gone))

    def _check_deadlines(self, now: float) -> None:
        first = min(self._operations(), key=lambda operation: operation.deadline)
        self._earliest = first.deadline
        if now <= first.deadline:
            return
        # Its replies may have been there all along, with nobody to take them.
        if self._overdue is None or self._overdue[:2] != (first, first.remaining):
            self._overdue = first, first.remaining, now + _tuning.CATCH_UP_SECONDS
        elif now > self._overdue[2]:
            self._fail(_waiting.located(self._comm, self._timed_out(first)))

    def _timed_out(self, operation: Operation) -> Error:
        """Asks the hosts that owe a reply whether they are waiting for someone themselves."""
        rank = self._comm.rank
        owing = [link.host for link in self._busy if any(e.operation is operation for e in link)]
        answers = _waiting.ask(self._wire, owing, self._host.step if self._host else bool)
        if notice := self._notice():
            return notice
        silent = [host for host in owing if host not in answers]
        holding = [answer for answer in answers.values() if rank in answer.parked]
        absent = sorted({worker for answer in holding for worker in answer.absent})
        what = f"{operation} on rank {rank} waited {operation.limit:g} s for"
        if absent and not silent:
            what += f" {rank_sets.spell(absent)} to join the other workers"
            remedy = "Every worker must make the same barriers and saves, or close the store."
            return CommTimeout(f"{what}\n{remedy}", absent)
        what += f" a reply from {rank_sets.spell(silent or owing)}"
        remedy = "A server must be in store.serve(). If a host is only slow, raise the timeout."
        return CommTimeout(f"{what}\n{remedy}", silent or owing)

    def _notice(self) -> Error | None:
        """The error of a host that has failed."""
        fault: _wire.Fault | None = self._wire.take(_wire.WORKER_NOTICE)
        return fault.error(self._comm.rank) if fault else None

    def _interrupted(self, cause: BaseException) -> None:
        self._fail(Error(f"the store's messages were interrupted by {cause!r}"), intact=False)

    def _fail(self, error: Exception, intact: bool = True) -> None:
        """Ends every operation with this error, and tells the hosts.

        They go on without this worker if all its updates are sure to reach them whole.
        """
        if self.failure is not None:
            return
        operations = self._operations()
        intact = intact and not any(link.holds_back() for link in self._busy)
        flags = _wire.GAVE_UP | _wire.HAS_SENT * self._has_sent
        last_words = _wire.control(_wire.CLOSE if intact else _wire.BROKEN, flags)
        told = self._left and intact
        self.failure, self._left, self._busy = error, True, []
        self.unseen[error] = None
        self._attendance.come_to(self._attendance.FOR_GOOD)
        try:
            for link in self._links.values():
                link.give_up(None if told and not link.waiting else last_words, intact)
        finally:
            for operation in operations:
                operation.error, operation.then, operation.remaining = error, None, 0

    def _operations(self) -> list[Operation]:
        return list(dict.fromkeys(exchange.operation for link in self._busy for exchange in link))

    def _admit(self, call: str) -> None:
        self._check_thread(call)
        if self.failure is not None:
            kind = type(self.failure).__name__
            raise Error(f"{call}: the store is closed, after {kind}: {self.failure}")
        if self._left:
            raise Error(f"{call}: the store is closed")

    def _check_thread(self, call: str) -> None:
        if self._owner not in (0, threading.get_ident()):
            raise Error(
                f"{call}: only the thread that opened the store may use it, since MPI's thread "
                "level is below MPI_THREAD_SERIALIZED. Start MPI with MPI_THREAD_MULTIPLE"
            )
