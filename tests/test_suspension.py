"""Time spent suspended, or at a debugger's prompt, does not count towards any deadline."""

import os
import signal
import sys
import time

import jobs
import pytest

WAITS = {
    "collective": ("", "comm.allreduce(1)"),
    "message": ("", "comm.sendrecv(2, 1 - comm.rank, 1 - comm.rank)"),
    "polled": ("", "poll(comm.start.allreduce(1))"),
    "wrapped": (
        "os.environ['MPICOLL_TIMEOUT'] = '2'; w = mpicoll.wrap(comm.mpi)",
        "w.allreduce(1)",
    ),
    "store": (
        "s = params.open(comm, params.Program(w=params.Variable((), 'i8', init=2)), mode='sync')",
        "(s.batch_barrier(), s.get('w').wait(), s.close())[1]",
    ),
}


@pytest.mark.parametrize("name", WAITS)
@pytest.mark.slow
def test_a_job_that_was_suspended_goes_on(tmp_path, name):
    set_up, wait = WAITS[name]
    source = f"""
        import os, pathlib, time
        import mpicoll
        from mpicoll import params

        def poll(handle):
            while not handle.done():
                time.sleep(0.01)
            return handle.wait()

        comm = mpicoll.init()
        pids = comm.allgather(os.getpid())
        comm.timeout = 2
        {set_up}
        if comm.rank == 1:
            time.sleep(0.2)
            pathlib.Path("new").write_text(" ".join(map(str, pids)))
            os.rename("new", "pids")
            while not os.path.exists("resumed"):
                time.sleep(0.01)
        comm.print({wait})
    """
    with open(tmp_path / "log", "w") as log:
        command = ["mpiexec", "-n", 2, sys.executable, jobs.script(tmp_path, source)]
        process = jobs.start(command, tmp_path, log)
    try:
        while not (tmp_path / "pids").exists() and process.poll() is None:
            time.sleep(0.01)
        for signum, seconds in (signal.SIGSTOP, 3), (signal.SIGCONT, 0.4):
            for pid in (tmp_path / "pids").read_text().split():
                os.kill(int(pid), signum)
            time.sleep(seconds)
        (tmp_path / "resumed").touch()
    finally:
        status = jobs.finish(process, 60)
    assert (status, (tmp_path / "log").read_text()) == (0, "2\n")


def test_ranks_wait_for_one_at_a_debuggers_prompt_and_then_time_out(job):
    source = """
        import io, pdb, time
        import mpicoll

        class SlowTypist(io.StringIO):
            def readline(self):
                time.sleep(4)
                return "continue\\n"

        comm = mpicoll.init()
        comm.barrier()
        comm.timeout = 2
        if comm.rank == 0:
            pdb.Pdb(stdin=SlowTypist(), stdout=io.StringIO(), nosigint=True).set_trace()
        # Rank 2 waits only for rank 1, which waits for rank 0.
        before = comm.recv(comm.rank - 1 if comm.rank else None) or 0
        comm.send(before + 1, comm.rank + 1 if comm.rank < 2 else None)
        if comm.rank == 2:
            print(before, flush=True)
            comm.recv(0)
        time.sleep(30)
    """
    done = job(3, source, check=False)
    assert done.stdout.startswith("2\n")
    assert "recv timed out after 2 s" in done.stderr
