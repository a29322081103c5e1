"""Writes Zarr 3 from all ranks. The library encodes each chunk, and one rank stores it."""

import base64
import json
import posixpath
import struct
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from mpicoll._base.arrays import Array, native
from mpicoll._layout import Box, Table
from mpicoll.io._arrays import labels, memory, tiles
from mpicoll.io._arrays.dataset import Info
from mpicoll.io._arrays.dtypes import DType
from mpicoll.io._formats import standins
from mpicoll.io._formats.container import need
from mpicoll.io._formats.zarr import COMPLETE
from mpicoll.io._storage import Storage
from mpicoll.io._writers import cf, names
from mpicoll.io._writers.content import Form, Job, deliver

METADATA = "zarr.json"
_CHUNK_BYTES = 4 << 20
_TIMES_IN_CHUNK = 1024

Metadata = dict[str, Any]


def encoding(name: str, real: DType) -> standins.Encoding:
    def holds(dtype: DType) -> bool:
        return dtype.kind in "biufcSU" and dtype.char not in "gG" and dtype.itemsize > 0

    chosen = standins.choose(real, holds)
    # Zarr 3 gives its readers their own byte order.
    return standins.Encoding(native(real), native(real)) if chosen.stored == real else chosen


def describe(name: str, array: Form) -> Info:
    """An array, or one step of it, as the store has it."""
    how = encoding(name, array.dtype)
    shape = how.shape(array.shape)
    # xarray opens no array without them, and gives each name one length.
    dims = names.dimensions(shape, array.labels.dims)
    attrs = labels.as_json(cf.with_typed_fill(name, array.labels.attrs, how.stored))
    if how.stored.kind == "f" and "_FillValue" in attrs:  # As xarray spells it.
        fill = attrs["_FillValue"]
        packed = struct.pack("<d", *(fill if isinstance(fill, list) else [fill]))
        attrs["_FillValue"] = base64.b64encode(packed).decode()
    return Info(shape, how.stored, dims, {**attrs, **cf.of_times(how.real), **how.attributes()})


def write(job: Job) -> None:
    root, arrays = job.draft.content, {**job.arrays, **job.in_time}
    groups = sorted({"", *(group for name in arrays for group in names.groups(name))})
    folders = [posixpath.join(root, name).rstrip("/") for name in sorted([*groups, *arrays])]

    def begin() -> dict[str, Metadata]:
        for folder in folders:
            job.storage.make_folder(folder)
        for name, array in arrays.items():
            if not cf.of_times(array.dtype):
                encoding(name, array.dtype).warn(name)
        return {name: _metadata(name, array, name in job.in_time) for name, array in arrays.items()}

    def sink(name: str, array: Form) -> Sink:
        put = partial(put_file, job.storage, posixpath.join(root, name))
        return Sink(nodes[name], array.shape, encoding(name, array.dtype), put)

    def end() -> None:
        """The root's comes last, since in an object store it is what makes the store appear."""
        job.draft.check(job.storage)
        nodes.update({name: _group({}) for name in groups if name})
        top = _group({**job.attributes, **labels.as_json(job.attrs)})
        if job.in_time:  # So that one file tells all arrays' lengths.
            inline = {"kind": "inline", "must_understand": False, "metadata": dict(nodes)}
            top["consolidated_metadata"] = inline
        for name, node in {**nodes, "": top}.items():
            put_file(job.storage, posixpath.join(root, name), METADATA, memoryview(dumps(node)))
        for folder in folders:
            job.storage.sync_folder(folder)

    nodes = job.ranks.lead(begin)
    deliver(job.ranks, job.ranks.run(lambda: [(x, sink(n, x)) for n, x in job.arrays.items()]))
    job.ranks.lead(end)


def dumps(node: Metadata) -> bytes:
    return json.dumps(node, indent=2).encode()


def put_file(storage: Storage, folder: str, name: str, data: memoryview) -> None:
    with storage.create(posixpath.join(folder, name), len(data)) as put:
        put(data)


def _group(attributes: Mapping[str, Any]) -> Metadata:
    files: dict[str, Any] = {}
    need("zarr", "zarr").create_group(files, attributes=attributes, zarr_format=3)
    return dict(json.loads(files[METADATA].to_bytes()))


def _metadata(name: str, array: Form, in_time: bool) -> Metadata:
    zarr, about = need("zarr", "zarr"), describe(name, array)
    slab = tiles.slab(array.shape, _CHUNK_BYTES // max(array.dtype.itemsize, 1))
    chunks = tuple(max(length, 1) for length in encoding(name, array.dtype).shape(slab))
    shape, dims = about.shape, about.dims or ()
    if in_time:
        shape, dims = (0, *shape), (names.TIME, *dims)
        chunks = (_TIMES_IN_CHUNK if name == names.TIME else 1, *chunks)
    files: dict[str, Any] = {}
    with warnings.catch_warnings():  # It is about strings, which xarray stores in the same way.
        warnings.simplefilter("ignore", zarr.errors.UnstableSpecificationWarning)
        zarr.create_array(
            files,
            shape=shape,
            dtype=about.dtype,
            chunks=chunks,
            chunk_key_encoding={"name": "default", "separator": "."},  # One folder for an array.
            dimension_names=dims,
            # Every chunk is stored, so a reader can tell one that is lost from one of zeros.
            # It is not True, which xarray could not copy to netCDF.
            attributes={**about.attrs, COMPLETE: 1},
            zarr_format=3,
        )
    return dict(json.loads(files[METADATA].to_bytes()))


def in_memory(node: Metadata, files: dict[str, Any]) -> Any:
    """Zarr's array with this metadata, whose chunks are in ``files``."""
    zarr = need("zarr", "zarr")
    store = zarr.storage.StorePath(zarr.storage.MemoryStore(files))
    return zarr.Array(zarr.AsyncArray(node, store, config={"write_empty_chunks": True}))


class Sink:
    """An array in a store in memory, from which each chunk is moved on as soon as it is there.

    With ``step``, it stands for that index of the stored array's first axis.
    """

    in_order = False

    def __init__(
        self,
        node: Metadata,
        shape: tuple[int, ...],
        how: standins.Encoding,
        put_chunk: Callable[[str, memoryview], None],
        step: int | None = None,
    ) -> None:
        self._shape, self._encoding, self._put_chunk = shape, how, put_chunk
        self._before = () if step is None else (step,)
        self._files: dict[str, Any] = {}
        self._array = in_memory(node, self._files)
        self._chunks = self._array.chunks[len(self._before) :][: len(shape)]

    def tiles(self, nbytes: int) -> Table:
        return tiles.slabs(self._shape, nbytes // self._encoding.real.itemsize, self._chunks)

    def suits(self, box: Box) -> bool:
        axes = zip(box, self._chunks, self._shape, strict=True)
        return all(edge % chunk == 0 or edge == end for pair, chunk, end in axes for edge in pair)

    def put(self, x: Array, box: Box) -> None:
        for part in tiles.boxes_in(tiles.grid(box, self._chunks)):
            chunk = x[(*tiles.within(part, box), ...)]
            if not memory.is_flat(chunk, self._encoding.real):
                chunk = memory.snapshot(chunk, self._encoding.real)
            self._array[(*self._before, *tiles.within(part)) or ...] = self._encoding.encode(chunk)
            while self._files:
                key, buffer = self._files.popitem()
                self._put_chunk(key, memoryview(buffer.as_numpy_array()))
