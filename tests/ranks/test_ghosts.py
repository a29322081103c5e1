"""Plans of ghost rows and of halos, against serial NumPy."""

import gc
import weakref

import numpy as np
import pytest
from calls import assert_in_step, blamed, noted, planned_before, refused
from mpi4py import MPI
from samples import LAYOUTS, RECORD, Placed, assert_same, sample, samples

import mpicoll
from mpicoll import Layout

pytestmark = pytest.mark.transports("mpi", "shm", "cyclic", "uneven")


class Mesh:
    """Who owns and wants which rows of a whole. Rank 1 of three or more owns none."""

    def __init__(self, comm, rows, wanted, by_ids=False, ordered=False):
        random, holders = (
            np.random.default_rng(0),
            [r for r in range(comm.size) if r != 1 or comm.size < 3],
        )
        owner = random.choice(holders, rows)
        self.rows, self.wanted = (
            rows,
            [random.integers(rows, size=wanted) for _ in range(comm.size)],
        )
        if ordered:
            self.wanted = [np.arange(rows)] * comm.size
        if by_ids:
            self.own = random.permutation(np.flatnonzero(owner == comm.rank))
            ids = np.uint64(2**63) - np.arange(rows, dtype="u8") * np.uint64(2**40)
            self.ghosts = comm.ghosts(ids[self.own], ids[self.wanted[comm.rank]])
        else:
            self.own = np.flatnonzero(np.sort(owner) == comm.rank)
            self.ghosts = comm.ghosts(len(self.own), self.wanted[comm.rank])

    def reduced(self, ufunc, whole, terms):
        whole = whole.copy()
        ufunc.at(whole, np.concatenate(self.wanted), np.concatenate(terms))
        return whole[self.own]


@pytest.mark.any_size
@pytest.mark.parametrize("by_ids", [False, True])
@pytest.mark.parametrize("wanted", [0, 1, 200, 60_000])
def test_forward_and_reverse(comm, by_ids, wanted):
    mesh = Mesh(comm, 5000, wanted, by_ids)
    for row in (), (3,):
        whole = np.random.default_rng(1).normal(size=(5000, *row))
        terms = [np.random.default_rng(r).normal(size=(wanted, *row)) for r in range(comm.size)]
        x = whole[mesh.own]
        assert_same(mesh.ghosts.forward(x), whole[mesh.wanted[comm.rank]])
        assert mesh.ghosts.reverse(terms[comm.rank], x) is x
        assert_same(x, mesh.reduced(np.add, whole, terms))  # To the bit, and so in order.


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(comm, device, layout, ordered):
    mesh = Mesh(comm, 6000, 6000, ordered=ordered)
    for row in (), (3,), (2, 2):
        whole, terms = sample((6000, *row)), samples(comm, (6000, *row), seed=1)
        x, out = (Placed(a, layout, device) for a in (whole[mesh.own], terms[comm.rank]))
        mesh.ghosts.reverse(out.array, x.array)
        assert_same(x.array, mesh.reduced(np.add, whole, terms))
        x.array[...] = whole[mesh.own]
        assert mesh.ghosts.forward(x.array, out=out.array) is out.array
        assert_same(out.array, whole[mesh.wanted[comm.rank]])
        x.assert_untouched()
        out.assert_surroundings_untouched()


def test_ops_and_dtypes(comm):
    mesh = Mesh(comm, 50, 300)
    for op, ufunc, dtype in [
        ("prod", np.multiply, "i1"),
        ("min", np.minimum, "f4"),
        ("max", np.maximum, "M8[ns]"),
        ("xor", np.bitwise_xor, "u2"),
        ("or", np.bitwise_or, "?"),
        ("sum", np.add, "f2"),
        ("sum", np.add, "c16"),
        ("sum", np.add, "g"),
        (np.subtract, np.subtract, "f8"),
        (MPI.MAX, np.maximum, "i8"),
        (lambda a, b: a - b, np.subtract, "f8"),
    ]:
        with noted(op, dtype):
            whole, terms = sample((50, 2), dtype), samples(comm, (300, 2), dtype, 1)
            found = mesh.ghosts.reverse(terms[comm.rank], whole[mesh.own], op)
            assert_same(found, mesh.reduced(ufunc, whole, terms))


