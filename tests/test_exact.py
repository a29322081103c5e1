"""Exact sums within one process, against rational arithmetic, with each instruction set."""

import ctypes
import math
import platform
import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import rational
from hypothesis import given
from hypothesis import strategies as st

from mpicoll._calls.exact_sums import _bounds
from mpicoll._core import exact

KERNELS = exact.kernel_names()
BIG, TINY, INF, NAN = float(np.finfo(float).max), 5e-324, math.inf, math.nan
LIMBS, LIMB_BITS, ORIGIN = 136, 32, 2148


def total(x, y=None, conjugate=False):
    """The result, which every instruction set must reach by the very same limbs."""
    x, y = np.asarray(x), y if y is None else np.asarray(y)
    limbs = exact.accumulate(x, y, conjugate)
    for index, name in enumerate(KERNELS):
        assert np.array_equal(exact.accumulate(x, y, conjugate, index), limbs), name
    result = exact.rounded(limbs)
    check_bounds(x, y, conjugate, result)
    return result


def check_bounds(x, y, conjugate, result):
    """Bounds give the same result or none, however the terms are shared between two ranks."""
    wanted = [result.real, result.imag][: 1 + isinstance(result, complex)]
    cut = x.size // 3
    for index in range(len(KERNELS) if x.size < 10_000 else 0):
        halves = np.full((2, 2, 1, len(wanted)), -0.0, complex)
        for out, at in zip(halves, (slice(cut), slice(cut, None)), strict=True):
            exact.bound(x.flat[at], y if y is None else y.flat[at], conjugate, 0, out, index)
        [found] = exact.round_between(*exact.add_below(*halves)).tolist()
        assert all(repr(a) in ("nan", repr(b)) for a, b in zip(found, wanted, strict=True))


def check(x, y=None, conjugate=False):
    """Compares the limbs too: rounding would hide an error in the low bits."""
    x, y = np.asarray(x), y if y is None else np.asarray(y)
    wanted = rational.parts(x, y, conjugate)
    limbs = exact.accumulate(x, y, conjugate).tolist()
    for start, part in zip((0, len(limbs) // 2), wanted, strict=True):
        held = sum(limb << LIMB_BITS * i for i, limb in enumerate(limbs[start : start + LIMBS]))
        assert Fraction(held, 2**ORIGIN) == part
    result = total(x, y, conjugate)
    assert result == rational.total(x, y, conjugate)
    assert type(result) is (complex if np.iscomplexobj(x) or np.iscomplexobj(y) else float)


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 1023, 1024, 1025, 5000])
def test_normal_values(count):
    x, y = np.random.default_rng(count).normal(size=(2, count))
    check(x)
    check(x, y)


def test_every_width_of_block():
    rng = np.random.default_rng(1)
    for width in range(440):
        x = rational.spread(rng, 19, -width, 0)
        x[:2] = np.nextafter(2, 0), np.ldexp(np.nextafter(1, 2), -width)
        y = rational.spread(rng, 19, 0, 0)
        y[:2] = np.nextafter(2, 0), np.nextafter(1, 2)
        check(x)
        check(x, y)


