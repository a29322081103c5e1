"""What is special to device arrays: streams, lifetimes, stages, and errors."""

import gc
import re

import cupy
import gpus
import numpy as np
import pytest
import serial
from calls import Style, assert_in_step, blamed, check, refused
from samples import assert_same, sample, samples

import mpicoll
from mpicoll._backends.gpu import ipc, nccl, staged


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("name", ["allreduce", "allgather", "alltoall", "scan"])
def test_a_call_follows_its_stream_and_outlives_its_input(comm, name, started):
    xs = samples(comm, 3000, "float32")
    x = cupy.zeros(3000, "float32")
    cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        gpus.slowly_fill(x, xs[comm.rank])
        result = getattr(comm.start if started else comm, name)(x)
    del x
    gc.collect(0)
    later = cupy.full(3000, 7, "float32")
    assert (later.get() == 7).all()
    assert_same(
        (result.wait() if started else result).get(side), getattr(serial, name)(xs, comm.rank)
    )
    assert (later.get() == 7).all()


def test_a_stream_chosen_with_use_stays_current(comm):
    side = cupy.cuda.Stream().use()
    try:
        comm.start.allreduce(cupy.ones(3)).wait()
        assert cupy.cuda.get_current_stream() == side
    finally:
        cupy.cuda.Stream.null.use()


def test_the_first_of_several_nans_wins(comm):
    x = cupy.asarray([1.0, np.nan, 2.0, np.nan])
    assert comm.argmax(x)[1:] == comm.argmin(x)[1:] == (0, 1)


def test_messages_follow_their_stream(comm):
    xs = samples(comm, 3000)
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(3000)
        gpus.slowly_fill(x, xs[comm.rank])
        assert_same(comm.sendrecv(x, right, left).get(), xs[left])


@gpus.needs_standin
def test_nothing_synchronises_the_device(comm, device):
    with gpus.counting() as used:
        for name in serial.COLLECTIVES:
            check(comm, device, name, samples(comm, (5, 4)), Style("fortran", "interior"))
    assert used["cuLaunchKernel"] and not used["cudaDeviceSynchronize"] + used["cudaFree"]


@gpus.needs_standin
def test_nccl_does_the_work_where_it_can(comm, device, way):
    for name, length, options, calls in [
        ("allreduce", 3000, {}, {"AllReduce"}),
        ("allreduce", 3000, {"op": "max"}, {"AllReduce"}),
        ("allreduce", 3000, {"op": np.fmax}, {"Send", "Recv"}),
        ("reduce", 3000, {}, {"Reduce"}),
        ("reduce_scatter", 3000, {}, {"ReduceScatter"}),
        ("reduce_scatter", 3001, {"op": "min"}, {"Reduce"}),
        ("broadcast", 3000, {}, {"Broadcast"}),
        ("allgather", 3000, {}, {"AllGather"}),
        ("alltoall", 3000, {}, {"Send", "Recv"}),
    ]:
        comm.allreduce(cupy.ones(1))
        with gpus.counting() as used:
            check(comm, device, name, samples(comm, length), **options)
        made = {key[4:] for key in used if re.match("nccl(?!-|Comm|Group)", key)}
        assert made == (calls if way in ("nccl", "queued") and comm.size > 1 else set())
        assert not made or used["nccl-launch"] == 1 + (options.get("op") is np.fmax)


def test_many_stages(new_comm, device, monkeypatch):
    monkeypatch.setattr(ipc, "OUTBOX_BYTES", 4096)
    monkeypatch.setattr(nccl, "_LARGEST_ALLGATHER", 3000)
    for module in nccl, staged:
        monkeypatch.setattr(module, "_LARGEST_CHUNK", 3000)
    comm = new_comm()
    for name in serial.COLLECTIVES:
        style = Style("fortran", "reversed") if comm.rank % 2 else Style()
        check(comm, device, name, samples(comm, (41, 67), "float32"), style)
    check(comm, device, "allgather", samples(comm, lambda rank: 1 + 5000 * rank, "int8"))
    # Padding takes these past the size of a chunk, though their own bytes would fit.
    tiny = {str(key): samples(comm, 1, "int8", key) for key in range(400)}
    got = comm.allgather({key: cupy.asarray(xs[comm.rank]) for key, xs in tiny.items()})
    for key, xs in tiny.items():
        assert_same(got[key].get(), np.concatenate(xs))


