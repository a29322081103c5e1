"""The copy kernel against NumPy, byte for byte, with the bytes around each piece watched."""

import itertools

import cupy
import gpus
import numpy as np
import pytest

from mpicoll import strided
from mpicoll.strided import _gpu, _recipes
from mpicoll.strided._recipes import Method

DTYPES = ["u1", "f2", "f4", "f8", "c16"]


class Memory:
    """The same random bytes on the host and on the device, and views that are alike in both."""

    def __init__(self, nbytes, seed):
        self.host = np.random.default_rng(seed).integers(256, size=nbytes + 64, dtype=np.uint8)
        self.device = cupy.asarray(self.host)

    def array(self, shape, dtype, offset=0):
        return np.ndarray(shape, dtype, self.host, offset)

    def twin(self, view):
        offset = view.ctypes.data - self.host.ctypes.data if view.size else 0
        return cupy.ndarray(view.shape, view.dtype, self.device.data + offset, view.strides)

    def assert_alike(self):
        np.testing.assert_array_equal(self.device.get(), self.host)


def check(dst, src, pairs):
    """Copies the pairs on both sides, and gives the kernel's methods."""
    twins = [(dst.twin(d), src.twin(s)) for d, s in pairs]
    _gpu.copy_pieces(twins)
    raw = [[view.view(f"V{view.itemsize}") for view in pair] for pair in pairs]
    for target, values in [(d, s.copy()) for d, s in raw]:
        target[...] = values
    dst.assert_alike()
    src.assert_alike()
    batches = _gpu._batches([pair for pair in twins if pair[0].size])
    return {_recipes.recipe(b.geometry, _recipes._alignment(b)).method for b in batches}


def permute(shape, order, dtype, offset=0):
    nbytes = np.prod(shape) * np.dtype(dtype).itemsize
    dst, src = Memory(nbytes, 1), Memory(nbytes, 2)
    source = src.array(shape, dtype, offset).transpose(order)
    (method,) = check(dst, src, [(dst.array(source.shape, dtype), source)])
    return method


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(256, 128), (131, 67), (1100, 65), (4000, 3), (2, 5000)])
def test_transposes(shape, dtype):
    assert permute(shape, (1, 0), dtype) in (Method.TILES, Method.PACKED_TILES)


@pytest.mark.parametrize("shape", [(260, 132), (8000, 3), (3, 8000), (8000, 4), (2, 9000)])
@pytest.mark.parametrize("dtype", ["u1", "f2"])
def test_small_items_move_in_packs_where_they_are_aligned(shape, dtype):
    assert permute(shape, (1, 0), dtype) is Method.PACKED_TILES
    assert permute(shape, (1, 0), dtype, offset=2) is Method.TILES


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_permutation_of_four_axes(dtype):
    for shape in [(4, 36, 20, 8), (3, 17, 33, 5)]:
        for order in itertools.permutations(range(4)):
            permute(shape, order, dtype)


def test_many_short_axes():
    assert permute((2,) * 14, range(13, -1, -1), "f4") is Method.TILES


@pytest.mark.parametrize("dtype", ["V3", "V12", "V40", "V200"])
def test_items_of_odd_sizes(dtype):
    permute((70, 45), (1, 0), dtype, offset=1)


@pytest.mark.parametrize("width", [128, 143, 160])
def test_long_runs_at_every_alignment(width):
    dst, src = Memory(64 * 400, 1), Memory(64 * 400, 2)
    # The pitches differ by one byte, so that the rows and starts take every pair of offsets.
    for start in range(16):
        pair = dst.array((64, 301), "u1", start)[:, :width], src.array((64, 302), "u1")[:, :width]
        assert check(dst, src, [pair]) == {Method.RUNS}


def concatenation(rows, widths, dtype):
    itemsize = np.dtype(dtype).itemsize
    dst, src = (Memory(rows * sum(widths) * itemsize, seed) for seed in (1, 2))
    out = dst.array((rows, sum(widths)), dtype)
    starts = itertools.accumulate(widths, initial=0)
    pairs = [
        (out[:, at : at + width], src.array((rows, width), dtype, at * rows * itemsize))
        for at, width in zip(starts, widths, strict=False)
    ]
    return dst, src, pairs


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", [[1, 1, 1], [2] * 8, [4, 0, 3, 1, 9], [7] * 90])
def test_narrow_parts_go_side_by_side(widths, dtype):
    dst, src, pairs = concatenation(1031, widths, dtype)
    assert check(dst, src, pairs) == {Method.COLUMNS}
    assert check(src, dst, [(part, whole[::-1]) for whole, part in pairs]) == {Method.COLUMNS}


def test_blocks_that_take_several_rounds(monkeypatch):
    monkeypatch.setattr(_recipes, "_BYTES_PER_ROUND", 50_000)
    permute((500, 300), (1, 0), "f4")
    for rows, widths in [(20_000, [1, 2]), (1500, [9] * 70), (40, [4093, 700]), (700, [100, 28])]:
        check(*concatenation(rows, widths, "f2"))


def random_view(random, memory, shape, dtype, may_repeat):
    order = random.permutation(len(shape))
    steps = random.choice([1, 1, 1, 1, -1, 2], len(shape))
    whole = [shape[k] * abs(steps[k]) + random.choice([0, 0, 1, 4]) for k in order]
    if np.prod(whole) * np.dtype(dtype).itemsize > len(memory.host) - 64:
        return random_view(random, memory, shape, dtype, may_repeat)
    view = memory.array(whole, dtype, random.choice([0, 0, 0, 1, 2, 4, 8]))
    view = view.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    view = view[(*map(slice, shape), ...)]
    return (
        np.broadcast_to(view[:1], shape) if may_repeat and shape and random.random() < 0.1 else view
    )


