"""A series under kills, full disks and readers, on other file systems, and in VTK."""

import collections
import os
import shutil
import sys
import uuid

import fsspec
import jobs
import netCDF4
import numpy as np
import pytest
import small_disk
import xarray as xr
import zarr
from fsspec.implementations.local import LocalFileSystem

from mpicoll import io
from mpicoll.io._arrays import exchange
from mpicoll.io._storage import local
from mpicoll.io._writers import draft
from mpicoll.io._writers import zarr as zarr_writer

each_format = pytest.mark.parametrize("name", ["run.nc", "run.zarr"])

# Every cell of a step holds its time, so a reader can tell a step that is not whole.
KILLABLE = """
    import os, signal, sys
    import numpy as np, zarr
    import mpicoll
    from mpicoll import io

    def step(time, length=5):
        return {"u": io.Block(np.full((1, length), float(time))), "v": np.full(3, time, "i2")}

    def killed(call, moment):
        \"\"\"Dies before this call of the system, counted from 0. Gives how many there were.\"\"\"
        calls = []

        def count(frame, event, function):
            changes = ("pwrite", "write", "truncate", "replace", "unlink", "fdatasync")
            if event == "c_call" and function.__name__ in changes:
                if len(calls) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
                calls.append(function)

        sys.setprofile(count)
        call()
        sys.setprofile(None)
        return len(calls)
"""


def whole_steps(path):
    """The times that xarray finds, each of which must have its whole step."""
    own = []
    if str(path).endswith(".zarr"):  # A reader that ignores the consolidated metadata.
        own = zarr.open_array(os.path.join(path, "u"), mode="r")[...]
    with xr.open_dataset(path, decode_times=False) as found:
        times = found.time.values.tolist()
        for name in "uv":
            assert [np.unique(each).tolist() for each in found[name].values] == [[t] for t in times]
    assert [np.unique(each).tolist() for each in own] == [[t] for t in times[: len(own)]]
    return times


def goes_on(path):
    shape = io.info(None, path)["u"].shape[1:]
    with io.Series(None, path) as series:
        times = series.times
        series.append(9, {"u": np.full(shape, 9.0), "v": np.full(3, 9, "i2")})
    assert whole_steps(path) == [*times, 9]
    assert not list(path.rglob("*.tmp"))


@each_format
@pytest.mark.parametrize(
    ("before", "call", "outcomes"),
    [
        (0, "series.append(1, step(1))", [None, [], [1]]),
        (2, "series.append(3, step(3))", [[1, 2], [1, 2, 3]]),
        (3, "series.truncate(1)", [[1, 2, 3], [1]]),
    ],
    ids=["first step", "later step", "truncate"],
)
@pytest.mark.slow
def test_a_kill_at_every_moment_loses_at_most_one_step(tmp_path, name, before, call, outcomes):
    source = f"""{KILLABLE}
    for moment in range(200):
        if not (child := os.fork()):
            series = io.Series(None, f"{{moment}}/{name}")
            for time in range(1, {before} + 1):
                series.append(time, step(time))
            killed(lambda: {call}, moment)
            os._exit(0)
        if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
            print(moment)
            sys.exit(status)
    """
    done = jobs.run([sys.executable, jobs.script(tmp_path, source)], cwd=tmp_path, timeout=200)
    paths = [tmp_path / str(moment) / name for moment in range(int(done.stdout) + 1)]
    found = [outcomes.index(whole_steps(path) if path.exists() else None) for path in paths]
    assert found == sorted(found) and set(found) == set(range(len(outcomes)))
    for path in filter(os.path.exists, paths):
        goes_on(path)


@pytest.mark.parametrize(
    ("name", "victim", "share"),
    [("run.nc", 0, 0.99), ("run.nc", 1, 0.0), ("run.zarr", 0, 0.4), ("run.zarr", 1, 0.99)],
)
@pytest.mark.slow
def test_a_rank_is_killed_while_all_write_a_step(tmp_path, job, name, victim, share):
    source = f"""{KILLABLE}
    comm = mpicoll.init()
    series = io.Series(comm, "{name}")
    series.append(1, step(1, 600_000))
    moments = killed(lambda: series.append(2, step(2, 600_000)), None)
    moment = int({share} * moments) if comm.rank == {victim} else None
    killed(lambda: series.append(3, step(3, 600_000)), moment)
    comm.print("survived")
    """
    done = job(2, source, check=False, timeout=120)
    assert done.returncode and "survived" not in done.stdout
    assert whole_steps(tmp_path / name) == ([1, 2, 3] if (victim, share) == (0, 0.99) else [1, 2])
    goes_on(tmp_path / name)


