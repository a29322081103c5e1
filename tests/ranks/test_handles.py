"""Calls that start now and finish later."""

import gc
import time
import weakref

import numpy as np
import pytest
import serial
from calls import assert_in_step, blamed
from samples import assert_same, samples

import mpicoll

pytestmark = pytest.mark.transports("mpi", "shm", "cyclic")

several = pytest.mark.mpi(min_size=2)


def test_collectives_match_in_the_order_issued(comm):
    names = [name for name in serial.COLLECTIVES if name not in ("reduce", "gather")] * 3
    rounds = [
        samples(comm, 70_001 if seed % 4 == 0 else 9, seed=seed) for seed in range(len(names))
    ]
    results = []
    for turn, (name, xs) in enumerate(zip(names, rounds, strict=True)):
        blocking = (turn + comm.rank) % 5 == 0
        results.append(getattr(comm if blocking else comm.start, name)(xs[comm.rank]))
    for name, xs, result in reversed(list(zip(names, rounds, results, strict=True))):
        value = result.wait() if isinstance(result, mpicoll.Handle) else result
        assert_same(value, getattr(serial, name)(xs, comm.rank))


@several
def test_start_does_not_wait_and_an_expired_wait_harms_nothing(comm, meet):
    if comm.rank == 0:
        handle = comm.start.allreduce(np.ones(3))
        assert not handle.done()
        for timeout in (0, 0.02):
            with pytest.raises(TimeoutError):
                handle.wait(timeout)
    meet()
    if comm.rank != 0:
        handle = comm.start.allreduce(np.ones(3))
    result = handle.wait()
    assert result.tolist() == [comm.size] * 3
    assert handle.done() and handle.wait(0) is result


def test_calls_progress_while_the_caller_is_elsewhere(comm):
    out = np.zeros(300_000)
    handle = comm.start.allreduce(np.ones(300_000), out=out)
    deadline = time.monotonic() + 60
    while out.min() != comm.size:
        assert time.monotonic() < deadline
        time.sleep(0.002)
    assert handle.wait() is out


def test_polling_finishes_a_call(comm):
    handle = comm.start.allgather(comm.rank)
    while not handle.done():
        time.sleep(0.001)
    assert handle.wait(0).tolist() == list(range(comm.size))


def test_errors_surface_at_wait(comm):
    failing = comm.start.allreduce(np.ones(3), "total" if comm.rank == 0 else "sum")
    following = comm.start.allreduce(1)
    assert following.wait() == comm.size
    assert failing.done()
    for _ in range(2):
        with blamed(comm, 0):
            failing.wait()


def test_a_dropped_handle_still_takes_part(comm):
    xs = samples(comm, 100_000)
    out = np.zeros(100_000)
    comm.start.allreduce(xs[comm.rank].copy(), out=out)
    gc.collect(0)
    comm.barrier()
    assert_same(out, serial.reduced(xs))


def test_buffers_are_let_go_after_a_call(comm):
    x, out = np.ones(100_000), np.ones(100_000)
    references = [weakref.ref(x), weakref.ref(out)]
    comm.allreduce(x, out=out)
    comm.start.allreduce(x, out=out).wait()
    del x, out
    deadline = time.monotonic() + 10
    while any(reference() is not None for reference in references):
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_wait_any_gives_the_index_of_what_is_done(comm, meet):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    handles = [comm.start.recv(left, tag=1), comm.start.allreduce(2)]
    assert mpicoll.wait_any(handles) == 1
    assert not handles[0].done()
    meet()
    handles.append(comm.start.send(comm.rank, right, tag=1))
    assert mpicoll.wait_all(handles) == [left, 2 * comm.size, None]
    assert mpicoll.wait_all(iter(handles[:1])) == [left]
    assert mpicoll.wait_all([]) == []
    with pytest.raises(ValueError):
        mpicoll.wait_any([])


def test_communicators_progress_side_by_side(comm, new_comm):
    # Ranks issue and await the two calls in opposite orders.
    pair = [comm, new_comm()][:: -1 if comm.rank % 2 else 1]
    handles = [each.start.allreduce(np.full(100_000, 1 + (each is comm))) for each in pair]
    for each, total in zip(pair, mpicoll.wait_all(handles), strict=True):
        assert (total == comm.size * (1 + (each is comm))).all()
    assert_in_step(comm)


def test_close_lets_started_calls_finish(new_comm):
    comm = new_comm()
    handles = [comm.start.allreduce(np.full(50_000, turn)) for turn in range(3)]
    comm.close()
    assert [handle.wait()[-1] for handle in handles] == [0, comm.size, 2 * comm.size]


@several
@pytest.mark.transports("shm")
def test_looking_for_a_message_is_not_waiting_for_it(new_comm, meet):
    comm = new_comm()
    if comm.rank == 0:
        comm.timeout = 0.05
        handle = comm.start.recv(1)
        for _ in range(30):
            assert not handle.done()
            time.sleep(0.01)
    meet()
    if comm.rank == 1:
        comm.send(5, 0)
    meet()
    assert comm.rank or handle.wait() == 5
    meet()


@several
@pytest.mark.transports("shm")
@pytest.mark.parametrize("way", ["wait", "wait_any", "barrier"])
def test_every_wait_for_a_started_call_has_its_deadline(new_comm, meet, way):
    comm = new_comm(timeout=None)
    if comm.rank == 0:
        comm.start.allreduce(1)
        comm.timeout = None if way == "barrier" else 0.05
        with pytest.raises(mpicoll.CommTimeout):
            if way == "wait":
                comm.start.allreduce(2).wait(60)
            elif way == "wait_any":
                handle = comm.start.recv(1)
                mpicoll.wait_any([handle], 60)
                handle.wait()
            else:
                comm.barrier(timeout=0.05)
    meet()
