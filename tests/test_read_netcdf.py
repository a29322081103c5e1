"""Files mean what netCDF4 and xarray say that they mean."""

import pickle
import subprocess
import sys
import threading
import tracemalloc

import formats
import h5py
import jobs
import netCDF4
import numpy as np
import pytest
import xarray
import zarr
from checkpoints import assert_same, numbered

from mpicoll import io
from mpicoll.io._formats import decoding

NAN = np.nan
CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
PACKED = {"scale_factor": np.float32(0.01), "add_offset": np.float32(273)}


def assert_equal(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(
    ("dtype", "stored", "attributes", "meant", "meant_dtype"),
    [
        ("i2", [700, -32767], PACKED, [280, NAN], "f4"),
        ("i2", [700, 30000], {"scale_factor": np.int16(10)}, [7000, 300000], "f8"),
        ("i1", [-36, 5], {"_Unsigned": "true"}, [220, 5], "u1"),
        ("i1", [-36, -1], {"_Unsigned": "true", "_FillValue": -1}, [220, NAN], "f4"),
        ("f4", [1, netCDF4.default_fillvals["f4"]], {}, [1, NAN], "f4"),
        ("f8", [1, netCDF4.default_fillvals["f8"]], {}, [1, NAN], "f8"),
        ("f4", [1, -999], {"valid_range": np.float32([0, 9])}, [1, NAN], "f4"),
        ("f8", [1, -9, -8], {"missing_value": [-9.0, -8.0]}, [1, NAN, NAN], "f8"),
        ("i4", [2**30 + 1, -1], {"_FillValue": -1}, [2**30 + 1, NAN], "f8"),
        ("i4", [1, 2], {"units": "days since 2000-01-01"}, [1, 2], "i4"),
    ],
)
def test_netcdf_is_decoded(tmp_path, form, dtype, stored, attributes, meant, meant_dtype):
    stored, meant = np.array(stored, dtype), np.array(meant, meant_dtype)
    path = formats.netcdf(tmp_path, stored, form, **attributes)
    assert_equal(io.read(None, path), meant)
    assert_equal(io.read(None, path, index=-1), meant[-1, ...])
    assert_equal(io.read(None, path, decode=False), stored)
    assert io.info(None, path)["x"].dtype == meant.dtype
    out = np.zeros((len(meant), 2), meant.dtype.newbyteorder())
    np.testing.assert_array_equal(io.read(None, path, out=out[:, 0]), meant)
    for decode, expected in [(True, meant), ({"x": False}, stored)]:
        [batch] = io.feed({"x": path}, {"x": ()}, 9, dtype=None, decode=decode)
        assert_equal(batch["x"], expected)


@pytest.mark.parametrize("dtype", ["i2", "i4"])
def test_a_large_packed_array_is_decoded_exactly_in_little_memory(tmp_path, dtype):
    x = np.random.default_rng(0).integers(-(2**15), 2**15, (3000, 2000), dtype)
    path = formats.netcdf(tmp_path, x, scale_factor=0.1, add_offset=3.0, valid_min=np.int16(-9))
    tracemalloc.start()
    try:
        found = io.read(None, path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < found.nbytes + (24 << 20)
    with netCDF4.Dataset(path) as file:
        assert_equal(found, file["x"][...].filled(NAN))


def test_the_default_fill_values_are_netcdf_s():
    assert decoding.DEFAULT_FILL.items() <= netCDF4.default_fillvals.items()


def test_what_cannot_be_decoded_raises(tmp_path):
    path = formats.netcdf(tmp_path, np.array([2**53 + 1, 2**60]), "NETCDF4", _FillValue=-1)
    with pytest.raises(ValueError, match=rf"would round {2**53 + 1}\. decode=False"):
        io.read(None, path)
    assert io.read(None, path, index=1) == 2**60
    path = formats.netcdf(tmp_path, np.ones(2, "i2"), scale_factor="ten")
    with pytest.raises(ValueError, match="scale_factor=ten, which is no number"):
        io.read(None, path)
    assert io.info(None, path)["x"].dtype == io.read(None, path, decode=False).dtype


def test_only_what_needs_decoding_needs_the_library(tmp_path, monkeypatch):
    x = np.array([1, netCDF4.default_fillvals["f8"]])
    monkeypatch.setitem(sys.modules, "netCDF4", None)
    assert_equal(io.read(None, formats.hdf5(tmp_path, x)), x)
    assert_equal(io.read(None, formats.netcdf(tmp_path, x, _FillValue=NAN)), x)
    assert_equal(io.read(None, formats.netcdf(tmp_path, x), index=slice(1)), x[:1])
    for attributes in ({}, PACKED):
        with pytest.raises(ImportError, match=r"'x' in .* pip install 'mpicoll\[netcdf\]'"):
            io.read(None, formats.netcdf(tmp_path, x, **attributes))
    assert_equal(io.read(None, tmp_path / "x.nc", decode=False), x)


def test_hdf5_with_netcdf_s_attributes_is_decoded(tmp_path):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["t"], file["half"] = np.array([1, -99], ">i2"), np.array([1, -99], "f2")
        for each in file.values():
            each.attrs.update(scale_factor=[0.5], _FillValue=[-99])
    for name in ("t", "half"):
        assert_equal(io.read(None, path, name=name), np.array([0.5, NAN]))


def test_feed_calls_netcdf4_only_on_the_caller_s_thread(tmp_path, monkeypatch):
    path = formats.netcdf(tmp_path, np.ones(5, "i4"), **PACKED)
    threads, real = set(), netCDF4.Dataset

    def noting(*arguments, **options):
        threads.add(threading.current_thread())
        return real(*arguments, **options)

    monkeypatch.setattr(netCDF4, "Dataset", noting)
    assert len(list(io.feed({"x": path}, {"x": ()}, 2))) == 3
    assert threads == {threading.current_thread()}


@pytest.mark.filterwarnings("ignore:Consolidated")
@pytest.mark.parametrize("version", [2, 3])
def test_xarray_s_zarr_is_decoded(tmp_path, version):
    x = np.array([[280, NAN, 0]])
    data = xarray.Dataset({name: (("y", "x"), x, {"units": "K"}) for name in ("a", "b", "c")})
    packing = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 273, "_FillValue": -9999}
    encoding = {"a": {"_FillValue": -9999}, "b": packing}
    data.to_zarr(path := tmp_path / "x.zarr", zarr_format=version, encoding=encoding)
    for name, info in io.info(None, path).items():
        assert_equal(io.read(None, path, name=name), x)
        assert (info.dtype, info.dims, info.attrs["units"]) == (x.dtype, ("y", "x"), "K")
    assert io.read(None, path, name="a", decode=False).tolist() == [[280, -9999, 0]]


def test_the_fill_value_of_other_zarr_is_a_number(tmp_path):
    x = numbered(4, dtype="i4") * [0, 1, 0, 1]
    assert_equal(io.read(None, formats.store(tmp_path, x, version=2, fill_value=0)), x)
    assert zarr.open(tmp_path / "x.zarr")["x"].fill_value == 0


def make_varied(path, form):
    with netCDF4.Dataset(path, "w", format=form) as file:
        for name, length in {"time": None, "station": 2, "depth": 3}.items():
            file.createDimension(name, length)
        file.title = "Gyre"
        file.createVariable("time", "f8", "time")[:] = range(4)
        file.createVariable("short", "f4", ("time", "depth"))[:3] = numbered(3, 3)
        file.createVariable("count", "i2", ("time", "depth"), fill_value=-1)[:1] = 5
        file.createVariable("depth", "f4", ("station", "depth"))[:] = numbered(2, 3)
        file.createVariable("station", "i1", ("station", "depth"))[:] = numbered(2, 3)
        file.createVariable("température", "f8")[...] = 2.5
        file["short"].setncatts({"units": "°C", "levels": [1.0, 2.0], "n": np.int16(3), "no": ""})
        if form == "NETCDF4":
            file.createGroup("g").createVariable("u", "f8", ("time", "station"))[:2] = 1
    return path


@pytest.mark.parametrize("form", [*CLASSIC, "NETCDF4_CLASSIC", "NETCDF4"])
def test_names_shapes_dims_and_attrs_are_netcdf4_s(tmp_path, form):
    path = make_varied(tmp_path / "x.nc", form)
    described = pickle.loads(pickle.dumps(io.info(None, path)))
    with netCDF4.Dataset(path) as file:
        assert described.keys() == {*file.variables, *["g/u"] * (form == "NETCDF4")}
        for name, info in described.items():
            assert (info.shape, info.dims) == (file[name].shape, file[name].dimensions)
            assert repr(sorted(info.attrs.items())) == repr(sorted(vars(file[name]).items()))
            expected = np.ma.filled(file[name][...].astype("f8"), NAN).astype(info.dtype)
            assert_equal(io.read(None, path, name=name), expected)
    assert np.isnan(io.read(None, path, name="short", index=-1)).all()
    with pytest.raises(ValueError, match="only an attribute"):
        io.read(None, path, name="title")


def test_short_variables_of_netcdf_4_s_own_types(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w") as file:
        file.createDimension("time", None)
        file.createVariable("time", "f8", "time")[:] = range(2)
        file.createVariable("ragged", file.createVLType("i4", "list"), "time")
        kind = file.createEnumType("u1", "sky", {"clear": 0, "unknown": 255})
        file.createVariable("cloud", kind, "time", fill_value=255)[0] = 0
    assert {info.shape for info in io.info(None, path).values()} == {(2,)}
    assert_equal(io.read(None, path, name="cloud"), np.float32([0, NAN]))
    with pytest.raises(TypeError, match="varying length"):
        io.read(None, path, name="ragged")


def test_a_file_that_names_no_axes_has_no_dims(tmp_path):
    io.save(None, tmp_path / "saved", {"x": np.ones(2)})
    makers = formats.npy, formats.hdf5, formats.store
    for path in [tmp_path / "saved", *(make(tmp_path, np.ones(2)) for make in makers)]:
        info = io.info(None, path)["x"]
        assert (info.dims, info.attrs) == (None, {})


@pytest.mark.parametrize("records", [True, "shared"])
@pytest.mark.parametrize("dtype", ["i1", "S1", "u2", "i8", "u8", "f4"])
def test_classic_records_of_any_length(tmp_path, records, dtype):
    x = numbered(5, 3, dtype=dtype)
    path = formats.netcdf(tmp_path, x, "NETCDF3_64BIT_DATA", records)
    assert_same(io.read(None, path, name="x"), x)
    with path.open("r+b") as file:  # As a writer to a stream leaves it.
        file.write(b"CDF\5" + b"\xff" * 8)
    assert_same(io.read(None, path, name="x"), x)
    empty = formats.netcdf(tmp_path, x[:0], "NETCDF3_64BIT_DATA", records)
    assert_same(io.read(None, empty, name="x"), x[:0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", CLASSIC)
def test_a_damaged_classic_header_gives_a_clean_error(tmp_path, form):
    sound = make_varied(path := tmp_path / "x.nc", form).read_bytes()
    rng, refused = np.random.default_rng(0), 0
    words = [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\0\0\0\1", b"\0\1\0\0"]
    tracemalloc.start()
    try:
        for _ in range(50):
            data = bytearray(sound)
            for at in rng.integers(4, len(data), rng.integers(1, 4)):
                change = words[rng.integers(len(words))] if at % 2 else rng.bytes(4)
                data[at - at % 4 : at - at % 4 + 4] = change
            path.write_bytes(data[: rng.integers(4, len(data))] if rng.random() < 0.1 else data)
            try:
                described = io.info(None, path)
            except ValueError as error:
                assert "has a damaged netCDF header" in str(error)
                refused += 1
                continue
            for name, info in described.items():
                try:
                    assert io.read(None, path, name=name).shape == info.shape
                except ValueError as error:
                    assert str(path) in str(error)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 10 < refused < 47 and peak < 8 << 20


@pytest.mark.slow
def test_the_sample_files_of_the_installed_libraries():
    script = jobs.ROOT / "benchmarks/sample_files.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| classic netCDF |" in done.stdout
