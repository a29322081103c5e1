"""Staggered layouts, boundaries, assemble(index=) and reduce_axes, against NumPy on the whole."""

import itertools

import numpy as np
import pytest
from calls import blamed, noted, refused, twice
from mpi4py import MPI
from ranks.test_blocks import block, call, ragged
from samples import BFLOAT16, assert_same, sample

import mpicoll
from mpicoll import Layout, io

pytestmark = [pytest.mark.any_size, pytest.mark.transports("mpi", "shm", "block")]

UNFILLED = -7


def layouts(shape, size):
    """Most have empty ranks if there are many."""
    cells = Layout.balanced((shape[0] - 1, *shape[1:]), size) if shape[0] else None
    return [
        Layout.balanced(shape, size),
        Layout.balanced(shape, size, whole=range(len(shape) - 1)),
        ragged(shape, size, 1),
        *([cells.staggered(0)] if cells else []),
    ]


def whole_padded(whole, width, boundary):
    """np.pad, one axis after the other. What lies past an edge with no boundary is UNFILLED."""
    extra = whole.ndim - len(width)
    for axis, (sides, mode) in enumerate(zip(width, boundary, strict=True), extra):
        pads = [sides if each == axis else (0, 0) for each in range(whole.ndim)]
        if isinstance(mode, str):
            whole = np.pad(whole, pads, mode)
        else:
            whole = np.pad(whole, pads, constant_values=mode or 0)
    for axis, ((before, after), mode) in enumerate(zip(width, boundary, strict=True), extra):
        if mode is None:
            layers = np.moveaxis(whole, axis, 0)
            layers[:before] = layers[len(layers) - after :] = UNFILLED
    return whole


def window(padded, layout, rank, width, corners=True):
    """A rank's padded block of that, and the index of its own cells there."""
    cuts = list(zip(layout.slices(rank), width, strict=True))
    found = padded[..., *(slice(cut.start, cut.stop + sum(sides)) for cut, sides in cuts)].copy()
    own = [slice(sides[0], sides[0] + cut.stop - cut.start) for cut, sides in cuts]
    if not corners:
        places = np.indices(found.shape[-len(own) :], sparse=True)
        outside = sum(
            (at < cut.start) | (at >= cut.stop) for at, cut in zip(places, own, strict=True)
        )
        found[..., outside > 1] = UNFILLED
    return found, (..., *own)


def before_and_after(comm, whole, layout, width, boundary, corners=True):
    after, own = window(whole_padded(whole, width, boundary), layout, comm.rank, width, corners)
    before = np.full_like(after, UNFILLED)
    before[own] = after[own]
    return before, after


def make_halo(comm, layout, width, boundary, **options):
    periodic = [mode == "wrap" for mode in boundary]
    modes = [3 if mode == "wrap" else mode for mode in boundary]
    return comm.halo(layout, width, periodic, boundary=modes, **options)


MODES = ["edge", "reflect", "symmetric", "wrap", 5, None]
HALOS = [
    *(((4,), [(9, 2)], [mode]) for mode in MODES),
    ((1,), [(2, 3)], ["reflect"]),
    *(((5, 4), [(2, 1), (1, 3)], pair) for pair in itertools.product(MODES, MODES[1::2])),
    ((5, 4), [(1, 1), (1, 1)], [1, 2]),
    ((5, 4), [(1, 1), (1, 1)], [1, "edge"]),
    ((3, 2, 4), [(1, 2), (3, 3), (0, 1)], ["symmetric", "reflect", 0]),
]


@pytest.mark.parametrize("corners", [True, False])
def test_boundaries_are_those_of_np_pad(comm, device, corners):
    for turn, (shape, width, boundary) in enumerate(HALOS):
        whole = sample((2,) * (turn % 2) + shape)
        layout, started = layouts(shape, comm.size)[turn % 4], turn % 3 == 0
        with (
            noted(layout, width, boundary),
            make_halo(comm, layout, width, boundary, corners=corners) as halo,
        ):
            before, after = before_and_after(comm, whole, layout, width, boundary, corners)
            x = device.put(before)
            assert call(halo, started, "forward", x) is x
            assert_same(device.get(x), after)


