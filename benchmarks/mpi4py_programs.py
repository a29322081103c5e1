"""Wrong mpi4py programs, and correct ones that look wrong. They know nothing of mpicoll.

    mpiexec -n 2 python benchmarks/mpi4py_programs.py NAME

The wrong ones are named for MPI-CorrBench's kinds of error: a bad argument, arguments that do not
match, a call in the wrong place, and a missing call. ``caught.py`` runs them all.
"""

import ctypes
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

WRONG, CORRECT = {}, {}
LONG = 1 << 18  # Elements, more than any MPI sends eagerly.
SLOW = 2.5  # Seconds, long enough for a search for a deadlock.


def wrong(program):
    return WRONG.setdefault(program.__name__, program)


def correct(program):
    return CORRECT.setdefault(program.__name__, program)


def mpi():
    from mpi4py import MPI

    return MPI


def compiled(name, *arguments):
    """Calls the MPI library as compiled code would, behind mpi4py's back."""
    values = [
        each
        if type(each) is int
        else ctypes.c_void_p(getattr(each, "handle", None) or each.ctypes.data)
        for each in arguments
    ]
    assert getattr(ctypes.CDLL(mpi().__file__), name)(*values) == 0


# Point to point.


@wrong
def message_bad_buffer(comm):
    comm.Recv(np.empty(4), 1) if comm.rank == 0 else comm.Send(np.ones(8)[::2], 0)


@wrong
def message_bad_count(comm):
    comm.Recv(np.empty(4), 1) if comm.rank == 0 else comm.Send([np.ones(4), -1, "d"], 0)


@wrong
def message_count_past_buffer(comm):
    comm.Recv(np.empty(6), 1) if comm.rank == 0 else comm.Send([np.ones(4), 6, "d"], 0)


@wrong
def message_bad_rank(comm):
    comm.recv(source=1) if comm.rank == 0 else comm.send(1, comm.size)


@wrong
def message_bad_tag(comm):
    comm.recv(source=1) if comm.rank == 0 else comm.send(1, 0, tag=-7)


@wrong
def message_bad_datatype(comm):
    uncommitted = mpi().DOUBLE.Create_contiguous(4)
    comm.Recv(np.empty(4), 1) if comm.rank == 0 else comm.Send([np.ones(4), 1, uncommitted], 0)


@wrong
def message_bad_communicator(comm):
    comm.recv(source=1) if comm.rank == 0 else mpi().COMM_NULL.send(1, 0)


@wrong
def message_other_tag(comm):
    if comm.rank == 0:
        comm.recv(source=1, tag=0)
    else:
        comm.send(1, 0, tag=3)
    comm.Barrier()


@wrong
def message_other_tag_in_request(comm):
    peer = 1 - comm.rank
    requests = [comm.Irecv(np.empty(4), peer, 1), comm.Isend(np.ones(4), peer, 2)]
    mpi().Request.Waitall(requests)


@wrong
def message_other_communicator(comm):
    other = comm.Dup()
    comm.recv(source=1) if comm.rank == 0 else other.ssend(1, 0)


@wrong
def message_other_datatype(comm):
    comm.Recv(np.empty(4), 1) if comm.rank == 0 else comm.Send(np.ones(4, "i8"), 0)


@wrong
def message_too_long(comm):
    comm.Recv(np.empty(2), 1) if comm.rank == 0 else comm.Send(np.ones(4), 0)


@wrong
def message_receives_first(comm):
    comm.Recv(np.empty(4), 1 - comm.rank)
    comm.Send(np.ones(4), 1 - comm.rank)


@wrong
def message_wildcards_first(comm):
    comm.recv()
    comm.send(1, 1 - comm.rank)


@wrong
def message_long_sends_first(comm):
    comm.Send(np.ones(LONG), 1 - comm.rank)
    comm.Recv(np.empty(LONG), 1 - comm.rank)


@wrong
def message_short_sends_first(comm):
    comm.Send(np.ones(4), 1 - comm.rank)
    comm.Recv(np.empty(4), 1 - comm.rank)


@wrong
def message_waits_first(comm):
    mpi().Request.waitany([comm.irecv(source=1 - comm.rank, tag=tag) for tag in (1, 2)])
    comm.send(1, 1 - comm.rank, 1)


@wrong
def message_waits_for_long_send(comm):
    comm.Isend(np.ones(LONG), 1 - comm.rank).Wait()
    comm.Recv(np.empty(LONG), 1 - comm.rank)


