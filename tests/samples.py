"""Arrays for tests: values that differ by rank and element, and the ways they can lie in memory."""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{width}") for kind in "iu" for width in (1, 2, 4, 8)]
FLOATS = [BFLOAT16, *map(np.dtype, ["float16", "float32", "float64", "longdouble"])]
COMPLEXES = list(map(np.dtype, ["complex64", "complex128", "clongdouble"]))
NUMBERS = [np.dtype(bool), *INTEGERS, *FLOATS, *COMPLEXES]
RECORD = np.dtype(
    [("id", "u1"), ("at", "f8", (2, 3)), ("when", "M8[s]"), ("tag", "S3")], align=True
)
OTHERS = [RECORD, *map(np.dtype, ["S5", "U3", "V7", "M8[ns]"])]
SHORT_FLOATS = (BFLOAT16, np.dtype("float16"))


def sample(shape, dtype="float64", rank=0, seed=0):
    """Random values. Integers span their range, and a few floats add up without rounding."""
    return np.asarray(_draw(np.random.default_rng([rank, seed]), shape, np.dtype(dtype)), dtype)


def _draw(random, shape, dtype):
    if dtype.names:
        records = np.zeros(shape, dtype)
        for name in dtype.names:
            records[name] = _draw(random, records[name].shape, dtype[name].base)
        return records
    if dtype.kind == "b":
        return random.integers(2, size=shape, dtype=bool)
    if dtype.kind == "c":
        part = np.finfo(dtype).dtype
        return _draw(random, shape, part) + 1j * _draw(random, shape, part)
    if dtype in FLOATS:
        steps = 2 ** {2: 8, 4: 20}.get(dtype.itemsize, 48)
        return random.integers(-steps, steps, shape) / (steps / 2)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    if dtype.kind in "mM":
        return random.integers(2**31, size=shape).astype(dtype)
    return random.integers(10**9, size=shape).astype(f"S{dtype.itemsize}").astype(dtype)


def samples(comm, shape, dtype="float64", seed=0):
    """Every rank's sample. `shape` may be a function of the rank."""
    shape_of = shape if callable(shape) else lambda rank: shape
    return [sample(shape_of(rank), dtype, rank, seed) for rank in range(comm.size)]


def _unaligned(shape, dtype):
    return (), np.dtype([("before", "u1"), ("x", dtype, shape), ("after", "u1")])


def _swapped(dtype):
    return dtype if dtype == BFLOAT16 else dtype.newbyteorder()


# For each layout: the shape and dtype of a contiguous block, and the array's view of that block.
LAYOUTS = {
    "plain": (lambda shape, dtype: (shape, dtype), lambda block: block),
    "fortran": (lambda shape, dtype: (shape[::-1], dtype), lambda block: block.T),
    "column": (lambda shape, dtype: ((*shape, 3), dtype), lambda block: block[..., 1]),
    "reversed": (
        lambda shape, dtype: (shape, dtype),
        lambda block: block[(*[slice(None, None, -1)] * block.ndim, ...)],
    ),
    "interior": (
        lambda shape, dtype: (tuple(length + 2 for length in shape), dtype),
        lambda block: block[(*[slice(1, -1)] * block.ndim, ...)],
    ),
    "swapped": (lambda shape, dtype: (shape, _swapped(dtype)), lambda block: block),
    "unaligned": (_unaligned, lambda block: block["x"]),
}


class Placed:
    """The values of `x` as `.array`, in some layout within a block that is watched for changes."""

    def __init__(self, x, layout, device):
        describe, self._view = LAYOUTS[layout]
        if not device.holds(describe(x.shape, x.dtype)[1]):
            describe, self._view = LAYOUTS["column"]
        self._device = device
        self._before = np.empty(*describe(x.shape, x.dtype))
        _bytes(self._before)[:] = 1
        self._view(self._before)[...] = x
        self._block = device.put(self._before.copy())
        self.array = self._view(self._block)

    def assert_untouched(self):
        assert same(self._device.get(self._block), self._before), "an array was changed"

    def assert_surroundings_untouched(self):
        self._view(self._before)[...] = self._view(self._device.get(self._block))
        assert same(self._device.get(self._block), self._before), "a write went astray"


def _bytes(x):
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def native(x):
    return x if x.dtype.isnative and not x.dtype.names else x.astype(x.dtype.newbyteorder("="))


def same(a, b):
    """Equal in every element, NaN included, whatever the padding between fields holds."""
    if a.dtype.names:
        return all(same(a[name], b[name]) for name in a.dtype.names)
    if a.dtype == b.dtype and np.array_equal(_bytes(a), _bytes(b)):
        return True
    return bool(np.all((a == b) | ((a != a) & (b != b))))


def assert_same(actual, expected, *, roundings=0, scale=0):
    """Equal in shape, dtype (but for byte order) and value. `scale` is that of rounded terms."""
    assert isinstance(actual, np.ndarray), f"expected an array, got {actual!r}"
    actual, expected = native(actual), native(np.asarray(expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if same(actual, expected):
        return
    if roundings and expected.dtype in FLOATS + COMPLEXES:
        if expected.dtype in SHORT_FLOATS:
            roundings = 1
        limits = ml_dtypes.finfo(expected.dtype)
        wide = np.clongdouble if expected.dtype in COMPLEXES else np.longdouble
        rtol = roundings * float(limits.eps)
        atol = float(limits.tiny) + rtol * scale
        np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol, atol)
    else:
        np.testing.assert_array_equal(actual, expected)


class Host:
    """Where the tests' arrays live. Another `device` fixture reruns them somewhere else."""

    def holds(self, dtype):
        """Whether arrays of this dtype, in this byte order, can live here."""
        return True

    def put(self, x):
        """A NumPy array's values here, with the same shape and strides."""
        return x

    def get(self, x):
        """The NumPy form of an array, which must live here."""
        return x
