"""Rank 0 gives up on a call and overwrites its input, which a late peer must never receive."""

import contextlib
import time

import numpy as np
import pytest
from mpi4py import MPI

import mpicoll

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
WAYS = {
    "shm": ("shm", None),
    "mpi": ("mpi", None),
    "across nodes": ("auto", list(range(SIZE))),
}

pytestmark = pytest.mark.mpi(min_size=2)


def give_up(comm, call, x):
    """An MPI that buffers the data lets the call finish, which is just as good."""
    comm.timeout = 0.2
    with contextlib.suppress(mpicoll.CommTimeout, mpicoll.PeerError):
        call(comm, x)
    x[...] = np.nan


def assert_unspoilt(comm, call, x):
    with contextlib.suppress(mpicoll.PeerError, mpicoll.CommTimeout):
        result = call(comm, x)
        assert result is None or not np.isnan(result).any()


def play(comm, call, x, meet, frozen):
    """The last rank arrives first, and stands still until rank 0 has overwritten `x`."""
    meet()
    if RANK == 0:
        time.sleep(0.1)
        with frozen(comm.size - 1):
            give_up(comm, call, x)
    elif comm is not None:
        comm.timeout = 10 if comm.rank == comm.size - 1 else 0.2
        assert_unspoilt(comm, call, x)
    meet()


@pytest.mark.parametrize("way", WAYS)
def test_a_rank_that_comes_late_to_a_split_hears_who_has_given_up(open_comm, meet, way):
    comm = open_comm(*WAYS[way])
    comm.timeout = 0.1 if RANK < SIZE - 1 else 20
    if RANK == SIZE - 1:
        meet()
    with pytest.raises(mpicoll.PeerError if RANK == SIZE - 1 else mpicoll.Error, match="split"):
        comm.split(0, -RANK)  # No earlier communicator has these ranks in this order.
    if RANK < SIZE - 1:
        meet()


COLLECTIVES = {
    "broadcast": lambda comm, x: comm.broadcast(x),
    "allreduce": lambda comm, x: comm.allreduce(x),
    "gather": lambda comm, x: comm.gather(x, root=comm.size - 1),
    "started": lambda comm, x: comm.broadcast(x) if RANK else comm.start.broadcast(x).wait(),
}


@pytest.mark.parametrize("name", ["broadcast", "allreduce"])
def test_an_input_that_peers_read_in_place(open_comm, meet, frozen, name):
    comm = open_comm("shm")
    x = comm.shared_empty(10**5, float)
    x[...] = 1
    for _ in range(2):  # The peers map the array.
        comm.allreduce(x)
    play(comm, COLLECTIVES[name], x, meet, frozen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "name", "length"),
    [
        ("mpi", "broadcast", 10**5),
        ("mpi", "gather", 10**6),
        ("mpi", "started", 10**5),
        ("across nodes", "broadcast", 10**5),
        ("across nodes", "gather", 10**6),
    ],
)
@pytest.mark.parametrize("algorithm", ["", "tree,pairwise"], ids=["connecting", "ours"])
def test_an_input_that_mpi_holds(
    open_comm, meet, frozen, monkeypatch, algorithm, way, name, length
):
    monkeypatch.setenv("MPICOLL_ALGORITHM", algorithm)
    pair = open_comm(*WAYS[way]).split(0 if RANK < 2 else None)
    with pair or contextlib.nullcontext():
        play(pair, COLLECTIVES[name], np.ones(length), meet, frozen)


@pytest.mark.parametrize("started", [False, True], ids=["blocking", "started"])
@pytest.mark.parametrize("way", WAYS)
def test_a_message_is_in_doubt_but_not_those_of_other_ranks(open_comm, meet, way, started):
    comm, x = open_comm(*WAYS[way]), np.ones(10**5)
    if RANK == 0:
        give_up(comm, lambda *_: comm.start.send(x, 1).wait() if started else comm.send(x, 1), x)
    meet()
    if RANK == 1:
        for source in range(2, SIZE):
            assert (comm.recv(source) == 1).all()
        assert_unspoilt(comm, lambda *_: comm.recv(0), x)
    elif RANK:
        comm.send(x, 1)
    meet()


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("name", ["broadcast", "scan"])
def test_a_relay_passes_on_nothing_that_its_sender_has_withdrawn(open_comm, meet, frozen, name):
    """Rank 1 stands still between rank 0, on another node, and its neighbour rank 2."""
    world = open_comm("auto", [0, *[1] * (SIZE - 1)])
    comm, x = world.split(0 if RANK < 3 else None), np.ones(10**5)
    call = lambda comm, x: getattr(comm, name)(x)  # noqa: E731
    meet()
    if RANK == 0:
        time.sleep(0.2)
        with frozen(1):
            give_up(comm, call, x)
    elif comm is not None:
        comm.timeout = 10
        assert_unspoilt(comm, call, x)
    meet()
    if comm is not None:
        comm.close()
