"""The lane serves short strided arrays, scalars and sizes as the general path does."""

import numpy as np
import pytest
from calls import noted
from samples import assert_same, sample

import mpicoll

pytestmark = pytest.mark.transports("shm", "cyclic", "block")

LAYOUTS = {
    "columns": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "fortran": np.asfortranarray,
    "backwards": lambda x: x[::-1].copy()[::-1],
}
SCALARS = [3, 2.5, True, np.float32(1.5), np.uint8(7), np.bool_(True), np.array(4, "i2")]


def both_ways(comm, name, *arguments, out=None, **options):
    """Makes the call on the general path, and then on the lane, which must serve it."""
    expected = getattr(type(comm), name)(comm, *arguments, **options)
    room = None if expected is None or out is None else out(np.zeros_like(expected))
    before = comm._gate.lane.completed
    found = getattr(comm, name)(*arguments, out=room, **options)
    assert comm._gate.lane.completed == before + 1
    assert type(found) is type(expected)
    assert room is None or found is room
    if expected is not None:
        assert_same(np.asarray(found), np.asarray(expected))


def calls(comm):
    rooted = {
        name: {"root": comm.size - 1} for name in ("reduce", "broadcast", "gather", "scatter")
    }
    plain = "allreduce", "allgather", "scan", "reduce_scatter", "alltoall"
    return rooted | {name: {} for name in plain}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strided_inputs_and_outputs(comm, layout):
    x = layout(sample((2 * comm.size, 3), seed=comm.rank))
    for name, options in calls(comm).items():
        with noted(name):
            both_ways(comm, name, x, **options)
            both_ways(comm, name, x, out=layout, **options)


def test_a_strided_out_leaves_the_cells_between_its_own_alone(comm):
    table = np.arange(12.0).reshape(4, 3)
    expected = table.copy()
    expected[:, 1] = comm.size * table[:, 0]
    comm.allreduce(table[:, 0], out=table[:, 1])
    assert_same(table, expected)


@pytest.mark.parametrize("value", SCALARS, ids=repr)
def test_scalars(comm, value):
    last = comm.size - 1
    both_ways(comm, "allgather", value)
    both_ways(comm, "gather", value, root=last, out=np.copy)
    for elsewhere in (None, 0, np.zeros(2)):
        both_ways(comm, "broadcast", value if comm.rank == last else elsewhere, root=last)


@pytest.mark.parametrize("value", SCALARS, ids=repr)
def test_a_scalar_message_keeps_its_kind_on_either_path(comm, value):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    found = [comm.sendrecv(value, right, left)]
    receiving = comm.start.recv(left) if comm.rank % 2 else None
    comm.send(value, right)
    found.append(receiving.wait() if receiving else comm.recv(left))
    assert [(type(each), each) for each in found] == [(type(value), value)] * 2


@pytest.mark.parametrize("scale", [1, 3000], ids=["riding", "long"])
@pytest.mark.parametrize("form", [list, tuple, np.array])
def test_uneven_pieces_and_their_sizes(comm, scale, form):
    table = np.random.default_rng(comm.size).integers(0, 3, (comm.size, comm.size)) * scale
    xs = [sample((row.sum(), 2), seed=rank) for rank, row in enumerate(table)]
    pieces = [np.split(x, row.cumsum())[comm.rank] for x, row in zip(xs, table, strict=True)]
    mine, sizes = xs[comm.rank], form(table[comm.rank].tolist())
    before = comm._gate.lane.completed

    for out in (None, np.zeros((table[:, comm.rank].sum(), 2), order="F" if scale == 1 else "C")):
        found, lengths = comm.alltoall(mine, sizes=sizes, out=out, return_sizes=True)
        assert out is None or found is out
        assert_same(found, np.concatenate(pieces))
        assert lengths == table[:, comm.rank].tolist()
    found, lengths = comm.gather(mine, return_sizes=True)
    assert lengths == table.sum(axis=1).tolist()
    assert found is None if comm.rank else (found == np.concatenate(xs)).all()
    assert comm._gate.lane.completed == before + 2 + (comm.node_count == 1)


@pytest.mark.parametrize("wrong", ["everywhere", "on the last rank"])
def test_an_out_that_the_arriving_sizes_do_not_fill_stops_all_ranks(comm, wrong):
    blamed = wrong == "everywhere" or comm.rank == comm.size - 1
    out = np.zeros(2 * comm.size + blamed)
    with pytest.raises(ValueError if blamed else mpicoll.PeerError, match="shape"):
        comm.alltoall(np.ones(2 * comm.size), sizes=[2] * comm.size, out=out)
    assert not out.any()
    assert comm.allreduce(1) == comm.size


def test_exact_sums_are_served_alone_and_beside_the_general_path(comm):
    x, y = sample(5, "complex128", seed=comm.rank), sample(5, "complex128", seed=comm.rank + 9)
    for name, arrays in ("exact_sum", [x]), ("exact_dot", [x, y]), ("exact_vdot", [x, y]):
        method, expected = getattr(comm, name), getattr(type(comm), name)(comm, *arrays)
        before = comm._gate.lane.completed
        assert method(*arrays) == expected
        assert comm._gate.lane.completed == before + 1
        assert (
            method(*(np.pad(each, (0, 300_000 * (comm.rank == 0))) for each in arrays)) == expected
        )