@pytest.mark.parametrize("corners", [True, False])
def test_reverse_is_the_adjoint(comm, device, corners):
    for turn, (shape, width, boundary) in enumerate(HALOS):
        layout = layouts(shape, comm.size)[(turn + 1) % 4]
        # Each cell of a padded block holds the number of the cell that it copies, or UNFILLED.
        modes = [mode if isinstance(mode, str) else None for mode in boundary]
        sources = whole_padded(np.arange(np.prod(shape)).reshape(shape), width, modes)
        expected = np.zeros(np.prod(shape), np.int64)
        for rank in range(comm.size):
            copied, own = window(sources, layout, rank, width, corners)
            terms = np.random.default_rng(rank).integers(1000, size=copied.shape)
            np.add.at(expected, copied[copied >= 0], terms[copied >= 0])
            if rank == comm.rank:
                mine, interior = terms, own
        with (
            noted(layout, width, boundary),
            make_halo(comm, layout, width, boundary, corners=corners) as halo,
        ):
            x = call(halo, turn % 3 == 0, "reverse", device.put(mine.copy()))
            mine[interior] = block(comm, expected.reshape(shape), layout)
            assert_same(device.get(x), mine)


def staggered_fields(comm):
    cells = Layout.balanced((5, 6), comm.size)
    grids = {"u": cells.staggered(1), "h": cells, "v": cells.staggered(0)}
    dtypes = {"u": "float32", "h": "int64", "v": "float64"}
    return grids, {key: sample(grid.shape, dtypes[key]) for key, grid in grids.items()}


def test_a_dict_of_layouts(comm, device):
    (grids, wholes), width = staggered_fields(comm), [(1, 2), (1, 2)]
    boundary = {"u": ("edge", 0), "v": (0, "reflect"), "h": ("symmetric", "symmetric")}
    pairs = {k: before_and_after(comm, wholes[k], grids[k], width, boundary[k]) for k in grids}
    order = list(grids)[:: 1 if comm.rank % 2 else -1]
    with comm.halo({key: grids[key] for key in order}, width, boundary=boundary) as halo:
        fields = halo.forward({key: device.put(pairs[key][0]) for key in order})
        for key, (_, after) in pairs.items():
            assert_same(device.get(fields[key]), after)

        chosen = {"u": "max", "h": "sum", "v": MPI.REPLACE}
        terms = {key: sample(x.shape, x.dtype, comm.rank) for key, x in fields.items()}
        found = halo.start.reverse({k: device.put(x.copy()) for k, x in terms.items()}, chosen)
        for key in grids:
            with comm.halo(grids[key], width, boundary=boundary[key]) as alone:
                assert_same(device.get(found.wait()[key]), alone.reverse(terms[key], chosen[key]))


def test_a_function_reduces_a_dict_of_layouts(comm):
    grids, _ = staggered_fields(comm)
    shapes = {key: np.add(grid.local_shape(comm.rank), 2) for key, grid in grids.items()}
    terms = {key: sample(tuple(shape), "float64", comm.rank) for key, shape in shapes.items()}
    with comm.halo(grids, boundary="edge") as halo:
        found = halo.reverse({key: x.copy() for key, x in terms.items()}, lambda a, b: a + b)
        for key, x in halo.reverse(terms).items():
            assert_same(found[key], x)


@pytest.mark.parametrize("dtype", [">f4", "longdouble", "complex64", BFLOAT16], ids=str)
def test_a_constant_takes_the_dtype_and_the_strides(comm, dtype):
    layout, whole = Layout.balanced((4, 5), comm.size), np.ones((4, 5), dtype)
    before, after = before_and_after(comm, whole, layout, [(1, 1)] * 2, [0.1, np.nan])
    with comm.halo(layout, boundary=[0.1, np.nan]) as halo:
        assert_same(halo.forward(before.copy("F")), after)


