"""Python and NumPy scalars keep their kind, and Python's own arithmetic."""

import functools
import math
import operator

import numpy as np
import pytest
from calls import noted, refused
from samples import assert_same

import mpicoll

pytestmark = pytest.mark.transports("mpi", "shm", "cyclic")

OPS = {
    "sum": sum,
    "prod": math.prod,
    "min": min,
    "max": max,
    "mean": lambda values: sum(values) / len(values),
    "and": functools.partial(functools.reduce, operator.and_),
    "or": functools.partial(functools.reduce, operator.or_),
    "xor": functools.partial(functools.reduce, operator.xor),
}


def assert_is(actual, expected):
    assert (type(actual), actual) == (type(expected), expected)


@pytest.mark.parametrize(
    ("values", "ops"),
    [
        ([3, -14, 15, 92], list(OPS)),
        ([0.5, -1.25, 3.75, 2.0], ["sum", "prod", "min", "max", "mean"]),
        ([1 + 2j, 2 - 1j, 3 + 5j, 2j], ["sum", "prod", "mean"]),
        ([True, False, True, True], ["sum", "min", "max", "and", "or", "xor"]),
    ],
    ids=["int", "float", "complex", "bool"],
)
def test_python_scalars_reduce_as_in_python(comm, values, ops):
    values, last = values[: comm.size], comm.size - 1
    mine = values[comm.rank]
    for op in ops:
        with noted(op):
            total = OPS[op](values)
            result = comm.allreduce(mine, op)
            assert_is(comm.start.allreduce(mine, op=op).wait(), result)
            assert type(result) is type(total)
            assert result == (pytest.approx(total, rel=1e-15) if op == "mean" else total)
            assert_is(comm.reduce(mine, op, root=last), result if comm.rank == last else None)
            if op != "mean":
                assert_is(comm.scan(mine, op), OPS[op](values[: comm.rank + 1]))


def test_an_exclusive_scan_gives_offsets(comm):
    assert_is(comm.scan(10 + comm.rank, exclusive=True), sum(range(10, 10 + comm.rank)))
    assert_is(comm.scan(2.0, "prod", exclusive=True), 2.0**comm.rank)


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.float16, np.uint8, np.complex64])
def test_numpy_scalars_and_arrays_without_axes_keep_their_kind(comm, kind):
    total = kind(sum(range(comm.size + 1)))
    assert_is(comm.allreduce(kind(comm.rank + 1)), total)
    assert_same(comm.allreduce(np.array(comm.rank + 1, kind)), total)


def test_each_rank_keeps_its_own_kind(comm):
    kinds = [float, np.float64, np.array]
    for turn in range(len(kinds)):
        mine = kinds[(comm.rank + turn) % len(kinds)](comm.rank + 0.5)
        total = comm.allreduce(mine)
        assert (type(total), total) == (type(mine), comm.size**2 / 2)


def test_ints_and_floats_mix_as_in_python(comm):
    for odd in range(comm.size):
        values = [rank + 0.5 if rank == odd else rank + 2 for rank in range(comm.size)]
        assert_is(comm.allreduce(values[comm.rank]), sum(values))
        assert_is(comm.allreduce(values[comm.rank], "prod"), math.prod(values))
        assert comm.allreduce(values[comm.rank], "max") == max(values)
        assert comm.scan(values[comm.rank]) == sum(values[: comm.rank + 1])
        assert_same(comm.allgather(values[comm.rank]), np.array(values))


def test_python_scalars_mix_with_64_bit_numpy_scalars(comm):
    # The usual way in: sum() over a rank's share gives the int 0 where that share is empty.
    for python, numpy in [(0, np.float64(1.5)), (0, np.int64(7)), (0.25, np.int64(7))]:
        values = [python, *[numpy] * (comm.size - 1)]
        total = comm.allreduce(values[comm.rank])
        assert total == sum(values)
        assert isinstance(total, np.generic) == (comm.rank > 0)


@pytest.mark.mpi(min_size=2)
def test_python_scalars_take_a_narrow_dtype_if_they_fit(comm):
    for python, kind in (3, np.uint8), (0.5, np.float32), (True, np.int16), (2, np.complex64):
        total = kind(python + comm.size - 1)
        assert_is(
            comm.allreduce(kind(1) if comm.rank else python), total if comm.rank else total.item()
        )
    with refused(comm, OverflowError):
        comm.allreduce(np.uint8(1) if comm.rank else 300)


