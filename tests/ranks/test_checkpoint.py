"""Checkpoints that several ranks write and read."""

import errno
import threading

import numpy as np
import pytest
from checkpoints import (
    VERSION_1,
    VERSION_1_VALUES,
    VERSION_3,
    Watched,
    assert_same,
    blocks,
    entries,
    flip,
    numbered,
)

from mpicoll import CheckpointError, Layout, MismatchError, PeerError, io
from mpicoll.io._arrays import tiles
from mpicoll.io._checkpoint import reader

one_transport = pytest.mark.transports("shm")
several = pytest.mark.mpi(min_size=2)


def layouts_of(shape, size):
    """Slabs along each axis, a grid, and everything on the last rank."""
    grids = [[size if at == axis else 1 for at in range(3)] for axis in range(3)]
    grids += [(2, 1, 2)] if size == 4 else []
    nothing, everything = (slice(0, 0),) * 3, (slice(None),) * 3
    lopsided = Layout.from_boxes(shape, [nothing] * (size - 1) + [everything])
    return [*(Layout(shape, grid) for grid in grids), lopsided]


def test_any_layout_loads_into_any_layout(comm, shared_path):
    whole = numbered(2, 3, 50, 130)  # With a leading axis, and blocks of several chunks.
    layouts = dict(zip("abcde", layouts_of(whole.shape[1:], comm.size), strict=False))
    values = {
        name: io.Block(whole[:, *each.slices(comm.rank)], each) for name, each in layouts.items()
    }
    io.save(comm, shared_path, values)
    assert io.info(comm, shared_path) == dict.fromkeys(layouts, (whole.shape, whole.dtype))
    for layout in layouts.values():
        expected = whole[:, *layout.slices(comm.rank)]
        out = np.zeros(expected.shape, order="F")
        found = io.load(comm, shared_path, dict.fromkeys(layouts, layout), out={"a": out})
        assert found["a"] is out
        for block in found.values():
            assert_same(block, expected)


@one_transport
def test_rows_saved_with_an_empty_piece_load_on_any_number_of_ranks(comm, shared_path):
    whole = numbered(6, 3, dtype="i4")
    mine = np.array_split(whole, max(comm.size - 1, 1))[comm.rank : comm.rank + 1]
    piece = mine[0] if mine else np.empty((0, 3))
    io.save(comm, shared_path, {"u": io.Block(piece), "t": io.Block(piece.T, axis=-1)})
    assert len(blocks(shared_path)) == max(comm.size - 1, 1)
    assert_same(io.load(None, shared_path)["t"], whole.T)
    with comm.split(comm.rank == 0) as part:
        for axis in (0, 1):
            found = io.load(part, shared_path, {"u": axis})["u"]
            assert_same(found, np.array_split(whole, part.size, axis)[part.rank])


@one_transport
@several
@one_transport
@pytest.mark.parametrize("name", ["c", "x.npy", "x.h5", "x.zarr"])
@pytest.mark.parametrize("how", [0, 1, -1, "layout"])
def test_a_rank_without_data_may_pass_a_bare_empty_array(comm, shared_path, name, how):
    whole, path = numbered(2, 3, dtype="i2"), shared_path / name
    for holder in (0, comm.size - 1):
        x = whole if comm.rank == holder else np.array([])
        if how == "layout":
            boxes = [(slice(0, 3 if rank == holder else 0),) for rank in range(comm.size)]
            block = io.Block(x, Layout.from_boxes((3,), boxes))
        else:
            block = io.Block(x, axis=how)
        if name == "c":
            io.save(comm, path, {"x": block})
            assert_same(io.load(comm, path)["x"], whole)
        else:
            io.write(comm, path, block if name == "x.npy" else {"x": block})
            assert_same(io.read(comm, path, None), whole)


@several
@one_transport
def test_an_empty_block_has_no_say_in_the_unit_and_must_have_the_axis(comm, shared_path):
    units = pytest.importorskip("astropy.units")
    io.save(comm, shared_path, {"x": io.Block([1.0] * units.m if comm.rank else np.array([]))})
    assert_same(io.load(comm, shared_path)["x"], np.ones(comm.size - 1))
    with pytest.raises(MismatchError, match="the unit of 'x'"):
        io.save(comm, shared_path, {"x": io.Block([1.0] * (units.m if comm.rank else units.km))})
    with pytest.raises(ValueError, match="axis is 1, but a 1-d array"):
        io.save(comm, shared_path, {"x": io.Block(np.array([]), axis=1)})


