"""Stores in whole jobs: ranks that leave, stall or fail, thread levels, GPUs and the example."""

import textwrap

import gpus
import jobs
import numpy as np
import pytest

PRELUDE = """
import os, sys, time
from pathlib import Path
import numpy as np
import pytest
import mpicoll
from mpicoll import params

def until(*names):
    deadline = time.monotonic() + 50
    while not all(map(os.path.exists, names)):  # asleep
        assert time.monotonic() < deadline, names
        time.sleep(0.02)

def mark(name):
    Path(name).touch()

program = params.Program(w=params.Variable(1_000_000), small=params.Variable(3))
"""


@pytest.fixture
def store_job(job):
    def start(ranks, source, *arguments, before="", **options):
        return job(ranks, before + PRELUDE + textwrap.dedent(source), *arguments, **options)

    return start


@pytest.mark.parametrize(("ranks", "servers"), [(5, 2), (3, 0)])
def test_workers_with_unequal_work_leave_in_turn(store_job, ranks, servers):
    """The only variable is one block, so some hosts hold nothing."""
    source = """
    comm = mpicoll.init()
    servers = int(sys.argv[1])
    with params.open(comm, params.Program(n=params.Variable(5, "int64")), servers) as store:
        assert len(store.placement("n")) == 1
        if store.is_server:
            store.serve()
            sys.exit()
        if comm.rank:
            until("0 has left" if servers else "0 is leaving")
        for _ in range(10**comm.rank):
            store.send("n", np.arange(5))
        if comm.rank == 2:
            store.batch_barrier()
            print(store.get("n").wait())
        mark(f"{comm.rank} is leaving")
    mark(f"{comm.rank} has left")
    """
    assert store_job(ranks, source, servers).stdout == "[  0 111 222 333 444]\n"


def test_blocks_are_served_while_their_rank_computes_or_sleeps(store_job):
    source = """
    comm = mpicoll.init()
    sys.setswitchinterval(0.5)  # A loop that lets go of the GIL more often would keep it.
    with params.open(comm, program) as store:
        if comm.rank == 0:
            for step, phase in enumerate(["computing", "asleep"]):
                until(phase)
                store.send("w", np.ones(1_000_000)).wait()
                assert (store.get("w").wait() == step + 1).all()
                mark(f"served {phase}")
        else:
            mark("computing")
            while not os.path.exists("served computing"):
                sum(range(100_000))
            mark("asleep")
            until("served asleep")
    comm.close()
    time.sleep(0.1)
    assert sys.getswitchinterval() == 0.5
    """
    store_job(2, source)


def test_a_host_is_spared_a_fast_worker_and_a_slow_reader(store_job):
    """Without a background thread, rank 0 moves nothing while it sleeps."""
    source = """
    import resource
    comm = mpicoll.init()
    with params.open(comm, program, servers=1) as store:
        if store.is_server:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            until("flooded")
            store.serve()
            grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
            assert grown < 100_000, f"{grown} KiB"
        elif comm.rank == 1:
            x = np.ones(1_000_000)
            barrier = store.batch_barrier(wait=False)
            handles = [store.send("w", x) for _ in range(50)]  # 400 MB, behind the barrier
            mark("flooded")
            store.wait()
            mark("updated")
        else:
            early = store.get("w")
            store.batch_barrier(wait=False)
            until("updated")
            assert not early.wait().any()
            assert (store.get("w").wait() == 50).all()
    """
    store_job(3, source, before="import mpi4py; mpi4py.rc.thread_level = 'funneled'")


@pytest.mark.slow
def test_an_idle_server_sleeps_between_polls(store_job):
    source = """
    from mpicoll.params._host import Host
    comm = mpicoll.init()
    with params.open(comm, program, servers=1) as store:
        if store.is_server:
            polls, step = [], Host.step
            Host.step = lambda host: polls.append(time.monotonic()) or step(host)
            store.serve()
            print(sum(0.5 < at - polls[0] < 1.5 for at in polls))
        else:
            time.sleep(2)
    """
    assert int(store_job(2, source).stdout) <= 300


