"""The less travelled calls and inputs, small and large, each beside what a user would write.

Each contender's result is checked against the other's, on inputs that are new in every span.
"""

import io
import signal
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import mpicoll
from mpicoll._tools.bench import Bench, Case, Contender, Skip
from mpicoll._tools.bench.workload import BATCH_CALLS

_SHORT, _LONG = 100, 1_000_000


class _Work(NamedTuple):
    """Source text. ``inputs`` is run before each span, with ``n`` set to one of ``lengths``.

    ``numbers(*shape)`` is an array of whole numbers, so that sums do not depend on their order.
    """

    ours: str
    theirs: str
    inputs: str = ""
    lengths: Sequence[int] = (1,)


_BOTH = (_SHORT, _LONG)
_VECTOR = "x = numbers(n)"
_ROWS = "layout = Layout((n // 50 * size, 50), (size, 1)); x = numbers(n // 50, 50)"
_HOLDER = "note = {'step': span, 'u': numbers(n)}"
_GRID = "layout = Layout((64 * n, 96), (n, 4)); at = span % (4 * n)"
_CELLS = "layout = Layout((4096, 960), (8, 4)); cells = rng.integers(960, size=(n, 2))"
_TILES = "pieces = [((i // 20 * n, i % 20 * n), numbers(n, n)) for i in range(400)]"

_COLLECTIVE = {
    "exact_sum(axis=0), 300 columns": _Work(
        "comm.exact_sum(x, 0)", "comm.allreduce(x.sum(0))", "x = numbers(n, 300)", (10, 2000)
    ),
    "exact_sum(axis=0), 10 rows": _Work(
        "comm.exact_sum(x, 0)", "comm.allreduce(x.sum(0))", "x = numbers(10, n)", (3, 50_000)
    ),
    "exact_sum(axis=1), 10 rows": _Work(
        "comm.exact_sum(x, 1)", "comm.allreduce(x.sum(1))", "x = numbers(10, n)", (50_000,)
    ),
    "exact_dot(axis=0), 30 columns": _Work(
        "comm.exact_dot(x, x, 0)",
        "comm.allreduce(np.einsum('ij,ij->j', x, x))",
        "x = numbers(n, 30)",
        (10, 20_000),
    ),
    "exact_vdot": _Work(
        "comm.exact_vdot(x, x)", "comm.allreduce(np.vdot(x, x))", "x = numbers(n) + 1j", _BOTH
    ),
    "allreduce of a large int": _Work("comm.allreduce(k)", "mpi.allreduce(k)", "k = 2**61 + span"),
    "allreduce of an int and a float": _Work(
        "comm.allreduce(k)", "mpi.allreduce(k)", "k = span + 0.5 if rank else 0"
    ),
    "allreduce by a function": _Work(
        "comm.allreduce(x, add)", "mpi.allreduce(x, add)", _VECTOR, _BOTH
    ),
    "exclusive scan of an int": _Work("comm.scan(span, exclusive=True)", "mpi.exscan(span) or 0"),
    "allgather with an np.array([])": _Work(
        "comm.allgather(x)",
        "np.concatenate([each for each in mpi.allgather(x) if each.size])",
        "x = np.arange(3 * n).reshape(n, 3) + span if rank else np.array([])",
        (10, 100_000),
    ),
    "argmin": _Work(
        "tuple(comm.argmin(x))",
        "min(mpi.allgather((float(x[at := int(x.argmin())]), rank, at)))",
        _VECTOR,
        _BOTH,
    ),
    "sort": _Work(
        "comm.sort(x)",
        "np.sort(gathered(x))[rank * n : (rank + 1) * n]",
        "x = rng.normal(size=n)",
        (250, 10_000, _LONG),
    ),
    "split and close": _Work("comm.split(0).close()", "mpi.Split(0).Free()"),
    "broadcast_object": _Work(
        "comm.broadcast_object(note)", "pkl5.bcast(note)", _HOLDER, (_SHORT, 2**21)
    ),
    "allgather_object": _Work(
        "comm.allgather_object(note)", "pkl5.allgather(note)", _HOLDER, (_SHORT, 2**21)
    ),
    "gather_object": _Work(
        "comm.gather_object(note)", "pkl5.gather(note)", _HOLDER, (_SHORT, 2**21)
    ),
    "scatter_object": _Work(
        "comm.scatter_object([note] * size)",
        "pkl5.scatter([note] * size)",
        _HOLDER,
        (_SHORT, 2**21),
    ),
    "alltoall_object": _Work(
        "comm.alltoall_object([note] * size)",
        "pkl5.alltoall([note] * size)",
        _HOLDER,
        (_SHORT, 2**21),
    ),
    "send_object": _Work(
        "comm.recv_object(0) if rank == 1 else comm.send_object(note, None if rank else 1)",
        "pkl5.recv(None, 0) if rank == 1 else None if rank else pkl5.send(note, 1)",
        _HOLDER,
        (_SHORT, 2**21),
    ),
    "send, probe and recv": _Work(
        "comm.recv(comm.probe().source) if rank == 1 else comm.send(x, None if rank else 1)",
        "probed() if rank == 1 else None if rank else mpi.Send(x, 1)",
        _VECTOR,
        _BOTH,
    ),
    "probe of nothing": _Work("comm.probe(timeout=0)", "mpi.Iprobe() or None"),
    "distribute": _Work(
        "comm.distribute(whole, layout)",
        "mpi.Scatter(whole, block := np.empty_like(x)) or block",
        f"{_ROWS}; whole = None if rank else numbers(*layout.shape)",
        _BOTH,
    ),
    "assemble": _Work("comm.assemble(x, layout)", "gathered(x)", _ROWS, _BOTH),
    "assemble of a column": _Work(
        "comm.assemble(x, layout, index=(slice(None), 7))",
        "gathered(x[:, 7].copy())",
        _ROWS,
        _BOTH,
    ),
    "reduce_axes": _Work("comm.reduce_axes(x, layout, 0)", "summed(x.sum(0))", _ROWS, _BOTH),
    "share": _Work("comm.share(x)", "mpi.bcast(x)", _VECTOR, _BOTH),
    "shared_empty": _Work("comm.shared_empty(n).fill(1)", "np.empty(n).fill(1)", "", _BOTH),
    "guard": _Work("guarded()", "mpi.allreduce(False) or None"),
    "watch_signal": _Work("watch.requested()", "bool(mpi.allreduce(False))"),
    "print on all ranks": _Work(
        "comm.print(span, rank=None, file=(log := StringIO())) or log.getvalue()",
        "print(*mpi.gather(f'{span}\\n') or '', sep='', end='', file=(log := StringIO()))"
        " or log.getvalue()",
    ),
}

