"""What one rank sends and receives in a redistribution or a halo exchange."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from mpicoll._layout.boxes import Box, Table, intersect, slices_within
from mpicoll._layout.layout import Layout

_PLANS_KEPT = 64

Transfers = dict[int, list[tuple[slice, ...]]]
# What lies past the ends of an axis: one of np.pad's modes, a constant, or None for the caller's.
Boundary = Literal["wrap", "edge", "reflect", "symmetric"] | complex | None


@dataclass(frozen=True, eq=False)
class Moves:
    """Parts of one rank's blocks by peer, in rising order of peers. The rank may be its own peer.

    No part is empty, and ``sends[b][i]`` on rank ``a`` goes to ``recvs[a][i]`` on rank ``b``.
    These are cached and shared, so nothing may change them. They hash by identity.
    """

    sends: Transfers
    recvs: Transfers


@lru_cache(maxsize=_PLANS_KEPT)
def redistribution(src: Layout, dst: Layout, rank: int) -> Moves:
    """Sends index the rank's block of ``src``, and receives its block of ``dst``."""
    if src.shape != dst.shape or src.size != dst.size:
        raise ValueError(
            f"redistribute: src has shape {src.shape} on {src.size} ranks and dst has shape "
            f"{dst.shape} on {dst.size}; both layouts must cut one shape for the same ranks"
        )
    return Moves(_overlaps(dst._table, src._box(rank)), _overlaps(src._table, dst._box(rank)))


def _overlaps(table: Table, box: Box) -> Transfers:
    peers, overlaps = intersect(table, box)
    parts = slices_within(overlaps, (start for start, _ in box))
    return {peer: [part] for peer, part in zip(peers.tolist(), parts, strict=True)}


@lru_cache(maxsize=_PLANS_KEPT)
def halo(
    layout: Layout,
    rank: int,
    width: tuple[int, ...] | tuple[tuple[int, int], ...],
    periodic: tuple[bool, ...],
    corners: bool = True,
    boundary: tuple[Boundary, ...] | None = None,
) -> Moves:
    """Both sides index the rank's block padded by ``width``. Sends read only its own cells.

    Each axis has one width, or one for each side. Without ``corners``, only the cells that lie
    outside the block on a single axis are filled. ``boundary`` is for axes that are not periodic.

    Past its ends, the array is continued by images of itself. There is one part for each image of
    a block that meets a padded block, in the order of the images. No two parts can be merged,
    because each moves its cells by a different distance.
    """
    shape = layout.shape
    if len(width) != len(shape) or len(periodic) != len(shape):
        raise ValueError(
            f"width {width} and periodic {periodic} each need one value, or one "
            f"for each axis of shape {shape}"
        )
    sides = np.array([np.broadcast_to(each, 2) for each in width], np.int64).reshape(-1, 2)
    if (sides < 0).any():
        raise ValueError(f"width is {width}, but must not be negative")
    given = zip(periodic, boundary or (None,) * len(shape), strict=True)
    modes: list[Boundary] = ["wrap" if wraps else mode for wraps, mode in given]
    margin = sides * (-1, 1)
    own = np.array(layout._box(rank), np.int64).reshape(-1, 2)
    whole = np.array(shape, np.int64).reshape(-1, 1) * (0, 1)
    padded = own + margin

    def collect(into: Transfers, table: Table, box: Table, origin: Table, shift: Table) -> None:
        peers, overlaps = intersect(table, box)
        for peer, part in zip(peers.tolist(), slices_within(overlaps, origin), strict=True):
            if peer != rank or shift.any():
                into.setdefault(peer, []).append(part)

    sends: Transfers = {}
    recvs: Transfers = {}
    for reach in _reaches(margin, corners):
        reached = layout._table + reach
        for image, shift in _images(own, whole + reach, shape, modes):
            collect(sends, reached, image, (padded + shift)[:, 0], shift)
        for image, shift in _images(whole, reached[rank], shape, modes):
            collect(recvs, layout._table, image - shift, (padded - shift)[:, 0], shift)
    return Moves(dict(sorted(sends.items())), dict(sorted(recvs.items())))


def constants(
    layout: Layout,
    rank: int,
    width: tuple[tuple[int, int], ...],
    corners: bool,
    boundary: tuple[Boundary, ...],
) -> list[tuple[tuple[slice, ...], complex]]:
    """The parts of the rank's padded block that lie in a constant boundary, with their values.

    They do not overlap. Where two constants meet, the later axis has its way, as in ``np.pad``.
    """
    margin = np.array(width, np.int64).reshape(-1, 2) * (-1, 1)
    own = np.array(layout._box(rank), np.int64).reshape(-1, 2)
    found = []
    for reach in _reaches(margin, corners):
        rest = own + reach
        for axis in (axis for axis, value in enumerate(boundary) if value is None):
            rest[axis] = rest[axis].clip(0, layout.shape[axis])
        for axis, value in reversed(list(enumerate(boundary))):
            if value is None or isinstance(value, str):
                continue
            (start, stop), length = rest[axis].tolist(), layout.shape[axis]
            for outside in (start, 0), (length, stop):
                rest[axis] = outside
                if (rest[:, 0] < rest[:, 1]).all():
                    found.append((slices_within(rest[np.newaxis], (own + margin)[:, 0])[0], value))
            rest[axis] = max(start, 0), min(stop, length)
    return found


def _reaches(margin: Table, corners: bool) -> list[Table]:
    """How far a halo reaches: along all axes at once, or along each by itself."""
    return [margin] if corners else list(margin * np.eye(len(margin), dtype=np.int64)[..., None])


def _images(
    box: Table, target: Table, shape: tuple[int, ...], modes: list[Boundary]
) -> Iterator[tuple[Table, Table]]:
    """The parts of ``target`` that are images of cells of ``box``, and how far those have moved."""
    each = map(_images_on_axis, box.tolist(), target.tolist(), shape, modes)
    for choice in itertools.product(*each):
        found = np.array(choice, np.int64).reshape(-1, 3)
        yield found[:, :2], found[:, 2:]


def _images_on_axis(
    cells: list[int], target: list[int], length: int, mode: Boundary
) -> list[tuple[int, int, int]]:
    """The start, stop and shift of each. A mirror reverses cells, so each is a part by itself."""
    (first, past), (start, stop) = cells, target
    runs = [(first, past, 0)]
    if mode == "wrap" and length:
        shifts = range(((start - past) // length + 1) * length, stop - first, length)
        runs = [(first + shift, past + shift, shift) for shift in shifts]
    elif isinstance(mode, str) and length:
        for place in *range(start, 0), *range(length, stop):
            if first <= (source := _mirrored(place, length, mode)) < past:
                runs.append((place, place + 1, place - source))
    clipped = [(max(low, start), min(high, stop), shift) for low, high, shift in runs]
    return [run for run in clipped if run[0] < run[1]]


def _mirrored(place: int, length: int, mode: str) -> int:
    """The cell that ``np.pad`` copies to a place past the end of an axis."""
    if mode == "edge" or length == 1:
        return 0 if place < 0 else length - 1
    repeated = mode == "symmetric"  # The cell at the edge appears twice in each turn.
    period = 2 * (length - 1 + repeated)
    return min(place % period, (-place - repeated) % period)
