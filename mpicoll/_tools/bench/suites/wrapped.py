"""mpi4py's own calls on a wrapped communicator, as under ``mpicoll run``, beside a plain one."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import mpicoll
from mpicoll._launch.library import load_mpi
from mpicoll._tools.bench import Bench, Case, Contender, KiB, MiB, Skip, batch
from mpicoll._tools.bench.suites.collectives import CALLS
from mpicoll._tools.bench.workload import BATCH_CALLS, Round, Workload

SIZES = (8, KiB, 64 * KiB, MiB, 16 * MiB)

#: By the name of the case, its workload and what is timed.
BUFFERS = {
    **{call.removeprefix("comm.").partition("(")[0]: (n, call) for n, (_, call) in CALLS.items()},
    "Allgatherv": ("allgather", "comm.Allgatherv(x, [out, counts])"),
    "Gatherv": ("gather", "comm.Gatherv(x, [out, counts], root)"),
    "Scatterv": ("scatter", "comm.Scatterv([x, counts], out, root)"),
    "Alltoallv": ("alltoall", "comm.Alltoallv([x, counts], [out, counts])"),
    "Reduce_scatter": ("reduce_scatter", "comm.Reduce_scatter(x, out, counts)"),
    "Iallreduce": ("allreduce", "comm.Iallreduce(x, out).Wait()"),
    "Ibcast": ("broadcast", "comm.Ibcast(out, root).Wait()"),
    "Iallgather": ("allgather", "comm.Iallgather(x, out).Wait()"),
    "Ialltoall": ("alltoall", "comm.Ialltoall(x, out).Wait()"),
}
#: What is timed, and its result from the ranks' floats ``xs``.
OBJECTS: dict[str, tuple[str, Callable[[list[float], int, int], Any]]] = {
    "allreduce Python float": ("comm.allreduce(x)", lambda xs, rank, root: sum(xs)),
    "reduce Python float": (
        "comm.reduce(x, root=root)",
        lambda xs, rank, root: sum(xs) if rank == root else None,
    ),
    "scan Python float": ("comm.scan(x)", lambda xs, rank, root: sum(xs[: rank + 1])),
    "bcast": ("comm.bcast(x, root)", lambda xs, rank, root: xs[root]),
    "gather": ("comm.gather(x, root)", lambda xs, rank, root: xs if rank == root else None),
    "scatter": ("comm.scatter([x] * size, root)", lambda xs, rank, root: xs[root]),
    "allgather": ("comm.allgather(x)", lambda xs, rank, root: xs),
    "alltoall": ("comm.alltoall([x] * size)", lambda xs, rank, root: xs),
    "Barrier": ("comm.Barrier()", lambda xs, rank, root: None),
    "Split_type, Barrier, Free": (
        "((node := comm.Split_type(shared)).Barrier(), node.Free())[0]",
        lambda xs, rank, root: None,
    ),
}
#: What follows each step of uneven work, and whether it has given the right result.
UNEVEN = {
    "Bcast": "(x.fill(step * (not rank)), comm.Bcast(x), x[0] == step)[2]",
    "Reduce": "(x.fill(step), comm.Reduce(x, y), rank or y[0] == step * size)[2]",
    "gather": "comm.gather(step) in (None, [step] * size)",
}
_STEPS, _MEAN_WORK = 400, 50e-6  # Seconds.

_Contest = Iterator[Sequence[Contender]]


def cases(bench: Bench) -> Iterator[Case]:
    for name in BUFFERS:
        for nbytes in bench.sizes(*SIZES, quick=[8, 64 * KiB] if name == "Allreduce" else [KiB]):
            yield Case(name, nbytes, partial(_buffers, bench, name, nbytes))
    for name in OBJECTS:
        yield Case(name, 8, partial(_objects, bench, name))
    for name in UNEVEN:
        yield Case(f"uneven work and {name}", 8, partial(_uneven, bench, name))
    for nbytes in bench.sizes(8, 64 * KiB, quick=[8]):
        yield Case("Send and Recv", nbytes, partial(_ping_pong, bench, nbytes))


@contextlib.contextmanager
def _both(bench: Bench, backwards: bool = False) -> Iterator[dict[str, Any]]:
    key = bench.size - bench.rank if backwards else bench.rank
    plain: Any = bench.mpi.Split(0, key)
    comms = {"mpicoll": mpicoll.wrap(plain.Dup()), "mpi4py": plain}
    yield comms
    for comm in comms.values():
        comm.Free()


def _buffers(bench: Bench, name: str, nbytes: int) -> _Contest:
    bench.need_memory(3 * nbytes)
    work, expression = BUFFERS[name]
    workload = Workload(bench, work, nbytes)
    shared = {
        "left": (bench.rank - 1) % bench.size,
        "right": (bench.rank + 1) % bench.size,
        "counts": [max(1, nbytes // 8 // bench.size)] * bench.size,
    }

    def names(who: str, each: Round) -> dict[str, object]:
        return {"comm": (backwards if each.backwards else forwards)[who], **shared}

    with _both(bench) as forwards, _both(bench, backwards=True) as backwards:
        yield [workload.contender(who, expression, partial(names, who)) for who in forwards]


def _objects(bench: Bench, name: str) -> _Contest:
    expression, result = OBJECTS[name]
    roots = [index % bench.size for index in range(BATCH_CALLS)]
    inputs = [[float(index + rank) for rank in range(bench.size)] for index in range(BATCH_CALLS)]
    expected = [result(xs, bench.rank, root) for xs, root in zip(inputs, roots, strict=True)]

    def contender(who: str, comm: Any) -> Contender:
        rounds = [
            {"comm": comm, "x": xs[bench.rank], "root": root, "size": bench.size}
            for xs, root in zip(inputs, roots, strict=True)
        ]
        call = batch(expression, rounds, {"shared": load_mpi().COMM_TYPE_SHARED})
        return Contender(who, call, expected.__eq__, calls=BATCH_CALLS)

    with _both(bench) as comms:
        yield [contender(*each) for each in comms.items()]


def _uneven(bench: Bench, name: str) -> _Contest:
    """Each rank works for a random time in each step, so one that may go on makes up for others."""
    seconds = np.random.default_rng(bench.rank).uniform(0, 2 * _MEAN_WORK, _STEPS)
    rounds = [{"step": step, "seconds": each} for step, each in enumerate(seconds.tolist())]
    x, y = np.empty((2, 1))

    def work(seconds: float) -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            pass

    def contender(who: str, comm: Any) -> Contender:
        names = {"comm": comm, "work": work, "x": x, "y": y, "rank": bench.rank, "size": bench.size}
        call = batch(f"work(seconds) or {UNEVEN[name]}", rounds, names)
        return Contender(who, call, all, calls=_STEPS)

    with _both(bench) as comms:
        yield [contender(*each) for each in comms.items()]


def _ping_pong(bench: Bench, nbytes: int) -> _Contest:
    """The time is that of one way."""
    if bench.size % 2:
        raise Skip("it needs pairs of ranks")
    x, out = np.empty((2, max(1, nbytes // 8)))
    calls = ["comm.Send(x, peer)", "comm.Recv(out, peer)"][:: 1 - bench.rank % 2 * 2]

    def contender(who: str, comm: Any) -> Contender:
        rounds = [{"comm": comm, "x": x, "out": out, "peer": bench.rank ^ 1}] * BATCH_CALLS
        call = batch(f"({', '.join(calls)})", rounds)
        return Contender(who, call, lambda _: (out == x).all(), x.fill, 2 * BATCH_CALLS)

    with _both(bench) as comms:
        yield [contender(*each) for each in comms.items()]
