"""io.read in one process. tests/ranks/test_files.py has the tests of several."""

import importlib.util
import mmap
import os
import sys
from pathlib import Path

import formats
import fsspec
import h5py
import numpy as np
import pytest
import zarr
from checkpoints import assert_same, flip, numbered
from formats import STORES

from mpicoll import CheckpointError, io
from mpicoll.io._arrays import exchange, long_doubles, ranges, tiles
from mpicoll.io._formats import contiguous, source

X = numbered(5, 4, 3)
RECORD = np.dtype([("id", ">i2"), ("v", "f4", 2), ("温度", "f8")], align=True)


@pytest.mark.parametrize("kind", STORES)
def test_each_format_from_a_path_or_a_url(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 100)
    path = STORES[kind](tmp_path, X)
    assert io.info(None, path) == {"x": (X.shape, X.dtype)}
    assert_same(io.read(None, path), X)
    url = f"memory://{tmp_path.name}/{path.name}"
    fsspec.filesystem("memory").put(str(path), url, recursive=True)
    out = np.zeros((5, 6, 3), ">f8")
    assert io.read(None, url, None, name="x", out=out[:, 1:-1]).base is out
    np.testing.assert_array_equal(out, np.pad(X, [(0, 0), (1, 1), (0, 0)]))


@pytest.mark.parametrize("kind", STORES)
def test_an_index_selects_as_numpy_s_does(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 100)
    x = numbered(9, 8, 7)
    path = STORES[kind](tmp_path, x)
    for index in formats.indices(x.shape, 8 if "zarr" in kind else 40):
        assert_same(io.read(None, path, index=index), np.array(x[index]))


@pytest.mark.parametrize(
    ("index", "error", "words"),
    [
        (5, IndexError, r"x.npy: index 5 lies outside shape \(5, 4, 3\)"),
        (np.s_[..., -4], IndexError, "lies outside"),
        ((0, 0, 0, 0), IndexError, "too many entries"),
        ((..., 0, ...), IndexError, "too many entries"),
        (np.s_[::0], ValueError, "a step other than 0"),
        *[(odd, TypeError, "integers, slices") for odd in ([0], True, np.s_[:1.5], (None,), X)],
    ],
)
def test_a_bad_index(tmp_path, index, error, words):
    with pytest.raises(error, match=words):
        io.read(None, formats.npy(tmp_path, X), index=index)


