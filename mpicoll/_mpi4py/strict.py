"""The checks of ``mpicoll run --strict``, which find errors in messages that MPI lets pass.

Its handlers stand in front of the usual entries. They are slow: every message is checksummed, and
is described to its receiver on the control channel.
"""

import bisect
import collections
import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from mpicoll._base import locations
from mpicoll._core import entries
from mpicoll._core.entries import Entry
from mpicoll._diagnosis import reports
from mpicoll._diagnosis.channel import Channel, handler
from mpicoll._launch import hooks
from mpicoll._mpi4py import datatypes
from mpicoll._mpi4py.family import State
from mpicoll.errors import Error, MismatchError

_SYNCHRONOUS = {"Send": "Ssend", "send": "ssend", "Isend": "Issend", "isend": "issend"}
_MESSAGES = (
    *_SYNCHRONOUS,
    *_SYNCHRONOUS.values(),
    *("Bsend", "Ibsend", "ibsend", "Rsend", "Irsend", "Recv", "Irecv", "irecv", "Sendrecv"),
)
_ENDS = [f"{verb}{n}" for verb in ("Wait", "Test") for n in ("", "all", "any", "some")]
_ENDS += [*map(str.lower, _ENDS), "Free", "free", "Cancel", "cancel", "Get_status", "get_status"]
_MOST_DESCRIBED, _MOST_SHOWN = 1024, 5


class _Buffer(NamedTuple):
    memory: Any
    nbytes: int
    element: int
    data: NDArray[np.uint8] | None  # If it is one stretch of a NumPy array.

    def bounds(self) -> tuple[int, int]:
        return (0, 0) if self.data is None else np.lib.array_utils.byte_bounds(self.data)

    def checksum(self, nbytes: int) -> int | None:
        return None if self.data is None else zlib.crc32(self.data[:nbytes].data)


class _Sent(NamedTuple):
    """What a sender tells of a message."""

    source: int
    tag: int
    nbytes: int
    element: int
    checksum: int | None
    shown: str
    place: str


@dataclass
class _Call:
    name: str
    place: locations.Place
    state: State | None
    sent: _Buffer | None = None
    checksum: int | None = None
    room: _Buffer | None = None
    source: int = MPI.ANY_SOURCE
    tag: int = MPI.ANY_TAG

    def __str__(self) -> str:
        return f"{self.name} at {self.place}"


_pending: dict[int, _Call] = {}  # By the request's handle.
_receiving: list[tuple[int, int, str]] = []  # The addresses that pending receives fill, in order.
_described: dict[int, list[_Sent] | None] = collections.defaultdict(list)  # By communicator.


def handlers(started_collectives: list[str]) -> dict[str, Callable[..., Any]]:
    """A name with a dot is that of a request's method."""
    return {
        **dict.fromkeys(_MESSAGES, _message),
        **dict.fromkeys(started_collectives, _started_collective),
        **{f".{name}": _end for name in _ENDS},
    }


def report_unfinished() -> None:
    """At the end of the program. An ``irecv`` that is still listening has lost no data."""
    if hooks.failing() or hooks.exit_status or hasattr(sys, "last_value"):
        return
    lost = [
        str(call)
        for handle, call in _pending.items()
        if call.name != "irecv" or MPI.Request.fromhandle(handle).Get_status()
    ]
    if not lost:
        return
    shown = "".join(f"  {call}\n" for call in list(dict.fromkeys(lost))[:_MOST_SHOWN])
    reports.say(
        f"mpicoll.Error: rank {MPI.COMM_WORLD.Get_rank()} ends with requests that it has never "
        f"completed\n{shown}Every request needs a Wait, a Test that succeeds, or a Free."
    )
    hooks.fail()


def _message(entry: Entry, comm: Any, /, *given: Any, **named: Any) -> Any:
    inner: Any = entry.original
    wrapped = entries.owner(comm)
    if not (wrapped and wrapped.family.settings.strict):
        return inner.checked(comm, *given, **named)
    arguments = dict(zip(entry.names, given, strict=False), **named)
    call = _Call(entry.name, locations.caller(), wrapped.state)
    if entry.name[0].isupper():
        _read_buffers(call, entry.names, arguments)
    if entry.name in _SYNCHRONOUS:
        inner = getattr(MPI.Comm, _SYNCHRONOUS[entry.name]).original
    result = inner.checked(comm, *given, **named)
    if isinstance(result, MPI.Request):
        _begin(result, call)
    else:
        _compare_with_sender(call)
    return result


def _started_collective(entry: Entry, comm: Any, /, *given: Any, **named: Any) -> Any:
    inner: Any = entry.original
    request = inner.checked(comm, *given, **named)
    if (wrapped := entries.owner(comm)) and wrapped.family.settings.strict:
        _begin(request, _Call(entry.name, locations.caller(), None))
    return request


