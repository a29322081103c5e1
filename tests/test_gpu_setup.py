"""Choosing a GPU and a transport, and failing together. The stand-in supplies the machine."""

import json
import sys
import textwrap

import gpus
import jobs
import pytest

from mpicoll._backends.gpu import devices

PRELUDE = """
    import os, sys
    import cupy, mpicoll, numpy as np, pytest
    from cuda_standin import counting, counts, inject

    world = mpicoll.init()
    rank = world.rank

    def total(comm):
        assert comm.allreduce(cupy.full(9, rank + 1.0)).get().tolist() == [3.0] * 9
"""


@pytest.fixture
def two(job):
    """two(source, **environment) runs on 2 ranks after PRELUDE, and gives the job's stderr."""

    def run(source, **variables):
        program = textwrap.dedent(PRELUDE) + textwrap.dedent(source)
        stderr = job(2, program, env=gpus.standin(**variables), timeout=120).stderr
        assert "stand-in:" not in stderr
        return stderr

    return run


@pytest.mark.parametrize(
    ("views", "expected"),
    [
        (["a", "a"], "aa"),
        (["a", "b", "c"], "abc"),
        (["cd", "cd", "cd"], "cdc"),
        (["abcd"] * 8, "abcdabcd"),
        (["ab", "ba"], "ab"),
        (["ab", "cd", "ab", "cd"], "acbd"),
        (["ab", "ab", "cd", "cd"], "abcd"),
        (["ab", "a"], "ba"),
    ],
)
def test_ranks_spread_over_the_gpus_they_see(views, expected):
    assert "".join(map(str.__getitem__, views, devices._choose(views))) == expected


SELECT = """
    import os, sys
    import cupy, mpicoll

    comm = mpicoll.init()
    for lists in sys.argv[1:]:
        lists = lists.split(";")
        visible = os.environ["CUDA_VISIBLE_DEVICES"] = lists[comm.rank % len(lists)]
        try:
            device = comm.select_device()
        except mpicoll.LaunchError as error:
            comm.print(set(comm.allgather_object(str(error))))
        else:
            assert device == cupy.cuda.Device().id
            comm.print(*comm.allgather_object(visible.split(",")[device]))
"""


def test_select_device_follows_visibility(job):
    lists = ["0,1,2,3", "1", "2,3", "3,0", "0,1;2,3", "3,1;1,3", "0;0;"]
    *chosen, error = job(3, SELECT, *lists, env=gpus.standin(), timeout=120).stdout.splitlines()
    assert chosen == ["0 1 2", "1 1 1", "2 3 2", "3 0 3", "0 2 1", "3 1 3"]
    assert error.count("On rank 2: no GPU is visible") == 1
    assert "CUDA_VISIBLE_DEVICES is ''" in error


def test_auto_takes_nccl_on_separate_gpus_and_ipc_on_a_shared_one(two):
    stderr = two("""
        with counting() as used, mpicoll.init() as comm:
            total(comm)
        assert used["cudaIpcOpenMemHandle"] == used["cudaIpcCloseMemHandle"] == 1
        assert not used["nccl-launch"]
        with mpicoll.init(gpu_transport="nccl") as comm:
            with pytest.raises(mpicoll.NcclError, match="is shared by ranks 0-1"):
                total(comm)
        world.select_device()
        with counting() as used, mpicoll.init() as comm:
            total(comm)
            total(comm)
        assert used["ncclCommInitRank"] == used["ncclCommDestroy"] == 1
        assert used["ncclAllReduce"] == 3  # the first is a trial
        assert not used["cudaIpcOpenMemHandle"]
        total(world)  # left open, for mpicoll to close at exit
    """)
    assert stderr == ""


