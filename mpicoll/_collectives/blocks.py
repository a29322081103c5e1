"""Calls on an array that is held in blocks: assemble, redistribute and exchange_halo."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll._base.arrays import Array, same_elements
from mpicoll._collectives.call import Call, digest_of
from mpicoll._collectives.disputes import Terms
from mpicoll._collectives.values import Form, Value, apart
from mpicoll._layout import Layout, halo, redistribution
from mpicoll._layout.plans import Transfers
from mpicoll._transport.base import Parts
from mpicoll._transport.steps import Steps


def assemble(call: Call, x: Any, layout: Any, root: Any, out: Any) -> Steps[Any]:
    root = None if root is None else call.rank_in(root, "root")
    wanted = root is None or root == call.rank
    check_layout(call, layout, "layout")
    value = Value(call.name, x, out if wanted else None)
    form, terms = _block(call, value, layout.local_shape(call.rank))
    source, into = value.source(), []
    if wanted:
        room = value.room(form._replace(shape=form.shape + layout.shape))
        into = [[room[(..., *layout.slices(rank))]] for rank in range(call.size)]
    in_place = wanted and same_elements(source, into[call.rank][0])
    mine = None if in_place else apart([source], [value.target])
    yield from call.open((("layout", layout), *terms, ("root", root)))

    transport = yield from call.transport(form.device)
    if root is None:
        yield from transport.allgather(mine, into)
    else:
        recvs = {r: parts for r, parts in enumerate(into) if r != call.rank or mine}
        yield from transport.exchange({root: mine} if mine else {}, recvs)
    return value.result() if wanted else None


def redistribute(call: Call, x: Any, src: Any, dst: Any, out: Any) -> Steps[Any]:
    check_layout(call, src, "src")
    check_layout(call, dst, "dst")
    plan = redistribution(src, dst, call.rank)
    value = Value(call.name, x, out)
    form, terms = _block(call, value, src.local_shape(call.rank))
    room = value.room(form._replace(shape=form.shape + dst.local_shape(call.rank)))
    (source,) = apart([value.source()], [value.target])
    yield from call.open((("src", src), ("dst", dst), *terms))

    transport = yield from call.transport(form.device)
    sends, recvs = _views(source, plan.sends), _views(room, plan.recvs)
    yield from transport.exchange(sends, recvs)
    if source is x and (out is None or room is out):
        _remember(call, (src, dst), x, out, room, sends, recvs)
    return value.result()


def exchange_halo(call: Call, x: Any, layout: Any, width: Any, periodic: Any) -> Steps[Any]:
    check_layout(call, layout, "layout")
    width = _per_axis(call, "width", width, layout, operator.index, "an integer")
    periodic = _per_axis(call, "periodic", periodic, layout, _flag, "True or False")
    plan = halo(layout, call.rank, width, periodic)
    value = Value.in_place(call.name, x)
    padded = tuple(n + 2 * w for n, w in zip(layout.local_shape(call.rank), width, strict=True))
    form, terms = _block(call, value, padded, f"this rank's block with a halo of {width}")
    array = value.work()
    yield from call.open((("layout", layout), ("width", width), ("periodic", periodic), *terms))

    transport = yield from call.transport(form.device)
    sends, recvs = _views(array, plan.sends), _views(array, plan.recvs)
    yield from transport.exchange(sends, recvs)
    if array is x:
        options = layout, call.arguments["width"], call.arguments["periodic"]
        _remember(call, options, x, None, x, sends, recvs)
    elif array is not value.x:
        for boxes in plan.recvs.values():
            for box in boxes:
                value.x[(..., *box)] = array[(..., *box)]
    return x


def check_layout(call: Call, layout: Any, name: str) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"{call.name}: {name} must be a Layout, not {layout!r:.80}")
    if layout.size != call.size:
        raise ValueError(
            f"{call.name}: {name} is {layout!r}, for {layout.size} ranks, but the communicator "
            f"has {call.size}"
        )


def leading_shape(call: Call, x: Array, shape: tuple[int, ...], what: str) -> tuple[int, ...]:
    """The axes of ``x`` before those that must have this shape."""
    extra = x.ndim - len(shape)
    if extra < 0 or x.shape[extra:] != shape:
        raise ValueError(
            f"{call.name}: x has shape {x.shape}, but {what} has shape {shape}; x must end in that"
        )
    return tuple(x.shape[:extra])


def _block(
    call: Call, value: Value, shape: tuple[int, ...], what: str = "this rank's block"
) -> tuple[Form, Terms]:
    """The form of one cell of a block, and the terms on it."""
    leading = leading_shape(call, value.x, shape, what)
    _, dtype, device, _ = value.form()
    call.nbytes = value.x.nbytes
    terms = ("leading axes", leading), ("dtype", dtype), ("device", device)
    return Form(leading, dtype, device), terms


def _remember(
    call: Call,
    options: tuple[Any, ...],
    x: Array,
    out: Any,
    room: Array,
    sends: Parts,
    recvs: Parts,
) -> None:
    """Lets the lane repeat a blocking call that used the caller's own host arrays."""
    if call.context.routes is not None and call.place is None and not call.on_device:
        digest = digest_of(call.name, call.terms)
        call.context.routes.remember(options, x, out, room, digest, sends, recvs)


def _views(array: Array, transfers: Transfers) -> Parts:
    return {peer: [array[(..., *box)] for box in boxes] for peer, boxes in transfers.items()}


def _per_axis(
    call: Call, name: str, given: Any, layout: Layout, check: Callable[[Any], Any], kind: str
) -> tuple[Any, ...]:
    try:
        if np.iterable(given):
            return tuple(map(check, given))
        return (check(given),) * len(layout.shape)
    except TypeError:
        raise TypeError(
            f"{call.name}: {name} must be {kind}, or one for each axis, not {given!r}"
        ) from None


def _flag(value: Any) -> bool:
    return bool(value if isinstance(value, np.bool_) else operator.index(value))
