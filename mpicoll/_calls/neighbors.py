"""forward and reverse: the calls on a pattern, which involve and check only neighbours.

Each has one plan for each shape, so its planner may look at lengths.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpicoll._algorithms import gpu
from mpicoll._base import labels, units
from mpicoll._base.arrays import Array
from mpicoll._calls import blocks, functions, objects, routing
from mpicoll._calls.star_forest import GhostPattern, HaloPattern, PaddedBlock, Pattern
from mpicoll._layout.transfers import Transfers
from mpicoll._schedule import ops, results
from mpicoll._schedule.data import NOTHING, Data, joined
from mpicoll._schedule.dtypes import item_bytes
from mpicoll._schedule.plan import CONSTANT, DIFFERING, REFUSED, Plan
from mpicoll._schedule.values import Value, Values, check_outputs


def peers(pattern: Pattern) -> list[int]:
    parts = pattern.values() if isinstance(pattern, dict) else [pattern]
    return sorted({peer for part in parts for peer in (*part.roots, *part.leaves)})


def refusal(plan: Plan, pattern: Pattern, on_gpu: bool) -> None:
    """Takes the place of either call on a rank whose own arguments are bad."""
    plan.flag(REFUSED)
    if on_gpu:
        return gpu.move_among(plan, peers(pattern), "nothing")
    plan.greet(peers(pattern))
    plan.call(None)


def forward(plan: Plan, pattern: Pattern, x: Any, out: Any = None) -> None:
    """Copies each root to its leaves."""
    if not isinstance(pattern, GhostPattern):
        return _forward_boxes(plan, pattern, x)
    values = _roots(plan, pattern, x, written=False)
    outs, form = values.outputs(plan.name, out, pattern.cut), values.form()
    if outs is not None:
        shapes = [(pattern.wanted, *value.array.shape[1:]) for value in values]
        check_outputs(plan.name, outs, form, shapes)
    x = plan.input(values)
    out = plan.provide(outs, plan.shaped(x, (0, CONSTANT, pattern.wanted)), form)
    plan.detach(x, out)
    if plan.device:
        return gpu.move_among(plan, peers(pattern), "forward_rows", pattern, x, out, [])
    _exchange(plan, pattern, *_sides(pattern, values, x, out))


def _forward_boxes(plan: Plan, pattern: HaloPattern, x: Any) -> None:
    values = _roots(plan, pattern, x, written=True)
    x, fills = plan.input(values, written=True), []
    for index, (value, block) in enumerate(zip(values, _blocks(pattern, values), strict=True)):
        # All ranks check the numbers, also those that are far from any edge.
        numbers = [each for each in block.boundary if isinstance(each, int | float | complex)]
        items = {number: _constant(plan.name, number, value) for number in numbers}
        fills += [(_boxes(x, index, [box]), items[number]) for box, number in block.constants]
    plan.result = results.argument(plan.argument("x"))
    leaving, arriving = _sides(pattern, values, x, x)
    if plan.device:
        return gpu.move_among(plan, peers(pattern), "forward_boxes", leaving, arriving, fills)
    _exchange(plan, pattern, leaving, arriving)
    for box, item in fills:
        plan.fill(box, item_bytes(item))


def reverse(plan: Plan, pattern: Pattern, x: Any, op: Any, values: Any = None) -> None:
    """Reduces each leaf into its root: in the order of the ranks, and then of their lists."""
    roots = _roots(plan, pattern, x, written=True)
    chosen = _ops(plan.name, roots, op)
    for value, each in zip(roots, chosen, strict=True):
        plan.same(value.term("op"), ops.op_name(each))
    hows = [_reduction(plan.name, each, value) for value, each in zip(roots, chosen, strict=True)]
    # A neighbour has the same ops, and so makes the same choice.
    natively = all(how or each is ops.last for how, each in zip(hows, chosen, strict=True))
    wires = [how.wire if how and natively else v.dtype for how, v in zip(hows, roots, strict=True)]

    x = terms = plan.input(roots, wires, written=True)
    if isinstance(pattern, GhostPattern):
        terms = plan.input(_terms(plan.name, pattern, roots, values), wires)
        plan.detach(terms, x)
    arriving, leaving = _sides(pattern, roots, x, terms)
    given = results.argument(plan.argument("x"))
    if plan.device:
        names = [_op_on_gpu(plan.name, each, v) for each, v in zip(chosen, roots, strict=True)]
        plan.result = given
        if isinstance(pattern, GhostPattern):
            return gpu.move_among(
                plan, peers(pattern), "reverse_rows", pattern, terms, x, names, []
            )
        return gpu.move_among(plan, peers(pattern), "reverse_boxes", leaving, arriving, names)
    if natively:
        reducers = [how and how.reducer for how in hows]
        _exchange(plan, pattern, leaving, arriving, reducers)
        plan.result = given
        return

    sizes = dict.fromkeys(arriving, 0)
    for peer, index, _, shape in _arrivals(pattern, roots):
        sizes[peer] += math.prod(shape) * roots[index].dtype.itemsize
    staged = plan.made(partial(np.empty, sum(sizes.values()), np.uint8), [], objects.BYTES, False)
    spans = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
    rooms = {peer: staged.boxes([(slice(*span),)]) for peer, span in zip(sizes, spans, strict=True)}
    _exchange(plan, pattern, leaving, rooms)
    plan.result = results.applied(
        partial(_reduce_in_python, plan.name, pattern),
        results.pair(results.of_bytes(staged, bytearray), results.argument(plan.argument("op"))),
        given,
    )


def _roots(plan: Plan, pattern: Pattern, x: Any, written: bool) -> Values:
    """``x``, checked, of which all but this rank's own extent is signed."""
    values = Values.read(plan.name, "x", x, dicts=True, written=written)
    values.on_gpu(plan.name)
    if isinstance(pattern, GhostPattern):
        count = routing.row_count(plan.name, values)
        if count not in (None, pattern.owned):
            raise ValueError(f"{plan.name}: x has {count} rows, but this rank owns {pattern.owned}")
    elif isinstance(pattern, dict):
        values.check_keys(plan.name, "the plan's layout", pattern)
    plan.same("keys", values.names())
    if isinstance(pattern, GhostPattern):
        for value in values:
            plan.same(value.term("shape of a row"), value.array.shape[1:])
            plan.same_kind(value, cut=pattern.cut)
        return values
    for value, block in zip(values, _blocks(pattern, values), strict=True):
        leading = blocks.leading_shape(plan, value, block.shape, "this rank's padded block")
        plan.same(value.term("leading axes"), leading)
        plan.same_kind(value, cut=block.cut)
    return values


