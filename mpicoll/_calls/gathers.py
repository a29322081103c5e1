"""Calls that concatenate pieces from all ranks: allgather, gather and alltoall."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from mpicoll._algorithms import allgather as allgathering
from mpicoll._algorithms import exchange
from mpicoll._base import labels
from mpicoll._base.pieces import MOST_AXES, checked_axis, checked_sizes
from mpicoll._calls import adoption
from mpicoll._core.engine import Flag
from mpicoll._schedule import results
from mpicoll._schedule.data import EACH_PEER, Data, Pieces
from mpicoll._schedule.plan import AXIS, FORM, INLINED, IRREGULAR, PIECE, TOTAL, UNEVEN, Plan
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import Value, Values, check_dtype


def allgather(plan: Plan, x: Any, axis: Any, out: Any, return_sizes: Any) -> None:
    _gather(plan, x, axis, None, out, return_sizes)


def gather(plan: Plan, x: Any, axis: Any, root: Any, out: Any, return_sizes: Any) -> None:
    root = plan.rank_in(root, "root")
    _gather(plan, x, axis, root, out if root == plan.rank else None, return_sizes)


def alltoall(
    plan: Plan, x: Any, split_axis: Any, concat_axis: Any, sizes: Any, out: Any, return_sizes: Any
) -> None:
    call, values = plan.name, Values.read(plan.name, "x", x, dicts=True)
    splits = [checked_axis(split_axis, v.array.ndim, call, "split_axis") for v in values]
    joins = [checked_axis(concat_axis, v.array.ndim, call, "concat_axis") for v in values]
    coincide = set(map(operator.eq, splits, joins))
    if len(coincide) > 1:
        plan.flag(IRREGULAR)
    split, join = (operator.index(axis) if values else 0 for axis in (split_axis, concat_axis))
    outs = values.outputs(call, out, (split, join))
    sent = cut_lengths(plan, values, splits, sizes)

    x = plan.input(values)
    leaving = plan.cut(x, split)
    plan.same("keys", values.names())
    for value, own_split, own_join in zip(values, splits, joins, strict=True):
        plan.same(value.term("split_axis"), own_split)
        plan.same(value.term("concat_axis"), own_join)
        plan.same_shape(value, off_axis=own_join)
    plan.sign_shapes(x, off_axis=join)
    _same_kinds(plan, values, outs, join)
    if coincide == {False}:
        plan.same_cut(leaving, sent)  # Pieces that are joined on another axis must fit on this one.
    claimed = plan.claim(outs)
    plan.note_lengths(x, join)
    sends = x.pieces(leaving, plan.size)
    if splits != [0] or joins != [0] or sizes is not None:
        plan.flag(Flag.NOT_FOR_MPI)
    plan.agree(early=exchange.early(plan, sends))

    arriving = plan.lengths(x, join)
    changes = [(join, TOTAL, arriving)]
    everything = x if plan.topology.one_node else plan.shaped(x, *changes)
    if splits != joins:
        changes.append((split, PIECE, leaving))
    else:
        with plan.when(UNEVEN):
            plan.divide(arriving, evenly=False)
            exchange.lengths(plan, leaving, arriving)
        with plan.otherwise():
            plan.divide(arriving, evenly=True)
    out = plan.confirm(claimed, plan.shaped(x, *changes))
    plan.detach(x, out)
    exchange.alltoall(plan, sends, out.pieces(arriving, plan.size), everything, True)
    if return_sizes:
        plan.result = results.with_lengths(plan.result, arriving, values.form())


def alltoall_bytes(plan: Plan, x: Data) -> tuple[Data, int]:
    """The arrivals of an operand whose hook has cut it, and their cut."""
    leaving = plan.cut(x, 0)
    plan.note_lengths(x, 0)
    sends = x.pieces(leaving, plan.size)
    plan.agree(early=exchange.early(plan, sends))
    arriving = plan.lengths(x, 0)
    everything = plan.shaped(x, (0, TOTAL, arriving))
    plan.divide(arriving, evenly=False)
    exchange.lengths(plan, leaving, arriving)
    out = plan.confirm(None, plan.shaped(x, (0, TOTAL, arriving)))
    exchange.alltoall(plan, sends, out.pieces(arriving, plan.size), everything, False)
    return out, arriving


def gather_data(
    plan: Plan, x: Data, axis: int, root: int | None, outs: Values | None = None
) -> tuple[Data | None, int]:
    """The concatenation, on the ranks that get it, and its cut."""
    wanted = root in (None, plan.rank)
    plan.same("root", root)
    claimed = plan.claim(outs) if wanted else None
    plan.note_lengths(x, axis)
    sends = agree_to_gather(plan, x, root)

    cut = plan.lengths(x, axis)
    shaped = plan.shaped(x, (axis, TOTAL, cut))
    out = plan.confirm(claimed, shaped) if wanted else None
    if not out:
        plan.await_confirmation(shaped)
    collect(plan, x, sends, (out or shaped).pieces(cut, plan.size), flat=True)
    return out, cut


def agree_to_gather(plan: Plan, x: Data, root: int | None) -> Mapping[int, Data]:
    """Gives ``x`` by its root, if there is one. Inline data reaches every rank."""
    sends = {} if root is None else {root: x}
    if _goes_early(plan, sends):
        plan.agree(early=sends)
    else:
        plan.agree(x, collected=True)
    return sends


def collect(plan: Plan, x: Data, sends: Mapping[int, Data], pieces: Pieces, flat: bool) -> None:
    """Follows ``agree_to_gather``, and copies each rank's ``x`` into its piece.

    Where there is another root, the pieces need only have their shapes.
    """

    def move() -> None:
        if sends:
            exchange.gather(plan, sends, pieces, flat)
        else:
            allgathering.allgather(plan, x, pieces, flat)

    collect_by(plan, x, sends, pieces if not sends or plan.rank in sends else None, move)


def collect_by(
    plan: Plan, x: Data, sends: Mapping[int, Data], pieces: Pieces | None, move: Callable[[], None]
) -> None:
    """The same, where ``move`` plans the transfers, and only ranks that get them have pieces."""

    def transfer() -> None:
        if pieces:
            plan.detach(x, pieces.each, (x, pieces[plan.rank]))
        move()

    if _goes_early(plan, sends):
        return transfer()
    with plan.when(INLINED):
        if pieces:
            plan.unpack(pieces.each, EACH_PEER)
    with plan.otherwise():
        transfer()


def _goes_early(plan: Plan, sends: Mapping[int, Data]) -> bool:
    return not plan.topology.one_node and bool(exchange.early(plan, sends))


def same_pieces(plan: Plan, x: Data, values: Values, outs: Values | None, axis: int) -> None:
    """Ranks whose pieces differ in more than their lengths leave the call to ``_reconcile``."""
    plan.sign_shapes(x, off_axis=axis, field=AXIS)
    axes = [(value.array.ndim, axis % (value.array.ndim or 1)) for value in values]
    _same_kinds(plan, values, outs, axis, axes)


def _gather(plan: Plan, x: Any, axis: Any, root: int | None, out: Any, return_sizes: Any) -> None:
    values = Values.read(plan.name, "x", x, dicts=True)
    plan.same("keys", values.names())
    for value in values:
        checked_axis(axis, MOST_AXES if value.array.ndim == 1 else value.array.ndim or 1, plan.name)
    axis = operator.index(axis) if values else 0
    outs = values.outputs(plan.name, out, [axis])
    x = plan.input(values, at_least_1d=True)
    same_pieces(plan, x, values, outs, axis)
    if axis not in (0, -1) and any(value.array.ndim == 1 for value in values):
        plan.flag(IRREGULAR)  # It is wrong, unless the piece is empty and gets more axes.
        plan.same("root", root)
        return plan.agree()
    if any(axis % (value.array.ndim or 1) for value in values):
        plan.flag(Flag.NOT_FOR_MPI)
    _, cut = gather_data(plan, x, axis, root, outs)
    if return_sizes:
        plan.result = results.with_lengths(plan.result, cut, values.form())


def _same_kinds(
    plan: Plan, values: Values, outs: Values | None, axis: int, more: Any = None
) -> None:
    for value in values:
        plan.same(value.term("device"), value.device)
    kinds = [(value.dtype, value.unit, labels.shared(value.axes, [axis])) for value in values]
    plan.sign_optional(FORM, (kinds, more))
    plan.reconcile = _reconcile
    if outs and any(
        out.dtype != value.dtype or out.unit not in ("", value.unit)
        for out, value in zip(outs, values, strict=True)
    ):
        plan.flag(IRREGULAR)  # This piece may be empty, and `out` right.


def _reconcile(turn: Turn) -> Any:
    call, arguments = turn.name, turn.arguments
    values = Values.read(call, "x", arguments["x"], dicts=True)
    axis = operator.index(arguments.get("concat_axis", arguments.get("axis", 0)))
    values = adoption.adopt(turn, values, axis, shapes=call != "alltoall")
    out = arguments.get("out") if arguments.get("root", turn.rank) == turn.rank else None

    def checked_out() -> Any:
        if (outs := values.outputs(call, out)) is None:
            return None
        for target, value in zip(outs, values, strict=True):
            check_dtype(call, target, value.dtype)
        return outs.plain()

    x, room = values.plain(), turn.confirm(checked_out)
    if call == "alltoall" and len({_is_split_twice(turn, value) for value in values}) > 1:
        result = _alltoall_by_key(turn, values, x, room)
    else:
        result = turn.again(x=x) if out is None else turn.again(x=x, out=room)
    if out is None:
        return result
    return (out, result[1]) if arguments["return_sizes"] else out


def _is_split_twice(turn: Turn, value: Value) -> bool:
    split, join = (
        turn.arguments[name] % value.array.ndim for name in ("split_axis", "concat_axis")
    )
    return bool(split == join)


def _alltoall_by_key(turn: Turn, values: Values, x: Mapping[Any, Any], out: Any) -> Any:
    """For a dict in which axes that count from either end are the same for some arrays only."""
    sizes, found = turn.arguments["sizes"], {}
    for key in map(values.key, values):
        own = sizes[key] if isinstance(sizes, Mapping) else sizes
        found[key] = turn.again(x=x[key], out=out and out[key], sizes=own, return_sizes=True)
    result, lengths = ({key: found[key][i] for key in x} for i in (0, 1))
    return (result, lengths) if turn.arguments["return_sizes"] else result


def cut_lengths(plan: Plan, values: Values, axes: list[int], sizes: Any) -> tuple[Any, ...]:
    """The lengths that each array is cut into."""
    given, keys = [sizes] * len(values), None
    if isinstance(sizes, Mapping) and values.keys is not None:
        given, keys = values.for_each(plan.name, "sizes", sizes), tuple(map(values.key, values))
    if sizes is not None and values:
        plan.use_sizes(keys)
    return tuple(
        tuple(checked_sizes(own, value.array.shape[axis], plan.size, plan.name))
        for own, value, axis in zip(given, values, axes, strict=True)
    )