def test_bad_halos(comm):
    layout = Layout.balanced((4, 5), comm.size)
    x = np.zeros(np.add(layout.local_shape(comm.rank), 2), np.uint8)
    for boundary, message in [
        ("mirror", '"edge", "reflect"'),
        ([0, 0, 0], "one for each axis"),
        ([(0, 1), 0], "a number or None"),
        ({"u": 0}, "dict of layouts"),
    ]:
        with blamed(comm, 0, match=message):
            comm.halo(layout, boundary=0 if comm.rank else boundary)
    with refused(comm, ValueError, "needs cells to copy"):
        comm.halo(Layout.balanced((4, 0), comm.size), boundary="edge")
    with refused(comm, TypeError, r"layout\['u'\] must be a Layout"):
        comm.halo({"u": (4, 5)})
    for number in 0.5, -1, np.nan, 1j:
        with refused(comm, ValueError, "cannot hold in its dtype uint8"):
            comm.halo(layout, boundary=number).forward(x)
    for fields in x, {"v": x}:
        with refused(comm, ValueError, r"layout has \['u'\]"):
            comm.halo({"u": layout}).forward(fields)
    comm.halo(layout, boundary=0.0 if comm.rank else 0).close()
    if comm.size > 1:
        with refused(comm, mpicoll.MismatchError, "boundary"):
            comm.halo(layout, boundary="edge" if comm.rank else "symmetric")
        with refused(comm, mpicoll.MismatchError, r"layout\['u'\]"):
            comm.halo({"u": layout if comm.rank else layout.staggered(0)})


INDICES = [
    *np.s_[1, -1, :, ..., (), ::-1, 5:2, 1 :: 10**30],
    np.s_[..., 3],
    np.s_[1, 2, 3],
    np.s_[1, 2, 3, ...],
    np.s_[:, ::2, 1::3],
    np.s_[::-1, 5:0:-2, ::-3],
    np.s_[0, ..., -100:100],
    np.s_[:, np.int8(-2), 2:-1],
]


def test_assemble_a_part(comm, device):
    whole = sample((2, 7, 9))
    for turn, (layout, index) in enumerate(itertools.product(layouts((7, 9), comm.size), INDICES)):
        root, started = None if turn % 2 else turn % comm.size, turn % 3 == 0
        with noted(layout, index, root):
            x = device.put(block(comm, whole, layout).copy())
            found = call(comm, started, "assemble", x, layout, root=root, index=index)
            if root not in (None, comm.rank):
                assert found is None
            elif isinstance(x, np.ndarray) and np.isscalar(whole[index]):
                assert type(found) is np.float64 and found == whole[index]
            else:
                assert_same(device.get(found), whole[index])


def test_assemble_a_part_of_a_dict_into_out(comm, device):
    layout = Layout.balanced((7, 9), comm.size)
    wholes = {"wind": sample((2, 7, 9)), "mask": sample((7, 9), "int8")}
    fields = {key: device.put(block(comm, x, layout).copy()) for key, x in wholes.items()}
    out = {key: device.put(np.zeros_like(wholes[key][1, ::-2])) for key in reversed(wholes)}
    assert comm.assemble(fields, layout, index=np.s_[1, ::-2], out=out) is out
    for key, whole in wholes.items():
        assert_same(device.get(out[key]), whole[1, ::-2])


def test_a_part_of_a_huge_array_costs_only_its_size(comm):
    layout = Layout.balanced((10**6, 10**6), comm.size)
    x = np.broadcast_to(comm.rank, layout.local_shape(comm.rank))
    cells = np.moveaxis(np.mgrid[: 10**6 : 10**5, : 10**6 : 10**5], 0, -1)
    found = comm.assemble(x, layout, index=np.s_[:: 10**5, :: 10**5])
    assert_same(found, layout.owner(cells))