_LOCAL = {
    "Layout": _Work(
        "Layout((10 * n + span,), (n,)).local_shape(1)",
        "np.array_split(np.empty(10 * n + span, bool), n)[1].shape",
        lengths=(4, 10_000),
    ),
    "Layout.from_boxes": _Work(
        "Layout.from_boxes(5 * n, boxes).size",
        "int(np.concatenate([np.arange(5 * n)[box] for box in boxes]).size / 5)",
        "boxes = [(slice(5 * i, 5 * i + 5),) for i in range(n)]",
        (4, 1000),
    ),
    "Layout.balanced": _Work(
        "Layout.balanced((512,) * 3, n).grid", "tuple(MPI.Compute_dims(n, 3))", "", (8, 4096)
    ),
    "layout.staggered": _Work(
        "layout.staggered(0).shape", "Layout((64 * n + 1, 96), (n, 4)).shape", _GRID, (2, 900)
    ),
    "layout.slices": _Work(
        "layout.slices(at)",
        "tuple(slice(i * step, (i + 1) * step) for i, step in zip(divmod(at, 4), (64, 24)))",
        _GRID,
        (2, 900),
    ),
    "layout.local_shape": _Work(
        "layout.local_shape(at)",
        "tuple(a // b + (i < a % b) for a, b, i in zip((64 * n, 96), (n, 4), divmod(at, 4)))",
        _GRID,
        (2, 900),
    ),
    "layout.coords": _Work("layout.coords(at)", "np.unravel_index(at, (n, 4))", _GRID, (2, 900)),
    "layout.neighbor": _Work(
        "layout.neighbor(at, (1, -1), True)",
        "np.ravel_multi_index(np.add(np.unravel_index(at, (n, 4)), (1, -1)), (n, 4), 'wrap')",
        _GRID,
        (2, 900),
    ),
    "layout.owner": _Work(
        "layout.owner(cells)", "cells[:, 0] // 512 * 4 + cells[:, 1] // 240", _CELLS, _BOTH
    ),
    "strided.copy": _Work(
        "strided.copy(y, x[::2]) or y",
        "np.copyto(z, x[::2]) or z",
        "x = numbers(2 * n); y, z = numbers(2, n)",
        _BOTH,
    ),
    "strided.split": _Work(
        "strided.split(x, n)", "np.array_split(x, n)", "x = numbers(5000)", (4, 1000)
    ),
    "strided.concatenate of short parts": _Work(
        "strided.concatenate(parts)",
        "np.concatenate(parts)",
        "parts = list(numbers(n, 5, 3))",
        (4, 2000),
    ),
    "strided.assemble of 400 pieces": _Work(
        "strided.assemble(pieces, (20 * n, 20 * n))", "tiled(pieces, 20 * n)", _TILES, (4, 64)
    ),
}


