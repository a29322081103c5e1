"""Calls that only queue their work, graphs, other libraries' streams, and cached programs."""

import contextlib
import functools
import gc
import sys
import threading
import time
import traceback

import cupy
import gpus
import numpy as np
import pytest
import serial
from calls import Style, check, refused
from samples import BFLOAT16, assert_same, sample, samples

import mpicoll

several = pytest.mark.mpi(min_size=2)


def halo_of(comm, seed=0):
    """A layout, this rank's block with an empty halo, and the same with the halo filled."""
    whole = sample((4 * comm.size, 5, 6), seed=seed)
    layout = mpicoll.Layout(whole.shape, (comm.size, 1, 1))
    rows = layout.slices(comm.rank)[0]
    return layout, np.pad(whole[rows], 1), np.pad(whole, 1, "wrap")[rows.start : rows.stop + 2]


@contextlib.contextmanager
def python_calls():
    """Left out are those that time brings: a slow peer, garbage, and the watchdog's next round."""
    names = []

    def note(frame, event, _):
        files = {each.f_code.co_filename for each, _ in traceback.walk_stack(frame)}
        waiting = any(each.f_code.co_name == "watch" for each, _ in traceback.walk_stack(frame))
        if event == "call" and not waiting and not any(f.endswith("stalls.py") for f in files):
            names.append(frame.f_code.co_name)

    gc.disable()
    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)
        gc.enable()


@contextlib.contextmanager
def without_replanning(comm):
    plans = comm._state.plans
    before, plans.replans = plans.replans, False
    try:
        yield
    finally:
        plans.replans = before


@contextlib.contextmanager
def no_allocations():
    def refuse(nbytes):
        raise AssertionError(f"{nbytes} bytes were allocated")

    with cupy.cuda.using_allocator(refuse):
        yield


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("known", [False, True])
def test_a_foreign_tensor_is_ready_on_its_own_stream(comm, known, started):
    xs, theirs = samples(comm, 3000, "float32"), cupy.cuda.Stream(non_blocking=True)
    with theirs:
        x = cupy.zeros(3000, "float32")
        gpus.slowly_fill(x, xs[comm.rank])
    tensor = gpus.Tensor(x, theirs)
    with gpus.as_torch({x.device.id: theirs}) if known else contextlib.nullcontext():
        result = (comm.start if started else comm).allreduce(tensor, "mean", out=tensor)
        assert (result.wait() if started else result) is tensor
        assert_same(x.get(theirs), serial.allreduce(xs, comm.rank, op="mean"), roundings=4)
        comm.sendrecv(cupy.asarray(xs[0]), comm.rank, comm.rank, out=tensor)
        assert_same(x.get(theirs), xs[0])


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("name", ["function", "dict", "started", "selection", "load", "read"])
def test_whatever_writes_a_foreign_tensor_hands_it_back(queuing, name, known, tmp_path):
    comm, theirs = queuing, cupy.cuda.Stream(non_blocking=True)
    path, values = comm.broadcast_object(tmp_path), np.arange(6.0)
    layout = mpicoll.Layout((6 * comm.size,), (comm.size,))
    x, room = cupy.asarray(values), cupy.zeros(6)
    out = gpus.Tensor(room, theirs)
    mpicoll.io.save(comm, path / "saved", {"u": values})
    mpicoll.io.write(comm, path / "u.npy", values)
    call = {
        "function": lambda: comm.allreduce(x, lambda left, _: left, out=out),
        "dict": lambda: comm.scan({"u": x}, "max", out={"u": out}),
        "started": lambda: comm.start.scan({"u": x}, "max", out={"u": out}).wait(),
        "selection": lambda: comm.assemble(x, layout, index=np.s_[:6], out=out),
        "load": lambda: mpicoll.io.load(comm, path / "saved", out={"u": out}),
        "read": lambda: mpicoll.io.read(comm, path / "u.npy", None, out=out),
    }[name]
    cupy.cuda.Device().synchronize()
    with gpus.as_torch({x.device.id: theirs}) if known else contextlib.nullcontext():
        call()
    assert_same(room.get(theirs), values)


