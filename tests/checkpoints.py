"""What the tests of checkpoints share."""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
from crc32c import crc32c
from fsspec.implementations.local import LocalFileSystem


def numbered(*shape, dtype=np.float64):
    return np.arange(1, math.prod(shape) + 1).reshape(shape).astype(dtype)


# Written on 3 ranks by the first release. Never change or regenerate it.
VERSION_1 = Path(__file__).parent / "data" / "checkpoint-v1"
RECORD = np.dtype([("id", "u1"), ("at", "<M8[s]"), ("v", "<f4", (2,))], align=True)
VERSION_1_VALUES = {
    "rows": numbered(5, 4, dtype="<f8"),
    "columns": numbered(2, 3, 2, dtype=">i2"),
    "two chunks": numbered(66_000, dtype="u1"),
    "records": numbered(4, dtype=RECORD),
    "weights/bf16": numbered(3, dtype=ml_dtypes.bfloat16),
    "nothing": np.empty((0, 3), "<c8"),
    "dt": np.float32(0.25),
    "step": 7,
    "plain": {"a": [None, True, 0.1, "é"], 2: (b"\xff", 2**70, float("inf"), 1j)},
}
# Likewise, by the release that added nested arrays.
VERSION_2 = VERSION_1.with_name("checkpoint-v2")
VERSION_2_VALUES = {
    "optimiser": {"m": [numbered(4, 2, dtype="<f4"), None], 3: (np.datetime64("2024-02-29"), 0.5)},
    "rows": numbered(5, dtype="<i8"),
}
# Likewise, by the release that gave each rank one file.
VERSION_3 = VERSION_1.with_name("checkpoint-v3")
VERSION_3_VALUES = VERSION_1_VALUES | {"optimiser": VERSION_2_VALUES["optimiser"]}


def assert_same(found, expected):
    assert type(found) is type(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(found, expected)


def blocks(folder):
    return sorted(Path(folder).glob("*/*.npy"))


def entries(folder):
    """What a checkpoint's folder holds, with "data" for each subfolder."""
    return sorted(path.name.partition("-")[0] for path in Path(folder).iterdir())


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def rewrite(folder, change):
    """Changes a manifest, and gives it the checksum that the format asks for."""
    path = Path(folder) / "manifest.json"
    document = json.loads(path.read_bytes())
    del document["crc32c"]
    change(document)
    canonical = json.dumps(document, sort_keys=True, separators=(",", ":"))
    path.write_text(json.dumps({**document, "crc32c": crc32c(canonical.encode())}))


class Watched(LocalFileSystem):
    """Calls before(path, mode) as it opens each file, and notes the ranges read from blocks."""

    cachable = False

    def __init__(self, before=lambda path, mode: None):
        super().__init__()
        self.before = before
        self.ranges = []

    def _open(self, path, mode="rb", **options):
        self.before(path, mode)
        return super()._open(path, mode, **options)

    def cat_file(self, path, start=None, end=None):
        if path.endswith(".npy"):
            self.ranges.append((Path(path).name, start, end))
        return super().cat_file(path, start, end)