@pytest.mark.slow
def test_a_full_disk_loses_only_the_step(tmp_path):
    source = """
        import errno, os, shutil
        import numpy as np, pytest, xarray
        import mpicoll
        from mpicoll import io

        comm = mpicoll.init()
        for name in "disk/run.nc", "disk/run.zarr":
            for length in 20_000, 150_000:
                def noise(time):
                    return np.random.default_rng(time).random((2, length))

                def append(time):
                    series.append(time, {"u": io.Block(noise(time)[comm.rank, None])})

                if comm.rank == 0:
                    with open("disk/ballast", "wb") as file:
                        file.write(bytes(3 << 20))
                series = io.Series(comm, name)
                with pytest.raises(OSError, match=f"{name}.*No space left") as caught:
                    for time in range(100):
                        append(time)
                assert caught.value.errno == errno.ENOSPC and time
                assert series.times == io.Series(comm, name).times == list(range(time))
                if comm.rank == 0:
                    os.remove("disk/ballast")
                append(time)
                with xarray.open_dataset(name) as found:
                    assert np.array_equal(found.u, [noise(t) for t in range(time + 1)])
                comm.barrier()
                if comm.rank == 0:
                    shutil.rmtree(name) if os.path.isdir(name) else os.remove(name)
    """
    small_disk.run(tmp_path, source, "8m", timeout=200)


@each_format
def test_a_reader_sees_whole_steps_between_any_two_writes(tmp_path, monkeypatch, name):
    path, seen, pwrite = tmp_path / name, [], os.pwrite
    monkeypatch.setattr(zarr_writer, "_CHUNK_BYTES", 16)
    series = io.Series(None, path)

    def append(time):
        series.append(time, {"u": np.full(5, float(time)), "v": np.full(3, time, "i2")})

    def read_first(*arguments):
        seen.append(whole_steps(path))
        assert io.Series(None, path).times == seen[-1]
        return pwrite(*arguments)

    append(1)
    with xr.open_dataset(path, decode_times=False, cache=False) as kept_open:
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", read_first)
            append(2)
            append(3)
        assert kept_open.u.values.tolist() == [[1] * 5]
    assert seen == sorted(seen) and seen[0] == [1] and seen[-1] == [1, 2]
    assert whole_steps(path) == [1, 2, 3]