@wrong
def message_buffer_changed_before_wait(comm):
    x = np.ones(LONG)
    request = comm.Irecv(x, 1) if comm.rank == 0 else comm.Isend(x, 0)
    x[-1] = 2
    request.Wait()


@wrong
def message_buffers_overlap(comm):
    x = np.ones(6)
    start = comm.Isend if comm.rank else comm.Irecv
    mpi().Request.Waitall([start(part, 1 - comm.rank) for part in (x[:4], x[2:])])


@wrong
def message_missing_send(comm):
    if comm.rank == 0:
        comm.Recv(np.empty(4), 1)


@wrong
def message_missing_receive(comm):
    if comm.rank == 0:
        comm.Send(np.ones(LONG), 1)


@wrong
def message_missing_wait(comm):
    x = np.ones(4)
    comm.Recv(x, 1) if comm.rank == 0 else comm.Isend(x, 0)
    comm.Barrier()


@wrong
def message_sender_raises(comm):
    comm.recv(source=1) if comm.rank == 0 else comm.send(1 / 0, 0)


# Collectives.


@wrong
def collective_bad_buffer(comm):
    comm.Allreduce(np.ones(4), np.empty(8)[::2] if comm.rank else np.empty(4))


@wrong
def collective_bad_count(comm):
    comm.Bcast([np.ones(4), 4 if comm.rank else -1, "d"])


@wrong
def collective_bad_root(comm):
    comm.Bcast(np.ones(4), root=comm.size)


@wrong
def collective_bad_op(comm):
    comm.Allreduce(np.ones(4), np.empty(4), mpi().BAND)


@wrong
def collective_other_count(comm):
    comm.Bcast(np.ones(4 + comm.rank))


@wrong
def collective_receives_more_than_sent(comm):
    comm.Allgather(np.ones(2), np.zeros(3 * comm.size))


@wrong
def collective_other_counts(comm):
    comm.Gatherv(np.ones(2), [np.zeros(8), [2, 3]])


@wrong
def collective_other_counts_started(comm):
    comm.Ialltoallv([np.ones(4), [2, 2]], [np.zeros(5), [2 + comm.rank, 2]]).Wait()


@wrong
def collective_other_datatype(comm):
    x = np.ones(4, "i8" if comm.rank else "f8")
    comm.Allreduce(mpi().IN_PLACE, x)


@wrong
def collective_other_datatype_started(comm):
    comm.Ibcast(np.ones(4, "i8" if comm.rank else "f8")).Wait()


@wrong
def collective_other_derived_datatype(comm):
    pair = (mpi().INT64_T if comm.rank else mpi().DOUBLE).Create_contiguous(2).Commit()
    comm.Alltoallw([np.ones(4), [pair] * 2], [np.ones(4), [1, 1], [0, 16], [pair] * 2])


@wrong
def collective_other_op(comm):
    comm.Reduce(np.ones(4), np.empty(4), mpi().MAX if comm.rank else mpi().SUM)


@wrong
def collective_other_op_of_objects(comm):
    comm.allreduce(2.0, mpi().MAX if comm.rank else mpi().SUM)


@wrong
def collective_other_root(comm):
    comm.bcast("mine", root=comm.rank)


@wrong
def collective_other_grid(comm):
    comm.Create_cart([2], periods=[comm.rank == 0])


@wrong
def collective_other_call(comm):
    comm.Barrier() if comm.rank else comm.Split()


@wrong
def collective_other_order(comm):
    calls = [comm.Barrier, lambda: comm.Bcast(np.ones(4), 1)]
    for call in calls[:: 1 - 2 * comm.rank]:
        call()


@wrong
def collective_blocking_against_started(comm):
    comm.Barrier() if comm.rank else comm.Ibarrier().Wait()


@wrong
def collective_other_communicator(comm):
    (comm, comm.Dup())[comm.rank].allreduce(1)


@wrong
def collective_before_message(comm):
    comm.recv(source=1) if comm.rank == 0 else comm.Ibarrier().Wait()


@wrong
def collective_missing(comm):
    if comm.rank == 0:
        comm.Reduce(np.ones(4), np.empty(4))


@wrong
def collective_missing_on_root(comm):
    if comm.rank:
        comm.Gather(np.ones(4), None)


# Correct programs.


