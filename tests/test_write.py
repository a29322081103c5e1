"""io.write in one process. tests/ranks/test_files.py has the tests of several."""

import itertools
import json
import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import h5py
import jobs
import ml_dtypes
import numpy as np
import pytest
import zarr
from checkpoints import assert_same, numbered
from formats import SUFFIXES, as_values, stored

from mpicoll import io
from mpicoll.io._storage import Local
from mpicoll.io._writers.draft import Beside

each_format = pytest.mark.parametrize("suffix", SUFFIXES)
PADDED = np.dtype([("flag", "u1"), ("v", ">f4", (2, 3))], align=True)


def written(path, x, **options):
    io.write(None, path, as_values(path, x), **options)
    return path


@each_format
@pytest.mark.parametrize(
    "x",
    [
        numbered(6, 7)[::-2, 1::3],
        np.asfortranarray(numbered(3, 4, 5, dtype="c8")),
        np.broadcast_to(numbered(4, dtype="?"), (3, 4)),
        np.array(2.5, "f2"),
        np.empty((1, 0, 2), "i2"),
    ],
    ids=lambda x: str(x.shape),
)
def test_the_format_s_own_library_reads_it(tmp_path, suffix, x):
    assert_same(stored(written(tmp_path / "new" / f"x{suffix}", x)), x)
    assert os.listdir(tmp_path / "new") == [f"x{suffix}"]


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_no_dtype_is_lost_on_the_way_there_and_back(tmp_path, suffix):
    overlapping = {"names": ["a", "b"], "formats": ["i4", "i2"], "offsets": [0, 0]}
    kinds = ["g", "S3", "U2", "M8[s]", "V8", PADDED, overlapping, ml_dtypes.bfloat16]
    values = {f"v{at}": numbered(2, 3, dtype=kind) for at, kind in enumerate(kinds)}
    values["day"] = np.array("2024-02-29", "M8[D]")
    with pytest.warns(UserWarning, match="the format lacks"):
        io.write(None, path := tmp_path / f"x{suffix}", values)
    assert io.info(None, path) == {name: (x.shape, x.dtype) for name, x in values.items()}
    for name, x in values.items():
        assert_same(io.read(None, path, name=name), x)


@pytest.mark.parametrize("shape", [(), (3,), (3, 400_000)], ids=str)
def test_a_store_has_every_chunk_and_says_so(tmp_path, shape):
    array = zarr.open_group(written(tmp_path / "x.zarr", np.zeros(shape)), mode="r")["x"]
    assert array.attrs["mpicoll_complete"] == 1
    assert len(list(tmp_path.glob("x.zarr/x/c*"))) == array.nchunks


def test_a_npy_file_is_what_numpy_saves(tmp_path):
    x = numbered(3, 2, dtype=PADDED)
    assert_same(np.load(written(tmp_path / "x.npy", x)), x)
    assert np.load(written(tmp_path / "x.npy", 3)) == 3
    with pytest.warns(UserWarning, match="cannot describe bfloat16"):
        written(tmp_path / "x.npy", numbered(2, dtype=ml_dtypes.bfloat16))


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_names_make_groups_and_plain_values_attributes(tmp_path, suffix):
    x, path = numbered(2), tmp_path / f"x{suffix}"
    values = {"/a/50% é": x, "b": {"c": [x + 1]}, "d": {"x": x + 2, "n": 1}, "step": 3, "by": "me"}
    io.write(None, path, values)
    assert list(io.info(None, path)) == ["a/50% é", "b/c/0", "d/x"]
    for at, name in enumerate(io.info(None, path)):
        assert_same(stored(path, name), x + at)
    attributes = dict((h5py.File if suffix == ".h5" else zarr.open_group)(path, mode="r").attrs)
    nested = attributes.pop("d")
    assert attributes == {"step": 3, "by": "me"}
    assert (json.loads(nested) if suffix == ".h5" else nested) == {"x": {"$array": "d/x"}, "n": 1}
    with pytest.raises(ValueError, match="named 'step', only an attribute"):
        io.read(None, path, name="step")


