"""Calls that concatenate pieces from all ranks: allgather, gather and alltoall."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mpicoll._base.arrays import Array, same_elements
from mpicoll._base.pieces import checked_axis, checked_sizes, cut
from mpicoll._collectives import moves, scalars
from mpicoll._collectives.call import Call
from mpicoll._collectives.disputes import Terms
from mpicoll._collectives.values import Bundle, Form, Value, apart
from mpicoll._transport.steps import Steps

# What a rank tells of each value: its form, that of its `out`, and its masks if it is a scalar.
_Piece = tuple[Any, Any, Any]


def allgather(call: Call, x: Any, axis: Any, out: Any, return_sizes: Any) -> Steps[Any]:
    return _gather(call, Bundle(call.name, x, out), axis, None, bool(return_sizes))


def gather(call: Call, x: Any, axis: Any, root: Any, out: Any, return_sizes: Any) -> Steps[Any]:
    root = call.rank_in(root, "root")
    bundle = Bundle(call.name, x, out if root == call.rank else None)
    return _gather(call, bundle, axis, root, bool(return_sizes))


def alltoall(
    call: Call, x: Any, split_axis: Any, concat_axis: Any, sizes: Any, out: Any, return_sizes: Any
) -> Steps[Any]:
    bundle, return_sizes = Bundle(call.name, x, out), bool(return_sizes)
    values, rank = bundle.values, call.rank
    splits = [checked_axis(split_axis, v.x.ndim, call.name, "split_axis") for v in values]
    joins = [checked_axis(concat_axis, v.x.ndim, call.name, "concat_axis") for v in values]
    given = [sizes] * len(values)
    if isinstance(sizes, Mapping) and bundle.keys is not None:
        if set(sizes) != set(bundle.keys):
            raise ValueError(f"{call.name}: x has keys {bundle.keys}, but sizes has {list(sizes)}")
        given = [sizes[key] for key in bundle.order]
    sent = [
        checked_sizes(own, value.x.shape[split], call.size, call.name)
        for own, value, split in zip(given, values, splits, strict=True)
    ]
    # Pieces that are joined along another axis must have one length on this one.
    terms = bundle.terms(
        (("split_axis", split), ("concat_axis", join), *_off_axis(value, join))
        + (() if split == join else (("sizes", tuple(lengths)),))
        for value, split, join, lengths in zip(values, splits, joins, sent, strict=True)
    )
    columns, custom = yield from _open(call, terms, values, sizes is not None)

    if any(custom):
        table = np.array(sent, np.int64).reshape(len(values), call.size).T.copy()
        arriving = np.empty_like(table)
        rows = [{r: [array[r]] for r in range(call.size)} for array in (table, arriving)]
        yield from call.context.host.exchange(*rows)
    forms, received, certain = [], [], not any(custom)
    for index, (value, split, join) in enumerate(zip(values, splits, joins, strict=True)):
        whole = yield from _common_form(call, value, columns[index])
        lengths = [flat[0][join] for flat, _, _ in columns[index]]
        if split != join:
            results = [whole.resized(join, sum(lengths)).resized(split, n) for n in sent[index]]
        elif any(custom):
            lengths = arriving[:, index].tolist()
            results = [whole.resized(join, sum(lengths))] * call.size
        else:
            results = [whole.resized(join, n) for n in _even_totals(lengths, call.size)]
            lengths = [n // call.size + (rank < n % call.size) for n in lengths]
        forms.append(results[rank])
        received.append(lengths)
        certain = certain and all(map(moves.fits, (out for _, out, _ in columns[index]), results))

    def prepare() -> tuple[list[Array], list[Array]]:
        rooms = [value.room(form) for value, form in zip(values, forms, strict=True)]
        sources = [moves.adopted(v.source(), form) for v, form in zip(values, forms, strict=True)]
        return rooms, apart(sources, [value.target for value in values])

    rooms, sources = yield from call.confirm(prepare, certain)
    sends = dict(enumerate(zip(*map(cut, sources, splits, sent), strict=True)))
    recvs = dict(enumerate(zip(*map(cut, rooms, joins, received), strict=True)))
    yield from moves.exchange(call, [form.device for form in forms], sends, recvs)
    result = bundle.results([value.result() for value in values])
    return (result, bundle.arrange(received)) if return_sizes else result


def _gather(call: Call, bundle: Bundle, axis: Any, root: int | None, sized: bool) -> Steps[Any]:
    values, rank = bundle.values, call.rank
    wanted = root is None or root == rank
    axes = [checked_axis(axis, value.x.ndim or 1, call.name) for value in values]
    terms = bundle.terms(
        (("axis", axis), *_off_axis(value, axis)) for value, axis in zip(values, axes, strict=True)
    )
    columns, _ = yield from _open(call, (*terms, ("root", root)), values, None)

    forms, lengths, certain = [], [], True
    for value, axis, column in zip(values, axes, columns, strict=True):
        lengths.append([flat[0][axis] if flat[0] else 1 for flat, _, _ in column])
        form = (yield from _common_form(call, value, column)).resized(axis, sum(lengths[-1]))
        forms.append(form)
        outs = {out for _, out, _ in (column if root is None else [column[root]])}
        certain = certain and all(moves.fits(out, form) for out in outs)

    def prepare() -> tuple[list[Array], list[tuple[Array, ...]]]:
        sources = [moves.adopted(v.source(), form) for v, form in zip(values, forms, strict=True)]
        sources = [source if source.ndim else source.reshape(1) for source in sources]
        if not wanted or not values:
            return sources, []
        rooms = [value.room(form) for value, form in zip(values, forms, strict=True)]
        into = list(zip(*map(cut, rooms, axes, lengths), strict=True))
        if all(map(same_elements, sources, into[rank])):
            return list(into[rank]), into
        return apart(sources, [value.target for value in values]), into

    sources, into = yield from call.confirm(prepare, certain)
    devices = [form.device for form in forms]
    in_place = bool(into) and sources[0] is into[rank][0]
    if root is None:
        yield from moves.on_each_side(
            call,
            devices,
            lambda transport, select: transport.allgather(
                None if in_place else select(sources), [select(parts) for parts in into]
            ),
        )
    else:
        recvs = {r: parts for r, parts in enumerate(into) if r != rank or not in_place}
        yield from moves.exchange(call, devices, {} if in_place else {root: sources}, recvs)
    result = bundle.results([value.result() for value in values]) if wanted else None
    return (result, bundle.arrange(lengths)) if sized else result


def _off_axis(value: Value, axis: int) -> Terms:
    shape, _, device, _ = value.form()
    masked = tuple(None if index == axis else length for index, length in enumerate(shape))
    return ("shape off the axis", masked), ("device", device)


def _open(
    call: Call, terms: Terms, values: Sequence[Value], extra: Any
) -> Steps[tuple[list[Sequence[_Piece]], list[Any]]]:
    """For each value what all ranks tell of it, and each rank's ``extra``, in rank order."""
    call.nbytes = sum(value.x.nbytes for value in values)
    pieces = [(value.form().flat(), value.out_form(), scalars.masks_of(value)) for value in values]
    told = yield from call.open_with(terms, (call.rank, pieces, extra))
    told.sort(key=lambda note: note[0])
    return list(zip(*(note[1] for note in told), strict=True)), [note[2] for note in told]


def _common_form(call: Call, value: Value, column: Sequence[_Piece]) -> Steps[Form]:
    """This rank's form with the dtype of the whole, in which empty pieces have no say."""
    voters = [piece for piece in column if math.prod(piece[0][0])] or column[:1]
    first, *rest = (Form.of(flat).dtype for flat in {f[1]: f for f, _, _ in voters}.values())
    if any(dtype != first for dtype in rest):
        mixed = scalars.all_mix([masks for _, _, masks in voters])
        if mixed is None:
            raise (yield from call.dispute("dtype" + (value.key and f" of {value.key[1:-1]}")))
        first = mixed
    shape, _, device, _ = value.form()
    if device:
        yield from call.use_device()
    return Form(shape or (1,), first, device)


def _even_totals(lengths: Sequence[int], count: int) -> list[int]:
    """What each of ``count`` ranks receives when all these lengths are cut evenly."""
    whole, rests = np.divmod(np.array(lengths, np.int64), count)
    longer = len(lengths) - np.cumsum(np.bincount(rests, minlength=count))
    return list((whole.sum() + longer).tolist())