def _end(entry: Entry, first: Any, /, *given: Any, **named: Any) -> Any:
    """Any method that may complete a request. ``first`` is the request, or its class."""
    listed: Any = [first] if not isinstance(first, type) else [*given, named.get("requests")][0]
    listed = listed if hasattr(listed, "__getitem__") else ()
    handles = [(each, each.handle) for each in listed if isinstance(each, MPI.Request)]
    name = entry.name.lower()
    try:
        result = getattr(entry.original, "checked", entry.original)(first, *given, **named)
    except BaseException:
        for handle in (handle for request, handle in handles if not request):
            _forget(handle)
        raise
    for request, handle in handles:
        if name in ("free", "cancel"):
            _forget(handle)
        elif (not request or (name == "get_status" and result)) and (call := _forget(handle)):
            _finish(call)
    return result


def _read_buffers(call: _Call, names: tuple[str, ...], given: Mapping[str, Any]) -> None:
    nobody, dest = MPI.PROC_NULL, given.get("dest", -1)
    if "source" in names and (source := given.get("source", MPI.ANY_SOURCE)) != nobody:
        call.room = _read(call, given.get("recvbuf", given.get("buf")))
        call.source, call.tag = source, given.get("recvtag", given.get("tag", MPI.ANY_TAG))
    if "dest" in names and dest != nobody:
        call.sent = _read(call, given.get("sendbuf", given.get("buf")))
    if sent := call.sent:
        call.checksum, state = sent.checksum(sent.nbytes), call.state
        if state and dest in range(state.size):
            tag, shown = given.get("sendtag", given.get("tag", 0)), datatypes.spell(*sent[1:3])
            told = _Sent(state.rank, tag, *sent[1:3], call.checksum, shown, str(call))
            state.group.tell([dest], "sent", state.name, told)


def _read(call: _Call, specification: Any) -> _Buffer | None:
    """None if mpi4py will refuse it."""
    if not (found := entries.read_buffer(specification)):
        return None
    buffer, excess = _Buffer(*found[:4]), found[4]
    whole = buffer.memory
    while isinstance(whole, np.ndarray) and isinstance(whole.base, np.ndarray):
        whole = whole.base  # A slice may stand for the address at which the data starts.
    if whole is not buffer.memory:
        bounds = np.lib.array_utils.byte_bounds
        excess -= bounds(whole)[1] - bounds(buffer.memory)[1]
    if excess > 0:
        raise Error(
            f"{call.name}: its count reaches {excess:,} bytes past the end of the buffer. It asks "
            f"for {datatypes.spell(buffer.nbytes, buffer.element)}."
        )
    start, end = buffer.bounds()
    before = bisect.bisect_left(_receiving, (end,)) - 1
    if start < end and before >= 0 and _receiving[before][1] > start:
        raise Error(
            f"{call.name}: its buffer overlaps that of the {_receiving[before][2]}, which is still "
            "pending. Wait for that first, or use another buffer."
        )
    return buffer


def _begin(request: MPI.Request, call: _Call) -> None:
    _forget(request.handle)
    _pending[request.handle] = call
    if call.room and call.room.nbytes and call.room.data is not None:
        bisect.insort(_receiving, (*call.room.bounds(), str(call)))


def _forget(handle: int) -> _Call | None:
    call = _pending.pop(handle, None)
    if call and call.room and call.room.nbytes and call.room.data is not None:
        del _receiving[bisect.bisect_left(_receiving, call.room.bounds())]
    return call


def _finish(call: _Call) -> None:
    if call.sent and call.sent.checksum(call.sent.nbytes) != call.checksum:
        raise Error(
            f"the buffer of the {call} was changed while its request was pending, so the message "
            "may have either values. Change it only after the wait, or send a copy."
        )
    _compare_with_sender(call)


def _compare_with_sender(call: _Call) -> None:
    """Compiled code describes no messages, so a description counts only if it has this data."""
    state, room = call.state, call.room
    if not (state and room):
        return
    with state.group.channel.lock:
        state.group.channel.serve()
        described, wrong = _described[state.name] or [], None
        for index, sent in enumerate(described):
            is_wanted = call.source in (sent.source, MPI.ANY_SOURCE) and sent.nbytes <= room.nbytes
            if not (is_wanted and call.tag in (sent.tag, MPI.ANY_TAG)):
                continue
            checksums = {sent.checksum, room.checksum(sent.nbytes)}
            if len(checksums - {None}) > 1:
                continue
            if len({sent.element, room.element} - {0}) <= 1:
                del described[index]
                return
            wrong = wrong or (sent if None not in checksums else None)
        if wrong:
            described.remove(wrong)
            raise MismatchError(
                f"ranks disagree in a message with tag {wrong.tag}: datatype\n"
                f"  rank  {wrong.source}  sends {wrong.shown}  {wrong.place}\n"
                f"  rank  {state.rank}  has room for {datatypes.spell(*room[1:3])}  {call}\n"
                "MPI does not convert a message. Use one dtype at both ends."
            )


@handler
def _on_sent(channel: Channel, sender: int, name: int, sent: _Sent) -> None:
    if (described := _described[name]) is not None:
        described.append(sent)
        if len(described) > _MOST_DESCRIBED:  # Its messages are taken in ways that are not seen.
            _described[name] = None