def _blocks(pattern: HaloPattern, values: Values) -> list[PaddedBlock]:
    return [pattern[values.key(v)] if isinstance(pattern, dict) else pattern for v in values]


def _constant(call: str, number: complex, value: Value) -> Array:
    """The number as an element of the array. Floats may round it, and nothing else may."""
    item = np.zeros((), value.dtype)
    with contextlib.suppress(ArithmeticError, TypeError, ValueError), np.errstate(over="raise"):
        item[()] = number
        if value.dtype.kind not in "biu" or item == number:
            return item
    raise ValueError(
        f"{call}: the plan's boundary is {number}, which {value.label('x')} cannot hold in its "
        f"dtype {value.dtype}"
    )


def _terms(call: str, pattern: GhostPattern, roots: Values, given: Any) -> Values:
    terms = Values.read(call, "values", given, dicts=True)
    if terms.names() != roots.names():
        raise ValueError(f"{call}: values and x must both be arrays, or dicts with the same keys")
    if terms.on_gpu(call) != roots.on_gpu(call):
        raise TypeError(f"{call}: values and x must both be on a GPU, or both on the host")
    for term, root in zip(terms, roots, strict=True):
        ours, theirs = term.label("values"), root.label("x")
        if term.array.shape != (shape := (pattern.wanted, *root.array.shape[1:])):
            raise ValueError(
                f"{call}: {ours} has shape {term.array.shape}, but needs {shape}: a row like those "
                f"of {theirs} for each id that this rank wants"
            )
        if term.dtype != root.dtype:
            raise TypeError(f"{call}: {ours} has dtype {term.dtype}, but {theirs} has {root.dtype}")
        if term.unit != root.unit:
            raise ValueError(
                f"{call}: {ours} {units.spell(term.unit)}, but {theirs} {units.spell(root.unit)}"
            )
        labels.check(call, {ours: term.axes, theirs: root.axes}, pattern.cut)
    return terms


def _ops(call: str, roots: Values, op: Any) -> list[ops.Op | functions.Function]:
    given = zip(roots, roots.for_each(call, "op", op), strict=True)
    return [ops.checked_op(call, each, value.dtype) for value, each in given]


