"""What a loop of equal, punctual calls does not show: planning, tracing, late peers and overlap."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import mpicoll
from mpicoll._tools.bench import Bench, Case, Contender, Meter, MiB, Skip
from mpicoll._tools.bench.workload import Workload

_Contest = Iterator[Sequence[Contender]]
_FIRST_CALLS = ("allreduce", "reduce_scatter", "broadcast", "allgather", "alltoall")
_LATENESS = (3, 10, 50)  # Milliseconds.


def _reported(unit: str) -> Meter:
    """For calls that give their own figure, and whether their results were right."""
    return Meter(unit, lambda call: call())


def cases(bench: Bench) -> Iterator[Case]:
    if bench.size == 1:
        raise Skip("it needs two ranks")
    for name in _FIRST_CALLS:
        yield Case(f"first {name}", 0, partial(_first_calls, bench, name), meter=_reported("s"))
    yield Case("allreduce of a new length", 0, partial(_new_lengths, bench), meter=_reported("s"))
    yield Case("allreduce, traced", 8, partial(_traced, bench))
    for late in _LATENESS[: 1 if bench.quick else None]:
        for name, unit in ("return", "s"), ("CPU use", "%"):
            setup = partial(_late_peer, bench, late / 1000, unit)
            yield Case(f"{name} with a peer {late} ms late", 8, setup, meter=_reported(unit))
    nbytes = MiB if bench.quick else 32 * MiB
    setup = partial(_overlap, bench, nbytes)
    yield Case("left of an allreduce after a kernel", nbytes, setup, meter=_reported("%"))


def _median_time(bench: Bench, name: str, inputs: Sequence[Any]) -> tuple[float, bool]:
    """Of one call on each input, which is all ones."""
    call, times, right = getattr(bench.comm, name), [], True
    for x in inputs:
        bench.mpi.Barrier()
        began = time.perf_counter()
        result = call(x)
        times.append(time.perf_counter() - began)
        right &= result.size > 0 and (result == (bench.size if "reduce" in name else 1)).all()
    return statistics.median(times), right


def _first_calls(bench: Bench, name: str) -> _Contest:
    """No other suite has arrays of so many axes, so each needs a plan."""
    keys = itertools.product(range(6, 10), ("i2", "i4", "i8", "f4", "f8", "c16"))
    inputs = [np.ones((bench.size, *[1] * ndim), dtype) for ndim, dtype in keys]
    yield [Contender("mpicoll", partial(_median_time, bench, name, inputs), bool)]


def _new_lengths(bench: Bench) -> _Contest:
    inputs = [np.ones(length) for length in range(1, 129)]
    yield [Contender("mpicoll", partial(_median_time, bench, "allreduce", inputs), bool)]


def _traced(bench: Bench) -> _Contest:
    workload = Workload(bench, "allreduce", 8)
    with mock.patch.dict(os.environ, MPICOLL_TRACE=str(bench.folder / "trace")):
        traced = mpicoll.init(bench.mpi)
    call = "comm.allreduce(x, out=out)"
    with traced:
        yield [
            workload.contender("mpicoll", call, lambda _: {"comm": traced}),
            workload.contender("untraced", call, lambda _: {"comm": bench.comm}),
        ]


def _late_peer(bench: Bench, seconds: float, unit: str) -> _Contest:
    """The late rank keeps its core busy, and brings the time of its arrival as its data."""
    from mpi4py import MPI

    if bench.comm.node_count > 1:
        raise Skip("the ranks need one clock")
    x, out = np.zeros(1), np.zeros(1)

    def measure(allreduce: Callable[[], object]) -> tuple[float, bool]:
        delays, shares, right = [], [], True
        for _ in range(3 if bench.quick else 21):
            bench.mpi.Barrier()
            began, used = time.perf_counter(), time.process_time()
            while bench.rank == 0 and time.perf_counter() < began + seconds:
                pass
            x[0] = time.perf_counter()
            allreduce()
            ended = time.perf_counter()
            shares.append(100 * (time.process_time() - used) / (ended - began))
            delays.append(ended - out[0])
            right &= out[0] == max(bench.mpi.allgather(x[0]))
        return statistics.median(delays if unit == "s" else shares) if bench.rank else 0.0, right

    yield [
        Contender(
            "mpicoll", partial(measure, partial(bench.comm.allreduce, x, "max", out=out)), bool
        ),
        Contender("mpi4py", partial(measure, partial(bench.mpi.Allreduce, x, out, MPI.MAX)), bool),
    ]


def _overlap(bench: Bench, nbytes: int) -> _Contest:
    """The wait after a kernel that holds the GIL, as a share of the wait with no kernel."""
    workload = Workload(bench, "allreduce", nbytes, calls=1)
    x, out = workload.rounds[0].x, workload.rounds[0].out
    spans = itertools.count()

    def measure(start: Callable[[], Any]) -> tuple[float, bool]:
        waits: dict[int, list[float]] = {0: [], nbytes // 4: []}
        right = True
        for steps in list(waits) * 5:
            workload.prepare(next(spans))
            bench.mpi.Barrier()
            handle = start()
            sum(range(steps))  # One call of compiled code, many times as long as the allreduce.
            began = time.perf_counter()
            handle.wait()
            waits[steps].append(time.perf_counter() - began)
            right &= workload.verify(None)
        whole, left = map(statistics.median, waits.values())
        return 100 * left / whole, right

    yield [
        Contender(
            "mpicoll", partial(measure, partial(bench.comm.start.allreduce, x, out=out)), bool
        ),
        Contender("mpi4py", partial(measure, partial(bench.mpi.Iallreduce, x, out)), bool),
    ]
