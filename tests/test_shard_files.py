"""shard_files without a communicator; tests/ranks/test_input.py has the rest."""

from pathlib import Path

import fsspec
import pytest

from mpicoll import io


def test_a_process_alone_gets_its_own_objects_in_order():
    files = ["b", Path("a"), "s3://bucket/c"]
    assert io.shard_files(None, iter(files)) == files


@pytest.mark.parametrize(
    ("files", "options", "error", "words"),
    [
        ("*.npy", {}, TypeError, "list of paths"),
        ([1], {}, TypeError, "not the int 1"),
        (["a", "./a"], {}, ValueError, "a is listed twice"),
        (["a"], {"by": "size"}, ValueError, "not 'size'"),
        (["a"], {"by": "bytes", "fs": "s3"}, TypeError, "fsspec file system"),
        (["absent.npy"], {"by": "bytes"}, FileNotFoundError, "absent.npy"),
        (["memory://absent.npy"], {"by": "bytes"}, FileNotFoundError, "memory://absent.npy"),
    ],
)
def test_bad_arguments(files, options, error, words):
    with pytest.raises(error, match=f"shard_files: .*{words}"):
        io.shard_files(None, files, **options)


def test_sizes_come_from_the_given_file_system(tmp_path):
    (tmp_path / "a::b").write_text("1")
    fs = fsspec.filesystem("dir", path=str(tmp_path), target_protocol="file")
    assert io.shard_files(None, ["a::b"], by="bytes", fs=fs) == ["a::b"]
    assert io.shard_files(None, [tmp_path / "a::b"], by="bytes") == [tmp_path / "a::b"]
