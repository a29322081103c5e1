"""Where the blocks of a checkpoint's arrays lie in its files."""

import functools
import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpicoll._layout import Box, Table, intersect
from mpicoll.io._arrays import tiles
from mpicoll.io._formats import npy

_FEW_BOXES = 16  # For more, NumPy is quicker than a loop.


def header(nbytes: int) -> bytes:
    """That of a rank's file, which is an array of bytes."""
    return npy.header(np.dtype(np.uint8), (nbytes,))


HEADER_BYTES = len(header(0))  # For any length.


class File(NamedTuple):
    """One ``.npy`` file."""

    path: str  # Within the checkpoint.
    header_bytes: int = HEADER_BYTES
    header_checksum: int | None = None  # Before version 3.


def file_of(subfolder: str, rank: int) -> File:
    return File(f"{subfolder}/rank-{rank}.npy")


class Block(NamedTuple):
    """Where the items of one box lie, in C order."""

    file: File
    start: int
    nbytes: int
    checksums: bytes  # A little-endian CRC-32C for each chunk.


class Tiling:
    """The boxes into which an array is cut, and the file of each. Arrays cut alike share one."""

    def __init__(self, boxes: list[Box], files: list[File]) -> None:
        self.boxes, self.files = boxes, files
        self.shapes = [tiles.shape_of(box) for box in boxes]
        self.cells = [math.prod(shape) for shape in self.shapes]
        self._chunks: dict[tuple[int, int], list[int]] = {}
        self._last: tuple[Box | None, list[tuple[int, Box]]] = None, []

    @functools.cached_property
    def table(self) -> Table:
        return np.array(self.boxes, np.int64)

    def chunks(self, itemsize: int, chunk_bytes: int) -> list[int]:
        """How many chunks come before each block, and how many there are in all."""
        if (key := (itemsize, chunk_bytes)) not in self._chunks:
            counts = [-(-cells * itemsize // chunk_bytes) for cells in self.cells]
            self._chunks[key] = [0, *itertools.accumulate(counts)]
        return self._chunks[key]

    def overlaps(self, box: Box) -> list[tuple[int, Box]]:
        """The index of each box that meets this one, and what they have in common."""
        if self._last[0] != box:
            count, found = len(self.boxes), []
            for at in (
                intersect(self.table, box)[0].tolist() if count > _FEW_BOXES else range(count)
            ):
                pairs = zip(self.boxes[at], box, strict=True)
                common = tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in pairs])
                if all(itertools.starmap(operator.lt, common)):
                    found.append((at, common))
            self._last = box, found
        return self._last[1]


@dataclass
class Array:
    dtype: Any  # As JSON, so that a missing ml_dtypes matters only to values that need it.
    itemsize: int
    shape: tuple[int, ...]
    is_scalar: bool  # A NumPy scalar, and not a 0-d array.
    tiling: Tiling
    offsets: list[int]  # Of each block, after its file's header.
    checksums: bytes  # Those of all blocks.
    long_double: str | None  # Their format, if it has any and the manifest says.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def block(self, index: int, chunk_bytes: int) -> Block:
        file, chunks = self.tiling.files[index], self.tiling.chunks(self.itemsize, chunk_bytes)
        return Block(
            file,
            file.header_bytes + self.offsets[index],
            self.tiling.cells[index] * self.itemsize,
            self.checksums[4 * chunks[index] : 4 * chunks[index + 1]],
        )
