"""Ranks that disagree, pass a bad argument, come late or have left."""

import inspect
import time

import numpy as np
import pytest
import serial
from calls import INTO, Style, assert_in_step, blamed, check, noted, refused
from samples import RECORD, samples
from serial import COLLECTIVES, REDUCTIONS, ROOTED

import mpicoll

pytestmark = pytest.mark.transports("mpi", "shm", "uneven")

several = pytest.mark.mpi(min_size=2)
X = np.ones((4, 4))
RENAMED = np.dtype([(name.upper(), RECORD[name]) for name in RECORD.names], align=True)

# What most ranks call, what one rank calls, and words that the report must hold.
DISAGREEMENTS = {
    "length": ("allreduce(np.ones(10))", "allreduce(np.ones(8))", "shape [10] [8]"),
    "shape": ("allreduce(np.ones((2, 3)))", "allreduce(np.ones((3, 2)))", "shape"),
    "axes": ("allreduce(np.ones(4))", "allreduce(np.ones((4, 1)))", "shape"),
    "last-axis": ("scan(np.ones([1] * 30 + [2]))", "scan(np.ones([1] * 29 + [2, 1]))", "shape"),
    "small-large": ("allreduce(np.ones(2))", "allreduce(np.ones(300_000))", "shape"),
    "empty": ("allreduce(np.ones(2))", "allreduce(np.ones(0))", "shape"),
    "scalar": ("allreduce(np.ones(1))", "allreduce(1.0)", ""),
    "narrow-scalar": ("allreduce(np.float32(1))", "allreduce(np.float64(1))", "float32"),
    "dtype": ("allreduce(X.astype('f4'))", "allreduce(X.astype('i4'))", "dtype float32 int32"),
    "sign": ("reduce(X.astype('u8'))", "reduce(X.astype('i8'))", "dtype uint64"),
    "op": ("allreduce(X)", "allreduce(X, 'max')", "op sum max"),
    "mean": ("allreduce(X)", "allreduce(X, 'mean')", "op mean"),
    "scalar-op": ("allreduce(1)", "allreduce(1, 'min')", "op min"),
    "ufunc": ("allreduce(X, np.fmin)", "allreduce(X, np.fmax)", "op fmin fmax"),
    "root": ("broadcast(X)", "broadcast(X, root=1)", "root"),
    "root-without-input": ("broadcast(root=1)", "broadcast(root=0)", "root"),
    "reduce-root": ("reduce(X)", "reduce(X, root=1)", "root"),
    "gather-root": ("gather(X)", "gather(X, root=1)", "root"),
    "scatter-root": ("scatter(X)", "scatter(X, root=1)", "root"),
    "object-root": ("broadcast_object(1)", "broadcast_object(1, root=1)", "root"),
    "call": ("allreduce(X)", "barrier()", "allreduce barrier"),
    "near-call": ("allreduce(X)", "reduce(X)", "allreduce"),
    "gather-call": ("allgather(X)", "gather(X)", "allgather"),
    "object-call": ("allgather(X)", "allgather_object(X)", "allgather_object"),
    "extreme": ("argmax(X)", "argmin(X)", "argmax argmin"),
    "split": ("barrier()", "split(0)", "barrier split"),
    "started": ("allreduce(X)", "start.scan(X).wait()", "allreduce scan"),
    "exclusive": ("scan(X)", "scan(X, exclusive=True)", "exclusive"),
    "axis": ("allgather(X)", "allgather(X, axis=1)", "axis"),
    "scatter-axis": ("scatter(X)", "scatter(X, axis=1)", "axis"),
    "cut-axis": ("reduce_scatter(X)", "reduce_scatter(X, axis=1)", "axis"),
    "split-axis": ("alltoall(X)", "alltoall(X, split_axis=1)", "axis"),
    "concat-axis": ("alltoall(X)", "alltoall(X, concat_axis=1)", "axis"),
    "sizes": ("reduce_scatter(X)", "reduce_scatter(X, sizes=[4] + [0] * (size - 1))", "sizes"),
    "other-axis": ("allgather(X)", "allgather(np.ones((4, 5)))", "shape"),
    "gather-dtype": ("gather(X)", "gather(X.astype('i8'))", "dtype"),
    "alltoall-shape": ("alltoall(X)", "alltoall(np.ones((4, 5)))", "shape"),
    "alltoall-dtype": ("alltoall(X)", "alltoall(X.astype('i8'))", "dtype"),
    "unit": ("allgather(X.astype('M8[s]'))", "allgather(X.astype('M8[D]'))", "dtype"),
    "fields": ("allgather(np.zeros(1, RECORD))", "allgather(np.zeros(1, RENAMED))", "dtype"),
}


