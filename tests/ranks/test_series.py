"""Output in time, and labelled files, as xarray and netCDF4 read them."""

import datetime
import errno
import os
import tracemalloc

import netCDF4
import numpy as np
import pytest
import xarray as xr

from mpicoll import Layout, MismatchError, io
from mpicoll.io._arrays import exchange, tiles
from mpicoll.io._storage import local
from mpicoll.io._writers import zarr as zarr_writer

pytestmark = [
    pytest.mark.transports("shm"),
    pytest.mark.filterwarnings("ignore:Failed to open Zarr"),
]
several = pytest.mark.mpi(min_size=2)

Y, X = np.linspace(-30, 30, 5), np.arange(7, dtype="f4")
COORDS = {"y": (Y, {"units": "degrees_north"}), "x": X}
OURS = ("mpicoll_", "numpy_")
UNITS = "hours since 2000-01-01"


@pytest.fixture(params=[".nc", ".zarr"])
def path(request, shared_path):
    return shared_path / f"run{request.param}"


@pytest.fixture(params=["short", "long"])
def any_length(request, monkeypatch):
    """Rank 0 writes a short step, and all ranks write a long one."""
    if request.param == "long":
        monkeypatch.setattr(tiles, "TILE_BYTES", 100)
        monkeypatch.setattr(tiles, "LARGE_BYTES", 40)
        monkeypatch.setattr(exchange, "_STEP_BYTES", 100)
        monkeypatch.setattr(zarr_writer, "_CHUNK_BYTES", 120)


def field(time):
    return np.arange(35.0).reshape(5, 7) + 100 * time


def block(comm, whole, axis=0, **labels):
    layout = Layout(whole.shape, [comm.size if at == axis else 1 for at in range(whole.ndim)])
    return io.Block(whole[layout.slices(comm.rank)], layout, **labels)


def step(comm, time, axis=0):
    return {
        "u": block(comm, field(time), axis, dims=("y", "x"), attrs={"units": "m/s"}),
        "wet": block(comm, field(time) % 3 == 0, axis, dims=("y", "x")),
        "energy": time / 2,
    }


def assert_holds(comm, path, times):
    with xr.open_dataset(path, decode_times=False) as found:
        assert found.time.values.tolist() == times
        assert found.energy.values.tolist() == [time / 2 for time in times]
        expected = np.reshape([field(time) for time in times], (-1, 5, 7))
        assert np.array_equal(found.u, expected)
        assert found.wet.dtype == bool and np.array_equal(found.wet, expected % 3 == 0)
    comm.barrier()


def snapshot(comm, path):
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    found = {file: file.read_bytes() for file in files if file.is_file()}
    comm.barrier()
    return found


def test_a_series_has_its_labels_and_steps(comm, path, any_length):
    with io.Series(comm, path, coords=COORDS, attrs={"title": "Gyre"}, time_units=UNITS) as series:
        assert series.times == []
        for time in range(3):
            series.append(time, step(comm, time, axis=time % 2))
        assert series.times == [0, 1, 2]
    assert_holds(comm, path, [0, 1, 2])
    with xr.open_dataset(path) as found:
        assert found.u.dims == ("time", "y", "x") and found.u.units == "m/s"
        assert found.title == "Gyre" and found.y.units == "degrees_north"
        assert np.array_equal(found.y, Y) and found.x.dtype == X.dtype
        assert found.time[-1] == np.datetime64("2000-01-01T02")
    assert np.array_equal(io.read(comm, path, None, name="u", index=-1), field(2))
    if path.suffix == ".nc":
        with netCDF4.Dataset(path) as file:
            assert file.dimensions["time"].isunlimited() and file["time"].units == UNITS
            assert np.array_equal(file["u"][1], field(1)) and file["u"].units == "m/s"


