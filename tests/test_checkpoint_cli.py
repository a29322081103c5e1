import json
import shutil
import sys

import h5py
import jobs
import ml_dtypes
import numpy as np
import pytest
import zarr
from checkpoints import (
    VERSION_1,
    VERSION_1_VALUES,
    VERSION_2,
    VERSION_3,
    assert_same,
    blocks,
    entries,
    flip,
    numbered,
)

from mpicoll import io
from mpicoll._tools.cli import main
from mpicoll.io._arrays import tiles


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        assert main(["checkpoint", *map(str, words)]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 6)


def test_show(command):
    title, *rows = (" ".join(line.split()) for line in command("show", VERSION_1).out.splitlines())
    assert title.startswith(f"{VERSION_1}: 9 files, 66.3 kB, completed 20")
    assert rows[:2] == ["name type shape blocks size value", "rows float64 (5, 4) 3 160 bytes"]
    assert {"weights/bf16 bfloat16 (3,) 1 6 bytes", "step int 7"} <= set(rows)


def test_a_folder_of_checkpoints_or_a_manifest_stands_for_a_checkpoint(command, tmp_path):
    assert "no complete checkpoint" in command("show", tmp_path, status=1).err
    io.save(None, tmp_path / "b", {"[bold]x\x1b": 1})
    io.save(None, tmp_path / "a", {"y": 1})
    assert command("show", tmp_path).out.startswith(f"{tmp_path}/a: ")
    assert r"'[bold]x\x1b'" in command("show", tmp_path / "b" / "manifest.json").out


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_3])
def test_verify_checks_every_byte(command, tmp_path, stored):
    shutil.copytree(stored, path := tmp_path / "c")
    assert "is sound" in command("verify", path).out
    file = min(blocks(path), key=lambda file: file.stat().st_size)
    for position in range(0, file.stat().st_size, 7):
        flip(file, position)
        assert command("verify", path, status=1).err.startswith(f"{file} is damaged: bytes")
        flip(file, position)


def test_verify_names_every_bad_file(command, tmp_path):
    shutil.copytree(VERSION_3, tmp_path, dirs_exist_ok=True)
    assert command("verify", tmp_path) == (f"{tmp_path} is sound: 3 files, 66.3 kB\n", "")
    flipped, missing, longer = blocks(tmp_path)
    flip(flipped, -1)
    missing.unlink()
    longer.write_bytes(longer.read_bytes() + b"ab")
    lines = command("verify", tmp_path, status=1).err.splitlines()
    assert lines[0].startswith(f"{flipped} is damaged: bytes")
    assert lines[1].startswith(f"{missing} is missing")
    assert lines[2] == f"{longer} is damaged: it is 2 bytes too long."
    assert "3 bad of 3 files" in lines[3]


def test_a_terminal_gets_a_progress_bar():
    words = [sys.executable, "-m", "mpicoll", "checkpoint", "verify", VERSION_1]
    assert "100%" in jobs.run(words, env={"FORCE_COLOR": "1", "TERM": "xterm"}).stderr


def test_export_to_npy(command, tmp_path, small_segments):
    names = ["rows", "columns", "records", "nothing", "dt", "step"]
    command("export", VERSION_1, tmp_path, *(f"--name={name}" for name in names))
    for name in names[:-1]:
        assert_same(np.load(tmp_path / f"{name}.npy"), np.asarray(VERSION_1_VALUES[name]))
    assert json.loads((tmp_path / "values.json").read_text()) == {"step": 7}

    assert "--name" in command("export", VERSION_1, tmp_path / "one.npy", status=1).err
    command("export", VERSION_1, tmp_path / "one.npy", "--name", "two chunks")
    assert_same(np.load(tmp_path / "one.npy"), VERSION_1_VALUES["two chunks"])


