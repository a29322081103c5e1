"""The manifest: what a checkpoint holds and where. Reading one trusts nothing in it."""

import base64
import binascii
import contextlib
import functools
import itertools
import json
import math
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from crc32c import crc32c

from mpicoll._layout import Box, check_tiling
from mpicoll.errors import CheckpointError
from mpicoll.io import _messages
from mpicoll.io._arrays import dtypes, plain, tiles
from mpicoll.io._arrays.plain import Key
from mpicoll.io._checkpoint.index import Array, Block, File, Tiling, file_of
from mpicoll.io._storage import Storage

_T = TypeVar("_T")
# An array's tiling, offsets and checksums.
_Blocks = tuple[Tiling, list[int], bytes]

NAME = "manifest.json"
FORMAT = "mpicoll-checkpoint"
VERSION = 3
MOST_BYTES = 128 << 20
LARGEST_CHUNK = 1 << 20
SUBFOLDER = re.compile(r"data-[0-9a-f]{16}")

_FILE = re.compile(SUBFOLDER.pattern + r"/[0-9][0-9A-Za-z_.-]{0,200}\.npy")
_LONGEST_HEADER = 1 << 16
_MOST_AXES = 64
_MOST = 2**62
_START = json.dumps({"format": FORMAT})[:-1].encode()


class Absent(CheckpointError):
    """There is no manifest."""


class Foreign(CheckpointError):
    """The file is JSON, but does not say that it is a checkpoint's manifest."""


class Damaged(CheckpointError):
    """The manifest is not as it was written."""


class Newer(CheckpointError):
    """The manifest is sound, but of a later version."""


@dataclass(frozen=True)
class Manifest:
    completed: int  # Microseconds since 1970.
    chunk_bytes: int
    #: Each is an ``Array``, a plain value, or lists, tuples and dicts with both in them.
    values: dict[str, Any]

    def arrays(self, names: Iterable[str] | None = None) -> dict[Key, Array]:
        found: dict[Key, Array] = {}
        for name in self.values if names is None else names:
            plain.map_arrays(self.values[name], Key(name), found.__setitem__)
        return found

    @property
    def subfolders(self) -> set[str]:
        tilings = {array.tiling for array in self.arrays().values()}
        paths = {file.path for tiling in tilings for file in tiling.files}
        return set(map(posixpath.dirname, paths))

    def blocks(self) -> dict[File, list[Block]]:
        found: dict[File, list[Block]] = {}
        for array in self.arrays().values():
            for index, file in enumerate(array.tiling.files):
                found.setdefault(file, []).append(array.block(index, self.chunk_bytes))
        return found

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


def dump(manifest: Manifest, subfolder: str, files: Sequence[File]) -> bytes:
    """JSON with a line for each layout and each value. ``files`` has that of each rank.

    Raises unless it reads back.
    """
    ranks = {file: rank for rank, file in enumerate(files)}
    numbers: dict[Tiling, int] = {}

    def array(stored: Array) -> dict[str, Any]:
        fields = {
            "kind": "scalar" if stored.is_scalar else "array",
            "dtype": stored.dtype,
            "shape": stored.shape,
            "layout": numbers.setdefault(stored.tiling, len(numbers)),
            "offsets": stored.offsets,
            "crc32c": base64.b64encode(stored.checksums).decode(),
        }
        return fields | {"long_double": stored.long_double} if stored.long_double else fields

    def value(name: str, stored: Any) -> dict[str, Any]:
        if isinstance(stored, Array):
            return {"name": name, **array(stored)}
        kind = "nested" if plain.arrays_in(stored, Key(name)) else "plain"
        return {"name": name, "kind": kind, "value": plain.encode(stored, array)}

    document = {
        "format": FORMAT,
        "version": VERSION,
        "completed": manifest.completed,
        "chunk_bytes": manifest.chunk_bytes,
        "folder": subfolder,
        "values": [value(*pair) for pair in manifest.values.items()],
        "layouts": [{"ranks": [ranks[f] for f in t.files], "boxes": t.boxes} for t in numbers],
    }
    text = json.dumps(document, check_circular=False)
    for start in '{"name": ', '{"ranks": ':  # Within a string, the quotes would be escaped.
        text = text.replace(start, f"\n{start}").replace(" \n", "\n")
    with _judging("the new manifest"):
        _parse(document := json.loads(text), VERSION)
    return f'{text[:-1]},\n"crc32c": {_checksum(document)}}}\n'.encode()


