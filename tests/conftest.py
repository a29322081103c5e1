import jobs
import pytest
from hypothesis import HealthCheck, settings

# Ranks must draw the same examples, and a time limit per example would differ among them.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """tests/ranks starts MPI, so only the jobs of test_ranks.py collect it."""
    if collection_path.name == "ranks" and not config.getoption("--with-mpi"):
        return True
    return None


@pytest.fixture
def job(tmp_path):
    """job(ranks, source) runs a program under mpiexec, in a folder of its own."""

    def start(ranks, source, *arguments, **options):
        path = jobs.script(tmp_path, source)
        return jobs.mpiexec(ranks, path, *arguments, cwd=tmp_path, **options)

    return start