def test_layouts(comm):
    whole = sample((2, 9, 7))
    rows, columns = (mpicoll.Layout((9, 7), grid) for grid in ((comm.size, 1), (1, comm.size)))
    x = comm.distribute(cupy.asarray(whole) if comm.rank == 0 else None, rows)
    assert_same(x.get(), whole[:, *rows.slices(comm.rank)])
    y = comm.redistribute(x, rows, columns)
    assert_same(y.get(), whole[:, *columns.slices(comm.rank)])
    assert_same(comm.assemble(y, columns).get(), whole)

    padded = cupy.zeros((2, x.shape[1] + 4, 11))
    padded[:, 2:-2, 2:-2] = x
    comm.start.exchange_halo(padded, rows, width=2, periodic=True).wait()
    mine = rows.slices(comm.rank)[0]
    wrapped = np.pad(whole, ((0, 0), (2, 2), (2, 2)), "wrap")
    assert_same(padded.get(), wrapped[:, mine.start : mine.stop + 4])


def test_exact_sums(comm):
    x = cupy.asarray([1e100, 1.0, -1e100])
    assert comm.exact_sum(x) == comm.size
    assert comm.exact_dot(x, cupy.full(3, 2.0)) == 2 * comm.size


def test_foreign_arrays_arrive_without_a_copy(comm):
    class Tensor:
        def __init__(self, x):
            self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    xs = samples(comm, 1001)
    x = cupy.asarray(xs[comm.rank])
    comm.allreduce(Tensor(x[1:]), out=Tensor(x[:-1]))
    assert_same(x.get()[:-1], sum(xs)[1:])


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", ["allreduce", "allgather", "alltoall", "reduce_scatter"])
def test_disagreement_is_caught_before_the_transport(comm, device, name):
    x = np.arange(6.0)
    with refused(comm, mpicoll.MismatchError, "(?i)gpu|device"):
        getattr(comm, name)(x if comm.rank else cupy.asarray(x))
    with refused(comm, mpicoll.MismatchError, "dtype"):
        getattr(comm, name)(cupy.asarray(x, "float32" if comm.rank else "int32"))
    check(comm, device, name, samples(comm, 6))


def test_out_must_be_where_the_input_is(comm):
    x = cupy.zeros(4)
    with blamed(comm, 0, match="out"):
        comm.allreduce(x, out=x if comm.rank else np.zeros(4))


def another_gpu():
    return (cupy.cuda.Device().id + 1) % cupy.cuda.runtime.getDeviceCount()


@gpus.needs_gpus(2)
def test_arrays_need_not_be_on_the_current_device(comm, new_comm):
    x = cupy.arange(6.0)
    comm.allreduce(x)
    with cupy.cuda.Device(other := another_gpu()):
        for each in comm, new_comm():
            for result in (
                each.allreduce(x),
                each.start.allreduce(x[::-1], "mean").wait(),
                each.broadcast(x if each.rank == 0 else None),
                each.allgather(x),
            ):
                assert result.device == x.device and result.get().any()
            assert cupy.cuda.Device().id == other


@gpus.needs_gpus(2)
@pytest.mark.mpi(min_size=2)
def test_a_communicator_keeps_to_one_gpu(comm):
    x = cupy.arange(6.0)
    comm.allreduce(x)
    with cupy.cuda.Device(another_gpu()):
        elsewhere = cupy.arange(6.0)
    with blamed(comm, 1, ValueError, "has been using device"):
        comm.allreduce(elsewhere if comm.rank == 1 else x)


def test_an_op_that_cupy_lacks_is_refused(comm, monkeypatch):
    monkeypatch.delattr(cupy, "heaviside", raising=False)
    with refused(comm, TypeError, "heaviside"):
        comm.allreduce(cupy.ones(3), np.heaviside)


def test_two_communicators_may_start_in_different_orders(comm, new_comm):
    both = [comm, new_comm()]
    xs = samples(comm, 100)
    for _ in range(3):
        x = cupy.asarray(xs[comm.rank])
        handles = [each.start.allreduce(x) for each in both[:: -1 if comm.rank % 2 else 1]]
        for result in mpicoll.wait_all(handles):
            assert_same(result.get(), sum(xs))


def test_split_and_close(comm):
    for _ in range(3):
        with comm.split(comm.rank == 2) as part:
            assert part.allreduce(cupy.ones(5)).get().tolist() == [part.size] * 5
    assert_in_step(comm)
