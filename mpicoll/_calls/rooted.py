"""Calls in which only the root knows the array: broadcast, scatter and distribute."""

import contextlib
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from mpicoll._algorithms import broadcast as broadcast_algorithms
from mpicoll._algorithms import exchange
from mpicoll._base import labels, units
from mpicoll._base.arrays import as_array, on_device
from mpicoll._base.pieces import MOST_AXES, checked_axis, checked_sizes
from mpicoll._calls import blocks
from mpicoll._core.engine import Flag
from mpicoll._layout import Layout
from mpicoll._schedule.data import Data, Pieces
from mpicoll._schedule.plan import AXIS, FORM, INLINED, IRREGULAR, PIECE, Plan
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import Values, check_outputs


def broadcast(plan: Plan, x: Any, root: Any, out: Any) -> None:
    root = plan.rank_in(root, "root")
    if plan.rank != root:
        receive_broadcast(plan, root, _receivers_out(plan, x, out))
        return
    values, outs = _roots_values(plan, x, out)
    if outs is not None:
        check_outputs(plan.name, outs, values.form(), [value.array.shape for value in values])
    if not all(value.device or value.array.flags.writeable for value in values):
        plan.flag(Flag.NOT_FOR_MPI)  # Some MPIs write the root's own values back to it.
    x = plan.input(values)
    send_broadcast(plan, x, plan.provide(outs, x, values.form()))


def send_broadcast(plan: Plan, x: Data, out: Data | None) -> None:
    plan.same("root", plan.rank)
    plan.describe(x)
    plan.agree(x)
    plan.await_confirmation(x)
    with plan.when(INLINED):
        if out:
            plan.unpack(out, plan.rank)
    with plan.otherwise():
        if out:
            plan.detach(x, out, (x, out))
        broadcast_algorithms.broadcast(plan, x, out, plan.rank)


def receive_broadcast(plan: Plan, root: int, outs: Values | None = None) -> Data:
    plan.same("root", root)
    claimed = plan.claim(outs)
    plan.agree()
    out = plan.confirm(claimed, plan.adopt(root)[0])
    with plan.when(INLINED):
        plan.unpack(out, root)
    with plan.otherwise():
        broadcast_algorithms.broadcast(plan, None, out, root)
    return out


def scatter(plan: Plan, x: Any, axis: Any, root: Any, sizes: Any, out: Any) -> None:
    """The root's ``sizes`` count. Another rank need not pass them, but must not contradict them."""
    root = plan.rank_in(root, "root")
    if sizes is not None:
        plan.use_sizes()
    if plan.rank == root:
        values, outs = _roots_values(plan, x, out, [axis])
        shapes = [list(value.array.shape) for value in values]
        for shape in shapes:
            along = checked_axis(axis, len(shape), plan.name)
            shape[along] = checked_sizes(sizes, shape[along], plan.size, plan.name)[root]
        if outs is not None:
            check_outputs(plan.name, outs, values.form(), shapes)
        if any(axis % len(shape) for shape in shapes):
            plan.flag(Flag.NOT_FOR_MPI)
        send_pieces(plan, plan.input(values), operator.index(axis), outs)
    else:
        checked_axis(axis, MOST_AXES, plan.name)
        if sizes is not None:
            checked_sizes(sizes, _total(sizes), plan.size, plan.name)
            plan.sign_optional_sizes()
        receive_piece(plan, root, operator.index(axis), _receivers_out(plan, x, out))
    plan.sign_optional(AXIS, operator.index(axis))


def send_pieces(plan: Plan, x: Data, axis: int, outs: Values | None = None) -> Data:
    cut = plan.cut(x, axis)
    plan.sign_optional_sizes(cut)
    plan.describe(x, cut)
    return _deal(plan, x, x.pieces(cut, plan.size), plan.shaped(x, (axis, PIECE, cut)), outs)