@pytest.mark.slow
def test_a_stalled_server_is_named_and_a_late_reply_harms_nothing(store_job):
    source = """
    comm = mpicoll.init()
    with params.open(comm, program, servers=2) as store:
        if store.is_server:
            if comm.rank == 2:
                until("gave up")
            store.serve()
            mark(f"{comm.rank} has served")
        else:
            out = np.full(1_000_000, 7.0)
            patient = store.get("w")
            with pytest.raises(TimeoutError):
                patient.wait(0.05)
            with pytest.raises(mpicoll.CommTimeout) as caught:
                store.get("w", out=out, timeout=1).wait()
            assert caught.value.missing == [2]
            print(caught.value)
            with pytest.raises(mpicoll.CommTimeout):
                patient.wait()
            with pytest.raises(mpicoll.Error, match="closed, after CommTimeout"):
                store.get("small")
            mark("gave up")
            until("2 has served")
            assert (out[store.placement("w")[1].slices] == 7).all()
    assert comm.allreduce(1) == 3
    """
    report = store_job(3, source).stdout
    assert "store.get('w') on rank 0 waited 1 s for a reply from rank 2" in report
    assert "job.py" in report
    assert "until" in report


@pytest.mark.slow
def test_a_late_host_applies_no_update_that_was_given_up_and_overwritten(store_job):
    source = """
    from mpicoll.params._holdings import Holdings
    comm = mpicoll.init()
    with params.open(comm, params.Program(w=params.Variable(50_000)), servers=1) as store:
        if store.is_server:
            applied = []
            Holdings.update = lambda *arguments: applied.append(arguments[-1].copy())
            until("overwritten")
            with pytest.raises(mpicoll.PeerError, match="rank 0 failed with updates under way"):
                store.serve()
            assert not any((body == 0xFF).any() for body in applied)
        else:
            x = np.ones(50_000, store.program["w"].dtype)
            with pytest.raises(mpicoll.CommTimeout):
                store.send("w", x, timeout=0.2).wait()
            x.view(np.uint8)[:] = 0xFF
            mark("overwritten")
            until("served")
    mark("served")
    """
    store_job(2, source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "servers", "impatient"), [(3, 0, "worker"), (3, 1, "worker"), (4, 2, "server")]
)
def test_a_stalled_worker_is_named(store_job, ranks, servers, impatient):
    source = """
    comm = mpicoll.init()
    servers, impatient = int(sys.argv[1]), sys.argv[2]
    try:
        with params.open(comm, program, servers, "sync") as store:
            if store.is_server:
                store.serve(timeout=1 if impatient == "server" else None)
            elif comm.rank == 1:
                until("0 gave up")
                raise KeyboardInterrupt
            else:
                store.send("w", np.ones(1_000_000)).wait()
                store.batch_barrier(timeout=1 if impatient == "worker" else None)
    except mpicoll.CommTimeout as error:
        assert error.missing == [1], error
        assert "job.py" in str(error), error
        print(comm.rank)
        mark(f"{comm.rank} gave up")
    except KeyboardInterrupt:
        pass
    comm.barrier()
    """
    reporters = set(store_job(ranks, source, servers, impatient).stdout.split())
    assert reporters == {0: {"0", "2"}, 1: {"0"}, 2: {"0", "2", "3"}}[servers]


@pytest.mark.slow
def test_a_server_is_patient_while_workers_use_other_servers(store_job):
    source = """
    comm = mpicoll.init()
    with params.open(comm, program, servers=2) as store:
        if store.is_server:
            store.serve(timeout=None if comm.rank == store.placement("small")[0].rank else 1)
        else:
            end = time.monotonic() + 2.5
            while time.monotonic() < end:
                store.get("small").wait()
                time.sleep(0.01)
    """
    store_job(3, source)


@pytest.mark.slow
def test_a_worker_that_gives_up_halfway_through_an_update_fails_the_store(store_job):
    source = """
    comm = mpicoll.init()
    with params.open(comm, program, servers=1) as store:
        if store.is_server:
            until("gave up")
            with pytest.raises(mpicoll.PeerError, match="rank 0 failed with updates under way"):
                store.serve()
        elif comm.rank == 0:
            for _ in range(3):
                store.send("w", np.ones(1_000_000))
            with pytest.raises(mpicoll.CommTimeout, match="rank 2"):
                store.wait(timeout=0.1)
            mark("gave up")
        else:
            with pytest.raises(mpicoll.PeerError, match="rank 0 failed"):
                store.batch_barrier()
    comm.barrier()
    """
    store_job(3, source)