def test_python_ints_of_every_length_are_exact_or_raise(comm):
    for value in (
        sign * (2**bits - less) for bits in range(44, 63) for sign in (1, -1) for less in (0, 1)
    ):
        if -(2**63) <= value * comm.size < 2**63:
            assert_is(comm.allreduce(value), value * comm.size)
        else:
            with refused(comm, OverflowError):
                comm.allreduce(value)


def test_many_ranks_compare_their_pieces_in_a_tree(comm, monkeypatch):
    monkeypatch.setattr("mpicoll._runtime.callback._FEW_RANKS", 0)
    values = [0.5, 1, True, 2][: comm.size]
    assert_same(comm.allgather(values[comm.rank]), np.array(values))


def test_python_ints_are_exact_up_to_64_bits(comm):
    for total in (2**63 - 1, -(2**63), 2**53 + 1):
        step = 1 if total > 0 else -1
        assert_is(comm.allreduce(step if comm.rank else total - step * (comm.size - 1)), total)


@pytest.mark.mpi(min_size=2)
def test_python_ints_never_wrap(comm):
    for value, op in [(2**62, "sum"), (-(2**62) - 1, "sum"), (2**32, "prod")]:
        for call in (comm.allreduce, comm.reduce, comm.scan):
            with noted(value, op, call), refused(comm, OverflowError):
                call(value, op)
    with refused(comm, OverflowError):
        comm.allreduce(np.int64(2**62) if comm.rank else 2**62)
    with refused(comm, OverflowError):
        comm.start.allreduce(2**62).wait()


def test_an_int_past_64_bits_raises_everywhere(comm):
    with refused(comm, OverflowError if comm.rank == 0 else (OverflowError, mpicoll.PeerError)):
        comm.allreduce(2**70 if comm.rank == 0 else 1)


def test_a_mean_of_large_ints_does_not_overflow(comm):
    assert_is(comm.allreduce(2**62, "mean"), 2.0**62)


def test_numpy_integers_wrap(comm):
    assert_is(comm.allreduce(np.uint8(200)), np.uint8(200 * comm.size % 256))
    assert_is(comm.allreduce(np.int64(2**62)), np.full(comm.size, 2**62).sum())


def test_nan_on_any_rank_wins(comm):
    for rank in range(comm.size):
        for op in ("min", "max"):
            assert math.isnan(comm.allreduce(math.nan if rank == comm.rank else 1.0, op))


@pytest.mark.parametrize("value", [7, 2.5, 1j, True, np.float32(1.5), np.datetime64("2020-02-29")])
def test_scalars_move(comm, value):
    last = comm.size - 1
    assert_is(comm.broadcast(value if comm.rank == last else None, root=last), value)
    assert_is(comm.sendrecv(value, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size), value)
    assert_same(comm.allgather(value), np.full(comm.size, value))
    joined = comm.gather(value)
    if comm.rank == 0:
        assert_same(joined, np.full(comm.size, value))
    else:
        assert joined is None


def test_a_scalar_can_be_reduced_into_an_array(comm):
    out = np.zeros(())
    assert comm.allreduce(1.5, out=out) is out
    assert out == 1.5 * comm.size


def test_dicts_may_hold_scalars(comm):
    totals = comm.allreduce({"loss": 0.5, "count": 3, "w": np.ones(2), "s": np.float32(1)})
    assert_is(totals["loss"], 0.5 * comm.size)
    assert_is(totals["count"], 3 * comm.size)
    assert_is(totals["s"], np.float32(comm.size))
    assert_same(totals["w"], np.full(2, float(comm.size)))


@pytest.mark.mpi(min_size=2)
def test_scalars_in_dicts_mix_and_never_wrap(comm):
    assert_is(comm.allreduce({"loss": 0.5 if comm.rank else 0})["loss"], (comm.size - 1) / 2)
    with refused(comm, OverflowError):
        comm.allreduce({"count": 2**62, "w": np.ones(2)})


@pytest.mark.parametrize("name", ["scatter", "reduce_scatter", "alltoall"])
def test_what_has_no_axis_cannot_be_cut(comm, name):
    for x in (np.array(1.0), 1.0):
        with refused(comm, (TypeError, ValueError, mpicoll.PeerError)) as caught:
            getattr(comm, name)(x)
        assert comm.rank or not isinstance(caught.value, mpicoll.PeerError)