def test_nested_arrays_are_shown_and_exported(command, tmp_path):
    rows = [" ".join(line.split()) for line in command("show", VERSION_2).out.splitlines()]
    assert "optimiser['m'][0] float32 (4, 2) 3 32 bytes" in rows
    command("export", VERSION_2, tmp_path)
    assert_same(np.load(tmp_path / "optimiser/m/0.npy"), numbered(4, 2, dtype="f4"))
    assert '"$array": "optimiser/m/0"' in (tmp_path / "values.json").read_text()


def opened(path):
    return h5py.File(path) if path.suffix == ".h5" else zarr.open_group(path, mode="r")


@pytest.mark.parametrize("target", ["all.h5", "all.zarr"])
def test_export_to_hdf5_and_zarr(command, tmp_path, target, small_segments):
    names = [name for name in VERSION_1_VALUES if name != "two chunks"]
    notes = command("export", VERSION_1, tmp_path / target, *(f"--name={n}" for n in names)).err
    found = opened(tmp_path / target)
    for name in ["rows", "columns", "nothing", "dt"]:
        np.testing.assert_array_equal(found[name][...], VERSION_1_VALUES[name])
        assert found[name].dtype.name == VERSION_1_VALUES[name].dtype.name
    assert_same(found["weights"]["bf16"][...], numbered(3, dtype="f4"))
    assert found["weights/bf16"].attrs["numpy_dtype"] == "bfloat16"
    assert "lacks bfloat16, so it is stored as float32" in notes
    records = VERSION_1_VALUES["records"]
    assert_same(found["records"][...].view(records.dtype)[:, 0], records)
    assert found.attrs["step"] == 7


@pytest.mark.parametrize("target", ["all.h5", "all.zarr"])
def test_export_loses_no_value_of_any_dtype(command, tmp_path, target):
    kinds = ["?", "f2", "g", "c16", "S3", "U2", ">M8[s]", "V8", "i1,(2,)f8", ml_dtypes.float8_e5m2]
    values = {str(at): numbered(2, 3, dtype=kind) for at, kind in enumerate(kinds)}
    io.save(None, tmp_path / "c", values | {"long": list(range(20_000)), "odd": "\0"})
    command("export", tmp_path / "c", tmp_path / target)
    found = opened(tmp_path / target)
    for name, x in values.items():
        y = found[name][...]
        assert_same(y.view(x.dtype)[..., 0] if y.ndim == 3 else y.astype(x.dtype), x)


@pytest.mark.parametrize("target", ["all", "all.h5", "all.zarr"])
def test_any_name_is_exported_inside_the_target(command, tmp_path, target):
    keys = {"": "%", "..": "%2E.", "../x": "%2E.%2Fx", "/r": "%2Fr", "a": "a", "a/b": "a%2Fb"}
    keys |= {"a%2Fb": "a%252Fb", "g/h": "g/h", "zarr.json": "%7Aarr.json", "\0": "%00"}
    values = {name: numbered(2) * at for at, name in enumerate([*keys, "n" * 999])}
    io.save(None, tmp_path / "c", values)
    path = tmp_path / target
    command("export", tmp_path / "c", path)
    for name, key in keys.items():
        found = opened(path)[key][...] if path.suffix else np.load(path / f"{key}.npy")
        assert_same(found, values[name])
    assert entries(tmp_path) == [target, "c"]


def test_a_failed_export_leaves_nothing_and_replaces_nothing(command, tmp_path, monkeypatch):
    path = tmp_path / "c"
    io.save(None, path, {"x": numbered(3)})
    (tmp_path / "old.h5").write_text("mine")
    assert "left alone" in command("export", path, tmp_path / "old.h5", status=1).err
    assert "no value named 'y'" in command("export", path, tmp_path / "n", "--name=y", status=1).err
    flip(*blocks(path), -1)
    assert "is damaged" in command("export", path, tmp_path / "new.h5", status=1).err
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert "mpicoll[export]" in command("export", path, tmp_path / "new.zarr", status=1).err
    assert entries(tmp_path) == ["c", "old.h5"]
    assert (tmp_path / "old.h5").read_text() == "mine"
