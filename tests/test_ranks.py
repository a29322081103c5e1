"""Runs tests/ranks under mpiexec."""

import re
import shutil

import jobs
import pytest

LIMIT = 900


def run_pytest(ranks, *arguments, **options):
    flags = ["-q", "--with-mpi", "-p", "no:cacheprovider"]
    return jobs.mpiexec(ranks, "-m", "pytest", *flags, *arguments, **options)


@pytest.mark.timeout(LIMIT + 60)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_on_ranks(ranks, tmp_path):
    done = run_pytest(ranks, jobs.ROOT / "tests/ranks", cwd=tmp_path, timeout=LIMIT, check=False)
    if done.returncode:
        pytest.fail(f"{done.stdout[-2000:]}\n{done.stderr}", pytrace=False)
    assert len(re.findall(r"\d+ passed", done.stdout)) == ranks, done.stdout


def test_a_failure_on_one_rank_ends_the_job_with_its_report(tmp_path):
    (tmp_path / "tests/ranks").mkdir(parents=True)
    for name in ("conftest.py", "jobs.py", "ranks/conftest.py"):
        shutil.copy(jobs.ROOT / "tests" / name, tmp_path / "tests" / name)
    source = """
        from mpi4py import MPI

        def test_rank(meet):
            assert MPI.COMM_WORLD.rank != 1
            meet()
    """
    jobs.script(tmp_path / "tests/ranks", source, "test_one.py")
    shutil.copy(jobs.ROOT / "pyproject.toml", tmp_path)
    done = run_pytest(2, "tests/ranks", cwd=tmp_path, check=False)
    assert done.returncode != 0
    assert "FAILED on rank 1 of 2: tests/ranks/test_one.py::test_rank" in done.stderr
    assert "assert 1 != 1" in done.stderr
