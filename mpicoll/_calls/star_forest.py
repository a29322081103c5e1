"""Who shares which cells with whom, found once by all ranks together.

As in PETSc's star forest, each ghost (a leaf) stands for one owned row or cell (its root).
"""

import operator
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpicoll._calls import blocks, routing
from mpicoll._core import rows as kernels
from mpicoll._layout import Layout, transfers
from mpicoll._layout.transfers import Boundary, Transfers
from mpicoll._schedule.data import Rows
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.turn import Turn

_Ids = NDArray[np.int64]  # With the bits of uint64.

_MODES = "edge", "reflect", "symmetric"
_NARROW_FROM = 1 << 12  # Rows. A longer list saves more by its 32 bits than widening them costs.


class GhostPattern(NamedTuple):
    """By peer, perhaps this rank. ``roots[b][i]`` on rank ``a`` is ``leaves[a][i]`` on ``b``."""

    roots: dict[int, Rows]  # Among the owned rows.
    leaves: dict[int, Rows]  # Positions in `wanted`.
    owned: int
    wanted: int
    cut: tuple[int, ...] = (0,)  # The axes along which ranks hold different elements.


class PaddedBlock(NamedTuple):
    """The same with boxes, of this rank's padded block in one layout."""

    roots: Transfers
    leaves: Transfers
    constants: list[tuple[tuple[slice, ...], complex]]  # Boxes of the halo that have no root.
    boundary: tuple[Boundary, ...]
    shape: tuple[int, ...]
    cut: tuple[int, ...]


# One for all arrays, or one for each key of a dict of them.
HaloPattern = PaddedBlock | dict[Hashable, PaddedBlock]
Pattern = GhostPattern | HaloPattern


def find_ghosts(turn: Turn) -> GhostPattern:
    owned, wanted = turn.confirm(
        lambda: _read_ids(turn.name, turn.arguments["owned"], turn.arguments["wanted"])
    )
    counted = isinstance(owned, int)
    if turn.comm.allreduce(int(counted)) not in (0, turn.size):
        raise turn.dispute("kind of owned (a count, or ids)")
    if isinstance(owned, int):
        count, (owners, rows) = owned, _owners_of_runs(turn, owned, wanted)
    else:
        count, (owners, rows) = len(owned), _owners_by_directory(turn, owned, wanted)
    asked, sizes = turn.comm.route(rows, owners, return_sizes=True)
    leaves = _by_peer(_grouping(owners, turn.size), np.bincount(owners, minlength=turn.size))
    return GhostPattern(_by_peer(asked, sizes), leaves, count, len(wanted))


def find_halo(
    plan: Plan, layout: Any, width: Any, periodic: Any, corners: Any, boundary: Any
) -> HaloPattern:
    keyed = isinstance(layout, Mapping)
    plan.same("keys of layout", tuple(sorted(map(repr, layout))) if keyed else None)
    if isinstance(boundary, Mapping) and not (keyed and boundary.keys() == layout.keys()):
        raise ValueError(
            f"{plan.name}: boundary has keys {list(boundary)}, which needs a dict of layouts with "
            "the same keys"
        )
    if not keyed:
        return _padded_block(plan, "", layout, width, periodic, corners, boundary)
    by_key = boundary if isinstance(boundary, Mapping) else dict.fromkeys(layout, boundary)
    return {
        key: _padded_block(plan, f"[{key!r}]", layout[key], width, periodic, corners, by_key[key])
        for key in sorted(layout, key=repr)
    }


def _padded_block(
    plan: Plan, key: str, layout: Any, width: Any, periodic: Any, corners: Any, boundary: Any
) -> PaddedBlock:
    blocks.check_layout(plan, layout, f"layout{key}")
    width = _pad_width(plan.name, width, layout)
    periodic, corners = blocks.periodic_axes(plan, periodic, layout), bool(corners)
    given = _boundaries(plan.name, boundary, layout)
    moves = transfers.halo(layout, plan.rank, width, periodic, corners, given)
    boundary = tuple("wrap" if wraps else each for wraps, each in zip(periodic, given, strict=True))
    for axis, mode in enumerate(boundary):
        if mode in _MODES and any(width[axis]) and not layout.shape[axis]:
            raise ValueError(
                f'{plan.name}: boundary "{mode}" needs cells to copy, but axis {axis} of shape '
                f"{layout.shape} has none"
            )
    terms = {f"layout{key}": layout, "width": width, "periodic": periodic, "corners": corners}
    for term in *terms.items(), ("boundary", repr(boundary)):
        plan.same(*term)
    return PaddedBlock(
        moves.sends,
        moves.recvs,
        transfers.constants(layout, plan.rank, width, corners, boundary),
        boundary,
        tuple(n + sum(w) for n, w in zip(layout.local_shape(plan.rank), width, strict=True)),
        blocks.cut_axes(layout),
    )


def _boundaries(call: str, given: Any, layout: Layout) -> tuple[Boundary, ...]:
    def checked(each: Any) -> Any:
        each = each.item() if isinstance(each, np.generic) else each
        if isinstance(each, float) and each.is_integer() and abs(each) < 2**63:
            return int(each)  # Ranks may spell a number in either way.
        if each is None or isinstance(each, int | float | complex):
            return each
        if isinstance(each, str) and each in _MODES:
            return each
        raise (ValueError if isinstance(each, str) else TypeError)(
            f'{call}: boundary is {given!r:.80}, but must be "edge", "reflect", "symmetric", a '
            "number or None, or one of those for each axis"
        )

    if isinstance(given, str) or not np.iterable(given):
        return (checked(given),) * len(layout.shape)
    if len(found := tuple(map(checked, given))) != len(layout.shape):
        raise ValueError(
            f"{call}: boundary is {given!r:.80}, but needs one value, or one for each axis of "
            f"shape {layout.shape}"
        )
    return found


