"""route, ghosts and halo on device arrays give the host's results, bit for bit."""

import contextlib

import cupy
import gpus
import numpy as np
import pytest
from calls import blamed, refused
from mpi4py import MPI
from samples import assert_same, sample

import mpicoll


def put(values):
    """A dict on the GPU, with every other array reversed in memory."""
    return {
        key: cupy.asarray(x[::-1].copy())[::-1] if key % 2 else cupy.asarray(x)
        for key, x in values.items()
    }


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    for key, x in expected.items():
        assert_same(found[key].get(), x)


def rows_of(comm, count, seed=0):
    """Floats whose sums depend on their order, and integers."""
    noise = np.random.default_rng([comm.rank, seed]).normal(size=(count, 3))
    return {0: sample(count, "int16", comm.rank, seed), 1: noise.astype("float32")}


def ghosts_of(comm):
    """Ids are unsorted and repeat. Of three ranks, the last owns and wants nothing."""
    owners, idle = min(comm.size, 2), comm.rank >= 2
    wanted = np.random.default_rng(comm.rank).integers(9 * owners, size=0 if idle else 40)
    return comm.ghosts(0 if idle else 9, wanted), 0 if idle else 9, len(wanted)


@pytest.mark.parametrize("place", [list, np.asarray, cupy.asarray])
def test_route(comm, place):
    x = rows_of(comm, 30)
    on_gpu = put(x)
    for seed in range(3):  # The arrays stay where they are, and only their destinations change.
        random = np.random.default_rng([comm.rank, seed])
        dest, rows = random.permutation(np.arange(30) % (comm.size + 1) - 1), random.permutation(30)
        expected, sizes = comm.route(x, dest, return_sizes=True)
        found = comm.route(on_gpu, place(dest), return_sizes=True)
        assert_alike(found[0], expected)
        assert found[1] == sizes
        found = comm.start.route(on_gpu, place(dest), rows=place(rows // 2)).wait()
        assert_alike(found, comm.route(x, dest, rows=rows // 2))
    assert comm.route(cupy.zeros((0, 2)), []).shape == (0, 2)


@pytest.mark.parametrize("op", ["sum", np.maximum, MPI.REPLACE], ids=["sum", "max", "replace"])
def test_ghosts(comm, op):
    ghosts, owned, wanted = ghosts_of(comm)
    x, values = rows_of(comm, owned), rows_of(comm, wanted, 1)
    on_gpu, terms = put(x), put(values)
    with ghosts:
        for _ in range(2):
            assert_alike(ghosts.forward(on_gpu), ghosts.forward(x))
            assert ghosts.reverse(terms, on_gpu, op) is on_gpu
            assert_alike(on_gpu, ghosts.reverse(values, x, op))
        assert_alike(ghosts.start.forward(on_gpu, out=terms).wait(), ghosts.forward(x))


@pytest.mark.parametrize("op", ["sum", MPI.REPLACE], ids=["sum", "replace"])
def test_halo(comm, op):
    layout = mpicoll.Layout((3 * comm.size, 4), (comm.size, 1))
    x = {key: each.repeat(7, -1).reshape(6, -1, 7) for key, each in rows_of(comm, 6).items()}
    x = {key: each.transpose(1, 0, 2) + np.arange(7, dtype=each.dtype) for key, each in x.items()}
    on_gpu = put(x)
    with comm.halo(layout, (1, 2), periodic=True) as halo:
        assert_alike(halo.start.reverse(on_gpu, op).wait(), halo.reverse(x, op))
        assert_alike(halo.forward(on_gpu), halo.forward(x))


def chain_of(comm):
    """A halo in which a rank's neighbours are the ranks beside it, and this rank's block."""
    halo = comm.halo(mpicoll.Layout((2 * comm.size,), (comm.size,)))
    comm.allreduce(cupy.ones(1))  # Only all ranks together can set up the transport.
    return halo, np.array([-1.0, comm.rank, comm.rank, -1.0])


def filled(comm):
    rank = comm.rank
    return [rank - 1, rank, rank, rank + 1 if rank + 1 < comm.size else -1]


@pytest.mark.mpi(min_size=2)
def test_a_communicators_first_call_is_refused_on_all_ranks(new_comm):
    comm = new_comm()
    ghosts, owned, _ = ghosts_of(comm)
    with blamed(comm, 0, match="rows"):
        ghosts.forward(cupy.zeros(owned - (comm.rank == 0)))
    with refused(comm, mpicoll.MismatchError, "dtype"):
        ghosts.forward(cupy.zeros(owned, "f8" if comm.rank else "f4"))
    x = rows_of(comm, owned)
    handles = [ghosts.start.forward(put(x)), comm.start.barrier(), ghosts.start.forward(put(x))]
    for found in mpicoll.wait_all(handles)[::2]:
        assert_alike(found, ghosts.forward(x))
    counts = comm._state.context.counts()
    assert comm.allgather_object(counts) == [(counts[0], counts[0])] * comm.size


def test_calls_that_no_gpu_can_make(comm):
    ghosts, owned, wanted = ghosts_of(comm)
    x, values = cupy.zeros(owned), cupy.zeros(wanted)
    with pytest.raises(TypeError, match="on a GPU, op must be"):
        ghosts.reverse(values, x, np.hypot)
    with pytest.raises(TypeError, match="both be on a GPU"):
        ghosts.reverse(values.get(), x)
    with refused(comm, TypeError, "copy one of them across"):
        comm.route({"a": x, "b": x.get()}, [0] * owned)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("fault", ["shape", "dtype", "plan", "memory"])
@pytest.mark.parametrize("started", [False, True])
def test_neighbours_that_differ_write_nothing_and_the_others_finish(comm, fault, started):
    (halo, block), (other, _) = chain_of(comm), chain_of(comm)
    u = halo.forward(cupy.asarray(block))
    u[...] = cupy.asarray(block)
    plan, x, patch = halo, u, pytest.MonkeyPatch()
    errors, text = (mpicoll.MismatchError,) * 2, f"neighbours disagree.*: {fault}"
    if fault == "shape":
        errors, text, x = (ValueError, mpicoll.PeerError), "padded block", u if comm.rank else u[1:]
    elif fault == "memory":
        errors, text = (MemoryError, mpicoll.PeerError), "no room"
    if comm.rank == 0:
        plan, x = other if fault == "plan" else halo, u.astype("f4") if fault == "dtype" else x
    if comm.rank == 0 and fault == "memory":
        x = u.copy()
        patch.setattr(comm._state.gpu._programs, "find", out_of_memory)
        comm._state.gpu._programs.forget()
    raises = comm.rank < 2 and pytest.raises(errors[comm.rank], match=text)
    with raises or contextlib.nullcontext():
        plan.start.forward(x).wait() if started else plan.forward(x)
    patch.undo()
    assert u.get().tolist() == (block.tolist() if raises else filled(comm))
    assert halo.forward(u).get().tolist() == filled(comm)


def out_of_memory(*_):
    raise MemoryError("no room")


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("started", [False, True])
def test_a_call_waits_for_no_rank_that_is_not_a_neighbour(comm, started):
    ghosts, owned, _ = ghosts_of(comm)
    x = rows_of(comm, owned)
    expected, agreements = ghosts.forward(x), comm._state.context.agreements
    comm.allreduce(cupy.ones(1))
    before = agreements()
    if comm.rank == 2:
        comm.recv_object(0)
    for _ in range(2):
        found = ghosts.start.forward(put(x)).wait() if started else ghosts.forward(put(x))
        assert_alike(found, expected)
    if comm.rank == 0:
        comm.send_object("finished", 2)
    assert agreements() == before


@pytest.mark.mpi(min_size=3)
def test_a_queued_call_returns_before_its_neighbours_neighbour_has_come(queuing):
    halo, block = chain_of(queuing)
    u = halo.forward(cupy.asarray(block))
    u[...] = cupy.asarray(block)
    if queuing.rank == 2:
        queuing.recv_object(0)
    halo.forward(u)
    if queuing.rank == 0:
        queuing.send_object("returned", 2)
    assert u.get().tolist() == filled(queuing)


@pytest.mark.mpi(min_size=3)
def test_a_rank_that_leaves_out_a_call_is_told_so(comm):
    (ghosts, owned, _), (halo, block) = ghosts_of(comm), chain_of(comm)
    if owned:
        ghosts.forward(cupy.zeros(owned))
    raises = comm.rank in (1, 2) and pytest.raises(mpicoll.MismatchError, match="no neighbours")
    with raises or contextlib.nullcontext():
        halo.forward(cupy.asarray(block))
    comm.barrier()
    assert halo.forward(cupy.asarray(block)).get().tolist() == filled(comm)


def test_calls_on_both_sides_of_the_bus_may_be_in_flight_together(comm):
    halo, block = chain_of(comm)
    for _ in range(5):
        xs = [cupy.asarray(block), block.copy(), cupy.asarray(block)]
        for x in mpicoll.wait_all(list(map(halo.start.forward, xs))):
            assert x.tolist() == filled(comm)


def test_plans_in_a_graph(queuing):
    comm, stream = queuing, cupy.cuda.Stream(non_blocking=True)
    ghosts, owned, wanted = ghosts_of(comm)
    halo = comm.halo(mpicoll.Layout((3 * comm.size,), (comm.size,)), periodic=True)

    def step(x, copies, u):
        ghosts.forward(x, out=copies)
        ghosts.reverse(copies, x)
        halo.forward(u)
        halo.reverse(u)

    hosts = [sample(n, rank=comm.rank) for n in (owned, wanted, 5)]
    with stream:
        arrays = list(map(cupy.asarray, hosts))
        step(*arrays)
        graph = gpus.graph_of(stream, lambda: step(*arrays))
        graph.launch(stream)
        graph.launch(stream)
        for _ in range(3):
            step(*hosts)
        for array, host in zip(arrays, hosts, strict=True):
            assert_same(array.get(), host)


@gpus.needs_standin
@pytest.mark.mpi(min_size=2)
def test_repeated_ghost_calls_only_launch(queuing):
    ghosts, owned, wanted = ghosts_of(queuing)
    x, copies = cupy.ones((owned, 3)), cupy.ones((wanted, 3))
    for _ in range(2):
        with gpus.counting() as used:
            ghosts.forward(x, out=copies)
            ghosts.reverse(copies, x)
    assert (used["cuLaunchKernel"], used["nccl-launch"]) == ((4, 2) if owned else (0, 0))
    assert not {"wait", "cudaEventCreateWithFlags", "cudaMalloc"} & used.keys()
