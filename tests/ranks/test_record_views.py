"""A view of some fields has gaps, which hold the other fields. No call may write to those."""

import numpy as np
import pytest

import mpicoll

RECORD = np.dtype([("x", "f8"), ("y", "i4"), ("z", "f4")])


def records(length, start):
    array = np.zeros(length, RECORD)
    for offset, name in enumerate(RECORD.names):
        array[name] = np.arange(length) + start + offset
    return array


@pytest.mark.parametrize("length", [2, 5000])
@pytest.mark.parametrize("name", ["broadcast", "allgather", "sendrecv"])
def test_out_keeps_its_other_fields(comm, name, length):
    xs = [records(length, 10 * rank) for rank in range(comm.size)]
    expected = {"broadcast": xs[0], "allgather": np.concatenate(xs), "sendrecv": xs[comm.rank - 1]}
    whole = records(len(expected[name]), -1000)
    hidden = whole["y"].copy()
    ring = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    peers = ring if name == "sendrecv" else ()
    getattr(comm, name)(xs[comm.rank][["x", "z"]], *peers, out=whole[["x", "z"]])
    assert (whole["y"] == hidden).all()
    assert (whole[["x", "z"]] == expected[name][["x", "z"]]).all()


def test_a_halo_keeps_its_other_fields(comm):
    layout = mpicoll.Layout(comm.size, comm.size)
    for _ in range(2):
        block = records(3, 10 * comm.rank)
        comm.exchange_halo(block[["x", "z"]], layout, periodic=True)
        assert (block["y"] == records(3, 10 * comm.rank)["y"]).all()
        assert block["x"][0] == 10 * ((comm.rank - 1) % comm.size) + 1
