"""What the irregular calls cost a rank does not grow with the job. See docs/scaling.md."""

import json

import pytest

# A ring, on which each rank trades 100 of its 20,000 rows with each of its two neighbours.
RING = """
    import json, tracemalloc
    import numpy as np
    import mpicoll

    comm = mpicoll.init(transport="mpi", timeout=250)
    n, rank, size = 20_000, comm.rank, comm.size
    sides = [(rank - 1) % size, (rank + 1) % size]

    def packets(call):
        sent = lambda: np.array([comm._state.endpoint.packets(peer)[0] for peer in range(size)])
        before = sent()
        call()
        return sent() - before

    def peak(call):
        tracemalloc.start()
        kept = call()
        bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return kept, bytes

    ids = lambda rank: 2**62 + np.arange(n) * 2**20 + rank
    wanted = np.concatenate([ids(side)[:200:2] for side in sides])
    ghosts, ghost_bytes = peak(lambda: comm.ghosts(ids(rank), wanted))
    x, dest = ids(rank), np.append(np.repeat(sides, 100), np.full(n - 200, rank))
    assert np.array_equal(ghosts.forward(x), wanted)
    keys, sort_bytes = peak(lambda: comm.sort(x))
    assert len(keys) == n

    layout = mpicoll.Layout((4 * size, 4), (size, 1))
    halo, agreement = comm.halo(layout, periodic=True), packets(comm.barrier)
    counts = {
        "forward": packets(lambda: ghosts.forward(x)),
        "reverse": packets(lambda: ghosts.reverse(wanted, x)),
        "halo": packets(lambda: halo.forward(np.zeros((6, 6)))),
        "route": packets(lambda: comm.route(x, dest)) - agreement,
    }
    for name, count in counts.items():
        assert np.array_equal(count, np.isin(np.arange(size), sides)), (name, count)
    found = {"agreement": int(agreement.sum()), "ghosts": ghost_bytes / n, "sort": sort_bytes / n}
    comm.print(json.dumps(comm.allreduce(found, "max")))
"""


@pytest.mark.parametrize("ranks", [8, pytest.param(32, marks=pytest.mark.slow)])
def test_messages_and_memory_of_a_rank(job, ranks):
    found = json.loads(job(ranks, RING, timeout=280).stdout)
    print(found)
    assert found["agreement"] == ranks.bit_length() - 1
    # Bytes for each of the rank's own rows. A table of all ids would alone take 8 for each rank.
    assert found["ghosts"] < 60 and found["sort"] < 80
