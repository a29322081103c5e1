"""Calls on an array that is held in blocks: assemble, redistribute and exchange_halo."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mpicoll._algorithms import allgather, exchange
from mpicoll._base.arrays import as_array
from mpicoll._base.labels import Axis
from mpicoll._calls import composed
from mpicoll._layout import Layout, halo, redistribution
from mpicoll._layout.selection import Selection, select
from mpicoll._layout.transfers import Transfers
from mpicoll._schedule import results
from mpicoll._schedule.data import Data
from mpicoll._schedule.plan import CONSTANT, Plan
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import Form, Value, Values, check_outputs


def assemble(plan: Plan, x: Any, layout: Any, root: Any, index: Any, out: Any) -> None:
    root = None if root is None else plan.rank_in(root, "root")
    check_layout(plan, layout, "layout")
    plan.same("layout", layout)
    values = Values.read(plan.name, "x", x, dicts=True)
    cut = cut_axes(layout)
    leading = check_block(plan, values, cut, layout.local_shape(plan.rank))
    plan.same("root", root)
    if index is not None:
        return _assemble_part(plan, values, leading, layout, root, index, out)
    plan.same("index", None)
    outs = values.outputs(plan.name, out, cut) if root in (None, plan.rank) else None
    form = values.form().of_arrays()
    if outs is not None:
        check_outputs(plan.name, outs, form, [own + layout.shape for own in leading])
    _assemble(plan, plan.input(values), layout, root, outs, form)


def _assemble(
    plan: Plan, x: Data, layout: Layout, root: int | None, outs: Values | None, form: Form
) -> Data:
    wanted, sends = root in (None, plan.rank), {} if root is None else {root: x}
    out = ending_in(plan, x, layout.shape)
    if wanted:
        out = plan.provide(outs, out, form)
    pieces = out.blocks(layout._table)
    plan.agree(early=exchange.early(plan, sends))
    if wanted:
        plan.detach(x, out, (x, pieces[plan.rank]))
    if sends:
        exchange.gather(plan, sends, pieces, flat=False)
    else:
        allgather.allgather(plan, x, pieces)
    return out


def redistribute(plan: Plan, x: Any, src: Any, dst: Any, out: Any) -> None:
    for name, layout in ("src", src), ("dst", dst):
        check_layout(plan, layout, name)
        plan.same(name, layout)
    transfers = redistribution(src, dst, plan.rank)
    values = Values.read(plan.name, "x", x, dicts=True)
    leading = check_block(plan, values, cut_axes(src), src.local_shape(plan.rank))
    x = plan.input(values)
    outs = values.outputs(plan.name, out, cut_axes(src) + cut_axes(dst))
    form, block = values.form().of_arrays(), dst.local_shape(plan.rank)
    if outs is not None:
        check_outputs(plan.name, outs, form, [own + block for own in leading])
    out = plan.provide(outs, ending_in(plan, x, block), form)
    sends = _boxes(x, transfers.sends)
    plan.agree(early=sends)
    plan.detach(x, out)
    exchange.exchange(plan, sends, _boxes(out, transfers.recvs))


def exchange_halo(plan: Plan, x: Any, layout: Any, width: Any, periodic: Any) -> None:
    check_layout(plan, layout, "layout")
    width = _per_axis(plan, "width", width, layout, operator.index, "an integer")
    periodic = periodic_axes(plan, periodic, layout)
    for term in ("layout", layout), ("width", width), ("periodic", periodic):
        plan.same(*term)
    transfers = halo(layout, plan.rank, width, periodic)
    values = Values.read(plan.name, "x", x, dicts=True, written=True)
    padded = tuple(n + 2 * w for n, w in zip(layout.local_shape(plan.rank), width, strict=True))
    what = f"this rank's block with a halo of {width}"
    check_block(plan, values, cut_axes(layout), padded, what)
    x = plan.input(values, written=True)
    sends = _boxes(x, transfers.sends)
    plan.agree(early=sends)
    exchange.exchange(plan, sends, _boxes(x, transfers.recvs))
    plan.result = results.argument(plan.argument("x"))


def check_layout(plan: Plan, layout: Any, name: str) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"{plan.name}: {name} must be a Layout, not {layout!r:.80}")
    if layout.size != plan.size:
        raise ValueError(
            f"{plan.name}: {name} is {layout!r}, for {layout.size} ranks, but the communicator "
            f"has {plan.size}"
        )


def cut_axes(layout: Layout) -> tuple[int, ...]:
    """Those along which blocks differ, counted from the end since arrays may have leading axes."""
    differ = (layout._table != layout._table[:1]).any(axis=(0, 2))
    return tuple((np.flatnonzero(differ) - len(layout.shape)).tolist())


def periodic_axes(plan: Plan, periodic: Any, layout: Layout) -> tuple[bool, ...]:
    return _per_axis(plan, "periodic", periodic, layout, _flag, "True or False")


def leading_shape(plan: Plan, value: Value, shape: tuple[int, ...], what: str) -> tuple[int, ...]:
    """The axes of an array before those that must have this shape."""
    x, label = value.array, value.label("x")
    extra = x.ndim - len(shape)
    if extra < 0 or x.shape[extra:] != shape:
        raise ValueError(
            f"{plan.name}: {label} has shape {x.shape}, but {what} has shape {shape}; {label} must "
            "end in that"
        )
    return tuple(x.shape[:extra])


def ending_in(plan: Plan, like: Data, shape: tuple[int, ...]) -> Data:
    return plan.shaped(like, *((axis, CONSTANT, n) for axis, n in enumerate(shape, -len(shape))))


def check_block(
    plan: Plan,
    values: Values,
    cut: tuple[int, ...],
    shape: tuple[int, ...],
    what: str = "this rank's block",
) -> list[tuple[int, ...]]:
    """Checks and signs arrays that end in this shape, and gives their leading axes."""
    leading = [leading_shape(plan, value, shape, what) for value in values]
    plan.same("keys", values.names())
    for value, own in zip(values, leading, strict=True):
        plan.same(value.term("leading axes"), own)
        plan.same_kind(value, cut=cut)
    return leading


def _assemble_part(
    plan: Plan,
    values: Values,
    leading: list[tuple[int, ...]],
    layout: Layout,
    root: int | None,
    index: Any,
    out: Any,
) -> None:
    """What the index selects from each block is a block of a smaller array, which is assembled."""
    selections = [select(plan.name, index, own + layout.shape) for own in leading]
    plan.same("index", tuple(selections))
    if out is not None and root in (None, plan.rank):
        parts = Values("x", values.keys, map(_without_labels, values, selections))
        outs = parts.outputs(plan.name, out)
        assert outs is not None
        check_outputs(plan.name, outs, values.form(), [each.shape for each in selections])
    blocks = [each.restricted(layout, plan.rank) for each in selections]
    shape = partial(_as_selected, selections)
    if values.keys is not None or values[0].device:
        return composed.in_python(plan, partial(_assemble_each, blocks, shape), values)
    [(smaller, within)], form = blocks, values.form().of_arrays()
    x = plan.made(lambda x: as_array(x, "")[within].astype(*form.dtypes, copy=False), ["x"], form)
    whole = _assemble(plan, x, smaller, root, None, form)
    if root in (None, plan.rank):
        plan.result = results.arrays(whole, form, then=partial(shape, 0))
        if out is not None:
            plan.result = results.applied(
                _into, plan.result, results.argument(plan.argument("out"))
            )


def _into(whole: Any, out: Any) -> Any:
    as_array(out, "")[...] = whole
    return out


def _without_labels(value: Value, selection: Selection) -> Value:
    """With only the names of the axes that remain."""
    names = [Axis(value.axes[axis].name, None) for axis in selection.kept if value.axes]
    return value._replace(axes=tuple(names))


def _as_selected(selections: list[Selection], index: int, whole: Any) -> Any:
    """Without the axes of the index's integers."""
    whole = whole.reshape(selections[index].shape)
    return whole[()] if selections[index].scalar else whole


