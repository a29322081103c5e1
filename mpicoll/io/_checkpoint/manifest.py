"""The manifest: what a checkpoint holds and where. Reading one trusts nothing in it."""

from __future__ import annotations

import base64
import json
import math
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from crc32c import crc32c

from mpicoll._layout import Table, check_tiling, checked_shape, table_of
from mpicoll.errors import CheckpointError
from mpicoll.io import _messages
from mpicoll.io._arrays import dtypes, plain
from mpicoll.io._arrays.plain import Key
from mpicoll.io._storage import Storage

_T = TypeVar("_T")

NAME = "manifest.json"
FORMAT = "mpicoll-checkpoint"
VERSION = 2  # The latest. Version 1 is written unless a value has arrays nested in it.
MOST_BYTES = 128 << 20
LARGEST_CHUNK = 1 << 20
SUBFOLDER = re.compile(r"data-[0-9a-f]{16}")

_FILE = re.compile(SUBFOLDER.pattern + r"/[0-9][0-9A-Za-z_.-]{0,200}\.npy")
_LONGEST_HEADER = 1 << 16
_MOST_AXES = 64
_START = json.dumps({"format": FORMAT})[:-1].encode()


class Absent(CheckpointError):
    """There is no manifest."""


class Foreign(CheckpointError):
    """The file is JSON, but does not say that it is a checkpoint's manifest."""


class Damaged(CheckpointError):
    """The manifest is not as it was written."""


class Newer(CheckpointError):
    """The manifest is sound, but of a later version."""


class File(NamedTuple):
    """One ``.npy`` file."""

    path: str  # Within the checkpoint.
    offset: int  # The length of the header.
    checksums: bytes  # Little-endian CRC-32Cs: the header's, then one for each chunk of the data.


@dataclass(frozen=True)
class Array:
    dtype: Any  # As JSON, so that a missing ml_dtypes matters only to values that need it.
    shape: tuple[int, ...]
    is_scalar: bool  # A NumPy scalar, and not a 0-d array.
    boxes: Table
    files: list[File]  # One for each box.
    long_double: str | None = None  # Their format, if it has any and the manifest says.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.decode(self.dtype, opaque=True).itemsize

    def sizes(self) -> list[int]:
        """The bytes of data in each file."""
        itemsize = dtypes.decode(self.dtype, opaque=True).itemsize
        lengths = (self.boxes[..., 1] - self.boxes[..., 0]).tolist()
        return [math.prod(shape) * itemsize for shape in lengths]


@dataclass(frozen=True)
class Manifest:
    completed: int  # Microseconds since 1970.
    chunk_bytes: int
    #: Each is an ``Array``, a plain value, or lists, tuples and dicts with both in them.
    values: dict[str, Any]

    def arrays(self, names: Iterable[str] | None = None) -> dict[Key, Array]:
        found: dict[Key, Array] = {}
        for name in self.values if names is None else names:
            found |= plain.arrays_in(self.values[name], Key(name))
        return found

    @property
    def subfolders(self) -> set[str]:
        return {posixpath.dirname(f.path) for each in self.arrays().values() for f in each.files}

    def require(self, names: Iterable[str], folder: str) -> None:
        if missing := [name for name in dict.fromkeys(names) if name not in self.values]:
            raise CheckpointError(
                f"{folder} has no value named {' or '.join(map(repr, missing))}. "
                f"It holds {_messages.listing(self.values)}."
            )


def too_long(what: str, nbytes: int) -> CheckpointError:
    return CheckpointError(
        f"{what} would have {nbytes} bytes or more, but a manifest has at most {MOST_BYTES >> 20} "
        "MiB. Spread the values over several checkpoints, and pass long lists as arrays."
    )


def dump(manifest: Manifest) -> bytes:
    """JSON with one line for each value and each block."""
    values = [_dump_value(name, each) for name, each in manifest.values.items()]
    head = {
        "format": FORMAT,
        "version": 2 if any(value["kind"] == "nested" for value in values) else 1,
        "completed": manifest.completed,
        "chunk_bytes": manifest.chunk_bytes,
    }
    head["crc32c"] = _checksum({**head, "values": values})

    def with_list(fields: dict[str, Any], key: str, lines: list[str], indent: str) -> str:
        rows = ",".join(f"\n{indent}  {line}" for line in lines)
        return f'{json.dumps(fields)[:-1]}, "{key}": [{rows}\n{indent}]}}'

    lines = []
    for value in values:
        blocks = [json.dumps(block) for block in value.pop("blocks")] if "blocks" in value else None
        lines.append(
            json.dumps(value) if blocks is None else with_list(value, "blocks", blocks, "  ")
        )
    return f"{with_list(head, 'values', lines, '')}\n".encode()


def _dump_value(name: str, stored: Any) -> dict[str, Any]:
    if isinstance(stored, Array):
        return {"name": name, **_dump_array(stored)}
    kind = "nested" if plain.arrays_in(stored, Key(name)) else "plain"
    return {"name": name, "kind": kind, "value": plain.encode(stored, _dump_array)}


def _dump_array(stored: Array) -> dict[str, Any]:
    blocks = [
        {"file": path, "box": box, "offset": offset, "crc32c": base64.b64encode(sums).decode()}
        for box, (path, offset, sums) in zip(stored.boxes.tolist(), stored.files, strict=True)
    ]
    kind = "scalar" if stored.is_scalar else "array"
    fields = {"kind": kind, "dtype": stored.dtype, "shape": list(stored.shape), "blocks": blocks}
    return fields | ({"long_double": stored.long_double} if stored.long_double else {})


