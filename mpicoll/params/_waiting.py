"""What every wait in the store needs: a pace, and ways to learn why it is taking long."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from mpicoll._base import rank_sets
from mpicoll.errors import CommTimeout, PeerError
from mpicoll.params import _tuning, _wire

if TYPE_CHECKING:
    from mpi4py import MPI

    from mpicoll import Communicator

_yield = ctypes.CDLL(None).sched_yield  # Python 3.11's os.sched_yield keeps the GIL.
_questions = itertools.count()


class Pace:
    """Spaces out polls that find nothing. Set ``misses`` to 0 after one that finds work."""

    __slots__ = ("_bare_polls", "_since", "_spin", "misses")

    def __init__(
        self, spin: float = _tuning.SPIN_SECONDS, bare_polls: int = _tuning.BARE_POLLS
    ) -> None:
        self._bare_polls = bare_polls
        self.misses = 0
        self._spin = spin
        self._since = 0.0

    def pause(self) -> None:
        self.misses += 1
        if self.misses < self._bare_polls:
            return
        now = time.monotonic()
        if self.misses == self._bare_polls:
            self._since = now
        idle = now - self._since
        if idle < self._spin:
            _yield()
        else:
            time.sleep(min(idle * _tuning.NAP_SHARE, _tuning.LONGEST_NAP_SECONDS))


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Polls a condition, and says whether it came true in time."""
    deadline = time.monotonic() + seconds
    pace = Pace()
    while not condition():
        if time.monotonic() > deadline:
            return False
        pace.pause()
    return True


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
        error._echo = True  # They most likely failed, and will say why.
        return error


class Answer(NamedTuple):
    """A host's reply to ``ASK``."""

    host: int
    question: int
    silent_seconds: float  # since it last heard from a worker
    parked: list[int]
    absent: list[int]  # the workers that have neither parked nor closed


def ask(mpi: MPI.Comm, hosts: Collection[int], step: Callable[[], object]) -> dict[int, Answer]:
    """The answers of those hosts that give one soon. ``step`` keeps this rank's own serving."""
    question = next(_questions)
    header = _wire.control(_wire.ASK, question)
    requests = [mpi.Isend(header, host, _wire.REQUEST) for host in hosts]
    answers: dict[int, Answer] = {}

    def collect() -> bool:
        step()
        while message := mpi.improbe(tag=_wire.ANSWER):
            answer = message.recv()
            if answer.question == question:
                answers[answer.host] = answer
        return len(answers) == len(hosts)

    wait_until(collect, _tuning.ANSWER_SECONDS)
    _wire.orphans.extend(request for request in requests if not request.Test())
    return answers


def located(comm: Communicator, error: Exception) -> Exception:
    """Adds to a timeout, after its first line, where each missing rank is now. This takes time."""
    if isinstance(error, CommTimeout):
        first, _, rest = str(error).partition("\n")
        error.args = (f"{first}\n{_places(comm, error.missing)}{rest}",)
    return error


def _places(comm: Communicator, ranks: Iterable[int]) -> str:
    places = comm._whereabouts([rank for rank in ranks if rank != comm.rank])
    table = rank_sets.table((rank, (place,)) for rank, place in sorted(places.items()))
    return table and f"{table}\n"
