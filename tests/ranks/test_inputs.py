"""What counts as an input and as `out`, and the options that shape a result."""

import array
import itertools

import numpy as np
import pytest
import serial
from calls import INTO, Style, blamed, check, noted, refused
from samples import RECORD, assert_same, sample, samples
from serial import COLLECTIVES, REDUCTIONS

pytestmark = pytest.mark.transports("mpi", "shm", "cyclic")


class OffersDlpack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize("wrap", [OffersDlpack, memoryview])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_dlpack_and_buffers_as_input_and_out(comm, name, wrap):
    xs = [x[:, ::2] for x in samples(comm, (5, 6), "int32")]
    expected = getattr(serial, name)(xs, comm.rank)
    out = None if expected is None else np.zeros_like(expected)
    result = getattr(comm, name)(wrap(xs[comm.rank]))
    getattr(comm, name)(xs[comm.rank], out=None if out is None else wrap(out))
    if expected is not None:
        assert_same(np.asarray(result), expected)
        assert_same(out, expected)


def test_buffers_of_the_standard_library(comm):
    numbers = array.array("d", [1.5, comm.rank])
    assert comm.allreduce(numbers, out=numbers) is numbers
    assert numbers.tolist() == [1.5 * comm.size, sum(range(comm.size))]
    for kind in (bytes, bytearray):
        joined = comm.allgather(kind([comm.rank] * comm.rank))
        assert bytes(joined) == b"".join(bytes([rank] * rank) for rank in range(comm.size))


def test_subclasses_and_repeated_elements(comm):
    xs = [np.broadcast_to(x, (3, 4)) for x in samples(comm, 4)]
    assert_same(comm.allreduce(xs[comm.rank]), serial.reduced(xs))
    assert_same(comm.allgather(xs[comm.rank].view(Subclass)), np.concatenate(xs))


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_read_only_memmap_is_an_input_but_no_out(comm, name, tmp_path):
    xs = samples(comm, (comm.size, 3))
    np.save(tmp_path / "x.npy", xs[comm.rank])
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    expected = getattr(serial, name)(xs, comm.rank)
    result = getattr(comm, name)(x)
    if expected is not None:
        assert_same(result, expected)

    out = None if expected is None else np.zeros_like(expected)
    if comm.rank == 0:
        np.save(tmp_path / "out.npy", out)
        out = np.load(tmp_path / "out.npy", mmap_mode="r")
    with blamed(comm, 0):
        getattr(comm, name)(x, out=out)
    assert out is None or not out.any()


@pytest.mark.parametrize("length", [8, 200_000])
def test_out_may_overlap_the_input_in_any_way(comm, length):
    blocks = samples(comm, length + 1)
    for read, write in [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:]), (np.s_[:], np.s_[::-1])]:
        for name in ("allreduce", "scan", "broadcast"):
            block = blocks[comm.rank].copy()
            getattr(comm, name)(block[read], out=block[write])
            with noted(name, read, write):
                xs = [each[read] for each in blocks]
                assert_same(block[write], getattr(serial, name)(xs, comm.rank))


@pytest.mark.parametrize("length", [3, 100_001])
def test_a_piece_may_lie_within_the_whole(comm, length):
    xs = samples(comm, (comm.size, length))
    for rows in (range(comm.size), [0] * comm.size):
        row = rows[comm.rank]
        whole = xs[comm.rank].copy()
        comm.allgather(whole[row : row + 1], out=whole)
        assert_same(whole, np.stack([x[each] for x, each in zip(xs, rows, strict=True)]))
        for name in ("reduce_scatter", "scatter"):
            whole = xs[comm.rank].copy()
            piece = getattr(comm, name)(whole, out=whole[row : row + 1])
            assert_same(piece, getattr(serial, name)(xs, comm.rank))


def test_results_outlive_later_calls(comm):
    rounds = [samples(comm, length, seed=seed) for seed, length in enumerate([4, 4, 4, 9000, 9000])]
    results = [(comm.allreduce(xs[comm.rank]), comm.broadcast(xs[comm.rank])) for xs in rounds]
    for xs, (total, first) in zip(rounds, results, strict=True):
        assert_same(total, serial.reduced(xs))
        assert_same(first, xs[0])


def test_only_the_root_decides_what_is_broadcast(comm):
    xs = samples(comm, (2, 3))
    mine = xs[comm.rank].copy()
    assert_same(comm.broadcast(mine), xs[0])
    assert_same(mine, xs[comm.rank])
    assert comm.broadcast(mine, out=mine) is mine
    assert_same(mine, xs[0])


@pytest.mark.parametrize("name", ["reduce", "gather"])
def test_out_is_left_alone_away_from_the_root(comm, name):
    xs = samples(comm, 3)
    expected = getattr(serial, name)(xs, 0)
    out = np.zeros_like(expected)
    result = getattr(comm, name)(xs[comm.rank], out=out)
    assert result is (None if comm.rank else out)
    assert_same(out, expected * (comm.rank == 0))


@pytest.mark.parametrize("axis", [0, 1])
def test_gather_undoes_scatter(comm, axis):
    whole = sample((7, 10))
    piece = comm.scatter(whole if comm.rank == 0 else None, axis=axis)
    assert_same(piece, np.array_split(whole, comm.size, axis)[comm.rank])
    restored = comm.gather(piece, axis=axis)
    if comm.rank == 0:
        assert_same(restored, whole)