def test_ranks_raise_or_fall_back_together(two):
    stderr = two("""
        world.select_device()
        faults = [("unique-id", 0, "unique id"), ("init", 1, "joining"), ("link", 1, "connecting")]
        for fault, culprit, text in faults:
            inject(*[fault] * (rank == culprit))
            with mpicoll.init(gpu_transport="nccl") as comm:
                with pytest.raises(mpicoll.NcclError, match=f"{text}.*NCCL_ERROR_SYSTEM_ERROR"):
                    total(comm)
                with mpicoll.init() as other:
                    total(other)
                inject()
                total(comm)

        inject("ipc" if rank else "unique-id")
        with mpicoll.init(gpu_transport="ipc") as comm:
            with pytest.raises(mpicoll.LaunchError, match="On rank 1: .*cudaErrorNotSupported"):
                total(comm)
        for _ in range(2):
            with mpicoll.init() as comm:
                total(comm)
    """)
    assert stderr.count("go through CUDA IPC") == 1
    _, why = stderr.split("go through host memory")
    assert "NCCL cannot serve. On rank 0" in why and "IPC cannot serve. On rank 1" in why


def test_nccl_missing_on_one_rank_of_two_nodes(two):
    stderr = two("""
        from unittest import mock

        if rank:
            sys.modules["cupy_backends.cuda.libs.nccl"] = None
        with mock.patch("mpicoll._runtime.placement.node_labels", lambda comm: [0, 1]):
            total(mpicoll.init())
    """)
    assert "On rank 1: NCCL is not available" in stderr and "ranks are on 2 nodes" in stderr
    assert "Warning" not in stderr


def test_cupy_missing_on_one_rank(two):
    two("""
        x = None if rank else cupy.ones(3)
        if rank:
            sys.modules["cupy"] = None
        with pytest.raises(mpicoll.LaunchError, match="On rank 1: .*needs CuPy"):
            world.select_device()
        with pytest.raises((TypeError, mpicoll.Error), match="needs CuPy"):
            world.broadcast(x)
        assert world.allreduce(1) == 2
    """)


def test_a_stall_or_an_error_aborts_the_communicator(two):
    two("""
        world.select_device()
        for injected, error, text in [
            (["stall"], mpicoll.CommTimeout, "allreduce.*timed out"),
            (["stall", "async-error"], mpicoll.NcclError, "NCCL_ERROR_REMOTE_ERROR"),
            (["launch"], mpicoll.NcclError, "NCCL_ERROR_UNHANDLED_CUDA_ERROR"),
        ]:
            comm = mpicoll.init()
            total(comm)
            inject(*injected * rank)
            comm.timeout = 2 if error is mpicoll.CommTimeout else 60
            kinds = error if rank or error is mpicoll.CommTimeout else mpicoll.PeerError
            with counting() as used, pytest.raises(kinds, match=text):
                total(comm)
            assert (used["ncclCommAbort"], used["ncclCommDestroy"]) == (1, 0)
            cupy.cuda.Device().synchronize()  # nothing is left waiting
            inject()
            with pytest.raises(mpicoll.Error, match="closed"):
                total(comm)
    """)


def test_the_watchdog_frees_the_stream_and_the_next_call_raises(two):
    stderr = two("""
        world.select_device()
        for injected, error, text, then in [
            (["stall"], mpicoll.CommTimeout, r"(?s)allreduce.*timed out.*job.py:\\d+", "barrier"),
            (["stall"], mpicoll.CommTimeout, "timed out", "close"),
            (["stall", "async-error"], mpicoll.NcclError, "NCCL_ERROR_REMOTE_ERROR", "barrier"),
        ]:
            comm, x = mpicoll.init(gpu_sync=False), cupy.ones(9)
            total(comm)
            world.barrier()
            inject("stall")
            comm.timeout = 2
            with counting() as used:
                comm.allreduce(x, out=x)
                inject(*injected)
                if then != "close":
                    x.get()
                with pytest.raises(error, match=text):
                    getattr(comm, then)()
                with pytest.raises(mpicoll.Error, match="closed"):
                    total(comm)
            assert (used["ncclCommAbort"], used["ncclCommDestroy"]) == (1, 0)
            world.barrier()
            inject()
    """)
    assert stderr.count("are not valid") == 4


def test_a_queued_call_that_fails_last_still_fails_the_job(job):
    source = """
        import cupy, mpicoll
        from cuda_standin import inject

        comm = mpicoll.init(gpu_sync=False)
        comm.select_device()
        x = comm.allreduce(cupy.ones(9))
        x.get()
        inject(*["stall"] * comm.rank)
        comm.timeout = 2
        comm.allreduce(x, out=x)
    """
    done = job(2, source, env=gpus.standin(), timeout=120, check=False)
    assert done.returncode and "timed out after 2 s" in done.stderr


