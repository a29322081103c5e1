"""feed without a communicator: arguments, .npy files, storage, and its thread."""

import bz2
import gzip
import lzma
import os
import threading
import time
import tracemalloc

import fsspec
import jobs
import numpy as np
import pytest
from checkpoints import assert_same
from formats import STORES
from fsspec.implementations.local import LocalFileSystem

from mpicoll.io import feed
from mpicoll.io._arrays import ranges
from mpicoll.io._feeder import batches as feeding
from mpicoll.io._feeder import stored as arrays

X = np.arange(23 * 6.0).reshape(23, 2, 3) + 0.5


def read(path, dims, batch_size=4, **options):
    batches = feed({"x": path}, {"x": dims}, batch_size, **options)
    return np.concatenate([batch["x"] for batch in batches])


@pytest.fixture
def saved(tmp_path):
    def save(x, name="x.npy", compress=bytes):
        path = tmp_path / name
        if ".npy" in name:
            with path.open("wb") as file:
                np.save(file, x)
        else:
            np.savetxt(path, x.reshape(len(x), -1), fmt="%.17g")
        path.write_bytes(compress(path.read_bytes()))
        return path

    return save


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(feeding, "_CHUNK_VALUES", 50)
    monkeypatch.setattr(arrays, "_WINDOW", 250)
    monkeypatch.setattr(ranges, "LOCAL", ranges.LOCAL._replace(window_bytes=500))


@pytest.mark.parametrize("batch_size", [1, 4, 23, 10**18])
@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_pair_the_variables(saved, small_buffers, batch_size, drop_last):
    y = np.arange(23)
    files = {"x": saved(X), "y": saved(y, "y.txt")}
    dims = {"y": (), "x": (2, 3)}
    batches = list(feed(files, dims, batch_size, dtype={"y": "int16"}, drop_last=drop_last))
    starts = range(0, 23 - (23 % batch_size if drop_last else 0), batch_size)
    for at, batch in zip(starts, batches, strict=True):
        np.testing.assert_array_equal(batch["x"], X[at : at + batch_size], strict=True)
        np.testing.assert_array_equal(batch["y"], y[at : at + batch_size].astype("i2"), strict=True)
        assert all(x.flags.writeable and x.flags.c_contiguous for x in batch.values())


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("stored", ["<f8", ">f8", ">f2", ">c16"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("gap", [0, 1000])
def test_npy_in_any_order(saved, small_buffers, monkeypatch, order, stored, compress, gap):
    monkeypatch.setattr(ranges, "LOCAL", ranges.LOCAL._replace(skip_bytes=gap))
    path = saved(X.astype(stored, order=order), compress=compress)
    wanted = X.astype(np.dtype(stored).newbyteorder("="))
    for dims in [(2, 3), (6,), (3,), (), (23, 2, 3), (1, 6)]:
        x = read(path, dims, dtype=None)
        np.testing.assert_array_equal(x, wanted.reshape(-1, *dims), strict=True)


def test_a_vector_is_cut_into_samples(saved):
    assert np.array_equal(read(saved(X.ravel()), (2, 3)), X)
    assert read(saved(np.float32(7)), ()).tolist() == [7]
    assert list(feed({"x": saved(X[:0])}, {"x": (2, 3)}, 4)) == []


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions(tmp_path, version):
    with (tmp_path / "x").open("wb") as file:
        np.lib.format.write_array(file, X, version)
    assert np.array_equal(read(tmp_path / "x", 6), X.reshape(23, 6))


@pytest.mark.parametrize(
    ("x", "dims", "error", "words"),
    [
        (np.ones((3, 100)), 3, ValueError, r"has shape \(3, 100\).* dims is \(100,\)"),
        (X, (3, 2), ValueError, "has shape .* do not make samples"),
        (np.ones(7), 3, ValueError, "has shape .* leaves 1 of the 3 values"),
        (np.ones(3, complex), 3, TypeError, "holds complex128, whose imaginary parts"),
        (np.array([{}]), (), TypeError, "holds object"),
        (np.array(["1"]), (), TypeError, "holds <U1"),
    ],
)
def test_npy_that_does_not_fit(saved, x, dims, error, words):
    with pytest.raises(error, match=f"feed: .*x.npy {words}"):
        feed({"x": saved(x)}, {"x": dims}, 4)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "i8"),
        (np.nan, "i4"),
        (2.0**63, "i8"),
        (256, "u1"),
        (-1, "u8"),
        (2, "?"),
        (1e39, "f4"),
        (70000, "f2"),
    ],
)
def test_npy_values_that_a_cast_would_change(saved, value, dtype):
    x = np.ones((9, 2), type(value))
    x[5, 1] = value
    batches = feed({"x": saved(x)}, {"x": 2}, 4, dtype=dtype)
    np.testing.assert_array_equal(next(batches)["x"], np.ones((4, 2), dtype), strict=True)
    with pytest.raises(ValueError, match=r"x.npy, element \[5, 1\]: .* does not fit"):
        next(batches)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "is cut short"),
        (lambda data: data * 2, "goes on after"),
        (lambda data: data[:40], "has a damaged .npy header"),
        (lambda data: data.replace(b"), }", b"(, }"), "has a damaged .npy header"),
        (lambda data: data.replace(b"(23", b"(-2"), "has a damaged .npy header"),
        (lambda data: b"PK\3\4" + data, "is a zip archive"),
        (lambda data: data[128:], "is neither text nor"),
    ],
)
def test_damaged_npy(saved, compress, damage, words):
    with pytest.raises(ValueError, match=f"x.npy {words}"):
        read(saved(X, compress=lambda data: compress(damage(data))), 6)


