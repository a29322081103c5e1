"""Turns copy plans into the table that the GPU kernel reads. _copy.cu describes its records."""

import functools
import math
import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from mpicoll.strided._plan import CopyAxis, plan

THREADS = 512
TILE_BYTES = 24 << 10
INLINE_WORDS = 128

_VECTOR = 16  # Bytes in the widest load.
_LONG_RUN = 128  # Words from which a contiguous run is no longer narrow.
_MANY_ROWS = 1024  # Rows from which narrow pieces are copied side by side.
_TILED_ITEM = 128  # Bytes from which an item fills whole cache lines without a tile.
_TILED_FROM = 1024  # Words from which a permutation is worth a tile.
_BYTES_PER_ROUND = 32 << 20  # For each of these in a launch, a block takes one more round.
_MOST_ROUNDS = 16

# Shape, item size, and strides in the destination and in the source.
Geometry: TypeAlias = tuple[tuple[int, ...], int, tuple[int, ...], tuple[int, ...]]


class Batch(NamedTuple):
    """Pieces of one geometry, by their addresses."""

    geometry: Geometry
    dsts: Sequence[int]
    srcs: Sequence[int]


class Method(IntEnum):
    WORDS = 0
    RUNS = 1
    COLUMNS = 2
    TILES = 3
    PACKED_TILES = 4


class Recipe(NamedTuple):
    method: Method
    word: int  # The widest load that every address allows.
    rounds: int
    details: tuple[int, ...]  # For columns: rows, bytes in a row, and the two strides.
    nbytes: int = 0
    dst_offset: int = 0
    src_offset: int = 0


