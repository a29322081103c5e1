"""Dicts and functions on device arrays, and the calls that take only host arrays."""

import numpy as np
import pytest
from calls import blamed, refused

import mpicoll

cupy = pytest.importorskip("cupy")


def test_dicts_in_messages_scatters_and_scans(comm):
    right, left, own = (
        (comm.rank + 1) % comm.size,
        (comm.rank - 1) % comm.size,
        np.arange(comm.size),
    )
    x = {"device": cupy.asarray(own + comm.rank), "host": own + comm.rank}
    for found, expected in [
        (comm.sendrecv(x, right, left), own + left),
        (comm.scatter(None if comm.rank else x), [comm.rank]),
        (comm.start.scan(x, "max").wait(), own + comm.rank),
        (comm.allreduce(x, lambda a, b: b), own + comm.size - 1),
    ]:
        assert found["device"].get().tolist() == found["host"].tolist() == list(expected)


def test_sort_says_that_it_needs_host_arrays(comm):
    with blamed(comm, 0, TypeError, match="on a GPU"):
        comm.sort(np.zeros(2) if comm.rank else cupy.zeros(2))


@pytest.mark.mpi(min_size=2)
def test_ranks_must_route_on_the_same_side(comm):
    with refused(comm, mpicoll.MismatchError, match="device"):
        comm.route(np.zeros(2) if comm.rank else cupy.zeros(2), [0, 0])