def test_bad_indices(comm):
    layout = Layout.balanced((7, 9), comm.size)
    x = np.zeros(layout.local_shape(comm.rank))
    for index, kind in [
        (7, IndexError),
        ((0, 0, 0), IndexError),
        ((..., ...), IndexError),
        ([1, 2], TypeError),
        (True, TypeError),
        (np.s_[1.5:], TypeError),
        (np.s_[::0], ValueError),
    ]:
        with blamed(comm, 0, kind, "index"):
            comm.assemble(x, layout, index=0 if comm.rank else index)
    with blamed(comm, 0, ValueError, r"result has shape \(9,\)"):
        comm.assemble(x, layout, root=0, index=0, out=np.zeros(7))
    assert comm.assemble(x, layout, index=np.s_[-1:] if comm.rank else np.s_[6:7:5]).shape == (1, 9)
    for other in [1, None] * (comm.size > 1):
        with refused(comm, mpicoll.MismatchError, ": index"):
            comm.assemble(x, layout, index=0 if comm.rank else other)


NUMPY = {
    "sum": np.sum,
    "prod": np.prod,
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "and": np.bitwise_and.reduce,
    "or": np.bitwise_or.reduce,
    "xor": np.bitwise_xor.reduce,
}
AXES = [None, 0, 1, -1, (1, 2), (2, 0), ()]


def check_reduction(comm, device, whole, layout, axis, op, started=False):
    with noted(whole.dtype, layout, axis, op):
        expected = (NUMPY[op] if isinstance(op, str) else op.reduce)(whole, axis=axis)
        x = device.put(block(comm, whole, layout).copy())
        found = call(comm, started, "reduce_axes", x, layout, axis, op)
        if isinstance(x, np.ndarray):
            assert type(found) is type(expected)
            found = np.asarray(found)
        assert_same(device.get(found), expected, roundings=8 * (op in ("mean", np.hypot)))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32", "complex128"])
def test_reduce_axes(comm, device, dtype):
    # Sums and products of these are exact in any order.
    choices = [1, 1, 1, 0] if dtype == "bool" else [1, 2, 1, -1, -2]
    whole = np.random.default_rng(0).choice(choices, (2, 5, 4)).astype(dtype)
    names = list(NUMPY)[: 8 if whole.dtype.kind in "biu" else 5]
    grids = itertools.cycle(layouts((5, 4), comm.size))
    for turn, (op, axis) in enumerate(itertools.product(names, AXES)):
        check_reduction(comm, device, whole, next(grids), axis, op, turn % 3 == 0)


def test_reduce_axes_with_missing_values(comm, device):
    whole = np.abs(sample((2, 5, 4), "float32")).clip(0.5, 2)
    whole[0, 1] = whole[1, :, 2] = np.nan
    grids = itertools.cycle(layouts((5, 4), comm.size))
    chosen = ["min", "max", np.fmin, np.fmax, np.hypot, np.logical_and]
    for op, axis in itertools.product(chosen, AXES[:5]):
        check_reduction(comm, device, whole, next(grids), axis, op)


def test_reduce_axes_of_other_dtypes(comm, device):
    times = np.arange(20).reshape(5, 4).astype("M8[D]")
    times[1, 1] = "NaT"
    for layout, axis in itertools.product(layouts((5, 4), comm.size), [None, 0]):
        for whole, chosen in [
            (times, ["min", "max", np.fmin, np.fmax]),
            (times - times[0, 0], ["sum", "mean"]),
            (np.arange(20.0).reshape(5, 4).astype(">f8"), ["sum", "max"]),
            (np.full((5, 4), 60000, "float16"), ["mean", "min"]),
            (np.ones((5, 4), BFLOAT16), ["sum"]),
        ]:
            for op in chosen if device.holds(whole.dtype) else ():
                check_reduction(comm, device, whole, layout, axis, op)


def test_reduce_axes_of_a_dict(comm, device):
    layout = Layout.balanced((300, 200), comm.size)
    wholes = {"wind": np.arange(120_000.0).reshape(2, 300, 200), "land": sample((300, 200), "int8")}
    order = list(wholes)[:: 1 if comm.rank % 2 else -1]
    fields = {key: device.put(block(comm, wholes[key], layout).copy()) for key in order}
    for axis in -1, ():
        found = comm.reduce_axes(fields, layout, axis, {"wind": "mean", "land": "sum"})
        assert list(found) == order
        assert_same(device.get(found["wind"]), wholes["wind"].mean(axis))
        assert_same(device.get(found["land"]), wholes["land"].sum(axis))


