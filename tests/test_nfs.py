"""Files, series and checkpoints on NFS, with each rank a client of its own."""

import jobs
import nfs
import pytest

# All checks share one boot, which is slow. Each prints a line on each rank that finds a fault.
COMMON = """
    import contextlib, os, shutil, sys
    from unittest import mock
    import fsspec, h5py, netCDF4, numpy as np, zarr
    import mpicoll
    from mpicoll import io

    comm = mpicoll.init(timeout=120)
    assert len(os.listdir("/proc/fs/nfsd/clients")) == comm.size

    def expect(what, expected, read):
        try:
            found = read()
            if not np.array_equal(found, expected):
                print(f"FAULT on rank {comm.rank}: {what} has other values", flush=True)
        except (OSError, ValueError, mpicoll.Error) as error:
            print(f"FAULT on rank {comm.rank}: {what}: {error}", flush=True)

    def stored(path):
        if path.endswith(".npy"):
            return np.load(path)
        if path.endswith(".zarr"):
            return zarr.open_group(path, mode="r")["x"][...]
        if path.endswith(".nc"):
            with netCDF4.Dataset(path) as file:
                return file["x"][...]
        with h5py.File(path, locking=False) as file:
            return file["x"][...]

    def rows(whole):
        return io.Block(np.array_split(whole, comm.size)[comm.rank])
"""

FILES = f"""
    def check_file(folder, on_server, name, rounds):
        path = f"{{folder}}/{{name}}"
        assert not os.path.exists(path)  # This client now remembers that it is missing.
        for step in range(1, 1 + rounds):
            # Each rank's rows end within a page, and are long enough for it to write them itself.
            whole = np.full((300 + 2 * step, 1000), float(step))
            comm.barrier()
            io.write(comm, path, rows(whole) if name.endswith(".npy") else {{"x": rows(whole)}})
            expect(f"{{path}} at once", whole, lambda: stored(path))
            expect(f"{{path}} by io.read", rows(whole).x, lambda: io.read(comm, path))
            if comm.rank == 0:
                expect(f"{{path}} on the server", whole, lambda: stored(f"{{on_server}}/{{name}}"))
                if not name.endswith(".zarr"):  # With a backup, a client's old handle stays valid.
                    os.link(path, f"{{path}}.{{step}}")

    def check_checkpoints(folder):
        assert not os.path.exists(f"{{folder}}/run")
        for step, name in enumerate(["step-1", "step-2", "step-2", "step-3", "step-1"]):
            whole, path = np.arange(6000.0).reshape(6, -1) + step, f"{{folder}}/run/{{name}}"
            comm.barrier()
            io.save(comm, path, {{"x": rows(whole)}}, keep=2, wait=step != 3)
            io.save(comm, f"{{folder}}/plain", {{"step": step}})
            expect(f"{{path}} alone", whole, lambda: io.load(None, path)["x"])
            expect("a plain value", step, lambda: io.load(None, f"{{folder}}/plain")["step"])
            mine = np.array_split(whole, comm.size, axis=1)[comm.rank]
            newest = io.latest(comm, f"{{folder}}/run")
            expect(f"{{path}} by columns", mine, lambda: io.load(comm, newest, {{"x": 1}})["x"])
        expect("the series", ["step-1", "step-3"], lambda: sorted(os.listdir(f"{{folder}}/run")))

    for version, mount in {nfs.MOUNTS}.items():
        assert len(set(comm.allgather_object(os.stat(mount).st_dev))) == comm.size
        folder, on_server = (f"{{root}}/v{{version}}/new" for root in (mount, "{nfs.EXPORT}"))
        for name, rounds in [("x.npy", 6), ("x.h5", 4), ("x.nc", 2), ("x.zarr", 2)]:
            check_file(folder, on_server, name, rounds)
        check_checkpoints(folder)
        assert not os.path.exists(f"{{folder}}/dir")
        fs = fsspec.filesystem("dir", path=folder, target_protocol="file")
        comm.barrier()
        io.save(comm, "dir/a/b/c", {{"x": rows(np.arange(4))}}, fs=fs)
        expect("through fsspec", range(4), lambda: io.load(None, "dir/a/b/c", fs=fs)["x"])
        comm.barrier()
        if comm.rank == 0:  # The server's disk is the guest's memory.
            shutil.rmtree(on_server)
"""

SERIES = f"""
    def check_series(folder, on_server, name, length, rounds):
        path, steps = f"{{folder}}/{{name}}", []
        for time in range(rounds):
            if time % 2 == 0:
                series = io.Series(comm, path)
            if time == 3:
                series.truncate(1)
                del steps[2:]
            steps.append(np.full((length, 1000), time + 1.0))
            series.append(time, {{"x": rows(steps[-1])}})
            expect(f"{{path}} at once", steps, lambda: stored(path))
            if comm.rank == 0:
                expect(f"{{path}} on the server", steps, lambda: stored(f"{{on_server}}/{{name}}"))
            comm.barrier()
        if comm.rank == 0:  # The server's disk is the guest's memory.
            shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)

    def check_series_with_a_reader(folder, on_server):
        # A reader on each node has the step's pages in its cache when the ranks write them.
        update = io._storage.Local.update

        @contextlib.contextmanager
        def after_a_reader(self, path):
            with update(self, path) as write_at:
                if path.endswith("read.nc") and sys._getframe(3).f_code.co_name == "write_at":
                    with open(path, "rb") as file:
                        file.read()
                    comm.barrier()
                yield write_at

        with mock.patch.object(io._storage.Local, "update", after_a_reader):
            check_series(folder, on_server, "read.nc", 302, 3)

    def check_a_second_writer(path):
        io.Series(comm, path).append(0, {{"e": 0}})
        series, commit = io.Series(None, path), io.Series._commit

        def commit_late(*arguments):
            comm.barrier()
            comm.barrier()
            commit(*arguments)

        comm.barrier()
        if comm.rank == 0:
            with mock.patch.object(io.Series, "_commit", commit_late):
                series.append(1, {{"e": 1}})
        else:
            comm.barrier()
            with contextlib.suppress(OSError):
                series.append(2, {{"e": 2}})
                print("FAULT: a second writer was let in", flush=True)
            comm.barrier()
        comm.barrier()
        expect(path, [0, 1], lambda: io.read(None, path, name="e"))

    for suffix in ".nc", ".zarr":  # The other mount has no locks.
        check_a_second_writer("{nfs.MOUNTS["4.2"]}/twice" + suffix)
    for version, mount in {nfs.MOUNTS}.items():
        folder, on_server = (f"{{root}}/v{{version}}" for root in (mount, "{nfs.EXPORT}"))
        for each in [("long.nc", 302, 5), ("short.nc", 3, 5), ("long.zarr", 302, 4)]:
            check_series(folder, on_server, *each)
        check_series_with_a_reader(folder, on_server)
        comm.print("checked NFS", version)
"""


@pytest.mark.slow
@pytest.mark.timeout(700)
def test_every_client_reads_what_the_job_has_just_written(tmp_path):
    if reason := nfs.missing():
        pytest.skip(reason)
    lines = nfs.mpiexec(2, jobs.script(tmp_path, COMMON + FILES + SERIES), timeout=600).splitlines()
    faults = [line for line in lines if "FAULT" in line or "Warning" in line]
    assert not faults, "\n".join(faults)
    assert {f"checked NFS {version}" for version in nfs.MOUNTS} <= set(lines)
