"""Checkpoints in one process. tests/ranks/test_checkpoint.py has those of several."""

import collections
import enum
import errno
import os
import shutil
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import fsspec
import jobs
import ml_dtypes
import numpy as np
import pytest
from checkpoints import VERSION_1, Watched, assert_same, blocks, entries, flip, numbered, rewrite
from hypothesis import given, settings
from hypothesis import strategies as st

import mpicoll
from mpicoll import CheckpointError, Layout, io
from mpicoll.io import _storage
from mpicoll.io._arrays import long_doubles, ranges
from mpicoll.io._checkpoint import folder, manifest, plan
from mpicoll.io._checkpoint.reader import Reader, Stored

PADDED = np.dtype([("flag", "u1"), ("at", "M8[ms]"), ("v", ">f4", (2, 3))], align=True)
DTYPES = [
    *["?", "i1", "u2", ">i4", "u8", "f2", "f4", ">f8", "g", "c8", "G"],
    *["S3", "U2", ">U5", "V7", "M8[ns]", "m8[25s]", "M8"],
    PADDED,
    np.dtype([(("a title", "温度"), "f8"), ("inner", PADDED, 2)]),
    np.dtype({"names": ["b", "a"], "formats": ["i4", "f8"], "offsets": [8, 0]}),
    np.dtype([(f"field{i}", "u1") for i in range(700)]),
    np.dtype([("w", ml_dtypes.bfloat16), ("n", "i2")], align=True),
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e5m2,
]


def saved(path, **values):
    io.save(None, path, values)
    return path


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(np.dtype(dtype))[:30])
def test_every_dtype_keeps_its_bits_and_opens_in_numpy(tmp_path, dtype):
    dtype = np.dtype(dtype)
    data = np.random.default_rng(0).bytes(12 * dtype.itemsize)
    x = np.frombuffer(data, dtype).reshape(3, 4)
    found = io.load(None, saved(tmp_path, x=x))["x"]
    assert (found.dtype, found.shape) == (dtype, x.shape)
    assert found.dtype.isalignedstruct == dtype.isalignedstruct
    assert found.view("u1").tobytes() == data
    assert io.info(None, tmp_path) == {"x": ((3, 4), dtype)}
    plain = np.load(*blocks(tmp_path), mmap_mode="r")
    assert plain.tobytes() == data


@pytest.mark.parametrize(
    "x",
    [
        numbered(6, 7)[::-2, 1::3],
        np.asfortranarray(numbered(3, 4, 5)),
        np.broadcast_to(numbered(4), (3, 4)),
        numbered(1200, 1100).T,
        numbered(8, dtype=PADDED)[::3],
        np.array(2.5),
        np.empty((1, 0, 2), "i2"),
        np.empty(3, np.dtype([])),
        np.float32(1.5),
        np.float64(2.5),
        np.datetime64("2024-02-29"),
        np.str_("word"),
    ],
    ids=lambda x: f"{type(x).__name__}{x.shape}",
)
def test_arrays_and_numpy_scalars_keep_their_kind(tmp_path, x):
    assert_same(io.load(None, saved(tmp_path, x=x))["x"], x)


def test_plain_values_come_back_as_they_were(tmp_path):
    values = {
        "simple": [None, True, 7, -0.0, 1.0, 0.1, 5e-324, "é\n\udcff", b"\0\xff", 1 - 2j],
        "beyond JSON": [float("nan"), -float("inf"), 2**64, -(3**900), (1, (2,)), ()],
        "keys": {1: "a", (2, 3): None, "$int": "0x1", "b": {"$tuple": []}},
        "generator": np.random.default_rng(5).bit_generator.state,
        "none": None,
    }
    io.save(None, tmp_path, values)
    assert repr(io.load(None, tmp_path)) == repr(values)
    assert io.info(None, tmp_path)["keys"] == ((), None)
    assert entries(tmp_path) == ["manifest.json"]


