"""Compiled code gets what the same code gets in Python."""

import sys

import numba
import numpy as np
import pytest
from calls import assert_in_step, blamed, planned_before, refused
from mpi4py import MPI
from numba.core.errors import TypingError
from numba.core.runtime import _nrt_python, rtsys
from samples import assert_same, sample

import mpicoll
from mpicoll import Layout

pytestmark = pytest.mark.transports("shm")


def assert_alike(found, expected):
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, np.ndarray):
        assert_same(found, expected)
    else:
        assert found == expected
        assert np.asarray(found).dtype.kind == np.asarray(expected).dtype.kind


def compare(function, *arguments):
    """Rank 0 stays in Python, so the two kinds of call have to match each other too."""

    def run(version):
        return version(*(x.copy() if isinstance(x, np.ndarray) else x for x in arguments))

    expected = run(function.py_func)
    assert_alike(run(function), expected)
    assert_alike(run(function if MPI.COMM_WORLD.rank else function.py_func), expected)


@numba.njit
def reductions(comm, x, op):
    comm.barrier()
    return (
        comm.allreduce(comm.rank + 0.5) / comm.size,
        comm.allreduce(comm.rank),
        comm.allreduce(comm.rank, "mean"),
        comm.allreduce(comm.rank > 0),
        comm.allreduce(np.float32(0.1), op),
        comm.allreduce(x.T[::-1], np.maximum),
        comm.allreduce(x > 0),
        comm.allreduce(x, op="min", out=x),
    )


def test_reductions(comm):
    compare(reductions, comm, sample((3, 4), "float32", comm.rank), "max")


@numba.njit(nogil=True)
def moves(comm, x):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    upwards, from_below = after if after else None, before if comm.rank else None
    return (
        comm.broadcast(x, root=comm.size - 1),
        comm.broadcast(comm.rank + 7),
        comm.sendrecv(x, after, before, tag=3),
        comm.sendrecv(x[:1], after, before, out=np.zeros(1, x.dtype)),
        comm.sendrecv(x, upwards, from_below),
        comm.sendrecv(x[:1], upwards, from_below, out=np.zeros(1, x.dtype)),
        comm.sendrecv(x, None, None),
    )


@pytest.mark.slow
def test_moves_without_the_gil(comm):
    compare(moves, comm, sample(50_000 + comm.rank, "int16", comm.rank))


@numba.njit
def on_patterns(halo, ghosts, u, x):
    fetched = ghosts.forward(x)
    ghosts.reverse(ghosts.forward(x, out=np.empty_like(fetched)), x, "max")
    return halo.reverse(halo.forward(u)), fetched, ghosts.reverse(fetched, x)


def test_halos_and_ghosts(comm):
    layout = Layout.balanced((5, 6), comm.size)
    u = sample(tuple(np.add(layout.local_shape(comm.rank), 2)), rank=comm.rank)
    with comm.halo(layout, boundary="edge") as halo, comm.ghosts(2, [0, 0, comm.size]) as ghosts:
        compare(on_patterns, halo, ghosts, u, sample((2, 3), rank=comm.rank))
        with planned_before(comm):
            on_patterns(halo, ghosts, u, np.ones((2, 3)))


@numba.njit
def on_dicts(halo, u, h, mask):
    halo.forward({"u": u, "h": h})
    halo.reverse({"u": u, "h": mask})
    return u, h, mask


@pytest.mark.slow
def test_dicts(comm):
    cells = Layout.balanced((5, 6), comm.size)
    grids = {"u": cells.staggered(1), "h": cells}
    u, h = (sample(tuple(np.add(g.local_shape(comm.rank), 2))) for g in grids.values())
    with comm.halo(grids, boundary="symmetric") as halo:
        compare(on_dicts, halo, u, h, np.ones(h.shape, np.int8))


@numba.njit(nogil=True)
def reduce(comm, x, op):
    return comm.allreduce(x, op)


@numba.njit
def broadcast(comm, x):
    return comm.broadcast(x)


def test_errors_are_those_of_python(comm):
    with blamed(comm, 0, ValueError, 'op is "summ"'):
        reduce(comm, np.ones(3), "sum" if comm.rank else "summ")
    if comm.size > 1:
        with refused(comm, mpicoll.MismatchError, r"(?s)shape.*float64\[0\].*test_numba.py:\d+"):
            reduce(comm, np.ones(comm.rank), "sum")
    closed = comm.split(0)
    closed.close()
    with pytest.raises(mpicoll.Error, match="closed"):
        reduce(closed, np.ones(3), "sum")


@numba.njit
def passes_over(comms, x):
    try:  # noqa: SIM105
        comms[0].allreduce(x, "summ")
    except Exception:
        pass
    return comms[1].allreduce(x)


def test_an_error_that_compiled_code_passes_over_comes_back(comm):
    with refused(comm, ValueError, 'op is "summ"'):
        passes_over((comm, comm), 1.0)


def test_a_result_of_another_type_is_not_misread(comm):
    with refused(comm, TypeError, "expects a scalar of int64"):
        reduce(comm, comm.rank, "mean")
    for theirs in np.ones(3, np.int64), np.ones((3, 1)), 1.0:
        if comm.rank:
            with pytest.raises(TypeError, match="expects a 1-d array of float64"):
                broadcast(comm, np.ones(3))
        else:
            comm.broadcast(theirs)
    assert_in_step(comm)


@numba.njit(nogil=True)
def many_calls(comm, halo, u):
    for _ in range(100):
        comm.allreduce(u[0, :1] + comm.allreduce(1.0), "max", out=u[0, :1])
        halo.forward({"u": u})
        comm.broadcast(u)
    return comm


@pytest.mark.slow
def test_no_reference_is_lost_or_leaked(comm):
    layout = Layout((comm.size, 1), (comm.size, 1))
    with comm.halo(layout) as halo:
        arguments = comm, halo, np.zeros((3, 3))
        many_calls(*arguments)
        _nrt_python.memsys_enable_stats()
        counts, blocks = list(map(sys.getrefcount, arguments)), sys.getallocatedblocks()
        before = rtsys.get_allocation_stats()
        for _ in range(10):
            assert many_calls(*arguments) is comm
        made, freed = np.subtract(rtsys.get_allocation_stats(), before)[2:]
        _nrt_python.memsys_disable_stats()
        assert list(map(sys.getrefcount, arguments)) == counts
        assert made == freed > 1000 and sys.getallocatedblocks() < blocks + 500


def test_what_cannot_be_compiled_says_why(comm):
    with pytest.raises(TypingError, match="pass it as an argument"):
        numba.njit(lambda: comm.allreduce(1.0))()
    with pytest.raises(TypingError, match="or else pass out"):
        broadcast(comm, None)