def _reduction(call: str, op: ops.Op | functions.Function, root: Value) -> ops.Reduction | None:
    if not isinstance(op, ops.Op):
        return None
    if op == "mean":
        raise ValueError(f'{call}: op "mean" does not apply; sum, and divide by a sum of ones')
    how = ops.reduction(call, op, root.dtype)
    if how.result != root.dtype:
        raise TypeError(f'{call}: {root.label("x")} is bool, which cannot hold a sum; use "or"')
    return how


def _op_on_gpu(call: str, op: Any, root: Value) -> str | None:
    """Its name, or None to keep the last term."""
    name = next((name for name, ufunc in ops.UFUNCS.items() if op in (name, ufunc)), None)
    if op is not ops.last and (name is None or root.dtype.kind in "mM"):
        raise TypeError(
            f"{call}: on a GPU, op must be one of {', '.join(ops.UFUNCS)} on numbers, or "
            f"MPI.REPLACE, not {ops.op_name(op)} on {root.dtype}"
        )
    return name


def _sides(
    pattern: Pattern, values: Values, roots: Data, leaves: Data
) -> tuple[dict[int, Data], dict[int, Data]]:
    """What each peer shares of the operand that holds the roots, and of that with the leaves."""
    if isinstance(pattern, GhostPattern):
        return (
            {peer: roots.rows(rows) for peer, rows in pattern.roots.items()},
            {peer: leaves.rows(rows) for peer, rows in pattern.leaves.items()},
        )
    padded = _blocks(pattern, values)
    return _by_peer(roots, [b.roots for b in padded]), _by_peer(leaves, [b.leaves for b in padded])


def _by_peer(data: Data, each: Sequence[Transfers]) -> dict[int, Data]:
    """``each`` has the boxes of each array."""
    return {
        peer: joined(_boxes(data, index, own.get(peer, ())) for index, own in enumerate(each))
        for peer in sorted(set().union(*each))
    }


def _boxes(data: Data, index: int, boxes: Iterable[tuple[slice, ...]]) -> Data:
    """Of one of an operand's arrays."""
    parts = data.boxes(boxes).parts
    return Data(tuple([part._replace(first=index, last=index + 1) for part in parts]))


def _exchange(
    plan: Plan,
    pattern: Pattern,
    leaving: Mapping[int, Data],
    arriving: Mapping[int, Data],
    reducers: Sequence[Any] | None = None,
) -> None:
    pairs = [(p, leaving.get(p, NOTHING), arriving.get(p, NOTHING)) for p in peers(pattern)]
    with plan.round():
        plan.exchange(pairs, reducers is not None, reducers or ())
    with plan.when(DIFFERING):
        plan.call(None)


def _arrivals(pattern: Pattern, roots: Values) -> Iterator[tuple[int, int, Any, tuple[int, ...]]]:
    """What ``reverse`` receives, in order: the peer, the array, the place in it, and its shape."""
    if isinstance(pattern, GhostPattern):
        for (peer, rows), index in itertools.product(pattern.roots.items(), range(len(roots))):
            yield peer, index, rows, (len(rows), *roots[index].array.shape[1:])
        return
    for peer, (index, block) in itertools.product(
        peers(pattern), enumerate(_blocks(pattern, roots))
    ):
        for box in block.roots.get(peer, ()):
            yield peer, index, (..., *box), roots[index].array[(..., *box)].shape


def _reduce_in_python(call: str, pattern: Pattern, given: tuple[bytearray, Any], x: Any) -> Any:
    (staged, op), roots, at = given, Values.read(call, "x", x, dicts=True), 0
    joins: list[Any] = [
        ops.UFUNCS[each] if isinstance(each, str) else each for each in _ops(call, roots, op)
    ]
    for _, index, place, shape in _arrivals(pattern, roots):
        array, dtype = roots[index].array, roots[index].dtype
        terms = np.ndarray(shape, dtype, staged, at)
        at += terms.nbytes
        for where, which in [(place, ...)] if isinstance(place, tuple) else _layers(place):
            old = array[where].astype(dtype, copy=False)
            array[where] = functions.apply(call, joins[index], old, terms[which])
    return x


def _layers(listed: Any) -> Iterator[tuple[Any, Any]]:
    """The rows that are listed at least once, twice and so on, and where that time is."""
    rows = np.asarray(listed)
    order = np.argsort(rows, kind="stable")
    times = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    by_time = order[np.argsort(times, kind="stable")]
    for which in np.split(by_time, np.cumsum(np.bincount(times))[:-1]):
        yield rows[which], which