def test_subclasses_and_nested_numpy_scalars_become_plain(tmp_path):
    mode = enum.Enum("Mode", {"FAST": "fast"}, type=str).FAST
    saved(tmp_path, x=collections.OrderedDict(a=[np.int8(3), np.float32(0.5), np.True_], b=mode))
    assert repr(io.load(None, tmp_path)) == "{'x': {'a': [3, 0.5, True], 'b': 'fast'}}"


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "Philox", "SFC64"])
def test_random_states_are_restored(tmp_path, kind):
    legacy, bits = np.random.RandomState(3), getattr(np.random, kind)(5)
    saved(tmp_path, legacy=legacy.get_state(), bits=bits.state)
    expected = legacy.random(3).tolist(), bits.random_raw(3).tolist()
    found = io.load(None, tmp_path)
    legacy.set_state(found["legacy"])
    bits.state = found["bits"]
    assert (legacy.random(3).tolist(), bits.random_raw(3).tolist()) == expected


def test_nested_arrays_take_nested_layouts_and_outputs(tmp_path):
    day = np.datetime64("2024-02-29")
    saved(tmp_path, opt={0: {"m": io.Block(numbered(2, 3)), "t": 4}, "$": [(numbered(2), day)]})
    out = np.zeros((2, 3))
    found = io.load(None, tmp_path, {"opt": {"$": [(0,)]}}, out={"opt": {0: {"m": out}}})["opt"]
    assert found[0]["m"] is out
    assert repr(found) == repr({0: {"m": numbered(2, 3), "t": 4}, "$": [(numbered(2), day)]})
    assert io.info(None, tmp_path) == {"opt": ((), None)}
    for layouts in ({"opt": 0}, {"opt": {0: {"t": 0}}}):
        with pytest.raises(TypeError, match=r"not one of the saved arrays, such as 'opt'\[0\]"):
            io.load(None, tmp_path, layouts)


LONG = [np.dtype("g"), np.dtype("G"), np.dtype([("n", "i1"), ("x", "g", 2)])]


@pytest.mark.parametrize("dtype", LONG, ids=str)
def test_long_doubles_of_another_processor_are_refused(tmp_path, monkeypatch, dtype):
    saved(tmp_path, x=numbered(3, dtype=dtype), y=numbered(2))
    monkeypatch.setattr(long_doubles, "NATIVE", "double-double")
    with pytest.raises(CheckpointError, match=r"'x' holds long doubles in the .* format, but"):
        io.load(None, tmp_path)
    assert_same(io.load(None, tmp_path, names=["y"])["y"], numbered(2))


THIRDS = {"x87": "abaaaaaaaaaaaaaafd3f000000000000", "binary128": "5555" * 7 + "fd3f"}


@pytest.mark.skipif(np.dtype("<g").itemsize != 16, reason="long doubles are doubles here")
@pytest.mark.parametrize("written", THIRDS)
@pytest.mark.parametrize("read", THIRDS)
def test_long_doubles_of_no_stated_format_are_judged_by_their_bits(
    tmp_path, monkeypatch, written, read
):
    x = np.frombuffer(bytes.fromhex(THIRDS[written]), "<g")
    rewrite(saved(tmp_path, x=x), lambda m: m["values"][0].pop("long_double"))
    monkeypatch.setattr(long_doubles, "NATIVE", read)
    if read == written:
        assert io.load(None, tmp_path)["x"].tobytes() == x.tobytes()
    else:
        with pytest.raises(CheckpointError, match="not in this processor's format"):
            io.load(None, tmp_path)


def test_any_name_stays_inside_the_folder(tmp_path):
    names = ["", ".", "../up", "/abs", "a/b", "a_b", "U", "u", "温*[1]", "\0", "manifest.json"]
    values = {name: numbered(2) * at for at, name in enumerate([*names, "n" * 999])}
    io.save(None, tmp_path / "c", values)
    np.testing.assert_equal(io.load(None, tmp_path / "c"), values)
    assert list(io.load(None, tmp_path / "c")) == list(values)
    assert list(tmp_path.iterdir()) == [tmp_path / "c"]


