"""distribute, assemble, redistribute and exchange_halo against slices of one whole array."""

import itertools
import math

import numpy as np
import pytest
from calls import assert_in_step, blamed, noted, refused
from samples import LAYOUTS, RECORD, Placed, assert_same, sample

import mpicoll
from mpicoll import Layout

UNFILLED = -7


def grids(shape, size):
    """Every grid of this many ranks."""
    options = itertools.product(range(1, size + 1), repeat=len(shape))
    return [Layout(shape, grid) for grid in options if math.prod(grid) == size]


def ragged(shape, size, seed):
    """Boxes from random cuts, some of them empty, dealt out in a random order."""
    random = np.random.default_rng(seed)
    boxes = [[slice(0, length) for length in shape]]
    while len(boxes) < size:
        box, axis = boxes.pop(random.integers(len(boxes))), random.integers(len(shape))
        at = random.integers(box[axis].start, box[axis].stop + 1)
        for half in (slice(box[axis].start, at), slice(at, box[axis].stop)):
            boxes.append([*box[:axis], half, *box[axis + 1 :]])
    return Layout.from_boxes(shape, [boxes[i] for i in random.permutation(size)])


def layouts(shape, size):
    return [*grids(shape, size), *(ragged(shape, size, seed) for seed in range(2))]


def slabs(comm, shape, axis):
    return Layout(shape, [comm.size if a == axis else 1 for a in range(len(shape))])


def block(comm, whole, layout):
    return whole[..., *layout.slices(comm.rank)]


def call(comm, started, name, *arguments, **options):
    if started:
        return getattr(comm.start, name)(*arguments, **options).wait()
    return getattr(comm, name)(*arguments, **options)


def padded_block(comm, whole, layout, width, periodic):
    """This rank's padded block before and after an exchange."""
    ndim = len(layout.shape)
    after = whole
    widths, wraps = np.broadcast_to(width, ndim), np.broadcast_to(periodic, ndim)
    for axis, cut, cells, wrap in zip(
        range(-ndim, 0), layout.slices(comm.rank), widths, wraps, strict=True
    ):
        indices = np.arange(cut.start - cells, cut.stop + cells)
        after = after.take(indices, axis, mode="wrap")
        if not wrap:
            np.moveaxis(after, axis, 0)[(indices < 0) | (indices >= whole.shape[axis])] = UNFILLED
    before = np.full_like(after, UNFILLED)
    own = [slice(w, w + n) for w, n in zip(widths, layout.local_shape(comm.rank), strict=True)]
    before[..., *own] = block(comm, whole, layout)
    return before, after


SHAPES = [((), (7,)), ((), (5, 6)), ((3,), (2, 7)), ((2, 1), (4, 3, 5)), ((), (3, 0)), ((0,), (5,))]


@pytest.mark.parametrize(("leading", "shape"), SHAPES, ids=str)
def test_distribute_and_assemble(comm, device, leading, shape):
    whole = sample(leading + shape)
    for turn, layout in enumerate(layouts(shape, comm.size)):
        root, started = turn % comm.size, turn % 3 == 1
        with noted(layout, root, started):
            x = device.put(whole) if comm.rank == root else None
            mine = call(comm, started, "distribute", x, layout, root=root)
            assert_same(device.get(mine), block(comm, whole, layout))
            assert_same(device.get(call(comm, started, "assemble", mine, layout)), whole)
            on_root = call(comm, started, "assemble", mine, layout, root=root)
            if comm.rank == root:
                assert_same(device.get(on_root), whole)
            else:
                assert on_root is None


@pytest.mark.parametrize(("leading", "shape"), SHAPES, ids=str)
def test_redistribute_between_any_two_layouts(comm, device, leading, shape):
    whole = sample(leading + shape, "int32")
    for turn, (src, dst) in enumerate(itertools.product(layouts(shape, comm.size), repeat=2)):
        with noted(src, dst):
            x = device.put(block(comm, whole, src).copy())
            result = call(comm, turn % 5 == 1, "redistribute", x, src, dst)
            assert_same(device.get(result), block(comm, whole, dst))


