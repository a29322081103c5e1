"""Brings the parts of an array to the ranks that write them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors
from mpicoll._base.arrays import Array
from mpicoll._layout import Box, Table
from mpicoll._layout.layout import _restore
from mpicoll.io import _messages
from mpicoll.io._arrays import exchange, memory, tiles
from mpicoll.io._arrays.dataset import Dataset
from mpicoll.io._arrays.dtypes import DType
from mpicoll.io._arrays.labels import NONE, Labels
from mpicoll.io._storage import Storage
from mpicoll.io._writers.draft import Draft

_T = TypeVar("_T")


class Ranks(NamedTuple):
    """Those that write a file together. Their errors name it, and not only its draft."""

    comm: Communicator | None
    call: str
    target: str

    def lead(self, step: Callable[[], _T]) -> _T:
        return collective_errors.lead(self.comm, self.call, self.naming(step))

    def run(self, step: Callable[[], _T]) -> _T:
        return collective_errors.run(self.comm, self.call, self.naming(step))

    def naming(self, step: Callable[..., _T]) -> Callable[..., _T]:
        def named(*arguments: Any) -> _T:
            with _messages.naming(self.target):
                return step(*arguments)

        return named


class Job(NamedTuple):
    """What a format's writer is given."""

    ranks: Ranks
    storage: Storage
    draft: Draft
    arrays: Mapping[str, Content]
    #: The plain values, as ``names.attributes`` gives them.
    attributes: Mapping[str, Any]
    #: The file's own attributes, as ``labels.attributes`` gives them.
    attrs: Mapping[str, Any]
    #: One step of each array that a series will append to. They start with no steps.
    in_time: Mapping[str, Form]


class Sink(Protocol):
    """The place of one array in a file."""

    #: Whether rank 0 must be given all tiles, in order.
    in_order: bool

    def tiles(self, nbytes: int) -> Table:
        """A tiling with boxes of at most about this size, which are cheap to write."""

    def suits(self, box: Box) -> bool:
        """Whether this box is about as cheap, and shares nothing in the file with other boxes."""

    def put(self, x: Array, box: Box) -> None:
        """``x`` may be strided, on a GPU or in another byte order."""


class Form(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def labels(self) -> Labels: ...


class Content(Form, Protocol):
    def deliver(self, ranks: Ranks, sink: Sink) -> None:
        """Collective. The array has bytes."""


class Held(NamedTuple):
    """An array in the ranks' memory. Without ``boxes``, each rank has all of it."""

    x: Array
    shape: tuple[int, ...]
    dtype: DType
    boxes: Table | None
    labels: Labels

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def gathered(self, comm: Communicator | None) -> Array:
        """Collective. Rank 0 gets the whole array, flat and on the host."""
        x = self.x
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        if x.size and not memory.is_flat(x, self.dtype):
            x = memory.snapshot(x, self.dtype)
        if comm is None or comm.size == 1 or self.boxes is None:
            return x
        layout = _restore(self.shape, self.boxes)
        x = x if x.size else np.empty(layout.local_shape(comm.rank), self.dtype)
        return comm.assemble(x, layout, root=0)

    def deliver(self, ranks: Ranks, sink: Sink) -> None:
        rank, size = collective_errors.place(ranks.comm)
        if size == 1:
            ranks.run(lambda: sink.put(self.x, tiles.whole(self.shape)))
            return
        assert ranks.comm is not None
        table = sink.tiles(tiles.size_for(self.nbytes, size))
        held = tiles.whole(self.shape)
        mine: Iterable[Box]
        if self.boxes is None:
            first, last = exchange.runs(len(table), size, sink.in_order)[rank : rank + 2]
            mine = tiles.boxes_in(table[first:last])
        else:
            held = tiles.box_at(self.boxes, rank)
            mine = [held] if self.x.size else []
            x = self.x if mine else np.empty(tiles.shape_of(held), self.dtype)
            if sink.in_order or not ranks.comm.allreduce(all(map(sink.suits, mine)), "and"):
                put = ranks.naming(sink.put)
                exchange.write(
                    ranks.comm, ranks.call, x, self.boxes, self.dtype, table, put, sink.in_order
                )
                return

        def put_own() -> None:
            for box in mine:
                sink.put(self.x[(*tiles.within(box, held), ...)], box)

        ranks.run(put_own)


class Copied(NamedTuple):
    """An array that one process reads from elsewhere, a tile at a time."""

    source: Dataset
    #: The source's, or one with the same bytes.
    dtype: DType
    advance: Callable[[int], object]
    labels: Labels = NONE

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def deliver(self, ranks: Ranks, sink: Sink) -> None:
        for box in tiles.boxes_in(sink.tiles(4 * tiles.TILE_BYTES)):
            tile = np.zeros(tiles.shape_of(box), self.source.dtype)
            self.source.fill(tile, box)
            ranks.naming(sink.put)(tile.view(self.dtype), box)
            self.advance(tile.nbytes)


def deliver(ranks: Ranks, pairs: Iterable[tuple[Content, Sink]]) -> None:
    """Collective, and in order. Rank 0 writes the short arrays, many at a time."""
    is_first = collective_errors.place(ranks.comm)[0] == 0

    def put(short: list[tuple[Array, Sink]]) -> None:
        for x, sink in short if is_first else ():
            sink.put(x, tiles.whole(x.shape))

    short: list[tuple[Array, Sink]] = []
    nbytes = 0
    for array, sink in pairs:
        is_short = isinstance(array, Held) and array.nbytes <= tiles.LARGE_BYTES
        if short and (nbytes >= tiles.TILE_BYTES or not is_short):
            ranks.run(partial(put, short))
            short, nbytes = [], 0
        if not (all(array.shape) and array.dtype.itemsize):
            continue
        if isinstance(array, Held) and is_short:
            short.append((array.gathered(ranks.comm), sink))
            nbytes += array.nbytes
        else:
            array.deliver(ranks, sink)
    if short:
        ranks.run(partial(put, short))
