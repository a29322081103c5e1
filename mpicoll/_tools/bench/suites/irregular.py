"""route, ghosts and sort, beside what a user would write with NumPy and mpi4py, and PETSc's SF.

The size of a case is that of the float64 that one rank routes, wants or sorts.
"""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._tools.bench import Bench, Case, Contender, Skip
from mpicoll._tools.bench.cases import batch
from mpicoll._tools.bench.memory import EXTRA_MEMORY

_Array = NDArray[Any]
_Contest = Iterator[list[Contender]]

_LEAVING = 0.15


def cases(bench: Bench) -> Iterator[Case]:
    for nbytes in bench.sizes(*(24 * 10**power for power in range(2, 7)), quick=[2400]):
        yield Case("route, rows of 3", nbytes, partial(_route, bench, nbytes // 24))
    for nbytes in bench.sizes(24 * 10**6, quick=[240_000]):
        setup = partial(_route, bench, nbytes // 24, once=True)
        yield Case("route, memory with the result", nbytes, setup, meter=EXTRA_MEMORY)
    for nbytes in bench.sizes(8 * 200, 8 * 10**5, quick=[1600]):
        yield Case("forward", nbytes, partial(_forward, bench, nbytes // 8))
        yield Case("reverse", nbytes, partial(_reverse, bench, nbytes // 8))
    for nbytes in bench.sizes(8 * 10**6, quick=[8000]):
        yield Case("ghosts by count", nbytes, partial(_planning, bench, nbytes // 8, False))
        yield Case("ghosts by ids", nbytes, partial(_planning, bench, nbytes // 8, True))
    for nbytes in bench.sizes(8 * (10**7 // bench.size), quick=[80_000]):
        yield Case("sort", nbytes, partial(_sort, bench, nbytes // 8))


def _repeats(rows: int) -> int:
    return min(max(20_000 // max(rows, 1), 1), 100)


def _repeated(
    name: str, code: str, names: dict[str, Any], count: int, *steps: Callable[[Any], object]
) -> Contender:
    """``steps`` verify the last result, and prepare."""
    verify, prepare = steps
    return Contender(
        name, batch(code, [names] * count), lambda all: verify(all[-1]), prepare, count
    )


def _route(bench: Bench, rows: int, once: bool = False) -> _Contest:
    def destinations(rank: int) -> _Array:
        leaves = np.random.default_rng(rank).random(rows) < _LEAVING
        return (rank + leaves) % bench.size

    def rows_of(rank: int) -> _Array:
        return np.arange(3.0 * rows).reshape(rows, 3) * (rank + 1)

    mpi, size, dest, own = bench.mpi, bench.size, destinations(bench.rank), rows_of(bench.rank)
    sources = sorted({(bench.rank - 1) % size, bench.rank})
    expected = np.concatenate([rows_of(r)[destinations(r) == bench.rank] for r in sources])
    x, shift = own.copy(), [0]

    def by_hand(x: _Array, dest: _Array) -> _Array:
        packed = x.take(np.argsort(dest, kind="stable"), axis=0)
        sent, got = 3 * np.bincount(dest, minlength=size), np.empty(size, np.int64)
        mpi.Alltoall(sent, got)
        out = np.empty((got.sum() // 3, 3))
        mpi.Alltoallv([packed, sent], [out, got])
        return out

    def prepare(span: int) -> None:
        shift[0] = span
        np.add(own, span, out=x)

    names = {"comm": bench.comm, "by_hand": by_hand, "x": x, "dest": dest}
    steps = (lambda found: np.array_equal(found, expected + shift[0])), prepare
    count = 1 if once else _repeats(rows)
    yield [
        _repeated("mpicoll", "comm.route(x, dest)", names, count, *steps),
        _repeated("argsort, Alltoallv", "by_hand(x, dest)", names, count, *steps),
    ]


class _Ring:
    """Each rank wants a tenth of the next one's rows, in rising order, as a mesh's would."""

    def __init__(self, bench: Bench, count: int) -> None:
        if not count:
            raise Skip("it needs at least one float64")
        self.owned, self.count, self.span = 10 * count, _repeats(count), 0
        self.rows = np.sort(np.random.default_rng(0).choice(self.owned, count, replace=False))
        self.owner, reader = (bench.rank + 1) % bench.size, (bench.rank - 1) % bench.size
        self.x, self.ghost = np.zeros(self.owned), np.zeros(count)
        self.names: dict[str, Any] = {
            "ghosts": bench.comm.ghosts(self.owned, self.owner * self.owned + self.rows),
            "mpi": bench.mpi,
            "np": np,
            "owner": self.owner,
            "reader": reader,
            "x": self.x,
            "ghost": self.ghost,
            "rows": self.rows,
            "buffer": np.zeros(count),
        }
        self._rank = bench.rank

    def contenders(self, ours: str, by_hand: str, petsc: str, verify: Any) -> _Contest:
        codes = {"mpicoll": ours, "Sendrecv": by_hand}
        if forest := self._star_forest():
            mpi = importlib.import_module("mpi4py.MPI")
            self.names |= {"sf": forest, "unit": mpi.DOUBLE, "copy": mpi.REPLACE, "add": mpi.SUM}
            codes["PETSc SF"] = petsc
        with self.names["ghosts"]:
            yield [
                _repeated(name, code, self.names, self.count, verify, self._prepare)
                for name, code in codes.items()
            ]
        if forest:
            forest.destroy()

    def _prepare(self, span: int) -> None:
        self.span = span
        self.x[self.rows], self.ghost[:] = self.rows + span + self._rank, span

    def _star_forest(self) -> Any:
        try:
            petsc = importlib.import_module("petsc4py.PETSc")
        except ImportError:
            return None
        # The command finalises MPI itself, which first deletes the attributes of COMM_SELF.
        own = importlib.import_module("mpi4py.MPI").COMM_SELF
        own.Set_attr(own.Create_keyval(delete_fn=lambda *_: petsc._finalize()), True)
        forest = petsc.SF().create(self.names["mpi"])
        remote = np.stack([np.full_like(self.rows, self.owner), self.rows], axis=1)
        forest.setGraph(self.owned, None, remote.astype(petsc.IntType))
        forest.setUp()
        return forest


def _forward(bench: Bench, count: int) -> _Contest:
    ring = _Ring(bench, count)
    yield from ring.contenders(
        "ghosts.forward(x, out=ghost)",
        "mpi.Sendrecv(x.take(rows), reader, 0, ghost, owner)",
        "(sf.bcastBegin(unit, x, ghost, copy), sf.bcastEnd(unit, x, ghost, copy))",
        lambda _: np.array_equal(ring.ghost, ring.rows + ring.span + ring.owner),
    )


def _reverse(bench: Bench, count: int) -> _Contest:
    ring = _Ring(bench, count)
    yield from ring.contenders(
        "ghosts.reverse(ghost, x)",
        "(mpi.Sendrecv(ghost, owner, 0, buffer, reader), np.add.at(x, rows, buffer))",
        "(sf.reduceBegin(unit, ghost, x, add), sf.reduceEnd(unit, ghost, x, add))",
        lambda _: np.array_equal(
            ring.x[ring.rows], ring.rows + (ring.count + 1) * ring.span + bench.rank
        ),
    )


def _planning(bench: Bench, count: int, by_ids: bool) -> _Contest:
    ids = (
        np.arange(count) * bench.size + bench.rank
        if by_ids
        else np.arange(count) + count * bench.rank
    )
    wanted = np.random.default_rng(bench.rank).integers(max(count, 1) * bench.size, size=count)
    yield [
        Contender(
            "mpicoll",
            lambda: bench.comm.ghosts(ids if by_ids else count, wanted),
            lambda ghosts: np.array_equal(ghosts.forward(ids), wanted),
        ),
        Contender(
            "np.unique", lambda: np.unique(wanted), lambda found: np.isin(wanted, found).all()
        ),
    ]


def _sort(bench: Bench, count: int) -> _Contest:
    bench.need_memory(8 * count * (5 * bench.size + 10))
    whole = np.random.default_rng(0).normal(size=count * bench.size)
    places, own = np.arange(float(len(whole))), slice(count * bench.rank, count * (bench.rank + 1))
    ordered = np.sort(whole)

    def serial() -> Any:
        if bench.rank:
            return None
        order = np.argsort(whole, kind="stable")
        return whole.take(order), places.take(order)

    def is_sorted(part: slice, found: Any) -> bool:
        return found is None or all(
            np.array_equal(keys, ordered[part]) for keys in (found[0], whole[found[1].astype(int)])
        )

    yield [
        Contender(
            "mpicoll", lambda: bench.comm.sort(whole[own], places[own]), partial(is_sorted, own)
        ),
        Contender("serial argsort", serial, partial(is_sorted, slice(None))),
    ]
