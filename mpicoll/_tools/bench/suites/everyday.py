"""Short calls as programs spell them, each beside the mpi4py that a careful user would write."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import mpicoll
from mpicoll._tools.bench import Bench, Case, Contender, Skip, batch
from mpicoll._tools.bench.workload import BATCH_CALLS

_ROWS = 16


class _Everyday(NamedTuple):
    """Expressions over the attributes of a ``_Program``."""

    ours: str
    theirs: str
    right: str
    #: Where mpi4py leaves the result, unless it returns it.
    written: str | None = None


_CALLS = {
    "allreduce": _Everyday("comm.allreduce(x, out=y)", "mpi.Allreduce(x, y)", "sum(xs)", "y"),
    "allreduce by a ufunc": _Everyday(
        "comm.allreduce(x, np.maximum, out=y)", "mpi.Allreduce(x, y, MPI.MAX)", "xs[-1]", "y"
    ),
    "broadcast": _Everyday("comm.broadcast(x, out=x)", "mpi.Bcast(x)", "xs[0]", "x"),
    "broadcast from a NumPy root": _Everyday(
        "comm.broadcast(x, root=np.int64(0), out=x)", "mpi.Bcast(x, np.int64(0))", "xs[0]", "x"
    ),
    "broadcast of a dict": _Everyday(
        "comm.broadcast(None if rank else fields)",
        "[mpi.Bcast(each) for each in fields.values()]",
        "{'x': xs[0], 'id': np.arange(len(x))}",
        "fields",
    ),
    "allgather on the last axis": _Everyday(
        "comm.allgather(x, axis=-1, out=whole)", "mpi.Allgather(x, whole)", "np.hstack(xs)", "whole"
    ),
    "allgather of columns": _Everyday(
        "comm.allgather(matrix, axis=1)", "join_columns()", "np.hstack(matrices)"
    ),
    "allgather of uneven pieces": _Everyday(
        "comm.allgather(x[rank:])",
        "join_uneven(x[rank:])",
        "np.hstack([each[r:] for r, each in enumerate(xs)])",
    ),
    "alltoall of columns": _Everyday(
        "comm.alltoall(matrix, split_axis=1)",
        "mpi.Alltoall(np.concatenate(np.split(matrix, size, 1)), y)",
        "np.vstack([np.hsplit(each, size)[rank] for each in matrices])",
        "y.reshape(-1, 4)",
    ),
    "alltoall of a dict": _Everyday(
        "comm.alltoall(fields)",
        "exchange_fields()",
        "{'x': np.hstack([np.split(each, size)[rank] for each in xs]),"
        " 'id': np.tile(np.split(fields['id'], size)[rank], size)}",
    ),
    "sendrecv": _Everyday(
        "comm.sendrecv(x, right, left, out=y)",
        "mpi.Sendrecv(x, right, 0, y, left)",
        "xs[left]",
        "y",
    ),
    "started allreduce": _Everyday(
        "comm.start.allreduce(x, out=y).wait()", "mpi.Iallreduce(x, y).Wait()", "sum(xs)", "y"
    ),
    "started barrier": _Everyday(
        "comm.start.barrier().wait()", "mpi.Ibarrier().Wait()", "None", "None"
    ),
    "started send and recv": _Everyday(
        "mpicoll.wait_all([comm.start.recv(left, out=y), comm.start.send(x, right)])[0]",
        "MPI.Request.Waitall([mpi.Irecv(y, left), mpi.Isend(x, right)])",
        "xs[left]",
        "y",
    ),
    "started halo": _Everyday(
        "comm.start.exchange_halo(grid, layout).wait()", "exchange_rows()", "filled_grid()"
    ),
    "halo with a list of widths": _Everyday(
        "comm.exchange_halo(grid, layout, [1, 1])", "exchange_rows()", "filled_grid()"
    ),
    "broadcast_object": _Everyday("comm.broadcast_object(note)", "mpi.bcast(note)", "notes[0]"),
    "allgather_object": _Everyday("comm.allgather_object(note)", "mpi.allgather(note)", "notes"),
    "gather_object": _Everyday(
        "comm.gather_object(note)", "mpi.gather(note)", "None if rank else notes"
    ),
    "object round a ring": _Everyday(
        "pass_on(comm.send_object, comm.recv_object)", "pass_on(mpi.send, recv)", "notes[left]"
    ),
    "split and close": _Everyday("comm.split(0).close()", "mpi.Split(0).Free()", "None"),
}


def cases(bench: Bench) -> Iterator[Case]:
    if bench.size == 1:
        raise Skip("it needs two ranks")
    for name, call in _CALLS.items():
        yield Case(name, 0, partial(_contest, bench, call))


def _contest(bench: Bench, call: _Everyday) -> Iterator[Sequence[Contender]]:
    from mpi4py import MPI

    program = _Program(bench)

    def scope() -> dict[str, Any]:
        own = {name: getattr(program, name) for name in dir(program) if name[0] != "_"}
        return {"np": np, "MPI": MPI, "mpicoll": mpicoll, **own}

    def contender(name: str, expression: str, written: str | None) -> Contender:
        def verify(results: list[Any]) -> bool:
            names = scope()
            return _equal(eval(written, names) if written else results[-1], eval(call.right, names))

        run = batch(expression, [{}] * BATCH_CALLS, scope())
        return Contender(name, run, verify, program.prepare, BATCH_CALLS)

    yield [contender("mpicoll", call.ours, None), contender("mpi4py", call.theirs, call.written)]


def _equal(found: Any, right: Any) -> bool:
    if isinstance(right, dict):
        return found.keys() == right.keys() and all(_equal(found[k], right[k]) for k in right)
    return bool(np.array_equal(found, right) if isinstance(right, np.ndarray) else found == right)


class _Program:
    """One rank's variables, and the steps that take several statements in mpi4py."""

    def __init__(self, bench: Bench) -> None:
        from mpi4py import MPI

        self.comm, self.mpi, self.rank, self.size = bench.comm, bench.mpi, bench.rank, bench.size
        self.left, self.right = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self.x, self.y = np.empty(64 * self.size), np.empty(64 * self.size)
        self.whole, self.matrix = np.empty(self.x.size * self.size), self.x.reshape(_ROWS, -1)
        self.fields: dict[str, Any] = {"x": self.x, "id": np.arange(self.x.size)}
        self.note: dict[str, Any] = {}
        self.layout = mpicoll.Layout((_ROWS * self.size, 32), (self.size, 1))
        self.grid = np.empty((_ROWS + 2, 34))
        self._up = self.rank - 1 if self.rank else MPI.PROC_NULL
        self._down = self.right or MPI.PROC_NULL
        self._wait_all = MPI.Request.Waitall

    def prepare(self, span: int) -> None:
        ranks = range(self.size)
        self.xs = [np.arange(self.x.size) + 1000.0 * rank + span for rank in ranks]
        self.matrices = [each.reshape(_ROWS, -1) for each in self.xs]
        self.notes = [{"step": span + rank, "dt": 0.5, "name": "run"} for rank in ranks]
        self.x[:] = self.xs[self.rank]
        self.note.update(self.notes[self.rank])
        self.grid[:] = 0
        self.grid[1:-1, 1:-1] = self.x[0]

    def filled_grid(self) -> Any:
        column = np.pad(np.repeat([each[0] for each in self.xs], _ROWS), 1)
        return np.outer(column[self.rank * _ROWS :][: _ROWS + 2], np.pad(np.ones(32), 1))

    def join_columns(self) -> Any:
        self.mpi.Allgather(self.matrix, self.whole)
        return np.concatenate(self.whole.reshape(self.size, _ROWS, -1), 1)

    def join_uneven(self, piece: Any) -> Any:
        counts = self.mpi.allgather(len(piece))
        self.mpi.Allgatherv(piece, [joined := np.empty(sum(counts)), counts])
        return joined

    def exchange_fields(self) -> dict[str, Any]:
        arrived = {}
        for name, value in self.fields.items():
            arrived[name] = np.empty_like(value)
            self.mpi.Alltoall(value, arrived[name])
        return arrived

    def exchange_rows(self) -> Any:
        mpi, grid, up, down = self.mpi, self.grid, self._up, self._down
        receives = [mpi.Irecv(grid[0], up), mpi.Irecv(grid[-1], down)]
        self._wait_all([*receives, mpi.Isend(grid[1], up), mpi.Isend(grid[-2], down)])
        return grid

    def recv(self, source: int) -> Any:
        return self.mpi.recv(source=source)

    def pass_on(self, send: Callable[[Any, int], None], recv: Callable[[int], Any]) -> Any:
        if not self.rank:
            send(self.note, self.right)
        arrived = recv(self.left)
        if self.rank:
            send(self.note, self.right)
        return arrived