def _checksum(document: dict[str, Any]) -> int:
    """Of the content and not of its spelling, so a manifest survives being reformatted."""
    return crc32c(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())


def read(storage: Storage, folder: str) -> Manifest:
    """Raises CheckpointError, or one of its subclasses above, for any trouble."""
    path = posixpath.join(folder, NAME)
    try:
        with _messages.naming(path):
            size = storage.size(path)
            data = storage.read(path) if size <= MOST_BYTES else None
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Absent(f"there is no complete checkpoint at {folder}: {path} is missing") from error
    except Exception as error:  # Each fsspec file system has errors of its own.
        raise CheckpointError(str(error)) from error
    if data is None:
        raise Damaged(f"{path} has {size} bytes; a manifest has at most {MOST_BYTES >> 20} MiB")
    return parse(data, path)


def begins_like_one(storage: Storage, folder: str) -> bool:
    """Whether a manifest that cannot be read has at least the first words of one."""
    return storage.read(posixpath.join(folder, NAME), len(_START)) == _START


def parse(data: bytes, path: str) -> Manifest:
    try:
        return _parse(json.loads(data), path)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Damaged(f"{path} is damaged: {reason!s:.500}") from error


def _parse(document: Any, path: str) -> Manifest:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Foreign(f'{path} is not the manifest of a checkpoint: its "format" is not "{FORMAT}"')
    # Before any field is believed, the version included: all versions have this checksum.
    if document.pop("crc32c") != _checksum(document):
        raise ValueError("its content does not match its checksum")
    if (version := _integer(document, "version", 1)) > VERSION:
        raise Newer(
            f"{path} has format version {version}, which is newer than this mpicoll, whose "
            f"version is {VERSION}. Upgrade mpicoll to read it."
        )
    chunk_bytes = _integer(document, "chunk_bytes", 1, LARGEST_CHUNK)
    values: dict[str, Any] = {}
    for value in _field(document, "values", list):
        if (name := _field(value, "name", str)) in values:
            raise ValueError(f"it lists {name!r} twice")
        values[name] = _parse_value(value, chunk_bytes)
    manifest = Manifest(_integer(document, "completed", 0, 2**53), chunk_bytes, values)
    for key, array in manifest.arrays().items():
        # This comes first because it is cheap, however many axes a false shape has.
        if (held := sum(array.sizes())) != array.nbytes:
            raise ValueError(f"the blocks of {key} hold {held} bytes, not {array.nbytes}")
        if array.files:
            check_tiling(array.shape, array.boxes, str(key), "block")
    return manifest


def _parse_value(value: dict[str, Any], chunk_bytes: int) -> Any:
    if value["kind"] == "plain":
        return plain.decode(value["value"])
    if value["kind"] == "nested":
        return plain.decode(value["value"], lambda array: _parse_array(array, chunk_bytes))
    return _parse_array(value, chunk_bytes)


def _parse_array(value: dict[str, Any], chunk_bytes: int) -> Array:
    kind = _field(value, "kind", str)
    shape = checked_shape(_field(value, "shape", list), "shape")
    dtype = dtypes.decode(value["dtype"], opaque=True)
    known = kind == "array" or (kind == "scalar" and not shape)
    if not known or len(shape) > _MOST_AXES or dtype.shape:
        raise ValueError(
            f"{value.get('name', 'an array')!r} is a {kind!r} of {dtype} with shape {shape}"
        )
    boxes, files = [], []
    for block in _field(value, "blocks", list):
        box = [checked_shape(pair, "box") for pair in _field(block, "box", list)]
        if len(box) != len(shape) or any(len(pair) != 2 or pair[0] >= pair[1] for pair in box):
            raise ValueError(f"{block['box']} is not a box within shape {shape}")
        nbytes = math.prod(stop - start for start, stop in box) * dtype.itemsize
        boxes.append(box)
        files.append(_parse_file(block, -(-nbytes // chunk_bytes)))
    long_double = _field(value, "long_double", str) if "long_double" in value else None
    table = table_of(boxes, len(shape))
    return Array(value["dtype"], shape, kind == "scalar", table, files, long_double)


def _parse_file(block: dict[str, Any], chunks: int) -> File:
    path = _field(block, "file", str)
    if not _FILE.fullmatch(path):
        raise ValueError(f"it points to {path!r}, outside the checkpoint's own data folder")
    checksums = base64.b64decode(_field(block, "crc32c", str), validate=True)
    if len(checksums) != 4 * (1 + chunks):
        raise ValueError(f"{path} needs {1 + chunks} checksums, not {len(checksums) / 4:g}")
    return File(path, _integer(block, "offset", 1, _LONGEST_HEADER), checksums)


def _field(holder: Any, key: str, kind: type[_T]) -> _T:
    if not isinstance(holder, dict):
        raise TypeError(f"{holder!r:.80} should be an object")
    value = holder[key]
    if type(value) is not kind:
        raise TypeError(f'"{key}" is {value!r:.80}, but should be of type {kind.__name__}')
    return value


def _integer(holder: Any, key: str, least: int, most: int = 2**62) -> int:
    value = _field(holder, key, int)
    if not least <= value <= most:
        raise ValueError(f'"{key}" is {value}, but should be from {least} to {most}')
    return value