def answer_late(comm, receive, send=None):
    if comm.rank == 0:
        assert receive() == 7
    else:
        time.sleep(SLOW)
        send() if send else comm.send(7, 0)


@correct
def slow_sender(comm):
    answer_late(comm, lambda: comm.recv(source=1))


@correct
def slow_sender_to_wildcard(comm):
    answer_late(comm, comm.recv)


@correct
def slow_sender_to_request(comm):
    answer_late(comm, lambda: comm.irecv(source=1).wait())


@correct
def slow_receiver(comm):
    time.sleep(SLOW * comm.rank)
    comm.Recv(np.empty(LONG), 0) if comm.rank else comm.Send(np.ones(LONG), 1)


@correct
def slow_to_collective(comm):
    time.sleep(SLOW * comm.rank)
    assert comm.allreduce(1) == 2


@correct
def sender_polls(comm):
    if comm.rank:
        request, end = comm.irecv(source=0), time.monotonic() + SLOW
        while time.monotonic() < end:
            assert not request.test()[0]
        comm.send(7, 0)
        assert request.wait() == 7
    else:
        comm.send(comm.recv(source=1), 1)


def relay(comm):
    """Both ranks receive first, so only a third party can start it."""
    value = comm.recv(source=1 - comm.rank)
    if comm.rank == 0:
        comm.send(value, 1)
    assert value == 7


@correct
def timer_thread_sends(comm):
    if comm.rank:
        threading.Timer(SLOW, comm.send, [7, 0]).start()
    relay(comm)


@correct
def pool_thread_sends(comm):
    with ThreadPoolExecutor(2) as pool:
        if comm.rank:
            pause = pool.submit(time.sleep, SLOW)
            pool.submit(lambda: (pause.result(), comm.send(7, 0)))
        relay(comm)


@correct
def compiled_thread_sends(comm):
    """While it sleeps, it is unknown to Python."""
    libc, thread, start = (
        ctypes.CDLL(None),
        ctypes.c_ulong(),
        ctypes.CFUNCTYPE(None, ctypes.c_void_p),
    )
    sleeper = ctypes.c_ulong()

    @start
    def send(_):
        libc.pthread_join(sleeper, None)
        comm.send(7, 0)

    if comm.rank:
        libc.pthread_create(ctypes.byref(sleeper), None, libc.usleep, int(SLOW * 1e6))
        libc.pthread_create(ctypes.byref(thread), None, send, None)
    relay(comm)
    if comm.rank:
        libc.pthread_join(thread, None)


@correct
def threads_wait_on_two_communicators(comm):
    other = comm.Dup()
    with ThreadPoolExecutor(2) as pool:
        totals = []
        for each in (comm, other)[:: 1 - 2 * comm.rank]:
            totals.append(pool.submit(each.allreduce, 1))
            time.sleep(SLOW / 2)
        assert [total.result() for total in totals] == [2, 2]
    other.Free()


@correct
def compiled_code_sends(comm):
    x = np.full(LONG, float(comm.rank))
    if comm.rank:
        time.sleep(SLOW)
        compiled("MPI_Send", x, LONG, mpi().DOUBLE, 0, 0, comm)
    else:
        comm.Recv(x, 1)
    assert x.min() == 1


@correct
def compiled_code_receives(comm):
    x, status = np.full(LONG, float(comm.rank)), np.empty(32)
    if comm.rank:
        time.sleep(SLOW)
        comm.Ssend(x, 0)
    else:
        compiled("MPI_Recv", x, LONG, mpi().DOUBLE, 1, 0, comm, status)
    assert x.min() == 1


@correct
def compiled_collective_between(comm):
    for _ in range(50):
        compiled("MPI_Barrier", comm)
        assert comm.allreduce(1) == 2


@correct
def tags_out_of_order(comm):
    sent = [comm.Isend(np.full(LONG, tag), 1 - comm.rank, tag) for tag in (1, 2)]
    for tag in (2, 1):
        comm.Recv(x := np.empty(LONG, int), 1 - comm.rank, tag)
        assert x[0] == tag
    mpi().Request.Waitall(sent)


@correct
def long_exchange(comm):
    x, y = np.full(LONG, comm.rank), np.empty(LONG, int)
    comm.Sendrecv(x, 1 - comm.rank, recvbuf=y, source=1 - comm.rank)
    comm.Sendrecv_replace(x, 1 - comm.rank)
    assert x[0] == y[-1] == 1 - comm.rank


