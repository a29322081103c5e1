"""Checkpoints in jobs that are killed, run out of space, or use S3 or a GPU."""

import random
import signal
import sys

import gpus
import jobs
import numpy as np
import pytest
import small_disk
from checkpoints import assert_same, blocks, entries, numbered

from mpicoll import io

# A moment is a call from mpicoll.io into the file system or the checksum, or the return from it.
KILLABLE = """
    import os, signal, sys
    import numpy as np
    import mpicoll
    from mpicoll import io

    def save(comm, path, step, die_at=None):
        "Gives the number of moments that the save had."
        moments = 0

        def count(frame, event, function):
            nonlocal moments
            name = getattr(function, "__name__", "") if event.startswith("c_") else ""
            name = name.removeprefix("p")  # pwrite
            if name in ("mkdir", "write", "fsync", "replace", "unlink", "rmdir", "crc32c"):
                if moments == die_at:
                    with open("killed in", "w") as note:
                        note.write(name)
                    os.kill(os.getpid(), signal.SIGKILL)
                moments += 1

        whole = np.arange(1.0, 60_001).reshape(6, -1) * step
        block = whole if comm is None else np.array_split(whole, comm.size)[comm.rank]
        values = {"u": io.Block(block), "w": np.arange(3) + step, "step": step}
        sys.setprofile(count)
        io.save(comm, path, values, keep=1)
        sys.setprofile(None)
        return moments
"""


def step_of_latest(series):
    """Which step survived, after a check that all its values belong to that step."""
    found = io.load(None, io.latest(None, series))
    assert_same(found["u"], numbered(6, 10_000) * found["step"])
    assert_same(found["w"], np.arange(3) + found["step"])
    return found["step"]


def assert_can_save_again(path):
    io.save(None, path, {"again": numbered(2)})
    assert io.latest(None, path.parent) == str(path)
    assert entries(path) == ["data", "manifest.json"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["step1", "step2"], ids=["overwriting", "pruning"])
