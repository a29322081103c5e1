"""The end of a process, with things still open or pending."""

import pytest

ENDINGS = ["", "MPI.Finalize()"]


@pytest.mark.parametrize("start", ["", "from mpi4py import MPI"], ids=["mpicoll's MPI", "its own"])
def test_exit_handlers_can_communicate_whenever_they_were_registered(job, start):
    source = f"""
        import atexit, weakref
        report = lambda name: comm.print(name, comm.allreduce(1), comm.mpi.allreduce(1))
        atexit.register(report, "before")
        weakref.finalize(report, report, "finaliser")
        {start}
        import mpicoll
        comm = mpicoll.init()
        atexit.register(report, "after")
    """
    done = job(2, source)
    assert (done.stdout, done.stderr) == ("after 2 2\nfinaliser 2 2\nbefore 2 2\n", "")


def test_mpi_outlasts_python(job):
    source = """
        import os, mpicoll
        mpicoll.init()
        from mpi4py import MPI

        class Solver:
            def __del__(self, write=os.write, finalized=MPI.Is_finalized):
                write(1, b"too late" if finalized() else b"freed")

        solver = Solver()  # It goes when modules do.
    """
    assert job(2, source).stdout == "freed" * 2


def test_an_exit_handler_may_finalise(job):
    source = """
        import atexit
        atexit.register(lambda: (comm.print(comm.allreduce(1)), MPI.Finalize()))
        import mpicoll
        comm = mpicoll.init()
        from mpi4py import MPI
    """
    done = job(2, source)
    assert (done.stdout, done.stderr) == ("2\n", "")


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("transport", ["shm", "mpi"])
def test_daemon_threads_end_quietly(job, ending, transport):
    source = f"""
        import threading, time, mpicoll
        comm = mpicoll.init(transport={transport!r})
        from mpi4py import MPI

        def poll(comm):
            while True:
                comm.probe(comm.rank, timeout=0)
                time.sleep(0.001)

        for work in (lambda comm: comm.recv(1 - comm.rank)), poll:
            threading.Thread(target=work, args=[comm.split(0)], daemon=True).start()
        time.sleep(0.2)
        comm.barrier()
        {ending}
    """
    assert job(2, source).stderr == ""


@pytest.mark.parametrize("ending", ENDINGS)
def test_everything_may_be_left_open(job, tmp_path, ending):
    source = f"""
        import numpy as np, mpicoll
        from mpicoll import io, params
        comm = mpicoll.init()
        from mpi4py import MPI

        program = params.Program(w=params.Variable((4,), "float32"))
        store = params.open(comm, program)
        store.get("w").wait()
        part = comm.split(0)
        total = np.zeros(1 << 18)
        part.start.allreduce(np.ones(1 << 18), out=total)
        io.save(comm, "last", {{"step": 3}}, wait=False)
        {ending}
        assert not {bool(ending)} or (total == 2).all()
    """
    assert job(2, source).stderr == ""
    assert (tmp_path / "last" / "manifest.json").exists()