@pytest.mark.parametrize("least", ["min", lambda a, b: np.minimum(a, b)])
def test_a_dict_with_an_op_for_each_key(comm, least):
    mesh, kinds = Mesh(comm, 90, 700, by_ids=True), {"f": "f8", "n": "i2", "record": RECORD}
    whole = {key: sample(90, dtype) for key, dtype in kinds.items()}
    terms = {key: samples(comm, 700, dtype, 1) for key, dtype in kinds.items()}
    x = {key: whole[key][mesh.own] for key in list(whole)[:: -1 if comm.rank % 2 else 1]}
    for key, found in mesh.ghosts.forward(x).items():
        assert_same(found, whole[key][mesh.wanted[comm.rank]])
    ops = {"record": MPI.REPLACE, "n": least, "f": "sum"}
    mesh.ghosts.reverse({key: terms[key][comm.rank] for key in terms}, x, ops)
    assert_same(x["f"], mesh.reduced(np.add, whole["f"], terms["f"]))
    assert_same(x["n"], mesh.reduced(np.minimum, whole["n"], terms["n"]))
    whole["record"][np.concatenate(mesh.wanted)] = np.concatenate(terms["record"])
    assert_same(x["record"], whole["record"][mesh.own])


def test_arrays_that_overlap(comm):
    wanted = np.arange(9000 * comm.size)[::-1][9000 * comm.rank :][:9000]
    with comm.ghosts(9000, wanted) as ghosts:
        x = np.arange(9000.0) + 9000 * comm.rank
        assert_same(ghosts.forward(x, out=x), wanted.astype(float))
        assert_same(ghosts.reverse(x, x), np.full(9000, 9000.0 * comm.size - 1))


def test_many_started_calls_of_two_plans_beside_other_traffic(comm):
    meshes, whole = [Mesh(comm, 3000, n) for n in (10, 40_000)], sample(3000)
    message = comm.start.recv(mpicoll.ANY, tag=mpicoll.ANY)
    started = [
        (mesh, step, mesh.ghosts.start.forward(whole[mesh.own] + step))
        for mesh in meshes[:: -1 if comm.rank % 2 else 1]
        for step in range(14)
    ]
    assert_in_step(comm)
    for mesh in meshes:
        mesh.ghosts.close()
    for mesh, step, handle in reversed(started):
        assert_same(handle.wait(), whole[mesh.wanted[comm.rank]] + step)
    comm.send(7, comm.rank)
    assert message.wait() == 7


def test_a_plan_is_cached_and_freed(comm):
    ghosts, x = comm.start.ghosts(3, [2, 0, 2]).wait(), np.ones(3)
    ghosts.forward(x)
    with planned_before(comm):
        ghosts.forward(x)
    state = weakref.ref(ghosts._hooks)
    ghosts.close()
    with pytest.raises(mpicoll.Error, match="closed"):
        ghosts.forward(x)
    del ghosts
    gc.collect()
    assert state() is None


@pytest.mark.mpi(min_size=3)
def test_only_neighbours_take_part(comm):
    with comm.ghosts(2, [2] * (comm.rank == 0)) as ghosts:
        assert ghosts.neighbors == ((1 - comm.rank,) if comm.rank < 2 else ())
        if comm.rank < 2:
            assert ghosts.forward(np.array([comm.rank, 9])).tolist() == [1] * (comm.rank == 0)
    assert_in_step(comm)


def test_bad_ids_raise_on_all_ranks(comm):
    last, own = comm.rank == comm.size - 1, [2**63 + comm.rank]
    for match, owned, wanted in [
        (f"is {2 * comm.size}, which no rank owns", 2, [0] + [2 * comm.size] * last),
        (r"wanted\[0\] .* is 77, which no rank owns", own, [77] * last),
        (f"id {2**63} is owned", own + [2**63] * last, []),
    ]:
        with refused(comm, ValueError, match=match):
            comm.ghosts(owned, wanted)
    for match, bad in ("is -1", (2, [-1])), ("is -2", (-2, [])), ("integers", (2, [0.5])):
        with blamed(comm, 0, match=match):
            comm.ghosts(*((2, []) if comm.rank else bad))
    if comm.size > 1:
        with refused(comm, mpicoll.MismatchError, match="owned"):
            comm.ghosts([5] if last else 1, [])


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("n", [3, 50_000])
def test_a_neighbour_that_disagrees_is_named_and_nothing_is_written(comm, n):
    """Only rank 0 wants anything, so rank 1 hears of it without receiving data."""
    ghosts = comm.ghosts(n, np.arange(2 * n)[::-1] if comm.rank == 0 else [])
    x, out = np.ones(n), np.zeros(2 * n * (comm.rank == 0))
    for term, usual, odd in [
        ("dtype", lambda: ghosts.forward(x, out=out), lambda: ghosts.forward(x.astype(int))),
        ("shape of a row", lambda: ghosts.forward(x, out=out), lambda: ghosts.forward(x[:, None])),
        ("call", lambda: ghosts.start.forward(x, out=out).wait(), lambda: ghosts.reverse(out, x)),
        ("op", lambda: ghosts.reverse(out + 1, x), lambda: ghosts.reverse(out, x, "max")),
    ]:
        if comm.rank < 2:
            with pytest.raises(
                mpicoll.MismatchError, match=rf"(?s): {term}\n.*rank +1 .*ghosts.py:"
            ):
                odd() if comm.rank else usual()
    if comm.rank < 2:
        kind = ValueError if comm.rank else mpicoll.PeerError
        with pytest.raises(kind, match=f"x has {n - 1} rows, but this rank owns {n}"):
            ghosts.forward(x[comm.rank :], out=out)
    assert not out.any() and (x == 1).all()
    assert ghosts.forward(x, out=out).all()
    assert_in_step(comm)


