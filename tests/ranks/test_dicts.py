"""Dicts of arrays, moved in one step."""

import time

import numpy as np
import pytest
import serial
from calls import blamed, refused
from samples import RECORD, assert_same, samples

import mpicoll

pytestmark = pytest.mark.transports("mpi", "shm", "cyclic")


def own(comm, xs):
    keys = list(xs)[:: -1 if comm.rank % 2 else 1]
    return {key: xs[key][comm.rank].copy() for key in keys}


def assert_results(comm, name, result, xs, **options):
    assert result.keys() == xs.keys()
    for key in xs:
        assert_same(result[key], getattr(serial, name)(xs[key], comm.rank, **options))


@pytest.mark.parametrize("op", ["sum", "max", np.copysign])
def test_a_hundred_small_arrays(comm, op):
    dtypes = ["float32", "float64", "float16"]
    xs = {f"layer{i}": samples(comm, (i % 7, 5), dtypes[i % 3], i) for i in range(100)}
    assert_results(comm, "allreduce", comm.allreduce(own(comm, xs), op), xs, op=op)


def test_one_dict_after_another_with_small_differences(comm):
    variants = [
        {"a": ((2, 3), "int32"), "b": (4, "int32")},
        {"a": ((3, 2), "int32"), "b": (4, "int32")},
        {"a": ((3, 2), "float32"), "b": (4, "int32")},
        {"a": ((3, 2), "float32"), "c": (4, "int32")},
        {"c": ((3, 2), "float32"), "a": (4, "int32")},
    ]
    for seed, kinds in enumerate(variants * 2):
        xs = {key: samples(comm, *kind, seed) for key, kind in kinds.items()}
        assert_results(comm, "allreduce", comm.allreduce(own(comm, xs)), xs)


@pytest.mark.parametrize("name", ["allreduce", "broadcast", "allgather", "alltoall"])
def test_a_dict_as_out(comm, name):
    xs = {"u": samples(comm, (4, 3)), "n": samples(comm, 50_000, "int16")}
    out = {key: np.zeros_like(getattr(serial, name)(xs[key], comm.rank), order="F") for key in "nu"}
    arrays = dict(out)
    assert getattr(comm, name)(own(comm, xs), out=out) is out
    assert_results(comm, name, arrays, xs)


@pytest.mark.parametrize("name", ["allreduce", "broadcast"])
def test_a_dict_in_place(comm, name):
    xs = {"u": samples(comm, (4, 3)), "n": samples(comm, 5, "int16")}
    mine = own(comm, xs)
    arrays = dict(mine)
    getattr(comm, name)(mine, out=mine)
    assert_results(comm, name, arrays, xs)


def test_particles_of_uneven_counts(comm):
    ranks = range(comm.size)
    counts = [[(source + 2 * dest) % 3 for dest in ranks] for source in ranks]
    xs = {
        "position": samples(comm, lambda rank: (sum(counts[rank]), 3)),
        "record": samples(comm, lambda rank: sum(counts[rank]), RECORD),
        "name": samples(comm, lambda rank: sum(counts[rank]), "U3"),
    }
    assert_results(comm, "allgather", comm.allgather(own(comm, xs)), xs)
    moved = comm.alltoall(own(comm, xs), sizes=counts[comm.rank])
    assert_results(comm, "alltoall", moved, xs, sizes=counts)


def test_keys_need_not_be_strings(comm):
    xs = {key: samples(comm, 3, seed=seed) for seed, key in enumerate([2, 10, "2", ("w", 1)])}
    assert_results(comm, "allreduce", comm.allreduce(own(comm, xs)), xs)
    assert_results(comm, "broadcast", comm.broadcast(None if comm.rank else own(comm, xs)), xs)


@pytest.mark.parametrize("name", ["allreduce", "broadcast", "allgather", "alltoall"])
def test_an_empty_dict(comm, name):
    assert getattr(comm, name)({}) == {}


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", ["allreduce", "allgather", "gather", "alltoall"])
def test_dicts_that_differ_are_a_mismatch(comm, name):
    x, y = np.ones((4, 2)), np.ones((4, 3))
    usual = {"a": x, "b": y}
    for odd in ({"a": x, "c": y}, {"a": x}, {"a": y, "b": x}, {"a": x, "b": y.astype(int)}, x):
        with refused(comm, mpicoll.MismatchError):
            getattr(comm, name)(odd if comm.rank == 1 else usual)


@pytest.mark.mpi(min_size=2)
def test_a_mismatch_names_the_key_among_many(comm):
    mine = {f"layer{i}": np.ones(3 + (i == 71 and comm.rank == 1)) for i in range(100)}
    with refused(comm, mpicoll.MismatchError, match="layer71"):
        comm.allreduce(mine)


def test_a_bad_entry_on_one_rank_leaves_every_out_alone(comm):
    last = comm.size - 1
    good = {"a": np.ones(3), "b": np.ones(2)}
    out = {"a": np.zeros(3), "b": np.zeros(2)}
    for x, into in [
        ({**good, "b": np.array([None, None])}, out),
        (good, {"a": out["a"]}),
        (good, {**out, "b": np.zeros(5)}),
        (good, np.zeros(5)),
    ]:
        with blamed(comm, last):
            comm.allreduce(x, out=into) if comm.rank == last else comm.allreduce(good, out=out)
        assert not out["a"].any() and not out["b"].any()


@pytest.mark.parametrize("length", [2, 3000])
def test_scans_and_scatters_of_dicts_equal_those_of_their_arrays(comm, length):
    ramp = np.arange(comm.size * length * comm.size).reshape(comm.size, length, -1) % 5 + comm.rank
    x = {"b": ramp * 0.5, "a": ramp[..., 0].astype("i2"), "c": ramp * 2.0, "d": ramp.astype(">f4")}
    ops = {"a": "or", "b": "sum", "c": "sum", "d": "prod"}
    sizes = [comm.size] + [0] * (comm.size - 1)
    for call, options in [
        (comm.scan, {}),
        (comm.scan, {"exclusive": True}),
        (comm.reduce_scatter, {}),
        (comm.reduce_scatter, {"axis": -1}),
        (comm.reduce_scatter, {"sizes": sizes}),
    ]:
        right = {key: call(x[key], ops[key], **options) for key in x}
        out = {key: np.zeros_like(value) for key, value in right.items()}
        for found in call(x, ops, **options), call(x, ops, out=out, **options):
            assert list(found) == list(x)
            for key in x:
                np.testing.assert_array_equal(found[key], right[key], strict=True)
        assert call({}, **options) == {}
    counts = comm.scan({"n": 1, "t": 0.5, "big": 2**60}, exclusive=True)
    assert counts == {"n": comm.rank, "t": comm.rank / 2, "big": comm.rank * 2**60}


def test_a_late_ranks_second_array_does_not_overtake_its_first(comm):
    """The first comes with the agreement, and the second while this rank is still waking."""
    x = {"a": np.arange(comm.size, dtype="f8"), "b": np.full(comm.size, 7, "i8")}
    for late in range(comm.size):
        time.sleep(0.03 * (comm.rank == late))
        expected = {"a": [comm.rank * comm.size], "b": [7 * comm.size]}
        np.testing.assert_equal(comm.reduce_scatter(x), expected)
