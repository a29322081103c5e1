"""The stored format: old checkpoints open, and no manifest is trusted."""

import base64
import json
import os
import shutil

import numpy as np
import pytest
from checkpoints import (
    VERSION_1,
    VERSION_1_VALUES,
    VERSION_2,
    VERSION_2_VALUES,
    VERSION_3,
    VERSION_3_VALUES,
    assert_same,
    numbered,
    rewrite,
)
from crc32c import crc32c

from mpicoll import CheckpointError, io


@pytest.mark.parametrize(
    ("stored", "values"),
    [(VERSION_1, VERSION_1_VALUES), (VERSION_2, VERSION_2_VALUES), (VERSION_3, VERSION_3_VALUES)],
)
def test_every_version_opens(stored, values):
    found = io.load(None, stored)
    assert list(found) == list(values)
    for name, expected in values.items():
        if hasattr(expected, "dtype"):
            assert_same(found[name], expected)
        else:
            assert repr(found[name]) == repr(expected)


@pytest.fixture
def path(tmp_path):
    io.save(None, tmp_path / "c", {"u": numbered(100, 100), "step": 7})
    return tmp_path / "c"


def test_checksums_are_as_documented(path):
    document = json.loads((path / "manifest.json").read_text())
    data, chunk = np.load(path / document["folder"] / "rank-0.npy"), document["chunk_bytes"]
    checksums = np.frombuffer(base64.b64decode(document["values"][0]["crc32c"]), "<u4")
    assert checksums.tolist() == [crc32c(data[:chunk]), crc32c(data[chunk:])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_reformatted_manifest_is_still_sound(path, encoding):
    document = json.loads((path / "manifest.json").read_text())
    text = json.dumps(document, indent="\t", sort_keys=True)
    (path / "manifest.json").write_text(text, encoding, newline="\r\n")
    assert_same(io.load(None, path)["u"], numbered(100, 100))


def test_no_flipped_bit_in_a_manifest_changes_what_is_loaded(path):
    file = path / "manifest.json"
    sound = file.read_bytes()
    for position in range(len(sound)):
        data = bytearray(sound)
        data[position] ^= 1 << position % 8
        file.write_bytes(data)
        with pytest.raises(CheckpointError, match=str(file)):
            io.load(None, path)


def value(**fields):
    return lambda document: document["values"][0].update(fields)


def layout(**fields):
    return lambda document: document["layouts"][0].update(fields)


def overlapping(document):
    value(shape=[200, 100])(document)
    layout(ranks=[0, 0], boxes=2 * document["layouts"][0]["boxes"])(document)


def with_many_axes(document):
    value(shape=[2] * 50)(document)
    layout(boxes=[[[0, 1]] * 50])(document)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.update(version=4, values=None), "version 4, which is newer.*Upgrade"),
        (lambda m: m.update(version="1"), "should be of type int"),
        (lambda m: m.update(format="other"), "not the manifest of a checkpoint"),
        (lambda m: m.update(chunk_bytes=0), "chunk_bytes"),
        (lambda m: m.update(chunk_bytes=2 << 20), "chunk_bytes"),
        (lambda m: m.pop("completed"), "lacks 'completed'"),
        (lambda m: m["values"].append(7), "7 should be an object"),
        (value(name="step"), "lists 'step' twice"),
        (value(kind="pickle"), "is a 'pickle'"),
        (value(kind="plain", value={"$eval": "1"}), "is not a value"),
        (value(kind="plain", value={"$array": {}}), "is not a value"),
        (value(kind="nested", value=[{"$array": 7}]), "7 should be an object"),
        (value(kind="plain", value=json.loads("[" * 40 + "]" * 40)), "nested more than"),
        (value(dtype="|O"), "is not a dtype"),
        (value(dtype={"base": "|O8", "shape": []}), "is not a dtype"),
        (value(shape=[-1, 100]), "each entry must be from 0"),
        (value(shape=[2**40, 2**40]), "hold 10000 items"),
        (value(layout=1), "layout"),
        (value(crc32c=""), "needs 2 checksums"),
        (value(offsets=[]), "and 1 offsets"),
        (value(offsets=[-1]), "each entry must be from 0"),
        (layout(ranks=[], boxes=[]), "80000 bytes, but 0 blocks"),
        (layout(ranks=[0, 1]), "1 boxes but 2 ranks"),
        (layout(ranks=["../0"]), "each entry must be from 0"),
        (overlapping, "overlap at index"),
        (with_many_axes, "hold 1 items"),
        (layout(boxes=[[[1, 101], [0, 100]]]), "does not lie within"),
        (layout(boxes=[[[0, 100]]]), "not a box"),
        (layout(boxes=[[[0, 100.0], [0, 100]]]), "not a box"),
        (lambda m: m.update(folder="data-0123456789abcdef/../.."), "outside"),
    ],
)
def test_a_wrong_manifest_is_refused_even_with_the_right_checksum(path, change, words):
    rewrite(path, change)
    for call in (io.load, io.info):
        with pytest.raises(CheckpointError, match=rf"{path}/manifest\.json .*{words}"):
            call(None, path)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"box": [[0, 1], [0, 4]]}, "hold 16 items"),
        ({"crc32c": ""}, "needs 3 checksums"),
        ({"offset": 2**40}, "offset"),
        ({"file": "../other/0.npy"}, "outside"),
        ({"file": "/tmp/0.npy"}, "outside"),
        ({"file": "data-0123456789abcdef/../../0.npy"}, "outside"),
        ({"file": "memory://data-0123456789abcdef/0.npy"}, "outside"),
    ],
)
def test_a_wrong_block_of_version_1_is_refused(tmp_path, fields, words):
    shutil.copytree(VERSION_1, tmp_path / "c")
    rewrite(tmp_path / "c", lambda m: m["values"][0]["blocks"][0].update(fields))
    with pytest.raises(CheckpointError, match=rf"manifest\.json .*{words}"):
        io.load(None, tmp_path / "c")


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda file: os.truncate(file, 0), "is damaged"),
        (lambda file: os.truncate(file, 200), "is damaged"),
        (lambda file: os.truncate(file, 1 << 34), "at most 128 MiB"),
        (lambda file: file.write_text("[" * 100_000), "is damaged"),
        (lambda file: file.write_bytes(b"\x80\x04\x95"), "is damaged"),
        (lambda file: file.unlink(), "is missing"),
        (lambda file: (file.unlink(), os.mkfifo(file)), "not a regular file"),
    ],
)
def test_an_unreadable_manifest_is_refused(path, harm, words):
    harm(path / "manifest.json")
    with pytest.raises(CheckpointError, match=rf"{path}/manifest\.json .*{words}"):
        io.load(None, path)