@pytest.mark.parametrize("dtype", ["uint8", "complex128", RECORD], ids=["u1", "c16", "record"])
def test_ranks_may_differ_in_memory_layout(comm, device, dtype):
    if not device.holds(np.dtype(dtype)):
        pytest.skip("the device lacks this dtype")
    shape, names = (9, 10), list(LAYOUTS)
    whole, src, dst = sample((2, *shape), dtype), slabs(comm, shape, 0), slabs(comm, shape, 1)
    for turn in range(len(names)):
        first, second = (names[(turn + step * comm.rank + step) % len(names)] for step in (1, 2))
        with noted(first, second):
            x = Placed(block(comm, whole, src), first, device)
            for name, layout_arguments, expected in [
                ("redistribute", (src, dst), block(comm, whole, dst)),
                ("assemble", (src,), whole),
            ]:
                out = Placed(np.zeros_like(expected), second, device)
                assert getattr(comm, name)(x.array, *layout_arguments, out=out.array) is out.array
                assert_same(device.get(out.array), expected)
                out.assert_surroundings_untouched()
            x.assert_untouched()
            mine = comm.distribute(Placed(whole, first, device).array, dst, root=turn % comm.size)
            assert_same(device.get(mine), block(comm, whole, dst))


@pytest.mark.parametrize("order", ["C", "F"])
def test_blocks_larger_than_the_transports_buffers(comm, order):
    shape = (101, 130, 67)
    whole = sample(shape)
    src, dst = slabs(comm, shape, 0), slabs(comm, shape, 2)
    x = np.asarray(comm.distribute(whole if comm.rank == 0 else None, src), order=order)
    moved = comm.redistribute(x, src, dst)
    assert_same(moved, block(comm, whole, dst))
    assert_same(comm.assemble(moved, dst), whole)
    before, after = padded_block(comm, whole, dst, 9, True)
    assert_same(comm.exchange_halo(np.asarray(before, order=order), dst, 9, True), after)


def test_out_may_share_memory_with_the_input(comm):
    shape = (150 * comm.size, 150 * comm.size)
    whole, rows, columns = sample(shape), slabs(comm, shape, 0), slabs(comm, shape, 1)
    x = block(comm, whole, rows).copy()
    out = x.reshape(columns.local_shape(comm.rank))
    comm.redistribute(x, rows, columns, out=out)
    assert_same(out, block(comm, whole, columns))

    for place in (comm.rank, comm.size - 1 - comm.rank):
        out = np.zeros(shape)
        x = out[columns.slices(place)]
        x[...] = block(comm, whole, columns)
        assert_same(comm.assemble(x, columns, out=out), whole)


def test_a_new_result_never_aliases_the_input(comm):
    layout = slabs(comm, (8,), 0)
    whole = sample(8)
    x = comm.distribute(whole, layout)
    assert not np.shares_memory(x, whole)
    assert not np.shares_memory(comm.redistribute(x, layout, layout), x)
    assert not np.shares_memory(comm.assemble(x, layout), x)


@pytest.mark.parametrize(
    ("leading", "shape", "width", "periodic"),
    [
        ((), (9,), 1, False),
        ((), (9,), 2, True),
        ((), (2,), 1, True),  # Empty blocks
        ((), (5,), 4, False),  # Wider than the neighbour's block
        ((), (3,), 7, True),  # Wider than the whole array
        ((), (5, 6), 0, True),
        ((3,), (5, 6), 1, False),
        ((2, 2), (5, 6), (3, 1), (True, False)),
        ((), (4, 5, 3), 1, True),
        ((), (4, 5, 3), (0, 4, 2), (True, False, True)),
    ],
    ids=str,
)
def test_exchange_halo(comm, device, leading, shape, width, periodic):
    whole, names = sample(leading + shape), list(LAYOUTS)
    for turn, layout in enumerate(layouts(shape, comm.size)):
        before, after = padded_block(comm, whole, layout, width, periodic)
        x = Placed(before, names[(turn + comm.rank) % len(names)], device)
        with noted(layout):
            call(comm, turn % 2, "exchange_halo", x.array, layout, width, periodic)
            assert_same(device.get(x.array), after)
            x.assert_surroundings_untouched()


def test_repeated_exchanges_follow_the_array_and_its_values(comm):
    layout = slabs(comm, (8, 8), 1)
    arrays = [padded_block(comm, np.zeros((8, 8)), layout, 1, True)[0] for _ in range(2)]
    for step in range(6):
        before, after = padded_block(comm, sample((8, 8), seed=step), layout, 1, True)
        x = arrays[step % 2]
        x[...] = before
        comm.exchange_halo(x, layout, periodic=True)
        assert_same(x, after)


def test_started_calls_overlap_and_leave_own_cells_readable(comm):
    shape = (40, 50)
    whole, rows, columns = sample(shape), slabs(comm, shape, 0), slabs(comm, shape, 1)
    x, after = padded_block(comm, whole, rows, 1, True)
    own = x[1:-1, 1:-1]
    exchanged = comm.start.exchange_halo(x, rows, periodic=True)
    moved = comm.start.redistribute(own, rows, columns)
    joined = comm.start.assemble(own, rows)
    assert_same(own, block(comm, whole, rows))
    assert_same(joined.wait(), whole)
    assert_same(moved.wait(), block(comm, whole, columns))
    exchanged.wait()
    assert_same(x, after)


