"""Dicts and functions on device arrays, and the calls that take only host arrays."""

import numpy as np
import pytest
from calls import blamed, refused

import mpicoll

cupy = pytest.importorskip("cupy")


def test_dicts_in_messages_scatters_and_scans(comm):
    right, left, own = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, np.arange(comm.size)
    x = {"device": cupy.asarray(own + comm.rank), "host": own + comm.rank}
    for found, expected in [
        (comm.sendrecv(x, right, left), own + left),
        (comm.scatter(None if comm.rank else x), [comm.rank]),
        (comm.start.scan(x, "max").wait(), own + comm.rank),
        (comm.allreduce(x, lambda a, b: b), own + comm.size - 1),
    ]:
        assert found["device"].get().tolist() == found["host"].tolist() == list(expected)


def test_irregular_calls_say_that_they_need_host_arrays(comm):
    x = np.zeros(2) if comm.rank else cupy.zeros(2)
    ghosts = comm.ghosts(2, np.arange(2 * comm.size))
    for call in (lambda x: comm.route(x, [0, 0])), comm.sort, ghosts.forward:
        with blamed(comm, 0, TypeError, match="on a GPU"):
            call(x)
    with refused(comm, TypeError, match="on a GPU"):
        comm.halo(mpicoll.Layout(2 * comm.size, comm.size)).forward(cupy.zeros(4))
