"""However a call is spelled, it is planned once and gives what the plainest spelling does."""

import ctypes
import gc
import platform
import sys

import ml_dtypes
import numpy as np
import pytest
import serial
from calls import noted, planned_before, twice
from samples import assert_same, sample

import mpicoll

pytestmark = pytest.mark.transports("shm", "cyclic", "block")

LAYOUTS = {
    "columns": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "fortran": np.asfortranarray,
    "backwards": lambda x: x[::-1].copy()[::-1],
}
SCALARS = [3, 2.5, True, np.float32(1.5), np.uint8(7), np.bool_(True), np.array(4, "i2")]


def both_ways(comm, name, *arguments, out=None, **options):
    plain = [np.ascontiguousarray(x) if np.ndim(x) else x for x in arguments]
    expected = getattr(comm.start, name)(*plain, **options).wait()
    room = None if expected is None or out is None else out(np.zeros_like(expected))
    found = twice(comm, name, *arguments, out=room, **options)
    assert type(found) is type(expected)
    assert room is None or found is room
    if expected is not None:
        assert_same(np.asarray(found), np.asarray(expected))


def calls(comm):
    rooted = {
        name: {"root": comm.size - 1} for name in ("reduce", "broadcast", "gather", "scatter")
    }
    plain = "allreduce", "allgather", "scan", "reduce_scatter", "alltoall"
    return rooted | {name: {} for name in plain}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strided_inputs_and_outputs(comm, layout):
    x = layout(sample((2 * comm.size, 3), seed=comm.rank))
    for name, options in calls(comm).items():
        with noted(name):
            both_ways(comm, name, x, **options)
            both_ways(comm, name, x, out=layout, **options)


def test_a_strided_out_leaves_the_cells_between_its_own_alone(comm):
    table = np.arange(12.0).reshape(4, 3)
    expected = table.copy()
    expected[:, 1] = comm.size * table[:, 0]
    comm.allreduce(table[:, 0], out=table[:, 1])
    assert_same(table, expected)


@pytest.mark.parametrize("value", SCALARS, ids=repr)
def test_scalars(comm, value):
    last = comm.size - 1
    both_ways(comm, "allgather", value)
    both_ways(comm, "gather", value, root=last, out=np.copy)
    for elsewhere in (None, 0, np.zeros(2)):
        both_ways(comm, "broadcast", value if comm.rank == last else elsewhere, root=last)


@pytest.mark.parametrize("value", SCALARS, ids=repr)
def test_a_scalar_message_keeps_its_kind_started_or_not(comm, value):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    found = [comm.sendrecv(value, right, left)]
    receiving = comm.start.recv(left) if comm.rank % 2 else None
    comm.send(value, right)
    found.append(receiving.wait() if receiving else comm.recv(left))
    assert [(type(each), each) for each in found] == [(type(value), value)] * 2


@pytest.mark.parametrize("scale", [1, 3000], ids=["inline", "long"])
@pytest.mark.parametrize("form", [list, tuple, np.array])
def test_uneven_pieces_and_their_sizes(comm, scale, form):
    table = np.random.default_rng(comm.size).integers(0, 3, (comm.size, comm.size)) * scale
    xs = [sample((row.sum(), 2), seed=rank) for rank, row in enumerate(table)]
    pieces = [np.split(x, row.cumsum())[comm.rank] for x, row in zip(xs, table, strict=True)]
    mine, sizes = xs[comm.rank], form(table[comm.rank].tolist())

    for out in (None, np.zeros((table[:, comm.rank].sum(), 2), order="F" if scale == 1 else "C")):
        found, lengths = twice(comm, "alltoall", mine, sizes=sizes, out=out, return_sizes=True)
        assert out is None or found is out
        assert_same(found, np.concatenate(pieces))
        assert lengths == table[:, comm.rank].tolist()
    found, lengths = twice(comm, "gather", mine, return_sizes=True)
    assert lengths == table.sum(axis=1).tolist()
    assert found is None if comm.rank else (found == np.concatenate(xs)).all()


@pytest.mark.parametrize("wrong", ["everywhere", "on the last rank"])
def test_an_out_that_the_arriving_sizes_do_not_fill_stops_all_ranks(comm, wrong):
    blamed = wrong == "everywhere" or comm.rank == comm.size - 1
    out = np.zeros(2 * comm.size + blamed)
    with pytest.raises(ValueError if blamed else mpicoll.PeerError, match="shape"):
        comm.alltoall(np.ones(2 * comm.size), sizes=[2] * comm.size, out=out)
    assert not out.any()
    assert comm.allreduce(1) == comm.size


def test_exact_sums_of_any_lengths_share_a_plan(comm):
    x, y = sample(5, "complex128", seed=comm.rank), sample(5, "complex128", seed=comm.rank + 9)
    for name, arrays in ("exact_sum", [x]), ("exact_dot", [x, y]), ("exact_vdot", [x, y]):
        method, expected = getattr(comm, name), getattr(comm.start, name)(*arrays).wait()
        with planned_before(comm):
            assert method(*arrays) == expected
            assert method(*(np.pad(x, (0, 300_000 * (comm.rank == 0))) for x in arrays)) == expected