def _checksum(document: dict[str, Any]) -> int:
    """Of the content and not of its spelling, so a manifest survives being reformatted."""
    text = json.dumps(document, sort_keys=True, separators=(",", ":"), check_circular=False)
    return crc32c(text.encode())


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


def beginning(storage: Storage, folder: str) -> bytes:
    """The first words of a manifest, which may be damaged. Empty if they are not those of one."""
    with contextlib.suppress(Exception):  # ``read`` tells what is wrong.
        if (data := storage.read(posixpath.join(folder, NAME), 256)).startswith(_START):
            return data
    return b""


def parse(data: bytes, path: str) -> Manifest:
    with _judging(path):
        document = json.loads(data)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise Foreign(
                f'{path} is not the manifest of a checkpoint: its "format" is not "{FORMAT}"'
            )
        # Before any field is believed, the version included: all versions have this checksum.
        if document.pop("crc32c") != _checksum(document):
            raise ValueError("its content does not match its checksum")
        if (version := _integer(document, "version", 1)) > VERSION:
            raise Newer(
                f"{path} has format version {version}, which is newer than this mpicoll, whose "
                f"version is {VERSION}. Upgrade mpicoll to read it."
            )
        return _parse(document, version)


@contextlib.contextmanager
def _judging(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Damaged(f"{path} is damaged: {reason!s:.500}") from error


def _parse(document: dict[str, Any], version: int) -> Manifest:
    parser = _Parser(document, version)
    values: dict[str, Any] = {}
    for value in _field(document, "values", list):
        if (name := _field(value, "name", str)) in values:
            raise ValueError(f"it lists {name!r} twice")
        if value["kind"] in ("plain", "nested"):
            array = functools.partial(parser.array, name) if value["kind"] == "nested" else None
            values[name] = plain.decode(value["value"], array)
            plain.arrays_in(values[name], Key(name))  # Raises if it is nested too deep.
        else:
            values[name] = parser.array(name, value)
    return Manifest(_integer(document, "completed", 0, 2**53), parser.chunk_bytes, values)


class _Parser:
    """Reads the arrays of one manifest."""

    def __init__(self, document: dict[str, Any], version: int) -> None:
        self.chunk_bytes = _integer(document, "chunk_bytes", 1, LARGEST_CHUNK)
        self._version = version
        self._tilings: dict[tuple[int, tuple[int, ...]], Tiling] = {}
        if version >= 3:
            self._layouts = _field(document, "layouts", list)
            if not SUBFOLDER.fullmatch(subfolder := _field(document, "folder", str)):
                raise _outside(subfolder)
            self._file_of = functools.cache(functools.partial(file_of, subfolder))

    def array(self, name: str, value: dict[str, Any]) -> Array:
        kind, shape = _field(value, "kind", str), tuple(_naturals(value, "shape"))
        dtype = dtypes.decode(value["dtype"], opaque=True)
        known = kind == "array" or (kind == "scalar" and not shape)
        if not known or len(shape) > _MOST_AXES or dtype.shape:
            raise ValueError(f"{name!r} is a {kind!r} of {dtype} with shape {shape}")
        blocks = self._blocks if self._version >= 3 else self._files
        tiling, offsets, checksums = blocks(name, value, shape)
        if bool(tiling.boxes) != bool(nbytes := math.prod(shape) * dtype.itemsize):
            raise ValueError(f"{name!r} has {nbytes} bytes, but {len(tiling.boxes)} blocks")
        chunks = tiling.chunks(dtype.itemsize, self.chunk_bytes)[-1]
        if len(checksums) != 4 * chunks or len(offsets) != len(tiling.boxes):
            raise ValueError(
                f"{name!r} needs {chunks} checksums and {len(tiling.boxes)} offsets, not "
                f"{len(checksums) / 4:g} and {len(offsets)}"
            )
        long_double = _field(value, "long_double", str) if "long_double" in value else None
        form = value["dtype"], dtype.itemsize, shape, kind == "scalar"
        return Array(*form, tiling, offsets, checksums, long_double)

    def _blocks(self, name: str, value: dict[str, Any], shape: tuple[int, ...]) -> _Blocks:
        number = _integer(value, "layout", 0, len(self._layouts) - 1)
        if not (tiling := self._tilings.get((number, shape))):
            layout = self._layouts[number]
            files = [self._file_of(rank) for rank in _naturals(layout, "ranks")]
            tiling = _tiling(name, shape, _field(layout, "boxes", list), files)
            self._tilings[number, shape] = tiling
        return tiling, _naturals(value, "offsets"), _checksums(value)

    def _files(self, name: str, value: dict[str, Any], shape: tuple[int, ...]) -> _Blocks:
        """Before version 3 each block has a file, whose header's checksum comes first."""
        blocks, files, checksums = _field(value, "blocks", list), [], []
        for block in blocks:
            if not _FILE.fullmatch(path := _field(block, "file", str)):
                raise _outside(path)
            header_bytes, sums = _integer(block, "offset", 1, _LONGEST_HEADER), _checksums(block)
            files.append(File(path, header_bytes, int.from_bytes(sums[:4], "little")))
            checksums.append(sums[4:])
        tiling = _tiling(name, shape, [_field(block, "box", list) for block in blocks], files)
        return tiling, [0] * len(blocks), b"".join(checksums)


def _tiling(name: str, shape: tuple[int, ...], listed: list[Any], files: list[File]) -> Tiling:
    if len(listed) != len(files):
        raise ValueError(f"the layout of {name!r} has {len(listed)} boxes but {len(files)} ranks")
    boxes = [tuple(map(tuple, box)) for box in listed]
    for box in boxes:
        are_ranges = [type(a) is type(b) is int and 0 <= a < b <= _MOST for a, b in box]
        if len(box) != len(shape) or not all(are_ranges):
            raise ValueError(f"{box} is not a box within shape {shape}")
    tiling = Tiling(boxes, files)
    # This comes first because it is cheap, however many axes a false shape has.
    if boxes and (held := sum(tiling.cells)) != math.prod(shape):
        raise ValueError(f"the blocks of {name!r} hold {held} items, not {math.prod(shape)}")
    if boxes and not _are_slabs(shape, boxes):
        check_tiling(shape, tiling.table, repr(name), "block")
    return tiling


def _are_slabs(shape: tuple[int, ...], boxes: list[Box]) -> bool:
    """Whether they follow one another along an axis, which is quick to tell."""
    whole = tiles.whole(shape)
    for axis, ends in enumerate(whole):
        if boxes[0][axis] != ends:
            edges = itertools.pairwise([0, *[box[axis][1] for box in boxes[:-1]], shape[axis]])
            return boxes == [(*whole[:axis], pair, *whole[axis + 1 :]) for pair in edges]
    return len(boxes) == 1


def _outside(path: str) -> ValueError:
    return ValueError(f"it points to {path!r}, outside the checkpoint's own data folder")


def _checksums(holder: Any) -> bytes:
    return binascii.a2b_base64(_field(holder, "crc32c", str), strict_mode=True)


def _naturals(holder: Any, key: str) -> list[int]:
    numbers = _field(holder, key, list)
    for number in numbers:
        if type(number) is not int or not 0 <= number <= _MOST:
            raise ValueError(f'"{key}" has {number!r:.80}, but each entry must be from 0 to 2**62')
    return numbers


def _field(holder: Any, key: str, kind: type[_T]) -> _T:
    if not isinstance(holder, dict):
        raise TypeError(f"{holder!r:.80} should be an object")
    value = holder[key]
    if type(value) is not kind:
        raise TypeError(f'"{key}" is {value!r:.80}, but should be of type {kind.__name__}')
    return value


def _integer(holder: Any, key: str, least: int, most: int = _MOST) -> int:
    value = _field(holder, key, int)
    if not least <= value <= most:
        raise ValueError(f'"{key}" is {value}, but should be from {least} to {most}')
    return value