def circular():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("values", "options", "error", "words"),
    [
        ([1], {}, TypeError, "dict by name"),
        ({1: 1}, {}, TypeError, "1 is not a string"),
        ({"x": {1}}, {}, TypeError, "'x' is a set"),
        ({"x": {"a": [{1}]}}, {}, TypeError, r"'x'\['a'\]\[0\] is a set"),
        ({"x": {frozenset(): 1}}, {}, TypeError, "'x' cannot be stored: .*key"),
        ({"\ud83d\ude00": 1, "\U0001f600": 2}, {}, ValueError, "surrogates"),
        ({"x": {"\ud83d\ude00": 1, "\U0001f600": 2}}, {}, ValueError, "surrogates"),
        ({"x": ["a\ud83d\ude00"]}, {}, ValueError, "surrogates"),
        ({"x": np.zeros(1, [("\ud83d\ude00", "f8")])}, {}, ValueError, "surrogates"),
        ({"x": circular()}, {}, ValueError, "holds itself"),
        ({"x": np.array([None])}, {}, TypeError, "Python objects"),
        ({"x": np.ma.ones(2)}, {}, TypeError, "masked"),
        ({"x": io.Block(np.ones(2), axis=1)}, {}, ValueError, "'x': axis is 1"),
        ({"x": io.Block(np.ones(2), 0)}, {}, TypeError, "not a mpicoll.Layout"),
        ({"x": io.Block(np.ones(2), Layout(2, 1), axis=0)}, {}, TypeError, "only one"),
        ({"x": io.Block(np.ones(2), Layout(4, 2))}, {}, ValueError, "for 2 ranks, not 1"),
        ({"x": io.Block(np.ones(4), Layout(2, 1))}, {}, ValueError, r"\(4,\).*\(2,\).*halos"),
        ({}, {"keep": 0}, ValueError, "at least 1"),
        ({}, {"keep": True}, TypeError, "not True"),
    ],
)
def test_bad_arguments_of_save_write_nothing(tmp_path, values, options, error, words):
    with pytest.raises(error, match=f"^save: .*{words}"):
        io.save(None, tmp_path / "c", values, **options)
    assert entries(tmp_path) == []


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"names": ["v"]}, CheckpointError, "no value named 'v'. It holds 'a', 'u', 'step'"),
        ({"layouts": {"U": 0}}, CheckpointError, "no value named 'U'"),
        ({"names": [1]}, TypeError, "list of strings"),
        ({"names": ["u"]}, ValueError, "would not be filled"),
        ({"layouts": Layout((2, 3), (1, 1))}, TypeError, "dict by name"),
        ({"layouts": {"u": Layout((3, 2), (1, 1))}}, ValueError, r"saved with shape \(2, 3\)"),
        ({"layouts": {"u": Layout((2, 3), (2, 1))}}, ValueError, "for 2 ranks, not 1"),
        ({"layouts": {"u": 2}}, ValueError, "axis is 2"),
        ({"layouts": {"step": 0}}, TypeError, "plain int"),
        ({"out": {"u": np.zeros(6)}}, ValueError, r"\(6,\), but this rank loads \(2, 3\)"),
        ({"out": {"u": np.zeros((2, 3), "f4")}}, TypeError, "float32, but float64 was saved"),
        ({"out": {"u": np.broadcast_to(0.0, (2, 3))}}, ValueError, "read-only"),
    ],
)
def test_bad_arguments_of_load_fill_nothing(tmp_path, options, error, words):
    saved(tmp_path, a=numbered(2), u=numbered(2, 3), step=1)
    a = np.zeros(2)
    out = options.get("out", {}) if options.get("names") == ["v"] else {"a": a}
    with pytest.raises(error, match=f"^load: .*{words}"):
        io.load(None, tmp_path, **{**options, "out": out | options.get("out", {})})
    assert not a.any()


def test_out_may_be_strided_or_in_another_byte_order(tmp_path):
    x = numbered(4, 5)
    saved(tmp_path, a=x, b=x, c=x)
    frame, swapped = np.zeros((6, 7)), np.zeros((4, 5), ">f8", order="F")
    out = {"b": frame[1:-1, 1:-1], "a": swapped}
    found = io.load(None, tmp_path, names=["b", "a"], out=out)
    assert list(found) == ["b", "a"]
    assert all(found[name] is out[name] for name in out)
    assert_same(frame, np.pad(x, 1))
    np.testing.assert_array_equal(swapped, x)


@st.composite
def parts(draw):
    shape = draw(st.lists(st.integers(1, 9), max_size=4))
    ends = [draw(st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True)) for n in shape]
    return tuple(shape), tuple(tuple(sorted(pair)) for pair in ends)