def receive_piece(plan: Plan, root: int, axis: int, outs: Values | None = None) -> Data:
    plan.same("root", root)
    claimed = plan.claim(outs)
    plan.agree()
    whole, cut = plan.adopt(root, axis)
    out = plan.confirm(claimed, plan.shaped(whole, (axis, PIECE, cut)))
    _be_dealt(plan, whole, lambda data: data.pieces(cut, plan.size), out, root)
    return out


def distribute(plan: Plan, x: Any, layout: Any, root: Any, out: Any) -> None:
    root = plan.rank_in(root, "root")
    blocks.check_layout(plan, layout, "layout")
    plan.same("layout", layout)
    block, alike = layout.local_shape(plan.rank), _has_equal_blocks(layout)
    if plan.rank == root:
        values, outs = _roots_values(plan, x, out, blocks.cut_axes(layout))
        leading = [blocks.leading_shape(plan, value, layout.shape, "the whole") for value in values]
        if outs is not None:
            check_outputs(plan.name, outs, values.form(), [own + block for own in leading])
        x = plan.input(values)
        plan.describe(x)
        plan.flag(Flag.NOT_FOR_MPI)
        _deal(plan, x, x.blocks(layout._table), blocks.ending_in(plan, x, block), outs, alike)
        return
    plan.same("root", root)
    claimed = plan.claim(_receivers_out(plan, x, out))
    plan.agree()
    whole, _ = plan.adopt(root)
    out = plan.confirm(claimed, blocks.ending_in(plan, whole, block), alike)
    _be_dealt(plan, whole, lambda data: data.blocks(layout._table), out, root)


def read_on_root(plan: Plan, x: Any) -> Values:
    if x is None:
        raise TypeError(f"{plan.name}: x is None on the root, rank {plan.rank}, which must pass it")
    return Values.read(plan.name, "x", x, dicts=True)


def _deal(
    plan: Plan, x: Data, pieces: Pieces, own: Data, outs: Values | None, alike: bool = True
) -> Data:
    """The root's side of sending each rank a piece. ``own`` has the shape of its own.

    Among many ranks, a short array goes inline as a whole.
    """
    out = plan.provide(outs, own, plan.forms[own.operand])
    plan.same("root", plan.rank)
    early = exchange.early(plan, pieces)
    plan.agree(early=early) if early else plan.agree(x)
    plan.await_confirmation(own, alike)
    plan.detach(x, out, (pieces[plan.rank], out))
    if not early:
        with plan.when(INLINED), plan.round():
            plan.copy(out, pieces[plan.rank])
    with contextlib.nullcontext() if early else plan.otherwise():
        exchange.scatter(plan, pieces, out, plan.rank, True)
    return out


def _be_dealt(plan: Plan, whole: Data, cut: Callable[[Data], Pieces], out: Data, root: int) -> None:
    """The other ranks' side. ``whole`` has the root's shapes."""
    pieces = cut(whole)
    early = exchange.early(plan, pieces)
    if not early:
        with plan.when(INLINED):
            plan.unpack(arrived := plan.temporary(whole), root)
            with plan.round():
                plan.copy(out, cut(arrived)[plan.rank])
    with contextlib.nullcontext() if early else plan.otherwise():
        exchange.scatter(plan, pieces, out, root, True)


def _roots_values(
    plan: Plan, x: Any, out: Any, cut: Collection[int] = ()
) -> tuple[Values, Values | None]:
    values = read_on_root(plan, x)
    _state_form(plan, values[0].device if values.keys is None else None, values)
    plan.reconcile = _reconcile
    return values, values.outputs(plan.name, out, cut)


def _receivers_out(plan: Plan, x: Any, out: Any) -> Values | None:
    """On a rank other than the root, ``x`` is not read, but says on which side it expects one."""
    outs = None if out is None else Values.read(plan.name, "out", out, dicts=True, written=True)
    _state_form(plan, _expected_side(plan.name, x, outs), outs)
    if outs is None:
        plan.may_meet_device()
    elif any(value.axes for value in outs):
        plan.flag(IRREGULAR)  # Only then need the root read its labels.
    plan.reconcile = _reconcile
    return outs


