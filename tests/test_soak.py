"""A short soak, and proof that it can fail."""

import jobs
import pytest

SOAK = jobs.ROOT / "benchmarks" / "soak.py"

# Runs the soak on a library whose allreduce also runs the statement in argv[1].
SABOTAGED = f"""
    import os, sys
    sys.path.insert(0, {str(SOAK.parent)!r})
    import soak, soak_calls

    statement, run = sys.argv.pop(1), soak_calls.Call.run

    class Faulty:
        def __init__(self, comm):
            self.comm = comm

        def __getattr__(self, name):
            return getattr(self.comm, name)

        def allreduce(self, *args, **options):
            result = self.comm.allreduce(*args, **options)
            exec(statement)
            return result

    soak_calls.Call.run = lambda call, comm: run(call, Faulty(comm))
    soak.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--wrapped"]], ids=["plain", "wrapped"])
def test_a_short_soak_passes(options):
    job = jobs.mpiexec(5, SOAK, "--calls", 2000, "--largest", "2MiB", *options, timeout=280)
    assert "Passed: 2,000 calls on 5 rank(s)" in job.stdout
    for kind in "allreduce", "alltoall", "ghosts", "mistake", "non-blocking", "route", "split":
        assert f" {kind} " in job.stdout


def test_one_wrong_element_fails(job):
    fault = "if getattr(result, 'ndim', 0) and result.size: result.flat[-1] = not result.flat[-1]"
    ended = job(1, SABOTAGED, fault, "--calls", 200, check=False)
    assert ended.returncode != 0
    assert "AssertionError: call " in ended.stderr


def test_a_leak_fails(job):
    ended = job(1, SABOTAGED, "os.dup(1)", "--calls", 200, check=False)
    assert ended.returncode != 0
    assert "rank 0: descriptors grew from" in ended.stderr
