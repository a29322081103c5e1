"""mpicoll.strided as users call it. test_copy_kernels.py covers strides and instruction sets."""

import array
import itertools
import os
import sys
import threading
import tracemalloc

import gpus
import jobs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import LAYOUTS, NUMBERS, OTHERS, assert_same, sample

from mpicoll import strided
from mpicoll._base import cpus
from mpicoll._core import _copy
from mpicoll.strided import _cpu


@pytest.mark.parametrize("dtype", [*NUMBERS, *OTHERS, np.dtype(">f8")], ids=str)
def test_every_dtype(dtype):
    x = sample((40, 33), dtype)
    dst = np.zeros((33, 40), dtype)
    assert strided.copy(dst, x.T) is None
    assert_same(dst, x.T)
    assert_same(strided.concatenate([x[:, :1], x[:, 1:4], x[:, 4:]], 1), x)
    assert_same(strided.assemble([((0, 5), x[:, 5:]), ((0, 0), x[:, :5])], x.shape), x)


@pytest.mark.parametrize("shape", [(), (0,), (1, 0, 2), (1,), (1, 1)], ids=str)
def test_degenerate_shapes(shape):
    x, dst = sample(shape), np.zeros(shape)
    strided.copy(dst, x)
    assert_same(dst, x)
    assert_same(strided.assemble([((0,) * len(shape), x)], shape), x)
    if shape:
        assert_same(strided.concatenate([x, x], -1), np.concatenate([x, x], -1))


def test_buffers_and_broadcast_sources():
    dst = array.array("d", [0, 0, 0])
    strided.copy(dst, np.broadcast_to(2.5, 3))
    assert dst.tolist() == [2.5] * 3
    assert strided.concatenate([dst[:1], np.ones(2)], out=dst) is dst
    assert dst.tolist() == [2.5, 1, 1]
    assert strided.concatenate(bytes([i]) for i in range(3)).tolist() == [0, 1, 2]


def test_fields_outside_a_view_of_records_are_left_alone():
    records = sample((6, 4), [("x", "f4"), ("y", "f4"), ("z", "i2", 3)])
    src = sample((6, 4), records.dtype, seed=1)[["x", "z"]]
    for write in (
        lambda out: strided.copy(out, src),
        lambda out: strided.concatenate([src[:, :1], src[:, 1:]], 1, out=out),
        lambda out: strided.assemble([((0, 0), src[:2]), ((2, 0), src[2:])], (6, 4), out=out),
    ):
        actual, expected = records.copy(), records.copy()
        write(actual[["x", "z"]])
        np.copyto(expected[["x", "z"]], src)
        assert_same(actual, expected)


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x, x),
        lambda x: (x, x.T),
        lambda x: (x, x[::-1, ::-1]),
        lambda x: (x[1:], x[:-1]),
        lambda x: (x[:, :-1], x[:, 1:]),
        lambda x: (x[:, ::2], x[:, 1::2]),
        lambda x: (x, np.broadcast_to(x[:, 3], x.shape)),
    ],
)
def test_overlap_gives_numpys_result(views):
    actual = sample((200, 200))
    expected = actual.copy()
    strided.copy(*views(actual))
    np.copyto(*views(expected))
    assert_same(actual, expected)


def test_parts_and_pieces_may_overlap_out():
    x = sample((300, 5))
    expected = np.roll(x, 2, axis=1)
    assert strided.concatenate([x[:, 3:], x[:, :3]], 1, out=x) is x
    assert_same(x, expected)
    assert strided.assemble([((0, 0), x[100:]), ((200, 0), x[:100])], x.shape, out=x) is x
    assert_same(x, np.roll(expected, -100, axis=0))


def test_interleaved_views_of_one_array_need_no_temporary():
    x = sample((100_000, 2))
    tracemalloc.start()
    try:
        strided.copy(x[:, 0], x[:, 1])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 10
    assert_same(x[:, 0], x[:, 1])


def test_results_follow_fortran_order_as_numpys_do():
    x = sample((4, 5))
    assert strided.concatenate([x.T, x.T]).flags.f_contiguous
    assert strided.concatenate([x.T, x.T.copy()]).flags.c_contiguous
    assert strided.concatenate([x[:, :1].copy()] * 2, 1).flags.c_contiguous


@pytest.mark.parametrize(("axis", "count"), [(0, 1), (0, 3), (1, 4), (-1, 9)])
def test_split_gives_the_views_of_array_split(axis, count):
    x = sample((7, 6))
    for piece, expected in zip(
        strided.split(x, count, axis), np.array_split(x, count, axis), strict=True
    ):
        assert_same(piece, expected)
        assert not piece.size or np.shares_memory(piece, x)


def test_split_by_sizes():
    pieces = strided.split(np.arange(5), sizes=np.array([2, 0, 3]))
    assert [piece.tolist() for piece in pieces] == [[0, 1], [], [2, 3, 4]]


