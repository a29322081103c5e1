"""Calls in which only the root knows the array: broadcast, scatter, distribute and share."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mpicoll import strided
from mpicoll._base.arrays import Array, as_array, on_device, same_elements
from mpicoll._base.pieces import checked_axis, checked_sizes
from mpicoll._collectives import blocks, moves
from mpicoll._collectives.call import Call
from mpicoll._collectives.disputes import Terms
from mpicoll._collectives.values import Bundle, Form, Value, apart
from mpicoll._transport import segment
from mpicoll._transport.base import Subset
from mpicoll._transport.steps import Steps


def broadcast(call: Call, x: Any, root: Any, out: Any) -> Steps[Any]:
    root = call.rank_in(root, "root")
    note: tuple[Any, ...]
    if root == call.rank:
        bundle = Bundle(call.name, _needed(call, x), out)
        forms = [value.form() for value in bundle.values]
        rooms = [value.room(form) for value, form in zip(bundle.values, forms, strict=True)]
        targets = [value.target for value in bundle.values]
        sources = apart([value.source() for value in bundle.values], targets, rooms)
        call.nbytes = sum(form.nbytes for form in forms)
        note = "root", bundle.keys, bundle.names, [form.flat() for form in forms]
    else:
        bundle = Bundle.without_input(call.name, out if isinstance(out, Mapping) else None, out)
        outs = None if out is None else [value.out_form() for value in bundle.values]
        note = "other", _side_of(call, x, bundle), bundle.names, outs

    told = yield from call.open_with((("root", root),), note)
    _, keys, names, flat = next(note for note in told if note[0] == "root")
    forms = [Form.of(each) for each in flat]
    others = [note[1:] for note in told if note[0] == "other"]
    yield from _check_sides(call, forms, [side for side, _, _ in others])

    def prepare() -> tuple[Bundle, list[Array]]:
        if root == call.rank:
            return bundle, rooms
        mine = Bundle.without_input(call.name, keys, out)
        return mine, [value.room(form) for value, form in zip(mine.values, forms, strict=True)]

    certain = all(
        (outs is None or their_names == names)
        and all(map(moves.fits, outs or [None] * len(forms), forms))
        for _, their_names, outs in others
    )
    bundle, rooms = yield from call.confirm(prepare, certain)
    parts = sources if root == call.rank else rooms
    yield from moves.on_each_side(
        call,
        [form.device for form in forms],
        lambda transport, select: transport.broadcast(select(parts), root),
    )
    for room, part in zip(rooms, parts, strict=True):
        if not same_elements(room, part):
            strided.copy(room, part)
    results = [value.result(form.kind) for value, form in zip(bundle.values, forms, strict=True)]
    return bundle.results(results)


def scatter(call: Call, x: Any, axis: Any, root: Any, sizes: Any, out: Any) -> Steps[Any]:
    """The root's ``sizes`` count. Another rank need not pass them, but must not contradict them."""
    root = call.rank_in(root, "root")
    if root == call.rank:
        shape = as_array(_needed(call, x), call.name).shape
        axis = checked_axis(axis, len(shape), call.name)
        sizes = checked_sizes(sizes, shape[axis], call.size, call.name)
    else:
        checked_axis(axis, 64, call.name)
        sizes = None if sizes is None else checked_sizes(sizes, _total(sizes), call.size, call.name)

    def indices(form: Form, cuts: Any, theirs: Sequence[Any]) -> Steps[list[tuple[slice, ...]]]:
        axis, sizes = cuts
        if any(other not in (axis, axis - len(form.shape)) for other, _ in theirs):
            raise (yield from call.dispute("axis"))
        if any(other not in (None, sizes) for _, other in theirs):
            raise (yield from call.dispute("sizes"))
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [(*[slice(None)] * axis, slice(*pair)) for pair in edges]

    return _deal(call, (("root", root),), root, x, out, (int(axis), sizes), indices)


def distribute(call: Call, x: Any, layout: Any, root: Any, out: Any) -> Steps[Any]:
    root = call.rank_in(root, "root")
    blocks.check_layout(call, layout, "layout")
    if root == call.rank:
        blocks.leading_shape(call, as_array(_needed(call, x), call.name), layout.shape, "the whole")

    def indices(form: Form, cuts: Any, theirs: Sequence[Any]) -> Steps[list[tuple[slice, ...]]]:
        yield from ()
        leading = (slice(None),) * (len(form.shape) - len(layout.shape))
        return [(*leading, *layout.slices(rank)) for rank in range(call.size)]

    return _deal(call, (("layout", layout), ("root", root)), root, x, out, None, indices)


