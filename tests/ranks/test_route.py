"""route, sort and alltoall_object, against serial NumPy."""

import numpy as np
import pytest
from calls import blamed, noted, planned_before, refused
from samples import BFLOAT16, LAYOUTS, RECORD, Placed, assert_same, samples

import mpicoll
from mpicoll._calls import sorting

pytestmark = pytest.mark.transports("mpi", "shm", "cyclic", "uneven")


def destinations(comm, counts, seed=0):
    """Every rank's. Most rows stay, and some are dropped."""
    random = np.random.default_rng(seed)
    return [
        np.where(random.random(n) < 0.6, rank, random.integers(-1, comm.size, n))
        for rank, n in enumerate(counts)
    ]


def routed(comm, xs, dests):
    return np.concatenate([x[dest == comm.rank] for x, dest in zip(xs, dests, strict=True)])


@pytest.mark.any_size
@pytest.mark.parametrize("length", [0, 1, 64, 129, 70_001])
def test_rows_arrive_in_order(comm, length):
    counts = [length * (rank != 1) + rank // 2 for rank in range(comm.size)]
    dests = destinations(comm, counts)
    for row, dtype in ((), "f8"), ((3,), "f8"), ((), RECORD), ((5,), "u1"), ((0,), "f4"):
        xs = samples(comm, lambda rank, row=row: (counts[rank], *row), dtype)
        found, sizes = comm.route(xs[comm.rank], dests[comm.rank], return_sizes=True)
        assert_same(found, routed(comm, xs, dests))
        assert sizes == [np.count_nonzero(dest == comm.rank) for dest in dests]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_rows_and_destinations(comm, device, layout):
    dests = destinations(comm, [3000] * comm.size)
    for row, dtype in ((), "i1"), ((3,), "i4"), ((2, 3), "i8"):
        xs = samples(comm, (3000, *row))
        x, dest = (
            Placed(a, layout, device) for a in (xs[comm.rank], dests[comm.rank].astype(dtype))
        )
        assert_same(comm.start.route(x.array, dest.array).wait(), routed(comm, xs, dests))
        x.assert_untouched()


def test_rows_longer_than_a_ring(comm):
    xs, dests = (
        samples(comm, (5, 300_001), "u1"),
        [np.array([1, 0, 1, 0, 1]) % comm.size] * comm.size,
    )
    assert_same(comm.route(xs[comm.rank], dests[0]), routed(comm, xs, dests))


def test_a_dict_with_rows_that_go_to_several_ranks(comm):
    xs = {"at": samples(comm, (40, 3)), "id": samples(comm, 40, "u8"), 7: samples(comm, 40, "U3")}
    dests = destinations(comm, [500] * comm.size)
    rows = [np.random.default_rng(rank).integers(40, size=500) for rank in range(comm.size)]
    own = {key: xs[key][comm.rank] for key in list(xs)[:: -1 if comm.rank % 2 else 1]}
    found = comm.route(own, dests[comm.rank].tolist(), rows=rows[comm.rank].astype("u2"))
    assert list(found) == list(own)
    for key in xs:
        assert_same(
            found[key], routed(comm, [x[r] for x, r in zip(xs[key], rows, strict=True)], dests)
        )
    assert comm.route({}, [0], return_sizes=True) == ({}, [0] * comm.size)


def test_changing_counts_share_a_plan(comm):
    comm.route(np.ones(1), np.zeros(1, int))
    with planned_before(comm):
        for n in range(0, 300, 37):
            assert len(comm.route(np.ones(n), np.full(n, comm.rank))) == n


def test_a_rank_with_more_destinations_than_the_agreement_holds(comm, monkeypatch):
    monkeypatch.setattr(comm._state.site.table, "most_noted", 1)
    comm._state.plans.clear()
    xs = samples(comm, 50)
    dests = [np.arange(50) % comm.size * (rank == 0) for rank in range(comm.size)]
    assert_same(comm.route(xs[comm.rank], dests[comm.rank]), routed(comm, xs, dests))
    comm._state.plans.clear()


def test_an_empty_array_adopts_the_shape_and_dtype(comm):
    x, dest = np.ones((comm.size, 2), "i4"), np.arange(comm.size)
    found = comm.route(np.array([]), np.array([])) if comm.rank else comm.route(x, dest)
    assert_same(found, x[:1])


def test_bad_arguments_are_named_on_all_ranks(comm):
    last, x, dest = comm.size - 1, np.ones(100), np.zeros(100, int)
    spoiled = lambda value, dtype=int: np.append(dest[1:].astype(dtype), np.array(value, dtype))  # noqa: E731
    comm.route(x, dest), comm.route(x, dest, rows=dest)
    for match, arguments, options in [
        (rf"dest\[99\] is {comm.size},", (x, spoiled(comm.size)), {}),
        (r"dest\[99\] is -2,", (x, spoiled(-2)), {}),
        (rf"is {2**64 - 1},", (x, spoiled(2**64 - 1, "u8")), {}),
        ("100 rows, but dest has 99", (x, dest[1:]), {}),
        (r"rows\[99\] is 100,", (x, dest), {"rows": spoiled(100)}),
        (r"rows\[99\] is -1,", (x, dest), {"rows": spoiled(-1)}),
        ("but rows has 99", (x, dest), {"rows": dest[1:]}),
        ("must hold integers", (x, x), {}),
        ("has 100 rows and .* has 99", ({"a": x, "b": x[1:]}, dest), {}),
        ("scalar", (1.0, dest), {}),
    ]:
        with noted(match), blamed(comm, last, match=match):
            comm.route(*arguments, **options) if comm.rank == last else comm.route(x, dest)


@pytest.mark.mpi(min_size=2)
def test_rows_that_differ_are_a_mismatch(comm):
    for term, odd in ("shape", np.ones((2, 4))), ("dtype", np.ones((2, 3), "f4")), ("keys", {}):
        with refused(comm, mpicoll.MismatchError, match=term):
            comm.route(odd if comm.rank == 1 else np.ones((2, 3)), [0, 0])


def check_sort(comm, whole, comparable=None):
    order = np.argsort(whole if comparable is None else comparable, kind="stable")
    edges = [len(whole) * (rank - (rank == 2)) ** 2 // comm.size**2 for rank in range(1, comm.size)]
    own = np.split(np.arange(len(whole)), edges)[comm.rank]
    keys, values = comm.sort(whole[own], own)
    assert_same(values, np.array_split(order, comm.size)[comm.rank])
    assert_same(keys, whole[values])
    assert comm.sort(whole[own]).tobytes() == keys.tobytes()


@pytest.fixture(params=[0, 1 << 20], ids=["routed", "gathered"])
def either_sort(comm, monkeypatch, request):
    monkeypatch.setattr(sorting, "_GATHERED_BELOW", request.param)
    comm._state.plans.clear()
    yield
    comm._state.plans.clear()


@pytest.mark.any_size
@pytest.mark.parametrize("length", [0, 1, 5, 9000])
def test_sort_is_stable_and_even(comm, either_sort, length):
    random = np.random.default_rng(length)
    odd = [np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, 5e-324, 1, 1 + 2e-16, -1, -1 - 2e-16]
    times = random.integers(-9, 9, length).astype("M8[s]")
    times[::7] = np.datetime64("NaT")
    for whole in (
        random.normal(size=length),
        random.choice(odd, length),
        random.choice(odd, length).astype(">f4"),
        np.zeros(length),
        np.arange(length)[::-1],
        random.choice([-(2**63), -1, 0, 1, 2**63 - 2, 2**63 - 1], length),
        random.choice(np.array([0, 2**63, 2**64 - 1, 2**64 - 2], "u8"), length),
        random.integers(99, size=length).astype("U2"),
        random.integers(3, size=(length, 2)).view("i8,i8")[:, 0],
        random.random(length) < 0.5,
        times,
    ):
        with noted(whole.dtype):
            check_sort(comm, whole)
    narrow = random.choice(odd, length).astype(BFLOAT16)
    check_sort(comm, narrow, narrow.astype("f4"))


def test_sort_of_keys_alone_and_with_a_dict(comm, either_sort):
    xs = samples(comm, lambda rank: 20 * (rank != 1), "i2")
    expected = np.array_split(np.sort(np.concatenate(xs)), comm.size)[comm.rank]
    own = xs[comm.rank]
    assert_same(comm.start.sort(own if len(own) else np.array([])).wait(), expected)
    keys, values = comm.sort(own, {"pair": np.stack([own, own], 1), "text": own.astype("U6")})
    assert_same(values["pair"], np.stack([keys, keys], 1))
    assert_same(values["text"], expected.astype("U6"))


def test_sort_refuses_bad_arguments(comm):
    x = np.arange(4)
    comm.sort(x, x)
    for match, bad in ("4 entries, but values has 3", (x, x[1:])), ("one axis", (x[None], x)):
        with blamed(comm, 0, match=match):
            comm.sort(*((x, x) if comm.rank else bad))
    for term, odd in [("dtype", (x / 2, x)), ("values", (x,))] * (comm.size > 1):
        with refused(comm, mpicoll.MismatchError, match=term):
            comm.sort(*((x, x) if comm.rank else odd))


def test_alltoall_object(comm):
    made = lambda source, dest: {"from": source, "load": "x" * 50_000 * (dest == 1)}  # noqa: E731
    objs = [made(comm.rank, dest) for dest in range(comm.size)]
    expected = [made(source, comm.rank) for source in range(comm.size)]
    assert comm.alltoall_object(objs) == comm.start.alltoall_object(iter(objs)).wait() == expected
    with blamed(comm, 0, match=f"{comm.size + 1} objects"):
        comm.alltoall_object(objs + [0] * (comm.rank == 0))
