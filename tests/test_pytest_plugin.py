"""The fixture mpicoll_comm makes a test fail on all ranks, and leaves the next one clean."""

import importlib.util
import sys

import jobs
import pytest

TESTS = """
    import pytest

    @pytest.fixture
    def broken(mpicoll_comm):
        assert mpicoll_comm.rank == 0, "in a fixture"

    @{mark}
    def test_before_a_collective(mpicoll_comm):
        assert mpicoll_comm.rank == 0, "the cause"
        mpicoll_comm.allreduce(1)

    @{mark}
    def test_next(mpicoll_comm):
        assert mpicoll_comm.allreduce(10) == 20

    @{mark}
    def test_after_the_last(mpicoll_comm):
        assert mpicoll_comm.allreduce(1) == 2 + mpicoll_comm.rank, "late"

    @{mark}
    def test_set_up(mpicoll_comm, broken):
        mpicoll_comm.barrier()

    @{mark}
    def test_skipped(mpicoll_comm):
        mpicoll_comm.rank and pytest.skip("not here")
        mpicoll_comm.barrier()

    @{mark}
    def test_last(mpicoll_comm):
        assert mpicoll_comm.allreduce(5) == 10
"""
# Plugins are named, so that it does not matter whether this checkout is installed.
PYTEST = ("-m", "pytest", "-p", "mpicoll._tools.pytest_plugin", "-p", "no:cacheprovider", "-rA")
ALONE = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
PLUGINS = {
    "pytest_mpi": ("pytest.mark.mpi", "-p", "pytest_mpi", "--with-mpi"),
    "pytest_mpi.plugin": ("pytest.mark.parallel(2)", "-p", "pytest_mpi.plugin"),
}


@pytest.mark.parametrize("plugin", PLUGINS, ids=["pytest-mpi", "mpi-pytest"])
def test_a_failure_on_one_rank(tmp_path, plugin):
    # The two use one name for their packages, so an environment has only one of them.
    is_second = bool(importlib.util.find_spec("pytest_mpi.plugin"))
    if is_second != plugin.endswith("plugin"):
        pytest.skip("the other MPI plugin is installed")
    mark, *options = PLUGINS[plugin]
    jobs.script(tmp_path, TESTS.format(mark=mark), "test_user.py")
    each = 'exec "$@" > "out-${PMI_RANK:-$PMIX_RANK}"'
    command = ["mpiexec", "-n", 2, "sh", "-c", each, "sh", sys.executable, *PYTEST, *options]
    jobs.run(command, cwd=tmp_path, env=ALONE, check=False)
    for rank in range(2):
        output = (tmp_path / f"out-{rank}").read_text()
        results = {
            line.split()[1].partition("::")[2]: line for line in output.splitlines() if "::" in line
        }
        assert "AssertionError: the cause" in results["test_before_a_collective"]
        assert "AssertionError: late" in results["test_after_the_last"]
        assert "AssertionError: in a fixture" in results["test_set_up"]
        assert results["test_next"].startswith("PASSED") and results["test_last"].startswith(
            "PASSED"
        )
        assert "1 skipped" in output
