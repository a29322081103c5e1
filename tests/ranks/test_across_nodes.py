"""The lane across nodes, against the general path and mixed with it."""

import numpy as np
import pytest
from mpi4py import MPI
from samples import assert_same

import mpicoll

SIZE = MPI.COMM_WORLD.size
LABELS = {
    "apart": list(range(SIZE)),
    "cyclic": [rank % 2 for rank in range(SIZE)],
    "all but one": [0] * (SIZE - 1) + [1],
}

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.fixture(params=LABELS)
def spread(request, open_comm):
    return open_comm("auto", labels=LABELS[request.param])


def noise(rank, length):
    return np.random.default_rng([rank, length]).normal(size=length)


def test_every_path_gives_the_same_bits(spread):
    for length in (0, 1, 512, 513, 5001, 140_001, 1_100_003):
        x = noise(spread.rank, length)
        general = spread.start.allreduce(x, "mean").wait()
        serial = np.mean([noise(rank, length) for rank in range(SIZE)], axis=0)
        np.testing.assert_allclose(general, serial, rtol=0, atol=1e-14)
        before = spread._gate.lane.completed
        assert_same(spread.allreduce(x, "mean"), general)
        assert length > 512 or spread._gate.lane.completed == before + 1
        for odd in (0, SIZE - 1):
            mine = x.astype(">f8") if spread.rank == odd else x
            assert_same(spread.allreduce(mine, "mean"), general)
        assert_same(spread.allreduce(x, "mean", out=x), general)


@pytest.mark.parametrize("length", [3, 3000])
def test_dicts_and_scalars(spread, length):
    rank, ranks = spread.rank, range(SIZE)
    total = spread.allreduce({"a": np.arange(length) + rank, "b": np.float32(rank), "c": rank})
    assert_same(total["a"], sum(np.arange(length) + other for other in ranks))
    assert total["b"] == total["c"] == sum(ranks)
    assert spread.allreduce(0.5 if rank else 1) == 0.5 * SIZE + 0.5
    with pytest.raises(OverflowError):
        spread.allreduce(2**62)


def test_disagreement_leaves_out_alone(spread):
    last = spread.rank == SIZE - 1
    for length in (4, 40_000):
        out = np.full(length + last, -1.0)
        with pytest.raises(mpicoll.MismatchError, match="shape"):
            spread.allreduce(np.ones(length + last), out=out)
        assert (out == -1).all()
    with pytest.raises(mpicoll.MismatchError, match="call"):
        spread.allgather({str(key): np.ones(1) for key in range(300)}) if last else spread.barrier()
    assert spread.allreduce(1) == SIZE


def test_a_rank_on_another_node_that_stays_away_is_named(spread, meet):
    spread.timeout = 0.5
    if spread.rank != SIZE - 1:
        with pytest.raises(mpicoll.CommTimeout) as caught:
            spread.allreduce(np.ones(2))
        assert caught.value.missing == [SIZE - 1]
    meet()


@pytest.mark.parametrize("shape", [(0, 2), (1,), (8,), (9,), (3, 171), (8192,), (8193,)])
def test_broadcast_and_allgather(spread, shape):
    xs = [noise(rank, np.prod(shape)).reshape(shape) for rank in range(SIZE)]
    mine = xs[spread.rank]
    for root in (0, SIZE - 1):
        out = np.empty(shape) if spread.rank % 2 else None
        assert_same(spread.broadcast(mine if spread.rank == root else None, root=root), xs[root])
        assert_same(spread.broadcast(mine, root=root, out=out), xs[root])
    assert_same(spread.allgather(mine), np.concatenate(xs))
    uneven = [x[:rank] for rank, x in enumerate(xs)]
    assert_same(spread.allgather(uneven[spread.rank]), np.concatenate(uneven))


def test_a_wrong_out_for_a_broadcast_stops_all_ranks(spread):
    last = spread.rank == SIZE - 1
    out = np.zeros(4 + last)
    with pytest.raises(ValueError if last else mpicoll.PeerError, match="shape"):
        spread.broadcast(np.ones(4), out=out)
    assert not out.any()
    assert_same(spread.broadcast(np.array(spread.rank + 7, "i2")), np.array(7, "i2"))
