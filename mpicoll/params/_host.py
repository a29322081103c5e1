"""A host's side: takes requests, keeps each worker's in order, and holds the meetings."""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from mpicoll._api.communicator import Communicator
from mpicoll._base import clock, collective_errors, rank_sets
from mpicoll._base.arrays import Array
from mpicoll._base.wildcard import ANY
from mpicoll._core import engine
from mpicoll._diagnosis.choices import Choice
from mpicoll.errors import CommTimeout, DeadlockError, Error, MismatchError, PeerError
from mpicoll.params import _tuning, _waiting, _wire
from mpicoll.params._holdings import Holdings
from mpicoll.params._operations import as_bytes
from mpicoll.params._placement import Placed
from mpicoll.params._replies import Replies
from mpicoll.params._shard import Shard
from mpicoll.params._wire import GET, HEADER, Fault


class _Request:
    """A request in a worker's queue. A body that did not ride along is fetched near its turn."""

    __slots__ = ("arrival", "body", "header")

    def __init__(self, header: tuple[int, ...], body: Array) -> None:
        self.header = header
        self.body = body
        self.arrival: Any = None


class Host:
    """Any thread may call ``step``; it never waits for a worker to finish a message."""

    def __init__(
        self,
        comm: Communicator,
        wire: _wire.Wire,
        hosts: Collection[int],
        attendance: _waiting.Attendance,
        variables: Mapping[str, Placed],
        shards: Mapping[int, Shard],
        sync: bool,
        save: Callable[[_wire.SaveNote], None],
    ) -> None:
        self._comm = comm
        self._wire = wire
        self._attendance, workers = attendance, attendance.workers
        self._others = [host for host in hosts if host != comm.rank]
        # What a get may ask for, by its header: a shard, a range of it, and the shape of that.
        self._pieces: dict[bytes, tuple[Any, ...]] = {
            piece.header: (shards[placed.number], *HEADER.unpack(piece.header)[2:4], shape)
            for placed in variables.values()
            for piece in placed.get_pieces
            if piece.host == comm.rank
            for shape in [np.broadcast_to(0, placed.shape)[piece.index_].shape]
        }
        self._save = save
        self._lock = threading.Lock()
        self._replies = Replies(wire)
        self._holdings = Holdings(shards, sync, self._replies)

        self._queues: dict[int, deque[_Request]] = {worker: deque() for worker in workers}  # open
        self._ready: dict[int, None] = {}  # the workers that have a queue and are not parked
        self._parked: dict[int, tuple[int, bytes]] = {}  # each one's kind of meeting, and its note
        self._leaving: set[int] = set()
        self._senders: set[int] = set()  # in this step, whether or not they have left since

        self._listener = wire.start.recv_bytes(ANY, _wire.REQUEST)

        self._departures = _waiting.Departures(comm)
        self._next_watch = 0.0
        self._heard = False
        self._last_heard = clock.now()
        self.finished = False
        self.failure: Exception | None = None

    def step(self) -> bool:
        """Does what can be done now, and says whether there was anything."""
        if not self._lock.acquire(False):
            return False
        try:
            if self.finished:
                return False
            moved: bool = self._listener.done()
            if moved:
                self._accept(*self._listener.wait())
                self._listener = self._wire.start.recv_bytes(ANY, _wire.REQUEST)
            if self._ready:
                for worker in list(self._ready):
                    moved |= self._advance(worker)
            if self._replies.pending:
                moved |= self._replies.reap()
            if not self._queues:
                self._finish()
            elif not moved and (now := clock.now()) > self._next_watch:
                self._watch(now)
            return moved
        except BaseException as error:
            self._fail(error)
            if not isinstance(error, Exception):
                raise
            return False
        finally:
            self._lock.release()

    def serve(self, call: str, limit: float) -> None:
        """Steps until all workers have closed, or none has been heard for ``limit`` seconds."""
        self._last_heard, attendance, wait = clock.now(), self._attendance, Choice(1)
        attendance.come_to(attendance.FOR_GOOD)
        try:
            while not self.finished:
                if (
                    self.step()
                    or engine.wait_any(self.awaited(), _tuning.WATCH_SECONDS, False) >= 0
                ):
                    continue
                if self._silence() > limit:
                    self._check_silence(call, limit)
                closing = attendance.workers, attendance.FOR_GOOD, self._last_heard + limit
                wait.offer(self, attendance.awaited(f"store.{call}()", *closing))
        except DeadlockError as error:
            self.stop(error.with_traceback(None))
        finally:
            wait.end()
        if self.failure is not None:
            raise _waiting.located(self._comm, self.failure)

    def awaited(self) -> list[Any]:
        """The messages that would give ``step`` something to do."""
        if not self._ready:
            return [self._listener]
        with self._lock:
            arrivals = [self._queues[worker][0].arrival for worker in self._ready]
            return [self._listener, *filter(None, arrivals)]

    def stop(self, error: BaseException) -> None:
        """Gives this error to the workers that remain."""
        with self._lock:
            self._fail(error)

    def _accept(self, rank: int, message: bytes) -> None:
        if (
            (piece := self._pieces.get(message))
            and not self._queues[rank]
            and rank not in self._parked
        ):
            self._heard = True
            return self._replies.send_range(rank, *piece)
        header = kind, _, start, _, _, nbytes = HEADER.unpack_from(message)
        if kind == _wire.ASK:
            absent = [worker for worker in self._queues if worker not in self._parked]
            parked = list(self._parked)
            answer = _waiting.Answer(self._comm.rank, start, self._silence(), parked, absent)
            return self._replies.tell(rank, _wire.ANSWER, answer)
        if kind == _wire.BROKEN:
            raise PeerError(f"rank {rank} failed with {_wire.LOOSE_ENDS}")
        self._heard = True
        queue = self._queues[rank]
        if kind == _wire.CLOSE:
            self._leaving.add(rank)
        inline = (
            np.frombuffer(message, np.uint8)[HEADER.size :]
            if nbytes <= _tuning.INLINE_BYTES
            else None
        )
        queue.append(_Request(header, inline))
        if rank not in self._parked:
            self._ready[rank] = None

    def _advance(self, worker: int) -> bool:
        """Carries out this worker's next request, if all of it has arrived."""
        queue = self._queues[worker]
        request = queue[0]
        if request.body is None:
            self._fetch_body(worker, request)
            if not request.arrival.done():
                return False
            request.body = as_bytes(request.arrival.wait())
        queue.popleft()
        if not queue:
            del self._ready[worker]
        elif queue[0].body is None:
            self._fetch_body(worker, queue[0])  # It can travel while this one is applied.
        self._heard = True
        self._carry_out(worker, request.header, request.body)
        return True

    def _fetch_body(self, worker: int, request: _Request) -> None:
        request.arrival = request.arrival or self._wire.start.recv(worker, tag=_wire.BODY)

    def _carry_out(self, worker: int, header: tuple[int, ...], body: Array) -> None:
        kind, number, start, stop, rows, _ = header
        if kind not in (GET, _wire.SEND):
            return self._arrive(worker, kind, start, body.tobytes())
        try:
            if kind == _wire.SEND:
                self._holdings.update(worker, number, start, stop, rows, body)
                self._replies.send(worker)
            elif rows:
                self._holdings.get_rows(worker, number, start, stop, body)
            else:
                self._replies.send_range(worker, *self._pieces[HEADER.pack(*header)])
        except MemoryError as error:
            text = f"the host on rank {self._comm.rank} ran out of memory: {error}"
            self._replies.refuse(worker, Fault(PeerError, text))

    def _arrive(self, worker: int, kind: int, flags: int, note: bytes) -> None:
        """Parks a worker or lets it go, and holds the meeting if nobody else is expected."""
        if flags & _wire.HAS_SENT and kind in (_wire.BATCH, _wire.CLOSE):
            self._senders.add(worker)
        self._ready.pop(worker, None)
        if kind != _wire.CLOSE:
            self._parked[worker] = kind, note
        elif flags & _wire.GAVE_UP:
            del self._queues[worker]
            self._replies.drop(worker)
        else:
            del self._queues[worker]
            self._replies.send(worker)
        if not self._parked or len(self._parked) < len(self._queues):
            return
        fault = self._hold_meeting()
        for worker in self._parked:
            if fault is None:
                self._replies.send(worker)
            else:
                self._replies.refuse(worker, fault)
            if self._queues[worker]:
                self._ready[worker] = None
        self._parked.clear()

    def _hold_meeting(self) -> Fault | None:
        first = min(self._parked)
        notes = {w: pickle.loads(note) for w, (_, note) in sorted(self._parked.items()) if note}
        for worker, note in notes.items():
            if note.problem:
                text = collective_errors.report("save", {worker: note.problem})
                return Fault(PeerError, text, (), worker)
        calls = [
            (worker, (f"{_wire.MEETINGS[kind]}({notes.get(worker, '')})",))
            for worker, (kind, _) in sorted(self._parked.items())
        ]
        if len({call for _, call in calls}) > 1:
            text = (
                f"workers disagree in a call to the store\n{rank_sets.table(calls)}\n"
                "Every worker must make the same barriers and saves, in the same order."
            )
            return Fault(MismatchError, text, (), first)
        if self._parked[first][0] == _wire.BATCH:
            self._holdings.finish_step(len(self._senders.union(self._parked)))
            self._senders.clear()
        elif notes:
            try:
                self._save(notes[first])
            except Exception as error:
                return Fault.of(error)._replace(reporter=first)
        return None

    def _silence(self) -> float:
        now = clock.now()
        if self._heard:
            self._heard, self._last_heard = False, now
        return now - self._last_heard

    def _watch(self, now: float) -> None:
        self._next_watch = now + _tuning.WATCH_SECONDS
        self._silence()
        if notice := self._wire.take(_wire.HOST_NOTICE):
            self._end_with(notice.error(self._comm.rank))
        elif gone := self._departures.among(self._queues.keys() - self._leaving, now):
            raise self._departures.error(rank_sets.spell(gone), gone)

    def _check_silence(self, call: str, limit: float) -> None:
        """Fails, unless the workers have only been busy with other hosts."""
        answers = _waiting.ask(self._wire, self._others, self.step)
        with self._lock:
            silence = min([self._silence(), *(each.silent_seconds for each in answers.values())])
            if self.finished or silence < limit:
                self._last_heard = clock.now() - silence
                return
            missing = [host for host in self._others if host not in answers]
            missing = missing or [worker for worker in self._queues if worker not in self._parked]
            what = f"store.{call}() on rank {self._comm.rank} waited {limit:g} s for"
            remedy = "Every worker must close the store. If one is only slow, raise the timeout."
            self._fail(CommTimeout(f"{what} {rank_sets.spell(missing)}\n{remedy}", missing))

    def _fail(self, error: BaseException) -> None:
        if self.finished:
            return
        rank = self._comm.rank
        failure = error
        if not isinstance(failure, Error):
            failure = PeerError(f"the host on rank {rank} stopped serving: {error!r}")
            failure.__cause__ = error
        fault = Fault.of(failure)._replace(reporter=rank)
        for worker in self._queues:
            self._replies.tell(worker, _wire.WORKER_NOTICE, fault)
        for host in self._others:
            self._replies.tell(host, _wire.HOST_NOTICE, fault)
        self._end_with(failure)

    def _end_with(self, failure: Error) -> None:
        self.failure = failure
        self._finish()

    def _finish(self) -> None:
        try:
            self._replies.flush()
        finally:
            self.finished = True
            engine.cancel(self._listener, False)
