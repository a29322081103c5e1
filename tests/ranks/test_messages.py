"""Point-to-point messages and pickled objects."""

import gc
import time
import tracemalloc

import numpy as np
import pytest
from calls import assert_in_step, blamed
from mpi4py import MPI
from samples import NUMBERS, OTHERS, assert_same, sample, samples

import mpicoll
from mpicoll import ANY

pytestmark = pytest.mark.transports("mpi", "shm", "cyclic")

several = pytest.mark.mpi(min_size=2)


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


@pytest.fixture(autouse=True)
def apart(meet):
    """Keeps one test's messages from another's wildcards."""
    yield
    meet()


@several
def test_shape_and_dtype_travel_with_the_data(comm):
    arrays = [sample((2, 3), dtype) for dtype in NUMBERS + OTHERS]
    arrays += [sample(shape) for shape in [(), (1, 0, 2), (1,) * 30, 511, 513, 4097, 700_001]]
    for x in arrays:
        if comm.rank == 0:
            assert comm.send(x, comm.size - 1) is None
        elif comm.rank == comm.size - 1:
            assert_same(comm.recv(0), x)


@pytest.mark.parametrize("length", [3, 300_001])
def test_sendrecv_in_place(comm, length):
    right, left = neighbours(comm)
    xs = samples(comm, length)
    x = xs[comm.rank].copy()
    assert comm.sendrecv(x, right, left, out=x) is x
    assert_same(x, xs[left])


def test_order_holds_per_source_and_tag(comm):
    right, left = neighbours(comm)
    arrays = [sample(length, seed=seed) for seed, length in enumerate([200_000, 1, 9000, 2] * 2)]
    handles = [comm.start.send(x, right, tag=index % 3) for index, x in enumerate(arrays)]
    for tag in (2, 0, 1):
        for x in arrays[tag::3]:
            assert_same(comm.recv(left, tag=tag), x)
    mpicoll.wait_all(handles)


def test_receives_match_in_the_order_issued(comm):
    right, left = neighbours(comm)
    arrays = [sample(length) for length in (200_000, 1, 100_000, 2)]
    receiving = [comm.start.recv(left) for _ in arrays[:-1]]
    sending = [comm.start.send(x, right) for x in arrays]
    assert_same(comm.recv(left), arrays[-1])
    for handle, x in zip(receiving[::-1], arrays[-2::-1], strict=True):
        assert_same(handle.wait(), x)
    mpicoll.wait_all(sending)


@pytest.mark.parametrize("length", [1, 100_000])
def test_wildcards_take_each_message_once(comm, length):
    sending = [comm.start.send(np.full(length, 2 * comm.rank + i), 0, tag=5 + i) for i in (0, 1)]
    if comm.rank == 0:
        arrived = [comm.recv(ANY, tag=ANY) for _ in range(2 * comm.size)]
        assert all((x == x[0]).all() for x in arrived)
        order = [x[0] for x in arrived]
        assert sorted(order) == list(range(2 * comm.size))
    mpicoll.wait_all(sending)


def test_probe_tells_source_and_tag_and_consumes_nothing(comm, meet):
    right, left = neighbours(comm)
    assert comm.probe(timeout=0) is None
    assert comm.probe(left, tag=3, timeout=0.01) is None
    meet()
    sending = comm.start.send(np.arange(50_000), right, tag=40 + comm.rank)
    for found in (comm.probe(), comm.probe(left, tag=40 + left), comm.probe(timeout=0)):
        assert (found.source, found.tag) == (left, 40 + left)
    assert comm.probe(tag=3, timeout=0) is None
    assert_same(comm.recv(found.source, tag=found.tag), np.arange(50_000))
    assert comm.probe(timeout=0) is None
    sending.wait()


def test_a_peer_of_none_does_nothing(comm):
    out = np.zeros(2)
    assert comm.send(out, None) is None
    assert comm.recv(None) is None
    assert comm.start.send(out, None).wait() is None
    assert comm.start.recv(None).wait() is None
    right = comm.rank + 1 if comm.rank + 1 < comm.size else None
    left = comm.rank - 1 if comm.rank else None
    comm.sendrecv(np.full(2, comm.rank + 1.0), right, left, out=out)
    assert out.tolist() == [comm.rank] * 2


