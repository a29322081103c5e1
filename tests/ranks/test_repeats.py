"""A repeated redistribution or halo exchange follows a kept route, with the same results."""

import numpy as np
import pytest
from calls import blamed, refused
from samples import RECORD, Placed, assert_same, sample

import mpicoll

pytestmark = pytest.mark.transports("shm")
SHAPE = (13, 11)


def slabs(comm):
    return mpicoll.Layout(SHAPE, (comm.size, 1)), mpicoll.Layout(SHAPE, (1, comm.size))


def test_other_arrays_and_other_strides(comm, device):
    rows, columns = slabs(comm)
    for seed, layout in enumerate(["plain", "plain", "fortran", "reversed", "swapped"] * 2):
        whole, layout = sample(SHAPE, seed=seed), "plain" if comm.rank else layout
        x = Placed(whole[rows.slices(comm.rank)], layout, device).array
        expected = whole[columns.slices(comm.rank)]
        out = Placed(np.zeros_like(expected), layout, device)
        assert_same(comm.redistribute(x, rows, columns), expected)
        assert_same(comm.redistribute(x, rows, columns, out=out.array), expected)
        out.assert_surroundings_untouched()


@pytest.mark.mpi(min_size=2)
def test_kept_routes_are_still_checked(comm):
    rows, columns = slabs(comm)
    x, out = np.ones(rows.local_shape(comm.rank)), np.zeros(columns.local_shape(comm.rank))
    for each in (x, x.astype("int64"), x):
        comm.redistribute(each, rows, columns)
    with refused(comm, mpicoll.MismatchError):
        comm.redistribute(x if comm.rank else x.astype("int64"), rows, columns)
    comm.redistribute(0 * x, rows, columns, out=out)
    out.flags.writeable = comm.rank != 0
    with blamed(comm, 0):
        comm.redistribute(x, rows, columns, out=out)
    assert not out.any()


@pytest.mark.parametrize("fields", [list(RECORD.names), ["id", "when"]], ids=["all", "some"])
def test_halos_of_records(comm, fields):
    rows, _ = slabs(comm)
    own = rows.slices(comm.rank)[0]
    around = np.ix_(np.arange(own.start - 1, own.stop + 1) % 13, np.arange(-1, 12) % 11)
    for seed in range(3):
        right = sample(SHAPE, RECORD, seed=seed)[around]
        block = sample(right.shape, RECORD, rank=1 + comm.rank)
        block[1:-1, 1:-1] = right[1:-1, 1:-1]
        expected = block.copy()
        expected[fields] = right[fields]
        comm.exchange_halo(block[fields], rows, periodic=True)
        assert_same(block, expected)