def _expected_side(call: str, x: Any, outs: Values | None) -> bool | None:
    if outs is not None and outs.keys is None:
        return outs[0].device
    return (
        None
        if x is None or isinstance(x, Mapping) or outs is not None
        else on_device(as_array(x, call))
    )


def _state_form(plan: Plan, device: bool | None, values: Values | None) -> None:
    measured = values.units() if values else ()
    if device is not None or measured:
        plan.sign_optional(FORM, (device, measured))


def _reconcile(turn: Turn) -> Any:
    """Ranks have named the side, units, labels or the cut differently, but may mean the same."""
    call, arguments = turn.name, turn.arguments
    x, out, root = (arguments[name] for name in ("x", "out", "root"))
    outs = None if out is None else Values.read(call, "out", out, dicts=True)
    values = Values.read(call, "x", x, dicts=True) if turn.rank == root else outs
    device = _expected_side(call, x, values)
    measured = {value.name: value.unit for value in values or ()}
    labelled = any(value.axes for value in values or ())
    told = turn.distinct((turn.rank == root, labelled, device, measured))
    [(labelled, device, measured)] = [theirs[1:] for theirs in told if theirs[0]]
    if device is not None and any(side not in (None, device) for _, _, side, _ in told):
        raise turn.dispute("device")
    for *_, theirs in told:
        if any(units.conflict(theirs.get(key, units.NONE), unit) for key, unit in measured.items()):
            raise turn.dispute("unit")
    if labelled and any(has_labels for is_root, has_labels, *_ in told if not is_root):
        _compare_labels(turn, values)
    roots = values if turn.rank == root else None
    changes = {"x": None if roots is None else roots.plain(), "out": outs.plain() if outs else out}
    if call == "scatter":
        changes |= _same_cut(turn, roots)
    result = turn.again(**changes)
    return result if out is None else out


def _compare_labels(turn: Turn, values: Values | None) -> None:
    """Those of the root's ``x`` with those of the other ranks' ``out``."""
    arguments = turn.arguments
    cut = blocks.cut_axes(arguments["layout"]) if "layout" in arguments else ()
    cut += (operator.index(arguments["axis"]),) if "axis" in arguments else ()
    own = {value.name: labels.digests(value.axes, cut) for value in values or ()}
    roots = turn.comm.broadcast_object(own, root=arguments["root"])
    if turn.comm.allreduce(any(labels.conflict(roots.get(k, ()), own[k]) for k in own), "or"):
        raise turn.dispute("labels")


def _same_cut(turn: Turn, roots: Values | None) -> dict[str, Any]:
    """The arguments with which all ranks cut as the root does, if none has contradicted it."""
    axis, sizes = operator.index(turn.arguments["axis"]), turn.arguments["sizes"]
    sizes = None if sizes is None else list(map(operator.index, sizes))
    shapes = [value.array.shape for value in roots or ()]
    told = turn.distinct((axis, sizes, shapes, turn.rank == turn.arguments["root"]))
    [(axis, given, shapes)] = [theirs[:3] for theirs in told if theirs[3]]
    for shape in shapes:
        ndim, lengths = len(shape), checked_sizes(given, shape[axis], turn.size, turn.name)
        if any(theirs[0] not in (axis % ndim, axis % ndim - ndim) for theirs in told):
            raise turn.dispute("axis")
        if any(theirs[1] not in (None, lengths) for theirs in told):
            raise turn.dispute("sizes")
    return {"axis": axis, "sizes": None if roots is None else sizes}


def _has_equal_blocks(layout: Layout) -> bool:
    extents = np.diff(layout._table)
    return bool((extents == extents[:1]).all())


def _total(sizes: Any) -> int:
    """Leaves it to ``checked_sizes`` to say what is wrong with them."""
    try:
        return int(sum(sizes))
    except (TypeError, ValueError):
        return 0
