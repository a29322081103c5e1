"""Two-phase I/O: ranks read or write the tiles that suit the file, and exchange parts of them.

The tiles are dealt out in runs, one to each rank. In a *round* each rank handles its next tile. If
some rank's block has too large a share in those tiles, the round's exchange takes several *steps*,
each with every so-manyth tile. So the memory needed depends on neither the array nor the layout.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpicoll._api.communicator import Communicator
from mpicoll._api.methods import Starter
from mpicoll._base import collective_errors
from mpicoll._base.arrays import Array
from mpicoll._layout import Box, Table, intersect
from mpicoll.errors import Error
from mpicoll.io._arrays import memory, tiles
from mpicoll.io._arrays.dataset import Dataset
from mpicoll.io._arrays.dtypes import DType

_STEP_BYTES = 24 << 20  # Of a rank's block, in one step.
# Ranks read for themselves if together they fetch at most this much of the whole.
_MOST_WASTE = 1.1

_CHANNEL = 0  # It keeps these messages from the program's. Those of ghosts and halos start at 2.

_Parts = dict[int, Array]  # By peer.


class Wanted(NamedTuple):
    """A rank's part in reading one array."""

    dataset: Dataset
    out: Array
    box: Box
    #: Gives each rank's box. It is None if all want the whole.
    boxes: Callable[[], Table] | None
    #: Raises if the file has changed. It is called once the rank has read all that it will.
    check: Callable[[], None] = lambda: None


def read(
    comm: Communicator | None, call: str, arrays: list[Wanted], error: type[Error] | None = None
) -> None:
    """Fills each ``out``, and reads each part of a file about once across the job. Collective."""
    rank, size = collective_errors.place(comm)
    ways: dict[str, list[Wanted]] = {"alone": [], "mapped": [], "gathered": [], "exchanged": []}
    for each, way in zip(arrays, _choose(comm, arrays), strict=True):
        ways[way].append(each)

    def read_own_blocks() -> None:
        if alone := ways["alone"]:
            alone[0].dataset.fill_all([each[:3] for each in alone])
        for each in ways["mapped"]:
            each.dataset.fill_mapped(each.out, each.box, rank, size)
        for each in ways["alone"] + ways["mapped"]:
            each.check()

    collective_errors.run(comm, call, read_own_blocks, error=error)
    if comm is not None:
        for batch in _batches(ways["gathered"]):
            _gather(comm, call, batch, error)
        for each in ways["exchanged"]:
            _read_tiles(comm, call, each, error)


def _choose(comm: Communicator | None, arrays: list[Wanted]) -> list[str]:
    """How each array is read. Collective, and all ranks choose alike."""
    if comm is None or comm.size == 1:  # Nothing is read twice.
        maps = (data.prefers_maps and data.can_map(box) for data, _, box, *_ in arrays)
        return ["mapped" if is_mapped else "alone" for is_mapped in maps]
    one_node, wholes, own = comm.node_count == 1, [], []
    for data, _, box, *_ in arrays:
        wholes.append(whole := data.cost(tiles.whole(data.shape)))
        is_long = bool(data.shape) and max(whole, data.nbytes) > tiles.LARGE_BYTES
        own.append((data.cost(box), is_long, is_long and one_node and data.can_map(box)))
    totals = comm.allreduce(np.array(own, float)).tolist()
    ways = []
    for each, whole, (cost, long, mappers) in zip(arrays, wholes, totals, strict=True):
        is_frugal = cost <= _MOST_WASTE * whole
        if mappers == comm.size and (each.dataset.prefers_maps or not is_frugal):
            ways.append("mapped")
        else:
            ways.append("alone" if is_frugal else "exchanged" if long else "gathered")
    return ways


