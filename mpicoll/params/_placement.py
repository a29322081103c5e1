"""Which host holds which block of a variable, and the pieces in which blocks travel."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._base.arrays import segments
from mpicoll._base.pieces import even_sizes
from mpicoll.params import _tuning, _wire
from mpicoll.params._variable import Variable


class Block(NamedTuple):
    """A part of a variable: ``whole[slices]``, held by ``rank`` of the store's communicator."""

    rank: int
    slices: tuple[slice, ...]
    shape: tuple[int, ...]
    nbytes: int


class Piece(NamedTuple):
    """A box of a variable that is one run of a block, and the request that moves it."""

    host: int
    index_: tuple[Any, ...]
    nbytes: int
    header: bytes


class Lane(NamedTuple):
    """A box of a row that is one run of each row of a block. Most rows are a single lane."""

    index_: tuple[slice, ...]
    start: int
    stop: int


class Placed:
    """A variable with its blocks. A host has at most one, so ``number`` names it in requests."""

    def __init__(self, name: str, number: int, variable: Variable, blocks: list[Block]) -> None:
        self.name = name
        self.number = number
        self.variable = variable
        self.shape = variable.shape
        self.dtype = variable.dtype
        self.blocks = blocks

    @functools.cached_property
    def get_pieces(self) -> list[Piece]:
        return self._pieces(_wire.GET, _tuning.GET_PIECE_BYTES)

    @functools.cached_property
    def send_pieces(self) -> list[Piece]:
        return self._pieces(_wire.SEND, _tuning.SEND_PIECE_BYTES)

    @functools.cached_property
    def lanes(self) -> list[list[Lane]]:
        """Each block's lanes."""
        most = _tuning.ROW_PIECE_BYTES // self.dtype.itemsize
        return [[Lane(*run) for run in _runs(block.slices[1:], most)] for block in self.blocks]

    @functools.cached_property
    def row_edges(self) -> np.ndarray[Any, np.dtype[np.int64]]:
        """Where blocks begin and end on axis 0. Blocks cut on another axis share all rows."""
        starts = sorted({block.slices[0].start for block in self.blocks})
        return np.array([*starts, self.shape[0]], np.int64)

    def _pieces(self, kind: int, most_bytes: int) -> list[Piece]:
        """The pieces of all blocks in turn, so that every host gets to work at once."""
        itemsize = self.dtype.itemsize
        found = []
        for block in self.blocks:
            for index, start, stop in _runs(block.slices, most_bytes // itemsize):
                nbytes = (stop - start) * itemsize
                body = nbytes if kind == _wire.SEND else 0
                header = _wire.HEADER.pack(kind, self.number, start, stop, 0, body)
                found.append((start, Piece(block.rank, (*index, ...), nbytes, header)))
        return [piece for _, piece in sorted(found, key=lambda entry: entry[0])]


def place(variables: Mapping[str, Variable], hosts: Sequence[int]) -> dict[str, Placed]:
    """Cuts variables into blocks, and gives these, largest first, to the least loaded hosts."""
    names = sorted(variables)
    counts = {name: _block_count(variables[name], len(hosts)) for name in names}
    loads = dict.fromkeys(hosts, 0)
    blocks = {}
    for name in sorted(names, key=lambda name: -variables[name].nbytes // counts[name]):
        chosen = sorted(hosts, key=loads.__getitem__)[: counts[name]]
        blocks[name] = list(_cut(variables[name], chosen))
        for block in blocks[name]:
            loads[block.rank] += block.nbytes
    return {name: Placed(name, n, variables[name], blocks[name]) for n, name in enumerate(names)}


def _block_count(variable: Variable, hosts: int) -> int:
    if not variable.shape or not variable.nbytes:
        return 1
    length = variable.shape[variable.axis]
    least_length = -(-_tuning.LEAST_BLOCK_ELEMENTS // (math.prod(variable.shape) // length))
    return max(1, min(hosts, length // least_length))


def _cut(variable: Variable, ranks: Sequence[int]) -> Iterator[Block]:
    if not variable.shape:
        yield Block(ranks[0], (), (), variable.nbytes)
        return
    slices = [slice(0, length) for length in variable.shape]
    edges = itertools.accumulate(even_sizes(variable.shape[variable.axis], len(ranks)), initial=0)
    for rank, (start, stop) in zip(ranks, itertools.pairwise(edges), strict=True):
        slices[variable.axis] = slice(start, stop)
        shape = tuple(cut.stop - cut.start for cut in slices)
        yield Block(rank, tuple(slices), shape, math.prod(shape) * variable.dtype.itemsize)


def _runs(box: tuple[slice, ...], most: int) -> Iterator[tuple[tuple[slice, ...], int, int]]:
    """Cuts a box into boxes of at most ``most`` elements, each a range of it in C order."""
    spans = [range(cut.start, cut.stop) for cut in box]
    if not all(spans):
        return
    start = 0
    for segment in segments(tuple(map(len, spans)), most):
        cuts = [slice(at, at + 1) if isinstance(at, int) else at for at in segment if at is not ...]
        parts = [span[cut] for span, cut in zip(spans, cuts, strict=False)] + spans[len(cuts) :]
        stop = start + math.prod(map(len, parts))
        yield tuple(slice(part.start, part.stop) for part in parts), start, stop
        start = stop