@st.composite
def tilings(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 9, 40]), min_size=1, max_size=3))
    boxes = [[(0, length) for length in shape]]
    for _ in range(draw(st.integers(0, 12))):
        box = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        axis = draw(st.integers(0, len(shape) - 1))
        (start, stop), at = box[axis], draw(st.integers(*box[axis]))
        boxes += [[*box[:axis], half, *box[axis + 1 :]] for half in [(start, at), (at, stop)]]
    return tuple(shape), draw(st.permutations(boxes))


@settings(max_examples=150)
@given(tilings(), st.sampled_from(["plain", "fortran", "column", "reversed", "interior"]))
def test_assemble_any_tiling(tiling, layout):
    shape, boxes = tiling
    x = sample(shape, "int16")
    pieces = [
        ([start for start, _ in box], x[*itertools.starmap(slice, box)].copy()) for box in boxes
    ]
    assert_same(strided.assemble(pieces, shape), x)
    describe, view = LAYOUTS[layout]
    actual, expected = np.zeros(*describe(shape, x.dtype)), np.zeros(*describe(shape, x.dtype))
    strided.assemble(iter(pieces), shape, out=view(actual))
    view(expected)[...] = x
    assert_same(actual, expected)


def test_assemble_takes_exactly_the_tilings():
    """Boxes that hold the right number of cells, so that only their places can tell."""
    rng, accepted = np.random.default_rng(0), 0
    shapes = (2, 2), (2, 1), (1, 1), (1, 2)
    for _ in range(3000):
        pieces = [(tuple(rng.integers(4 - np.array(s))), np.full(s, 1.0 + sum(s))) for s in shapes]
        covered, expected = np.zeros((3, 3), int), np.zeros((3, 3))
        for (row, column), x in pieces:
            at = np.s_[row : row + x.shape[0], column : column + x.shape[1]]
            covered[at] += 1
            expected[at] = x
        whole = _copy.assemble(pieces, (3, 3), None, _cpu.threads_for)
        assert np.array_equal(whole, expected) == (whole is not None) == (covered == 1).all()
        accepted += whole is not None
    assert accepted > 10


ROW, HALF = np.ones((1, 4)), np.ones((2, 2))


def assemble(*pieces):
    return lambda out: strided.assemble(pieces, (2, 4), out=out)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda out: strided.copy(out, ROW), ValueError, r"\(2, 4\) and src has shape \(1, 4\)"),
        (lambda out: strided.copy(out, np.ones((4, 2))), ValueError, "must be equal"),
        (lambda out: strided.copy(out, np.ones((2, 4), "i8")), TypeError, "float64.*int64"),
        (lambda out: strided.copy(out, np.ones((2, 4), ">f8")), TypeError, ">f8"),
        (lambda out: strided.copy(out, np.ones((2, 4), object)), TypeError, "objects"),
        (lambda out: strided.copy(out, np.ma.ones((2, 4))), TypeError, "masked"),
        (lambda out: strided.copy(np.broadcast_to(out, (2, 4)), out + 1), ValueError, "read-only"),
        (lambda out: strided.concatenate([], out=out), ValueError, "at least one"),
        (lambda out: strided.concatenate(3, out=out), TypeError, "sequence of arrays"),
        (lambda out: strided.concatenate([ROW, None], out=out), TypeError, "part 1 is None"),
        (lambda out: strided.concatenate([ROW, HALF], out=out), ValueError, "part 1 has shape"),
        (lambda out: strided.concatenate([ROW, ROW[0]], out=out), ValueError, "part 1 has shape"),
        (lambda out: strided.concatenate([ROW, ROW > 0], out=out), TypeError, "part 1.*bool"),
        (lambda out: strided.concatenate([ROW] * 3, out=out), ValueError, r"result has \(3, 4\)"),
        (lambda out: strided.concatenate([ROW > 0] * 2, out=out), TypeError, "out has dtype"),
        (lambda out: strided.concatenate([ROW] * 2, 2, out=out), ValueError, "axes -2 to 1"),
        (lambda out: strided.concatenate([ROW] * 2, None, out=out), TypeError, "an integer"),
        (lambda out: strided.concatenate([1.0, 2.0], out=out), ValueError, "0-d"),
        (lambda out: strided.split(out), ValueError, "give count"),
        (lambda out: strided.split(out, 0), ValueError, "at least 1"),
        (lambda out: strided.split(out, [1, 1]), TypeError, "lengths go in sizes"),
        (lambda out: strided.split(out, 3, sizes=[1, 1]), ValueError, "each of the 3"),
        (lambda out: strided.split(out, sizes=[1, 2]), ValueError, "add up to 3"),
        (lambda out: strided.split(out, sizes=[3, -1]), ValueError, "negative"),
        (lambda out: strided.split(out, sizes=[1.0, 1.0]), TypeError, "integers"),
        (assemble(), ValueError, r"gap at index \(0, 0\)"),
        (assemble(((0, 0), HALF)), ValueError, r"gap at index \(0, 2\)"),
        (assemble(((0, 0), HALF), ((0, 1), HALF)), ValueError, "piece 0.*piece 1.*overlap"),
        (assemble(((0, 0), HALF), ((0, 3), HALF)), ValueError, "piece 1 spans"),
        (assemble(((0, 0), HALF), ((0, -2), HALF)), ValueError, "offset of piece 1"),
        (assemble(((0, 0), HALF), ((2,), HALF)), ValueError, "one entry for each axis"),
        (assemble(((0, 0), HALF), ((0, 2), HALF > 0)), TypeError, "piece 1 has dtype bool"),
        (assemble(HALF, HALF), TypeError, "must be a pair"),
        (lambda out: strided.assemble([], (0, 3)), ValueError, "dtype is unknown"),
    ],
)
def test_bad_arguments_raise_before_anything_is_written(call, kind, words):
    out = np.zeros((2, 4))
    with pytest.raises(kind, match=rf"^strided\.\w+: .*{words}"):
        call(out)
    assert not out.any()


