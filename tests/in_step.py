"""Hooks and fixtures for the tests that every rank of one job runs in step.

`rank_items` starts such jobs. So does: mpiexec -n 3 python -m pytest --with-mpi tests/ranks

Every rank must make the same collective calls, so a test skips on all ranks or on none.
"""

import contextlib
import itertools
import json
import os
import signal
import socket
import time
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from mpi4py import MPI
from samples import Host

import mpicoll
from mpicoll._runtime import placement

WORLD = MPI.COMM_WORLD
TIMEOUT = 120.0

# Each rank's node, in the placements that a job of each size pretends to have, and perhaps its NUMA
# domain. test_transports.py goes briefly through all the others of up to 4 ranks.
PLACEMENTS = {
    3: {"cyclic": [0, 1, 0]},
    4: {"block": [0, 0, 1, 1], "uneven": [7, 2, 5, 2]},
    6: {"block": [0, 0, 1, 1, 2, 2], "uneven": [0, 1, 2, 3, 1, 4], "domains": [0] * 6},
    17: {
        "block": [rank // 5 for rank in range(17)],
        "cyclic": [rank % 7 for rank in range(17)],
        "domains": [0] * 17,
    },
}.get(WORLD.size, {})
DOMAINS = {"domains": [rank % 3 for rank in range(WORLD.size)]}
if WORLD.size == 17:
    DOMAINS["block"] = [rank % 2 for rank in range(17)]

_fresh = itertools.count(1000)


def pytest_collection_modifyitems(config, items):
    def fits(item):
        least = (mark := item.get_closest_marker("mpi")) and mark.kwargs.get("min_size")
        return WORLD.size >= (least or 1) and (
            WORLD.size <= 4 or item.get_closest_marker("any_size")
        )

    items[:] = filter(fits, items)


def pytest_runtestloop(session):
    if listing := session.config.getoption("--list-for"):
        assert not session.testsfailed, "some tests could not be collected"
        tests = [
            (_case(item), item.nodeid, ["slow"] * bool(item.get_closest_marker("slow")))
            for item in session.items
        ]
        Path(listing.partition(":")[2]).write_text(json.dumps(tests))
        pytest.exit("listed", 0)
    if not (address := session.config.getoption("--serve")):
        return None
    items = {item.nodeid: item for item in session.items}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        with connection.makefile("rw") as orders:
            for line in orders:
                item = items[line.rstrip("\n")]
                item.stash[_REPORT] = {"rank": WORLD.rank, "outcome": "passed"}
                item.stash[_ORDERS] = orders
                # With the session as the next item, only its own fixtures are kept.
                item.ihook.pytest_runtest_protocol(item=item, nextitem=session)
                print(json.dumps(item.stash[_REPORT]), file=orders, flush=True)
    return True


def _case(item):
    """What the variants of a test have in common. Uneven nodes find most faults, and always run."""
    spec = getattr(item, "callspec", None)
    words = spec.id.split("-") if spec else []
    for name in ("transport", "forced") if spec else ():
        if (placed := spec.params.get(name)) in words and placed != "uneven":
            words.remove(placed)
    return f"{item.parent.nodeid}::{item.originalname}[{'-'.join(words)}]"


_REPORT, _ORDERS = pytest.StashKey(), pytest.StashKey()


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
    if report.skipped and _REPORT in item.stash:
        item.stash[_REPORT].update(outcome="skipped", text=report.longrepr[2])
    if not report.failed:
        return report
    text = "\n".join([report.longreprtext, *(f"{name}\n{text}" for name, text in report.sections)])
    if _ORDERS in item.stash:
        item.stash[_REPORT].update(outcome="failed", text=text)
        print(json.dumps(item.stash[_REPORT]), file=item.stash[_ORDERS], flush=True)
        time.sleep(60)  # It is killed once the others have had their say.
    if WORLD.size > 1:
        title = f"FAILED on rank {WORLD.rank} of {WORLD.size}: {report.nodeid} ({report.when})"
        with item.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            os.write(2, f"\n{title}\n{text}\n".encode())
            time.sleep(1)  # A launcher drops the output that it has not forwarded yet.
            WORLD.Abort(1)
    return report


def connect(transport, labels=None, fresh=False, **options):
    """A new communicator of all ranks. `labels` gives each rank's node.

    A `fresh` one shares no memory, plans or tuning with any other.
    """
    options.setdefault("timeout", TIMEOUT)
    labels = labels or PLACEMENTS.get(transport)
    domains = [next(_fresh)] * WORLD.size if fresh else DOMAINS.get(transport)
    with contextlib.ExitStack() as stack:
        for name, pretended in ("node_labels", labels), ("domain_labels", domains):
            if pretended:
                stack.enter_context(mock.patch.object(placement, name, return_value=pretended))
        return mpicoll.init(transport="auto" if transport in PLACEMENTS else transport, **options)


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
            expected = "mpi" if transport == "mpi" else "shm" + "+mpi" * (comm.node_count > 1)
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
def frozen(gathered):
    """Within `with frozen(rank):` no thread of that rank runs."""
    pids = gathered(os.getpid())

    @contextlib.contextmanager
    def freeze(rank):
        os.kill(pids[rank], signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pids[rank], signal.SIGCONT)

    return freeze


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


@pytest.fixture
def device():
    return Host()
