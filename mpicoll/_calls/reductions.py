"""allreduce, reduce, scan and reduce_scatter."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpicoll._algorithms import exchange
from mpicoll._algorithms import reduce as reduce_algorithms
from mpicoll._algorithms import scan as scan_algorithms
from mpicoll._base.arrays import DType, as_array
from mpicoll._base.pieces import checked_axis, checked_sizes
from mpicoll._calls import composed, functions, gathers, scalars
from mpicoll._schedule.data import Data
from mpicoll._schedule.dtypes import item_bytes
from mpicoll._schedule.instructions import Section
from mpicoll._schedule.ops import Op, Reduction, check_on_gpu, checked_op, identity, reduction
from mpicoll._schedule.plan import FORM, INLINED, IRREGULAR, PIECE, Plan
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import Values, as_kind, check_outputs


def allreduce(plan: Plan, x: Any, op: Any, out: Any) -> None:
    if found := _native(plan, x, op, out):
        reduce_data(plan, *_operands(plan, *found, out), None)


def reduce(plan: Plan, x: Any, op: Any, root: Any, out: Any) -> None:
    root = plan.rank_in(root, "root")
    if found := _native(plan, x, op, out if root == plan.rank else None, root=root):
        reduce_data(plan, *_operands(plan, *found, out, wanted=root == plan.rank), root)


def scan(plan: Plan, x: Any, op: Any, exclusive: Any, out: Any) -> None:
    if _is_device_dict(plan, x):
        return composed.by_key(plan, x, op=op, out=out)
    if not (found := _native(plan, x, op, out, exclusive=(exclusive := bool(exclusive)))):
        return
    x, out, hows = _operands(plan, *found, out)
    sections = _sections(x, out, hows)
    firsts = [
        item_bytes(identity(plan.name, found[1][value.name], how.result).astype(how.wire))
        for value, how in zip(found[0], hows, strict=True)
        if exclusive
    ]
    count = plan.rank + (not exclusive)
    plan.same("exclusive", exclusive)
    plan.agree(x, collected=True)
    with plan.when(INLINED):
        if count and sections:
            plan.combine(_combined(sections, count), count)
    with plan.otherwise():
        plan.detach(x, out, (x, out))
        for each in sections:
            scan_algorithms.scan(plan, each.x, each.out, each.how, exclusive)
    for index, first in enumerate(() if count else firsts):
        plan.fill(out.arrays(index, index + 1), first)


def reduce_scatter(plan: Plan, x: Any, op: Any, axis: Any, sizes: Any, out: Any) -> None:
    if _is_device_dict(plan, x):
        return composed.by_key(plan, x, [axis], op=op, sizes=sizes, out=out)
    if not isinstance(x, Mapping):  # A function for op needs these checks too.
        shape = as_array(x, plan.name).shape
        axis = checked_axis(axis, len(shape), plan.name)
        checked_sizes(sizes, shape[axis], plan.size, plan.name)
    if not (found := _native(plan, x, op, out, sizes, axis=axis)):
        return
    values, ops = found
    axes = [checked_axis(axis, value.array.ndim, plan.name) for value in values]
    outs, hows = values.outputs(plan.name, out, [axis]), _reductions(plan, values, ops)
    lengths = gathers.cut_lengths(plan, values, axes, sizes)
    form = values.form()._replace(dtypes=tuple(how.result for how in hows))
    if outs is not None:
        shapes = [list(value.array.shape) for value in values]
        for own_shape, own_axis, cut_into in zip(shapes, axes, lengths, strict=True):
            own_shape[own_axis] = cut_into[plan.rank]
        check_outputs(plan.name, outs, form, shapes)

    axis, wires = operator.index(axis) if values else 0, [how.wire for how in hows]
    x = plan.input(values, wires)
    cut = plan.cut(x, axis)
    out = plan.provide(outs, plan.shaped(x, (axis, PIECE, cut)), form, wires)
    plan.same("keys", values.names())
    for value, own_axis in zip(values, axes, strict=True):
        plan.same_shape(value)
        plan.same_kind(value)
        plan.same("op", ops[value.name])
        plan.same("axis", own_axis)
    plan.sign_shapes(x)
    plan.same_cut(cut, lengths)
    sections = _sections(x, out, hows)
    pieces = [each.x.pieces(cut, plan.size) for each in sections]
    early = exchange.early(plan, pieces[0]) if pieces else None
    flat = len(values) == 1 and axes == [0]

    def after_the_agreement() -> None:
        plan.detach(x, out, (x.piece(cut, plan.rank), out))
        for each, its_pieces in zip(sections, pieces, strict=True):
            reduce_algorithms.reduce_scatter(plan, each.x, its_pieces, each.out, each.how, flat)

    if early or not pieces or plan.device or any(how.in_order for how in hows):
        plan.agree(early=early)
        return after_the_agreement()
    # Among many ranks, a short array is reduced whole on its way through the agreement.
    plan.agree(x, sections=[Section(each.x, each.how.reducer) for each in sections])
    with plan.when(INLINED):
        total = plan.temporary(x)
        plan.combine(_combined(_sections(x, total, hows), plan.size), plan.size)
        with plan.round():
            plan.copy(out, total.piece(cut, plan.rank))
    with plan.otherwise():
        after_the_agreement()


def reduce_data(
    plan: Plan, x: Data, out: Data | None, hows: Sequence[Reduction], root: int | None
) -> None:
    """``hows`` has an entry for each array."""
    sections = _sections(x, out, hows)
    in_order = any(how.in_order for how in hows)
    on_the_way = [Section(each.x, each.how.reducer) for each in sections if not in_order]
    plan.same("root", root)
    plan.agree(x, collected=in_order, sections=on_the_way)
    with plan.when(INLINED):
        if into := _combined(sections, plan.size):
            plan.combine(into, plan.size)
    with plan.otherwise():
        if out:
            plan.detach(x, out, (x, out))
        reduce_algorithms.reduce(plan, sections, root)


def _sections(x: Data, out: Data | None, hows: Sequence[Reduction]) -> list[Any]:
    """Neighbours that are reduced alike go together."""
    if len(hows) == 1:
        return [reduce_algorithms.Operands(x, out, hows[0])]
    sections, start = [], 0
    for how, run in itertools.groupby(hows):
        stop = start + len(list(run))
        sections.append(
            reduce_algorithms.Operands(x.arrays(start, stop), out and out.arrays(start, stop), how)
        )
        start = stop
    return sections


def _combined(sections: Sequence[reduce_algorithms.Operands], ranks: int) -> list[Section]:
    return [Section(out, how.reducer, ranks if how.mean else 1) for _, out, how in sections if out]


def _is_device_dict(plan: Plan, x: Any) -> bool:
    """A plan has one movement on a GPU, where these calls need one for each section."""
    values = Values.read(plan.name, "x", x, dicts=True) if isinstance(x, Mapping) else ()
    return any(value.device for value in values)


def _native(
    plan: Plan, x: Any, op: Any, out: Any, sizes: Any = None, **options: Any
) -> tuple[Values, dict[str, Op]] | None:
    """The arrays, and their ops by name. None if an op is a function, whose plan it has written."""
    values = Values.read(plan.name, "x", x, dicts=True)
    if not isinstance(op, Mapping):
        checked_op(plan.name, op)  # Even for an empty dict.
    given = zip(values, values.for_each(plan.name, "op", op), strict=True)
    ops = {value.name: checked_op(plan.name, each, value.dtype) for value, each in given}
    native = {name: each for name, each in ops.items() if isinstance(each, Op)}
    if len(native) == len(ops):
        return values, native
    cut = [options["axis"]] if "axis" in options else []
    if values.keys is None:
        values.outputs(plan.name, out, cut)
        functions.reduce(plan, values, ops[""], **options)
    else:
        composed.by_key(plan, x, cut, op=op, sizes=sizes, out=out)
    return None


def _operands(
    plan: Plan, values: Values, ops: Mapping[str, Op], out: Any, wanted: bool = True
) -> tuple[Data, Any, list[Reduction]]:
    """The input, the room for a result of its shape, and how each array is reduced."""
    promotable = {value.name for value in values if scalars.is_promotable(value)}
    plan.same("keys", values.names())
    for value in values:
        plan.same_shape(value)
        plan.same_kind(value, scalars.TERM if value.name in promotable else None)
        plan.same(value.term("op") if len(set(ops.values())) > 1 else "op", ops[value.name])
    # Arrays of one dtype go together. Ranks may differ in those of scalars, which so come last.
    values.sort(
        key=lambda value: (value.name in promotable, value.dtype.name, str(ops[value.name]))
    )
    hows = _reductions(plan, values, ops)
    wires = [how.wire for how in hows]
    outs = values.outputs(plan.name, out) if wanted else None
    form = values.form()._replace(dtypes=tuple(how.result for how in hows))
    if outs is not None:
        check_outputs(plan.name, outs, form, [value.array.shape for value in values])

    x = plan.input(values, wires)
    room = plan.provide(outs, x, form, wires) if wanted else None
    plan.sign_shapes(x)
    if promotable:
        plan.sign_optional(
            FORM, [(value.name, value.dtype) for value in values if value.name in promotable]
        )
        (by_name := values.emptied()).sort(key=lambda value: value.name)
        bits = [scalars.bit_of(v, outs is not None) if v.name in promotable else 0 for v in by_name]
        plan.reconcile = partial(_reconcile, by_name, np.array(bits), ops, wanted)
        if any(scalars.may_overflow(value, ops[value.name], plan.size) for value in values):
            plan.flag(IRREGULAR)
    return x, room, hows


def _reductions(plan: Plan, values: Values, ops: Mapping[str, Op]) -> list[Reduction]:
    for value in values:
        if value.device:
            check_on_gpu(plan.name, ops[value.name])
        if value.device and value.dtype.kind in "mM":
            raise TypeError(f"{plan.name}: times cannot be reduced on a GPU")
    return [reduction(plan.name, ops[value.name], value.dtype) for value in values]


def _reconcile(values: Values, bits: Any, ops: Mapping[str, Op], wanted: bool, turn: Turn) -> Any:
    """Reduces integers of 64 bits as Python's, and the rest as usual, once they are promoted."""
    x, out = turn.arguments["x"], turn.arguments["out"] if wanted else None
    found, rest = {}, {}
    for value, kinds in zip(values, turn.comm.allreduce(bits, "or").tolist(), strict=True):
        array = as_array(x if values.keys is None else x[values.key(value)], "")
        dtype, wraps = scalars.meeting(kinds) if kinds else (array.dtype, True)
        if dtype is None:
            raise turn.dispute(value.term("dtype"))
        if not kinds or dtype.kind not in "iu":
            rest[value.name] = array.astype(dtype, copy=False)
            continue
        numbers = turn.everyone(int(array))
        if dtype.itemsize == 8:
            found[value.name] = _total(turn, ops[value.name], value.name, wraps, numbers, dtype)
            continue
        try:
            rest[value.name] = np.array(numbers, dtype)[turn.rank, ...]
        except OverflowError as error:
            raise turn.fail_together(OverflowError(f"{turn.name}: {error}")) from None

    outs = {value.name: value.array for value in values.outputs(turn.name, out) or ()}
    if rest and values.keys is None:
        found[""] = turn.again(x=rest[""], out=outs.get(""))
    elif rest:
        into = {name: outs[name] for name in rest} if outs else None
        found |= turn.again(x=rest, op={name: ops[name] for name in rest}, out=into) or {}
    if not wanted:
        return None
    if out is None:
        return values.replaced(lambda _, value: as_kind(found[value.name], value.kind))
    for name in outs.keys() - rest.keys():
        outs[name][...] = found[name]
    return out


def _total(turn: Turn, op: Op, key: str, wraps: bool, numbers: Sequence[int], dtype: DType) -> Any:
    """This rank's result. It works out all ranks', so that any error is raised on all."""
    exclusive = bool(turn.arguments.get("exclusive"))
    counts = range(1, max(turn.size - exclusive, 1) + 1) if turn.name == "scan" else [turn.size]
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