@several
@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_ranks_that_disagree_all_raise(comm, kind):
    usual, odd, words = DISAGREEMENTS[kind]
    with refused(comm, mpicoll.MismatchError) as caught:
        eval(f"comm.{odd if comm.rank == 1 else usual}", {**globals(), "size": comm.size}, locals())
    for word in words.split():
        assert word in str(caught.value)


@several
@pytest.mark.parametrize("length", [3, 300_000])
def test_a_mismatch_shows_each_sides_line_and_touches_nothing(comm, length):
    for odd in range(comm.size):
        x, out = np.ones(length), np.zeros(length)
        line = inspect.currentframe().f_lineno
        with refused(comm, mpicoll.MismatchError) as caught:
            if comm.rank == odd:
                comm.allreduce(x, "max", out=out)
            else:
                comm.allreduce(x, out=out)
        caught.match(rf"rank +{odd} .*max.*test_agreement.py:{line + 3}\b")
        caught.match(rf"sum.*test_agreement.py:{line + 5}\b")
        assert not out.any()


@several
def test_a_started_call_is_reported_at_the_line_that_started_it(comm):
    line = inspect.currentframe().f_lineno
    handle = comm.start.allreduce(np.ones(comm.rank))
    with refused(comm, mpicoll.MismatchError, match=rf"test_agreement.py:{line + 1}\b"):
        handle.wait()


def test_spellings_of_one_call_agree(comm):
    assert comm.allgather(X, axis=-1 if comm.rank else 1).shape == (4, 4 * comm.size)
    assert comm.allreduce(np.ones(2, "q" if comm.rank else "l")).tolist() == [comm.size] * 2
    total = comm.allreduce(x=X, op="".join(["s", "um"])) if comm.rank else comm.allreduce(X)
    assert (total == comm.size).all()


def bad_arguments(name, size, shape):
    masked = np.ma.masked_array(X, X > 0)
    yield from ({"x": x} for x in (masked, X.astype(object), object(), None, {1, 2}))
    read_only = np.zeros(shape)
    read_only.flags.writeable = False
    outs = [np.zeros((9, 9)), np.zeros(shape).ravel(), np.zeros(shape, "int64"), read_only, [0.0]]
    yield from ({"out": out} for out in (*outs, np.ma.zeros(shape), 0.0))
    if name in REDUCTIONS:
        yield from ({"op": op} for op in ("total", "xor", np.sin, np.matmul, None, 3))
        yield from ({"x": X.astype(dtype)} for dtype in ("U3", "M8[s]"))
    if name in ROOTED:
        yield from ({"root": root} for root in (size, -1, 0.5, "0", None, 2**70))
    if name in ("allgather", "gather", "scatter", "reduce_scatter"):
        yield from ({"axis": axis} for axis in (2, -3, 0.5))
    if name == "alltoall":
        yield from ({"split_axis": 2}, {"concat_axis": -3})
    if name in ("scatter", "reduce_scatter", "alltoall"):
        rest = [0] * (size - 1)
        wrong = [[4, 0, *rest], [3, *rest], [5, -1, *rest][:size], [3.5, 0.5, *rest][:size], 4]
        yield from ({"sizes": sizes} for sizes in wrong)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_bad_argument_on_one_rank_raises_on_all(comm, name):
    xs = [X] * comm.size
    for turn, bad in enumerate(bad_arguments(name, comm.size, (0,))):
        culprit = turn % comm.size
        rooted = {"root": culprit} if name in ROOTED else {}
        expected = getattr(serial, name)(xs, comm.rank, **rooted)
        out = None if expected is None else np.zeros_like(expected)
        arguments = {"x": X, "out": out, **rooted}
        if comm.rank == culprit:
            arguments.update(list(bad_arguments(name, comm.size, out.shape))[turn])
        with noted(name, bad), blamed(comm, culprit, match=name):
            getattr(comm, name)(**arguments)
        assert out is None or not out.any()


