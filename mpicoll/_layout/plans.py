"""What one rank sends and receives in a redistribution or a halo exchange."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mpicoll._layout.boxes import Box, Table, intersect, slices_within
from mpicoll._layout.layout import Layout

_PLANS_KEPT = 64

Transfers = dict[int, list[tuple[slice, ...]]]


@dataclass(frozen=True, eq=False)
class Plan:
    """Parts of one rank's blocks by peer, in rising order of peers. The rank may be its own peer.

    No part is empty, and ``sends[b][i]`` on rank ``a`` goes to ``recvs[a][i]`` on rank ``b``.
    Plans are cached and shared, so nothing may change them. They hash by identity.
    """

    sends: Transfers
    recvs: Transfers


@lru_cache(maxsize=_PLANS_KEPT)
def redistribution(src: Layout, dst: Layout, rank: int) -> Plan:
    """Sends index the rank's block of ``src``, and receives its block of ``dst``."""
    if src.shape != dst.shape or src.size != dst.size:
        raise ValueError(
            f"redistribute: src has shape {src.shape} on {src.size} ranks and dst has shape "
            f"{dst.shape} on {dst.size}; both layouts must cut one shape for the same ranks"
        )
    return Plan(_overlaps(dst._table, src._box(rank)), _overlaps(src._table, dst._box(rank)))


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
) -> Plan:
    """Both sides index the rank's block padded by ``width``. Sends read only its own cells.

    Each axis has one width, or one for each side. Without ``corners``, only the cells that lie
    outside the block on a single axis are filled.

    Periodic axes repeat the array, so each block has images, shifted by whole periods. There is
    one part for each image that meets a padded block, in the order of the shifts. No two parts can
    be merged, because each moves its cells by a different distance.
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
    for reach in [margin] if corners else margin * np.eye(len(shape), dtype=np.int64)[..., None]:
        reached = layout._table + reach
        for shift in _shifts(own, whole + reach, shape, periodic):
            collect(sends, reached, own + shift, (padded + shift)[:, 0], shift)
        for shift in _shifts(whole, reached[rank], shape, periodic):
            collect(recvs, layout._table, reached[rank] - shift, (padded - shift)[:, 0], shift)
    return Plan(dict(sorted(sends.items())), dict(sorted(recvs.items())))


def _shifts(
    box: Table, target: Table, shape: tuple[int, ...], periodic: tuple[bool, ...]
) -> Iterator[Table]:
    """The shifts by whole periods that can make ``box`` meet ``target``, as columns."""
    choices: list[Sequence[int]] = []
    for axis, length in enumerate(shape):
        if periodic[axis] and length:
            first = (target[axis, 0] - box[axis, 1]) // length + 1
            choices.append(range(first * length, target[axis, 1] - box[axis, 0], length))
        else:
            choices.append([0])
    for shift in itertools.product(*choices):
        yield np.array(shift, np.int64).reshape(-1, 1)
