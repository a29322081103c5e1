"""One rank fails, and the job ends with the cause.

Peers would wait for 1800 s and threads sleep for 600, so a job that ends at all was ended for it.
"""

import sys
import textwrap

import jobs
import pytest
from processes import nothing_left
from programs import FAILURES, assert_one_report, failing_job


@pytest.fixture(autouse=True)
def _nothing_left(monkeypatch):
    with nothing_left(monkeypatch):
        yield


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_ends_the_job_with_one_traceback(job, tmp_path, failure):
    done = job(3, failing_job(failure), check=False)
    assert done.returncode == FAILURES[failure].status
    assert_one_report(done, failure, 3)
    assert (tmp_path / "log-1").read_text() == "never closed"


def test_a_killed_rank_ends_the_job(job):
    done = job(3, failing_job("kill"), check=False)
    assert done.returncode
    assert "passed the barrier" not in done.stdout


def test_a_module_that_exits_ends_the_job(tmp_path):
    jobs.script(tmp_path, failing_job("sys.exit"))
    done = jobs.mpiexec(2, "-m", "job", cwd=tmp_path, check=False)
    assert done.returncode == 3
    assert_one_report(done, "sys.exit", 2)


@pytest.mark.parametrize("leave", ["pass", "sys.exit(0)", "comm.close(); time.sleep(600)"])
def test_a_rank_that_leaves_early_ends_the_job_with_one_traceback(job, leave):
    source = f"""
        import sys, time, mpicoll
        comm = mpicoll.init()
        if comm.rank == 0:
            {leave}
        else:
            comm.barrier()
    """
    done = job(3, source, check=False)
    assert done.returncode
    assert done.stderr.count("Traceback") == 1, done.stderr
    assert "mpicoll.PeerError" in done.stderr
    assert "rank 0" in done.stderr.partition("mpicoll.PeerError")[2]


def test_every_waiting_peer_of_a_leaver_gets_peer_error(job):
    source = """
        import mpicoll
        comm = mpicoll.init()
        try:
            if comm.rank == 0:
                comm.allreduce(1)
            elif comm.rank == 2:
                comm.recv(1)
        except mpicoll.PeerError as error:
            comm.print("caught", comm.rank, rank=comm.rank)
    """
    assert sorted(job(3, source).stdout.splitlines()) == ["caught 0", "caught 2"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("comm.allreduce(np.ones(2 + comm.rank))", "MismatchError"),
        ("comm.allreduce(1, op='total' if comm.rank == 2 else 'sum')", "ValueError"),
        ("with comm.guard(): 1 / (comm.rank - 2)", "ZeroDivisionError"),
        ("with comm: 1 / (comm.rank - 2); comm.barrier()", "ZeroDivisionError"),
    ],
)
def test_an_error_that_reaches_all_ranks_is_printed_once(job, call, cause):
    done = job(3, f"import numpy as np, mpicoll\ncomm = mpicoll.init()\n{call}", check=False)
    assert done.returncode == 1
    assert done.stderr.count("which ends the job") == 1, done.stderr
    assert f"{cause}: " in done.stderr


def test_a_duplicate_is_printed_if_the_original_was_caught(job):
    source = """
        import time, mpicoll
        comm = mpicoll.init()
        try:
            comm.allreduce(1, op="total" if comm.rank == 1 else "sum")
        except ValueError:
            time.sleep(600)
    """
    done = job(2, source, check=False)
    assert done.returncode == 1
    assert "rank 0 of 2" in done.stderr
    assert "mpicoll.PeerError" in done.stderr


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_programs_own_hooks_run(job, when):
    hook = "sys.excepthook = lambda kind, error, frames: print('my hook saw', error)"
    source = f"""
        import atexit, sys, threading, time, mpicoll
        {hook if when == "before" else ""}
        comm = mpicoll.init()
        {hook if when == "after" else ""}
        atexit.register(time.sleep, 600)
        atexit.register(print, "my exit handler ran")
        threading.Thread(target=time.sleep, args=[600]).start()
        if comm.rank == 1:
            raise RuntimeError("the cause")
        comm.barrier()
    """
    done = job(2, source, check=False)
    assert done.returncode == 1
    assert done.stdout.startswith("my hook saw the cause\nmy exit handler ran\n")
    assert "rank 1 of 2" in done.stderr


def test_what_is_handled_does_not_end_the_job(job):
    source = """
        import argparse, sys, threading, mpicoll
        comm = mpicoll.init()
        try:
            sys.exit(3)
        except SystemExit as error:
            assert error.code == 3
            error.code = 4
            assert error.code == 4
        try:
            raise KeyError("only shown")
        except KeyError:
            sys.excepthook(*sys.exc_info())
        thread = threading.Thread(target=sys.exit, args=[5])
        thread.start()
        thread.join()
        comm.print(comm.allreduce(1))
        sys.exit(0 if comm.rank else None)
    """
    done = job(2, source)
    assert done.stdout == "2\n"
    assert "ends the job" not in done.stderr


