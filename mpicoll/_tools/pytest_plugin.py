"""The fixture ``mpicoll_comm``. pytest loads this module wherever mpicoll is installed."""

from collections.abc import Generator, Iterator

import pytest

import mpicoll
from mpicoll._base import rank_sets
from mpicoll._diagnosis import reports
from mpicoll.errors import _summary

reports.keep_stderr()  # pytest loads its plugins before it begins to capture.


class _Test:
    """One test's communicator, and the one on which its ranks compare their outcomes."""

    def __init__(self, world: mpicoll.Communicator) -> None:
        self._world = world
        comm = world.split(0)
        assert comm is not None
        self.comm = comm
        self._concluded = False

    def conclude(self, error: BaseException | None) -> None:
        """Collective. Raises unless this rank has the cause itself, or there is none."""
        if self._concluded:
            return
        self._concluded = True
        # Whoever waits for this rank hears of the error, and so comes here too.
        self.comm.__exit__(None, error, None)
        skipped = isinstance(error, pytest.skip.Exception)
        secondhand = isinstance(error, mpicoll.PeerError)
        own = None if error is None else (secondhand, skipped, _summary(error))
        told = {rank: note for rank, note in enumerate(self._world.allgather_object(own)) if note}
        if not told or (own and own[:2] == min(note[:2] for note in told.values())):
            return
        first = min(told, key=lambda rank: told[rank][:2])
        alike = [rank for rank, note in told.items() if note == told[first]]
        _, skipped, text = told[first]
        if skipped:
            pytest.skip(f"on {rank_sets.spell(alike)}: {text}")
        pytest.fail(f"the test failed on {rank_sets.spell(alike)}: {text}", pytrace=False)


_WORLD = pytest.StashKey[mpicoll.Communicator]()
_TEST = pytest.StashKey[_Test]()


@pytest.fixture
def mpicoll_comm(request: pytest.FixtureRequest) -> Iterator[mpicoll.Communicator]:
    """A new communicator of all ranks. A test that fails on one of them fails on all."""
    stash = request.config.stash
    if _WORLD not in stash:
        from mpi4py import MPI  # The other plugins, and the tests, expect mpi4py to own MPI.

        stash[_WORLD] = mpicoll.init(MPI.COMM_WORLD)
    test = request.node.stash[_TEST] = _Test(stash[_WORLD])
    yield test.comm
    test.conclude(None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    return (yield from _concluding(item, always=False))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    return (yield from _concluding(item, always=True))


def _concluding(item: pytest.Item, always: bool) -> Generator[None, None, None]:
    __tracebackhide__ = True
    try:
        yield
    except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
        if _TEST in item.stash:
            item.stash[_TEST].conclude(error)
        raise
    if always and _TEST in item.stash:
        item.stash[_TEST].conclude(None)