@correct
def buffered_sends_first(comm):
    mpi().Attach_buffer(bytearray(16 * LONG))
    comm.Bsend(np.ones(LONG), 1 - comm.rank)
    comm.Recv(np.empty(LONG), 1 - comm.rank)
    mpi().Detach_buffer()


@correct
def long_send_across_collective(comm):
    x = np.ones(LONG)
    if comm.rank:
        request = comm.Irecv(x, 0)
        comm.Barrier()
        request.Wait()
    else:
        comm.Ssend(x, 1)
        comm.Barrier()


@correct
def one_request_never_matched(comm):
    requests = [comm.irecv(source=1, tag=9), comm.irecv(source=1, tag=0)][: 2 - 2 * comm.rank]
    answer_late(comm, lambda: mpi().Request.waitany(requests)[1])
    for request in requests[:1]:
        request.cancel()
        request.Wait()


@correct
def request_of_another_kind(comm):
    own, never = mpi().Grequest.Start(), comm.Irecv(np.empty(1), 1 - comm.rank, 9)
    threading.Timer(SLOW, own.Complete).start()
    assert mpi().Request.Waitany([never, own]) == 1
    never.Cancel()
    never.Wait()


@correct
def persistent_requests(comm):
    x, y = np.ones(LONG), np.empty(LONG)
    requests = [comm.Send_init(x, 1 - comm.rank), comm.Recv_init(y, 1 - comm.rank)]
    for step in range(2):
        time.sleep(SLOW * comm.rank * step)
        mpi().Prequest.Startall(requests)
        assert {mpi().Request.Waitany(requests) for _ in requests} == {0, 1}
    for request in requests:
        request.Free()


@correct
def null_peers(comm):
    nobody = mpi().PROC_NULL
    assert comm.sendrecv(1, nobody, source=nobody) is comm.recv(source=nobody) is None
    mpi().Request.Waitall([comm.Irecv(None, nobody), mpi().REQUEST_NULL])


@correct
def sender_frees_the_communicator(comm):
    other = comm.Dup()
    request = other.Isend(np.ones(LONG), 0) if comm.rank else other.Irecv(np.empty(LONG), 1)
    other.Free()
    time.sleep(SLOW * comm.rank)
    request.Wait()


@correct
def sender_ends_first(comm):
    time.sleep(SLOW * (1 - comm.rank))
    comm.send(7, 0) if comm.rank else comm.recv(source=1)


@correct
def start_does_not_block(comm):
    if comm.rank:
        comm.recv(source=0)
    request = comm.Ibarrier()
    if comm.rank == 0:
        comm.send(7, 1)
    request.Wait()


@correct
def started_in_either_order(comm):
    other = comm.Dup()
    requests = [each.Ibarrier() for each in (comm, other)[:: 1 - 2 * comm.rank]]
    mpi().Request.Waitall(requests)
    other.Free()


@correct
def duplicate_without_blocking(comm):
    if comm.rank:
        comm.recv(source=0)
    other, request = comm.Idup()
    if comm.rank == 0:
        comm.send(7, 1)
    request.Wait()
    assert other.allreduce(1) == 2
    other.Free()


@correct
def shapes_differ(comm):
    x = np.arange(6.0).reshape(2, 3) if comm.rank == 0 else np.empty((3, 2), order="F")
    comm.Bcast(x)
    assert x.ravel("K").tolist() == [0, 1, 2, 3, 4, 5]


@correct
def derived_against_basic(comm):
    x, column = np.arange(8.0) * (1 - comm.rank), mpi().DOUBLE.Create_vector(4, 1, 2).Commit()
    comm.Bcast(x[:4] if comm.rank else [x, 1, column])
    assert x[:4].tolist() == ([0, 2, 4, 6] if comm.rank else [0, 1, 2, 3])
    column.Free()


@correct
def packed_against_typed(comm):
    x = np.full(4, 1.0 - comm.rank)
    comm.Bcast([x, mpi().PACKED] if comm.rank else x)
    comm.Gatherv([x, mpi().BYTE] if comm.rank else x, y := np.zeros(8))
    assert y.sum() == 8 - 8 * comm.rank


@correct
def empty_blocks_of_any_type(comm):
    comm.Gatherv(np.ones(0, "i1") if comm.rank else np.ones(2), [np.empty(2), [2, 0]])
    comm.Bcast(np.empty(0, "i4" if comm.rank else "f8"))


