"""How the tests in tests/ranks are run."""

import shutil
import sys

import jobs
import pytest


@pytest.mark.slow
def test_a_failure_on_one_rank_ends_the_job_with_its_report(tmp_path):
    (tmp_path / "tests/ranks").mkdir(parents=True)
    for name in ("conftest.py", "jobs.py", "in_step.py", "rank_items.py", "samples.py"):
        shutil.copy(jobs.ROOT / "tests" / name, tmp_path / "tests" / name)
    source = """
        from mpi4py import MPI

        def test_rank(meet):
            assert MPI.COMM_WORLD.rank != 1
            meet()

        def test_next(gathered):
            assert gathered(1) == [1, 1]

        def test_left_out():
            assert MPI.COMM_WORLD.size == 0
    """
    jobs.script(tmp_path / "tests/ranks", source, "test_one.py")
    shutil.copy(jobs.ROOT / "pyproject.toml", tmp_path)
    command = [sys.executable, "-m", "pytest", "--ranks=2", "-k", "not left_out"]
    done = jobs.run(command, cwd=tmp_path, check=False, timeout=120)
    assert done.returncode != 0
    assert "FAILED tests/ranks/test_one.py::test_rank[2-ranks]" in done.stdout
    assert "FAILED on rank 1 of 2" in done.stdout
    assert "assert 1 != 1" in done.stdout
    assert "1 failed, 1 passed, 1 deselected" in done.stdout
