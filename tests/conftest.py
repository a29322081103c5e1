import jobs
import pytest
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
    group.addoption("--transports", help="in tests/ranks, use only these: mpi,shm,block,...")
    group.addoption(
        "--keep-going",
        action="store_true",
        help="in tests/ranks, go on after a failure, which can leave ranks out of step",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "transports(*names): run only on these transports")


def pytest_ignore_collect(collection_path, config):
    """tests/ranks starts MPI, so only the jobs of test_ranks.py collect it."""
    if collection_path.name == "ranks" and not config.getoption("--with-mpi"):
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """pytest-mpi would take a parameter named "mpi" for its mark, and skip the test."""
    for item in items:
        if "mpi" in item.keywords and not item.get_closest_marker("mpi"):
            item.keywords = {word: item.keywords[word] for word in item.keywords if word != "mpi"}


@pytest.fixture
def job(tmp_path):
    """job(ranks, source) runs a program under mpiexec, in a folder of its own."""

    def start(ranks, source, *arguments, **options):
        path = jobs.script(tmp_path, source)
        return jobs.mpiexec(ranks, path, *arguments, cwd=tmp_path, **options)

    return start