def _assemble_each(
    blocks: list[tuple[Layout, Any]], shape: Callable[[int, Any], Any], turn: Turn
) -> Any:
    values = Values.read(turn.name, "x", turn.arguments["x"], dicts=True)
    found = [
        turn.again(x=value.array[within], layout=smaller, index=None, out=None)
        for value, (smaller, within) in zip(values, blocks, strict=True)
    ]
    if turn.arguments["root"] not in (None, turn.rank):
        return None
    if (out := turn.arguments["out"]) is None:
        return values.replaced(lambda index, _: shape(index, found[index]))
    for index, target in enumerate(Values.read(turn.name, "out", out, values.keys is not None)):
        target.array[...] = shape(index, found[index])
    return out


def _boxes(data: Data, transfers: Transfers) -> dict[int, Data]:
    return {peer: data.boxes(boxes) for peer, boxes in transfers.items()}


def _per_axis(
    plan: Plan, name: str, given: Any, layout: Layout, check: Callable[[Any], Any], kind: str
) -> tuple[Any, ...]:
    try:
        if np.iterable(given):
            return tuple(map(check, given))
        return (check(given),) * len(layout.shape)
    except TypeError:
        raise TypeError(
            f"{plan.name}: {name} must be {kind}, or one for each axis, not {given!r}"
        ) from None


def _flag(value: Any) -> bool:
    return bool(value if isinstance(value, np.bool_) else operator.index(value))