def test_lengths_that_change_need_no_new_plan(comm):
    right, left, size = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, comm.size

    def make_calls(n):
        x = np.arange(n * size)
        assert_same(comm.allreduce(x), x * size)
        assert_same(comm.broadcast(x if comm.rank == 0 else None), x)
        assert len(comm.allgather(x[: n + comm.rank % 2])) == n * size + size // 2
        assert len(comm.alltoall({"a": x}, sizes=[n] * size)["a"]) == n * size
        assert len(comm.scatter(x)) == len(comm.reduce_scatter(x)) == n
        assert_same(comm.sendrecv(x, right, left, tag=n), x)
        assert comm.allgather_object("x" * n) == ["x" * n] * size

    make_calls(2)
    with planned_before(comm):
        for n in 3, 64, 1000, 17, 100_003:
            make_calls(n)


@pytest.mark.slow
def test_a_plan_in_use_outlasts_any_number_of_others(comm):
    x = np.ones(3)
    comm.allreduce(x)
    for length in range(1, 1500):
        comm.broadcast(np.zeros(1, f"S{length}"))
        with planned_before(comm):
            comm.allreduce(x)


def test_a_layout_that_is_no_longer_used_is_let_go(comm):
    first, *others = (mpicoll.Layout((0, 70_000 + n), (comm.size, 1)) for n in range(2100))
    held = sys.getrefcount(first)
    for layout in first, *others:
        comm.assemble(np.empty(layout.local_shape(comm.rank)), layout)
    comm._state.plans.clear()
    gc.collect()
    left = sys.getrefcount(first)
    assert left == held


def test_what_is_cached_never_decides_what_is_accepted(comm):
    layout = mpicoll.Layout((2 * comm.size,), (comm.size,))
    x = np.zeros(4)
    for good, bad in [
        (lambda: comm.exchange_halo(x, layout, 1), lambda: comm.exchange_halo(x, layout, 1.0)),
        (lambda: comm.exchange_halo(x, layout, [1]), lambda: comm.exchange_halo(x, layout, [1.0])),
        (
            lambda: comm.exchange_halo(x, layout, 1, 1),
            lambda: comm.exchange_halo(x, layout, 1, 1.0),
        ),
        (lambda: comm.broadcast(x, root=0), lambda: comm.broadcast(x, root=0.0)),
        (lambda: comm.allgather(x, axis=0), lambda: comm.allgather(x, axis=np.float64(0))),
        (lambda: comm.allreduce(x, out=x), lambda: comm.allreduce(x, out=np.broadcast_to(x, 4))),
        (
            lambda: comm.sendrecv(x, 0, 0, tag=1) if comm.size == 1 else 0,
            lambda: comm.send(x, 0, tag=1.0),
        ),
    ]:
        for _ in range(2):
            with pytest.raises((TypeError, ValueError)):
                bad()
            good()


@pytest.mark.parametrize("op", ["and", "or", "xor", "min", "max", "prod", "sum", np.logical_xor])
@pytest.mark.parametrize("repeats", [1, 5000])
def test_bools_that_are_other_bytes_than_0_and_1(comm, op, repeats):
    rows = [[1, 1, 0, 4], [2, 255, 0, 0], [128, 0, 3, 4]]
    xs = [np.tile(np.array(rows[r % 3], "u1"), repeats).view(bool) for r in range(comm.size)]
    truths = [x.view("u1") != 0 for x in xs]
    assert comm.allreduce(xs[comm.rank], op).tolist() == serial.reduced(truths, op).tolist()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets a mode of x86-64")
@pytest.mark.parametrize("length", [4, 100_000])
@pytest.mark.parametrize("op", ["sum", "mean", "max", np.add])
def test_a_rank_that_flushes_subnormals_gets_the_same_bits(comm, gathered, op, length):
    x, libm = np.full(length, 1e-309), ctypes.CDLL("libm.so.6")
    expected = comm.allreduce(x, op).tobytes()
    usual, flushing = (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(usual), libm.fegetenv(flushing)
    flushing[7] |= 0x8040 * (comm.rank == comm.size - 1)  # MXCSR's FTZ and DAZ.
    libm.fesetenv(flushing)
    try:
        flushes, found = not (x + x).tobytes().strip(b"\0"), comm.allreduce(x, op).tobytes()
    finally:
        libm.fesetenv(usual)
    assert gathered(flushes)[-1]
    assert found == expected and found.strip(b"\0")


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_short_float_is_widened_and_rounded_as_numpy_does(comm, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    every = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    xs = [np.random.default_rng(r).permutation(np.tile(every, 65536 // len(every))) for r in (0, 1)]
    mine = xs[comm.rank] if comm.rank < 2 else np.ones_like(xs[0])
    with np.errstate(all="ignore"):
        expected = np.prod([x.astype("f4") for x in xs[: comm.size]], axis=0).astype(dtype)
    for length in 65536, 7:  # The second is shorter than a vector.
        found = comm.allreduce(mine[-length:], "prod")
        np.testing.assert_array_equal(found.astype("f4"), expected[-length:].astype("f4"))