@settings(max_examples=200)
@given(
    part=parts(),
    itemsize=st.sampled_from([1, 3, 8, 100]),
    chunk=st.sampled_from([1, 16, 64, 1024]),
    window=st.sampled_from([32, 256, 1 << 20]),
    order=st.sampled_from("CF"),
    in_place=st.booleans(),
)
def test_a_box_is_read_from_just_the_chunks_that_hold_it(
    part, itemsize, chunk, window, order, in_place
):
    shape, box = part
    x = np.frombuffer(
        np.random.default_rng(0).bytes(int(np.prod(shape)) * itemsize), f"V{itemsize}"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_SMALLEST_CHUNK", chunk)
        patch.setattr(manifest, "LARGEST_CHUNK", chunk)
        saved("memory://boxes/c", x=x.reshape(shape))
        store, path = _storage.locate("memory://boxes/c", None)
        array = manifest.read(store, path).values["x"]
        store.access = ranges.Access(window, 0, in_place)
        asked, cat_file = [], store._fs.cat_file

        def noting(path, start, end):
            asked.append((start - 128, end - 128))
            return cat_file(path, start, end)

        patch.setattr(store._fs, "cat_file", noting)
        index = (*(slice(*pair) for pair in box), ...)
        expected = x.reshape(shape)[index]
        out = np.zeros(expected.shape, x.dtype, order)
        Stored(Reader(store, path, chunk), "x", array).fill(out, box)

    assert out.tobytes() == expected.tobytes()
    positions = np.arange(x.nbytes).reshape(*shape, itemsize)[index]
    read = [at // chunk for start, stop in asked for at in range(start, stop, chunk)]
    assert read == np.unique(positions // chunk).tolist()


@pytest.mark.parametrize("position", [128, 128 + 65536, -1])
def test_a_flipped_bit_names_the_file_and_the_place(tmp_path, position):
    [file] = blocks(saved(tmp_path, x=numbered(20_000)))
    flip(file, position)
    start = {128: 128, 65664: 65664, -1: 131200}[position]
    for out in (None, {"x": np.empty(40_000)[::2]}):
        with pytest.raises(CheckpointError, match=f"{file} is damaged: bytes {start} to"):
            io.load(None, tmp_path, out=out)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda file: os.truncate(file, 0), "is cut short"),
        (lambda file: os.truncate(file, file.stat().st_size - 1), "is cut short"),
        (lambda file: file.unlink(), "is missing"),
        (lambda file: (file.unlink(), os.mkfifo(file)), "is not a regular file"),
        (lambda file: np.save(file, numbered(9) + 1), "is damaged"),
    ],
)
def test_a_harmed_file_is_named(tmp_path, harm, words):
    [file] = blocks(saved(tmp_path, x=numbered(2, 3), y=numbered(2), step=1))
    harm(file)
    with pytest.raises(CheckpointError, match=f"{file} {words}"):
        io.load(None, tmp_path)
    assert io.load(None, tmp_path, names=["step"]) == {"step": 1}


def test_a_flipped_bit_spoils_only_its_own_value(tmp_path):
    flip(*blocks(saved(tmp_path, a=numbered(2), b=numbered(3), c=numbered(4))), 128 + 16)
    with pytest.raises(CheckpointError, match="bytes 144 to 167 do not match"):
        io.load(None, tmp_path)
    found = io.load(None, tmp_path, names=["a", "c"])
    np.testing.assert_equal(found, {"a": numbered(2), "c": numbered(4)})


def test_short_arrays_that_follow_one_another_take_one_request(tmp_path, monkeypatch):
    values = {f"a{n}": numbered(n, dtype="u1" if n % 2 else "f8") for n in range(200)}
    values |= {"long": numbered(9000), "last": numbered(2)}
    io.save(None, tmp_path, values)
    sizes = np.cumsum([128] + [x.nbytes for x in values.values()]).tolist()
    np.testing.assert_equal(io.load(None, tmp_path, fs=(fs := Watched())), values)
    assert [start for _, start, _ in fs.ranges] == [sizes[0], sizes[200], sizes[201]]

    io.load(None, tmp_path, names=["a9", "a3", "a4"], fs=(fs := Watched()))
    assert [each[1:] for each in fs.ranges] == [(sizes[3], sizes[5]), (sizes[9], sizes[10])]

    monkeypatch.setattr(_storage.Remote, "access", ranges.Access(5000, 0, False))
    np.testing.assert_equal(io.load(None, tmp_path, fs=(fs := Watched())), values)
    assert max(stop - start for _, start, stop in fs.ranges if start < sizes[200]) <= 5000