def test_random_views():
    random = np.random.default_rng(0)
    dst, src = Memory(1 << 20, 1), Memory(1 << 20, 2)
    methods = set()
    for _ in range(400):
        shape = tuple(
            random.choice([1, 2, 3, 4, 8, 31, 64, 200, 1500], random.integers(5)).tolist()
        )
        dtype = random.choice([*DTYPES, "u1", "V6"])
        if np.prod(shape) * np.dtype(dtype).itemsize < 200_000:
            views = [random_view(random, side, shape, dtype, side is src) for side in (dst, src)]
            methods |= check(dst, src, [tuple(views)])
    assert methods == set(Method)


def test_overlapping_sources_are_read_first():
    memory = Memory(100 * 100 * 4, 1)
    x = memory.array((100, 100), "f4")
    for pairs in [(x, x.T)], [(x[1:], x[:-1])], [(x[:50], x[50:]), (x[50:], x[:50])]:
        check(memory, memory, pairs)


def test_overlap_is_seen_between_separate_imports():
    x = cupy.arange(100_000)
    strided.copy(cupy.from_dlpack(x[:-7]), cupy.from_dlpack(x[7:]))
    assert x[:-7].get().tolist() == list(range(7, 100_000))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concatenate_alike_parts(axis):
    hosts = [np.arange(60.0).reshape(3, 4, 5).T + 100 * k for k in range(70)]
    parts = [cupy.asarray(host.T).T for host in hosts]
    expected = np.concatenate(hosts, axis)
    np.testing.assert_array_equal(_gpu.join_alike(parts, axis, None).get(), expected)
    out = cupy.zeros(expected.shape)[::-1, ::-1, ::-1]
    assert strided.concatenate(parts, axis, out=out) is out
    np.testing.assert_array_equal(out.get(), expected)


def test_concatenate_unlike_parts_and_into_themselves():
    x = cupy.arange(12).reshape(4, 3)
    host = x.get()
    joined = strided.concatenate([x[:1], x[1:, ::-1]])
    np.testing.assert_array_equal(joined.get(), np.concatenate([host[:1], host[1:, ::-1]]))
    strided.concatenate([x[2:], x[:2]], out=x)
    np.testing.assert_array_equal(x.get(), np.roll(host, 2, axis=0))
    with pytest.raises(ValueError, match="out"):
        strided.concatenate([x, x], out=x)
    with pytest.raises((TypeError, ValueError), match="float32"):
        strided.concatenate([x, x], out=cupy.empty((8, 3), "f4"))


def test_a_copy_follows_the_current_stream():
    with cupy.cuda.Stream(non_blocking=True):
        x, y = cupy.zeros((50, 40)), cupy.zeros((40, 50))
        values = np.arange(2000.0).reshape(50, 40)
        gpus.slowly_fill(x, values)
        strided.copy(y, x.T)
        np.testing.assert_array_equal(y.get(), values.T)


@gpus.needs_standin
def test_one_launch_serves_all_methods_and_any_number_of_pieces():
    dst, src, pairs = concatenation(1031, [1] * 300 + [131], "u1")
    square = slice(0, 128), slice(300, 428)
    pairs[-1] = pairs[-1][0][200:], pairs[-1][1][200:]
    whole = dst.array((1031, 431), "u1")
    pairs += [(whole[square], src.array((128, 128), "u1").T), (whole[150, 300:305], src.host[:5])]
    with gpus.counting() as used:
        assert len(check(dst, src, pairs)) == 4
    assert used["cuLaunchKernel"] == 1


@gpus.needs_gpus(2)
def test_arrays_on_other_gpus():
    x = cupy.arange(6).reshape(2, 3)
    with cupy.cuda.Device(1):
        y = cupy.empty((3, 2), x.dtype)
    _gpu.copy_pieces([(y, x.T)])
    assert y.get().tolist() == [[0, 3], [1, 4], [2, 5]]
    joined = strided.concatenate([y, y])
    assert joined.device.id == 1 and joined.get().tolist() == 2 * y.get().tolist()


@pytest.mark.parametrize("shape", [(3, 5), (3, 300), (1024, 3), (64, 64)])
def test_offsets_past_32_bits(shape):
    """Only the pages that the rows touch are ever committed on the host."""
    runtime, cuda = cupy.cuda.runtime, cupy.cuda
    pitch = (1 << 32) // (shape[0] - 1) + 1
    nbytes = pitch * shape[0]
    address = runtime.malloc(nbytes)
    try:
        memory = cuda.MemoryPointer(cuda.UnownedMemory(address, nbytes, None), 0)
        far = cupy.ndarray(shape, "u1", memory, (pitch, 1))
        values = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        strided.copy(far, cupy.asarray(values))
        np.testing.assert_array_equal(far.get(), values)
        back = cupy.zeros(shape[::-1], "u1")
        strided.copy(back, far.T)
        np.testing.assert_array_equal(back.get(), values.T)
    finally:
        runtime.free(address)


@gpus.needs_real
def test_more_than_32_bits_of_elements():
    x = cupy.zeros(((1 << 31) + 8, 2), "u1")
    x[-3:] = cupy.arange(1, 7).reshape(3, 2)
    y = cupy.zeros(x.shape[::-1], "u1")
    strided.copy(y, x.T)
    assert y[:, -4:].get().tolist() == [[0, 1, 3, 5], [0, 2, 4, 6]]
