"""Ops beyond names and ufuncs, and exact sums along an axis."""

import functools
import itertools
import math

import numpy as np
import pytest
from calls import blamed, refused, twice
from mpi4py import MPI
from samples import assert_same, samples

import mpicoll

pytestmark = pytest.mark.transports("mpi", "shm", "cyclic")


@pytest.mark.parametrize("length", [3, 40_000])
def test_an_op_for_each_key(comm, length):
    ops = {"a": "sum", "b": "min", "c": "mean", "d": np.subtract, "e": MPI.MAX}
    xs = {key: samples(comm, length, seed=seed) for seed, key in enumerate(ops)}
    found = twice(comm, "allreduce", {key: xs[key][comm.rank] for key in ops}, ops)
    for key, ufunc in zip(ops, [np.add, np.minimum, np.add, np.subtract, np.maximum], strict=True):
        expected = functools.reduce(ufunc, xs[key]) / (comm.size if key == "c" else 1)
        assert_same(found[key], expected)


def test_ops_for_the_keys_of_scalars(comm):
    x, ops = (
        {"energy": 1 if comm.rank else 0.5, "dt": comm.rank + 1.0},
        {"energy": "sum", "dt": "min"},
    )
    assert comm.allreduce(x, ops) == {"energy": comm.size - 0.5, "dt": 1.0}
    with refused(comm, ValueError, match="but op has"):
        comm.allreduce(x, {"energy": "sum"})
    if comm.size > 1:
        with refused(comm, mpicoll.MismatchError, match="op"):
            comm.allreduce(x, ops | {"dt": "max"} if comm.rank else ops)


@pytest.mark.mpi(min_size=2)
def test_scalars_whose_types_are_crossed_between_keys(comm):
    found = comm.allreduce({"a": 1, "b": 0.5} if comm.rank else {"a": 0.5, "b": 1})
    assert found == {"a": comm.size - 0.5, "b": 0.5 * comm.size + 0.5}


@pytest.mark.parametrize(
    "name",
    [
        "SUM",
        "PROD",
        "MIN",
        "MAX",
        "BAND",
        "BOR",
        "BXOR",
        "LAND",
        "LOR",
        "LXOR",
        "MINLOC",
        "MAXLOC",
    ],
)
def test_the_ops_of_mpi4py_mean_what_they_do_in_mpi(comm, meet, name):
    op, x = (
        getattr(MPI, name),
        np.random.default_rng(comm.rank).integers(3, size=(9, 2), dtype="i4"),
    )
    expected, kind = np.empty_like(x), MPI.TWOINT if "LOC" in name else MPI.INT
    meet()
    MPI.COMM_WORLD.Allreduce([x, kind], [expected, kind], op)
    assert_same(comm.allreduce(x, op), expected)
    if "LOC" in name:
        assert_same(comm.allreduce(x.view("i4,i4"), op), expected.view("i4,i4"))
    elif name[0] == "L":
        assert comm.allreduce(bool(x[0, 0]), op) is bool(expected[0, 0])


@pytest.mark.any_size
def test_a_function_gets_whole_arrays_in_rank_order(comm):
    def product(left, right):
        left[...] = left @ right  # It may write to what it gets.
        return left

    xs, last = samples(comm, (5, 2, 2), "i8"), comm.size - 1
    prefixes, x = list(itertools.accumulate(xs, np.matmul)), xs[comm.rank].copy()
    assert_same(comm.allreduce(x, product), prefixes[-1])
    assert_same(comm.start.scan(x, product).wait(), prefixes[comm.rank])
    assert_same(comm.reduce_scatter(x, product), np.array_split(prefixes[-1], comm.size)[comm.rank])
    out = {"m": np.zeros_like(x), "n": np.zeros(1, int)}
    found = comm.reduce(
        {"m": x, "n": np.ones(1, int)}, {"m": product, "n": "sum"}, root=last, out=out
    )
    assert found is (out if comm.rank == last else None)
    assert_same(out["m"], prefixes[-1] * (comm.rank == last))
    assert_same(x, xs[comm.rank])
    assert comm.allreduce(comm.rank, lambda a, b: a + b) == sum(range(comm.size))


@pytest.mark.mpi(min_size=2)
def test_a_function_that_fails_or_differs(comm):
    out = np.zeros(3)
    for kind, function in (ZeroDivisionError, lambda a, b: 1 // 0), (ValueError, lambda a, b: None):
        with refused(comm, (kind, mpicoll.PeerError)):
            comm.allreduce(np.ones(3), function, out=out)
    with refused(comm, mpicoll.MismatchError, match="op"):
        comm.allreduce(np.ones(3), max if comm.rank else min, out=out)
    with refused(comm, mpicoll.MismatchError, match="shape"):
        comm.allreduce(np.ones(1 + comm.rank), max)
    assert not out.any()


@pytest.mark.parametrize("length", [4, 30_000])
@pytest.mark.parametrize("dtype", ["M8[ns]", "m8[s]"])
def test_times(comm, dtype, length):
    xs = samples(comm, length, dtype)
    xs[-1][0] = "NaT"
    assert_same(comm.allreduce(xs[comm.rank], "min"), np.min(xs, axis=0))
    assert_same(comm.scan(xs[comm.rank], "max"), np.max(xs[: comm.rank + 1], axis=0))
    assert comm.allreduce(xs[comm.rank][1], "max") == np.max(xs, axis=0)[1]
    with refused(comm, TypeError, match="min and max"):
        comm.allreduce(xs[comm.rank], "prod")


def test_exact_sums_along_an_axis(comm):
    random = np.random.default_rng(0)
    whole = np.ldexp(random.normal(size=(3, 7, 400)), random.integers(-200, 200, (3, 7, 400)))
    x = np.array_split(whole, comm.size, 1)[comm.rank]
    expected = np.apply_along_axis(math.fsum, 1, whole)
    assert_same(comm.exact_sum(x, axis=-2), expected)
    assert_same(comm.exact_dot(x[0], np.full(x[0].shape, 2), 0), 2 * expected[0])
    assert_same(comm.exact_vdot(1j * x[0], np.ones(x[0].shape), 0), -1j * expected[0])
    with blamed(comm, 0, match="one shape"):
        comm.exact_dot(x, x if comm.rank else x[1:], 1)
    if comm.size > 1:
        with refused(comm, mpicoll.MismatchError, match="shape off the axis"):
            comm.exact_sum(np.ones((2, 1 + comm.rank)), 0)