def share(call: Call, x: Any, root: Any) -> Steps[Any]:
    root = call.rank_in(root, "root")
    source = note = None
    if root == call.rank:
        value = Value(call.name, _needed(call, x), None)
        source = value.x.get() if on_device(value.x) else value.source()
        note = value.form()._replace(device=False).flat()
    (flat,) = yield from call.open_with((("root", root),), note)
    form, host, topology = Form.of(flat), call.context.host, call.context.topology
    call.nbytes = form.nbytes

    memory = (yield from segment.on_each_node(host, topology, form.nbytes)) if form.nbytes else ""
    if isinstance(memory, str):
        array = yield from call.confirm(form.empty, certain=False)
        holders = list(range(call.size))
    else:
        array = np.ndarray(form.shape, form.dtype, memory)
        holders = [root if root in node else node[0] for node in topology.nodes]
    if source is not None:
        strided.copy(array, source)
    if call.rank in holders:
        yield from Subset(host, holders).broadcast([array], holders.index(root))
    yield from host.meet(1, b"", b"".join)
    if isinstance(memory, str):
        array.flags.writeable = False
        return array
    return np.ndarray(form.shape, form.dtype, np.frombuffer(memoryview(memory).toreadonly(), "B"))


def _deal(
    call: Call,
    terms: Terms,
    root: int,
    x: Any,
    out: Any,
    cuts: Any,
    indices: Callable[[Form, Any, Sequence[Any]], Steps[list[tuple[slice, ...]]]],
) -> Steps[Any]:
    """Sends each rank one box of the root's array. ``indices`` finds them from the ranks' cuts."""
    note: tuple[Any, ...]
    if root == call.rank:
        value = Value(call.name, x, out)
        call.nbytes = value.x.nbytes
        note = "root", value.form().flat(), cuts, root, value.out_form()
    else:
        value = Value.without_input(call.name, out)
        side = _side_of(call, x, Bundle.without_input(call.name, None, out))
        note = "other", side, cuts, None if out is None else call.rank, value.out_form()
    told = yield from call.open_with(terms, note)
    _, flat, cuts, _, _ = next(note for note in told if note[0] == "root")
    whole, others = Form.of(flat), [note for note in told if note[0] == "other"]
    yield from _check_sides(call, [whole], [note[1] for note in others])
    boxes = yield from indices(whole, cuts, [note[2] for note in others])

    def form_of(rank: int) -> Form:
        lengths = [
            len(range(*s.indices(n))) for s, n in zip(boxes[rank], whole.shape, strict=False)
        ]
        return Form((*lengths, *whole.shape[len(lengths) :]), whole.dtype, whole.device)

    def prepare() -> tuple[Array, Array]:
        room = value.room(form_of(call.rank))
        if root != call.rank:
            return room, None
        source = value.source()
        if not same_elements(source[(*boxes[root], ...)], room):
            (source,) = apart([source], [value.target])
        return room, source

    certain = all(
        moves.fits(out, whole if rank is None else form_of(rank)) for _, _, _, rank, out in told
    )
    room, source = yield from call.confirm(prepare, certain)
    sends = {} if source is None else {r: [source[(*box, ...)]] for r, box in enumerate(boxes)}
    recvs = {root: [room]}
    if sends and same_elements(sends[root][0], room):
        del sends[root], recvs[root]
    yield from (yield from call.transport(whole.device)).exchange(sends, recvs)
    return value.result()


def _total(sizes: Any) -> int:
    """Leaves it to ``checked_sizes`` to say what is wrong with them."""
    try:
        return int(sum(sizes))
    except (TypeError, ValueError):
        return 0


def _needed(call: Call, x: Any) -> Any:
    if x is None:
        raise TypeError(f"{call.name}: x is None on the root, rank {call.rank}, which must pass it")
    return x


def _side_of(call: Call, x: Any, outs: Bundle) -> bool | None:
    """Whether a rank other than the root expects one array on a GPU. Its ``x`` is not read."""
    if outs.keys is None and outs.out is not None:
        return on_device(outs.values[0].target)
    return None if x is None or isinstance(x, Mapping) else on_device(as_array(x, call.name))


def _check_sides(call: Call, forms: Sequence[Form], sides: Sequence[bool | None]) -> Steps[None]:
    if len(forms) == 1 and (not forms[0].device) in sides:
        raise (yield from call.dispute("device"))
    if any(form.device for form in forms):
        yield from call.use_device()