def test_reduce_axes_without_cells(comm):
    layout = Layout.balanced((0, 3), comm.size)
    x = np.zeros(layout.local_shape(comm.rank))
    assert twice(comm, "reduce_axes", x, layout, 0, "prod").tolist() == [1, 1, 1]
    assert np.isnan(comm.reduce_axes(x, layout, op="mean"))
    assert comm.reduce_axes(x, layout, 1, "max").shape == (0,)
    with refused(comm, ValueError, "no cells"):
        comm.reduce_axes(x, layout, 0, "max")


def test_bad_reductions(comm):
    layout = Layout.balanced((7, 9), comm.size)
    x = np.zeros(layout.local_shape(comm.rank))
    for arguments, message in [
        ((x, layout, 2), "axes -2 to 1"),
        ((x, layout, (0, -2)), "twice"),
        ((x, layout, 0, np.subtract), "no fixed order"),
        ((x, layout, 0, max), "no fixed order"),
        ((x, layout, 0, "xor"), "bitwise"),
        ((x.astype("U1"), layout), "cannot be reduced"),
        ((np.zeros((8, 10)), layout), "must end in that"),
    ]:
        with blamed(comm, 0, match=message):
            comm.reduce_axes(*((x, layout) if comm.rank else arguments))
    for term, other in [("axis", 1), ("op", "mean")] * (comm.size > 1):
        with refused(comm, mpicoll.MismatchError, f": {term}"):
            comm.reduce_axes(x, layout, **{"axis": 0} | ({} if comm.rank else {term: other}))


def test_labels_count_on_axes_that_are_not_cut(comm):
    import xarray as xr  # The GPU's tests import this file, and do without it.

    layout = Layout((comm.size, 2), (comm.size, 1))

    def labelled(names):
        return xr.DataArray(np.ones((1, 2)), {"y": [comm.rank], "gas": names}, ["y", "gas"])

    assert comm.reduce_axes(labelled(["O2", "N2"]), layout, 0).tolist() == [comm.size] * 2
    out = xr.DataArray(np.zeros(2), dims="gas")
    assert (comm.assemble(labelled(["O2", "N2"]), layout, index=0, out=out) == 1).all()
    swapped = labelled(["O2", "N2"] if comm.rank else ["N2", "O2"])
    for name, options in [("reduce_axes", {}), ("assemble", {"index": 0})] * (comm.size > 1):
        with refused(comm, mpicoll.MismatchError, "labels"):
            getattr(comm, name)(swapped, layout, **options)


def test_files_take_staggered_layouts(comm, shared_path):
    grids, wholes = staggered_fields(comm)
    values = {key: io.Block(block(comm, wholes[key], grid), grid) for key, grid in grids.items()}
    io.save(comm, shared_path / "state", values)
    io.write(comm, shared_path / "u.npy", values["u"])
    cells = Layout.balanced((5, 6), comm.size, whole=0)
    u, v = cells.staggered(1), cells.staggered(0)
    loaded = io.load(comm, shared_path / "state", {"u": u, "v": v})
    assert_same(loaded["u"], block(comm, wholes["u"], u))
    assert_same(loaded["v"], block(comm, wholes["v"], v))
    assert_same(io.read(comm, shared_path / "u.npy", u), block(comm, wholes["u"], u))


def test_an_index_of_blocks_in_either_byte_order(comm):
    whole = np.arange(6.0 * comm.size).reshape(-1, 3)
    layout = mpicoll.Layout(whole.shape, (comm.size, 1))
    x = whole[layout.slices(comm.rank)].astype("<f8" if comm.rank else ">f8")
    assert_same(comm.assemble(x, layout, index=np.s_[:, 1]), whole[:, 1])