@pytest.mark.parametrize("edge", [range(-1080, -800), range(960, 1024)])
def test_narrow_blocks_near_the_ends_of_the_range(edge):
    rng = np.random.default_rng(2)
    for top in edge:
        check(rational.spread(rng, 16, top - 3, top))
        x, y = rational.spread(rng, (2, 16), top // 2 - 3, top // 2)
        check(x, y * 2 ** (top % 2))


def test_the_whole_range():
    x, y = rational.spread(np.random.default_rng(3), (2, 20_000), -1074, 1023)
    check(x)
    check(x, y)
    assert total(np.concatenate([x, [TINY], -x])) == TINY
    assert total(np.concatenate([x, [3], -x]), np.concatenate([y, [0.5], y])) == 1.5


@pytest.mark.parametrize("scale", [0, 1015, 1016, 1017, 1018, 1019, 1020, 1021, 1022, 1023])
@pytest.mark.parametrize("sign", [1, -1])
def test_many_of_the_largest_significand(scale, sign):
    value, count = math.ldexp(sign * np.nextafter(2, 0), scale), 100_000
    x = np.repeat([value, -value], [count, count - 1])
    assert total(x) == value
    y = np.full(x.shape, np.nextafter(1, 0))
    assert total(x, y) == value * y[0]
    assert total(np.append(x, -value), np.full(2 * count, BIG)) == 0


@pytest.mark.parametrize(
    ("x", "y", "wanted"),
    [
        ([1, 2**-53], None, 1.0),
        ([1, 2**-53, TINY], None, 1 + 2**-52),
        ([1 + 2**-52, 2**-53], None, 1 + 2**-51),
        ([1 + 2**-52, 2**-53, -TINY], None, 1 + 2**-52),
        ([-2, 2**-53], None, -2.0),
        ([BIG, BIG, -BIG], None, BIG),
        ([BIG, 2.0**970], None, INF),
        ([BIG, 2.0**970, -TINY], None, BIG),
        ([-BIG, -BIG], None, -INF),
        ([TINY, TINY], None, 2 * TINY),
        ([TINY], [0.5], 0.0),
        ([-TINY], [0.5], -0.0),
        ([TINY, TINY], [0.5, TINY], TINY),
        ([TINY], [1.5], 2 * TINY),
        ([BIG, BIG, 1], [BIG, -BIG, 7], 7.0),
        ([BIG], [BIG], INF),
        ([], None, 0.0),
        ([-0.0] * 2000, None, -0.0),
        ([-0.0] * 2000 + [0.0], None, 0.0),
        ([-1.0, 1.0, -0.0], None, 0.0),
        ([0.0, -1.0], [-1.0, 0.0], -0.0),
        ([-0.0], [-1.0], 0.0),
        ([INF, -BIG, -BIG], None, INF),
        ([-INF, 1], None, -INF),
        ([INF, -INF], None, NAN),
        ([INF], [0.0], NAN),
        ([0.0], [NAN], NAN),
        ([INF, BIG], [-TINY, BIG], -INF),
        ([2**63 - 1, 1, 2**62], [INF, INF, INF], INF),
        ([2**63 - 1, 0], [INF, INF], NAN),
        ([complex(INF, 1), 2j], None, complex(INF, 3)),
        ([complex(-0.0, -0.0)], None, complex(-0.0, -0.0)),
        ([complex(INF, 1)], [2.0], complex(INF, 2)),
    ],
)
def test_rounding_and_special_values(x, y, wanted):
    assert repr(total(x, y)) == repr(wanted)


@pytest.mark.parametrize("special", [NAN, INF, -INF])
def test_a_special_value_in_any_lane(special):
    for index in [*range(17), 1023, 1024, 1030]:
        x = np.ones(1031)
        x[index] = special
        assert repr(total(x)) == repr(total(np.ones(1031), x)) == repr(special)


@pytest.mark.parametrize("bits", [1, 2, 20, 52, 53])
def test_subnormal_factors_of_normal_products(bits):
    rng = np.random.default_rng(bits)
    small = rng.integers(2 ** (bits - 1), 2**bits, 40) * TINY
    for scale in (2.0**154, 2.0**1000):
        large = rng.uniform(1, 2, 40) * scale
        check(small, large)
        check(large, small)


finite = st.floats(allow_nan=False, allow_infinity=False)


@given(st.lists(st.tuples(finite, finite, finite, finite), max_size=20), st.booleans())
def test_any_floats(rows, conjugate):
    x, y = np.array(rows, float).reshape(-1, 4).view(complex).T
    check(x.real)
    check(x.real, y.imag)
    check(x)
    check(x, y, conjugate)


DTYPES = ["?", "i1", "u2", ">i4", "i8", ">u8", "f2", ml_dtypes.bfloat16, ">f4", ">f8", "c8", ">c16"]


def sample(dtype, seed):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        x = rng.integers(limits.min, limits.max, 40, dtype.newbyteorder("="))
        x >>= rng.integers(0, limits.bits // 4, 40, x.dtype)
        x[:4] = limits.min, limits.max, 0, 1
        return x.astype(dtype)
    x = rational.spread(rng, 80, -26, 14)
    return (x.view(complex) if dtype.kind == "c" else x[:40]).astype(dtype)


@pytest.mark.parametrize("left", DTYPES)
def test_every_pair_of_dtypes(left):
    check(sample(left, 0))
    for right in DTYPES:
        check(sample(left, 0), sample(right, 1))
        check(sample(left, 0), sample(right, 1), conjugate=True)


def test_layouts_pair_elements_by_index():
    x, y = np.random.default_rng(4).normal(size=(2, 60, 70))
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(float).reshape(x.shape)
    unaligned[:] = x
    for a, b in [
        (x, np.asfortranarray(y)),
        (x[::-1, ::3], y[:, ::-3]),
        (x[:, :50], y[:, 20:]),
        (x[:, 5], y[3, :60]),
        (unaligned, np.broadcast_to(y[0], y.shape)),
        (np.broadcast_to(0.1, x.shape), y),
        (x[0, 0, ...], y[0, 0, ...]),
        (x[:0], y[:0]),
    ]:
        check(a)
        check(a, b)


def test_conversion_needs_no_copy_of_the_array():
    x = np.ones((1000, 2000), ">f4")[:, ::2]
    tracemalloc.start()
    try:
        assert total(x, x.T) == x.size
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 10
    finally:
        tracemalloc.stop()


def test_limbs_add_like_the_sums_they_stand_for():
    x = rational.spread(np.random.default_rng(5), 3000, -200, 200)
    pieces = [*np.split(x, [0, 1, 1500]), np.array([2j])]
    limbs = sum(exact.accumulate(piece) for piece in pieces)
    assert exact.rounded(limbs) == complex(math.fsum(x), 2)
    for value in (-0.1, BIG / 2**31, -TINY):
        limbs = exact.accumulate(np.array(value))
        assert exact.rounded(limbs * 2**31) == value * 2**31


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets x86's control register")
def test_the_callers_floating_point_modes_neither_matter_nor_change():
    x = np.random.default_rng(6).normal(size=2000)
    cases = [(x, None), (x, x), (x * 1e-310, None), ((x * 1e-40).astype("f4"), None)]
    wanted = [rational.total(*case) for case in cases]
    libm = ctypes.CDLL("libm.so.6")
    saved, hostile, after = ((ctypes.c_uint32 * 8)() for _ in range(3))
    libm.fegetenv(saved)
    libm.fegetenv(hostile)
    modes = 0x8000 | 0x4000 | 0x40  # flush to zero, round upwards, subnormals are zero
    hostile[7] |= modes
    libm.fesetenv(hostile)
    try:
        results = [total(*case) for case in cases]
        libm.fegetenv(after)
    finally:
        libm.fesetenv(saved)
    assert results == wanted
    assert after[7] & modes == modes


@pytest.mark.parametrize("shape", [(2, 700), (700, 3), (5, 40, 7), (3, 1, 1100), (2, 2500)])
def test_bounds_settle_ordinary_sums_and_ties(shape):
    x, y = np.random.default_rng(7).normal(size=(2, *shape))
    for axis in range(len(shape)):
        for a, b in (x, None), (np.asfortranarray(x), y), (x + 1j * y, y.astype("f4")):
            parts = a.itemsize // 8
            found = exact.round_between(*_bounds(a, b, True, axis, parts)).view(a.dtype).ravel()
            rows = [
                np.moveaxis(each, axis, -1).reshape(-1, shape[axis])
                for each in (a, b)
                if each is not None
            ]
            others = [None] * len(found) if b is None else rows[1]
            wanted = map(exact.rounded, map(exact.accumulate, rows[0], others, [True] * len(found)))
            assert found.tolist() == list(wanted)
