"""Point-to-point calls. Device arrays travel through host memory."""

import contextlib
import numbers
import operator
from functools import partial
from typing import Any, NamedTuple

from mpicoll._base import devices, labels
from mpicoll._base.wildcard import ANY
from mpicoll._calls import fetching, objects, pickles
from mpicoll._schedule import results
from mpicoll._schedule.data import Data
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.values import (
    Values,
    as_kind,
    check_outputs,
    check_unit,
    decode_form,
    outputs_with_keys,
)
from mpicoll.strided import _gpu, _staging


class Message(NamedTuple):
    """What ``probe`` tells of a message that has arrived."""

    source: int
    tag: int


def send(plan: Plan, x: Any, dest: Any, tag: Any) -> None:
    if _has_dest(plan, dest, tag):
        data, progress = _outgoing(plan, x)
        with plan.round():
            plan.post(data, pickled=False, progress=progress)


def recv(plan: Plan, source: Any, tag: Any, out: Any) -> None:
    if _has_source(plan, source, tag):
        room = _room(plan, out)
        with plan.round():
            _take(plan, room)


def sendrecv(plan: Plan, x: Any, dest: Any, source: Any, tag: Any, out: Any) -> None:
    sends, receives = _has_dest(plan, dest, tag), _has_source(plan, source, tag)
    data, progress = _outgoing(plan, x) if sends else (None, None)
    room = _room(plan, out) if receives else None
    if data and room:
        plan.detach(data, room)
    with plan.round():
        if data:
            plan.post(data, pickled=False, progress=progress)
        if receives:
            _take(plan, room)


def send_object(plan: Plan, dest: Any, tag: Any) -> None:
    sends, data = _has_dest(plan, dest, tag), objects.pickled(plan)
    if sends:
        with plan.round():
            plan.post(data, pickled=True)


def recv_object(plan: Plan, source: Any, tag: Any) -> None:
    if _has_source(plan, source, tag):
        with plan.round():
            plan.result = results.of_bytes(plan.take(None, pickled=True), pickles.loads)


def send_bytes(plan: Plan, dest: Any, tag: Any) -> None:
    data = plan.made(bytes, ["obj"], objects.BYTES)
    with plan.round():
        plan.post(data, pickled=True)


def recv_bytes(plan: Plan, source: Any, tag: Any) -> None:
    with plan.round():
        plan.result = results.with_source(results.of_bytes(plan.take(None, pickled=True), bytes))


def probe(plan: Plan, source: Any, tag: Any) -> None:
    if _has_source(plan, source, tag):
        with plan.round():
            plan.look()
        plan.result = results.of_match(Message)


def _outgoing(plan: Plan, x: Any) -> tuple[Data, Data | None]:
    values = Values.read(plan.name, "x", x, dicts=True)
    form = values.form()._replace(labels=values.labels())
    if any(form.devices):
        data = plan.made(fetching.begin, ["x"], form)
        progress = plan.made(fetching.progress, [], fetching.PROGRESS, counted=False)
    else:
        data, progress = plan.input(values), None
        plan.forms[data.operand] = form
    plan.fit_as(data, form.on_host())  # An `out` may be on either side.
    return data, progress


def _room(plan: Plan, out: Any) -> Data | None:
    """``out``, if a message can go straight there. A bad one is refused once one has arrived."""
    if out is None:
        plan.may_meet_device()
        return None
    with contextlib.suppress(Exception):
        outs = Values.read(plan.name, "out", out, dicts=True, written=True)
        if not any(value.device for value in outs):
            room = plan.input(outs, written=True)
            plan.fit_as(room, outs.form()._replace(labels=outs.labels()))
            return room
        plan.capture_device("out")
    return None


def _take(plan: Plan, room: Data | None) -> None:
    arrived = plan.take(room, pickled=False)
    plan.result = results.received(arrived, plan.argument("out"), partial(_deliver, plan.name))


def _deliver(call: str, arrived: Any, code: bytes, out: Any, kept: devices.Captured | None) -> Any:
    """Puts a message on the GPU or in an ``out`` that was not its like, or says why it cannot."""
    form, values = decode_form(code), Values.read(call, "x", arrived, dicts=True)
    if out is not None:
        outs = outputs_with_keys(call, out, form.keys)
        fitting = form._replace(devices=outs.form().devices)
        check_outputs(call, outs, fitting, [value.array.shape for value in values])
        for target, unit in zip(outs, form.units, strict=False):
            check_unit(call, target, unit)
        for target, theirs in zip(outs, form.labels, strict=False):
            if labels.conflict(labels.digests(target.axes), theirs):
                raise ValueError(
                    f"{call}: {target.label('out')} is labelled {labels.spell(target.axes)}, but "
                    "the message has other labels. To match by position, pass a plain array."
                )
    with kept.current() if kept else contextlib.nullcontext():
        if out is None:
            return values.replaced(
                lambda i, v: _on_gpu(v.array) if form.devices[i] else as_kind(v.array, v.kind)
            )
        for target, value in zip(outs, values, strict=True):
            if target.device:
                _staging.to_device(target.array, value.array)
            else:
                target.array[...] = value.array
    return out


def _on_gpu(array: Any) -> Any:
    _staging.to_device(into := _gpu.empty(array.shape, array.dtype), array)
    return into


def _has_dest(plan: Plan, dest: Any, tag: Any) -> bool:
    if dest is not None:
        _refuse_negative(plan, "dest", dest, "For no rank, pass None, and not MPI.PROC_NULL.")
        plan.rank_in(dest, "dest")
    _check_tag(plan, tag, "")
    return dest is not None


def _has_source(plan: Plan, source: Any, tag: Any) -> bool:
    if source is not None and source is not ANY:
        meanings = "For no rank pass None, and for any rank mpicoll.ANY, and not MPI's constants."
        _refuse_negative(plan, "source", source, meanings)
        plan.rank_in(source, "source")
    if tag is not ANY:
        _check_tag(plan, tag, ". For any tag, pass mpicoll.ANY, and not MPI.ANY_TAG.")
    return source is not None


def _refuse_negative(plan: Plan, name: str, peer: Any, advice: str) -> None:
    """MPI's constants are -1 and -2, in an order that differs among MPIs, and so is `rank - 1`."""
    if isinstance(peer, numbers.Integral) and int(peer) < 0:
        raise ValueError(
            f"{plan.name}: {name} is {peer}, but the ranks are 0 to {plan.size - 1}. {advice}"
        )


def _check_tag(plan: Plan, tag: Any, advice: str) -> None:
    try:
        number = operator.index(tag)
    except TypeError:
        raise TypeError(f"{plan.name}: tag must be an integer, not {tag!r}") from None
    if not 0 <= number < 2**63:
        raise ValueError(f"{plan.name}: tag is {number}, but must be from 0 to 2**63 - 1{advice}")