def test_ranks_that_all_exit_keep_what_they_printed(job):
    source = """
        import sys, mpicoll
        comm = mpicoll.init()
        comm.barrier()
        comm.print("usage: job.py FILE")
        sys.exit(2)
    """
    done = job(2, source, check=False)
    assert done.returncode == 2
    assert "usage: job.py FILE" in done.stdout


@pytest.mark.parametrize(
    ("host_starts_mpi", "option", "installed"),
    [(False, False, False), (True, None, False), (True, True, True)],
)
def test_hooks_are_installed_only_when_wanted(job, host_starts_mpi, option, installed):
    source = f"""
        import sys, mpicoll
        {"from mpi4py import MPI" if host_starts_mpi else ""}
        comm = mpicoll.init(abort_on_error={option})
        comm.print(sys.excepthook is not sys.__excepthook__)
    """
    assert job(2, source).stdout == f"{installed}\n"


def test_one_rank_fails_as_any_python_program_does():
    done = jobs.run([sys.executable, "-c", "import mpicoll; mpicoll.init(); exit(3)"], check=False)
    assert (done.returncode, done.stderr) == (3, "")


STALL = """
    import time, mpicoll

    def nap():
        time.sleep(600)

    def crunch():
        while True: pass

    comm = mpicoll.init()
    from mpicoll._diagnosis import stalls
    stalls.WARN_AFTER = 1
    comm.barrier()
    comm.timeout = 4
    if comm.rank == 2:
        {}()
    comm.allreduce(1.0)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("stall", "line"), [("nap", 4), ("crunch", 7)])
def test_a_stall_gives_one_warning_and_one_report(job, stall, line):
    done = job(4, STALL.format(stall), check=False)
    assert done.returncode == 1
    assert done.stderr.count("Traceback") == 1, done.stderr
    warning, _, rest = done.stderr.partition("Traceback")
    for text in (warning, rest.partition("mpicoll.CommTimeout")[2]):
        (absent,) = [row for row in text.splitlines() if f"job.py:{line} in {stall}" in row]
        (waiting,) = [row for row in text.splitlines() if "job.py:16" in row and "0-1,3" in row]
        assert absent.split()[:2] == ["rank", "2"]
        assert "allreduce" in waiting


def test_a_rank_that_cannot_answer_is_reported_as_such(job):
    source = """
        import os, signal, mpicoll
        comm = mpicoll.init()
        pids = comm.allgather(os.getpid())
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            try:
                comm.barrier(timeout=1)
            except mpicoll.CommTimeout as error:
                print(error.missing, error)
            os.kill(pids[1], signal.SIGCONT)
    """
    report = job(2, source).stdout
    assert report.startswith("[1] ")
    assert any("rank  1" in row and "answer" in row for row in report.splitlines()), report


def test_the_watchdog_ends_a_call_that_holds_the_gil():
    source = """
        import ctypes
        from mpicoll._launch.watchdog import bounded
        with bounded(600, "a quick step"):
            print("buffered")
        with bounded(0.2, "a slow step"):
            ctypes.PyDLL(None).sleep(600)
    """
    done = jobs.run([sys.executable, "-c", textwrap.dedent(source)], check=False)
    assert (done.returncode, done.stdout) == (1, "buffered\n")
    assert "a slow step did not finish within 0.2 s" in done.stderr


def test_a_failure_passes_round_a_ring_with_its_cause(job):
    source = """
        import numpy as np
        import mpicoll

        world = mpicoll.init()
        right, left = (world.rank + 1) % 6, (world.rank - 1) % 6
        try:
            with world.split(0) as comm:
                for step in range(100):
                    if (comm.rank, step) == (0, 3):
                        raise RuntimeError("the cause")
                    comm.sendrecv(np.ones(9), right, left)
        except mpicoll.PeerError as error:
            assert "rank 0 closed the communicator after RuntimeError: the cause" in str(error)
            outcome = "told"
        except RuntimeError:
            outcome = "raised"
        assert world.allgather_object(outcome) == ["raised"] + ["told"] * 5
    """
    # No rank may need the time that it allows for messages of which it cannot be sure.
    patient = "from mpicoll._diagnosis import stalls; stalls._IN_FLIGHT = 1e9"
    job(6, source.replace("world = mpicoll.init()", f"world = mpicoll.init(); {patient}"))


def test_a_receiver_that_cannot_allocate_leaves_the_communicator_usable(job):
    source = """
        import resource
        import numpy as np
        import pytest
        import mpicoll

        comm = mpicoll.init()
        x = np.broadcast_to(np.uint8(1), 2**30)
        if comm.rank:
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, -1))
        kind = MemoryError if comm.rank else mpicoll.PeerError
        for call in comm.broadcast, comm.allgather, comm.allreduce:
            with pytest.raises(kind, match="1,073,741,824 bytes|2,147,483,648 bytes"), comm.guard():
                call(x)
            assert comm.allreduce(1) == 2
    """
    job(2, source)