def _batches(arrays: list[Wanted]) -> Iterator[list[Wanted]]:
    ends = itertools.accumulate(each.dataset.nbytes for each in arrays)
    pairs = zip(ends, arrays, strict=True)
    for _, batch in itertools.groupby(pairs, lambda pair: pair[0] // tiles.TILE_BYTES):
        yield [each for _, each in batch]


def _gather(comm: Communicator, call: str, arrays: list[Wanted], error: type[Error] | None) -> None:
    """For short arrays. Each is read whole by one rank, and all ranks get all in one call."""
    *starts, total = 0, *itertools.accumulate(each.dataset.nbytes for each in arrays)
    share = max(-(-total // comm.size), tiles.LARGE_BYTES)
    own = [pair for pair in zip(arrays, starts, strict=True) if pair[1] // share == comm.rank]
    packed = np.zeros(sum(each.dataset.nbytes for each, _ in own), np.uint8)

    def fill() -> None:
        reads = []
        for (data, *_), start in own:
            room = np.ndarray(data.shape, data.dtype, packed, start - own[0][1])
            reads.append((data, room, tiles.whole(data.shape)))
        if reads:
            reads[0][0].fill_all(reads)
        for each, _ in own:
            each.check()

    collective_errors.run(comm, call, fill, error=error)
    arrived = comm.allgather(packed)
    for (data, out, box, *_), start in zip(arrays, starts, strict=True):
        whole: Array = np.ndarray(data.shape, data.dtype, arrived, start)
        memory.copy(out, whole[(*tiles.within(box), ...)])


def _read_tiles(comm: Communicator, call: str, wanted: Wanted, error: type[Error] | None) -> None:
    dataset, out, own_box, boxes, check = wanted
    table = dataset.tiles(tiles.size_for(dataset.nbytes, comm.size))
    exchange = _Exchange(comm, out, own_box, boxes() if boxes else None, dataset.dtype)
    own = np.diff(runs(len(table), comm.size, dataset.in_order))[comm.rank]

    def fill(number: int, tile: Array, box: Box) -> None:
        if tile.size:
            dataset.fill(tile, box)
        if number == own:
            check()

    for number, held in enumerate(_rounds(table, comm.size, dataset.in_order), 1):
        box, tile = exchange.tile(held)
        collective_errors.run(comm, call, partial(fill, number, tile, box), error=error)
        for of_tile, of_block in exchange.steps(held, box, tile):
            if boxes is None:
                exchange.share(of_tile.get(comm.rank), of_block)
            else:
                exchange.swap(of_tile, of_block)


def write(
    comm: Communicator,
    call: str,
    x: Array,
    boxes: Table,
    dtype: DType,
    table: Table,
    put: Callable[[Array, Box], None],
    in_order: bool,
) -> None:
    """Brings each tile of the table together on one rank, which calls ``put``. Collective.

    ``x`` is this rank's box of ``boxes``. With ``in_order``, rank 0 gets every tile.
    """
    exchange = _Exchange(comm, x, tiles.box_at(boxes, comm.rank), boxes, dtype)
    for held in _rounds(table, comm.size, in_order):
        box, tile = exchange.tile(held)
        for of_tile, of_block in exchange.steps(held, box, tile):
            exchange.swap(of_block, of_tile)
        collective_errors.run(comm, call, partial(put, tile, box) if tile.size else lambda: None)


def runs(count: int, size: int, in_order: bool = False) -> NDArray[np.int64]:
    """Where each rank's run of tiles begins, and where the last one ends."""
    edges = np.arange(size + 1, dtype=np.int64)
    return np.minimum(edges, 1) * count if in_order else -(-edges * count // size)


def _rounds(table: Table, size: int, in_order: bool) -> Iterator[Table]:
    """Each rank's tile in each round. It is empty once the rank's run has ended."""
    edges = runs(len(table), size, in_order)
    for number in range(int(np.diff(edges).max())):
        busy = edges[:-1] + number < edges[1:]
        held = np.zeros((size, *table.shape[1:]), np.int64)
        held[busy] = table[edges[:-1][busy] + number]
        yield held


class _Exchange:
    """Moves the parts that tiles and blocks have in common, as bytes, through reused buffers."""

    def __init__(
        self, comm: Communicator, block: Array, box: Box, boxes: Table | None, dtype: DType
    ) -> None:
        self._comm, self._boxes, self._dtype = comm, boxes, dtype
        self._block, self._box = block, box
        self._buffers: dict[str, Array] = {}
        self._start = Starter(comm._state, comm._state.context, starts=True, channel=_CHANNEL)

    def tile(self, held: Table) -> tuple[Box, Array]:
        box = tiles.box_at(held, self._comm.rank)
        shape = tiles.shape_of(box)
        return box, self._buffer("tile", int(np.prod(shape))).reshape(shape)

    def steps(self, held: Table, box: Box, tile: Array) -> Iterator[tuple[_Parts, _Parts]]:
        """For each step, the parts of this rank's tile and of its block, by the other's owner."""
        of_block = _parts(self._block, self._box, held)
        if self._boxes is None:
            of_tile = {self._comm.rank: tile} if tile.size else {}
        else:
            of_tile = _parts(tile, box, self._boxes)
        count = 1
        loads = [part.nbytes for part in of_block.values()]
        most = max([_STEP_BYTES, *loads])
        while loads and np.bincount(np.array([*of_block]) % count, loads).max() > most:
            count *= 2
        count = int(self._comm.allreduce(count, "max"))
        for step in range(count):
            peers = {peer: part for peer, part in of_block.items() if peer % count == step}
            yield of_tile if self._comm.rank % count == step else {}, peers

    def swap(self, sends: _Parts, receives: _Parts) -> None:
        """Both sides know their parts, so only ranks that have one in common are in touch."""
        rank = self._comm.rank
        _, arriving = self._lay_out("received", {p: x for p, x in receives.items() if p != rank})
        _, leaving = self._lay_out("sent", {p: x for p, x in sends.items() if p != rank})
        for peer, room in leaving.items():
            memory.copy(room, sends[peer])
        if rank in sends:
            memory.copy(receives[rank], sends[rank])
        self._transfer(leaving, arriving)
        for peer, room in arriving.items():
            memory.copy(receives[peer], room)

    def share(self, tile: Array | None, receives: _Parts) -> None:
        """Like ``swap``, where every rank wants all of each tile."""
        packed = np.empty(0, np.uint8) if tile is None else _bytes(tile)
        arrived, rooms = self._lay_out("received", receives)
        self._comm.allgather(packed, out=arrived)
        for peer, room in rooms.items():
            memory.copy(receives[peer], room)

    def _transfer(self, leaving: _Parts, arriving: _Parts) -> None:
        comm, start = self._comm, self._start
        try:
            handles = [start.recv(peer, out=_bytes(room)) for peer, room in arriving.items()]
            # Each rank begins with the one after it, so that they do not all press on the same.
            for peer in sorted(leaving, key=lambda peer: (peer - comm.rank) % comm.size):
                handles.append(start.send(_bytes(leaving[peer]), peer))
            for handle in handles:
                handle.wait()
        except BaseException as error:  # A later call would take what is left for its own.
            comm._state.abandon(error)
            raise

    def _lay_out(self, use: str, parts: _Parts) -> tuple[Array, _Parts]:
        """Bytes with room for these parts one after another, and a view of each one's room."""
        items = self._buffer(use, sum(part.size for part in parts.values()))
        rooms, at = {}, 0
        for peer, part in parts.items():
            rooms[peer] = items[at : at + part.size].reshape(part.shape)
            at += part.size
        return items.view(np.uint8), rooms

    def _buffer(self, use: str, count: int) -> Array:
        if use not in self._buffers or len(self._buffers[use]) < count:
            self._buffers[use] = np.zeros(count, self._dtype)  # Records' padding is never set.
        return self._buffers[use][:count]


def _bytes(x: Array) -> Array:
    return x.reshape(-1).view(np.uint8)


def _parts(x: Array, box: Box, table: Table) -> _Parts:
    """The views of ``x``, which holds ``box``, that lie in each rank's box of the table."""
    peers, overlaps = intersect(table, box)
    found = zip(peers.tolist(), tiles.boxes_in(overlaps), strict=True)
    return {peer: x[tiles.within(overlap, box)] for peer, overlap in found}