@pytest.mark.parametrize("kind", ["npy", "hdf5", "hdf5 small chunks", "netcdf records"])
def test_little_else_than_the_index_is_read(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(contiguous, "_SMALLEST_MAP", np.inf)  # What is mapped is not counted.
    x = np.random.default_rng(0).random((40, 20_001))
    chunked = kind == "hdf5 small chunks"
    path = formats.hdf5(tmp_path, x, chunks=(2, 100)) if chunked else STORES[kind](tmp_path, x)
    io.read(None, path, index=0)
    for index in (7, np.s_[::-39], np.s_[:, 10:20], np.s_[:, ::10_000]):
        before = formats.bytes_read()
        assert_same(io.read(None, path, index=index), np.array(x[index]))
        assert formats.bytes_read() - before < x.nbytes / 8


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("kind", ["npy", "npy fortran", "npz", "hdf5", "hdf5 gzip"])
@pytest.mark.parametrize("dtype", ["?", ">i4", "f2", ">c16", "g", "S3", RECORD], ids=str)
def test_dtypes_are_those_stored(tmp_path, kind, dtype):
    assert_same(io.read(None, STORES[kind](tmp_path, X.astype(dtype))), X.astype(dtype))


@pytest.mark.parametrize("make", [formats.npy, formats.npz, formats.hdf5, formats.store])
@pytest.mark.parametrize("x", [np.array(2.5), np.empty((0, 3), "i2")], ids=["scalar", "empty"])
def test_scalars_and_empty_arrays(tmp_path, make, x):
    assert_same(io.read(None, make(tmp_path, x)), x)


@pytest.mark.parametrize("can_map", [True, False])
def test_a_large_file_is_mapped_a_window_at_a_time(tmp_path, monkeypatch, can_map):
    lengths, real = [], mmap.mmap

    def noting(descriptor, length, **options):
        lengths.append(length)
        if not can_map:
            raise OSError(19, "No such device")
        return real(descriptor, length, **options)

    x = numbered(300, 1001)
    path = formats.npy(tmp_path, np.asfortranarray(x))
    monkeypatch.setattr(mmap, "mmap", noting)
    monkeypatch.setattr("mpicoll.io._formats.contiguous._Mapped.access", ranges.LOCAL)
    assert_same(io.read(None, path), x)
    assert len(lengths) == 3 and max(lengths) < 1.01 * ranges.LOCAL.window_bytes


def test_hdf5_whose_bytes_are_not_where_or_as_numpy_has_them(tmp_path):
    other = formats.hdf5(tmp_path, X)
    with h5py.File(tmp_path / "odd.h5", "w") as file:
        file["padding"] = np.ones(1000)
        file.create_dataset("unwritten", (3,), "i4", fillvalue=7)
        file.create_dataset("vectors", (2,), "(3,)f8")[...] = X[:2, 0]
        file.create_dataset("outside", data=X, external=tmp_path / "raw")
        file["linked"], file["soft"] = h5py.ExternalLink("x.h5", "x"), h5py.SoftLink("/unwritten")
        file["nowhere"], file["null"] = h5py.SoftLink("/absent"), h5py.Empty("f4")
        narrow = h5py.h5t.STD_I16LE.copy()
        narrow.set_precision(12)
        narrow.set_offset(4)
        h5py.h5d.create(file.id, b"bits", narrow, h5py.h5s.create_simple((2,)))
        file["bits"][...] = [1, -2]
        layout = h5py.VirtualLayout(X.shape, "f8")
        layout[...] = h5py.VirtualSource("x.h5", "x", X.shape)
        file.create_virtual_dataset("virtual", layout)
        file["words"] = ["a", "bc"]
    expected = dict.fromkeys(["outside", "linked", "virtual"], X)
    expected |= dict.fromkeys(["unwritten", "soft"], np.full(3, 7, "i4"))
    expected |= {"vectors": X[:2, 0], "bits": np.array([1, -2], "i2")}
    assert io.info(None, tmp_path / "odd.h5").keys() == {*expected, "padding", "words"}
    for name, x in expected.items():
        assert_same(io.read(None, tmp_path / "odd.h5", name=name), x)
    with pytest.raises(TypeError, match="strings of varying length"):
        io.read(None, tmp_path / "odd.h5", name="words")
    other.unlink()
    with pytest.raises(FileNotFoundError, match=r"data in x\.h5, which is missing"):
        io.read(None, tmp_path / "odd.h5", name="virtual")


def test_a_store_that_is_an_array_or_lacks_chunks(tmp_path):
    array = zarr.create_array(tmp_path / "a", shape=(4,), chunks=(2,), dtype="i4", fill_value=7)
    array[2:] = 1
    assert io.read(None, tmp_path / "a").tolist() == [7, 7, 1, 1]
    assert_same(io.read(None, formats.store(tmp_path, X) / "x"), X)


@pytest.mark.filterwarnings("ignore")
def test_the_files_that_h5py_and_scipy_ship():
    roots = [Path(importlib.util.find_spec(name).origin).parent for name in ("h5py", "scipy")]
    ends = {".h5", ".npy", ".npz"}
    paths = [p for root in roots for p in root.rglob("*.[hn][5p]*") if p.suffix in ends]
    count = 0
    for path in (path for path in paths if path.stat().st_size < 100_000):
        theirs = h5py.File(path) if path.suffix == ".h5" else np.load(path, allow_pickle=False)
        for name, (_, dtype) in list(io.info(None, path).items())[:3]:
            if not dtype.hasobject:
                expected = theirs if path.suffix == ".npy" else theirs[name][...]
                assert_same(io.read(None, path, name=name), expected)
                count += 1
    assert count


@pytest.mark.parametrize("kind", ["npy", "npz", "hdf5", "zarr 3"])
def test_mistakes_are_answered_with_the_remedy(tmp_path, kind):
    path = STORES[kind](tmp_path, X)
    for name in ("y", "", "..", "x/y"):
        with pytest.raises(ValueError, match=f"^read: {path} has no array named .*It holds 'x'"):
            io.read(None, path, name=name)
    with pytest.raises(CheckpointError, match=r"not a checkpoint\. Read it with io\.read"):
        io.load(None, path)
    with pytest.raises(TypeError, match="out has dtype float32"):
        io.read(None, path, out=np.zeros(X.shape, "f4"))
    with pytest.raises(ValueError, match="axis is 3"):
        io.read(None, path, 3)


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        (b"1,2\n", ValueError, "For text, use io.feed"),
        (b"", ValueError, "is not .npy"),
        (b"CDF\1\0\0\0\0", ValueError, "damaged netCDF header: the file ends"),
        (None, FileNotFoundError, "No such file"),
    ],
)
def test_what_is_no_array_file(tmp_path, content, error, words):
    if content is not None:
        (tmp_path / "x").write_bytes(content)
    with pytest.raises(error, match=words):
        io.read(None, tmp_path / "x")