def test_it_goes_on_under_other_ranks_and_is_truncated(comm, path, any_length):
    if comm.rank == 0:
        alone = type("Alone", (), {"rank": 0, "size": 1})
        with io.Series(None, path, coords=COORDS, time_units=UNITS) as series:
            for time in range(4):
                series.append(time, step(alone, time))
    comm.barrier()
    with io.Series(comm, path, coords=COORDS) as series:
        assert series.times == [0, 1, 2, 3]
        with pytest.raises(ValueError, match=r"time 3\.0 is not later than 3\.0.*truncate"):
            series.append(3, step(comm, 3))
        series.truncate(1)
        assert_holds(comm, path, [0, 1])
        series.append(1.5, step(comm, 1.5))
        assert_holds(comm, path, [0, 1, 1.5])
        series.truncate(-np.inf)
        assert series.times == []
        series.append(-4, step(comm, -4))
    assert_holds(comm, path, [-4])
    with pytest.raises(ValueError, match="is closed"):
        series.append(9, step(comm, 9))


def test_a_step_that_does_not_fit_writes_nothing(comm, path, any_length):
    series = io.Series(comm, path, coords=COORDS)
    series.append(0, step(comm, 0))
    before, good = snapshot(comm, path), step(comm, 1)
    for change, message in [
        ({"v": 1.0}, "this step has .*'v'"),
        ({"energy": 1}, r"'energy' is int64\[\] in this step, but float64\[\]"),
        ({"energy": np.float16(1)}, "float16"),
        ({"energy": [1.0]}, r"float64\[1\]"),
        ({"u": block(comm, field(1).astype("f4"))}, "float32"),
        ({"u": block(comm, np.zeros((500, 700)))}, r"\[500, 700\]"),
        ({"wet": block(comm, np.zeros((5, 7), "i1"))}, "int8.* but bool"),
        ({"u": block(comm, field(1), dims=("x", "y"))}, "has the dims"),
        ({"u": block(comm, field(1), attrs={"units": "cm/s"})}, "units=cm/s, but has m/s"),
    ]:
        with pytest.raises(ValueError, match=message):
            series.append(1, good | change)
    for time in np.nan, np.inf, "1", 2**53 + 1, datetime.date(2000, 1, 1):
        with pytest.raises((TypeError, ValueError), match="time"):
            series.append(time, good)
    assert snapshot(comm, path) == before
    series.append(1, good | {"u": block(comm, field(1).astype(">f8"))})
    assert_holds(comm, path, [0, 1])


def test_dtypes_that_are_stored_alike_are_told_apart(comm, path):
    pairs = {"f4": "f2", "M8[s]": "i8", "M8[D]": "M8[s]", "i8": "m8[s]", "U1": "S4", "U2": "U3"}
    series = io.Series(comm, path)
    first = {f"v{at}": np.zeros(2, dtype) for at, dtype in enumerate(pairs)}
    series.append(0, first)
    for name, other in zip(first, pairs.values(), strict=True):
        with pytest.raises(ValueError, match=f"'{name}' is .* in this step, but"):
            series.append(1, first | {name: np.zeros(2, other)})


def test_a_repeated_step_is_still_checked(comm, path, any_length):
    series, attrs = io.Series(comm, path), {"units": "m"}
    for time in range(4):
        values = step(comm, time) | {"u": block(comm, field(time), attrs=attrs)}
        series.append(time, dict(reversed(values.items())) if comm.rank else values)
    assert_holds(comm, path, [0, 1, 2, 3])
    if comm.rank == comm.size - 1:
        attrs["units"] = "km"
    with pytest.raises((ValueError, MismatchError), match="km"):
        series.append(4, dict(reversed(values.items())) if comm.rank else values)


