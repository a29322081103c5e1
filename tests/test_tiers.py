"""Wide nodes reduce in tiers, which takes more ranks than the other tests have."""

import json

import jobs
import pytest

TIERS = """
    import json, sys
    import numpy as np

    sys.path.insert(0, sys.argv[1])
    from in_step import connect
    from mpicoll._algorithms import select

    select.WIDEST_TIER = 2
    comm = connect("auto", [0, 1, 0, 0, 1, 0])
    sent = lambda: np.array([comm._state.endpoint.packets(peer)[0] for peer in range(comm.size)])
    before = sent()
    for length in 3, 4099, 70_001:
        xs = np.random.default_rng(length).integers(-99, 99, (comm.size, length * 4)) * 1.0
        x = xs[comm.rank]
        assert np.array_equal(comm.allreduce(x, "max"), xs.max(axis=0))
        assert np.allclose(comm.allreduce(own := x.copy(), "mean", out=own), xs.mean(axis=0))
    peers = np.flatnonzero(sent() - before).tolist()
    for root in range(comm.size):
        total = comm.reduce(x, root=root)
        assert np.array_equal(total, xs.sum(axis=0) if comm.rank == root else None)
    if comm.rank == 0:
        print(json.dumps(peers))
"""


@pytest.mark.slow
def test_tiers_give_numpys_answer(job):
    # Its partner in each tier is 2 and 3, and on the other node 1. It skips rank 5 of its own node.
    assert json.loads(job(6, TIERS, jobs.ROOT / "tests", timeout=200).stdout) == [1, 2, 3]