@gpus.needs_real
def test_a_real_torch_tensor_under_its_own_stream(comm):
    torch = pytest.importorskip("torch")
    torch.cuda.set_device(cupy.cuda.Device().id)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 24)
        tensor = torch.full((1 << 20,), 2.0 * comm.rank, device="cuda")
        gpus.dawdle()
        comm.allreduce(tensor, "mean", out=tensor)
        assert bool((tensor == comm.size - 1).all())
        gpus.dawdle()
        comm.scan({"u": cupy.ones(1 << 20, "float32")}, out={"u": tensor})
        assert bool((tensor == comm.rank + 1).all())


@pytest.mark.parametrize("started", [False, True])
def test_per_thread_and_external_streams(comm, started):
    xs, owner = samples(comm, 3000), cupy.cuda.Stream(non_blocking=True)
    for stream in cupy.cuda.Stream.ptds, cupy.cuda.Stream.from_external(owner):
        with stream:
            x = cupy.zeros(3000)
            gpus.slowly_fill(x, xs[comm.rank])
            result = comm.start.allreduce(x).wait() if started else comm.allreduce(x)
            assert_same(result.get(), sum(xs))


def test_an_input_is_freed_without_another_call(comm):
    pool = cupy.get_default_memory_pool()
    with cupy.cuda.Stream(non_blocking=True) as side:
        x = cupy.zeros(1 << 17)
        comm.allreduce(x, out=x)
        used = pool.used_bytes()
        del x
        side.synchronize()
    assert gpus.eventually(lambda: pool.used_bytes() <= used - (1 << 20))


def test_packed_records_in_place(comm):
    dtype = np.dtype([("id", "u1"), ("at", "f8")])
    xs = samples(comm, (2 * comm.size, dtype.itemsize), "uint8")
    raw = cupy.asarray(xs[comm.rank])
    x = cupy.ndarray((len(raw),), dtype, raw.data)
    fresh = comm.alltoall(x)
    comm.alltoall(x, out=x)
    assert_same(raw.get(), serial.alltoall(xs, comm.rank))
    assert_same(cupy.ndarray(raw.shape, "u1", fresh.data).get(), raw.get())


def test_a_cached_program_follows_the_sizes_and_the_strides(comm):
    xs = samples(comm, 4 * comm.size)
    x, room = cupy.asarray(xs[comm.rank]), cupy.zeros(4 * comm.size)
    for last in 4, 3, 4:  # Rank 0 keeps its shapes, while the others' pieces move.
        sizes = [4] * comm.size if comm.size < 3 else [4, 8 - last, last]
        out = comm.reduce_scatter(x, sizes=sizes, out=room[: sizes[comm.rank]])
        assert_same(out.get(), np.split(sum(xs), np.cumsum(sizes))[comm.rank])
    for index in np.s_[:2], np.s_[:4:2], np.s_[:2]:
        assert_same(comm.allreduce(x[index], out=room[:2]).get(), sum(xs)[index])


def test_calls_on_different_streams_share_scratch_memory_safely(queuing):
    xs = [samples(queuing, (40, 30), seed=seed) for seed in range(2)]
    inputs = [cupy.asarray(each[queuing.rank]).T for each in xs]
    outputs = [cupy.zeros((40, 30)).T for _ in xs]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in xs]
    for _ in range(2):
        cupy.cuda.Device().synchronize()
        for x, out, stream in zip(inputs, outputs, streams, strict=True):
            with stream:
                gpus.dawdle()
                queuing.allreduce(x, out=out)
        for each, out, stream in reversed(list(zip(xs, outputs, streams, strict=True))):
            with stream:
                assert_same(out.get(), sum(each).T)


