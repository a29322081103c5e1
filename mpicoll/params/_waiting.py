"""What every wait in the store needs: ways to learn why it is taking long."""

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from mpicoll._api.communicator import Communicator
from mpicoll._base import clock, collective_errors, rank_sets
from mpicoll._base.pacing import pause
from mpicoll._core import engine
from mpicoll._diagnosis.choices import Awaited
from mpicoll._diagnosis.wait_graph import Holdup, Kind, Need
from mpicoll.errors import CommTimeout, DeadlockError, PeerError
from mpicoll.params import _tuning, _wire

_questions = itertools.count()


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Polls a condition, and says whether it came true in time."""
    began = clock.now()
    while not condition():
        if (waited := clock.now() - began) > seconds:
            return False
        pause(waited)
    return True


def finish(handles: Iterable[Any], seconds: float) -> bool:
    """Waits for messages, and says whether all were done in time."""
    deadline = clock.now() + seconds
    return all(engine.wait_any([h], max(deadline - clock.now(), 0), False) == 0 for h in handles)


class Attendance:
    """Enters a store's waits in the table of waits, as if they were collectives.

    A worker has come as far as the barriers and saves that it has begun. A server has not come at
    all until it serves. One that serves, and a worker that has closed, hold nobody up any more.
    """

    FOR_GOOD = 1 << 62

    def __init__(self, wire: _wire.Wire, workers: Collection[int]) -> None:
        self._group, self._first = wire.state.group, wire.state.site.topology.local[0]
        self._key, self.workers = self._group.key ^ 1, workers  # No communicator's.
        self.come_to(0 if wire.rank in workers else -1)

    def come_to(self, number: int) -> None:
        self._group.channel.arrivals[self._key] = number

    def forget(self) -> None:
        """A process that tells nothing is taken to have come."""
        self._group.channel.arrivals.pop(self._key, None)

    def awaited(self, call: str, ranks: Iterable[int], number: int, deadline: float) -> Awaited:
        """A call that cannot end until these ranks have come so far."""
        processes = tuple(sorted(self._group.members[rank] for rank in set(ranks)))
        need = Need(Kind.ARRIVAL, self._key, processes, number)
        holdup = Holdup(processes, ())
        return Awaited(self._group, self._first, need, "", call, 0, deadline, holdup)


class Departures:
    """Finds ranks that left long enough ago for their last messages to have arrived."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._noticed: dict[int, float] = {}

    def among(self, ranks: Iterable[int], now: float) -> list[int]:
        others = [rank for rank in ranks if rank != self._comm.rank]
        gone = self._comm._departed(others) if others else []
        before = now - _tuning.LAST_WORDS_SECONDS
        return [rank for rank in gone if self._noticed.setdefault(rank, now) < before]

    def error(self, what: str, gone: list[int]) -> PeerError:
        remedy = "Close the store before its communicator, as nested `with` blocks do."
        error = PeerError(
            f"{what} left without closing the store\n{_places(self._comm, gone)}{remedy}"
        )
        return collective_errors.duplicate(error)  # They most likely failed, and will say why.


class Answer(NamedTuple):
    """A host's reply to ``ASK``."""

    host: int
    question: int
    silent_seconds: float  # since it last heard from a worker
    parked: list[int]
    absent: list[int]  # the workers that have neither parked nor closed


def ask(wire: _wire.Wire, hosts: Collection[int], step: Callable[[], object]) -> dict[int, Answer]:
    """The answers of those hosts that give one soon. ``step`` keeps this rank's own serving."""
    question = next(_questions)
    header = _wire.control(_wire.ASK, question)
    for host in hosts:
        wire.start.send_bytes(header, host, _wire.REQUEST)
    answers: dict[int, Answer] = {}

    def collect() -> bool:
        step()
        while answer := wire.take(_wire.ANSWER):
            if answer.question == question:
                answers[answer.host] = answer
        return len(answers) == len(hosts)

    wait_until(collect, _tuning.ANSWER_SECONDS)
    return answers


def located(comm: Communicator, error: Exception) -> Exception:
    """Adds to a timeout, after its first line, where each missing rank is now. This takes time."""
    if isinstance(error, CommTimeout) and not isinstance(error, DeadlockError):
        first, _, rest = str(error).partition("\n")
        error.args = (f"{first}\n{_places(comm, error.missing)}{rest}",)
    return error


def _places(comm: Communicator, ranks: Iterable[int]) -> str:
    places = comm._whereabouts([rank for rank in ranks if rank != comm.rank])
    table = rank_sets.table((rank, (place,)) for rank, place in sorted(places.items()))
    return table and f"{table}\n"
