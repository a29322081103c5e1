"""Every collective, with checks on and ``out=`` given, beside mpi4py's buffer call.

A case's size is that of the largest array on a rank, which has at least one float64 for each rank
where it is cut into pieces.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import mpicoll
from mpicoll._tools.bench import EXTRA_MEMORY, Bench, Case, Contender, GiB, KiB, MiB, batch
from mpicoll._tools.bench.workload import BATCH_CALLS, Array, Round, Workload, element

SIZES = (8, KiB, 64 * KiB, MiB, 16 * MiB, 128 * MiB)

#: What is timed, for mpicoll and for mpi4py.
CALLS = {
    "allreduce": ("comm.allreduce(x, out=out)", "comm.Allreduce(x, out)"),
    "reduce": ("comm.reduce(x, root=root, out=out)", "comm.Reduce(x, out, root=root)"),
    "scan": ("comm.scan(x, out=out)", "comm.Scan(x, out)"),
    "reduce_scatter": ("comm.reduce_scatter(x, out=out)", "comm.Reduce_scatter_block(x, out)"),
    "broadcast": ("comm.broadcast(x, root=root, out=out)", "comm.Bcast(out, root)"),
    "allgather": ("comm.allgather(x, out=out)", "comm.Allgather(x, out)"),
    "gather": ("comm.gather(x, root=root, out=out)", "comm.Gather(x, out, root)"),
    "scatter": ("comm.scatter(x, root=root, out=out)", "comm.Scatter(x, out, root)"),
    "alltoall": ("comm.alltoall(x, out=out)", "comm.Alltoall(x, out)"),
    "sendrecv": (
        "comm.sendrecv(x, right, left, out=out)",
        "comm.Sendrecv(x, right, 0, out, left, 0)",
    ),
}

_DICT_ARRAYS, _DICT_ARRAY_BYTES = 100, 128

_Contest = Iterator[Sequence[Contender]]


def cases(bench: Bench) -> Iterator[Case]:
    for name in CALLS:
        for nbytes in bench.sizes(*SIZES, quick=SIZES[:4] if name == "allreduce" else [64 * KiB]):
            yield Case(name, nbytes, partial(_collective, bench, name, nbytes))
    for name, setup in ("argmax", _argmax), ("allreduce shared_empty", _shared):
        for nbytes in bench.sizes(*SIZES, quick=[64 * KiB]):
            yield Case(name, nbytes, partial(setup, bench, nbytes))
    yield Case("barrier", 0, partial(_barrier, bench))
    yield Case("allreduce Python float", 8, partial(_scalar, bench))
    yield Case("allreduce dict of 100", _DICT_ARRAYS * _DICT_ARRAY_BYTES, partial(_dict, bench))
    nbytes = 32 * MiB if bench.quick else GiB
    yield Case(
        "allreduce extra memory", nbytes, partial(_memory, bench, nbytes), meter=EXTRA_MEMORY
    )


def _collective(bench: Bench, name: str, nbytes: int) -> _Contest:
    bench.need_memory(3 * nbytes)
    workload = Workload(bench, name, nbytes)
    ring = {"left": (bench.rank - 1) % bench.size, "right": (bench.rank + 1) % bench.size}

    def on(forwards: object, backwards: object) -> Callable[[Round], dict[str, object]]:
        return lambda each: {"comm": backwards if each.backwards else forwards, **ring}

    ours, theirs = CALLS[name]
    mirror = bench.mpi.Split(0, bench.size - bench.rank)
    with mpicoll.init(mirror) as comm_mirror:
        yield [
            workload.contender("mpicoll", ours, on(bench.comm, comm_mirror)),
            workload.contender("mpi4py", theirs, on(bench.mpi, mirror)),
        ]
    mirror.Free()


def _shared(bench: Bench, nbytes: int) -> _Contest:
    """mpi4py keeps ordinary arrays, which may have huge pages where shared ones do not."""
    bench.need_memory(5 * nbytes)
    shared = Workload(bench, "allreduce", nbytes, empty=bench.comm.shared_empty)
    ordinary = Workload(bench, "allreduce", nbytes)
    ours, theirs = CALLS["allreduce"]
    yield [
        shared.contender("mpicoll", ours, lambda _: {"comm": bench.comm}),
        ordinary.contender("mpi4py", theirs, lambda _: {"comm": bench.mpi}),
    ]


def _argmax(bench: Bench, nbytes: int) -> _Contest:
    """mpi4py reduces with MAXLOC, and so is spared sending the winner's index."""
    from mpi4py import MPI

    bench.need_memory(nbytes)
    workload = Workload(bench, "argmax", nbytes)
    pair = np.zeros(1, np.dtype([("value", "f8"), ("rank", "i4")], align=True))
    message = [pair, MPI.DOUBLE_INT]
    winner, last = bench.size - 1, max(1, nbytes // 8) - 1

    def maxloc(x: Array) -> Any:
        pair[0] = x[x.argmax()], bench.rank
        bench.mpi.Allreduce(MPI.IN_PLACE, message, MPI.MAXLOC)
        return pair.item()

    def verify(fields: int, found: list[Any]) -> bool:
        best = [(element(winner, last, each.stamp), winner, last) for each in workload.rounds]
        return [tuple(each) for each in found] == [each[:fields] for each in best]

    ours = workload.contender("mpicoll", "comm.argmax(x)", lambda _: {"comm": bench.comm})
    theirs = workload.contender("mpi4py", "maxloc(x)", lambda _: {"maxloc": maxloc})
    yield [
        dataclasses.replace(ours, verify=partial(verify, 3)),
        dataclasses.replace(theirs, verify=partial(verify, 2)),
    ]


def _barrier(bench: Bench) -> _Contest:
    def contender(name: str, expression: str, comm: object) -> Contender:
        call = batch(expression, [{"comm": comm}] * BATCH_CALLS)
        return Contender(name, call, lambda _: True, calls=BATCH_CALLS)  # there is no result

    yield [
        contender("mpicoll", "comm.barrier()", bench.comm),
        contender("mpi4py", "comm.Barrier()", bench.mpi),
    ]


def _scalar(bench: Bench) -> _Contest:
    calls = range(BATCH_CALLS)
    sums = [sum(element(rank, index, 0) for rank in range(bench.size)) for index in calls]

    def contender(name: str, comm: object) -> Contender:
        rounds = [{"comm": comm, "x": element(bench.rank, index, 0)} for index in calls]
        call = batch("comm.allreduce(x)", rounds)
        return Contender(name, call, lambda found: found == sums, calls=len(calls))

    yield [contender("mpicoll", bench.comm), contender("mpi4py", bench.mpi)]


def _dict(bench: Bench) -> _Contest:
    workload = Workload(bench, "allreduce", _DICT_ARRAY_BYTES, calls=_DICT_ARRAYS)
    named = {f"array{index}": each for index, each in enumerate(workload.rounds)}
    x = {name: each.x for name, each in named.items()}
    out = {name: each.out for name, each in named.items()}
    comm = bench.comm
    loop = workload.contender("mpi4py", CALLS["allreduce"][1], lambda _: {"comm": bench.mpi})
    yield [
        Contender("mpicoll", lambda: comm.allreduce(x, out=out), workload.verify, workload.prepare),
        dataclasses.replace(loop, calls=1),
    ]


def _memory(bench: Bench, nbytes: int) -> _Contest:
    bench.need_memory(3 * nbytes)
    workload = Workload(bench, "allreduce", nbytes)

    def on_new_communicator(x: Array, out: Array) -> None:
        """So that its shared buffers count too."""
        with mpicoll.init(bench.mpi) as comm:
            comm.allreduce(x, out=out)

    yield [
        workload.contender("mpicoll", "call(x, out)", lambda _: {"call": on_new_communicator}),
        workload.contender("mpi4py", CALLS["allreduce"][1], lambda _: {"comm": bench.mpi}),
    ]
