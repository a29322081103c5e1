"""The stored format: old checkpoints open, and no manifest is trusted."""

import base64
import json
import os

import numpy as np
import pytest
from checkpoints import (
    VERSION_1,
    VERSION_1_VALUES,
    VERSION_2,
    VERSION_2_VALUES,
    assert_same,
    numbered,
    rewrite,
)
from crc32c import crc32c

from mpicoll import CheckpointError, io
from mpicoll.io._checkpoint import checksums


def test_version_1_opens():
    found = io.load(None, VERSION_1)
    assert list(found) == list(VERSION_1_VALUES)
    for name, expected in VERSION_1_VALUES.items():
        if hasattr(expected, "dtype"):
            assert_same(found[name], expected)
        else:
            assert repr(found[name]) == repr(expected)


def test_version_2_opens():
    assert repr(io.load(None, VERSION_2)) == repr(VERSION_2_VALUES)


@pytest.mark.parametrize(("values", "version"), [(VERSION_1_VALUES, 1), (VERSION_2_VALUES, 2)])
def test_the_earliest_version_that_suffices_is_written(tmp_path, values, version):
    io.save(None, tmp_path, values | {"long": np.ones(2, "g")})
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == version


@pytest.fixture
def path(tmp_path):
    io.save(None, tmp_path / "c", {"u": numbered(100, 100), "step": 7})
    return tmp_path / "c"


def test_checksums_are_as_documented(path):
    document = json.loads((path / "manifest.json").read_text())
    [block], chunk = document["values"][0]["blocks"], document["chunk_bytes"]
    data, offset = (path / block["file"]).read_bytes(), block["offset"]
    pieces = [data[:offset], data[offset : offset + chunk], data[offset + chunk :]]
    assert np.frombuffer(base64.b64decode(block["crc32c"]), "<u4").tolist() == [
        *map(crc32c, pieces)
    ]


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


def block(**fields):
    return lambda document: document["values"][0]["blocks"][0].update(fields)


def overlapping(document):
    value(shape=[200, 100], blocks=2 * document["values"][0]["blocks"])(document)


def with_many_axes(document):
    value(shape=[2] * 50)(document)
    block(box=[[0, 1]] * 50, crc32c="AAAAAAAAAAA=")(document)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.update(version=3, values=None), "version 3, which is newer.*Upgrade"),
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
        (value(dtype="|O"), "is not a dtype"),
        (value(dtype={"base": "|O8", "shape": []}), "is not a dtype"),
        (value(shape=[-1, 100]), "each entry must be from 0"),
        (value(shape=[2**40, 2**40]), "hold 80000 bytes"),
        (value(blocks=[]), "hold 0 bytes"),
        (overlapping, "overlap at index"),
        (with_many_axes, "hold 8 bytes"),
        (block(box=[[1, 101], [0, 100]]), "does not lie within"),
        (block(box=[[0, 100]]), "not a box"),
        (block(box=[[0, 2**40], [0, 100]]), "checksums"),
        (block(crc32c=""), "needs 3 checksums"),
        (block(offset=2**40), "offset"),
        (block(file="../other/0.npy"), "outside"),
        (block(file="/tmp/0.npy"), "outside"),
        (block(file="data-0123456789abcdef/../../0.npy"), "outside"),
        (block(file="memory://data-0123456789abcdef/0.npy"), "outside"),
    ],
)
def test_a_wrong_manifest_is_refused_even_with_the_right_checksum(path, change, words):
    rewrite(path, change)
    for call in (io.load, io.info):
        with pytest.raises(CheckpointError, match=rf"{path}/manifest\.json .*{words}"):
            call(None, path)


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


def test_the_checksums_are_the_library_s_at_any_length_and_address():
    data = memoryview(np.random.default_rng(0).bytes(70_000))
    for length in [*range(800), 65_536, 69_001]:
        piece, before = data[length % 67 :][:length], length * 2_654_435_761 % 2**32
        for each in checksums.crc32c, checksums._portable:
            assert each(piece, before) == crc32c(piece, before), length
    assert checksums.crc32c(b"123456789") == 0xE3069283