@several
def test_ranks_that_differ_are_named(comm, path):
    series = io.Series(comm, path)
    with pytest.raises(MismatchError, match="the dims or attrs of 'u'"):
        series.append(0, {"u": io.Block(np.ones(2), attrs={"rank": comm.rank})})
    assert not path.exists()
    series.append(0, step(comm, 0))
    with pytest.raises(MismatchError, match="append: time"):
        series.append(1 + comm.rank, step(comm, 1))
    with pytest.raises(MismatchError, match="value 'energy'"):
        series.append(1, step(comm, 1) | {"energy": float(comm.rank)})
    for first in 0, 1:
        with pytest.raises(MismatchError, match="call"):
            series.truncate(0) if comm.rank == first else series.append(1, step(comm, 1))
    assert_holds(comm, path, [0])


def test_other_files_grids_and_units_are_refused(comm, path):
    io.write(comm, path, {"u": np.ones(3)})
    with pytest.raises(FileExistsError, match=r"not written by io\.Series"):
        io.Series(comm, path)
    path = path.with_stem("other")
    coords = {"name": ["a", "é"], "lat": block(comm, field(0), dims=("y", "x")), **COORDS}
    io.Series(comm, path, coords=coords, time_units=UNITS).append(0, step(comm, 0))
    assert io.Series(comm, path, coords=coords).times == [0]
    moved = field(0)
    moved[-1, -1] += 1
    for options, message in [
        ({"coords": {"x": X + 1}}, "'x' has other values"),
        ({"coords": {"name": ["a", "e"]}}, "'name' has other values"),
        ({"coords": {"lat": block(comm, moved)}}, "'lat' has other values"),
        ({"coords": {"x": X[1:]}}, "no coordinate 'x' of shape"),
        ({"coords": {"y": (Y, {"units": "km"})}}, "units=km"),
        ({"time_units": "days since 2000-01-01"}, "'time' is given units=days"),
    ]:
        with pytest.raises(ValueError, match=message):
            io.Series(comm, path, **options)


def test_a_second_writer_is_noticed(comm, path):
    first, early = io.Series(comm, path), io.Series(comm, path)
    first.append(0, step(comm, 0))
    with pytest.raises(FileExistsError, match="no longer free"):
        early.append(0, step(comm, 0))
    second = io.Series(comm, path)
    first.append(1, step(comm, 1))
    with pytest.raises(OSError, match="one job at a time"):
        second.append(2, step(comm, 2))
    assert_holds(comm, path, [0, 1])


