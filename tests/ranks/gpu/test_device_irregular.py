"""route, ghosts and halo on device arrays give the host's results, bit for bit."""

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


@pytest.mark.mpi(min_size=2)
def test_bad_calls_are_refused_on_all_ranks(comm):
    (first, owned, wanted), (second, _, _) = ghosts_of(comm), ghosts_of(comm)
    x, values = cupy.zeros(owned), cupy.zeros(wanted)
    with blamed(comm, 0, match="rows"):
        first.forward(x if comm.rank else x[1:])
    with refused(comm, mpicoll.MismatchError, "plan"):
        (first if comm.rank else second).forward(x)
    with refused(comm, mpicoll.MismatchError, "dtype"):
        first.forward(x if comm.rank else cupy.zeros(owned, "f4"))
    with refused(comm, TypeError, "on a GPU, op must be"):
        first.reverse(values, x, np.hypot)
    with refused(comm, TypeError, "both be on a GPU"):
        first.reverse(values.get(), x)
    with refused(comm, TypeError, "copy one of them across"):
        comm.route({"a": x, "b": x.get()}, [0] * owned)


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
