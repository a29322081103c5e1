"""Exact sums give the serial, correctly rounded result however the terms are spread."""

import math

import numpy as np
import pytest
import rational

import mpicoll


def shares(comm, rng, *arrays):
    """This rank's elements, of a random deal that is the same on all ranks."""
    owners = rng.integers(comm.size, size=len(arrays[0]))
    return [x[owners == comm.rank] for x in arrays]


@pytest.mark.parametrize("exponents", [(-3, 3), (-300, 300), (-1074, -1000), (-1074, 1023)])
def test_real(comm, device, exponents):
    rng = np.random.default_rng(0)
    x, y = rational.spread(rng, (2, 500), *exponents)
    x, y = np.concatenate([x, -x[5:]]), np.concatenate([y, y[5:]])
    a, b = map(device.put, shares(comm, rng, x, y))
    assert repr(comm.exact_sum(a)) == repr(rational.total(x))
    assert repr(comm.exact_dot(a, b)) == repr(comm.exact_vdot(a, b)) == repr(rational.total(x, y))


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex(comm, device, dtype):
    rng = np.random.default_rng(1)
    x, y = rational.spread(rng, (2, 200), -40, 40).view(complex).astype(dtype)
    a, b = map(device.put, shares(comm, rng, x, y))
    assert comm.exact_sum(a) == rational.total(x)
    assert comm.exact_dot(a, b) == rational.total(x, y)
    assert comm.exact_vdot(a, b) == rational.total(x, y, conjugate=True)


def test_ranks_may_differ_in_dtype_shape_and_layout(comm):
    x = rational.spread(np.random.default_rng(2), (6, 8), -9, 9)
    xs = [x.astype("f2").T, x.astype(">f4")[::2, ::-1], (x * 1j)[0], x.astype("i8")][: comm.size]
    whole = np.concatenate([each.ravel() for each in xs])
    mine = xs[comm.rank]
    assert repr(comm.exact_sum(mine)) == repr(rational.total(whole))
    assert comm.exact_dot(mine, mine.copy()) == rational.total(whole, whole)


def test_scalars(comm):
    assert comm.exact_sum(0.1) == math.fsum([0.1] * comm.size)
    assert comm.exact_dot(np.float32(0.5), comm.rank) == sum(range(comm.size)) / 2


@pytest.mark.parametrize(
    ("first", "last", "wanted"),
    [
        ([], [], 0.0),
        ([], [-0.0], -0.0),
        ([0.0], [-0.0], 0.0),
        ([1.0], [math.nan], math.nan),
        ([math.inf], [-math.inf], math.nan),
        ([1e308, 1e308], [-math.inf], -math.inf),
        ([1e308, 1e308], [-1e308], 1e308),
    ],
)
def test_special_values_and_empty_ranks(comm, device, first, last, wanted):
    x = np.array(first * (comm.rank == 0) + last * (comm.rank == comm.size - 1))
    assert repr(comm.exact_sum(device.put(x))) == repr(wanted)


def test_a_bad_argument_on_one_rank_raises_on_all(comm):
    x, bad = np.ones(3), comm.rank == comm.size - 1
    with pytest.raises(ValueError if bad else mpicoll.PeerError, match="exact_dot"):
        comm.exact_dot(x, x[:2] if bad else x)
    assert comm.exact_dot(x, x) == 3 * comm.size


@pytest.mark.mpi(min_size=2)
def test_different_calls_do_not_mix(comm):
    x = np.ones(3)
    with pytest.raises(mpicoll.MismatchError, match="exact_vdot"):
        (comm.exact_dot if comm.rank else comm.exact_vdot)(x, x)


def test_sums_along_an_axis_that_bounds_cannot_settle(comm):
    big, nan, inf = 1e308, math.nan, math.inf
    columns = [
        [0.1, 0.2, 0.3, 0.4],
        [1.0, 2.0**-53, 0.0, 0.0],
        [1.0, 2.0**-53, 1e-200, 1e-100],
        [1e200, 1e100, 1.0, -1e200],
        [1e200, 1e100, -1e100, -1e200],
        [big, big, -big, 1.0],
        [big, big, 0.0, 0.0],
        [-0.0] * 4,
        [-0.0, -0.0, -0.0, 0.0],
        [1.0, 2.0, nan, 3.0],
        [inf, 1.0, 2.0, -inf],
        [1.0, -inf, big, big],
    ]
    whole = np.array(columns).T
    x = np.array_split(whole, comm.size)[comm.rank]
    for own in x, np.asfortranarray(x):
        wanted = [comm.exact_sum(column) for column in own.T]
        assert repr(comm.exact_sum(own, 0).tolist()) == repr(wanted)
        wanted = [comm.exact_dot(column, column * 1e-170) for column in own.T]
        assert repr(comm.exact_dot(own.T, own.T * 1e-170, -1).tolist()) == repr(wanted)
    assert repr(comm.exact_sum(x[:0], 0).tolist()) == repr([0.0] * len(columns))
    assert repr(comm.exact_sum(x[:, 5], 0)) == repr(np.array(1e308))


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.ones(1), ValueError, r"exact_dot pairs .* not \(1,\) and \(3,\)"),
        (np.ones(3, np.longdouble), TypeError, "exact_dot takes .* x is float128"),
        (np.ones(3, "m8[s]"), TypeError, "x is timedelta64"),
        (np.ma.ones(3), TypeError, "filled"),
    ],
)
def test_bad_arguments(comm, x, error, message):
    for axis in None, 0:
        with pytest.raises(error, match=message):
            comm.exact_dot(x, np.ones(3), axis)
