"""mpicoll in whole programs: alone, without an MPI, and inside a host that runs MPI itself."""

import site
import sys
import venv

import jobs
import pytest

# MPI traffic over loopback TCP, which moves only while the sender drives MPI.
OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


@pytest.fixture
def python(tmp_path):
    """python(source) runs a program with no launcher."""
    return lambda source, **options: jobs.run(
        [sys.executable, jobs.script(tmp_path, source)], cwd=tmp_path, **options
    )


def test_import_starts_no_mpi_and_plain_python_is_one_rank(python):
    done = python("""
        import sys
        import mpicoll

        assert not {"mpi4py.MPI", "cupy"} & set(sys.modules)
        for _ in range(2):
            with mpicoll.init() as comm:
                print(comm.rank, comm.size, comm.allreduce(2.5), comm.allgather(7))
        assert "cupy" not in sys.modules
    """)
    assert (done.stdout, done.stderr) == ("0 1 2.5 [7]\n" * 2, "")


def test_without_an_mpi_init_says_how_to_get_one(python, tmp_path):
    source = """
        import mpicoll

        try:
            mpicoll.init()
        except mpicoll.LaunchError as error:
            print(error)
    """
    done = python(source, env={"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")})
    assert "pip install" in done.stdout and "mpich" in done.stdout


WITHOUT_MPI = """
    import gc, os, signal, sys
    import numpy as np
    import mpicoll
    from mpicoll import io, params

    def refuses(kind, words, call):
        try:
            call()
        except kind as error:
            return words in str(error) or sys.exit(str(error))
        sys.exit(f"no {kind}")

    comm, x = mpicoll.init(), np.arange(12.0).reshape(4, 3)
    layout = mpicoll.Layout(x.shape, (1, 1))
    with comm.split("a") as child, child.guard(), mpicoll.init() as second:
        assert (child.rank, child.size, second.node_count) == (0, 1, 1)
        for call in child.allreduce, child.allgather, child.alltoall, child.share:
            assert np.array_equal(call(x), x)
        assert np.array_equal(child.start.broadcast(x).wait(), child.sendrecv(x, 0, 0))
        assert child.exact_sum(x) == 66 and child.allgather_object("a") == ["a"]
        assert child.halo(layout, periodic=True).forward(np.pad(x, 1))[0, 0] == 11
        assert child.shared_empty(3).shape == (3,)
        assert not child.watch_signal(signal.SIGUSR1).requested()
    io.write(comm, "x.npy", io.Block(x, layout))
    assert np.array_equal(io.read(comm, "x.npy"), x)
    io.save(comm, "first", {"x": io.Block(x, layout)})
    io.save(comm, "second", {"x": io.Block(x, layout)}, wait=False).wait()
    assert np.array_equal(io.load(comm, "second")["x"], x)
    program = params.Program(w=params.Variable((4, 3), "f8", update="add"))
    with params.open(comm, program, servers=0) as store:
        store.send("w", x)
        assert np.array_equal(store.get("w").wait(), x)
    refuses(mpicoll.LaunchError, "mpicoll[mpich]", lambda: comm.mpi)
    refuses(ValueError, "timeout", lambda: mpicoll.init(timeout=-1))
    joins = lambda: mpicoll.init(address="localhost:1", rank=0, size=2)
    refuses(mpicoll.LaunchError, "library", joins)
    refuses(mpicoll.Error, "recv", lambda: comm.recv(0, timeout=0.3))
    assert "mpi4py.MPI" not in sys.modules and "libmpi" not in open("/proc/self/maps").read()
    print("done")
"""


def test_one_process_needs_no_mpi_library(tmp_path):
    """The environment has this one's packages, but none of the libraries in its prefix."""
    venv.create(tmp_path / "env", symlinks=True)
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )

    def run(*arguments, **variables):
        env = {"LD_LIBRARY_PATH": "", **variables}
        command = [tmp_path / "env/bin/python", *arguments]
        return jobs.run(command, env=env, cwd=tmp_path, check=False)

    if not run("-c", "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI").returncode:
        pytest.skip("the system has an MPI library")
    done = run(jobs.script(tmp_path, WITHOUT_MPI), MPICOLL_TRACE="trace")
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")
    assert list((tmp_path / "trace").iterdir())
    for variables in {"PMI_RANK": "0", "PMI_SIZE": "2"}, {"PMIX_RANK": "0"}:
        done = run("-c", "import mpicoll; mpicoll.init()", **variables)
        assert "LaunchError: init: mpi4py cannot load an MPI library" in done.stderr


def test_variables_set_options_and_arguments_win(job):
    source = """
        import mpicoll

        comm = mpicoll.init()
        assert (comm.timeout, comm._transport_name) == (45.5, "mpi")
        comm = mpicoll.init(timeout=None, transport="shm")
        assert (comm.timeout, comm._transport_name) == (None, "shm")
        assert mpicoll.init(timeout=1800.0).timeout == 1800
    """
    job(2, source, env={"MPICOLL_TIMEOUT": "45.5", "MPICOLL_TRANSPORT": "mpi"})


