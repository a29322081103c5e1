"""Exact sums beside NumPy's rounded ones and ``math.fsum``, each with an allreduce to finish."""

import contextlib
import importlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._tools.bench import Bench, Case, Contender, KiB, MiB, Skip


def cases(bench: Bench) -> Iterator[Case]:
    for nbytes in bench.sizes(8 * KiB, 64 * MiB, quick=[64 * KiB]):
        yield Case("exact_sum", nbytes, partial(_sum, bench, nbytes, wide=False))
        yield Case("exact_dot", nbytes, partial(_dot, bench, nbytes))
    for nbytes in bench.sizes(8 * MiB, quick=[8 * KiB]):
        yield Case("exact_sum, whole range", nbytes, partial(_sum, bench, nbytes, wide=True))


class _Terms:
    """Values that cancel in pairs but for the first, so that the exact sum is known."""

    def __init__(self, bench: Bench, nbytes: int, *, wide: bool = False) -> None:
        if nbytes < 16:
            raise Skip("it needs at least two float64")
        self.ranks, self.total = bench.size, 0.0
        rng = np.random.default_rng(bench.rank)
        x, y = rng.normal(size=(2, nbytes // 16))
        if wide:
            x = np.ldexp(x, rng.integers(-1074, 1000, x.size))  # fsum raises on overflow
        x[0], y[0] = 0, 1
        self.x: NDArray[Any] = np.concatenate([x, -x])
        self.y: NDArray[Any] = np.concatenate([y, y])

    def prepare(self, span: int) -> None:
        self.x[0] = span
        self.total = span * self.ranks

    def is_exact(self, result: float) -> bool:
        return result == self.total

    def is_close(self, result: float) -> bool:
        return abs(result - self.total) < 1e-3


def _sum(bench: Bench, nbytes: int, *, wide: bool) -> Iterator[list[Contender]]:
    comm, terms = bench.comm, _Terms(bench, nbytes, wide=wide)
    x = terms.x
    ours = Contender("mpicoll", lambda: comm.exact_sum(x), terms.is_exact, terms.prepare)
    if wide:
        # fsum is faster on a memoryview than on an array, which would give it NumPy scalars.
        peer = Contender(
            "math.fsum", lambda: comm.allreduce(math.fsum(x.data)), terms.is_exact, terms.prepare
        )
    else:
        peer = Contender("np.sum", lambda: comm.allreduce(x.sum()), terms.is_close, terms.prepare)
    yield [ours, peer]


def _dot(bench: Bench, nbytes: int) -> Iterator[list[Contender]]:
    comm, terms = bench.comm, _Terms(bench, nbytes)
    x, y = terms.x, terms.y
    with contextlib.ExitStack() as stack:
        name = "np.dot, one thread"
        try:
            stack.enter_context(importlib.import_module("threadpoolctl").threadpool_limits(1))
        except ImportError:
            name = "np.dot"  # with as many threads as OMP_NUM_THREADS allows
        yield [
            Contender("mpicoll", lambda: comm.exact_dot(x, y), terms.is_exact, terms.prepare),
            Contender(name, lambda: comm.allreduce(np.dot(x, y)), terms.is_close, terms.prepare),
        ]