def test_a_missing_ml_dtypes_spoils_only_values_that_need_it(tmp_path, monkeypatch):
    saved(tmp_path / "c", w=numbered(2, dtype=ml_dtypes.bfloat16), step=3)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert io.load(None, io.latest(None, tmp_path), names=["step"]) == {"step": 3}
    with pytest.raises(CheckpointError, match=r"'w' cannot be read: .*pip install"):
        io.load(None, tmp_path / "c")


def test_no_copy_of_the_whole_array_is_made(tmp_path):
    x = numbered(2048, 2048).T
    out = np.empty_like(x)
    io.load(None, saved(tmp_path, x=x[:2]))
    tracemalloc.start()
    try:
        io.load(None, saved(tmp_path, x=x), out={"x": out})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_same(out, x)
    assert peak < x.nbytes / 3


def test_no_mpi_is_started(tmp_path):
    source = f"""if True:
        import sys, numpy as np
        from mpicoll import io
        io.save(None, "{tmp_path}/c", {{"x": np.ones(3)}}, wait=False).wait()
        print(io.load(None, io.latest(None, "{tmp_path}")), "mpi4py.MPI" in sys.modules)
    """
    assert jobs.run([sys.executable, "-c", source]).stdout == "{'x': array([1., 1., 1.])} False\n"


# Overwriting


def test_overwriting_frees_old_data_and_spares_other_files(tmp_path):
    (tmp_path / "data-raw").mkdir()
    (tmp_path / "notes").write_text("mine")
    saved(saved(tmp_path, x=numbered(3), y=1), x=numbered(5))
    np.testing.assert_equal(io.load(None, tmp_path), {"x": numbered(5)})
    assert entries(tmp_path) == ["data", "data", "manifest.json", "notes"]
    assert len(blocks(tmp_path)) == 1


def test_overwriting_an_earlier_format_frees_its_data(tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "c")
    assert [file.name for file in blocks(saved(tmp_path / "c", x=numbered(3)))] == ["rank-0.npy"]


def test_data_is_synced_before_the_commit_and_the_commit_before_the_return(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace

    def syncing(descriptor):
        events.append(Path(f"/proc/self/fd/{descriptor}").resolve())
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("commit"), replace(*paths)))
    path = saved(tmp_path / "new" / "c", x=numbered(3))
    [file], commit = blocks(path), events.index("commit")
    assert {tmp_path, path.parent, path, file} <= set(events[:commit])
    assert events[commit - 2 : commit + 2] == [file.parent / "pending", file.parent, "commit", path]


def test_a_failed_save_leaves_the_previous_checkpoint_and_nothing_else(tmp_path):
    def refuse(path, mode):
        if path.endswith(".npy"):
            raise PermissionError(errno.EACCES, "Permission denied")

    saved(tmp_path, x=numbered(3))
    with pytest.raises(CheckpointError, match=r"rank-0\.npy: .*Permission denied"):
        io.save(None, tmp_path, {"x": numbered(4), "y": numbered(4)}, fs=Watched(refuse))
    assert_same(io.load(None, tmp_path)["x"], numbered(3))
    assert entries(tmp_path) == ["data", "manifest.json"]


def test_a_commit_that_succeeds_but_reports_failure_keeps_its_data(tmp_path, monkeypatch):
    def replace(source, target):
        os.rename(source, target)
        raise TimeoutError("the reply was lost")

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(CheckpointError, match="reply was lost"):
        saved(tmp_path, x=numbered(3))
    assert_same(io.load(None, tmp_path)["x"], numbered(3))


def test_of_two_jobs_that_save_to_one_path_the_later_wins_whole(tmp_path, monkeypatch):
    commit = folder.commit

    def overtaken(*arguments):
        monkeypatch.undo()
        saved(tmp_path, x=numbered(5))
        commit(*arguments)

    monkeypatch.setattr(folder, "commit", overtaken)
    with pytest.raises(CheckpointError, match="one job at a time"):
        saved(tmp_path, x=numbered(3))
    assert_same(io.load(None, tmp_path)["x"], numbered(5))


@pytest.mark.parametrize("text", ["", "{}", '{"format": "mpicoll-checkpoint", "version": 1}'])
def test_a_damaged_checkpoint_can_be_overwritten(tmp_path, text):
    (saved(tmp_path, x=numbered(3)) / "manifest.json").write_text(text)
    assert_same(io.load(None, saved(tmp_path, x=numbered(4)))["x"], numbered(4))
    assert entries(tmp_path) == ["data", "manifest.json"]


