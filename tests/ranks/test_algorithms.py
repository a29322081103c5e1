"""Every algorithm, forced in turn, gives NumPy's answer on even and on uneven nodes."""

import os
from unittest import mock

import numpy as np
import pytest
import serial
from calls import INTO, PLAIN, Style, assert_in_step, check
from in_step import connect
from mpi4py import MPI
from samples import RECORD, assert_same, samples

import mpicoll
from mpicoll._algorithms import select
from mpicoll._backends import mpi
from mpicoll._runtime import placement

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.any_size]

# Each rank's node and NUMA domain, and how many of the ranks take part.
PLACES = {
    "one node": ([0] * SIZE, [rank % 3 for rank in range(SIZE)], SIZE),
    "apart": (list(range(SIZE)), [0] * SIZE, SIZE),
    "uneven": ([int((8 * rank + 1) ** 0.5 + 1) // 2 % 4 for rank in range(SIZE)], [0] * SIZE, SIZE),
}
if SIZE >= 4:  # Nodes that are alike. On 17 ranks there are three, with domains of two and three.
    NODES = 3 if SIZE > 12 else 2
    PLACES["alike"] = (
        [rank % NODES for rank in range(SIZE)],
        [rank // NODES % 2 * (SIZE > 4) for rank in range(SIZE)],
        SIZE - SIZE % NODES,
    )
CHOICES = sorted({(name, row.algorithm) for name, rows in select.TABLE.items() for row in rows})


@pytest.fixture(params=PLACES)
def forced(request):
    """forced(text) gives a communicator with that MPICOLL_ALGORITHM, or None on a spare rank."""
    nodes, domains, count = PLACES[request.param]
    opened = []

    def open_with(text, widest=select.WIDEST_BOARD):
        with (
            mock.patch.dict(os.environ, MPICOLL_ALGORITHM=text),
            mock.patch.object(placement, "domain_labels", return_value=domains),
            mock.patch.object(placement, "cache_labels", return_value=[r % 2 for r in range(SIZE)]),
            mock.patch.object(select, "WIDEST_BOARD", widest),
        ):
            opened.append(connect("auto", nodes))
            opened.append(opened[0].split(0 if count > RANK else None))
        return opened[1]

    yield open_with
    for comm in filter(None, reversed(opened)):
        comm.close()


def styles(rank):
    """Plain, started on one rank, in place on one, in place on all, and strided on one."""
    yield PLAIN
    yield Style(out="plain", started=rank == 1)
    yield Style(out="x") if rank == 0 else INTO
    yield Style(out="x")
    yield Style(x="reversed" if rank == 1 else "plain", out="reversed" if rank == 0 else None)


def cases(name, size):
    """Shapes, perhaps by rank, dtypes and options. Some lengths are less than the ranks."""
    roots = [{"root": root} for root in (size - 1, 0, size // 2)] * (name in serial.ROOTED) or [{}]
    if name in serial.REDUCTIONS:
        ops = [("f8", "sum"), ("i8", "min"), ("c8", "sum"), ("f4", "mean"), ("f8", "max")]
        ops += [("f2", "sum"), ("u4", "xor"), ("i8", np.subtract), ("i8", np.gcd)]
        shapes = [(3000 * size,), (1,), (size + 1, 3), (0,), (20_011,)]
        for at, (dtype, op) in enumerate(ops):
            yield shapes[at % 5 * (at < 5)], dtype, {"op": op, **roots[at % len(roots)]}
        for shape in shapes:
            yield shape, "f8", roots[0]
        if name == "scan":
            yield (5000,), "i8", {"exclusive": True}
        if name == "reduce_scatter":
            yield (5, 2 * size), "f8", {"axis": 1}
            yield (9000,), "f8", {"sizes": [0] * (size - 2) + [8999, 1]}
        return
    shapes = [(2000 * size,), (size,), (size - 1, 3), (0,), (30 * size + 1, 2)]
    if name in ("allgather", "gather", "alltoall"):
        shapes += [lambda rank: (rank % 3 * 700 * size, 2), lambda rank: (size * (rank == 1),)]
    for at, shape in enumerate(shapes):
        yield shape, RECORD if at == 2 else "f8", roots[at % len(roots)]
    if name == "alltoall":
        yield (size, 3), "i4", {"concat_axis": 1}
        yield (900,), "i4", {"sizes": [np.roll([900] + [0] * (size - 1), r) for r in range(size)]}
    elif name != "broadcast":
        yield (3, 2 * size), "i4", {"axis": 1, **roots[0]}
    if name == "scatter":
        yield (9000,), "f8", {"sizes": [0] * (size - 2) + [8999, 1]}


@pytest.mark.parametrize(("name", "algorithm"), CHOICES)
def test_an_algorithm(forced, device, name, algorithm):
    if (comm := forced(f"{name}={algorithm}")) is None:
        return
    for number, (shape, dtype, options) in enumerate(cases(name, comm.size)):
        xs, ways = samples(comm, shape, dtype), list(styles(comm.rank))
        if options.get("op") is np.gcd:
            xs = [x % 1000 * 6 for x in xs]
        for style in ways if number == 0 or SIZE <= 4 else [ways[number % 4]]:
            check(comm, device, name, xs, style, **options)
    assert_in_step(comm)
    if algorithm == "mpi" and comm.node_count > 1 and comm._state.site.topology.congruent:
        assert comm._state._mpi in mpi._connected


@pytest.mark.parametrize("algorithm", select.ALGORITHMS)
def test_dicts_objects_and_blocks(forced, algorithm):
    if (comm := forced(algorithm)) is None:
        return
    rank, size = comm.rank, comm.size
    xs = [{"a": np.arange(3.0 * size) + r, "b": np.full((size, 2), r, "i2")} for r in range(size)]
    for name in serial.COLLECTIVES:
        result = getattr(comm, name)(xs[rank])
        for key in "ab" if result else "":
            assert_same(result[key], getattr(serial, name)([x[key] for x in xs], rank))

    texts = ["x" * (r % 3 * 999) for r in range(size)]
    assert comm.broadcast_object(texts, root=1) == comm.allgather_object(texts[rank]) == texts
    assert comm.gather_object(texts[rank], root=1) == (texts if rank == 1 else None)
    assert comm.scatter_object(texts, root=1) == texts[rank]
    assert comm.alltoall_object(texts) == [texts[rank]] * size
    long = [np.arange(9000.0 if r % 3 == 1 else 3) + r for r in range(size)]
    for found, expected in [
        (comm.broadcast_object(long, root=1), long),
        (comm.allgather_object(long[rank]), long),
        (comm.gather_object(long[rank], root=1) or long, long),
        (comm.alltoall_object(long), [comm.scatter_object(long, root=1)] * size),
    ]:
        assert_same(np.concatenate(found), np.concatenate(expected))

    whole = np.arange(2 * 7 * 9).reshape(2, 7, 9)
    layout = mpicoll.Layout.balanced((7, 9), size)
    block = comm.distribute(whole, layout, root=1)
    assert_same(block, whole[(..., *layout.slices(rank))])
    assert_same(comm.assemble(block, layout), whole)
    assert np.array_equal(comm.assemble(block, layout, root=0), whole if rank == 0 else None)


@pytest.mark.parametrize("widest", [1, 2, 16])
def test_short_calls_through_a_deep_tree(forced, device, widest, monkeypatch):
    """The variable gives the communicator a table of its own, and the commas force nothing."""
    monkeypatch.setattr(select, "FEW", min(widest, select.FEW))
    if (comm := forced("," * widest, widest)) is None:
        return
    for dtype, op in ("f2", "mean"), ("i8", "mean"), ("?", "sum"), ("f8", "max"):
        for style in styles(comm.rank):
            xs = samples(comm, (3, comm.size + 1), dtype)
            check(comm, device, "reduce_scatter", xs, style, op=op, axis=1)
    x = {"a": np.ones(comm.size), "b": np.full((comm.size, 2), 3, "i2")}
    mine = comm.reduce_scatter(x)
    assert (mine["a"].tolist(), mine["b"].tolist()) == ([comm.size], [[3 * comm.size] * 2])
    for name in serial.COLLECTIVES:
        for shape in (comm.size,), (0,), (comm.size, 9), (40 * comm.size,):
            check(comm, device, name, samples(comm, shape))
    check(comm, device, "allreduce", samples(comm, (3,), "i8"), op=np.subtract)
    check(comm, device, "allgather", samples(comm, lambda rank: (rank // 2 % 3, 2)))
    dest = np.arange(2 * comm.size) % comm.size
    arrived = comm.route(np.full(len(dest), comm.rank), dest)
    assert arrived.tolist() == np.arange(comm.size).repeat(2).tolist()
    with pytest.raises(mpicoll.MismatchError, match="shape"):
        comm.allreduce(np.ones(1 + (comm.rank == comm.size - 1)))
    assert_in_step(comm)


def test_nan_and_equal_bits_where_mpi_is_asked_for(forced, gathered):
    x, total = np.random.default_rng(RANK).normal(size=50_001), None
    if comm := forced("mpi"):
        total = comm.allreduce(x).tobytes()
        assert comm.allreduce(x).tobytes() == total
        x[comm.rank] = np.nan
        for op in "min", "max":
            assert np.isnan(comm.allreduce(x, op)).sum() == comm.size
        wrapped = np.int64(100 * comm.size).astype("i1")
        assert (comm.allreduce(np.full(9000, 100, "i1")) == wrapped).all()
        x.flags.writeable = False
        assert np.isnan(comm.broadcast(x)[0])
    assert len(set(gathered(total)) - {None}) == 1


def test_a_name_that_is_no_algorithm(monkeypatch):
    for text, advice in ("allreduce=ring", "allreduce has .*stripes"), ("all=mpi", "movements are"):
        monkeypatch.setenv("MPICOLL_ALGORITHM", text)
        with pytest.raises(ValueError, match=advice):
            mpicoll.init()
    monkeypatch.setenv("MPICOLL_ALGORITHM", "mpi" * (RANK == 0))
    with pytest.raises(mpicoll.MismatchError, match=r"in init: algorithm\s+rank +0 +'mpi'"):
        mpicoll.init()