@correct
def arguments_that_only_the_root_reads(comm):
    comm.Gather(np.ones(2), "anything" if comm.rank else np.empty(4))
    comm.Reduce(np.ones(2) if comm.rank else mpi().IN_PLACE, None if comm.rank else np.ones(2))


@correct
def objects_of_different_types(comm):
    assert comm.allreduce([1, 0.5][comm.rank]) == 1.5
    assert comm.allreduce([2**70, True][comm.rank]) == 2**70 + 1
    assert comm.allreduce(1, [mpi().SUM, lambda a, b: a + b][comm.rank]) == 2


@correct
def spellings_differ(comm):
    comm.barrier() if comm.rank else comm.Barrier()
    (comm.Clone() if comm.rank else comm.Dup()).Free()
    comm.Create_cart([2], periods=True if comm.rank else [1]).Free()
    comm.Bcast(array := bytearray(b"ab") if comm.rank else np.array([1, 2], "u1"))
    assert bytes(array) == b"\1\2"


@correct
def mistake_is_caught_and_mended(comm):
    x = np.ones(8)[:: 1 + comm.rank][:4]
    try:
        comm.Allreduce(x, y := np.empty(4))
    except (ValueError, BufferError):
        comm.Allreduce(x.copy(), y)
    assert y.tolist() == [2] * 4


@correct
def frees_in_either_order(comm):
    for each in (comm.Dup(), comm.Split())[:: 1 - 2 * comm.rank]:
        each.Free()


@correct
def communicator_among_some(comm):
    if comm.rank:
        comm.Create_group(comm.group.Incl([1])).Free()
    comm.Barrier()


@correct
def window_between_collectives(comm):
    window = mpi().Win.Allocate(8, comm=comm)
    comm.Barrier()
    if comm.rank:
        window.Lock(0)
        window.Put(np.ones(1), 0)
        window.Unlock(0)
    comm.Barrier()
    window.Free()


@correct
def intercommunicator(comm):
    alone = comm.Split(comm.rank)
    across = alone.Create_intercomm(0, comm, 1 - comm.rank)
    time.sleep(SLOW * comm.rank)
    assert across.allreduce(comm.rank) == 1 - comm.rank
    across.Free()
    alone.Free()


@correct
def pickle_5(comm):
    from mpi4py.util import pkl5

    assert pkl5.Intracomm(comm).bcast(np.full(LONG, comm.rank)).max() == 0
    assert comm.allreduce(1) == 2


@correct
def alarm_handler_sends(comm):
    if comm.rank:
        signal.signal(signal.SIGALRM, lambda *_: comm.send(7, 0))
        request = comm.irecv(source=0)
        signal.setitimer(signal.ITIMER_REAL, SLOW)
        time.sleep(SLOW + 0.1)
        assert request.wait() == 7
    else:
        relay(comm)


@correct
def message_to_itself(comm):
    request = comm.Isend(np.ones(LONG), comm.rank)
    comm.Recv(np.empty(LONG), comm.rank)
    request.Wait()


@correct
def sender_drops_its_request(comm):
    x = np.ones(LONG)
    if comm.rank:
        comm.Isend(x, 0).Free()
    else:
        time.sleep(SLOW)
        comm.Irecv(x, 1).Wait()
    comm.Barrier()


@correct
def matched_probe(comm):
    answer_late(comm, lambda: comm.mprobe(source=1).recv())


@correct
def short_message_in_long_buffer(comm):
    comm.Recv(np.empty(LONG), 1) if comm.rank == 0 else comm.Send(np.ones(1), 0)


@correct
def long_conversation(comm):
    """Each rank is waiting nearly all the time, and for the other."""
    end = time.monotonic() + SLOW
    while comm.bcast(time.monotonic() < end):
        if comm.rank:
            comm.ssend(comm.recv(source=0), 0)
        else:
            comm.sendrecv(1, 1, source=1)


@correct
def barrier_is_only_tested(comm):
    time.sleep(SLOW * comm.rank)
    request = comm.Ibarrier()
    while not request.Test():
        comm.Iprobe()
    assert comm.allreduce(1) == 2


if __name__ == "__main__":
    (WRONG | CORRECT)[sys.argv[1]](mpi().COMM_WORLD)