def test_a_kill_at_every_moment_leaves_the_old_checkpoint_or_the_new(tmp_path, name):
    source = f"""{KILLABLE}
    for moment in range(1000):
        save(None, f"{{moment}}/step1", 1)
        if not (child := os.fork()):
            save(None, f"{{moment}}/{name}", 2, moment)
            os._exit(0)
        if os.waitpid(child, 0)[1] != signal.SIGKILL:
            print(moment)
            break
    """
    done = jobs.run([sys.executable, jobs.script(tmp_path, source)], cwd=tmp_path, timeout=200)
    assert not done.stderr
    series = [tmp_path / str(moment) for moment in range(int(done.stdout))]
    steps = [step_of_latest(each) for each in series]
    assert (steps, steps[0], steps[-1]) == (sorted(steps), 1, 2)
    for each in series:
        assert_can_save_again(each / name)
        io.save(None, each / "step3", {"step": 3}, keep=1)
        assert [path for path in each.rglob("*") if path.is_file()] == [
            each / "step3/manifest.json"
        ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_rank_is_killed_at_a_seeded_moment(tmp_path, job, seed):
    draw = random.Random(seed)
    victim, share = int(seed % 3 == 1), (seed + draw.random()) / 8
    name = draw.choice(["step1", "step2"])
    source = f"""{KILLABLE}
    comm = mpicoll.init()
    for series in ("rehearsal", "series"):
        save(comm, f"{{series}}/step1", 1)
    moments = save(comm, "rehearsal/{name}", 2)
    save(comm, "series/{name}", 2, int({share} * moments) if comm.rank == {victim} else None)
    comm.print("survived")
    """
    done = job(2, source, check=False, timeout=120)
    assert done.returncode and "survived" not in done.stdout
    assert step_of_latest(tmp_path / "rehearsal") == 2
    # There can be no commit while the second rank writes, and it removes files only after one.
    possible = (
        [1, 2] if not victim else [2 if (tmp_path / "killed in").read_text() == "unlink" else 1]
    )
    assert step_of_latest(tmp_path / "series") in possible
    assert_can_save_again(tmp_path / "series" / name)


def test_rows_saved_on_four_ranks_load_on_one_three_and_five(job, tmp_path):
    source = """
        import numpy as np
        import mpicoll
        from mpicoll import io

        whole = np.arange(1.0, 19).reshape(6, 3)
        world = mpicoll.init()

        def first(count):
            return world.split(0 if world.rank < count else None)

        if (comm := first(4)) is not None:
            io.save(comm, "c", {"u": io.Block(whole[2 * comm.rank : 2 * comm.rank + 2])})
        for size in (1, 3, 5):
            if (comm := first(size)) is not None:
                found = io.load(comm, "c", {"u": mpicoll.Layout((6, 3), (size, 1))})["u"]
                np.testing.assert_array_equal(found, np.array_split(whole, size)[comm.rank])
    """
    job(5, source, timeout=120)
    assert_same(io.load(None, tmp_path / "c")["u"], numbered(6, 3))
    stored = np.concatenate([np.load(file) for file in blocks(tmp_path / "c")])
    assert_same(stored.view(float), numbered(18))


def test_a_full_disk_raises_on_all_ranks_and_harms_nothing(tmp_path):
    source = """
        import os
        import numpy as np
        import pytest
        import mpicoll
        from mpicoll import io

        comm = mpicoll.init()
        io.save(comm, "disk/c", {"u": io.Block(np.full(1000, comm.rank))})
        with pytest.raises(mpicoll.CheckpointError, match=r"disk/c/.*npy: .*No space left"):
            io.save(comm, "disk/c", {"u": io.Block(np.ones(1 + 300_000 * comm.rank))})
        assert io.load(comm, "disk/c", {"u": 0})["u"].tolist() == [comm.rank] * 1000
        noise = np.random.default_rng(comm.rank).random((400, 400))
        for name in ("disk/u.npy", "disk/u.h5", "disk/u.zarr"):
            values = lambda x: io.Block(x, axis=1) if ".npy" in name else {"u": io.Block(x, axis=1)}
            io.write(comm, name, values(noise[:9, :9]))
            with pytest.raises(OSError, match=f"{name}.*No space left"):
                io.write(comm, name, values(noise))
            np.testing.assert_array_equal(io.read(comm, name, 1), noise[:9, :9])
        assert sorted(os.listdir("disk")) == ["c", "u.h5", "u.npy", "u.zarr"]
        io.save(comm, "disk/c", {"u": io.Block(np.ones(50_000))})  # Needs the space back.
    """
    small_disk.run(tmp_path, source, "1m", timeout=120)


@pytest.mark.parametrize(
    ("thread_level", "ending"),
    [("multiple", "MPI.Finalize()"), ("multiple", ""), ("funneled", "MPI.Finalize()")],
)
def test_background_saves_end_before_their_communicator_and_mpi(
    job, tmp_path, thread_level, ending
):
    source = f"""
        import os, time
        from mpi4py import rc
        rc.thread_level = "{thread_level}"
        from mpi4py import MPI
        import numpy as np
        import mpicoll
        from mpicoll import io
        from fsspec.implementations.local import LocalFileSystem

        class Slow(LocalFileSystem):
            def makedirs(self, *arguments, **options):
                time.sleep(0.2)
                super().makedirs(*arguments, **options)

        world = mpicoll.init()
        values = {{"u": io.Block(np.array([1.0 + world.rank]))}}
        with world.split(0) as comm:
            io.save(comm, "closed", values, fs=Slow(), wait=False)
        assert os.path.exists("closed/manifest.json")
        handle = io.save(world, "c", values, fs=Slow(), wait=False)
        assert handle.done() or MPI.Query_thread() == MPI.THREAD_MULTIPLE
        {ending}
    """
    assert job(2, source, timeout=120).stderr == ""
    assert_same(io.load(None, tmp_path / "c")["u"], numbered(2))


@pytest.mark.parametrize("ending", ["", "comm.close(); MPI.Finalize()"])
def test_a_background_failure_that_nobody_learns_of_fails_the_job(job, tmp_path, ending):
    source = f"""
        import atexit
        atexit.register(print, "handlers ran")
        import mpicoll
        from mpicoll import io

        comm = mpicoll.init()
        from mpi4py import MPI
        io.save(comm, "job.py/dropped", {{"x": 1}}, wait=False)
        {ending}
    """
    done = job(2, source, check=False)
    assert done.returncode == 1
    assert done.stderr.count("nobody waited for failed") == 1
    assert "job.py/dropped" in done.stderr and "handlers ran" in done.stdout


def test_an_uncaught_error_gives_one_traceback_and_waits_for_no_background_save(job):
    source = """
        import time
        import mpicoll
        from mpicoll import io
        from fsspec.implementations.local import LocalFileSystem

        class Stuck(LocalFileSystem):
            def makedirs(self, *arguments, **options):
                time.sleep(1000)

        comm = mpicoll.init()
        io.save(comm, "c", {"step": 1}, fs=Stuck(), wait=False)
        io.load(comm, "absent")
    """
    done = job(2, source, check=False, timeout=120)
    assert done.returncode
    assert done.stderr.count("mpicoll.CheckpointError: load: there is no complete checkpoint") == 1
    assert done.stderr.count("Traceback") == 1


def test_arrays_on_a_gpu(job):
    source = """
        import cupy
        import numpy as np
        import mpicoll
        from mpicoll import io
        from mpicoll.io._arrays import memory

        memory._STAGING_BYTES = 64
        comm = mpicoll.init()
        whole = np.arange(60.0).reshape(6, 10)
        for wait in (True, False):
            with cupy.cuda.Stream(non_blocking=True):
                x = cupy.asarray(whole) + 0
                values = {
                    "u": io.Block(x[:, 5 * comm.rank : 5 * comm.rank + 5], axis=1),
                    "w": x if comm.rank else whole.astype(">f8"),
                    "s": x[1, 1],
                }
                handle = io.save(comm, "c", values, wait=wait)
                x[...] = -1
                wait or handle.wait()
                frame = cupy.zeros((5, 12))
                out = {"u": frame[1:-1, 1:-1], "w": x, "s": cupy.zeros(())}
                assert io.load(comm, "c", {"u": 0}, out=out)["w"] is x
                mine = whole[3 * comm.rank : 3 * comm.rank + 3]
                np.testing.assert_array_equal(frame.get(), np.pad(mine, 1))
                np.testing.assert_array_equal(x.get(), whole)
                assert out["s"].get() == 11
        for path in ("u.h5", "u.zarr"):
            io.write(comm, path, {"u": io.Block(x[:, 5 * comm.rank : 5 * comm.rank + 5], axis=1)})
            frame[...] = 0
            io.read(comm, path, out=frame[1:-1, 1:-1])
            np.testing.assert_array_equal(frame.get(), np.pad(mine, 1))
    """
    job(2, source, env=gpus.env(), timeout=120)


@pytest.fixture(scope="module")
def s3():
    """The environment of a client that knows only a server on loopback."""
    pytest.importorskip("s3fs", reason="needs the test-s3 extra")
    moto = pytest.importorskip("moto.server", reason="needs the test-s3 extra")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    yield {
        "FSSPEC_S3_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "no_proxy": "127.0.0.1",
    }
    server.stop()


@pytest.mark.slow
def test_a_series_on_s3(job, s3):
    source = """
        import fsspec
        import numpy as np
        import pytest
        import mpicoll
        from mpicoll import io
        from mpicoll._tools.cli import main

        comm = mpicoll.init()
        fs = fsspec.filesystem("s3", use_listings_cache=False)
        with pytest.raises(mpicoll.CheckpointError, match="bucket/run"):
            io.save(comm, "s3://bucket/run/1", {})
        if comm.rank == 0:
            assert fs.ls("") == []
            fs.mkdir("bucket")
        assert io.latest(comm, "s3://bucket/run") is None

        for step, length in [(9, 5), (10, 5), (11, 5), (11, 2**21 + 9)]:  # The last goes in parts.
            whole = np.arange(2.0 * length).reshape(2, length) + step
            values = {"u": io.Block(whole[comm.rank : comm.rank + 1]), "step": step}
            io.save(comm, f"s3://bucket/run/{step}", values, keep=2, wait=step != 10)
        path = io.latest(comm, "s3://bucket/run")
        assert path == "s3://bucket/run/11"
        found = io.load(comm, path, {"u": 1})["u"]
        np.testing.assert_array_equal(found, np.array_split(whole, 2, axis=1)[comm.rank])
        assert io.load(comm, "bucket/run/10", fs=fs)["step"] == 10
        files = fs.find("bucket/run")
        assert len(files) == 6, files

        for name in ("u.npy", "u.h5", "u.zarr"):
            mine = io.Block(whole[comm.rank : comm.rank + 1, :1_100_000])
            io.write(comm, f"s3://bucket/out/{name}", mine if name == "u.npy" else {"u": mine})
            found = io.read(comm, f"s3://bucket/out/{name}", 1)
            np.testing.assert_array_equal(found, np.hsplit(whole[:, :1_100_000], 2)[comm.rank])
        assert fs.ls("bucket/out") == [f"bucket/out/u.{end}" for end in ("h5", "npy", "zarr")]

        comm.barrier()
        if comm.rank == 0:
            assert main(["checkpoint", "verify", path]) == 0
            fs.pipe(files[0], fs.cat(files[0])[:-1] + b"x")
        with pytest.raises(mpicoll.CheckpointError, match=f"{files[0]} is damaged"):
            io.load(comm, "s3://bucket/run/10", {"u": 0})
    """
    job(2, source, env=s3, timeout=200)


@pytest.mark.slow
def test_a_file_on_s3_is_replaced_by_one_upload_or_not_at_all(tmp_path, s3):
    source = """
        import gc
        import fsspec
        import numpy as np
        import pytest
        from mpicoll import io
        from mpicoll.io._arrays import memory

        fs = fsspec.filesystem("s3")
        fs.mkdir("whole")
        fs.cp_file = None  # It copies in parts of 50 MiB, of which S3 takes 10,000.
        for length in (3, 3_000_000):
            io.write(None, "whole/x.npy", x := np.arange(float(length)), fs=fs)

        def failing(*arguments, stream=memory.stream):
            yield from stream(*arguments)
            if fs.call_s3("list_multipart_uploads", Bucket="whole").get("Uploads"):
                raise MemoryError

        memory.stream = failing
        with pytest.raises(MemoryError):
            io.write(None, "whole/x.npy", np.ones(5_000_000), fs=fs)
        gc.collect()
        assert "Uploads" not in fs.call_s3("list_multipart_uploads", Bucket="whole")
        assert fs.find("whole") == ["whole/x.npy"]
        np.testing.assert_array_equal(io.read(None, "s3://whole/x.npy"), x)
    """
    jobs.run([sys.executable, jobs.script(tmp_path, source)], env=s3, timeout=120)


@pytest.mark.slow
def test_a_kill_before_the_commit_on_s3_leaves_the_old_checkpoint(tmp_path, s3):
    source = """
        import os, signal, sys
        import fsspec
        import numpy as np
        from mpicoll import io
        from mpicoll.io._checkpoint import folder

        fs = fsspec.filesystem("s3")
        if sys.argv[1] == "die":
            fs.mkdir("killed")
            io.save(None, "s3://killed/c", {"u": np.arange(3)})
            folder.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            io.save(None, "killed/c", {"u": np.arange(4)}, fs=fs)
        print(io.load(None, "s3://killed/c")["u"], len(fs.find("killed")))
        io.save(None, "s3://killed/c", {"u": np.arange(5)})
        print(io.load(None, "s3://killed/c")["u"], len(fs.find("killed")))
        io.save(None, "s3://killed/c", {"u": np.arange(6)}, wait=False)  # It ends before the exit.
    """
    program = [sys.executable, jobs.script(tmp_path, source)]
    assert jobs.run([*program, "die"], env=s3, check=False).returncode == -signal.SIGKILL
    assert jobs.run([*program, "resume"], env=s3).stdout == "[0 1 2] 4\n[0 1 2 3 4] 2\n"
    assert jobs.run([*program, "resume"], env=s3).stdout.startswith("[0 1 2 3 4 5] 2\n")