@each_format
def test_a_second_writer_is_refused_between_any_two_writes(tmp_path, monkeypatch, name):
    path, refusals, pwrite = tmp_path / name, [], os.pwrite

    def append(series, time):
        series.append(time, {"u": np.full(5, float(time)), "v": np.full(3, time, "i2")})

    def intrude(*arguments):
        second = io.Series(None, path)
        for call in lambda: append(second, 9), lambda: second.truncate(0):
            with pytest.raises(OSError, match="being written by another job") as caught:
                call()
            refusals.append(caught)
        return pwrite(*arguments)

    append(first := io.Series(None, path), 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", intrude)
        append(first, 2)
        first.truncate(1)
        append(first, 3)
    assert refusals and whole_steps(path) == [1, 3]

    (second := io.Series(None, path)).truncate(1)
    append(second, 4)  # The file has as many steps as the first writer left in it.
    with pytest.raises(OSError, match="has been changed"):
        append(first, 5)
    assert whole_steps(path) == [1, 4]


@each_format
def test_a_new_series_does_not_replace_one_that_has_just_appeared(tmp_path, monkeypatch, name):
    path, rename = tmp_path / name, draft.Beside._rename
    io.Series(None, tmp_path / f"other-{name}").append(1, {"e": 1})

    def overtaken(*arguments):
        os.rename(tmp_path / f"other-{name}", path)
        rename(*arguments)

    monkeypatch.setattr(draft.Beside, "_rename", overtaken)
    with pytest.raises(FileExistsError, match="no longer free"):
        io.Series(None, path).append(2, {"e": 2})
    assert io.read(None, path, name="e").tolist() == [1] and os.listdir(tmp_path) == [name]


@each_format
@pytest.mark.slow
def test_readers_in_other_processes_follow_a_running_job(tmp_path, job, name):
    source = f"""{KILLABLE}
    comm = mpicoll.init()
    series = io.Series(comm, "{name}")
    for time in range(1, 150):
        series.append(time, step(time, 70_000))
        if comm.broadcast_object(os.path.exists("stop")):
            break
    """
    path, counts = tmp_path / name, set()
    command = ["mpiexec", "-n", 2, sys.executable, jobs.script(tmp_path, source)]
    with open(tmp_path / "log", "w") as log:
        writer = jobs.start(command, tmp_path, log)
    try:
        while len(counts) < 5 and writer.poll() is None:
            if path.exists() and (times := whole_steps(path)):
                counts.add(len(times))
                assert len(np.unique(io.read(None, path, name="u", index=-1))) == 1
    finally:
        (tmp_path / "stop").touch()
        status = jobs.finish(writer, 120)
    assert status == 0, (tmp_path / "log").read_text()
    assert len(counts) > 1


@each_format
def test_read_bears_with_a_new_step_but_not_with_a_lost_one(tmp_path, monkeypatch, name):
    series, read = io.Series(None, path := tmp_path / name), exchange.read
    series.append(1, {"e": 1})

    def read_after(change):
        monkeypatch.setattr(exchange, "read", lambda *x: (change(), read(*x)))
        return io.read(None, path, name="e").tolist()

    assert read_after(lambda: series.append(2, {"e": 2})) == [1]
    with pytest.raises((OSError, ValueError), match=name):
        read_after(lambda: series.truncate(1))


@each_format
def test_a_late_step_makes_the_calls_that_an_early_one_does(tmp_path, monkeypatch, name):
    for sync in "fsync", "fdatasync":
        monkeypatch.setattr(os, sync, lambda _: None)
    monkeypatch.setattr(zarr_writer, "_TIMES_IN_CHUNK", 8)
    series, costs = io.Series(None, tmp_path / name), []

    def count(frame, event, function):
        if event == "c_call" and getattr(function, "__module__", None) == "posix":
            costs[-1][function.__name__] += 1

    last = 1000 if name.endswith(".nc") else 50
    for time in range(last):
        if time in (2, last - 1):
            costs.append(collections.Counter())
            sys.setprofile(count)
        series.append(time, {"e": float(time)})
        sys.setprofile(None)
    assert costs[0]["pwrite"] and costs[0] == costs[1]
    assert io.Series(None, tmp_path / name).times == list(range(last))


def test_a_step_is_synced_before_it_is_counted(tmp_path, monkeypatch):
    series, events, pwrite = io.Series(None, tmp_path / "run.nc"), [], os.pwrite
    series.append(0, {"e": 0})

    def noting(descriptor, data, offset):
        events.append("count" if offset == 4 else "data")
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", noting)
    monkeypatch.setattr(os, "fdatasync", lambda _: events.append("sync"))
    series.append(1, {"e": 1})
    assert events == ["data", "data", "sync", "count", "sync"]


def test_only_whole_pages_go_through_the_cache_of_nfs():
    page, draw = os.sysconf("SC_PAGESIZE"), np.random.default_rng(0)
    for _ in range(100):
        file, expected, parts = bytearray(80 * page), bytearray(80 * page), []

        def whole(data, offset, file=file):
            assert offset % page == len(data) % page == 0
            file[offset : offset + len(data)] = data

        def part(data, offset, file=file, parts=parts):
            parts.append(offset)
            file[offset : offset + len(data)] = data

        pages = local._Pages(whole, part)
        for at in draw.integers(page, size=2) + np.array([0, 40 * page]):
            for length in draw.choice([1, 100, page - 1, page, 3 * page + 5], 10):
                expected[at : at + length] = data = draw.bytes(length)
                pages.write(memoryview(data), int(at))
                at += length
        pages.flush()
        assert file == expected and len(parts) <= 4


class Remote(LocalFileSystem):
    """The same files, by way of fsspec."""


@pytest.mark.parametrize("kind", ["folders", "objects"])
def test_a_store_grows_on_other_file_systems(tmp_path, kind):
    fs = Remote() if kind == "folders" else fsspec.filesystem("memory")
    path = str(tmp_path / "run.zarr") if kind == "folders" else f"/{uuid.uuid4()}/run.zarr"
    for times in [1, 2, 3], [3, 4]:
        with io.Series(None, path, coords={"x": [5, 6]}, fs=fs) as series:
            series.truncate(2)
            for time in times:
                series.append(time, {"u": io.Block(np.full(2, time * len(times)), dims="x")})
    assert io.read(None, path, name="time", fs=fs).tolist() == [1, 2, 3, 4]
    assert io.read(None, path, name="u", fs=fs)[:, 0].tolist() == [3, 6, 6, 8]
    with pytest.raises(ValueError, match=r"cannot grow.*\.zarr"):
        io.Series(None, path.replace(".zarr", ".nc"), fs=fs)

    io.write(
        None, path := path.replace(".zarr", ".nc"), {"a": np.ones(3, "i1"), "b": np.ones(2)}, fs=fs
    )
    with netCDF4.Dataset("in memory", memory=fs.cat_file(path)) as file:
        assert (file["a"][:].tolist(), file["b"][:].tolist()) == ([1, 1, 1], [1, 1])


def test_a_damaged_or_foreign_file_is_left_alone(tmp_path):
    io.Series(None, path := tmp_path / "run.nc").append(0, {"u": np.ones(9)})
    data = path.read_bytes()
    for content, error in [
        (data[:-1], "cut short"),
        (b"", "not written by"),
        (b"\x89HDF", "not w"),
    ]:
        path.write_bytes(content)
        with pytest.raises(OSError, match=error):
            io.Series(None, path)
        assert path.read_bytes() == content
    with pytest.raises(ValueError, match=r"must end in \.nc or \.zarr"):
        io.Series(None, tmp_path / "run.h5")


@each_format
def test_a_series_that_is_removed_stops_the_job(tmp_path, name):
    series = io.Series(None, tmp_path / "out" / name)
    series.append(0, {"e": 0})
    shutil.rmtree(tmp_path / "out")
    with pytest.raises(FileNotFoundError, match=name):
        series.append(1, {"e": 1})


def test_a_series_goes_on_after_netcdf4_has_edited_it(tmp_path):
    io.Series(None, path := tmp_path / "run.nc").append(0, {"u": np.zeros(3, "i1")})
    with netCDF4.Dataset(path, "a") as file:
        file.history = "x" * 10_000
    io.Series(None, path).append(1, {"u": np.ones(3, "i1")})
    with netCDF4.Dataset(path) as file:
        assert file["u"][:].tolist() == [[0] * 3, [1] * 3] and len(file.history) == 10_000


def test_what_netcdf_lacks_is_refused(tmp_path):
    for values, message in [
        ({"z": np.ones(2, complex)}, "complex128, which netCDF lacks"),
        ({"t": np.ones(2, "m8[Y]")}, "from days to nanoseconds"),
        ({"a": {"b": np.ones(2)}}, "needs a group"),
        ({"-a": np.ones(2)}, "no such name"),
        ({"a": np.ones((2, 0))}, "'a' is empty"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            io.write(None, tmp_path / "x.nc", values)
    with pytest.raises(ValueError, match="'a' is empty"):
        io.Series(None, tmp_path / "x.nc").append(0, {"a": np.ones(0)})
    assert not os.listdir(tmp_path)
    values = {"none": np.ones((0, 3)), "e\u0301": np.float32(2), "on": True, "list": [1, 2]}
    io.write(None, tmp_path / "x.nc", values)
    with netCDF4.Dataset(tmp_path / "x.nc") as file:
        assert file["none"].shape == (0, 3) and file["\xe9"][...] == 2
        assert (file.on, file.list) == ("true", "[1, 2]")


@pytest.mark.parametrize("time_units", ["days since 2000-01-01", None])
def test_vtk_shows_the_grid_the_units_and_the_steps(tmp_path, time_units):
    netcdf = pytest.importorskip("vtkmodules.vtkIONetCDF", reason="needs the test-vtk extra")
    from vtkmodules.util.numpy_support import vtk_to_numpy
    from vtkmodules.vtkCommonExecutionModel import vtkStreamingDemandDrivenPipeline as Pipeline

    y, x, u = np.array([0.0, 1, 4]), np.arange(4.0) * 10, np.arange(12.0).reshape(3, 4)
    path, coords = tmp_path / "run.nc", {"y": (y, {"units": "m"}), "x": (x, {"units": "m"})}
    with io.Series(None, path, coords=coords, time_units=time_units) as series:
        for time in 0, 0.5, 2:
            block = io.Block(u + time, dims=("y", "x"), attrs={"units": "m/s"})
            series.append(time, {"u": block, "energy": float(time)})
    reader = netcdf.vtkNetCDFCFReader()
    reader.SetFileName(str(path))
    reader.UpdateMetaData()
    reader.SetDimensions("(y, x)")
    reader.UpdateInformation()
    assert reader.GetOutputInformation(0).Get(Pipeline.TIME_STEPS()) == (0, 0.5, 2)
    assert reader.GetTimeUnits() == time_units and reader.QueryArrayUnits("u") == "m/s"
    reader.UpdateTimeStep(0.5)
    grid = reader.GetOutputDataObject(0)
    assert vtk_to_numpy(grid.GetXCoordinates()).tolist() == x.tolist()
    assert vtk_to_numpy(grid.GetYCoordinates()).tolist() == y.tolist()
    assert vtk_to_numpy(grid.GetPointData().GetArray("u")).tolist() == (u + 0.5).ravel().tolist()