@pytest.mark.parametrize("name", ["x.npy.gz", "x.txt.gz"])
@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_damaged_compression(saved, name, compress):
    with pytest.raises(OSError, match=f"{name} is damaged or cut short"):
        read(saved(X, name, lambda data: compress(data)[:-4]), 6)
    with pytest.raises(OSError, match=name):
        read(saved(X, name, lambda data: compress(data)[:-8] + b"\xff" * 8), 6)


@pytest.mark.parametrize("short", ["a.npy", "a.txt"])
@pytest.mark.parametrize("long", ["b.npy", "b.txt"])
@pytest.mark.parametrize("length", [4, 22])
def test_variables_of_unequal_length(saved, small_buffers, short, long, length):
    files = {"b": saved(X, long), "a": saved(X[:length], short)}
    place = f"line {length}" if "txt" in short else "of shape .*"
    with pytest.raises(
        ValueError, match=f"'a' ends in .*{short}, {place}, after {length} .*{long}"
    ):
        list(feed(files, {"a": 6, "b": 6}, 4, drop_last=True))


@pytest.mark.parametrize("name", ["x.npy", "x.txt"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_other_file_systems(saved, small_buffers, tmp_path, name, compress):
    path = saved(np.asfortranarray(X), name, compress)
    url = f"memory://{tmp_path.name}/{name}"
    fsspec.filesystem("memory").pipe(url, path.read_bytes())
    batches = list(feed({"a": url, "b": url}, {"a": (2, 3), "b": (2, 3)}, 4))
    for variable in "ab":
        assert np.array_equal(np.concatenate([batch[variable] for batch in batches]), X)
    fs = fsspec.filesystem("dir", path=str(tmp_path), target_protocol="file")
    assert np.array_equal(read(name, (2, 3), fs=fs), X)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_member_of_an_archive(tmp_path, save):
    x = np.arange(10_000.0).reshape(-1, 2)
    save(path := tmp_path / "z.npz", x=x, y=x.T)
    for file in (f"zip://x.npy::{path}", (path, "x")):
        assert np.array_equal(read(file, 2, 1000), x)
    assert np.array_equal(read((path, "y"), 5000), x.T)
    with pytest.raises(ValueError, match=r"holds 'x', 'y'. Choose one with \(path, name\)"):
        read(path, 2)


@pytest.mark.parametrize("kind", STORES)
def test_arrays_in_any_format(tmp_path, small_buffers, kind):
    path = STORES[kind](tmp_path, X)
    for dims in [(2, 3), (), (6,)]:
        assert_same(read(path, dims), X.reshape(-1, *dims))


def test_columns_of_stored_arrays(saved, small_buffers):
    matrix = X.reshape(23, 6)
    assert_same(read(saved(matrix), 2, columns=[-1, 1]), matrix[:, [5, 1]])
    records = np.zeros(23, [("name", "U3"), ("n", ">i2"), ("v", "f4")])
    records["n"], records["v"] = np.arange(23), X[:, 0, 0]
    assert_same(read(saved(records), 2, columns=["v", 1]), np.c_[X[:, 0, 0], np.arange(23)])
    with pytest.raises(TypeError, match=r"Choose from \('name', 'n', 'v'\) with columns="):
        read(saved(records), 2)
    with pytest.raises(ValueError, match="columns is for a matrix"):
        read(saved(X), 2, columns=[0, 1])


def test_text_from_a_pipe():
    out, into = os.pipe()
    os.write(into, gzip.compress(b"x y\n1 2\n3 4\n"))
    os.close(into)
    try:
        assert read(f"/dev/fd/{out}", 2).tolist() == [[1, 2], [3, 4]]
    finally:
        os.close(out)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "one line", "gzip", "C", "F"])
