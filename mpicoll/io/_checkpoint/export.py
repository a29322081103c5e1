"""Writes a checkpoint's arrays whole, for other programs, one bounded segment at a time."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import json
import re
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from mpicoll._base.arrays import Array, native, segments
from mpicoll._layout import Box
from mpicoll.errors import CheckpointError
from mpicoll.io._checkpoint import dtypes, manifest, memory, scalars, writer
from mpicoll.io._checkpoint.reader import Reader

_SEGMENT_BYTES = 32 << 20  # Also the largest chunk of a Zarr array.
_LONGEST_KEY = 200
_UNSAFE = re.compile(r"[\x00-\x1f%\\\ud800-\udfff]|^\.|^_(?=_)|^z(?=arr\.json$)")

# An array's segments in C order, each with its index in the whole.
_Segments: TypeAlias = Iterator[tuple[tuple[slice, ...], Array]]
_Add: TypeAlias = Callable[[str, manifest.Array, _Segments], None]


def export(
    reader: Reader,
    values: Mapping[str, manifest.Array | manifest.Plain],
    target: Path,
    form: str,
    advance: Callable[[int], object],
) -> None:
    """``target`` appears only once it is complete, and must not exist, but as an empty folder."""
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise CheckpointError(f"{target} exists, and was left alone. Remove it, or name another.")
    arrays = {name: each for name, each in values.items() if isinstance(each, manifest.Array)}
    plain = {
        name: scalars.encode(each.value)
        for name, each in values.items()
        if isinstance(each, manifest.Plain)
    }
    if form == "npy" and target.suffix == ".npy":
        if len(arrays) != 1:
            raise CheckpointError(
                f"{target} can hold one array, not {len(arrays)}. Choose one with --name, or give "
                "a folder as the target."
            )
        form = "one npy"
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mpicoll-export-", dir=target.parent) as scratch:
        draft = Path(scratch, "draft")
        with _FORMS[form](draft, plain) as add:
            for name, array in arrays.items():
                add(_key(name, arrays), array, _read(reader, array, advance))
        draft.replace(target)


def _key(name: str, names: Collection[str]) -> str:
    """A path for the value. Slashes make groups where they can; what is unsafe becomes ``%XX``."""

    def escape(part: str) -> str:
        key = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", part)
        if len(key.encode()) <= _LONGEST_KEY:
            return key
        return f"{key[:40]}%%{hashlib.blake2b(key.encode(), digest_size=8).hexdigest()}"

    parts = name.split("/")
    nests = all(parts) and not any("/".join(parts[:n]) in names for n in range(1, len(parts)))
    return ("/" if nests else "%2F").join(map(escape, parts)) or "%"


def _cuts(shape: tuple[int, ...], itemsize: int) -> Iterator[Box]:
    for segment in segments(shape, _SEGMENT_BYTES // itemsize):
        cuts = [cut for cut in segment if cut is not ...]
        cuts += [slice(None)] * (len(shape) - len(cuts))
        yield tuple(
            cut.indices(length)[:2] if isinstance(cut, slice) else (cut, cut + 1)
            for cut, length in zip(cuts, shape, strict=True)
        )


def _read(reader: Reader, array: manifest.Array, advance: Callable[[int], object]) -> _Segments:
    dtype = dtypes.decode(array.dtype, opaque=True)
    for box in _cuts(array.shape, dtype.itemsize) if array.nbytes else ():
        part = np.zeros([stop - start for start, stop in box], dtype)
        reader.fill(part, array, box, opaque=True)
        yield tuple(slice(*pair) for pair in box), part
        advance(part.nbytes)


def _write_npy(path: Path, array: manifest.Array, parts: _Segments) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb") as file:
        file.write(writer.header(dtypes.decode(array.dtype, opaque=True), array.shape))
        for _, part in parts:
            file.write(memory.bytes_of(part))


@contextlib.contextmanager
def _one_npy(path: Path, plain: dict[str, Any]) -> Iterator[_Add]:
    yield lambda key, array, parts: _write_npy(path, array, parts)


@contextlib.contextmanager
def _npy_folder(path: Path, plain: dict[str, Any]) -> Iterator[_Add]:
    path.mkdir()
    if plain:
        (path / "values.json").write_text(json.dumps(plain, indent=2) + "\n")
    yield lambda key, array, parts: _write_npy(path / f"{key}.npy", array, parts)


@contextlib.contextmanager
def _hdf5(path: Path, plain: dict[str, Any]) -> Iterator[_Add]:
    h5py = _need("h5py")

    def holds(dtype: dtypes.DType) -> bool:
        if dtype.fields is None:
            return dtype.base.kind in "biufcS" or (
                dtype.base.names is not None and holds(dtype.base)
            )
        return bool(dtype.fields) and all(holds(field[0]) for field in dtype.fields.values())

    # Version 1.8 of the format lifts the limit of 64 KiB on an attribute.
    with h5py.File(path, "x", libver=("v108", "latest")) as file:
        for name, value in plain.items():
            simple = isinstance(value, int | float) or (
                isinstance(value, str) and value.isprintable()
            )
            file.attrs[_key(name, ())] = value if simple else json.dumps(value)
        yield lambda *value: _add_dataset(file.create_dataset, holds, *value)


@contextlib.contextmanager
def _zarr(path: Path, plain: dict[str, Any]) -> Iterator[_Add]:
    group = _need("zarr").open_group(path, mode="w-", attributes=plain)

    def holds(dtype: dtypes.DType) -> bool:
        return dtype.kind in "biufc" and dtype.char not in "gG"

    def add(key: str, array: manifest.Array, parts: _Segments) -> None:
        itemsize = dtypes.decode(array.dtype, opaque=True).itemsize
        first = next(_cuts(array.shape, max(itemsize, 1)))

        def create(key: str, shape: tuple[int, ...], dtype: dtypes.DType) -> Any:
            chunks = [stop - start for start, stop in first] + list(shape[len(first) :])
            chunks = [max(length, 1) for length in chunks]
            return group.create_array(key, shape=shape, dtype=native(dtype), chunks=tuple(chunks))

        _add_dataset(create, holds, key, array, parts)

    yield add


def _add_dataset(
    create: Callable[[str, tuple[int, ...], dtypes.DType], Any],
    holds: Callable[[dtypes.DType], bool],
    key: str,
    array: manifest.Array,
    parts: _Segments,
) -> None:
    """A dtype that the format lacks becomes one that keeps every value. An attribute names it."""
    stored = real = dtypes.decode(array.dtype, opaque=True)
    with contextlib.suppress(ImportError):
        real = dtypes.decode(array.dtype)
    as_bytes = False
    if holds(stored):
        dtype = stored
    elif real.kind in "mM":
        dtype = np.dtype(np.int64)
    elif real != stored and real.names is None and np.can_cast(real, np.float32):
        dtype = np.dtype(np.float32)
    else:
        dtype, as_bytes = np.dtype(np.uint8), True
    dataset = create(key, (*array.shape, stored.itemsize) if as_bytes else array.shape, dtype)
    if dtype != stored:
        dataset.attrs["numpy_dtype"] = str(real)
        what = "its bytes, along a new last axis" if as_bytes else dtype
        warnings.warn(f"{key}: the format lacks {real}, so it is stored as {what}", stacklevel=1)
    for index, part in parts:
        items = part[..., None].view(dtype) if as_bytes else part.view(real)
        dataset[index] = items.astype(dtype, copy=False)


def _need(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise CheckpointError(
            f"this format needs {package}: pip install 'mpicoll[export]'"
        ) from error


_FORMS = {"one npy": _one_npy, "npy": _npy_folder, "hdf5": _hdf5, "zarr": _zarr}