def fail_write(monkeypatch, number):
    """The disk is full at this process's so-manyth write. Gives a list that counts them."""
    writes, pwrite = [], os.pwrite

    def counted(descriptor, data, offset):
        writes.append(offset)
        if len(writes) == number:
            pwrite(descriptor, data[: len(data) // 2], offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(local.os, "pwrite", counted)
    return writes


def test_a_failed_write_loses_only_its_step(comm, path, any_length, monkeypatch):
    series = io.Series(comm, path)
    series.append(0, step(comm, 0))
    with monkeypatch.context() as patch:
        writes = fail_write(patch, 0)
        series.append(1, step(comm, 1))
    for rank, count in enumerate(comm.allgather_object(len(writes))):
        for number in {1, count} if count else ():
            with monkeypatch.context() as patch, pytest.raises(OSError, match="No space") as caught:
                fail_write(patch, number if comm.rank == rank else 0)
                series.append(2, step(comm, 7))
            assert caught.value.errno == errno.ENOSPC and str(path) in str(caught.value)
            assert series.times == [0, 1]
            assert_holds(comm, path, [0, 1])
    series.append(2, step(comm, 2))
    assert_holds(comm, path, [0, 1, 2])


def test_steps_in_the_background_are_copies(comm, path, monkeypatch):
    x = X.copy()
    with io.Series(comm, path, coords={"x": x}) as series:
        x[:] = 0
        for time in range(3):
            values = step(comm, time)
            handle = series.append(time, values, wait=False)
            values["u"].x[...] = -1
            assert comm.allreduce(1) == comm.size
        assert series.times == [0, 1, 2] and handle.done()
        with monkeypatch.context() as patch:
            fail_write(patch, 1)
            series.append(3, step(comm, 3), wait=False)
            assert series.times == [0, 1, 2]
        with pytest.raises(OSError, match="No space"):  # Nobody has waited for it.
            series.append(4, step(comm, 4))
        series.append(4, step(comm, 4), wait=False)
    assert_holds(comm, path, [0, 1, 2, 4])
    assert np.array_equal(io.read(comm, path, None, name="x"), X)


def test_dates_and_calendars(comm, path):
    with io.Series(comm, path) as series:
        series.append(np.datetime64("2024-02-28T12"), {"n": 1})
        series.append(datetime.date(2024, 2, 29), {"n": 2})
        series.append(datetime.datetime(2024, 3, 1, 6), {"n": 3})
        series.truncate(np.datetime64("2024-02-29"))
    with xr.open_dataset(path) as found:
        assert np.array_equal(found.time, np.array(["2024-02-28T12", "2024-02-29"], "M8[s]"))
    path, coords = path.with_stem("model"), {"time": ([], {"calendar": "360_day"})}
    io.Series(comm, path, coords=coords, time_units="days since 2000-01-01").append(59, {"n": 1})
    with xr.open_dataset(path) as found:
        assert str(found.time.item()) == "2000-02-30 00:00:00"


KINDS = {
    "bool": np.array([True, False, True]),
    **{
        code: np.array([1, 2, 120], code)
        for code in ["i1", "u1", "i2", ">u2", "i4", "u4", "i8", "u8", "f2", ">f4", "f8"]
    },
    "text": np.array(["", "Tromsø", "🌊🌊🌊🌊🌊🌊"]),
    "bytes": np.array([b"a", b"", b"abc"]),
    "dates": np.array(["2020-01-01T00:00:00.000000001", "NaT", "1969-01-01"], "M8[ns]"),
    "days": np.array(["2020-01-01", "2020-03-01", "1900-01-01"], "M8[D]"),
    "waits": np.array([1, -2, 90], "m8[m]"),
}


def test_xarray_reads_each_dtype_as_it_was_given(comm, path, any_length):
    named = {f"v_{name.lstrip('>')}": x for name, x in KINDS.items()}
    values = {name: block(comm, x, dims="n") for name, x in named.items()}
    io.write(comm, path, values)
    with io.Series(comm, in_time := path.with_stem("steps")) as series:
        series.append(0, values)
        series.append(1, values)
    with xr.open_dataset(path) as whole, xr.open_dataset(in_time) as steps:
        for name, x in named.items():
            for found in whole[name], steps[name][0], steps[name][1]:
                assert found.dims == ("n",)
                assert found.dtype.kind in (x.dtype.kind, "O"), name
                np.testing.assert_array_equal(found.values, x, name)


def test_an_xarray_dataset_comes_back_identical(comm, path):
    given = xr.Dataset(
        {
            "u": (("y", "x"), field(0), {"units": "K", "range": np.array([1, 2], "i2")}),
            "rain": (("month", "station"), np.ones((2, 3), "f4"), {"note": "é"}),
        },
        coords={
            "y": ("y", Y, {"units": "km"}),
            "lat": (("y", "x"), field(1)),
            "station": np.array(["Oslo", "Tromsø", "Å"], object),
            "month": np.array(["2020-01", "2020-02"], "M8[ns]"),
            "depth": 5.0,
        },
        attrs={"title": "Gyre", "dt": 0.5},
    )
    rows = Layout((5, 7), (comm.size, 1))
    values = {"u": io.Block(given.u[rows.slices(comm.rank)], rows), "rain": given.rain}
    io.write(comm, path, values, coords=given.coords, attrs=given.attrs)
    with xr.open_dataset(path) as found:
        found.to_netcdf(path.with_name(f"copy{comm.rank}.nc"))
        for each in found.variables.values():
            each.attrs = {k: x for k, x in each.attrs.items() if not k.startswith(OURS)}
        xr.testing.assert_identical(found, given)
    if path.suffix == ".nc":
        with netCDF4.Dataset(path) as file:
            assert file["station"][:].tolist() == ["Oslo", "Tromsø", "Å"]
            month = file["month"]
            assert str(netCDF4.num2date(month[1], month.units)) == "2020-02-01 00:00:00"


@pytest.mark.parametrize("suffix", [".nc", ".zarr", ".h5"])
def test_write_stores_labels_and_missing_cells(comm, shared_path, suffix):
    path, u = shared_path / f"u{suffix}", field(0).astype("f4")
    u[0, 0] = 1e20
    values = {"u": block(comm, u, dims=("y", "x"), attrs={"_FillValue": 1e20}), "step": 30}
    attrs = {"title": "Gyre", "made": datetime.date(2020, 1, 2)}
    io.write(comm, path, values, coords=COORDS, attrs=attrs)
    assert io.info(comm, path)["u"].dims == ("y", "x")
    u[0, 0] = np.nan
    np.testing.assert_array_equal(io.read(comm, path, None, name="u"), u)
    with xr.open_dataset(path) as found:
        np.testing.assert_array_equal(found.u, u)
        assert found.u.dims == ("y", "x") and found.y.units == "degrees_north"
        assert (found.title, found.step, found.made) == ("Gyre", 30, "2020-01-02")


def test_a_rank_with_no_data_needs_no_labels(comm, path):
    last = comm.rank == comm.size - 1
    x = xr.DataArray([1, 2], dims="n", attrs={"units": "m"}) if last else np.array([])
    with io.Series(comm, path) as series:
        series.append(0, {"x": io.Block(x)})
        series.append(1, {"x": io.Block(x)})
        series.append(2, {"x": io.Block(x)}, wait=False)
    with xr.open_dataset(path) as found:
        assert found.x.dims == ("time", "n") and found.x.values.tolist() == [[1, 2]] * 3


def test_labels_that_cannot_be_stored_are_refused(comm, path):
    u = field(0)
    for values, options, message in [
        ({"u": block(comm, u, dims="y")}, {}, r"dims \('y',\), but the shape \(5, 7\)"),
        ({"u": block(comm, u, dims=("x", "y"))}, {"coords": COORDS}, "'[xy]' has length"),
        ({"u": block(comm, u, dims=(0, 1))}, {}, "tuple of names"),
        ({"u": block(comm, u, dims=("a/b", "x"))}, {}, "no such name"),
        ({"u": block(comm, u, attrs={"f": print})}, {}, "attribute 'f' of 'u'"),
        ({"u": block(comm, u.astype("i1"), attrs={"_FillValue": -999})}, {}, "no value of int8"),
        ({"x": X}, {"coords": COORDS}, "both a value and a coordinate"),
        ({"y": np.float64(1), "u": block(comm, u, dims=("y", "x"))}, {}, "name of a dimension"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            io.write(comm, path, values, **options)
        with pytest.raises((TypeError, ValueError), match=message):
            io.Series(comm, path, **options).append(0, values)
    with pytest.raises(ValueError, match="dimension 'time'"):
        io.Series(comm, path).append(0, {"u": block(comm, u, dims=("time", "x"))})
    assert not os.listdir(path.parent)


def test_the_memory_of_an_append_does_not_grow_with_the_step(comm, path, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 256 << 10)
    monkeypatch.setattr(zarr_writer, "_CHUNK_BYTES", 256 << 10)
    layout = Layout((1024, 1024 * comm.size), (1, comm.size))
    values = {"u": io.Block(np.ones((1024, 1024)), layout)}
    series = io.Series(comm, path)
    series.append(0, values)
    tracemalloc.start()
    try:
        series.append(1, values)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values["u"].x.nbytes / 2