@pytest.mark.parametrize("cores", [1, 3])
def test_large_copies(monkeypatch, cores):
    monkeypatch.setattr(cpus, "own_cores", lambda: cores)
    x = sample((1201, 2731), "float32")
    assert _cpu.threads_for(x.nbytes) == cores and x.nbytes >= _copy.STREAM_FROM
    dst = np.empty(x.shape[::-1], x.dtype)
    strided.copy(dst, x.T)
    assert_same(dst, x.T)
    columns = list(x.reshape(1201, -1, 1))
    assert_same(strided.concatenate(columns, 1), x.T)


def test_a_large_copy_lets_other_threads_run():
    src, dst = np.ones((2000, 2000)), np.zeros((2000, 2000))
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now the other thread runs only if this one lets go of the GIL.
    try:
        go.set()
        for _ in range(1000):
            _copy.join(dst, (src.T,), 0, True, 1)
            if ran.is_set():
                break
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize(
    ("allowed", "node", "variables", "local_size", "quota", "expected"),
    [
        (16, 16, {}, 1, None, 16),
        (16, 16, {}, 1, 2, 2),
        (16, 16, {}, 4, None, 4),
        (16, 16, {}, 32, None, 1),
        (1, 16, {}, 2, None, 1),
        (4, 16, {}, 4, None, 4),
        (8, 16, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 1, None, 4),
        (16, 16, {"MPI_LOCALNRANKS": "8"}, 2, None, 2),
        (16, 16, {"SLURM_STEP_TASKS_PER_NODE": "2(x30),4"}, 1, None, 4),
        (16, 16, {"MPI_LOCALNRANKS": "many"}, 1, None, 16),
    ],
)
def test_a_rank_keeps_to_its_own_cores(
    monkeypatch, allowed, node, variables, local_size, quota, expected
):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(node if pid else allowed)))
    monkeypatch.setattr(cpus, "quota", lambda: quota and cpus.Quota(quota, 1))
    monkeypatch.setattr(cpus, "_local_size", 1)
    cpus.share_node(local_size)
    cpus.share_node(1)
    assert cpus.own_cores() == expected


def test_the_variable_limits_threads(monkeypatch):
    monkeypatch.setattr(cpus, "own_cores", lambda: 8)
    monkeypatch.setenv("MPICOLL_COPY_THREADS", "2")
    assert _cpu.threads_for(2**30) == 2
    for bad in ("0", "-1", "two"):
        monkeypatch.setenv("MPICOLL_COPY_THREADS", bad)
        with pytest.raises(ValueError, match=f"MPICOLL_COPY_THREADS is '{bad}'"):
            _cpu.threads_for(2**30)


def test_host_arrays_need_neither_mpi_nor_cupy():
    source = """if True:
        import sys, numpy as np
        sys.modules["mpi4py"] = sys.modules["cupy"] = None
        from mpicoll import strided
        print(strided.concatenate(strided.split(np.arange(5), 2)[::-1]))
    """
    assert jobs.run([sys.executable, "-c", source]).stdout == "[3 4 0 1 2]\n"


def test_device_arrays_stay_on_the_device():
    source = """if True:
        import cupy, numpy as np, pytest
        from mpicoll import strided
        host = np.arange(60.0).reshape(6, 10)
        x, dst = cupy.asarray(host), cupy.empty((10, 6))
        strided.copy(dst, x.T)
        assert (dst.get() == host.T).all()
        for count in (2, 3):
            assert (strided.concatenate(strided.split(x, count, 1), 1).get() == host).all()
        whole = strided.assemble([((0, 4), x[:, 4:]), ((0, 0), x[:, :4])], (6, 10))
        assert (whole.get() == host).all()
        with pytest.raises(TypeError, match="dst is on a GPU and src is in host memory"):
            strided.copy(x, host)
        with pytest.raises(TypeError, match="part 1 is on a GPU"):
            strided.concatenate([host, x])
    """
    jobs.run([sys.executable, "-c", source], env=gpus.env())