@pytest.mark.parametrize(
    ("name", "values", "error", "words"),
    [
        ("x.grib", {}, ValueError, "must end in .npy, .h5"),
        ("x.npy", {"x": np.ones(2)}, TypeError, "holds one array"),
        ("x.h5", np.ones(2), TypeError, "dict by name"),
        ("x.h5", {"a": np.ones(2), "a/b": np.ones(2)}, ValueError, "needs a group 'a'"),
        ("x.h5", {"a": {"b": np.ones(2)}, "a/b": np.ones(2)}, ValueError, "both be stored"),
        ("x.h5", {"a\0b": np.ones(2)}, ValueError, "no such name"),
        ("x.h5", {"": 1}, ValueError, "no such name"),
        ("x.zarr", {"../up": np.ones(2)}, ValueError, "no such name as '..'"),
        ("x.zarr", {"zarr.json": np.ones(2)}, ValueError, "no such name"),
        ("x.zarr", {"x": np.array([None])}, TypeError, "Python objects"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, name, values, error, words):
    with pytest.raises(error, match=f"^write: .*{words}"):
        io.write(None, tmp_path / name, values)
    assert os.listdir(tmp_path) == []


@each_format
@pytest.mark.parametrize("can_swap", [True, False])
def test_replacing_keeps_links_and_permissions(tmp_path, monkeypatch, suffix, can_swap):
    if not can_swap:
        monkeypatch.setattr(Local, "swap", lambda *_: False)
    path, link = written(tmp_path / f"x{suffix}", numbered(9)), tmp_path / f"link{suffix}"
    path.chmod(0o700)
    link.symlink_to(path.name)
    written(link, numbered(2))
    assert_same(stored(path), numbered(2))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o700
    assert sorted(tmp_path.iterdir()) == [link, path]


def test_only_a_file_replaces_a_file_and_a_store_a_store(tmp_path):
    for name in ("a.zarr", "a.h5"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes").write_text("mine")
    (tmp_path / "b.zarr").write_text("mine")
    os.mkfifo(tmp_path / "b.npy")
    before = sorted(tmp_path.rglob("*"))
    for path in sorted(tmp_path.iterdir()):
        with pytest.raises(FileExistsError, match="left alone"):
            written(path, numbered(2))
    assert sorted(tmp_path.rglob("*")) == before


@each_format
def test_of_two_jobs_that_write_to_one_path_the_later_wins_whole(tmp_path, monkeypatch, suffix):
    commit, path = Beside.commit, tmp_path / f"x{suffix}"

    def overtaken(*arguments):
        monkeypatch.undo()
        written(path, numbered(5))
        commit(*arguments)

    monkeypatch.setattr(Beside, "commit", overtaken)
    with pytest.raises(OSError, match="one job at a time"):
        written(path, numbered(3))
    assert_same(stored(path), numbered(5))


@each_format
def test_all_is_synced_before_it_appears(tmp_path, monkeypatch, suffix):
    path, synced, fsync = tmp_path / f"x{suffix}", set(), os.fsync

    def syncing(descriptor):
        synced.add((os.fstat(descriptor).st_ino, path.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "fdatasync", syncing)
    written(path, numbered(3))
    assert {(each.stat().st_ino, False) for each in tmp_path.rglob("*")} <= synced
    assert (tmp_path.stat().st_ino, True) in synced


@each_format
@pytest.mark.parametrize("kind", ["memory", "dir", "cache"])
def test_other_file_systems(tmp_path, suffix, kind):
    folder, fs = {
        "memory": (f"memory://{tmp_path.name}[1]", None),
        "dir": ("new", fsspec.filesystem("dir", path=str(tmp_path), target_protocol="file")),
        "cache": (f"simplecache::file://{tmp_path}", None),
    }[kind]
    path = written(f"{folder}/x{suffix}", x := numbered(3, 4), fs=fs)
    assert_same(io.read(None, path, fs=fs), x)
    if (kind, suffix) == ("memory", ".zarr"):
        with pytest.raises(FileExistsError, match="cannot replace in one step"):
            written(path, -x)
    else:
        written(path, x := numbered(2), fs=fs)
    assert_same(io.read(None, path, fs=fs), x)
    fs, root = io._fs.resolve(folder, fs)
    assert [os.path.basename(name) for name in fs.ls(root, detail=False)] == [f"x{suffix}"]


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("replaces", [True, False])
def test_a_store_that_is_committed_while_another_job_begins_stays_whole(
    tmp_path, monkeypatch, can_swap, replaces
):
    """The first job waits before its rename, and goes on at each moment of the second in turn."""
    is_waiting, may_go_on = threading.Event(), threading.Event()

    def pausing(function):
        def call(*arguments):
            if threading.current_thread() is not threading.main_thread():
                is_waiting.set()
                assert may_go_on.wait(60)
            return function(*arguments)

        return call

    def count(frame, event, function):
        nonlocal left
        name = function.__name__ if event == "c_call" else ""
        if name in ("unlink", "replace", "rmdir", "scandir") and (left := left - 1) == -1:
            may_go_on.set()
            first.exception(60)

    monkeypatch.setattr(Local, "move", pausing(Local.move))
    monkeypatch.setattr(Local, "swap", pausing(Local.swap if can_swap else lambda *_: False))
    winners = set()
    for moment in itertools.count():
        path, left = tmp_path / str(moment) / "x.zarr", moment
        if replaces:
            written(path, numbered(2))
        is_waiting.clear()
        may_go_on.clear()
        with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
            first = pool.submit(written, path, numbered(3))
            assert is_waiting.wait(60)
            patch.setitem(sys.modules, "zarr", None)  # So the second fails once it has begun.
            with pytest.raises(ImportError):
                sys.setprofile(count)
                written(path, numbered(4))
            sys.setprofile(None)
            may_go_on.set()
        winners.add(has_won := not first.exception())
        if has_won or replaces:
            assert_same(stored(path), numbered(3 if has_won else 2))
        assert os.listdir(path.parent) == [path.name] * (has_won or replaces)
        if left >= 0:
            break
    assert winners == {True, False}


@pytest.mark.parametrize("suffix", SUFFIXES[:2])
def test_on_nfs_a_file_has_its_final_size_and_is_synced_first(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(io._storage.local, "_is_on_nfs", lambda path: True)
    events, fsync, pwrite = [], os.fsync, os.pwrite

    def noting(name, function):
        def call(descriptor, *arguments):
            events.append((name, (status := os.fstat(descriptor)).st_ino, status.st_size))
            return function(descriptor, *arguments)

        return call

    monkeypatch.setattr(os, "fsync", noting("sync", fsync))
    monkeypatch.setattr(os, "fdatasync", noting("sync", fsync))
    monkeypatch.setattr(os, "pwrite", noting("write", pwrite))
    status = written(tmp_path / f"x{suffix}", numbered(3000)).stat()
    own = [(name, size) for name, inode, size in events if inode == status.st_ino and size]
    assert own[:2] == [("sync", status.st_size), ("write", status.st_size)]


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_numbers_in_attributes_stay_numbers(tmp_path, suffix):
    values = {"high": math.inf, "low": -math.inf, "gap": math.nan, "seed": 2**64 - 1}
    values |= {"z": 1 - 2j} if suffix == ".h5" else {"limits": [0.0, math.inf]}
    io.write(None, path := tmp_path / f"x{suffix}", values)
    found = (h5py.File if suffix == ".h5" else zarr.open_group)(path, mode="r").attrs
    np.testing.assert_equal(dict(found), values)


@pytest.mark.parametrize("name", ["~no-such-user", "file:x", "local:x"])
def test_a_name_that_fsspec_would_misread_is_a_file_here(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    io.save(None, f"{name}.ck", {"x": 1}, keep=1)
    written(f"{name}.npy", numbered(2))
    assert sorted(os.listdir()) == [f"{name}.ck", f"{name}.npy"]
    assert io.load(None, f"{name}.ck") == {"x": 1}
    assert_same(io.read(None, f"{name}.npy"), numbered(2))


@each_format
def test_a_loop_of_links_is_left_alone(tmp_path, suffix):
    (path := tmp_path / f"x{suffix}").symlink_to(path.name)
    with pytest.raises(OSError, match="symbolic links"):
        written(path, numbered(2))
    assert path.is_symlink()


@each_format
def test_a_hard_link_keeps_the_old_data(tmp_path, suffix):
    path, backup = written(tmp_path / f"x{suffix}", numbered(2)), tmp_path / f"backup{suffix}"
    jobs.run(["cp", "-al", path, backup])
    assert_same(stored(written(path, numbered(3))), numbered(3))
    assert_same(stored(backup), numbered(2))


@pytest.mark.slow
def test_a_kill_at_every_moment_without_a_swap_loses_no_store(tmp_path):
    source = """
        import os, signal, sys
        import numpy as np, zarr
        from mpicoll import io

        io._storage.Local.swap = lambda *_: False

        def count(frame, event, function):
            global left
            if event == "c_call" and function.__name__ in ("replace", "unlink", "rmdir"):
                if (left := left - 1) == -1:
                    os.kill(os.getpid(), signal.SIGKILL)

        for left in range(100):
            if not (child := os.fork()):
                io.write(None, path := f"{left:02}/x.zarr", {"x": np.full(3, 1)})
                sys.setprofile(count)
                io.write(None, path, {"x": np.full(3, 2)})
                os._exit(0)
            if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
                sys.exit(status)
    """
    jobs.run([sys.executable, jobs.script(tmp_path, source)], cwd=tmp_path, timeout=120)
    paths, found = [folder / "x.zarr" for folder in sorted(tmp_path.glob("[0-9]*"))], []
    for path in paths:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ImportError):
            patch.setitem(sys.modules, "zarr", None)  # This write only tidies up.
            written(path, numbered(3))
        found.append(stored(path).tolist())
        assert os.listdir(path.parent) == [path.name]
    assert found == sorted(found) and {*map(tuple, found)} == {(1, 1, 1), (2, 2, 2)}


def test_a_kill_at_every_moment_leaves_the_old_file_or_the_new(tmp_path):
    source = """
        import os, signal, sys
        import h5py, numpy as np, zarr
        from mpicoll import io

        def write(path, value, die_at=-1):
            def count(frame, event, function):
                nonlocal die_at
                if event == "c_call" and function.__name__ in ("pwrite", "replace", "rmdir"):
                    if (die_at := die_at - 1) == -1:
                        os.kill(os.getpid(), signal.SIGKILL)

            x = np.full(3, value)
            sys.setprofile(count)
            io.write(None, path, x if path.endswith(".npy") else {"x": x})
            sys.setprofile(None)

        for name in ("x.npy", "x.h5", "x.zarr"):
            for moment in range(100):
                if not (child := os.fork()):
                    write(f"{name}-{moment:02}/{name}", 1)
                    write(f"{name}-{moment:02}/{name}", 2, moment)
                    os._exit(0)
                if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
                    assert status == 0
                    break
    """
    jobs.run([sys.executable, jobs.script(tmp_path, source)], cwd=tmp_path, timeout=120)
    for suffix in SUFFIXES:
        paths = sorted(tmp_path.glob(f"*/x{suffix}"))
        found = [stored(path).tolist() for path in paths]
        assert len(paths) == len(list(tmp_path.glob(f"x{suffix}-*")))
        assert found == sorted(found) and {*map(tuple, found)} == {(1, 1, 1), (2, 2, 2)}
        for path in paths:
            assert os.listdir(written(path, numbered(2)).parent) == [path.name]


def test_a_store_that_a_kill_left_aside_is_put_back(tmp_path, monkeypatch):
    path, move = written(tmp_path / "x.zarr", numbered(2)), Local.move

    def die_between(self, source, target):
        if source.endswith("content") and not path.exists():
            raise KeyboardInterrupt
        move(self, source, target)

    monkeypatch.setattr(Local, "swap", lambda *_: False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Local, "move", die_between)
        patch.setattr(Beside, "abandon", lambda *_: None)
        written(path, numbered(3))
    assert not path.exists()
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ImportError):
        written(path, numbered(3))
    assert_same(stored(path), numbered(2))