@pytest.mark.parametrize(
    "text", [b'{"name": "app"}', b'{"a": 1}\n{"a": 2}\n', b"", b"\x80\x04", b"[" * 100_000], ids=len
)
def test_another_program_s_manifest_or_file_is_not_overwritten(tmp_path, text):
    (tmp_path / "manifest.json").write_bytes(text)
    (tmp_path / "data-0123456789abcdef").mkdir()
    (tmp_path / "data-0123456789abcdef" / "0.npy").write_text("theirs")
    with pytest.raises(CheckpointError, match="left alone"):
        saved(tmp_path, x=1)
    with pytest.raises(CheckpointError, match=r"manifest\.json"):
        saved(tmp_path / "manifest.json", x=1)
    assert (tmp_path / "manifest.json").read_bytes() == text
    assert entries(tmp_path) == ["data", "manifest.json"]


def test_a_damaged_checkpoint_of_plain_values_can_be_overwritten(tmp_path):
    os.truncate(saved(tmp_path, x=1) / "manifest.json", 50)
    assert io.load(None, saved(tmp_path, x=2)) == {"x": 2}


def test_only_files_that_a_save_wrote_are_removed(tmp_path):
    [block] = blocks(saved(tmp_path / "1", x=numbered(2)))
    theirs = [block.with_name("plot.png"), tmp_path / "1" / "data-0123456789abcdef" / "x.npy"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("theirs")
    saved(tmp_path / "1", x=numbered(3))
    io.save(None, tmp_path / "2", {}, keep=1)
    assert sorted(p for p in (tmp_path / "1").rglob("*") if p.is_file()) == sorted(theirs)


def test_a_manifest_that_would_not_read_back_is_not_committed(tmp_path, monkeypatch):
    saved(tmp_path, x=1)
    monkeypatch.setattr(manifest.base64, "b64encode", lambda checksums: b"")
    with pytest.raises(CheckpointError, match="the new manifest is damaged"):
        saved(tmp_path, x=numbered(2))
    assert io.load(None, tmp_path) == {"x": 1}


@pytest.mark.parametrize("chain", ["simplecache::", "filecache::", "blockcache::"])
def test_saves_through_a_cache_replace_each_other(tmp_path, chain):
    url = f"{chain}file://{tmp_path}/last"
    for length in (2, 3, 4):
        io.save(None, url, {"x": numbered(length)})
        for path in (url, tmp_path / "last"):
            assert_same(io.load(None, path)["x"], numbered(length))
        assert len(blocks(tmp_path / "last")) == 1


def test_a_file_system_that_serves_an_old_manifest_loses_no_data(tmp_path):
    class Stale(Watched):
        def cat_file(self, path, **options):
            return first if path.endswith(".json") else super().cat_file(path, **options)

        def _open(self, path, mode="rb", **options):
            if path.endswith(".npy"):  # The last commit's data is still there.
                assert_same(io.load(None, tmp_path)["x"], numbered(length - 1))
            return super()._open(path, mode, **options)

    first = (saved(tmp_path, x=numbered(1)) / "manifest.json").read_bytes()
    for length in (2, 3, 4):
        io.save(None, tmp_path, {"x": numbered(length)}, fs=Stale())
        assert_same(io.load(None, tmp_path)["x"], numbered(length))


def test_a_manifest_too_long_to_read_is_not_committed(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "MOST_BYTES", 1000)
    with pytest.raises(CheckpointError, match="several checkpoints"):
        saved(saved(tmp_path, x=1), x=list(range(1000)))
    assert io.load(None, tmp_path) == {"x": 1}


def test_data_with_too_many_checksums_is_refused_before_any_is_written(tmp_path):
    with pytest.raises(CheckpointError, match="several checkpoints"):
        saved(tmp_path / "c", x=np.broadcast_to(0.0, (4 * 10**6, 10**6)))
    assert entries(tmp_path) == []


# latest and keep


def test_latest_goes_by_completion_and_not_by_name_or_file_time(tmp_path):
    assert io.latest(None, tmp_path / "absent") is None
    assert io.latest(None, tmp_path) is None
    for name in ["step-9", "step-10", "a", "step-9"]:
        saved(tmp_path / name, x=1)
        os.utime(tmp_path / name / "manifest.json", (0, 0))
        assert io.latest(None, tmp_path) == str(tmp_path / name)
    assert io.latest(None, tmp_path / "a") == str(tmp_path / "a")


def test_a_clock_behind_that_of_an_earlier_job_does_not_upset_the_order(tmp_path):
    rewrite(saved(tmp_path / "old" / "b", x=1), lambda m: m.update(completed=2 * m["completed"]))
    series = (tmp_path / "old").rename(tmp_path / "series")
    for name in "ca":
        saved(series / name, x=2)
        assert io.latest(None, series) == str(series / name)


def test_latest_skips_what_is_no_checkpoint_and_warns_of_damage(tmp_path):
    for name in ["good", "unfinished", "damaged"]:
        saved(tmp_path / name, x=numbered(2))
    (tmp_path / "unfinished" / "manifest.json").unlink()
    os.truncate(tmp_path / "damaged" / "manifest.json", 50)
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "manifest.json").write_text("{}")
    (tmp_path / "log").write_text("")
    (tmp_path / "link").symlink_to("good")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.warns(RuntimeWarning, match="damaged/manifest.json is damaged") as caught:
        assert io.latest(None, tmp_path) == str(tmp_path / "good")
    assert len(caught) == 1