@pytest.mark.parametrize("name", ["broadcast", "scatter", "allgather", "alltoall"])
@pytest.mark.parametrize("length", [12, 120_000])
def test_an_out_that_only_peers_can_show_to_be_wrong(comm, name, length):
    xs, last = samples(comm, length), comm.size - 1
    shape = getattr(serial, name)(xs, comm.rank).shape
    inputs = () if name in ROOTED and comm.rank else (xs[comm.rank],)
    for wrong in (np.zeros(shape[0] + 1), np.zeros((1, *shape)), np.zeros(shape, "int64")):
        out = wrong if comm.rank == last else np.zeros(shape)
        with blamed(comm, last):
            getattr(comm, name)(*inputs, out=out)
        assert not out.any()


def test_a_bad_argument_on_every_rank_is_each_ranks_own(comm):
    with refused(comm, ValueError, match="total.*sum"):
        comm.allreduce(X, "total")
    for op in ("min", "max", "mean", np.fmax):
        with refused(comm, ValueError, match="identity"):
            comm.scan(X, op, exclusive=True)


def test_an_unknown_keyword_is_a_type_error(comm):
    with refused(comm, TypeError, match="operation"):
        comm.allreduce(X, operation="max")


def test_a_barrier_holds_everyone_until_the_last_arrives(comm, shared_path):
    for late in {0, comm.size - 1}:
        if comm.rank == late:
            time.sleep(0.02)
            (shared_path / str(late)).touch()
        assert comm.barrier() is None
        assert (shared_path / str(late)).exists()


@several
@pytest.mark.parametrize("way", ["attribute", "argument"])
def test_a_deadline_names_the_absent_and_closes(new_comm, meet, way):
    comm = new_comm()
    absent = comm.size - 1
    if comm.rank != absent:
        # Only rank 0's deadline is short, so that the others are sure to have arrived.
        comm.mpi.Barrier()
        with pytest.raises(mpicoll.CommTimeout if comm.rank == 0 else mpicoll.Error) as caught:
            if way == "attribute":
                comm.timeout = 0.5 if comm.rank == 0 else 60
                comm.allreduce(X)
            else:
                comm.barrier(timeout=0.5 if comm.rank == 0 else 60)
        if comm.rank == 0:
            assert absent in caught.value.missing and 0 not in caught.value.missing
        with pytest.raises(mpicoll.Error, match="closed"):
            comm.barrier()
    else:
        comm.mpi.Barrier()
    meet()


@several
def test_a_deadline_can_be_lifted(new_comm):
    comm = new_comm()
    comm.timeout = 0.01
    time.sleep(0.1 * (comm.rank == 0))
    comm.barrier(timeout=None)
    comm.timeout = None
    assert comm.timeout is None
    time.sleep(0.1 * (comm.rank == 0))
    assert_in_step(comm)


@pytest.mark.transports("mpi")
def test_a_timeout_must_be_a_time(new_comm):
    comm = new_comm(timeout=77)
    for wrong in (-1, "soon", float("nan")):
        with pytest.raises((TypeError, ValueError), match="timeout"):
            comm.timeout = wrong
    assert comm.timeout == 77


@several
def test_a_rank_that_has_closed_is_named(new_comm, meet):
    comm = new_comm()
    if comm.rank == 1:
        comm.close()
    else:
        with pytest.raises(mpicoll.PeerError, match=r"rank +1\b"):
            comm.allreduce(X)
        with pytest.raises(mpicoll.Error, match="closed"):
            comm.barrier()
    meet()


@pytest.mark.parametrize("name", COLLECTIVES)
def test_calls_work_without_the_comparison(new_comm, device, name):
    comm = new_comm(check=False)
    for length in (5, 70_001):
        check(comm, device, name, samples(comm, length), Style("column") if comm.rank else INTO)
    with blamed(comm, 0):
        getattr(comm, name)(X if comm.rank else X.astype(object))