def _pad_width(call: str, given: Any, layout: Layout) -> tuple[tuple[int, int], ...]:
    ndim, width = len(layout.shape), given
    try:
        if isinstance(given, Mapping):
            width = [(0, 0)] * ndim
            for axis, each in given.items():
                width[axis] = np.broadcast_to(each, 2)
        pairs = np.broadcast_to(width, (ndim, 2)).tolist()
        pairs = tuple((operator.index(before), operator.index(after)) for before, after in pairs)
    except (TypeError, ValueError, IndexError):
        raise ValueError(
            f"{call}: width is {given!r}, but must be as for np.pad: an integer, one pair (before, "
            f"after) for all axes, or such a pair for each of the {ndim} axes"
        ) from None
    if any(min(pair) < 0 for pair in pairs):
        raise ValueError(f"{call}: width is {given!r}, but must not be negative")
    return pairs


def _read_ids(call: str, owned: Any, wanted: Any) -> tuple[int | _Ids, _Ids]:
    def ids(name: str, given: Any) -> _Ids:
        array = routing.integers(call, name, given)
        routing.check_range(call, name, array, 0, 2**64, "an id must not be negative")
        return np.require(array, np.int64, ["C", "A"])

    if np.iterable(owned):
        return ids("owned", owned), ids("wanted", wanted)
    try:
        count = operator.index(owned)
    except TypeError:
        raise TypeError(f"{call}: owned must be a count or ids, not {owned!r:.80}") from None
    if not 0 <= count < 2**63:
        raise ValueError(f"{call}: owned is {count}, but a count must be from 0 to 2**63 - 1")
    return count, ids("wanted", wanted)


def _owners_of_runs(turn: Turn, owned: int, wanted: _Ids) -> tuple[NDArray[Any], _Ids]:
    """The rank that owns each id, and its row there."""
    counts = turn.comm.allgather(owned)
    if (total := sum(counts.tolist())) >= 2**64:
        raise turn.fail_together(
            ValueError(f"{turn.name}: the ranks own {total} ids, over 2**64 - 1")
        )
    ids, stops = wanted.view(np.uint64), np.cumsum(counts, dtype=np.uint64)
    owners = stops.searchsorted(ids, "right")
    _check_owned(turn, ids, owners == turn.size, f"; together they own {total} ids, from 0")
    starts = stops.view(np.int64) - counts
    return owners, wanted - starts[owners]


def _owners_by_directory(turn: Turn, owned: _Ids, wanted: _Ids) -> tuple[NDArray[Any], _Ids]:
    """The same, from a directory of which each rank keeps the entries that hash to it."""
    comm, ranks = turn.comm, np.arange(turn.size, dtype=np.int32)
    entries, sizes = comm.route(
        {"id": owned, "row": np.arange(len(owned))},
        kernels.homes(owned, turn.size),
        return_sizes=True,
    )
    known, holders = entries["id"], np.repeat(ranks, sizes)
    homes = kernels.homes(wanted, turn.size)
    asked, sizes = comm.route(wanted, homes, return_sizes=True)

    found, fault = kernels.look_up(known, asked), None
    if isinstance(found, int):
        first, second = holders[known == known[found]][:2]
        who = (
            f"twice by rank {first}"
            if first == second
            else f"by both rank {first} and rank {second}"
        )
        fault = f"id {known.view(np.uint64)[found]} is owned {who}, but needs one owner"
    _raise_together(turn, fault)
    # What is not found, at -1, gets the entry that is appended.
    table = {"owner": np.append(holders, ranks.dtype.type(-1)), "row": np.append(entries["row"], 0)}
    answers = comm.route({key: table[key][found] for key in table}, np.repeat(ranks, sizes))

    order = _grouping(homes, turn.size)
    owners, rows = np.empty(len(wanted), np.int32), np.empty(len(wanted), np.int64)
    owners[order], rows[order] = answers["owner"], answers["row"]
    _check_owned(turn, wanted.view(np.uint64), owners < 0, "")
    return owners, rows


def _check_owned(
    turn: Turn, ids: NDArray[np.uint64], unowned: NDArray[np.bool_], hint: str
) -> None:
    fault = None
    if unowned.any():
        at = unowned.argmax()
        fault = f"wanted[{at}] on rank {turn.rank} is {ids[at]}, which no rank owns{hint}"
    _raise_together(turn, fault)


def _raise_together(turn: Turn, fault: str | None) -> None:
    for text in filter(None, turn.distinct(fault)):
        raise turn.fail_together(ValueError(f"{turn.name}: {text}"))


def _grouping(peers: NDArray[Any], size: int) -> NDArray[np.intp]:
    """The order in which ``route`` sends. NumPy sorts short integers in linear time."""
    return np.argsort(peers.astype(np.min_scalar_type(size)), kind="stable")


def _by_peer(rows: NDArray[Any], sizes: Any) -> dict[int, Rows]:
    stops = np.cumsum(sizes)
    return {
        peer: _compact(rows[stops[peer] - sizes[peer] : stops[peer]])
        for peer in np.flatnonzero(sizes).tolist()
    }


def _compact(rows: NDArray[Any]) -> Rows:
    """Consecutive rows need no list, and are moved as one piece."""
    first, last = int(rows[0]), int(rows[-1])
    if last - first == len(rows) - 1 and (np.diff(rows) == 1).all():
        return range(first, last + 1)
    listed = rows.astype(np.uint32 if len(rows) >= _NARROW_FROM and rows.max() < 2**32 else np.intp)
    listed.flags.writeable = False
    return listed
