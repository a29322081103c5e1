"""Point-to-point calls. Device arrays travel through host memory."""

import contextlib
import operator
import time
from typing import Any, NamedTuple

import numpy as np

from mpicoll._base import arrays as _arrays
from mpicoll._base.arrays import Array, on_device
from mpicoll._base.wildcard import ANY, Wildcard
from mpicoll._collectives import objects
from mpicoll._collectives.call import Call, Settled, pairwise
from mpicoll._collectives.values import Form, Value, apart, convert
from mpicoll._runtime.handles import seconds
from mpicoll._transport.steps import Steps, together

_ENCLOSED = 3 << 10  # Bytes that travel in the envelope, which every MPI then sends eagerly.


class Message(NamedTuple):
    """What ``probe`` tells of a message that has arrived."""

    source: int
    tag: int


@pairwise
def send(call: Call, x: Any, dest: Any, tag: Any) -> Steps[None]:
    dest, tag = _peer(call, dest, "dest"), _tag(call, tag)
    value = None if dest is None else Value(call.name, x, None)
    sending = value and _send(call, _on_host(value), value.form(), dest, tag, False)
    yield from call.begin()
    yield from sending or ()


@pairwise
def recv(call: Call, source: Any, tag: Any, out: Any, timeout: Any) -> Steps[Any]:
    source, tag = _source(call, source), tag if tag is ANY else _tag(call, tag)
    call.limit(timeout)
    yield from call.begin()
    return None if source is None else (yield from _receive(call, source, tag, out, False))


@pairwise
def sendrecv(call: Call, x: Any, dest: Any, source: Any, tag: Any, out: Any) -> Steps[Any]:
    dest, source, tag = _peer(call, dest, "dest"), _source(call, source), _tag(call, tag)
    outcome: list[Any] = [None]

    def receiving() -> "Steps[None]":
        try:
            outcome[0] = yield from _receive(call, source, tag, out, False)
        except Settled as refused:  # The send still has to finish.
            outcome[0] = refused

    halves = [] if source is None else [receiving()]
    if dest is not None:
        value = Value(call.name, x, None)
        array = _on_host(value)
        if out is not None:
            with contextlib.suppress(Exception):  # The receiving half reports a bad `out`.
                (array,) = apart([array], [_arrays.as_array(out, call.name)])
        halves.insert(0, _send(call, array, value.form(), dest, tag, False))
    yield from call.begin()
    yield from together(*halves)
    if isinstance(outcome[0], Settled):
        raise outcome[0]
    return outcome[0]


@pairwise
def send_object(call: Call, _obj: Any, dest: Any, tag: Any) -> Steps[None]:
    dest, tag = _peer(call, dest, "dest"), _tag(call, tag)
    data = objects.pickled(call, _obj)
    yield from call.begin()
    if dest is not None:
        yield from _send(call, data, Form(data.shape, data.dtype, False), dest, tag, True)


@pairwise
def recv_object(call: Call, source: Any, tag: Any, timeout: Any) -> Steps[Any]:
    source, tag = _source(call, source), tag if tag is ANY else _tag(call, tag)
    call.limit(timeout)
    yield from call.begin()
    if source is None:
        return None
    return objects.unpickled((yield from _receive(call, source, tag, None, True)))


@pairwise
def probe(call: Call, source: Any, tag: Any, timeout: Any) -> Steps[Message | None]:
    source, tag = _source(call, source), tag if tag is ANY else _tag(call, tag)
    deadline = time.monotonic() + seconds(timeout, call.name)
    if timeout is not None:
        call.timeout = None
    yield from call.begin()
    if source is None:
        return None
    mailbox = call.context.mailbox
    # With an end of its own, the wait is not in vain even if the peer has left.
    waiting = mailbox.waiting_for(source)
    waiting = waiting if timeout is None else waiting._replace(peers=())
    while (envelope := mailbox.peek(source, tag)) is None:
        if time.monotonic() >= deadline:
            return None
        yield waiting
    return Message(envelope.source, envelope.tag)


def _send(call: Call, array: Array, form: Form, dest: int, tag: int, pickled: bool) -> Steps[None]:
    mailbox, about = call.context.mailbox, (form.flat(), pickled)
    call.nbytes += array.nbytes
    if array.nbytes <= _ENCLOSED:
        yield from mailbox.post(dest, tag, about, array.tobytes())
    else:
        data_tag = mailbox.data_tag()
        data = mailbox.wire.transfer([(dest, [array])], [], data_tag, matched=False)
        yield from together(mailbox.post(dest, tag, about, data_tag), data)


def _receive(
    call: Call, source: int | Wildcard, tag: int | Wildcard, out: Any, pickled: bool
) -> Steps[Any]:
    mailbox = call.context.mailbox
    envelope = yield from mailbox.claim(source, tag)
    call.met = time.monotonic()
    flat, is_pickle = envelope.about
    if is_pickle != pickled:
        mailbox.put_back(envelope)
        sent, wanted = ("an object", "recv_object") if is_pickle else ("an array", "recv")
        raise Settled(
            TypeError(
                f"{call.name}: the message from rank {envelope.source} with tag {envelope.tag} is "
                f"{sent}. It is still there, for {wanted}."
            )
        )
    form, refusal = Form.of(flat), None
    call.nbytes += form.nbytes
    on_host = form._replace(device=False)
    try:
        value = Value.without_input(call.name, out)
        if form.device if out is None else on_device(value.target):
            yield from call.use_device()
        room = value.room(form if out is None else form._replace(device=on_device(value.target)))
    except Exception as error:
        refusal, room = error, on_host.empty()
    landing = on_host.empty() if on_device(room) else room

    if isinstance(envelope.data, int):
        yield from mailbox.wire.transfer([], [(envelope.source, [landing])], envelope.data)
    elif form.nbytes:
        landing[...] = np.ndarray(form.shape, form.dtype, envelope.data)
    if refusal is not None:
        raise Settled(refusal)
    if landing is not room:
        convert(room, _arrays.cupy().asarray(landing))
    return value.result(form.kind)


def _on_host(value: Value) -> Array:
    return value.x.get() if on_device(value.x) else value.source()


def _peer(call: Call, rank: Any, name: str) -> Any:
    return None if rank is None else call.rank_in(rank, name)


def _source(call: Call, rank: Any) -> Any:
    return rank if rank is ANY else _peer(call, rank, "source")


def _tag(call: Call, tag: Any) -> int:
    try:
        number = operator.index(tag)
    except TypeError:
        raise TypeError(f"{call.name}: tag must be an integer, not {tag!r}") from None
    if not 0 <= number < 2**63:
        raise ValueError(f"{call.name}: tag is {number}, but must be from 0 to 2**63 - 1")
    return number