@several
@one_transport
@pytest.mark.parametrize("by_layout", [False, True])
@pytest.mark.parametrize("name", ["c", "x.npy", "x.h5"])
def test_tables_are_not_joined_against_their_labels_or_rounded(comm, shared_path, name, by_layout):
    import pandas as pd

    def store(columns):
        table = pd.DataFrame(columns, index=[f"row {comm.rank}"])
        block = io.Block(table, Layout((comm.size, 2), (comm.size, 1)) if by_layout else None)
        call = io.save if name == "c" else io.write
        call(comm, shared_path / name, block if name == "x.npy" else {"x": block})

    with pytest.raises(MismatchError, match="the labels of"):
        store({"a": 1.0, "b": 2.0} if comm.rank else {"b": 2.0, "a": 1.0})
    with pytest.raises((TypeError, ValueError), match="id"):
        store({"id": 2**53 + 1, "b": 2.0})
    assert entries(shared_path) == []
    store({"a": 1.0, "b": 2.0})
    assert io.info(comm, shared_path / name)["x"].shape == (comm.size, 2)


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_3], ids=["1", "3"])
def test_stored_versions_load_into_a_layout(comm, stored):
    found = io.load(comm, stored, {"rows": 1})["rows"]
    assert_same(found, np.array_split(VERSION_1_VALUES["rows"], comm.size, 1)[comm.rank])


@one_transport
def test_many_arrays_take_one_file_for_each_rank_and_are_read_once(comm, shared_path, monkeypatch):
    monkeypatch.setattr(tiles, "LARGE_BYTES", 2000)  # So that several ranks share the reading,
    monkeypatch.setattr(tiles, "TILE_BYTES", 9000)  # in several batches.
    wholes = {f"w{n}": numbered(n, dtype="u1" if n % 2 else ">f8") for n in range(90)}
    split = {f"s{n}": numbered(n, 3, dtype="i2") for n in range(30)}
    mine = {name: np.array_split(x, comm.size)[comm.rank] for name, x in split.items()}
    io.save(comm, shared_path, wholes | {name: io.Block(x) for name, x in mine.items()})
    assert len(blocks(shared_path)) == comm.size
    found = io.load(comm, shared_path, dict.fromkeys(split, 0), fs=(fs := Watched()))
    for name, expected in (wholes | mine).items():
        assert_same(found[name], expected)
    read = comm.allreduce(sum(stop - start for _, start, stop in fs.ranges))
    assert read == sum(x.nbytes for x in (wholes | split).values())
    assert comm.allreduce(len(fs.ranges)) < 40


@one_transport
def test_a_rank_reads_only_what_it_needs(comm, shared_path):
    whole = numbered(12, 8192)  # A chunk for each row.
    io.save(comm, shared_path, {"u": whole, "other": whole})
    fs = Watched()
    found = io.load(comm, shared_path, {"u": 0}, names=["u"], fs=fs)["u"]
    assert_same(found, np.array_split(whole, comm.size)[comm.rank])
    assert sum(stop - start for _, start, stop in fs.ranges) == found.nbytes


@one_transport
@pytest.mark.parametrize("layouts", [{"u": 1}, {}], ids=["inner axis", "whole"])
@pytest.mark.parametrize("rows", [2, 40], ids=["short", "long"])
def test_the_ranks_together_read_each_chunk_once(comm, shared_path, layouts, rows):
    whole = numbered(rows * comm.size, 4096)
    io.save(comm, shared_path, {"u": io.Block(np.split(whole, comm.size)[comm.rank])})
    fs = Watched()
    found = io.load(comm, shared_path, layouts, fs=fs)["u"]
    assert_same(found, np.array_split(whole, comm.size, 1)[comm.rank] if layouts else whole)
    read = comm.allreduce(sum(stop - start for _, start, stop in fs.ranges))
    assert read == whole.nbytes