def table(batches: Sequence[Batch]) -> tuple[bytes, int]:
    """The kernel's table for pieces that are not empty, and the number of blocks to launch."""
    cooked = [(recipe(batch.geometry, _alignment(batch)), batch) for batch in batches]
    nbytes = sum(how.nbytes * len(batch.dsts) for how, batch in cooked)
    share = min(max(nbytes // _BYTES_PER_ROUND, 1), _MOST_ROUNDS)

    jobs: list[tuple[Recipe, int, Sequence[int], Sequence[int]]] = []
    narrow: dict[int, list[tuple[Recipe, int, int]]] = {}
    for how, (_, dsts, srcs) in cooked:
        if how.dst_offset or how.src_offset:
            dsts, srcs = [at + how.dst_offset for at in dsts], [at + how.src_offset for at in srcs]
        if how.method is Method.COLUMNS:
            strips = narrow.setdefault(how.details[0], [])
            strips += ((how, dst, src) for dst, src in zip(dsts, srcs, strict=True))
        else:
            jobs.append((how, _cover(how.rounds, share), dsts, srcs))
    jobs += (_side_by_side(rows, strips, share) for rows, strips in narrow.items())

    count = sum(len(dsts) for _, _, dsts, _ in jobs)
    words = [count + 1] + [0] * (4 * count + 4)
    at, blocks = 1, 0
    for how, each, dsts, srcs in jobs:
        end = at + 4 * len(dsts)
        words[at:end:4] = range(blocks, blocks + each * len(dsts), each)
        words[at + 1 : end : 4] = dsts
        words[at + 2 : end : 4] = srcs
        words[at + 3 : end : 4] = [len(words)] * len(dsts)
        words += (how.method, how.word, how.rounds, *how.details)
        at, blocks = end, blocks + each * len(dsts)
    words[at] = blocks
    return struct.pack(f"{len(words)}q", *words), blocks


@functools.lru_cache(maxsize=1024)
def recipe(geometry: Geometry, alignment: int) -> Recipe:
    """How to copy a piece whose two addresses are multiples of ``alignment``."""
    _, item, dst_offset, src_offset, axes = plan(*geometry)
    strides = [stride for axis in axes for stride in (axis.dst, axis.src)]
    alignment = math.gcd(alignment, dst_offset, src_offset)
    word = math.gcd(alignment, item, *strides)
    items = math.prod(axis.length for axis in axes)
    count = items * item // word
    by_word = (CopyAxis(item // word, word, word), *axes) if item > word or not axes else axes

    how = None
    if item // word >= _LONG_RUN and word < _VECTOR:
        vectors = _cover(item + _VECTOR - word, _VECTOR)
        details = (items * vectors, item, *_divisor(vectors), *_axis_list(axes))
        how = Recipe(Method.RUNS, word, _cover(items * vectors, 2 * THREADS), details)
    elif item // word < _LONG_RUN and len(axes) == 1 and items >= _MANY_ROWS:
        how = Recipe(Method.COLUMNS, word, 0, (items, item, axes[0].dst, axes[0].src))
    elif item < _TILED_ITEM and count >= _TILED_FROM and axes and _source_order(axes)[0]:
        how = _tiles(by_word, word, packable=word < 4 <= alignment)
    if how is None:
        depth = 8 if word < _VECTOR else 4
        details = (count, *_axis_list(by_word))
        how = Recipe(Method.WORDS, word, _cover(count, depth * THREADS), details)
    return how._replace(nbytes=items * item, dst_offset=dst_offset, src_offset=src_offset)


def _alignment(batch: Batch) -> int:
    return math.gcd(_VECTOR, *batch.dsts, *batch.srcs)


def _cover(total: int, part: int) -> int:
    return -(-total // part)


def _divisor(length: int) -> tuple[int, int, int]:
    shift = (length - 1).bit_length()
    magic = (1 << (63 + shift)) // length + 1
    return length, magic - (1 << 64), shift  # Its top bit is set, and the table's words are signed.


def _axis_list(axes: Sequence[CopyAxis]) -> Iterator[int]:
    yield len(axes)
    for axis in axes:
        yield from (*_divisor(axis.length), axis.dst, axis.src)


def _source_order(axes: Sequence[CopyAxis]) -> list[int]:
    """The axes from the source's fastest to its slowest, with those that it repeats last."""
    return sorted(range(len(axes)), key=lambda k: abs(axes[k].src) or math.inf)


def _side_by_side(
    rows: int, strips: list[tuple[Recipe, int, int]], share: int
) -> tuple[Recipe, int, Sequence[int], Sequence[int]]:
    """One piece, and its number of blocks, that stands for all these narrow ones."""
    word = min(how.word for how, _, _ in strips)
    records: list[int] = []
    columns = 0
    for how, dst, src in sorted(strips, key=lambda strip: strip[1]):
        _, item, dst_stride, src_stride = how.details
        records += (columns, dst, src, dst_stride, src_stride)
        columns += item // word
    panels = _cover(columns, THREADS)
    rows_per_round = max(THREADS // columns, 1) * min(64 // word, 16)
    joined = Recipe(Method.COLUMNS, word, 0, (rows, columns, panels, len(strips), *records))
    return joined, panels * _cover(rows, rows_per_round * share), [0], [0]


class _Leg(NamedTuple):
    """One axis of a tile as one side sees it. Strides are in words."""

    length: int
    memory: int
    slot: int


def _tiles(axes: Sequence[CopyAxis], word: int, packable: bool) -> Recipe | None:
    """Prefers packs of words to single ones, and a padded tile to a plain one."""
    orders = (_source_order(axes), list(range(len(axes))))
    for pack in (4 // word, 1) if packable else (1,):
        box = _box(axes, orders, THREADS * min(32 // word, 8) * pack, pack)
        cuts = [(axis, side) for axis, side in zip(axes, box, strict=True) if side < axis.length]
        moves = [
            distance * stride
            for axis, side in cuts
            for distance in (side, axis.length)
            for stride in (axis.dst, axis.src)
        ]
        reach = sum((n - 1) * max(a.dst, abs(a.src)) for a, n in zip(axes, box, strict=True))
        if math.gcd(*moves) % (pack * word) or reach >= word << 31:
            continue
        for slots in _layouts(box, orders, TILE_BYTES // word):
            reading = _order([_Leg(box[k], axes[k].src // word, slots[k]) for k in orders[0]], pack)
            writing = _order([_Leg(box[k], axes[k].dst // word, slots[k]) for k in orders[1]], pack)
            if reading and writing:
                details, rounds = [math.prod(box) // pack, len(cuts)], 1
                for axis, side in cuts:
                    tiles = _cover(axis.length, side)
                    details += (*_divisor(tiles), side, axis.length - side, axis.dst, axis.src)
                    rounds *= tiles
                method = Method.TILES if pack == 1 else Method.PACKED_TILES
                return Recipe(method, word, rounds, (*details, *reading, *writing))
    return None


def _box(axes: Sequence[CopyAxis], orders: Sequence[list[int]], most: int, pack: int) -> list[int]:
    """A tile's lengths, doubled in turn for the side whose unbroken stretch is shorter."""
    box, wishes = [1] * len(axes), [1] * len(axes)
    while True:
        choices = []
        for order in orders:
            short = [place for place, k in enumerate(order) if box[k] < axes[k].length]
            if short:
                choices.append((math.prod(box[k] for k in order[: short[0] + 1]), order[short[0]]))
        for _, k in sorted(choices):
            side = _fitted(axes[k].length, 2 * wishes[k], pack)
            if math.prod(box) // box[k] * side <= most:
                box[k], wishes[k] = side, 2 * wishes[k]
                break
        else:
            return box


def _fitted(length: int, wish: int, pack: int) -> int:
    """At most ``wish``. Where tiles are few they are evened out, as the last repeats some work."""
    if length >= 8 * wish:
        return wish
    even = _cover(length, _cover(length, wish))
    return min(_cover(even, pack) * pack, wish, length)


def _layouts(box: list[int], orders: Sequence[list[int]], room: int) -> Iterator[dict[int, int]]:
    """Strides in shared memory, by axis, in either side's order.

    An odd stride along the axis where the other side's order departs spreads its warps over banks.
    """
    for padded in (True, False):
        for mine, other in (orders, orders[::-1]):
            departure = next(theirs for k, theirs in zip(mine, other, strict=True) if k != theirs)
            slots, stride = {}, 1
            for k in mine:
                slots[k] = stride | 1 if padded and k == departure else stride
                stride = slots[k] * box[k]
            if stride <= room:
                yield slots


def _order(legs: Sequence[_Leg], pack: int) -> list[int] | None:
    """One side's Order record, or None if its words do not lie in aligned packs."""
    merged: list[_Leg] = []
    for leg in (leg for leg in legs if leg.length > 1):
        last = merged[-1] if merged else None
        if last and (leg.memory, leg.slot) == (last.memory * last.length, last.slot * last.length):
            merged[-1] = last._replace(length=last.length * leg.length)
        else:
            merged.append(leg)
    first, *others = merged
    if pack > 1 and (
        first.memory != 1 or math.gcd(first.length, *(leg.memory for leg in others)) % pack
    ):
        return None
    record = [first.slot, len(merged)]
    for leg in (_Leg(first.length // pack, first.memory * pack, first.slot * pack), *others):
        record += (leg.length, (1 << 31) // leg.length + 1, leg.memory, leg.slot)
    return record
