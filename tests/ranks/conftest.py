"""Fixtures for tests that every rank of one job runs in step.

    mpiexec -n 3 python -m pytest --with-mpi tests/ranks [--transports shm,cyclic] [--keep-going]

Every rank must make the same collective calls, so a test skips on all ranks or on none.
"""

import contextlib
import os
import time
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from mpi4py import MPI

import mpicoll

WORLD = MPI.COMM_WORLD
TIMEOUT = 120.0

# Each rank's node, in the two-level placements that a job of each size pretends to have.
# test_transports.py goes briefly through all the others.
PLACEMENTS = {
    3: {"cyclic": [0, 1, 0]},
    4: {"block": [0, 0, 1, 1], "uneven": [7, 2, 5, 2]},
}.get(WORLD.size, {})


def pytest_generate_tests(metafunc):
    """Tests run on every transport, or on those in a mark: @pytest.mark.transports("shm")."""
    if "transport" not in metafunc.fixturenames:
        return
    names = ["mpi", "shm", *PLACEMENTS]
    if mark := metafunc.definition.get_closest_marker("transports"):
        names = [name for name in names if name in mark.args]
    if chosen := metafunc.config.getoption("--transports"):
        names = [name for name in names if name in chosen.split(",")]
    metafunc.parametrize("transport", names)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Ends the job at the first failure, since the other ranks may be waiting for this one."""
    report = yield
    if report.failed and WORLD.size > 1:
        title = f"FAILED on rank {WORLD.rank} of {WORLD.size}: {report.nodeid} ({report.when})"
        parts = [title, report.longreprtext, *(f"{name}\n{text}" for name, text in report.sections)]
        with item.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            os.write(2, ("\n" + "\n".join(parts) + "\n").encode())
            if not item.config.getoption("--keep-going"):
                time.sleep(1)  # A launcher drops the output that it has not forwarded yet.
                WORLD.Abort(1)
    return report


def connect(transport, labels=None, **options):
    """A new communicator of all ranks. `labels` gives each rank's node."""
    options.setdefault("timeout", TIMEOUT)
    labels = labels or PLACEMENTS.get(transport)
    if labels is None:
        return mpicoll.init(transport=transport, **options)
    with mock.patch("mpicoll._transport.topology.node_labels", lambda mpi_comm: list(labels)):
        return mpicoll.init(**options)


@pytest.fixture(scope="session")
def communicators():
    opened = {}
    yield opened
    for comm in opened.values():
        comm.close()


@pytest.fixture
def comm(transport, communicators):
    """A communicator that tests share, so leave it open and as it was found."""
    if transport not in communicators:
        comm = communicators[transport] = connect(transport)
        if comm.size > 1:
            expected = "shm+mpi" if transport in PLACEMENTS else transport
            assert comm._transport_name == expected, comm._transport_report
    return communicators[transport]


@pytest.fixture
def open_comm():
    """open_comm(transport, labels=None, **options) gives a communicator for this test alone."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(connect(*args, **options))


@pytest.fixture
def new_comm(transport, open_comm):
    """new_comm(**options) is open_comm on each transport in turn."""
    return lambda **options: open_comm(transport, **options)


def wait_for(request):
    # A blocking MPI call would spin, and starve the ranks that it waits for of their cores.
    while not request.Test():
        time.sleep(0.0005)


@pytest.fixture(scope="session")
def meet():
    """meet() is a barrier that owes nothing to mpicoll."""
    return lambda: wait_for(WORLD.Ibarrier())


@pytest.fixture(scope="session")
def gathered(meet):
    """gathered(value) lists every rank's value, without mpicoll."""

    def gather(value):
        meet()
        return WORLD.allgather(value)

    return gather


@pytest.fixture
def shared_path(tmp_path, gathered):
    """An empty folder, the same on all ranks."""
    return Path(gathered(str(tmp_path))[0])


@pytest.fixture(scope="session")
def examples(gathered):
    """examples(strategy, count) lists seeded examples, the same on all ranks.

    @given cannot drive collectives: a rank that fails would replay and shrink on its own, and what
    hypothesis draws depends on the modules that a process has imported.
    """
    drawn = {}

    def draw(strategy, count):
        if (strategy, count) not in drawn:
            found = []

            @settings(max_examples=count)
            @given(strategy)
            def collect(example):
                found.append(example)

            if WORLD.rank == 0:
                collect()
            drawn[strategy, count] = gathered(found)[0]
        return drawn[strategy, count]

    return draw


class Host:
    """Where the tests' arrays live. Another `device` fixture reruns them somewhere else."""

    def holds(self, dtype):
        """Whether arrays of this dtype, in this byte order, can live here."""
        return True

    def put(self, x):
        """A NumPy array's values here, with the same shape and strides."""
        return x

    def get(self, x):
        """The NumPy form of an array, which must live here."""
        return x


@pytest.fixture
def device():
    return Host()
