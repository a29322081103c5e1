"""Runs the contenders of one case in turns.

All ranks start a span together, each stops its own clock, and the slowest rank's time counts, so a
root that returns before its data has arrived gains nothing. A contender's turn is a few spans, of
which the median is kept; the order changes from turn to turn, so that drift in the machine's speed
falls on all alike. The harness itself talks through plain mpi4py, on a communicator of its own.
"""

import gc
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI

from mpicoll._base import rank_sets
from mpicoll._tools.bench.cases import Case, Contender, Meter
from mpicoll.errors import Error

_LEAD_NS = 50_000  # from the last rank's arrival to the common start: time for all to hear of it
_TURN_SECONDS = 0.004  # a turn has as many spans as fit into this
_MOST_SPANS = 25
_NAP_SECONDS = 0.002


class WrongResult(Error):
    """A contender's result failed its check. Raised on all ranks."""


@dataclass(frozen=True)
class Effort:
    """A case runs for at least this many turns and at least this long."""

    turns: int
    seconds: float


class Referee:
    """Times contenders on the ranks of a communicator."""

    def __init__(self, mpi: MPI.Intracomm, effort: Effort) -> None:
        self._mpi = mpi
        self._effort = effort
        self._one_clock = _share_a_clock(mpi)
        self._spans = itertools.count()

    def contest(self, case: Case, contenders: Sequence[Contender]) -> list[list[float]]:
        """Each contender's figure in each turn."""
        if case.meter:
            return [[self._turn(case, each, 1)[0]] for each in contenders]

        # The first turn pays for page faults and plans; the second shows how long a span takes.
        spans = []
        for contender in contenders:
            _, took = self._turn(case, contender, 1)
            if took < 100 * _TURN_SECONDS:
                _, took = self._turn(case, contender, 1)
            spans.append(max(1, min(_MOST_SPANS, int(_TURN_SECONDS / took))))

        figures: list[list[float]] = [[] for _ in contenders]
        deadline = time.monotonic() + self._effort.seconds
        for turn in itertools.count():
            if turn >= self._effort.turns and self._mpi.bcast(time.monotonic() > deadline):
                break
            for place in range(len(contenders)):
                index = (turn + place) % len(contenders)
                figures[index].append(self._turn(case, contenders[index], spans[index])[0])
        return figures

    def _turn(self, case: Case, contender: Contender, spans: int) -> tuple[float, float]:
        """The median figure of some spans, and the seconds that they took with their checks."""
        numbers = list(itertools.islice(self._spans, spans))
        figures = np.zeros(spans + 1)
        right = True
        with contender.turn():
            if not case.solo or self._mpi.rank == 0:
                began = time.perf_counter()
                for index, number in enumerate(numbers):
                    contender.prepare(number)
                    figures[index], result = self._span(contender, case.meter, case.solo)
                    right &= bool(contender.verify(result))
                    del result
                figures[-1] = time.perf_counter() - began
        if case.solo:
            request = self._mpi.Ibarrier()
            while not request.Test():
                time.sleep(_NAP_SECONDS)
        if wrong := [rank for rank, ok in enumerate(self._mpi.allgather(right)) if not ok]:
            raise WrongResult(f"{contender.name} gave a wrong result on {rank_sets.spell(wrong)}")
        self._mpi.Allreduce(MPI.IN_PLACE, figures, MPI.MAX)
        return float(np.median(figures[:-1])), float(figures[-1])

    def _span(self, contender: Contender, meter: Meter | None, solo: bool) -> tuple[float, object]:
        call, clock = contender.call, time.perf_counter_ns
        if meter:
            return meter.measure(call)
        gc.disable()
        try:
            start = 0 if solo else self._agree_on_start()
            while (began := clock()) < start:
                pass
            result = call()
            ended = clock()
        finally:
            gc.enable()
        return (ended - began) * 1e-9 / contender.calls, result

    def _agree_on_start(self) -> int:
        """Waits for all ranks, and gives the clock reading at which to start.

        Ranks leave a barrier as far apart as a small call is long, so those that share a clock
        start by it.
        """
        arrival = np.array(time.perf_counter_ns())
        self._mpi.Allreduce(MPI.IN_PLACE, arrival, MPI.MAX)
        if self._one_clock:
            return int(arrival) + _LEAD_NS
        self._mpi.Barrier()  # entered together this time, and so left more nearly together
        return 0


def _share_a_clock(mpi: MPI.Intracomm) -> bool:
    before = time.perf_counter_ns()
    mpi.Barrier()
    seen = mpi.allgather((MPI.Get_processor_name(), before, time.perf_counter_ns()))
    hosts, befores, afters = zip(*seen, strict=True)
    return len(set(hosts)) == 1 and bool(max(befores) <= min(afters))
