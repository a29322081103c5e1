import argparse
import types

import jobs
import pytest
import rank_items
from hypothesis import HealthCheck, settings

# The same examples on every run, however busy the machine is.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("calls", "samples")


def pytest_addoption(parser):
    group = parser.getgroup("mpicoll")
    group.addoption("--all", action="store_true", help="the slow tests and all job sizes too")
    group.addoption("--ranks", help="run all of tests/ranks on jobs of these sizes, as in 2,3")
    group.addoption("--turns", type=int, help="with --ranks, this one of each test's transports")
    group.addoption("--transports", help="in tests/ranks, use only these: mpi,shm,block,...")
    group.addoption("--serve", help=argparse.SUPPRESS)
    group.addoption("--list-for", help=argparse.SUPPRESS)


def pytest_configure(config):
    for line in (
        "transports(*names): run only on these transports",
        "any_size: run on jobs of more than 4 ranks too",
        "slow: run only with --all",
    ):
        config.addinivalue_line("markers", line)
    if config.getoption("--with-mpi"):
        if listing := config.getoption("--list-for"):
            from mpi4py import MPI

            MPI.COMM_WORLD = types.SimpleNamespace(rank=0, size=int(listing.partition(":")[0]))
        config.pluginmanager.import_plugin("in_step")


def pytest_ignore_collect(collection_path, config):
    """Only the jobs of test_gpu.py collect these."""
    if collection_path.parts[-2:] == ("ranks", "gpu") and not config.getoption("--with-mpi"):
        return True
    return None


def pytest_pycollect_makemodule(module_path, parent):
    """The modules in tests/ranks start MPI, so only jobs import them."""
    if module_path.parent.name == "ranks" and not parent.config.getoption("--with-mpi"):
        return rank_items.RankFile.from_parent(parent, path=module_path)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    if getattr(nextitem, "size", None) != getattr(item, "size", None):
        rank_items.Job.end()
    return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    rank_items.listing_of(node.workerinput["testrunuid"]).unlink(missing_ok=True)


def pytest_unconfigure():
    rank_items.Job.end(kill=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        # pytest-mpi would take a parameter named "mpi" for its mark, and skip the test.
        if "mpi" in item.keywords and not item.get_closest_marker("mpi"):
            item.keywords = {word: item.keywords[word] for word in item.keywords if word != "mpi"}
    items.sort(key=lambda item: getattr(item, "size", 0))  # So that each job starts once.
    if not (config.getoption("--all") or config.getoption("--with-mpi")):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture
def job(tmp_path):
    """job(ranks, source) runs a program under mpiexec, in a folder of its own."""

    def start(ranks, source, *arguments, **options):
        path = jobs.script(tmp_path, source)
        return jobs.mpiexec(ranks, path, *arguments, cwd=tmp_path, **options)

    return start