@pytest.mark.parametrize("level", ["single", "serialized"])
def test_a_host_with_less_thread_support(job, level):
    source = f"""
        import sys, threading
        import mpi4py
        mpi4py.rc.thread_level = "{level}"
        from mpi4py import MPI
        import numpy as np
        import mpicoll

        hook = sys.excepthook
        for transport in ("mpi", "shm"):
            comm = mpicoll.init(transport=transport, timeout=50)
            assert sys.excepthook is hook
            x, peer = np.arange(300_000), 1 - comm.rank
            handles = [comm.start.allreduce(x), comm.start.recv(peer), comm.start.send(x, peer)]
            assert threading.active_count() == 1

            # Only the wait for the barrier can complete this send.
            if comm.rank == 0:
                handles.append(comm.start.send(x, 1, tag=1))
            else:
                assert (comm.recv(0, tag=1) == x).all()
            comm.barrier()
            while not handles[1].done():
                pass
            total, arrived, *_ = mpicoll.wait_all(handles)
            assert (total == 2 * x).all() and (arrived == x).all()

            # Rank 1 closes with a message unread and a collective unanswered.
            if comm.rank == 0:
                comm.send(1, 1)
                unanswered = comm.start.allreduce(1)
            for _ in range(3):
                MPI.COMM_WORLD.Barrier()
            if comm.rank == 0:
                try:
                    unanswered.wait()
                except mpicoll.PeerError:
                    print("missed", flush=True)
            comm.close()
        assert MPI.COMM_WORLD.allreduce(1) == 2
        MPI.Finalize()
    """
    assert job(2, source).stdout == "missed\n" * 2


def test_a_host_may_finalise_with_communicators_open(job):
    source = """
        from mpi4py import MPI
        import mpicoll

        comm = mpicoll.init()
        assert comm.start.allreduce(1).wait() == 2
        MPI.Finalize()
        comm.close()
    """
    assert job(2, source).stderr == ""


def test_the_hosts_own_send_progresses_while_mpicoll_waits(job):
    source = """
        import mpi4py
        mpi4py.rc.thread_level = "funneled"
        from mpi4py import MPI
        from unittest import mock
        import numpy as np
        import mpicoll

        world = MPI.COMM_WORLD
        with mock.patch("mpicoll._runtime.placement.node_labels", lambda mpi_comm: [0, 0]):
            comm = mpicoll.init(timeout=40)
        assert comm._transport_name == "shm", comm._transport_report
        x = np.arange(2**20) * (comm.rank == 0)
        if comm.rank == 0:
            sending = world.Isend(x, 1)
            comm.barrier()
            sending.Wait()
        else:
            world.Recv(x, 0)
            comm.barrier()
        assert (x == np.arange(2**20)).all()
    """
    job(2, source, env=OVER_TCP)


def test_a_wait_answers_ctrl_c(job):
    source = """
        import os, signal, threading, time
        from pathlib import Path
        import mpicoll

        signal.signal(signal.SIGINT, signal.default_int_handler)
        waits = [
            lambda: comm.allreduce(1.0),
            lambda: comm.recv(1),
            lambda: comm.start.allreduce(1).wait(),
        ]
        for transport in ("shm", "mpi"):
            for index, wait in enumerate(waits):
                comm, answered = mpicoll.init(transport=transport), Path(f"{transport}{index}")
                if comm.rank == 0:
                    try:
                        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                        wait()
                    except KeyboardInterrupt:
                        answered.touch()
                while not answered.exists():
                    time.sleep(0.01)
                comm.close()
    """
    job(2, source)


def test_thousands_of_communicators(job):
    source = """
        import os
        import mpicoll

        comm = mpicoll.init()
        files = len(os.listdir("/proc/self/fd"))
        for turn in range(5000):
            part = comm.split(0)
            assert part.allreduce(turn) == 2 * turn
            part.close()
            part.close()
        assert len(os.listdir("/proc/self/fd")) < files + 20
        assert comm.mpi.allreduce(1) == 2
    """
    job(2, source, timeout=280)


def test_a_rank_that_was_only_slow_may_finish_last(job):
    """Without a thread it cannot answer a warning's roll call, which is no reason to give it up."""
    source = """
        import time
        import mpi4py
        mpi4py.rc.thread_level = "single"
        from mpi4py import MPI
        import mpicoll

        comm = mpicoll.init()
        from mpicoll._runtime import leaving
        from mpicoll._diagnosis import stalls
        stalls.WARN_AFTER = leaving._PATIENCE = 0.3
        time.sleep(3 * comm.rank)
        comm.barrier()
        time.sleep(3 * comm.rank)
        comm.print("done", rank=1)
    """
    done = job(2, source)
    assert done.stdout == "done\n"
    assert "gave no answer" in done.stderr


@pytest.mark.parametrize("beside", ["control thread", "started call", "store"])
@pytest.mark.slow
def test_our_threads_leave_mpi_files_unharmed(job, beside):
    source = """
        import sys
        import numpy as np
        from mpi4py import MPI
        import mpicoll
        from mpicoll import params
        from mpicoll._diagnosis import channel

        beside = sys.argv[1]
        if beside == "control thread":
            channel._SERVICE_PERIOD = 1e-5
        comm, x = mpicoll.init(transport="mpi"), np.ones(10)

        def use_a_file():
            file = MPI.File.Open(MPI.COMM_SELF, "data.bin", MPI.MODE_CREATE | MPI.MODE_RDWR)
            for _ in range(20_000):
                file.Iwrite_at(0, x).Wait()
                file.Read_at_all_begin(0, x)
                file.Read_at_all_end(x)
            file.Close()

        if beside == "store":
            with params.open(comm, params.Program(w=params.Variable((10,), "f8"))) as store:
                done = comm.start.barrier() if comm.rank else use_a_file()
                while comm.rank and not done.done():
                    store.get("w").wait()
                comm.rank or comm.barrier()
        elif beside == "started call":
            handles = [comm.start.allreduce(np.ones(10**4)) for _ in range(2000)]
            comm.rank or use_a_file()
            assert all(total[-1] == 2 for total in mpicoll.wait_all(handles))
        else:
            comm.rank or use_a_file()
        comm.print(comm.allreduce(x.sum()))
    """
    assert job(2, source, beside, timeout=120).stdout == "20.0\n"