@pytest.mark.parametrize("length", [4, 200_000])
def test_a_bad_out_consumes_the_message_and_raises_on_the_receiver(comm, length):
    right, left = neighbours(comm)
    read_only = np.broadcast_to(0.0, length)
    for out in (np.zeros(length + 1), np.zeros(length, "int64"), read_only, [0.0]):
        sending = [comm.start.send(np.full(length, value), right) for value in (1.0, 2.0)]
        with pytest.raises((TypeError, ValueError), match="out"):
            comm.recv(left, out=out)
        assert not np.any(out)
        assert_same(comm.recv(left), np.full(length, 2.0))
        mpicoll.wait_all(sending)


@pytest.mark.parametrize("length", [4, 200_000])
def test_a_sendrecv_with_a_bad_out_still_sends(comm, length):
    right, left = neighbours(comm)
    x = np.full(length, comm.rank + 1.0)
    if comm.rank == 0:
        with pytest.raises(ValueError, match="out"):
            comm.sendrecv(x, right, left, out=np.zeros(length + 1))
        x[:] = 0
    else:
        time.sleep(0.01)
        assert_same(comm.sendrecv(x, right, left), np.full(length, left + 1.0))


def test_bad_peers_tags_and_payloads_raise_locally(comm):
    x = np.ones(2)
    for call in (
        lambda: comm.send(x, comm.size),
        lambda: comm.send(x, ANY),
        lambda: comm.send(x, 0, tag=ANY),
        lambda: comm.send(x, 0, tag=-7),
        lambda: comm.send(x.astype(object), 0),
        lambda: comm.send(np.ma.masked_array(x), 0),
        lambda: comm.recv(comm.size),
        lambda: comm.recv("0"),
        lambda: comm.sendrecv(x, 0, comm.size),
        lambda: comm.probe(comm.size),
    ):
        with pytest.raises((TypeError, ValueError)):
            call()
    assert_in_step(comm)
    assert comm.probe(timeout=0) is None


def test_messages_pass_collectives(comm):
    right, left = neighbours(comm)
    pending = comm.start.allreduce(1) if comm.rank == 0 else None
    assert comm.sendrecv(comm.rank, right, left) == left
    sending = comm.start.send(np.arange(200_000), right)
    assert (pending.wait() if pending else comm.allreduce(1)) == comm.size
    assert_same(comm.recv(left), np.arange(200_000))
    sending.wait()


@several
def test_a_dropped_handle_still_delivers(comm, meet):
    if comm.rank == 0:
        comm.start.send(sample(300_000), 1)
        comm.start.send(sample(600_000)[::2], 1)
        gc.collect()
        litter = [np.zeros(300_000) + 1 for _ in range(4)]
        assert litter[0].all()
    comm.barrier()
    if comm.rank == 1:
        assert_same(comm.recv(0), sample(300_000))
        assert_same(comm.recv(0), sample(600_000)[::2])
    comm.barrier()


@several
def test_a_receive_has_a_deadline(new_comm, meet):
    comm = new_comm()
    if comm.rank == 0:
        with pytest.raises(mpicoll.CommTimeout) as caught:
            comm.recv(1, timeout=0.1)
        assert caught.value.missing == [1]
    meet()


@several
@pytest.mark.parametrize("source", [None, 1])
def test_a_long_message_that_nobody_receives_has_a_deadline(new_comm, meet, source):
    if source is None and "Intel" in MPI.Get_library_version():
        pytest.skip("Intel MPI buffers it, so the send is done")
    comm = new_comm()
    comm.timeout = 0.2
    if comm.rank == 0:
        with pytest.raises(mpicoll.CommTimeout, match="sendrecv") as caught:
            comm.sendrecv(np.zeros(200_000), 1, source)
        assert caught.value.missing == [1]
    meet()


@several
def test_a_message_outlives_its_senders_close_and_then_the_sender_is_missed(new_comm, meet):
    comm = new_comm()
    if comm.rank == 1:
        comm.send(7, 0)
        comm.close()
    elif comm.rank == 0:
        assert comm.recv(1) == 7
        with pytest.raises(mpicoll.PeerError, match=r"rank +1\b"):
            comm.recv(1)
    meet()


def thing(rank, length):
    return {"rank": rank, "text": "é" * (length * rank), "data": bytes([rank]) * length, "no": None}


@pytest.mark.parametrize("length", [0, 2000, 1_200_001])
def test_objects_of_any_size(comm, length):
    root = comm.size - 1
    things = [thing(rank, length) for rank in range(comm.size)]
    mine, is_root = things[comm.rank], comm.rank == root
    assert comm.broadcast_object(mine if is_root else None, root=root) == things[root]
    assert comm.allgather_object(mine) == things
    assert comm.gather_object(mine, root=root) == (things if is_root else None)
    assert comm.scatter_object(things if is_root else None, root=root) == mine
    if comm.rank == 0 and not is_root:
        comm.send_object(mine, root, tag=2)
    elif is_root and comm.size > 1:
        assert comm.recv_object(0, tag=2) == things[0]