def test_a_graph_of_several_calls(queuing):
    comm, stream = queuing, cupy.cuda.Stream(non_blocking=True)
    with stream:
        layout, block, _ = halo_of(comm)
        u, x, out = cupy.asarray(block), cupy.zeros((7, 9), "f2").T, cupy.zeros((9, 7), "f2")

        def step():
            comm.exchange_halo(u, layout, periodic=True)
            comm.allreduce(x, "max", out=out)
            comm.allreduce(out, "mean", out=out)

        step()
        graph = gpus.graph_of(stream, step)
        for seed in 1, 2:
            xs, (_, block, filled) = samples(comm, (9, 7), "float16", seed), halo_of(comm, seed)
            u[...], x[...] = cupy.asarray(block), cupy.asarray(xs[comm.rank])
            comm.allreduce(cupy.zeros(seed << 15)[::2])  # Which outgrows the scratch memory.
            bystanders = [cupy.full(n, 7) for n in (64, 256, 512, 1 << 13)]
            graph.launch(stream)
            assert_same(u.get(), filled)
            assert_same(out.get(), np.max(xs, axis=0))
            assert all((each.get() == 7).all() for each in bystanders)


def test_a_capture_in_global_mode_straight_after_a_call(queuing):
    """That is torch's mode, in which an event query on any thread ends the capture."""
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        x = cupy.ones((3, 5)).T

        def step():
            queuing.allreduce(x, out=x)
            time.sleep(0.1)  # The watchdog looks meanwhile.

        queuing.allreduce(x, out=x)
        gpus.graph_of(stream, step, cupy.cuda.runtime.streamCaptureModeGlobal).launch(stream)
        assert (x.get() == queuing.size**2).all()


@gpus.needs_standin
@several
@pytest.mark.parametrize("in_place", [False, True])
def test_a_started_call_does_not_wait_for_later_kernels(comm, in_place):
    x, other = cupy.ones(9), cupy.zeros(9)
    comm.allreduce(x)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        if comm.rank == 0:
            comm.mpi.recv(source=1)  # So the call cannot begin before rank 1 has queued its kernel.
        handle = comm.start.allreduce(x, out=x if in_place else None)
        other += 1
        if comm.rank == 1:
            comm.mpi.send(None, 0)
        result = handle.wait()
        assert comm.rank != 1 or not stream.done  # The stand-in runs only what is waited for.
        assert result.get().tolist() == [comm.size] * 9


@gpus.needs_standin
@several
def test_started_calls_make_no_threads_or_events(queuing, monkeypatch):
    comm, x = queuing, cupy.ones(1 << 17)
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    comm.sendrecv(x, right, left)
    comm.start.allreduce(x, out=x).wait()
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread was made"))
    comm.sendrecv(x, right, left).get()
    with gpus.counting() as used:
        comm.start.allreduce(x, out=x).wait()
    assert not used["cudaEventCreateWithFlags"]


@several
def test_ranks_are_compared_at_capture(queuing):
    x = cupy.zeros(3 + queuing.rank)
    with refused(queuing, mpicoll.MismatchError, "shape"):
        gpus.graph_of(cupy.cuda.Stream(non_blocking=True), lambda: queuing.allreduce(x, out=x))


@several
def test_a_call_that_would_wait_refuses_to_be_captured(comm, way):
    x = cupy.zeros(3)
    comm.allreduce(x)
    calls = comm.start if way == "queued" else comm
    with refused(comm, ValueError, r"capturing a CUDA graph.*gpu_sync=False"):
        gpus.graph_of(cupy.cuda.Stream(non_blocking=True), lambda: calls.allreduce(x, out=x).wait())


@gpus.needs_standin
@pytest.mark.parametrize("name", serial.COLLECTIVES)
def test_a_repeated_call_neither_waits_nor_creates(queuing, name):
    xs = samples(queuing, (2 * queuing.size, 6), "float16")
    expected = getattr(serial, name)(xs, queuing.rank)
    x = cupy.asarray(xs[queuing.rank].T.copy()).T
    out = None if expected is None else cupy.zeros(expected.shape, expected.dtype)
    listens = name in ("broadcast", "scatter") and queuing.rank
    getattr(queuing, name)(None if listens else x, out=out)
    with gpus.counting() as used, no_allocations():
        for _ in range(5):
            getattr(queuing, name)(None if listens else x, out=out)
    assert not {"wait", "cudaEventCreateWithFlags", "cudaMalloc", "cudaHostAlloc"} & used.keys()
    assert out is None or assert_same(out.get(), expected) is None