@one_transport
def test_every_chunk_is_checked_when_ranks_share_the_pages(comm, shared_path, meet, monkeypatch):
    monkeypatch.setattr(reader, "_SLAB_BYTES", 50_000)
    monkeypatch.setattr(tiles, "LARGE_BYTES", 1000)
    io.save(comm, shared_path, {"u": numbered(60, 600)})
    [file] = blocks(shared_path)
    for position in range(130, 288_128, 48_000):
        for is_flipped in (True, False):
            meet()
            if comm.rank == 0:
                flip(file, position)
            if is_flipped:
                with pytest.raises(CheckpointError, match=f"{file} is damaged"):
                    io.load(comm, shared_path, {"u": 1})
    found = io.load(comm, shared_path, {"u": 1})["u"]
    assert_same(found, np.array_split(numbered(60, 600), comm.size, 1)[comm.rank])


@one_transport
def test_blocks_nested_in_a_value(comm, shared_path):
    whole = numbered(comm.size, 5)
    state = {"m": io.Block(whole[comm.rank, None]), "v": [whole]}
    io.save(comm, shared_path, {"opt": dict(reversed(state.items())) if comm.rank else state})
    found = io.load(comm, shared_path, {"opt": {"m": 1}})["opt"]
    assert_same(found["m"], np.array_split(whole, comm.size, 1)[comm.rank])
    assert_same(found["v"][0], whole)


@one_transport
def test_equal_values_are_stored_once_however_they_lie_in_memory(comm, shared_path):
    odd = comm.rank % 2
    record = np.dtype([("a", "u1"), ("b", "g")], align=True)
    records = np.full(3 * record.itemsize, comm.rank, "u1").view(record)
    records["a"], records["b"] = 1, 0
    if np.finfo("g").nmant == 63:
        records.view("u1")[record.itemsize - 1] = comm.rank
    values = {
        "x": np.asarray(numbered(4, 5), ">f8" if odd else "<f8", order="CF"[odd]),
        "records": records,
        "nan": np.float32("nan"),
        "options": dict([("a", 1), (2, float("nan"))][:: -1 if odd else 1]),
        "block": io.Block(np.array([comm.rank], ">i2" if odd else "<i2")),
    }
    io.save(comm, shared_path, dict(reversed(values.items())) if odd else values)
    found = io.load(comm, shared_path)
    assert list(found) == list(values)
    assert_same(found["x"], numbered(4, 5))
    assert_same(found["block"], np.arange(comm.size, dtype="i2"))
    assert found["records"].tolist() == [(1, 0)] * 3
    stored = sum(len(np.load(file)) for file in blocks(shared_path))
    assert stored == sum(x.nbytes for x in found.values() if hasattr(x, "nbytes"))


def grid(size, axis):
    return Layout((size, size), (1, size) if axis else (size, 1))


@several
@one_transport
@pytest.mark.parametrize(
    ("value", "words"),
    [
        (lambda odd, n: odd + 7, r"value 'v'\n.* 7 .*\n.* 8 "),
        (lambda odd, n: np.append(np.zeros(99_999), odd), r"float64\[100000\], checksum"),
        (lambda odd, n: np.zeros((2, 3) if odd else (3, 2)), r"float64\[2, 3\]"),
        (lambda odd, n: {"a": [np.full(2, odd)]}, r"value 'v'\['a'\]\[0\]"),
        (lambda odd, n: np.zeros(2, "i4" if odd else "f4"), r"int32\[2\]"),
        (lambda odd, n: io.Block(np.zeros(2)) if odd else np.zeros(2), r"Block\(x, axis=0\)"),
        (lambda odd, n: io.Block(np.zeros((2, 2)), axis=odd), "axis=1"),
        (lambda odd, n: io.Block(np.zeros((2, 2 + odd))), r"shape of 'v'[\s\S]*only on axis 0"),
        (lambda odd, n: io.Block(np.zeros(2, "i4" if odd else "f4")), "dtype of 'v'"),
        (lambda odd, n: io.Block(np.zeros((1 + odd, 1)), Layout(n, n)), "axes that come before"),
        (
            lambda odd, n: io.Block(np.zeros(grid(n, odd).local_shape(0)), grid(n, odd)),
            r"Block\(x, Layout\(",
        ),
    ],
)
def test_values_that_differ_raise_on_all_ranks_and_write_nothing(comm, shared_path, value, words):
    with pytest.raises(MismatchError, match=words) as caught:
        io.save(comm, shared_path / "c", {"v": value(int(comm.rank == 1), comm.size)})
    assert "test_checkpoint.py:" in str(caught.value)
    assert entries(shared_path) == []


