"""Nothing outlives its communicator, and nothing grows with the calls that have been made."""

import contextlib
import ctypes
import logging
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from calls import assert_in_step
from samples import assert_same

import mpicoll

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.mark.parametrize("length", [500, 9000])
def test_a_message_that_nobody_received_never_reaches_another_communicator(comm, caplog, length):
    with comm.split(0) as old:
        comm.barrier()
        if comm.rank == 0:
            time.sleep(0.1)
            with contextlib.suppress(*[mpicoll.PeerError] * (length > 500)):
                old.start.send(np.full(length, -1.0), 1).wait()
    with comm.split(0) as new:
        for i in range(17_000 if length == 500 else 100):
            if comm.rank == 0:
                new.start.send(np.full(length, i), 1).wait()
            elif comm.rank == 1:
                assert new.recv(0)[-1] == i
        assert new.allreduce(1) == comm.size
    assert ("never received" in caplog.text) == (comm.rank == 1)


def test_an_unreceived_message_is_reported_at_close(comm, caplog):
    with caplog.at_level(logging.WARNING), comm.split(0) as own:
        if comm.rank == 0:
            own.send_object("lost", 1, tag=31)
        elif comm.rank == 1:
            own.probe(0)
    assert ("tag 31 from rank 0" in caplog.text) == (comm.rank == 1)
    assert ("test_lifetimes.py" in caplog.text) == (comm.rank == 1)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["receives", "sends"])
def test_a_hundred_thousand_pending_messages(comm, meet, first):
    """Time that grew with the square of their number would pass the test's limit."""
    count, handles = 100_000, []
    if comm.rank == (first == "sends"):
        meet()
    if comm.rank == 0:
        handles = [comm.start.send(tag, 1, tag=tag) for tag in reversed(range(count))]
    elif comm.rank == 1:
        handles = [comm.start.recv(mpicoll.ANY if tag % 3 else 0, tag=tag) for tag in range(count)]
    if comm.rank != (first == "sends"):
        meet()
    found = mpicoll.wait_all(handles)
    assert comm.rank != 1 or found == list(range(count))
    assert_in_step(comm)


@pytest.mark.slow
def test_many_long_messages_wait_without_holding_shared_memory(comm, meet):
    x, file = np.arange(20_000), comm._state.endpoint.file
    before = file.mapped_bytes() if file else 0
    handles = [comm.start.send(x, 1, tag=tag) for tag in range(2000 * (comm.rank == 0))]
    meet()
    for tag in reversed(range(2000 * (comm.rank == 1))):
        assert_same(comm.recv(0, tag=tag), x)
    mpicoll.wait_all(handles)
    assert not file or file.mapped_bytes() - before <= 8 << 20


@pytest.mark.slow
def test_failed_communicators_leave_nothing_behind(comm):
    def cycle():
        with comm.split(0) as own:
            own.allreduce(np.ones(100_000))
            if comm.rank:
                with pytest.raises(mpicoll.PeerError):
                    own.allreduce(np.ones(100_000))
        sizes = [
            line.split()[0].split("-")
            for line in Path("/proc/self/maps").read_text().splitlines()
            if "memfd:mpicoll" in line
        ]
        return len(os.listdir("/proc/self/fd")), sum(int(b, 16) - int(a, 16) for a, b in sizes)

    levels = np.array([cycle() for _ in range(20)])
    assert (levels[-1] - levels[4] <= [0, comm.size << 20]).all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_cannot_wait_for_its_parents_call(comm, meet):
    if comm.rank == 0:
        handle = comm.start.allreduce(np.ones(100_000))
        if not (child := os.fork()):
            refusals = 0
            for call in handle.wait, handle.done, lambda: mpicoll.wait_all([handle]), comm.barrier:
                try:
                    call()
                except mpicoll.Error as error:
                    refusals += "forked" in str(error)
            os._exit(refusals)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
    meet()
    total = handle.wait() if comm.rank == 0 else comm.allreduce(np.ones(100_000))
    assert (total == comm.size).all()


def test_a_started_call_finishes_while_its_caller_holds_the_gil(comm, shared_path):
    """Rank 0 blocks in a C function, with the GIL, until rank 1 has its result."""
    interval, pipe = sys.getswitchinterval(), shared_path / "pipe"
    if comm.rank == 0:
        os.mkfifo(pipe)
    comm.barrier()
    handle = comm.start.allreduce(np.ones(1 << 20))
    if comm.rank == 0:
        os.close(ctypes.PyDLL(None).open(bytes(pipe), os.O_RDONLY))
    assert (handle.wait() == comm.size).all()
    if comm.rank == 1:
        pipe.open("w").close()
    assert sys.getswitchinterval() == interval


def test_an_mpi_communicator_serves_again_only_if_no_rank_has_used_it(comm):
    for user in None, 0, None, comm.size - 1, None:
        with comm.split(0) as part:
            if part.rank == user:
                assert not part.mpi.Iprobe()
                part.mpi.Set_name("used")
        with comm.split(0, -comm.rank if user is None else 0) as part:
            assert part.mpi.Get_name() != "used"
            assert part.mpi.allgather(part.rank) == list(range(part.size))
            assert part.mpi.rank == part.rank