@gpus.needs_standin
@several
def test_calls_return_while_the_gpu_is_stuck(queuing):
    import cuda_standin

    x = cupy.ones(5)
    queuing.allreduce(x, out=x).get()
    cuda_standin.inject("stall")
    try:
        for _ in range(300):  # More than it has events for.
            queuing.allreduce(x, "mean", out=x)
    finally:
        cuda_standin.inject()
    assert x.get().tolist() == [queuing.size] * 5


@gpus.needs_standin
@several
@pytest.mark.parametrize("planned", [False, True])
def test_a_periodic_halo_takes_two_kernels_and_one_group(queuing, planned):
    layout, block, filled = halo_of(queuing)
    u, agreements = cupy.asarray(block), queuing._state.context.agreements
    exchange = functools.partial(queuing.exchange_halo, layout=layout, periodic=True)
    exchange = queuing.halo(layout, periodic=True).forward if planned else exchange
    with without_replanning(queuing):
        exchange(u)
        before = agreements()
        with gpus.counting() as used, no_allocations(), python_calls() as names:
            exchange(u)
    assert agreements() == before + (not planned)
    assert not {"wait", "cudaEventCreateWithFlags", "cudaMalloc"} & used.keys()
    assert (used["cuLaunchKernel"], used["nccl-launch"], used["cudaMemcpyAsync"]) == (2, 1, 0)
    assert len(names) < 20, " ".join(names)
    assert_same(u.get(), filled)


@several
@pytest.mark.parametrize("in_place", [False, True])
def test_a_repeated_call_has_one_agreement_and_little_python(queuing, in_place):
    x = cupy.ones(9)
    out, agreements = x if in_place else None, queuing._state.context.agreements
    with without_replanning(queuing):
        for _ in range(2):
            queuing.allreduce(x, "max", out=out)
            queuing._state.gpu.finish()  # A result in flight would give the next another address.
        before = agreements()
        with python_calls() as names:
            result = queuing.allreduce(x, "max", out=out)
    assert agreements() == before + 1, threading.enumerate()
    assert len(names) < 20, " ".join(names)
    assert result.get().tolist() == [1] * 9


@several
def test_a_call_is_a_repeat_on_some_ranks_only(comm):
    xs, room = [cupy.zeros(6) for _ in range(4)], cupy.zeros(6)
    for turn in range(8):
        x = xs[turn % 4 if comm.rank else 0]
        x[...] = turn + comm.rank
        expected = comm.size * turn + sum(range(comm.size))
        assert comm.allreduce(x, out=room).get().tolist() == [expected] * 6


@pytest.mark.mpi(min_size=3)
def test_a_repeat_whose_peers_have_other_lengths(comm):
    """Rank 0's arguments stay the same, and the others have made each of their calls before."""
    x, room = cupy.full(3, comm.rank), cupy.zeros(2 * comm.size, int)
    for shift in 1, -1, 1, -1:
        lengths = [2, 2 + shift, 2 - shift, *[2] * (comm.size - 3)]
        comm.allgather(x[: lengths[comm.rank]], out=room)
        assert_same(room.get(), np.repeat(range(comm.size), lengths))


@several
@pytest.mark.parametrize("in_place", [False, True])
def test_started_repeats_follow_their_streams_and_each_other(comm, in_place):
    x, y, streams = (
        cupy.zeros(7),
        cupy.zeros(7),
        [cupy.cuda.Stream(non_blocking=True) for _ in "ab"],
    )
    cupy.cuda.Device().synchronize()
    for step in range(6):
        with streams[step % 2]:
            gpus.slowly_fill(x, np.full(7, step + comm.rank))
            gpus.slowly_fill(y, np.full(7, -step))
            handles = [comm.start.allreduce(a, "max", out=a if in_place else None) for a in (x, y)]
            found = [each.get().tolist() for each in mpicoll.wait_all(handles)]
        assert found == [[step + comm.size - 1] * 7, [-step] * 7]


