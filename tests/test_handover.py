"""What happens to a call while one of MPI's own collectives carries its data."""

import json

import jobs
import pytest

from mpicoll._tools.cli import main

APART = {"MPICOLL_TRANSPORT": "mpi"}

# Rank 1 sends itself a signal from within MPI's collective.
SIGNALLED = """
    import os, signal, threading, numpy as np, mpicoll
    comm = mpicoll.init()
    x, out = np.ones(1 << 23), np.zeros(1 << 23)
    comm.allreduce(x, out=out)

    def strike(context):
        while context.committed() is None:
            pass
        os.kill(os.getpid(), signal.{signal})

    comm.timeout, out[:] = {timeout}, 0
    if comm.rank == 1:
        threading.Thread(target=strike, args=[comm._state.context], daemon=True).start()
    try:
        comm.allreduce(x, out=out)
        comm.rank == 1 and threading.Event().wait(30)
    except KeyboardInterrupt:
        print("interrupted")
    assert (out == 2).all()
    assert comm.allreduce(1) == 2
"""


def run(folder, source, ranks=2, env=None, **options):
    return jobs.mpiexec(ranks, jobs.script(folder, source), env=APART | (env or {}), **options)


def test_ctrl_c_is_raised_after_the_call(tmp_path):
    done = run(tmp_path, SIGNALLED.format(signal="SIGINT", timeout=60))
    assert done.stdout.split() == ["interrupted"]


def test_the_deadline_ends_the_job(tmp_path):
    done = run(tmp_path, SIGNALLED.format(signal="SIGSTOP", timeout=2), check=False)
    assert done.returncode
    assert "mpicoll.CommTimeout: allreduce (collective" in done.stderr
    assert "The call is inside MPI, which cannot be broken off" in done.stderr


def test_a_late_rank_does_not_enter_mpi_after_its_peer_gave_up(tmp_path):
    source = """
        import time, numpy as np, mpicoll
        comm = mpicoll.init()
        x = np.ones(1 << 18)
        comm.allreduce(x)
        comm.timeout = 30 if comm.rank else 0.5
        time.sleep(comm.rank * 3)
        try:
            comm.allreduce(x)
        except mpicoll.Error as error:
            print(comm.rank, type(error).__name__)
    """
    lines = sorted(run(tmp_path, source).stdout.splitlines())
    assert lines[0] == "0 CommTimeout"
    assert lines[1] in ("1 PeerError", "1 CommTimeout")


@pytest.mark.parametrize(("forced", "expected"), [("", "mpi"), ("allreduce=stripes", "stripes")])
def test_the_trace_names_the_algorithm(tmp_path, forced, expected):
    source = "import numpy as np, mpicoll; mpicoll.init().allreduce(np.ones(1 << 18))"
    run(tmp_path, source, env={"MPICOLL_TRACE": str(tmp_path / "t"), "MPICOLL_ALGORITHM": forced})
    assert main(["trace", str(tmp_path / "t")]) == 0
    events = json.loads((tmp_path / "t" / "timeline.json").read_text())["traceEvents"]
    calls = [event for event in events if event["name"] == "allreduce"]
    assert [call["args"]["algorithm"] for call in calls] == [expected] * 2


def test_a_rank_that_stops_while_mpi_makes_a_communicator_ends_the_job(job):
    source = """
        import time
        import mpicoll

        comm = mpicoll.init()
        from mpicoll._backends import mpi
        from mpicoll._runtime.endpoint import Endpoint

        mpi._LEAST_TO_MAKE = 0
        if comm.rank:
            Endpoint.public = lambda *_: time.sleep(600)
        comm.barrier()
        comm.timeout = 2
        comm.split(0)
    """
    done = job(2, source, check=False)
    assert done.returncode and "a rank stopped while MPI made a communicator" in done.stderr
