"""Point-to-point calls. Device arrays travel through host memory."""

import contextlib
import operator
import pickle
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpicoll._base import devices
from mpicoll._base.arrays import as_array
from mpicoll._base.wildcard import ANY
from mpicoll._plan import objects, results
from mpicoll._plan.data import Data
from mpicoll._plan.plan import Plan
from mpicoll._plan.values import Values, check_outputs
from mpicoll.strided import _gpu, _staging


class Message(NamedTuple):
    """What ``probe`` tells of a message that has arrived."""

    source: int
    tag: int


def send(plan: Plan, x: Any, dest: Any, tag: Any) -> None:
    if _has_dest(plan, dest, tag):
        data = _outgoing(plan, x)
        with plan.round():
            plan.post(data, pickled=False)


def recv(plan: Plan, source: Any, tag: Any, out: Any, timeout: Any) -> None:
    if _has_source(plan, source, tag):
        room = _room(plan, out)
        with plan.round():
            _take(plan, room)


def sendrecv(plan: Plan, x: Any, dest: Any, source: Any, tag: Any, out: Any) -> None:
    sends, receives = _has_dest(plan, dest, tag), _has_source(plan, source, tag)
    data = _outgoing(plan, x) if sends else None
    room = _room(plan, out) if receives else None
    if data and room:
        plan.detach(data, room)
    with plan.round():
        if data:
            plan.post(data, pickled=False)
        if receives:
            _take(plan, room)


def send_object(plan: Plan, obj: Any, dest: Any, tag: Any) -> None:
    sends, data = _has_dest(plan, dest, tag), objects.pickled(plan)
    if sends:
        with plan.round():
            plan.post(data, pickled=True)


def recv_object(plan: Plan, source: Any, tag: Any, timeout: Any) -> None:
    if _has_source(plan, source, tag):
        with plan.round():
            plan.result = results.of_bytes(plan.take(None, pickled=True), pickle.loads)


def send_bytes(plan: Plan, obj: Any, dest: Any, tag: Any) -> None:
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


def _outgoing(plan: Plan, x: Any) -> Data:
    values = Values.read(plan.name, "x", x)
    form = values.form()
    data = plan.made(_fetch, ["x"], form) if values[0].device else plan.input(values)
    plan.fit_as(data, form.on_host())  # An `out` may be on either side.
    return data


def _room(plan: Plan, out: Any) -> Data | None:
    """``out``, if a message can go straight there. A bad one is refused once one has arrived."""
    if out is None:
        plan.may_meet_device()
        return None
    with contextlib.suppress(Exception):
        outs = Values.read(plan.name, "out", out, written=True)
        if not outs[0].device:
            return plan.input(outs, written=True)
        plan.capture_device("out")
    return None


def _take(plan: Plan, room: Data | None) -> None:
    arrived = plan.take(room, pickled=False)
    plan.result = results.received(arrived, plan.argument("out"), partial(_deliver, plan.name))


def _fetch(x: Any) -> Any:
    return _staging.to_host(as_array(x, ""))


def _deliver(call: str, arrived: Any, device: bool, out: Any, kept: devices.Captured | None) -> Any:
    """Puts a message on the GPU, or says why ``out`` cannot take it."""
    array = np.asarray(arrived)
    if out is not None:
        outs = Values.read(call, "out", out, written=True)
        check_outputs(call, outs, outs.form()._replace(dtypes=(array.dtype,)), [array.shape])
    with kept.current() if kept else contextlib.nullcontext():
        into = _gpu.empty(array.shape, array.dtype) if out is None else outs[0].array
        _staging.to_device(into, array)
        if kept and kept.producers:
            devices.hand_back(devices.on_any_thread(kept.stream), kept.producers)
    return into if out is None else out


def _has_dest(plan: Plan, dest: Any, tag: Any) -> bool:
    if dest is not None:
        plan.rank_in(dest, "dest")
    _check_tag(plan, tag)
    return dest is not None


def _has_source(plan: Plan, source: Any, tag: Any) -> bool:
    if source is not None and source is not ANY:
        plan.rank_in(source, "source")
    if tag is not ANY:
        _check_tag(plan, tag)
    return source is not None


def _check_tag(plan: Plan, tag: Any) -> None:
    try:
        number = operator.index(tag)
    except TypeError:
        raise TypeError(f"{plan.name}: tag must be an integer, not {tag!r}") from None
    if not 0 <= number < 2**63:
        raise ValueError(f"{plan.name}: tag is {number}, but must be from 0 to 2**63 - 1")