def holder(source, dest=0):
    """Long arrays among short ones, and from rank 1 an odd number of bytes and no array."""
    if source == 1:
        return ["abc" * dest]
    x = np.arange(60_003.0).reshape(3, -1) + source + 10 * dest
    return [x.T, np.ones(70_001, "u1"), x[:, ::2], x[0, :5], x.astype(np.clongdouble), x[1]]


def test_arrays_within_objects_arrive_as_aligned_copies(comm):
    def check(arrived, source, dest=0):
        for found, expected in zip(arrived, holder(source, dest), strict=True):
            assert np.array_equal(found, expected)
            if source != 1:
                assert found.flags.writeable and found.flags.aligned
                assert not any(np.shares_memory(found, x) for each in mine for x in each)

    ranks, mine = range(comm.size), [holder(comm.rank, dest) for dest in range(comm.size)]
    started = comm.start.alltoall_object(changed := [holder(comm.rank, dest) for dest in ranks])
    for each in changed * (comm.rank != 1):
        each[0][...] = -1
    for source in ranks:
        check(started.wait()[source], source, comm.rank)
        check(comm.broadcast_object(mine[0], root=source), source)
        check(comm.scatter_object(mine, root=source), source, comm.rank)
        check(comm.allgather_object(mine[0])[source], source)
        check(comm.alltoall_object(mine)[source], source, comm.rank)
        if gathered := comm.gather_object(mine[0]):
            check(gathered[source], source)
        if source and comm.rank == 0:
            comm.send_object(mine[0], source)
        elif source and comm.rank == source:
            check(comm.recv_object(0), 0)
    x = np.empty(20_000)
    assert comm.scatter_object(x.fill(rank) or x for rank in ranks)[0] == comm.rank
    assert comm.broadcast_object() is None


def test_a_long_array_in_an_object_is_not_copied_into_a_pickle_or_out_of_it(comm):
    note = {"u": np.ones(1 << 20)}
    tracemalloc.start()  # It sees what Python and NumPy allocate, which the results are not.
    try:
        arrived = comm.broadcast_object(note), comm.alltoall_object([note] * comm.size)[-1]
        assert tracemalloc.get_traced_memory()[1] < note["u"].nbytes / 8
    finally:
        tracemalloc.stop()
    assert all(each["u"].sum() == 1 << 20 for each in arrived)


@pytest.mark.parametrize("name", ["broadcast", "allgather", "gather", "scatter"])
def test_what_cannot_be_pickled_raises_on_all_ranks(comm, name):
    mine = [(item for item in []) if comm.rank == 0 else 1] * comm.size
    with blamed(comm, 0):
        getattr(comm, f"{name}_object")(mine)


def test_scatter_object_needs_one_object_for_each_rank(comm):
    for wrong in ([1] * (comm.size + 1), None):
        with blamed(comm, 0):
            comm.scatter_object(wrong)


@several
def test_an_object_is_not_an_array(comm):
    if comm.rank == 0:
        comm.send_object("text", 1)
    elif comm.rank == 1:
        with pytest.raises(TypeError, match="recv_object"):
            comm.recv(0)
        assert comm.recv_object(0) == "text"


@several
@pytest.mark.parametrize("delay", [0, 0.05], ids=["prompt", "late"])
def test_a_long_run_of_every_kind_of_message_keeps_its_order(comm, delay):
    # Enough to wrap a ring in shared memory many times, and to fill it if the receiver is late.
    wide = np.dtype([(f"column number {index}", "f4") for index in range(300)])
    lengths = [0, 1, 37, 4099, 60_001, 131_072, 131_073, 40_000, 55_555, 300_000, 9]
    arrays = [sample(lengths[turn % 11], "uint8", seed=turn) for turn in range(120)]
    arrays[50] = arrays[51] = sample(2, wide)
    started = []
    time.sleep(delay * (comm.rank == 1))
    for turn, x in enumerate(arrays):
        if comm.rank == 0:
            if turn % 13 == 12:
                comm.send_object(x, 1)
            elif turn % 17 == 16:
                started.append(comm.start.send(x, 1))
            else:
                comm.send(np.repeat(x, 2)[::2] if turn % 7 == 6 else x, 1)
        elif comm.rank == 1:
            if turn % 13 == 12:
                assert_same(comm.recv_object(0), x)
            elif turn % 19 == 18:
                assert_same(comm.start.recv(0).wait(), x)
            else:
                out = [None, np.zeros_like(x), np.zeros_like(x)[::-1]][turn % 3]
                assert_same(comm.recv(0, out=out), x)
    mpicoll.wait_all(started)