def test_a_deadline_during_set_up_aborts_nccl_once_no_thread_is_inside(two):
    two("""
        import threading
        from gpus import eventually

        world.select_device()
        connected = mpicoll.init()
        total(connected)
        for aborts, (fault, comm) in enumerate(
            [("stuck-link", connected), ("stuck-init", mpicoll.init())]
        ):
            comm.timeout = 2
            inject(fault)
            with pytest.raises(mpicoll.CommTimeout):
                comm.alltoall(cupy.ones(8))
            with pytest.raises(mpicoll.Error, match="closed"):
                total(comm)
            assert counts()["ncclCommAbort"] == aborts
            world.barrier()
            inject()
            assert eventually(lambda: counts()["ncclCommAbort"] == aborts + 1)
        assert eventually(lambda: all(t.name != "mpicoll-nccl" for t in threading.enumerate()))
    """)


@pytest.mark.parametrize("fault", ["stuck-link", "full-queue"])
def test_the_job_ends_though_a_thread_never_leaves_nccl(job, fault):
    source = f"""
        import cupy, mpicoll
        from cuda_standin import inject

        comm = mpicoll.init(gpu_sync=False)
        comm.select_device()
        x = comm.allreduce(cupy.ones(8))
        x.get()
        comm.timeout = 2
        if "{fault}" == "full-queue":
            inject("stall")
            comm.allreduce(x, out=x)
            inject("stall", "full-queue")
            comm.allreduce(x, out=x)
        inject("stuck-link")
        comm.alltoall(x)
    """
    done = job(2, source, env=gpus.standin(), timeout=120, check=False)
    assert done.returncode and "timed out after 2 s" in done.stderr
    assert "stand-in:" not in done.stderr


def test_a_graph_may_be_alive_at_exit(two):
    two("""
        from gpus import graph_of

        world.select_device()
        comm = mpicoll.init(gpu_sync=False)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x = cupy.ones(9)

            def step():
                comm.allreduce(x, out=x)
                mpicoll.nccl.allreduce([x])

            step()
            graph = graph_of(stream, step)
            graph.launch(stream)
            assert x.get().tolist() == [4] * 9
        comm.close()
        assert not counts()["ncclCommDestroy"]
    """)


def test_communicators_on_one_gpu_launch_in_one_order(two):
    two("""
        import time

        world.select_device()
        both = [mpicoll.init(gpu_sync=False) for _ in range(2)]
        for comm in both:
            total(comm)
        xs = [cupy.full(9, 1.0), cupy.full(9, 10.0)]
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in both]
        cupy.cuda.Device().synchronize()
        for _ in range(3):
            inject("stall")  # So that both are in flight at once.
            calls = list(zip(both, xs))[:: -1 if rank else 1]
            handles = [comm.start.allreduce(x, out=x) for comm, x in calls]
            time.sleep(0.3)
            inject()
            mpicoll.wait_all(handles)
        for comm, x, stream in zip(both, xs, streams):
            with stream:
                comm.allreduce(x, out=x)
        total(mpicoll.init())  # The trial collective of a new one takes its turn too.
        assert [x.get(stream)[0] for x, stream in zip(xs, streams)] == [16, 160]
    """)


def test_a_repeat_asks_for_the_turn_only_beside_another_communicator(two):
    two("""
        import threading

        def agreements(call):
            for _ in range(3):
                before = comm._state.context.agreements()
                assert call().get().tolist() == [2.0] * 9
            return comm._state.context.agreements() - before

        world.select_device()
        comm, x, out = mpicoll.init(gpu_sync=False), cupy.ones(9), cupy.ones(9)
        calls = [
            lambda: comm.allreduce(x, out=out),
            lambda: comm.start.allreduce(x, out=out).wait(),
            lambda: comm.start.allreduce(x).wait(),
        ]
        with mpicoll.init() as other:
            total(other)
            assert list(map(agreements, calls)) == [1, 2, 2]
            if rank == 0:
                threading.Thread(target=threading.Event().wait, daemon=True).start()
            assert list(map(agreements, calls)) == [2, 2, 2]
        assert list(map(agreements, calls)) == [1, 1, 1]
    """)


