"""allreduce, reduce, scan and reduce_scatter."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mpicoll._base.arrays import cupy
from mpicoll._base.pieces import checked_axis, checked_sizes
from mpicoll._plan import reducing, scalars
from mpicoll._plan.data import Data
from mpicoll._plan.ops import Op, Reduction, checked_op, identity, reduction
from mpicoll._plan.plan import FORM, INLINED, IRREGULAR, PIECE, Plan, Section
from mpicoll._plan.turn import Turn
from mpicoll._plan.values import Values, as_kind, check_outputs


def allreduce(plan: Plan, x: Any, op: Any, out: Any) -> None:
    op = checked_op(plan.name, op)
    reduce_data(plan, *_operands(plan, Values.read(plan.name, "x", x, dicts=True), op, out), None)


def reduce(plan: Plan, x: Any, op: Any, root: Any, out: Any) -> None:
    root, op = plan.rank_in(root, "root"), checked_op(plan.name, op)
    values = Values.read(plan.name, "x", x, dicts=True)
    reduce_data(plan, *_operands(plan, values, op, out, wanted=root == plan.rank), root)


def scan(plan: Plan, x: Any, op: Any, exclusive: Any, out: Any) -> None:
    op, exclusive = checked_op(plan.name, op), bool(exclusive)
    x, out, (how,) = _operands(plan, Values.read(plan.name, "x", x), op, out)
    first = identity(plan.name, op, how.result).astype(how.wire) if exclusive else None
    count = plan.rank + (not exclusive)
    plan.same("exclusive", exclusive)
    plan.agree(x, collected=True)
    with plan.when(INLINED):
        if count:
            plan.combine([Section(out, how.reducer)], count, count if how.mean else 1)
    with plan.otherwise():
        plan.detach(x, out, (x, out))
        reducing.scan(plan, x, out, how, exclusive)
    if first is not None and not count:
        plan.fill(out, first.tobytes())


def reduce_scatter(plan: Plan, x: Any, op: Any, axis: Any, sizes: Any, out: Any) -> None:
    op, values = checked_op(plan.name, op), Values.read(plan.name, "x", x)
    outs, (value,) = values.outputs(plan.name, out), values
    (how,), shape = _reductions(plan, values, op), list(value.array.shape)
    axis = checked_axis(axis, len(shape), plan.name)
    lengths = checked_sizes(sizes, shape[axis], plan.size, plan.name)
    shape[axis] = lengths[plan.rank]
    form = values.form()._replace(dtypes=(how.result,))
    if outs is not None:
        check_outputs(plan.name, outs, form, [shape])

    x = plan.input(values, [how.wire])
    if sizes is not None:
        plan.use_sizes()
    cut = plan.cut(x, axis)
    out = plan.provide(outs, plan.shaped(x, (axis, PIECE, cut)), form, [how.wire])
    plan.same_shape(value)
    plan.sign_shapes(x)
    for term in ("dtype", value.dtype), ("device", value.device), ("op", op), ("axis", axis):
        plan.same(*term)
    plan.same_cut(cut, tuple(lengths))
    pieces = {rank: x.piece(cut, rank) for rank in plan.ranks}
    plan.agree(early=pieces)
    plan.detach(x, out, (pieces[plan.rank], out))
    reducing.reduce_scatter(plan, pieces, out, how)


def reduce_data(
    plan: Plan, x: Data, out: Data | None, hows: Sequence[Reduction], root: int | None
) -> None:
    """``hows`` has an entry for each array. Neighbours that are reduced alike go together."""
    sections, start = [], 0
    for how, run in itertools.groupby(hows):
        stop = start + len(list(run))
        sections.append(
            reducing.Operands(x.arrays(start, stop), out and out.arrays(start, stop), how)
        )
        start = stop
    in_order = any(how.name is None for how in hows)
    on_the_way = [Section(each.x, each.how.reducer) for each in sections if not in_order]
    plan.same("root", root)
    plan.agree(x, collected=in_order, sections=on_the_way)
    with plan.when(INLINED):
        if into := [Section(each.out, each.how.reducer) for each in sections if each.out]:
            plan.combine(into, plan.size, plan.size if hows[0].mean else 1)
    with plan.otherwise():
        if out:
            plan.detach(x, out, (x, out))
        reducing.reduce(plan, sections, root)


def _operands(
    plan: Plan, values: Values, op: Op, out: Any, wanted: bool = True
) -> tuple[Data, Any, list[Reduction]]:
    """The input, the room for a result of its shape, and how each array is reduced."""
    loose = {value.name for value in values if scalars.is_loose(value)}
    plan.same("keys", values.names())
    for value in values:
        plan.same_shape(value)
        plan.same(value.term("dtype"), scalars.TERM if value.name in loose else value.dtype)
        plan.same(value.term("device"), value.device)
    plan.same("op", op)
    # Arrays of one dtype go together. Ranks may differ in those of scalars, which so come last.
    values.sort(key=lambda value: (value.name in loose, value.dtype.name))
    hows = _reductions(plan, values, op)
    wires = [how.wire for how in hows]
    outs = values.outputs(plan.name, out) if wanted else None
    form = values.form()._replace(dtypes=tuple(how.result for how in hows))
    if outs is not None:
        check_outputs(plan.name, outs, form, [value.array.shape for value in values])

    x = plan.input(values, wires)
    room = plan.provide(outs, x, form, wires) if wanted else None
    plan.sign_shapes(x)
    if loose:
        plan.opinion(FORM, [value.dtype for value in values if value.name in loose])
        plan.reconcile = partial(_reconcile, op, wanted)
        if any(scalars.may_overflow(value, op, plan.size) for value in values):
            plan.flag(IRREGULAR)
    return x, room, hows


def _reductions(plan: Plan, values: Values, op: Op) -> list[Reduction]:
    on_gpu = any(value.device for value in values)
    if on_gpu and isinstance(op, np.ufunc) and not hasattr(cupy(), op.__name__):
        raise TypeError(f"{plan.name}: CuPy has no {op.__name__}, so it cannot be op on a GPU")
    return [reduction(plan.name, op, value.dtype) for value in values]


def _reconcile(op: Op, wanted: bool, turn: Turn) -> Any:
    """Reduces the loose scalars as Python numbers, and the rest of a dict as usual."""
    x, out = turn.arguments["x"], turn.arguments["out"] if wanted else None
    values = Values.read(turn.name, "x", x, dicts=True)
    loose = [value for value in values if scalars.is_loose(value)]
    told = turn.everyone(
        [(scalars.reduced_kind(v, out is not None), v.array.item()) for v in loose]
    )
    totals = {
        value.place: _total(turn, op, value.name, column)
        for value, column in zip(loose, zip(*told, strict=True), strict=True)
    }

    keys = values.keys or ()
    rest = [key for place, key in enumerate(keys) if place not in totals]
    results = {}
    if rest:
        outs = None if out is None else {key: out[key] for key in rest}
        results = turn.again(x={key: x[key] for key in rest}, out=outs)
    if not wanted:
        return None
    if out is None:
        return values.replaced(
            lambda _, v: (
                as_kind(totals[v.place], v.kind) if v.place in totals else results[keys[v.place]]
            )
        )
    for value, target in zip(values, values.outputs(turn.name, out) or (), strict=True):
        if value.place in totals:
            target.array[...] = totals[value.place]
    return out


def _total(turn: Turn, op: Op, key: str, column: Sequence[tuple[Any, Any]]) -> Any:
    """This rank's result. It works out all ranks', so that any error is raised on all."""
    kinds, numbers = zip(*column, strict=True)
    if (dtype := scalars.common_dtype(kinds)) is None:
        raise turn.dispute(f"dtype of {key}" if key else "dtype")
    exclusive = bool(turn.arguments.get("exclusive"))
    counts = range(1, max(turn.size - exclusive, 1) + 1) if turn.name == "scan" else [turn.size]
    wraps = not any(kind.python for kind in kinds)
    try:
        reduction(turn.name, op, dtype)
        prefixes = scalars.prefixes(op, numbers)
        totals = [
            scalars.settle(turn.name, op, prefixes[n - 1], n, dtype, wraps, key) for n in counts
        ]
    except (TypeError, ValueError, OverflowError) as error:
        raise turn.fail_together(error) from None
    if turn.name != "scan":
        return totals[0]
    count = turn.rank + (not exclusive)
    return totals[count - 1] if count else identity(turn.name, op, totals[0].dtype)