@several
@one_transport
@pytest.mark.parametrize(
    ("call", "what"),
    [
        (lambda comm, path, odd: io.save(comm, path / str(odd), {}), "path"),
        (lambda comm, path, odd: io.save(comm, path, {str(odd): 1}), "value '0'"),
        (lambda comm, path, odd: io.save(comm, path, {}, keep=1 + odd), "keep"),
        (lambda comm, path, odd: io.save(comm, path, {}, wait=odd), "wait"),
        (lambda comm, path, odd: io.load(comm, path, {"u": odd}), "layout of 'u'"),
        (lambda comm, path, odd: io.load(comm, path, names=["u"] * odd), "names"),
        (lambda comm, path, odd: (io.load if odd else io.latest)(comm, path), "call"),
    ],
)
def test_calls_that_differ_raise_on_all_ranks(comm, shared_path, call, what):
    with pytest.raises(MismatchError, match=rf"^ranks disagree in \w+: {what}\n"):
        call(comm, shared_path, int(comm.rank == 1))


@several
@one_transport
def test_one_rank_s_bad_argument_raises_on_all(comm, shared_path):
    bad = comm.rank == 1
    with pytest.raises(
        TypeError if bad else PeerError, match="save failed on rank 1: 'x' is a set"
    ):
        io.save(comm, shared_path, {"x": io.Block({1} if bad else np.ones(2))})
    io.save(comm, shared_path, {"x": numbered(2)})
    out = np.zeros(2 + bad)
    with pytest.raises(ValueError if bad else PeerError, match="load failed on rank 1: out"):
        io.load(comm, shared_path, out={"x": out})
    assert not out.any()


@one_transport
@pytest.mark.parametrize("harm", [lambda file: flip(file, -3), lambda file: file.unlink()])
def test_a_file_that_only_one_rank_needs_is_named_on_all(comm, shared_path, meet, harm):
    io.save(comm, shared_path, {"u": io.Block(numbered(2, 3))})
    file = blocks(shared_path)[-1]
    meet()
    if comm.rank == 0:
        harm(file)
    with pytest.raises(CheckpointError, match=f"{file} is (damaged|missing)"):
        io.load(comm, shared_path, {"u": 0})


@one_transport
@pytest.mark.parametrize("wait", [True, False])
def test_one_rank_s_failure_to_write_raises_on_all(comm, shared_path, wait):
    def refuse(path, mode):
        if path.endswith(f"-{comm.size - 1}.npy"):
            raise PermissionError(errno.EACCES, "Permission denied")

    io.save(comm, shared_path, {"u": io.Block(numbered(2))})
    with pytest.raises(CheckpointError, match=rf"{shared_path}/.*\.npy: .*Permission denied"):
        values = {"u": io.Block(numbered(3))}
        io.save(comm, shared_path, values, fs=Watched(refuse), wait=wait).wait()
    assert_same(io.load(comm, shared_path, {"u": 0})["u"], numbered(2))
    assert entries(shared_path) == ["data", "manifest.json"]


@several
@one_transport
def test_a_file_system_that_ranks_do_not_share_is_refused(comm):
    with pytest.raises(CheckpointError, match="must share the file system"):
        io.save(comm, "memory://unshared/c", {"u": io.Block(numbered(2))})
    assert io.latest(comm, "memory://unshared") is None


def test_collectives_go_on_while_a_save_finishes_in_the_background(comm, shared_path):
    go = threading.Event()
    held = Watched(lambda path, mode: go.wait(100))
    x = numbered(3) + comm.rank
    for step in range(3):
        values = {"x": io.Block(x), "step": step}
        handle = io.save(comm, shared_path / str(step), values, fs=held, keep=2, wait=False)
        x += 10
        assert comm.allreduce(1) == comm.size
        assert step or not handle.done()
        go.set()
    handle.wait()
    assert entries(shared_path) == ["1", "2"]
    found = io.load(comm, io.latest(comm, shared_path), {"x": 0})
    np.testing.assert_equal(found, {"x": x - 10, "step": 2})