@pytest.mark.slow
@pytest.mark.parametrize("leaver", [0, 1], ids=["worker", "server"])
def test_a_rank_that_leaves_without_closing_is_named(store_job, leaver):
    source = """
    comm = mpicoll.init()
    store = params.open(comm, program, servers=1)
    if comm.rank == int(sys.argv[1]):
        comm.close()
        until("noticed")
    else:
        with pytest.raises(mpicoll.PeerError, match=f"rank {sys.argv[1]}.* left without closing"):
            store.serve() if store.is_server else store.get("small").wait()
        mark("noticed")
    """
    store_job(2, source, leaver)


@pytest.mark.slow
@pytest.mark.parametrize(("servers", "culprit"), [(0, 1), (1, 2)])
def test_an_uncaught_exception_ends_the_job_with_one_traceback(store_job, servers, culprit):
    source = """
    with mpicoll.init() as comm, params.open(comm, program, int(sys.argv[1]), "sync") as store:
        if comm.rank == int(sys.argv[2]):
            raise RuntimeError("the cause")
        while True:
            store.send("w", np.ones(1_000_000))
            store.batch_barrier()
    """
    result = store_job(3, source, servers, culprit, check=False)
    assert result.returncode != 0
    assert result.stderr.count("Traceback") == 1, result.stderr
    assert "RuntimeError: the cause" in result.stderr


def test_a_low_thread_level_is_explained(store_job):
    source = """
    from concurrent.futures import ThreadPoolExecutor
    comm = mpicoll.init()
    with pytest.raises(mpicoll.Error, match="MPI_THREAD_FUNNELED.*servers=1"):
        params.open(comm, program)
    with params.open(comm, program, servers=1) as store:
        if not store.is_server:
            with ThreadPoolExecutor() as pool, pytest.raises(mpicoll.Error, match="thread level"):
                pool.submit(store.get, "w").result()
            store.send("w", np.ones(1_000_000))
            assert store.get("w").wait().all()
    """
    store_job(2, source, before="import mpi4py; mpi4py.rc.thread_level = 'funneled'")


def test_device_arrays(store_job):
    source = """
    import cupy
    comm = mpicoll.init()
    x = np.arange(60_000, dtype="float32").reshape(300, 200)
    program = params.Program(w=params.Variable(x.shape, x.dtype, axis=1, init=cupy.asarray(x)))
    with params.open(comm, program) as store, cupy.cuda.Stream(non_blocking=True):
        rows = cupy.asarray([7, 299, 7])
        store.send("w", cupy.asarray(x.T.copy()).T + 1)
        store.send("w", cupy.ones((3, 200), "float32"), rows=rows)
        store.batch_barrier()
        expected = 3 * x + 2
        np.add.at(expected, [7, 299, 7], 2)

        wide, few = cupy.zeros((300, 400), "float32"), cupy.zeros((1, 200), "float32")
        store.get("w", out=wide[:, ::2])
        store.prefetch("w", [5], out=few)
        picked = store.prefetch("w", rows)
        store.wait()
        assert (wide.get()[:, ::2] == expected).all() and not wide.get()[:, 1::2].any()
        assert (few.get() == expected[[5]]).all()
        assert (picked.wait().get() == expected[[7, 299, 7]]).all()
    """
    store_job(2, source, env=gpus.env())


def softmax(tmp_path, *options):
    pytest.importorskip("sklearn")
    example = jobs.ROOT / "examples" / "softmax.py"
    jobs.mpiexec(3, example, *options, "--output", tmp_path / "out.npz", timeout=120)
    return np.load(tmp_path / "out.npz")


def digits():
    x, y = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    return x / 16, y


@pytest.mark.slow
def test_softmax_in_sync_mode_equals_a_serial_run(tmp_path):
    found = softmax(tmp_path, "--mode", "sync", "--servers", 1, "--steps", 50, "--lr", 0.5)
    x, y = (np.delete(each, np.s_[::5], axis=0) for each in digits())
    w, b = np.zeros((64, 10)), np.zeros(10)
    for _ in range(50):
        odds = np.exp(x @ w + b)
        error = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[y]
        w, b = w - 0.5 * x.T @ error / len(y), b - 0.5 * error.mean(axis=0)
    np.testing.assert_allclose(found["w"], w, rtol=0, atol=1e-10)
    np.testing.assert_allclose(found["b"], b, rtol=0, atol=1e-10)


@pytest.mark.slow
def test_softmax_in_async_mode_learns(tmp_path):
    found = softmax(tmp_path, "--mode", "async")
    x, y = (each[::5] for each in digits())
    assert np.mean((x @ found["w"] + found["b"]).argmax(axis=1) == y) >= 0.9
