import numpy as np
import pytest

import mpicoll


def test_a_block_that_succeeds_is_left_alone(comm):
    with comm.guard():
        total = comm.allreduce(comm.rank)
    assert total == sum(range(comm.size))


@pytest.mark.parametrize("calls", [0, 1, 3])
@pytest.mark.parametrize("length", [1, 100_000])
def test_a_failure_is_caught_on_all_ranks(comm, calls, length):
    for culprit in range(comm.size):
        expected = KeyError if comm.rank == culprit else mpicoll.PeerError
        with pytest.raises(expected, match="no such cell") as caught, comm.guard():
            comm.barrier()
            if comm.rank == culprit:
                raise KeyError("no such cell")
            for _ in range(calls):
                comm.allreduce(np.ones(length))
        if comm.rank != culprit:
            assert f"rank {culprit}" in " ".join(str(caught.value).split())
        assert comm.allreduce(1) == comm.size


def test_ranks_that_all_fail_keep_their_own_errors(comm):
    with pytest.raises(OSError, match=f"file {comm.rank}"), comm.guard():
        raise OSError(f"file {comm.rank}")
    assert comm.allreduce(1) == comm.size


def test_an_error_that_all_ranks_share_passes_through(comm):
    if comm.size == 1:
        pytest.skip("one rank cannot disagree")
    with pytest.raises(mpicoll.MismatchError), comm.guard():
        comm.allreduce(np.ones(comm.rank + 1))
    assert comm.allreduce(1) == comm.size


def test_guards_nest(comm):
    expected = ValueError if comm.rank == 0 else mpicoll.PeerError
    with pytest.raises(expected, match="inner"), comm.guard(), comm.guard():
        if comm.rank == 0:
            raise ValueError("inner")
    with comm.guard():
        with pytest.raises(expected, match="handled"), comm.guard():
            if comm.rank == 0:
                raise ValueError("handled")
            comm.barrier()
        assert comm.allreduce(1) == comm.size