@several
def test_a_repeat_is_still_compared(queuing):
    x, y = cupy.ones(4), cupy.ones(5)
    for each in x, y, x, y:
        queuing.allreduce(each, out=each)
    with refused(queuing, mpicoll.MismatchError, "shape"):
        queuing.allreduce(each := y if queuing.rank else x, out=each)


@gpus.needs_standin
@several
def test_a_dict_is_one_group(queuing):
    dtypes = ["float32", "int32"] * 5
    x = {key: cupy.full(1 << 17, key, dtype) for key, dtype in enumerate(dtypes)}
    queuing.allreduce(cupy.ones(1))  # NCCL is set up.
    with gpus.counting() as used:
        queuing.allreduce(x, out=x)
    assert (used["nccl-launch"], used["ncclAllReduce"], used["cuLaunchKernel"]) == (1, 10, 0)
    assert all((each.get() == key * queuing.size).all() for key, each in x.items())


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_extremes_keep_nans_and_infinities(comm, device, dtype):
    xs = samples(comm, 6 * comm.size, dtype)
    for rank, x in enumerate(xs):
        x[[rank, -1 - rank]] = (np.nan, np.inf) if rank % 2 else (-np.inf, -np.nan)
    for name in "allreduce", "reduce", "reduce_scatter":
        for op in "min", "max":
            check(comm, device, name, xs, op=op)
            check(comm, device, name, xs, Style(out="x"), op=op)


@several
@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16])
def test_native_halves_travel_as_they_are(new_comm, device, dtype):
    comm = new_comm(gpu_half="native")
    xs = [np.arange(12).astype(dtype) + dtype.type(rank) for rank in range(comm.size)]
    for name in serial.REDUCTIONS:
        check(comm, device, name, xs)
    check(comm, device, "allreduce", xs, op="mean")
    check(comm, device, "allreduce", xs, op="max")
    # As float32, the sum would stay finite for the division.
    largest = cupy.asarray(np.full(4, 60000, dtype))
    assert np.isinf(comm.allreduce(largest, "mean").get().astype("f4")).all() == (dtype == "f2")


@gpus.needs_standin
def test_messages_take_bounded_pinned_memory(comm):
    if comm.size > 2:
        pytest.skip("two ranks are enough")
    values = np.arange(3 << 20, dtype="f8")
    x = cupy.arange(len(values), dtype="f8")
    with gpus.counting() as used:
        peer = comm.size - 1 - comm.rank
        arrived = comm.sendrecv(x, peer, peer)
    assert used["pinned-bytes"] <= 8 << 20
    assert_same(arrived.get(), values)


@gpus.needs_standin
@several
@pytest.mark.parametrize("carrier", ["shm", "mpi"])
def test_started_messages_do_not_wait_for_the_gpu_and_keep_their_order(queuing, carrier):
    import cuda_standin

    lengths = [1, 0, 300, 1 << 17, *[7] * 8]
    with mpicoll.init(transport=carrier, timeout=120) as comm:
        right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        xs = [cupy.full(n, float(comm.rank)) for n in lengths]
        total = queuing.allreduce(cupy.ones(1))
        total.get()
        cuda_standin.inject("stall")
        try:
            queuing.allreduce(total, out=total)  # The stream stops here.
            for x in xs:
                x += 1
            sends = [comm.start.send(each, right) for x in xs for each in (x, np.arange(2))]
            receives = [comm.start.recv(left) for _ in sends]
            assert not sends[0].done() and not receives[0].done()
            comm.barrier()
        finally:
            cuda_standin.inject()
        arrived = mpicoll.wait_all(receives)
        mpicoll.wait_all(sends)
    for n, first, second in zip(lengths, arrived[::2], arrived[1::2], strict=True):
        assert_same(first.get(), np.full(n, left + 1.0))
        assert_same(second, np.arange(2))