def test_memory_does_not_grow_with_the_file(saved, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(arrays, "_WINDOW", 1 << 20)
    rows, path = 400_000, tmp_path / "x"
    if kind in "CF":
        path = saved(np.full((rows, 20), 1.25, order=kind))
    else:
        text = (b"1.250000 " * 20 + (b"" if kind == "one line" else b"\n")) * rows
        path.write_bytes(gzip.compress(text, 1) if kind == "gzip" else text)
    tracemalloc.start()
    try:
        total = sum(batch["x"].sum() for batch in feed({"x": path}, {"x": 20}, 1000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == rows * 25
    assert peak < rows * 20 * 8 / 3


class Watched(LocalFileSystem):
    cachable = False

    def _open(self, *args, **options):
        self.file = super()._open(*args, **options)
        return self.file


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("ending", ["close", "drop", "drop unused", "finish"])
def test_it_reads_ahead_and_leaves_nothing_behind(saved, ending):
    fs, size = Watched(), feeding._CHUNK_VALUES
    batches = feed({"x": saved(np.ones(4 * size))}, {"x": ()}, size, fs=fs)
    if ending != "drop unused":
        next(batches)
        eventually(lambda: fs.file.tell() > 2 * size * 8)
        assert fs.file.tell() < 3 * size * 8
    if ending == "close":
        batches.close()
    elif ending == "finish":
        assert len(list(batches)) == 3
    else:
        del batches
    eventually(lambda: fs.file.closed)
    eventually(lambda: not any("feed" in thread.name for thread in threading.enumerate()))


def test_an_unfinished_feed_neither_blocks_exit_nor_starts_mpi(saved, tmp_path):
    program = f"""
        import sys
        from mpicoll.io import feed, write
        batches = feed({{"x": {str(saved(np.ones(10**6)))!r}}}, {{"x": 1}}, 2)
        write(None, "memory://x.h5", {{"x": next(batches)["x"]}})
        remote = feed({{"x": "memory://x.h5"}}, {{"x": 1}}, 2)
        print(next(remote)["x"].tolist(), "mpi4py.MPI" in sys.modules)
    """
    done = jobs.run([jobs.BIN / "python", jobs.script(tmp_path, program)])
    assert (done.stdout, done.stderr) == ("[[1.0], [1.0]] False\n", "")


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"files": ["x.txt"]}, TypeError, "files must be a dict"),
        ({"files": {}, "dims": {}}, ValueError, "files is empty"),
        ({"files": {"x": ["a", "b"]}}, TypeError, "a path or a URL"),
        ({"files": {"x": "absent.txt"}}, FileNotFoundError, "absent.txt"),
        ({"files": {"x": "memory://absent.txt"}}, FileNotFoundError, "absent.txt"),
        ({"files": {"x": "/"}}, IsADirectoryError, "'/'"),
        ({"dims": {"y": 6}}, ValueError, r"files names \['x'\], but dims names \['y'\]"),
        ({"dims": {"x": (-1, 6)}}, ValueError, r"dims\['x'\] must be at least 1, not -1"),
        ({"dims": {"x": 6.0}}, TypeError, "must be an integer, not 6.0"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"dtype": "U3"}, TypeError, "not <U3"),
        ({"dtype": complex}, TypeError, "x.txt is text"),
        ({"dtype": {"y": int}}, ValueError, r"dtype names \['y'\]"),
        ({"decimal": ";"}, ValueError, "not ';'"),
        ({"skip_lines": 24}, ValueError, "has 23 lines, but skip_lines is 24"),
    ],
)
def test_bad_arguments_raise_before_the_loop(saved, change, error, words):
    arguments = {"files": {"x": saved(X, "x.txt")}, "dims": {"x": 6}, "batch_size": 4}
    with pytest.raises(error, match=f"feed: .*{words}"):
        feed(**arguments | change)