@pytest.mark.mpi(min_size=2)
def test_equal_layouts_agree_however_they_were_made(comm):
    grid = slabs(comm, (9, 4), 0)
    boxes = Layout.from_boxes(grid.shape, map(grid.slices, range(comm.size)))
    whole = sample(grid.shape)
    assert_same(comm.assemble(block(comm, whole, grid), boxes if comm.rank else grid), whole)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("started", [False, True])
def test_ranks_that_disagree_get_mismatch_error(comm, started):
    shape = (12, 12)
    odd = comm.rank == comm.size - 1
    rows = slabs(comm, shape, 0)
    mine = slabs(comm, shape, int(odd))

    def mismatch(words, name, *arguments, **options):
        with noted(name, words), refused(comm, mpicoll.MismatchError, words):
            call(comm, started, name, *arguments, **options)

    def ones(layout, width=0, leading=(), dtype=float):
        return np.ones([*leading, *(n + 2 * width for n in layout.local_shape(comm.rank))], dtype)

    out, whole = np.zeros(rows.local_shape(comm.rank)), np.zeros(shape)
    both = r"(?s)Layout\(\(12, 12\), \(\d, 1\)\).*Layout\(\(12, 12\), \(1, \d\)\)"
    mismatch(both, "distribute", whole, mine)
    mismatch(both, "assemble", ones(mine), mine, out=whole)
    mismatch(both, "redistribute", ones(mine), mine, rows, out=out)
    mismatch(both, "redistribute", ones(rows), rows, mine)
    mismatch(both, "exchange_halo", ones(mine, 1), mine)
    mismatch("root", "distribute", whole, rows, root=int(odd))
    mismatch("root", "assemble", ones(rows), rows, root=0 if odd else None, out=whole)
    mismatch("dtype", "redistribute", ones(rows, dtype="i8" if odd else "f8"), rows, rows)
    mismatch("leading", "redistribute", ones(rows, leading=[2 + odd]), rows, rows)
    mismatch("width", "exchange_halo", ones(rows, 1 + odd), rows, 1 + odd)
    x = ones(rows, 1) * comm.rank
    mismatch("periodic", "exchange_halo", x, rows, periodic=odd)
    assert not out.any() and not whole.any() and (x == comm.rank).all()


@pytest.mark.mpi(min_size=2)
def test_layouts_that_differ_only_in_other_ranks_boxes(comm):
    layout = Layout(10 * comm.size + (comm.rank == 0), comm.size)
    with refused(comm, mpicoll.MismatchError, "layout"):
        comm.assemble(np.ones(layout.local_shape(comm.rank)), layout)


def test_one_ranks_bad_argument_raises_everywhere(comm):
    culprit = comm.size - 1
    layout = slabs(comm, (12, 6), 0)
    x = np.ones(layout.local_shape(comm.rank))
    padded, out = np.pad(x, 1), np.zeros_like(x)
    frozen = np.broadcast_to(padded, padded.shape)
    good = {
        "distribute": {"x": np.ones((12, 6)), "layout": layout, "root": culprit},
        "assemble": {"x": x, "layout": layout},
        "redistribute": {"x": x, "src": layout, "dst": layout, "out": out},
        "exchange_halo": {"x": padded, "layout": layout},
    }
    for name, bad, words in [
        ("distribute", {"x": np.ones((6, 12))}, r"shape \(6, 12\)"),
        ("distribute", {"x": None}, "None"),
        ("assemble", {"x": x[1:]}, "x has shape"),
        ("assemble", {"out": x[1:]}, "out has shape"),
        ("assemble", {"root": comm.size}, "root"),
        ("assemble", {"layout": (12, 6)}, "must be a Layout"),
        ("redistribute", {"dst": Layout((12, 6), (comm.size + 1, 1))}, "communicator has"),
        ("redistribute", {"dst": slabs(comm, (6, 12), 0)}, "one shape"),
        ("redistribute", {"out": out.astype("f4")}, "float32"),
        ("exchange_halo", {"x": x}, "with a halo"),
        ("exchange_halo", {"x": frozen}, "read-only"),
        ("exchange_halo", {"width": -1}, "negative"),
        ("exchange_halo", {"width": 1.5}, "integer"),
        ("exchange_halo", {"width": (1, 1, 1)}, "each axis"),
        ("exchange_halo", {"periodic": "yes"}, "True or False"),
    ]:
        with noted(name, bad), blamed(comm, culprit, match=words):
            getattr(comm, name)(**good[name] | (bad if comm.rank == culprit else {}))
    assert not out.any()
    assert_same(padded, np.pad(x, 1))
    assert_in_step(comm)
