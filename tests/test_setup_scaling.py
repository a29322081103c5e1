"""What init, split, share and sort cost a rank as the job grows. See docs/scaling.md."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from mpicoll._calls import agreements, sorting

PICKLES = """
    import json, pickle
    import numpy as np
    from mpi4py import MPI

    loaded, loads = [], pickle.loads
    pickle.loads = lambda data: loaded.append(len(data)) or loads(data)
    MPI.pickle.__init__(pickle.dumps, pickle.loads)

    import mpicoll
    from mpicoll._diagnosis import stalls
    from mpicoll._runtime import placement

    rank, size, counts = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, {}
    placement.node_labels = lambda comm: [r // 4 for r in range(size)]
    stalls.Watcher.check = lambda *_: None  # Slow peers cause no messages.

    def counted(name, call):
        loaded.clear()
        result = call()
        counts[name] = len(loaded)
        return result

    comm = counted("init", mpicoll.init)
    assert counted("split", lambda: comm.split(rank % 2, -rank)).rank == (size - 1 - rank) // 2
    world = counted("wrap", lambda: mpicoll.wrap(MPI.COMM_WORLD))
    assert counted("Dup", world.Dup).allreduce(1) == size
    assert counted("share", lambda: comm.share(np.arange(3) + rank, root=5)).tolist() == [5, 6, 7]
    assert counted("sort", lambda: comm.sort(np.array([-rank]))) == rank + 1 - size
    piece = np.full(1, rank, np.int8) if rank % 3 else np.array([])
    whole = counted("empty pieces", lambda: comm.allgather(piece))
    assert whole.dtype == np.int8 and whole.tolist() == [r for r in range(size) if r % 3]
    comm.print(json.dumps(comm.allreduce(counts, "max")))
"""


@pytest.mark.parametrize("ranks", [8, pytest.param(17, marks=pytest.mark.slow)])
def test_a_rank_loads_no_pickle_for_each_rank(job, ranks):
    found = json.loads(job(ranks, PICKLES, timeout=250).stdout)
    # Few ranks load the one other kind of piece. Among more, the root of a binomial tree hears from
    # log2(ranks), and the two kinds are broadcast.
    assert found.pop("empty pieces") == (1 if ranks <= 16 else (ranks - 1).bit_length() + 3)
    assert found == {"init": 1, "split": 0, "wrap": 0, "Dup": 0, "share": 2, "sort": 0}


def lines_run(call):
    lines = []

    def trace(frame, event, _):
        lines.append(event)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return call(), len(lines)
    finally:
        sys.settrace(before)


def test_a_split_runs_no_python_for_each_rank():
    lines = {}
    for size in 9, 128, 12_800:
        keys = [(-1) ** r * 256 ** (r % 11) * (r % 7) for r in range(size)]
        offers = [(r, 2**64 - 1, 2**63 + (r == 4)) for r in range(size)]
        colors = [("a", 256, None)[r % 3] for r in range(size)]
        records = b"".join(map(agreements._split_record, colors, keys, offers))
        for rank in 0, 1:
            found, lines[size] = lines_run(lambda: agreements.group_of(records, rank))  # noqa: B023
            assert found == (sorted(range(rank, size, 3), key=keys.__getitem__), rank == 0)
        assert agreements.group_of(records, 2)[0] == []
        assert agreements.board_of(records, 7) == (7, 2**64 - 1)
    assert lines[128] == lines[12_800]


class Threads:
    """A stand-in for a communicator, whose ranks are threads. It notes what they gather."""

    def __init__(self, size):
        self.gathered, self._given = [], [None] * size
        self._barrier = threading.Barrier(size, self._collect, timeout=60)

    def _collect(self):
        self._all = list(self._given)
        if np.ndim(self._all[0]) == 1:
            self._joined = np.concatenate(self._all)
        else:
            self._joined = sum(self._all)

    def calls(self, rank):
        def meet(x):
            self._given[rank] = x
            self._barrier.wait()
            return self._joined

        def allgather(x):
            joined = meet(x)
            rank or self.gathered.append(len(joined))
            return joined

        def scan(x, exclusive):
            return meet(x).reshape(len(self._given), -1)[:rank].sum(axis=0)

        return SimpleNamespace(allreduce=meet, allgather=allgather, scan=scan)


ORDERS = {
    "random": lambda random, n: random.random(n),
    "sorted": lambda random, n: np.arange(n),
    "reversed": lambda random, n: -np.arange(n),
    "few values": lambda random, n: random.integers(5, size=n),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("size", "rows", "rounds"),
    [(2, 100_000, 7), (64, 1000, 10), pytest.param(512, 1000, 20, marks=pytest.mark.slow)],
)
def test_sort_gathers_about_one_key_for_each_rank_in_a_round(order, size, rows, rounds):
    random, threads = np.random.default_rng(1), Threads(size)
    whole = ORDERS[order](random, size * rows + 1)
    edges = np.sort(random.integers(len(whole), size=size - 1))

    def search(rank, keys):
        turn = SimpleNamespace(comm=threads.calls(rank), rank=rank, size=size)
        return sorting._cuts(turn, np.sort(keys))

    with ThreadPoolExecutor(size) as pool:
        cuts = np.array(list(pool.map(search, range(size), np.split(whole, edges))))

    holders = edges.searchsorted(np.argsort(whole, kind="stable"), "right")
    sent = [np.bincount(piece, minlength=size) for piece in np.array_split(holders, size)]
    assert np.array_equal(cuts.T, np.cumsum(sent, axis=0)[:-1])
    print(threads.gathered)
    assert max(threads.gathered) < 1.25 * max(size, 256) and len(threads.gathered) <= rounds