def test_sendrecv_sends_once_however_it_receives(comm, meet):
    right, left = neighbours(comm)
    for turn in range(40):
        xs = samples(comm, 1 + 997 * (turn % 5), seed=turn)
        out = np.zeros(len(xs[0]), ">f8" if (turn + comm.rank) % 3 == 0 else "f8")[
            :: turn % 2 or -1
        ]
        time.sleep(0.002 * (turn % 8 == comm.rank))
        assert comm.sendrecv(xs[comm.rank], right, left, out=out) is out
        assert (out == xs[left]).all()
    meet()
    assert comm.probe(timeout=0) is None


def dawdle(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


@several
@pytest.mark.transports("shm")
def test_long_messages_arrive_whichever_side_is_late(comm):
    right, left = neighbours(comm)
    own, shared = np.random.default_rng(comm.rank), np.random.default_rng(99)
    for turn in range(400):
        lengths = shared.choice([5, 9001, 40_001, 40_001, 40_001, 70_000], comm.size)
        x, expected = (np.arange(lengths[rank]) + turn * 8 + rank for rank in (comm.rank, left))
        out = [None, np.zeros_like(expected), np.zeros_like(expected)[::-1]][own.integers(9) // 4]
        dawdle(own.choice([0, 0, 0, own.uniform(0, 6e-4)]))
        if comm.rank or own.integers(3):
            found = comm.sendrecv(x, right, left, tag=turn, out=out)
        elif own.integers(2):
            comm.send(x, right, tag=turn)
            found = comm.recv(left, tag=turn, out=out)
        else:
            found = comm.recv(left, tag=turn, out=out)
            comm.send(x, right, tag=turn)
        assert_same(found, expected)
        if shared.integers(4) == 0:  # Collectives use the same rings.
            assert_same(
                comm.alltoall(np.full(9000 * comm.size, turn)), np.full(9000 * comm.size, turn)
            )
    assert not comm._state.endpoint.native.networked  # So none can have gone through MPI.


@several
def test_a_long_message_can_be_probed_for_and_overtaken_by_another_tag(comm, meet):
    x = sample(100_000)
    for _ in range(20):
        meet()
        if comm.rank == 0:
            comm.send(x[:3].copy(), 1, tag=1)
            comm.send(x, 1, tag=2)
        elif comm.rank == 1:
            assert comm.probe(0, tag=2) == (0, 2)
            assert_same(comm.recv(0, tag=2), x)
            assert_same(comm.recv(0, tag=1), x[:3])


@several
@pytest.mark.transports("shm")
def test_a_sender_that_stalls_in_a_long_message_is_named(new_comm, meet, frozen):
    comm, x = new_comm(), np.zeros(20 << 20, np.uint8)
    if comm.rank == 0:
        with pytest.raises(mpicoll.Error):
            comm.send(x, 1)
    elif comm.rank == 1:
        comm.probe(0)
        comm.timeout = 0.3
        with frozen(0), pytest.raises(mpicoll.CommTimeout, match="recv") as caught:
            comm.recv(0, out=x)
        assert caught.value.missing == [0]
    meet()


@several
@pytest.mark.parametrize("sent", [np.s_[:], np.s_[::2]], ids=["plain x", "strided x"])
@pytest.mark.parametrize("room", [np.s_[:3], np.s_[:6:2]], ids=["plain out", "strided out"])
@pytest.mark.parametrize("reply", ["<f8", ">f8"], ids=["plain reply", "swapped reply"])
def test_sendrecv_sends_x_as_it_was_when_the_reply_comes_first(comm, meet, sent, room, reply):
    memory = np.arange(20_000.0)
    if comm.rank == 1:
        comm.send(np.full(3, -1.0, reply), 0)
    meet()
    if comm.rank == 0:
        out = memory[room]
        assert comm.sendrecv(memory[sent], 1, 1, out=out) is out
        assert (out == -1).all()
    elif comm.rank == 1:
        time.sleep(0.1)
        assert_same(comm.recv(0), memory[sent])
