"""Calls in quick succession reuse shared memory, and each must see its own data there."""

import numpy as np
import pytest
from samples import assert_same, sample, samples

pytestmark = pytest.mark.transports("shm")

# A writer tries its other kind of store once in 64 steps, so this many calls use both.
CALLS = 200


def test_short_inputs_in_any_order_of_calls(comm):
    # The ranks of a pair trade inline buffers at every meeting, whether or not the call uses them.
    kinds = [
        lambda x: comm.allreduce(x),
        lambda x: comm.broadcast(x, root=0),
        lambda x: comm.broadcast(x, root=comm.size - 1),
        lambda x: type(comm).allreduce(comm, x),
        lambda x: comm.barrier(),
    ]
    draw = np.random.default_rng(1)
    order = draw.integers(len(kinds), size=10 * CALLS)
    lengths = draw.choice([4, 5, 128, 512, 512, 513], size=len(order))
    inputs = [samples(comm, length, "int64", call) for call, length in enumerate(lengths)]

    results = [kinds[kind](xs[comm.rank].copy()) for kind, xs in zip(order, inputs, strict=True)]

    for call, (kind, xs) in enumerate(zip(order, inputs, strict=True)):
        expected = [sum(xs), xs[0], xs[-1], sum(xs), None][kind]
        assert np.array_equal(results[call], expected), call


@pytest.mark.parametrize("share", [2049, 20_003])
def test_results_written_into_peers_arrays(comm, share):
    length = share * comm.size
    x, room = comm.shared_empty(length, "uint8"), comm.shared_empty(length + 64, "uint8")
    for call in range(CALLS):
        start = (call + comm.rank) % 64
        xs = samples(comm, length, "uint8", call)
        x[:], room[:] = xs[comm.rank], 99
        expected = room.copy()
        expected[start : start + length] = sum(xs)
        comm.allreduce(x, out=room[start : start + length])
        assert_same(room, expected)


def test_long_letters_that_wrap_around_their_ring(comm):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for call in range(CALLS):
        length = 16_384 - 13 * call
        found = comm.sendrecv(sample(length, "uint8", comm.rank, call), right, left)
        assert_same(found, sample(length, "uint8", left, call))