def test_a_new_communicator_waits_for_calls_that_have_not_asked(two):
    """Rank 1 starts the sum only once it has finished the new communicator's first call."""
    stderr = two("""
        from mpicoll._backends.gpu import order

        world.select_device()
        order.PATIENCE, x = 0.3, cupy.ones(9)
        comm, other = mpicoll.init(gpu_sync=False), mpicoll.init()
        comm.allreduce(x, out=x)
        handle = rank == 0 and comm.start.allreduce(x, out=x)
        with counting() as used:
            total(other)
        assert not used["nccl-launch"] or rank == 0
        (handle or comm.start.allreduce(x, out=x)).wait()
        assert x.get().tolist() == [4] * 9
        with counting() as used:
            total(other)
        assert used["nccl-launch"] == 1
    """)
    assert stderr.count("goes through host memory") == 1


def test_mpicolls_threads_wake_no_other_gpu(two):
    two("""
        from gpus import eventually

        world.select_device()
        with mpicoll.init(gpu_sync=False) as comm:
            total(comm)
            handles = [comm.start.allreduce(cupy.ones(1 << 18)), comm.start.allreduce(np.ones(9))]
            assert eventually(lambda: all("done" in repr(handle) for handle in handles))
        assert [name for name in counts() if name.startswith("awake")] == [f"awake-{rank}"]
    """)


@pytest.mark.parametrize("setting", ["gpu_sync=bool(rank)", "gpu_half=['float32', 'native'][rank]"])
def test_ranks_must_share_the_settings(job, setting):
    source = f"""
        import mpicoll, pytest

        rank = mpicoll.init().rank
        with pytest.raises(mpicoll.MismatchError, match="in init: {setting.partition("=")[0]}"):
            mpicoll.init({setting})
    """
    job(2, source)


def describe(env):
    source = "import json, mpicoll._backends.gpu.devices as d; print(json.dumps(d.describe()))"
    return json.loads(jobs.run([sys.executable, "-c", source], env=env).stdout)


def test_describe():
    facts = describe(gpus.standin(2))
    assert (facts["nccl"], facts["compiler"], facts["problems"]) == ("2.28.9", None, [])
    assert "sm_90, 16 GiB, GPU-" in facts["devices"][0]
    assert facts["devices"][1].endswith(("the GPU at 0000:28:00.0", "-a1a1a1a1a1a1"))
    assert "no GPU is visible" in describe(gpus.standin(0))["problems"][0]


def test_doctor_names_a_missing_nvrtc(job):
    source = """
        import sys
        from cuda import pathfinder

        def load(name, load=pathfinder.load_nvidia_dynamic_lib):
            if name == "nvrtc":
                raise pathfinder.DynamicLibNotFoundError('Failure finding "libnvrtc.so"')
            return load(name)

        pathfinder.load_nvidia_dynamic_lib = load
        from mpicoll._tools.cli import main

        sys.exit(main(["doctor", "--json"]))
    """
    done = job(2, source, env=gpus.standin(), timeout=120, check=False)
    assert done.returncode and "CuPy cannot compile kernels on ranks 0-1" in done.stdout
    assert "libnvrtc.so" in done.stdout and "cuda12 or cuda13" in done.stdout


def test_doctor_names_a_transport_that_cannot_serve(job):
    source = """
        import sys, cupy, cuda_standin
        from mpicoll._tools.cli import main

        cuda_standin.inject("ipc")
        sys.exit(main(["doctor"]))
    """
    lines = job(2, source, env=gpus.standin(), timeout=120).stdout.splitlines()
    nccl, ipc, host = (line for line in lines if "GPU by" in line)
    assert "are right" in nccl and "are right" in host and "cannot serve" in ipc


def test_nccl_without_cupy():
    source = """if True:
        import sys, mpicoll, numpy, pytest
        assert "cupy" not in sys.modules
        sys.modules["cupy"] = None
        assert not mpicoll.nccl.is_available([numpy.ones(3)])
        with pytest.raises(mpicoll.NcclError, match="CuPy did not load.*extra cuda12 or cuda13"):
            mpicoll.nccl.version()
    """
    jobs.run([sys.executable, "-c", source])
