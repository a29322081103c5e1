"""Making, splitting and closing communicators, and living beside threads and the host's MPI."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest
import serial
from calls import assert_in_step, blamed, check
from mpi4py import MPI
from samples import assert_same, samples

import mpicoll

pytestmark = pytest.mark.transports("mpi", "shm", "cyclic")

WORLD = MPI.COMM_WORLD


def test_a_communicator_mirrors_the_world(comm):
    assert (comm.rank, comm.size) == (WORLD.rank, WORLD.size)
    assert comm.mpi.Compare(WORLD) in (MPI.IDENT, MPI.CONGRUENT)


def test_defaults():
    with mpicoll.init() as comm:
        assert comm.timeout == 1800
        assert (comm.local_rank, comm.local_size) == (comm.rank, comm.size)
        assert (comm.node_rank, comm.node_count) == (0, 1)
        assert comm.size == 1 or comm._transport_name == "shm"


def test_split_by_color_and_key(comm, device):
    with comm.split(comm.rank % 2, key=-comm.rank) as half:
        members = list(range(comm.rank % 2, comm.size, 2))[::-1]
        assert (half.rank, half.size) == (members.index(comm.rank), len(members))
        assert half.allgather(comm.rank).tolist() == members
        assert half.timeout == comm.timeout
        for name in serial.COLLECTIVES:
            check(half, device, name, samples(half, 20_001, seed=comm.rank % 2))
        assert_in_step(comm)
        with half.split(0) as again:
            assert again.allgather(comm.rank).tolist() == members
    assert_in_step(comm)


def test_no_color_gives_no_communicator(comm):
    rest = comm.split(10**6 if comm.rank else None)
    if comm.rank == 0:
        assert rest is None
    else:
        with rest:
            assert rest.allgather(comm.rank).tolist() == list(range(1, comm.size))


def test_a_bad_color_or_key_raises_on_all_ranks(comm):
    for wrong in ([0.5], [0, "first"]):
        with blamed(comm, 0):
            comm.split(*([0] if comm.rank else wrong))


def test_a_part_outlives_the_whole(new_comm):
    whole = new_comm()
    with whole.split(0) as part:
        whole.close()
        assert_in_step(part)


def test_a_closed_communicator_says_so(new_comm):
    comm = new_comm()
    with comm as entered:
        assert entered is comm
    comm.close()
    x = np.ones(3)
    for call in (
        comm.barrier,
        lambda: comm.allreduce(1),
        lambda: comm.allreduce(x, out=x),
        lambda: comm.allgather_object(x),
        lambda: comm.start.broadcast(x).wait(),
        lambda: comm.send(x, 0),
        lambda: comm.recv(0),
        lambda: comm.split(0),
    ):
        with pytest.raises(mpicoll.Error, match="closed"):
            call()
    assert not MPI.Is_finalized()


def test_closing_straight_after_a_call_fails_no_one(new_comm):
    for name in ("broadcast", "gather", "scan"):
        with new_comm() as comm:
            result = getattr(comm, name)(np.ones(300_000))
        assert result is None or result.all()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("unanswered", ["message", "collective"])
def test_closing_with_a_peers_traffic_unanswered(new_comm, meet, unanswered):
    comm = new_comm()
    if comm.rank == 0:
        handle = comm.start.send(1, 1) if unanswered == "message" else comm.start.allreduce(1)
    for _ in range(3):
        meet()
    if comm.rank:
        comm.close()
    elif unanswered == "collective":
        with pytest.raises(mpicoll.PeerError):
            handle.wait()
    comm.close()
    with new_comm() as following:
        assert_in_step(following)
        assert following.probe(timeout=0) is None


def test_the_users_communicator_stays_the_users():
    own = WORLD.Split(WORLD.rank % 2, -WORLD.rank)
    with mpicoll.init(own, timeout=60) as comm:
        assert (comm.rank, comm.size) == (own.rank, own.size)
        assert_in_step(comm)
    assert own.allreduce(1) == own.size
    with mpicoll.init(own, timeout=60) as comm:
        own.Free()
        assert_in_step(comm)


def test_a_wildcard_receive_of_the_host_catches_nothing(new_comm, meet):
    caught = np.zeros(2**20, "uint8")
    traps = [WORLD.Irecv(caught, MPI.ANY_SOURCE, MPI.ANY_TAG)]
    comm = new_comm()
    traps.append(comm.mpi.Irecv(caught, MPI.ANY_SOURCE, MPI.ANY_TAG))
    comm.allreduce(np.ones(100_000))
    comm.allgather_object("text")
    comm.sendrecv(np.ones(9), (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size)
    comm.split(0).close()
    with blamed(comm, 0):
        comm.allreduce(1, "sum" if comm.rank else "total")
    for trap in traps:
        assert not trap.Test()
        trap.Cancel()
        trap.Wait()
    meet()


@pytest.mark.mpi(min_size=2)
def test_two_threads_on_one_communicator_raise(new_comm, meet):
    comm = new_comm()
    if comm.rank == 0:
        with ThreadPoolExecutor(2) as pool:
            calls = as_completed([pool.submit(comm.allreduce, 1) for _ in range(2)], timeout=60)
            refusal = next(calls).exception()
            meet()
            assert next(calls).result() == comm.size
        assert isinstance(refusal, mpicoll.Error) and "thread" in str(refusal)
    else:
        meet()
        assert comm.allreduce(1) == comm.size
    assert_in_step(comm)


def test_threads_on_communicators_of_their_own_work(new_comm):
    def work(comm, seed):
        for length in (3, 50_000) * 5:
            xs = samples(comm, length, seed=seed)
            assert_same(comm.allreduce(xs[comm.rank]), serial.reduced(xs))
            assert_same(comm.start.allgather(xs[comm.rank]).wait(), np.concatenate(xs))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [new_comm(), new_comm()], [1, 2]))


@pytest.mark.mpi(min_size=2)
def test_a_waiting_rank_lets_its_other_threads_run(comm, shared_path):
    signal = shared_path / "ran"
    if comm.rank == 0:
        threading.Timer(0.05, signal.touch).start()
    else:
        while not signal.exists():
            time.sleep(0.005)
    comm.barrier()


def test_print_writes_whole_lines_on_one_rank(comm, capfd, gathered):
    last = comm.size - 1
    comm.print("step", 3, 0.5)
    if comm.rank == last:
        comm.print("last", rank=last)
    expected = "step 3 0.5\n" * (comm.rank == 0) + "last\n" * (comm.rank == last)
    assert capfd.readouterr().out == expected

    comm.print(f"from {comm.rank}", rank=None)
    lines = "".join(gathered(capfd.readouterr().out)).splitlines()
    assert lines == [f"from {rank}" for rank in range(comm.size)]