def test_latest_does_not_pass_over_a_checkpoint_that_may_be_sound(tmp_path):
    def refuse(path, mode):
        if "/b/" in path:
            raise PermissionError(errno.EACCES, "Permission denied")

    saved(tmp_path / "a", x=1)
    saved(tmp_path / "b", x=2)
    with pytest.raises(CheckpointError, match=r"b/manifest\.json: .*denied"):
        io.latest(None, tmp_path, fs=Watched(refuse))
    rewrite(tmp_path / "b", lambda m: m.update(version=4))
    with pytest.raises(CheckpointError, match="Upgrade"):
        io.latest(None, tmp_path)


def test_keep_removes_only_older_complete_checkpoints(tmp_path):
    series, outside = tmp_path / "series", saved(tmp_path / "outside", x=numbered(2))
    unfinished, damaged, newer, annotated = (saved(series / f"s{n}", x=numbered(2)) for n in "1234")
    (unfinished / "manifest.json").unlink()
    flip(damaged / "manifest.json", -20)
    rewrite(newer, lambda m: m.update(version=4))
    (annotated / "notes").write_text("mine")
    (series / "s5").symlink_to(outside)
    for step in [8, 9, 10, 11, 11]:
        io.save(None, series / f"s{step}", {"x": numbered(step)}, keep=2)
    spared = ["s1", "s10", "s11", "s2", "s3", "s5"]
    assert entries(series) == sorted([annotated.name, *spared])
    assert entries(annotated) == ["notes"]
    assert [len(blocks(series / name)) for name in spared] == [1] * 6


@pytest.mark.parametrize(
    ("older", "newer", "is_pruned"),
    [
        ("ocean-9", "ocean-0010", True),
        ("t=1e-05.ck", "t=0.25.ck", True),
        ("t=0.5", "t=1", True),
        ("2026-12-31T18", "2027-01-01T00", True),
        ("ocean-10", "air-10", False),
        ("step-10-best", "step-20", False),
        ("step-10", "final", False),
        ("step", "step1", False),
    ],
)
def test_keep_prunes_only_its_own_series(tmp_path, older, newer, is_pruned):
    saved(tmp_path / older, x=numbered(2))
    io.save(None, tmp_path / newer, {"x": numbered(3)}, keep=1)
    assert set(os.listdir(tmp_path)) == ({newer} if is_pruned else {older, newer})


def test_each_series_in_a_folder_keeps_its_own_number(tmp_path):
    for step in range(4):
        for name, keep in [("ocean", 2), ("air", 1)]:
            io.save(None, tmp_path / f"{name}-{step}", {"x": numbered(2)}, keep=keep)
    assert sorted(os.listdir(tmp_path)) == ["air-3", "ocean-2", "ocean-3"]


