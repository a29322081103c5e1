"""Choosing a GPU and a transport, and failing together. The double supplies the machine."""

import json
import sys
import textwrap

import gpus
import jobs
import pytest

from mpicoll._gpu import devices

PRELUDE = """
    import os, sys
    import cupy, mpicoll, numpy as np, pytest
    from cupy._machine import faults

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
        stderr = job(2, program, env=gpus.double(**variables), timeout=120).stderr
        assert "double:" not in stderr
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
    from cupy import _machine

    comm = mpicoll.init()
    for lists in sys.argv[1:]:
        lists = lists.split(";")
        visible = lists[comm.rank % len(lists)].replace("U", _machine.uuid_text(3))
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
        _machine._visible.cache_clear()
        try:
            device = comm.select_device()
        except mpicoll.LaunchError as error:
            comm.print(set(comm.allgather_object(str(error))))
        else:
            assert device == cupy.cuda.Device().id
            comm.print(*comm.allgather_object(_machine.gpu_of(device)))
"""


def test_select_device_follows_visibility(job):
    lists = ["0,1,2,3", "1", "2,3", "U,0", "0,1;2,3", "3,1;1,U", "0;0;"]
    *chosen, error = job(3, SELECT, *lists, env=gpus.double()).stdout.splitlines()
    assert chosen == ["0 1 2", "1 1 1", "2 3 2", "3 0 3", "0 2 1", "3 1 3"]
    assert error.count("On rank 2: no GPU is visible") == 1
    assert "CUDA_VISIBLE_DEVICES is ''" in error


def test_auto_takes_nccl_on_separate_gpus_and_ipc_on_a_shared_one(two):
    stderr = two("""
        from cupy.cuda import nccl, runtime

        with mpicoll.init() as comm:
            total(comm)
            assert runtime._opened and not nccl.calls
        assert not runtime._opened
        with mpicoll.init(gpu_transport="nccl") as comm:
            with pytest.raises(mpicoll.NcclError, match="is shared by ranks 0-1"):
                total(comm)
        world.select_device()
        with mpicoll.init() as comm:
            total(comm)
            total(comm)
        assert nccl.calls == {"init": 1, "allReduce": 2, "destroy": 1} and not runtime._opened
        total(world)  # left open, for mpicoll to close at exit
    """)
    assert stderr == ""


@pytest.mark.parametrize("version", [13, 14])
def test_ranks_raise_or_fall_back_together(two, version):
    source = """
        world.select_device()
        for fault, culprit, text in [("unique-id", 0, "unique id"), ("init", 1, "joining")]:
            faults.update([fault] * (rank == culprit))
            with mpicoll.init(gpu_transport="nccl") as comm:
                with pytest.raises(mpicoll.NcclError, match=f"{text}.*NCCL_ERROR_SYSTEM_ERROR"):
                    total(comm)
                with mpicoll.init() as other:
                    total(other)
                faults.clear()
                total(comm)

        faults.update(["ipc"] if rank else ["unique-id"])
        with mpicoll.init(gpu_transport="ipc") as comm:
            with pytest.raises(mpicoll.LaunchError, match="On rank 1: .*cudaErrorNotSupported"):
                total(comm)
        for _ in range(2):
            with mpicoll.init() as comm:
                total(comm)
    """
    stderr = two(source, version=version)
    assert stderr.count("go through CUDA IPC") == 1
    _, why = stderr.split("go through host memory")
    assert "NCCL cannot serve. On rank 0" in why and "IPC cannot serve. On rank 1" in why


def test_nccl_missing_on_one_rank_of_two_nodes(two):
    stderr = two("""
        from unittest import mock

        faults.update(["no-nccl"] * rank)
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
        from cupy.cuda import nccl

        world.select_device()
        for injected, error, text in [
            (["stall"], mpicoll.CommTimeout, "allreduce.*timed out"),
            (["stall", "async-error"], mpicoll.NcclError, "NCCL_ERROR_REMOTE_ERROR"),
            (["launch"], mpicoll.NcclError, "NCCL_ERROR_UNHANDLED_CUDA_ERROR"),
        ]:
            comm = mpicoll.init()
            total(comm)
            nccl.calls.clear()
            faults.update(injected * rank)
            comm.timeout = 2 if error is mpicoll.CommTimeout else 60
            kinds = error if rank or error is mpicoll.CommTimeout else mpicoll.PeerError
            with pytest.raises(kinds, match=text):
                total(comm)
            assert (nccl.calls["abort"], nccl.calls["destroy"]) == (1, 0)
            cupy.cuda.Device().synchronize()  # nothing is left waiting
            faults.clear()
            with pytest.raises(mpicoll.Error, match="closed"):
                total(comm)
    """)


def test_a_peer_that_never_joins_nccl_is_a_timeout(two):
    two("""
        import threading
        from cupy.cuda import nccl

        world.select_device()
        released = threading.Event()
        if rank:
            join = nccl.NcclCommunicator.__init__
            nccl.NcclCommunicator.__init__ = lambda *args: released.wait() and join(*args)
        comm = mpicoll.init()
        comm.timeout = 2
        with pytest.raises(mpicoll.CommTimeout):
            total(comm)
        world.barrier()
        released.set()
        for thread in threading.enumerate():
            if thread.name == "mpicoll-nccl":
                thread.join()
        assert nccl.calls["abort"] == 1
    """)


def test_the_progress_thread_wakes_no_other_gpu(two):
    two("""
        import time

        world.select_device()
        total(world)
        handles = [world.start.allreduce(cupy.ones(1 << 18)), world.start.allreduce(np.ones(9))]
        while not all("done" in repr(handle) for handle in handles):
            time.sleep(0.01)
        assert cupy._machine.woken == {rank}
    """)


def describe(env):
    source = "import json, mpicoll._gpu.devices as d; print(json.dumps(d.describe()))"
    return json.loads(jobs.run([sys.executable, "-c", source], env=env).stdout)


def test_describe():
    facts = describe(gpus.double(2))
    assert (facts["nccl"], facts["problems"]) == ("2.28.9", [])
    assert "sm_90, 16 GiB, GPU-" in facts["devices"][0]
    assert facts["devices"][1].endswith("the GPU at 0000:28:00.0")
    assert "no GPU is visible" in describe(gpus.double(0))["problems"][0]
    assert "libnccl" in describe(gpus.double(CUPY_DOUBLE_FAULTS="no-nccl"))["problems"][0]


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