def test_a_checkpoint_or_a_pickle_is_not_read(tmp_path):
    io.save(None, tmp_path / "c", {"x": X})
    with pytest.raises(OSError, match=r"a checkpoint\. Read it with io\.load"):
        io.read(None, tmp_path / "c")
    with pytest.raises(CheckpointError, match="no complete checkpoint"):
        io.info(None, tmp_path)
    with pytest.raises(TypeError, match="Python objects"):
        io.read(None, formats.npy(tmp_path, np.array([{}])))


@pytest.mark.parametrize("kind", ["npy", "npy gzip", "npz", "hdf5", "hdf5 gzip", "zarr 3"])
def test_a_file_that_is_cut_short_raises(tmp_path, kind):
    path = STORES[kind](tmp_path, X)
    file = path / "x/c/1/1/1" if path.is_dir() else path
    os.truncate(file, file.stat().st_size - 3)
    with pytest.raises((OSError, ValueError), match=str(path)):
        io.read(None, path)


def test_an_archive_s_checksum_is_verified(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=numbered(5000))
    flip(path, 20_000)
    for where in (path, f"zip://x.npy::{path}"):
        with pytest.raises(OSError, match=r"is damaged.*CRC"):
            io.read(None, where)
        with pytest.raises(OSError, match=r"is damaged.*CRC"):
            io.read(None, where, index=slice(3))


@pytest.mark.skipif(long_doubles.NATIVE != "x87", reason="needs x86's long double")
def test_another_processor_s_long_doubles_are_refused(tmp_path):
    binary128_one = np.frombuffer(bytes(14) + b"\xff\x3f", "<f16")
    third = np.frombuffer(b"\x55" * 14 + b"\xfd\x3f", "<f16")
    with pytest.raises(ValueError, match="not in this processor's format"):
        io.read(None, formats.npy(tmp_path, np.concatenate([binary128_one, third])))


@pytest.mark.parametrize("kind", ["npy", "hdf5", "hdf5 gzip", "netcdf", "zarr 3"])
@pytest.mark.parametrize("remote", [False, True])
def test_a_file_that_changes_while_it_is_read_raises(tmp_path, monkeypatch, kind, remote):
    path, read = STORES[kind](tmp_path, X), exchange.read
    url = f"memory://{tmp_path.name}/{path.name}"
    fsspec.filesystem("memory").put(str(path), url, recursive=True)
    (tmp_path / "new").mkdir()
    new = STORES[kind](tmp_path / "new", -X)

    def overwrite_first(*arguments):
        for file in new.rglob("*") if new.is_dir() else [new]:
            inner = str(file).removeprefix(str(new))
            if file.is_file():
                fsspec.filesystem("memory").pipe(url + inner, file.read_bytes())
                Path(f"{path}{inner}").write_bytes(file.read_bytes())
                os.utime(f"{path}{inner}", (1, 1))
        read(*arguments)

    monkeypatch.setattr(exchange, "read", overwrite_first)
    with pytest.raises(OSError, match=r"changed while it was read|cannot be read"):
        io.read(None, url if remote else path)


def test_hdf5_that_is_replaced_as_it_is_opened(tmp_path, monkeypatch):
    path, open_source = formats.hdf5(tmp_path, X), source.open_source

    def replace_after(*arguments):
        opened = open_source(*arguments)
        io.write(None, path, {"padding": np.ones(9), "x": -X})
        return opened

    monkeypatch.setattr(source, "open_source", replace_after)
    assert_same(io.read(None, path, name="x"), -X)


@pytest.mark.parametrize(("kind", "package"), [("hdf5", "h5py"), ("zarr", "zarr")])
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, kind, package):
    path = (formats.hdf5 if kind == "hdf5" else formats.store)(tmp_path, X)
    monkeypatch.setitem(sys.modules, package, None)
    for call in (io.read, lambda comm, path: io.write(comm, path, {"x": -X})):
        with pytest.raises(ImportError, match=rf"pip install 'mpicoll\[{kind}\]'"):
            call(None, path)
    assert os.listdir(tmp_path) == [path.name]