def test_keep_spares_what_a_link_leads_to(tmp_path):
    for name in "123":
        saved(tmp_path / name, x=numbered(2))
    (tmp_path / "best").symlink_to("1")
    (tmp_path / "alias").symlink_to(tmp_path / "best")
    io.save(None, tmp_path / "4", {}, keep=1)
    assert entries(tmp_path) == ["1", "4", "alias", "best"]
    assert_same(io.load(None, tmp_path / "alias")["x"], numbered(2))
    (tmp_path / "best").unlink()
    io.save(None, tmp_path / "4", {}, keep=1)
    assert entries(tmp_path) == ["4", "alias"]


@pytest.mark.parametrize("version", "0149")
def test_a_flipped_bit_in_an_old_version_number_is_damage(tmp_path, version):
    file = saved(tmp_path / "old", x=1) / "manifest.json"
    file.write_text(file.read_text().replace('"version": 3', f'"version": {version}'))
    saved(tmp_path / "new", x=2)
    with pytest.warns(RuntimeWarning, match="old/manifest.json is damaged"):
        assert io.latest(None, tmp_path) == str(tmp_path / "new")


def test_what_cannot_be_pruned_gives_a_warning_and_the_save_stands(tmp_path, monkeypatch):
    def busy(path):
        raise OSError(errno.EBUSY, "Device or resource busy")

    saved(tmp_path / "1", x=numbered(2))
    monkeypatch.setattr(os, "unlink", lambda path: (busy if ".npy" in path else os.remove)(path))
    with pytest.warns(RuntimeWarning, match=f"{tmp_path}/1/data.*busy"):
        io.save(None, tmp_path / "2", {"x": np.int8(2)}, keep=1)
    assert io.load(None, io.latest(None, tmp_path)) == {"x": 2}


# Other file systems


@pytest.mark.parametrize("kind", ["memory", "file", "dir", "pattern", "relative"])
def test_a_series_on_other_file_systems(tmp_path, kind, monkeypatch):
    monkeypatch.chdir(tmp_path)
    series, fs = {
        "memory": (f"memory://{tmp_path.name}/run", None),
        "file": (f"file://{tmp_path}/run", None),
        "dir": ("run", fsspec.filesystem("dir", path=str(tmp_path), target_protocol="file")),
        "pattern": (f"memory://{tmp_path.name}/run[1]", None),
        "relative": ("a::b [1]", None),
    }[kind]
    assert io.latest(None, series, fs=fs) is None
    for step in [9, 10, 11, 11]:
        io.save(None, f"{series}/{step}/", {"x": numbered(step, 2000)}, fs=fs, keep=2)
    assert io.latest(None, series, fs=fs) == f"{series}/11"
    assert_same(io.load(None, f"{series}/11", fs=fs)["x"], numbered(11, 2000))
    fs, root = io._fs.resolve(series, fs)
    assert len(fs.find(root)) == 4


def test_a_checkpoint_loads_from_inside_an_archive(tmp_path):
    saved(tmp_path / "tree" / "run" / "c", x=numbered(300, 100))
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "tree")
    path = io.latest(None, f"zip://run::{archive}")
    assert path == f"zip://run/c::{archive}"
    assert_same(io.load(None, path)["x"], numbered(300, 100))


# In the background


def test_a_background_save_stores_the_values_as_they_were_at_the_call(tmp_path):
    go = threading.Event()
    x, history = numbered(4, 4), [1]
    held = Watched(lambda path, mode: go.wait(60))
    handle = io.save(None, tmp_path / "c", {"x": x, "h": history}, fs=held, wait=False)
    x[:], history[:] = 0, [2]
    assert not handle.done()
    with pytest.raises(TimeoutError, match="still running"):
        handle.wait(0.01)
    assert io.latest(None, tmp_path) is None
    go.set()
    assert mpicoll.wait_all([handle]) == [None]
    assert handle.done()
    np.testing.assert_equal(io.load(None, tmp_path / "c"), {"x": numbered(4, 4), "h": [1]})


def test_saves_finish_in_the_order_of_their_calls(tmp_path):
    slow = Watched(lambda path, mode: time.sleep(0.05))
    first = io.save(None, tmp_path / "2", {"x": numbered(2)}, fs=slow, wait=False)
    io.save(None, tmp_path / "1", {"x": 2}, keep=1)
    assert first.done()
    assert entries(tmp_path) == ["1"]


def test_a_background_failure_is_raised_by_wait(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(CheckpointError, match="file/waited"):
        io.save(None, tmp_path / "file" / "waited", {"x": 1}, wait=False).wait()