def test_uneven_records_gather_whole_but_have_no_sum(comm):
    xs = samples(comm, lambda rank: 2 * rank + 1, RECORD)
    joined = comm.allgather(xs[comm.rank])
    assert joined.dtype == RECORD
    assert_same(joined, serial.allgather(xs, comm.rank))
    with refused(comm):
        comm.allreduce(xs[comm.rank][:1])


@pytest.mark.parametrize("length", [12, 24_000])
@pytest.mark.parametrize("name", [*serial.MOVES, "sendrecv"])
def test_some_fields_of_records_as_out_leave_the_others_alone(comm, name, length):
    fields = ["id", "when"]
    xs = [x[fields] for x in samples(comm, length, RECORD)]
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    peers = (right, left) if name == "sendrecv" else ()
    expected = xs[left] if peers else getattr(serial, name)(xs, comm.rank)
    records = sample(0 if expected is None else len(expected), RECORD, seed=1)
    before = records.copy()
    getattr(comm, name)(xs[comm.rank], *peers, out=records[fields])
    if expected is not None:
        before[fields] = expected
    assert_same(records, before)


def test_a_dtype_with_a_long_description_travels(comm):
    wide = np.dtype([(f"column number {index}", "f4") for index in range(300)])
    xs = samples(comm, 2, wide)
    assert_same(comm.broadcast(xs[0] if comm.rank == 0 else None), xs[0])


@pytest.mark.parametrize("name", ["allgather", "gather", "alltoall"])
def test_empty_pieces_adopt_the_others_dtype(comm, name):
    for holder in {0, comm.size - 1}:
        xs = samples(comm, lambda rank, holder=holder: 5 * (rank == holder), "int16")
        result = getattr(comm, name)(xs[holder] if comm.rank == holder else np.array([]))
        if name != "gather" or comm.rank == 0:
            assert_same(result, getattr(serial, name)(xs, comm.rank))


def test_return_sizes_gives_the_lengths_by_source(comm):
    ranks = range(comm.size)
    xs = samples(comm, lambda rank: (2, 3 * rank))
    joined, sizes = comm.allgather(xs[comm.rank], axis=1, return_sizes=True)
    assert_same(joined, np.concatenate(xs, 1))
    assert list(sizes) == [3 * rank for rank in ranks]

    gathered = comm.gather(xs[comm.rank], axis=1, return_sizes=True)
    if comm.rank == 0:
        assert_same(gathered[0], joined)
        assert list(gathered[1]) == list(sizes)
    else:
        assert gathered is None or gathered[0] is None

    counts = [[source + 2 * dest for dest in ranks] for source in ranks]
    xs = samples(comm, lambda rank: sum(counts[rank]))
    handle = comm.start.alltoall(
        xs[comm.rank], sizes=np.array(counts[comm.rank]), return_sizes=True
    )
    arrived, sizes = handle.wait()
    assert_same(arrived, serial.alltoall(xs, comm.rank, sizes=counts))
    assert list(sizes) == [row[comm.rank] for row in counts]


@pytest.mark.filterwarnings("error")
def test_overflow_traps_no_rank(comm, device):
    # Only the rank that folds an element could see it overflow, and it would strand the others.
    for dtype, length in itertools.product(["float16", "float64", "longdouble"], [3, 20_000]):
        xs = [np.full(length, np.finfo(dtype).max)] * comm.size
        for name, op in itertools.product(REDUCTIONS, ["sum", np.add]):
            with np.errstate(all="raise"):
                check(comm, device, name, xs, op=op)


def test_numpy_integers_serve_as_options(comm, device):
    options = {"root": np.int32(comm.size - 1), "axis": np.int64(1)}
    check(comm, device, "gather", samples(comm, (2, 3)), **options)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_ufuncs_apply_in_rank_order(comm, device, name):
    # copysign is associative, and takes its size from the first rank and its sign from the last.
    for length, style in itertools.product([9, 70_001], [INTO, Style("column", "x")]):
        check(comm, device, name, samples(comm, length), style, op=np.copysign)
    for op, dtype in [(np.gcd, "uint16"), (np.logical_or, "bool"), (np.add, "int8")]:
        check(comm, device, name, samples(comm, 9, dtype), op=op)


def test_ufuncs_bring_their_own_rules(comm, device):
    xs = samples(comm, 6)
    check(comm, device, "scan", xs, op=np.logaddexp, exclusive=True)
    xs[0][0] = xs[-1][1] = np.nan
    check(comm, device, "allreduce", xs, op=np.fmax)
    assert comm.allreduce(12 * (comm.rank + 1), np.gcd) == 12


@pytest.mark.parametrize(("name", "best"), [("argmax", 9.0), ("argmin", -9.0)])
def test_nan_wins_an_extreme_and_then_the_lowest_rank(comm, name, best):
    find, last = getattr(comm, name), comm.size - 1
    assert find(np.array([0, best, best])) == (best, 0, 1)
    assert find(best if comm.rank == last else 0.0) == (best, last, 0)
    assert find(np.array([0, -best] if comm.rank == last else []) + 2 * best) == (2 * best, last, 0)
    for first in range(comm.size):
        value, *place = find(np.array([best, np.nan if comm.rank >= first else 0, 0]))
        assert np.isnan(value) and place == [first, 1]


def test_extremes_keep_every_bit(comm):
    x = np.array([0, 2**64 - 9 + comm.rank], "uint64")
    assert comm.argmax(x) == (2**64 - 10 + comm.size, comm.size - 1, 1)
    assert comm.start.argmin(x).wait() == (0, 0, 0)


def test_no_elements_have_no_extreme(comm):
    with refused(comm, ValueError):
        comm.argmax(np.empty((0, 3)))