@pytest.mark.mpi(min_size=2)
def test_a_neighbour_that_never_calls_is_named(new_comm, meet):
    comm = new_comm()
    ghosts = comm.ghosts(50_000, np.arange(100_000) if comm.rank < 2 else [])
    if comm.rank == 0:
        comm.timeout = 0.3
        with pytest.raises(mpicoll.CommTimeout, match="forward") as caught:
            ghosts.forward(np.ones(50_000))
        assert caught.value.missing == [1]
    meet()


def sources(layout, rank, width, periodic, corners):
    """For each cell of a padded block, the flat index in the whole that it stands for, or -1."""
    cells, outside = np.arange(np.prod(layout.shape)).reshape(layout.shape), 0
    for axis, (pair, box) in enumerate(zip(width, layout.slices(rank), strict=True)):
        at, length = np.arange(box.start - pair[0], box.stop + pair[1]), layout.shape[axis]
        along = (-1,) + (1,) * (cells.ndim - axis - 1)
        exists = periodic[axis] | ((at >= 0) & (at < length))
        cells = np.where(exists.reshape(along), cells.take(at % length, axis), -1)
        outside = outside + ((at < box.start) | (at >= box.stop)).reshape(along)
    return np.where(corners | (outside < 2), cells, -1), outside == 0


@pytest.mark.any_size
@pytest.mark.parametrize("corners", [True, False])
@pytest.mark.parametrize(
    ("shape", "width", "periodic"),
    [
        ((9, 8), 1, (False, False)),
        ((9, 8), (2, 0), (True, False)),
        ((2, 3), ((4, 1), (0, 7)), (True, True)),
        ((6, 5, 4), [[1], [0], [2]], (False, True, True)),
        ((40, 9000), 2, (True, True)),
    ],
)
def test_halos(comm, shape, width, periodic, corners):
    layout, pairs = Layout.balanced(shape, comm.size), np.broadcast_to(width, (len(shape), 2))
    maps = [sources(layout, rank, pairs, periodic, corners) for rank in range(comm.size)]
    (cells, inside), halo = maps[comm.rank], comm.halo(layout, width, periodic, corners=corners)
    x = np.where(inside, cells, -1)
    both = {"scalar": x, "vector": np.asfortranarray(np.stack([x, x]), "f4")}
    assert halo.start.forward(both).wait() is both
    assert_same(x, cells)
    assert_same(both["vector"], np.stack([cells, cells]).astype("f4"))

    terms, sums = (
        samples(comm, lambda rank: maps[rank][0].shape, "i4"),
        np.zeros(np.prod(shape), "i4"),
    )
    for (theirs, _), term in zip(maps, terms, strict=True):
        np.add.at(sums, theirs[theirs >= 0], term[theirs >= 0])
    for op in "sum", lambda a, b: a + b:
        found = halo.reverse(terms[comm.rank].copy(), op)
        assert_same(found, np.where(inside, sums[cells], terms[comm.rank]))


def test_bad_halos(comm):
    layout = Layout.balanced((4, 4, 4), comm.size)
    for width in (1, 1, 2), -1, 0.5:
        with refused(comm, ValueError, match="width is"):
            comm.halo(layout, width)
    with refused(comm, ValueError, match="padded block"):
        comm.halo(layout).forward(np.zeros((1, 1, 1)))
    if comm.size > 1:
        with refused(comm, mpicoll.MismatchError, match="corners"):
            comm.halo(layout, corners=comm.rank == 0)