def cases(bench: Bench) -> Iterator[Case]:
    if bench.size == 1:
        raise Skip("it needs two ranks")
    for name, work in (_COLLECTIVE | _LOCAL).items():
        for n in work.lengths[: 1 if bench.quick else None]:
            title = name if n == 1 else f"{name}, n={n}"
            yield Case(title, 0, partial(_contest, bench, work, n), solo=name in _LOCAL)


def _contest(bench: Bench, work: _Work, n: int) -> Iterator[Sequence[Contender]]:
    with bench.comm.watch_signal(signal.SIGUSR2) as watch:
        names = {"n": n, "watch": watch, **_program(bench)}
        inputs, calls = compile(work.inputs, "<inputs>", "exec"), BATCH_CALLS if n < 1000 else 1

        def prepare(span: int) -> None:
            rng = np.random.default_rng([span, bench.rank])
            names.update(span=span, rng=rng, numbers=lambda *n: np.floor(rng.random(n) * 1000))
            exec(inputs, names)

        def contender(name: str, code: str, other: str) -> Contender:
            call = eval(f"lambda: [{code} for _ in range({calls})]", names)
            check = eval(f"lambda: {other}", names)
            return Contender(name, call, lambda found: _equal(found[-1], check()), prepare, calls)

        yield [
            contender("mpicoll", work.ours, work.theirs),
            contender("by hand", work.theirs, work.ours),
        ]


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return bool(np.array_equal(a, b))


def _program(bench: Bench) -> dict[str, Any]:
    """The names that the source text may use."""
    from mpi4py import MPI
    from mpi4py.util import pkl5

    comm, mpi = bench.comm, bench.mpi

    def add(a: Any, b: Any) -> Any:
        return a + b

    def gathered(x: Any) -> Any:
        mpi.Allgather(x, whole := np.empty((bench.size * len(x), *x.shape[1:])))
        return whole

    def summed(x: Any) -> Any:
        mpi.Allreduce(MPI.IN_PLACE, x)
        return x

    def probed() -> Any:
        mpi.Probe(status=(status := MPI.Status()))
        mpi.Recv(x := np.empty(status.Get_count(MPI.DOUBLE)), status.source)
        return x

    def guarded() -> None:
        with comm.guard():
            pass

    def tiled(pieces: list[tuple[tuple[int, int], Any]], side: int) -> Any:
        whole = np.empty((side, side))
        for (row, column), x in pieces:
            whole[row : row + x.shape[0], column : column + x.shape[1]] = x
        return whole

    steps = add, gathered, summed, probed, guarded, tiled, mpicoll.Layout, io.StringIO
    modules = {"np": np, "MPI": MPI, "strided": mpicoll.strided, "pkl5": pkl5.Intracomm(mpi)}
    ranks = {"comm": comm, "mpi": mpi, "rank": bench.rank, "size": bench.size}
    return {step.__name__: step for step in steps} | modules | ranks
