"""The collectives that make and free communicators."""

import contextlib
import operator
import time
from collections.abc import Callable, Mapping
from typing import Any

from mpi4py import MPI

from mpicoll._core import entries
from mpicoll._core.entries import Entry
from mpicoll._mpi4py.comparison import Constructor
from mpicoll._mpi4py.wrapped import Wrapped, pass_through
from mpicoll._schedule.dtypes import digest

# With the parameters that are the same on all ranks.
_BLOCKING: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(("Dup", "Clone", "Dup_with_info", "Create", "Split", "Split_type"), ()),
    **dict.fromkeys(("Create_dist_graph", "Create_dist_graph_adjacent"), ()),
    "Create_cart": ("dims", "periods"),
    "Create_graph": ("index", "edges"),
    "Sub": ("remain_dims",),
    "Create_intercomm": ("local_leader",),
    **dict.fromkeys(("Spawn", "Spawn_multiple", "Accept", "Connect"), ("root",)),
}
# They are one call in MPI, or in some MPIs, and so they match.
_SAME_AS = {"Clone": "Dup", "Dup_with_info": "Dup", "Idup_with_info": "Idup"}
_FLAGS = ("periods", "remain_dims")


def handlers() -> dict[str, tuple[str, Callable[..., Any]]]:
    """For each method, the call that its ranks agree on, and its handler."""
    found: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_BLOCKING, _construct),
        **dict.fromkeys(("Idup", "Idup_with_info"), _start_duplicate),
        "Create_group": _create_among_some,
        **dict.fromkeys(("Free", "Disconnect"), _free),
        "Revoke": _revoke,
    }
    return {name: (_SAME_AS.get(name, name), handler) for name, handler in found.items()}


def _construct(entry: Entry, parent: Wrapped, comm: Any, /, *given: Any, **named: Any) -> Any:
    if not parent.state:
        parent.open()
    if not (state := parent.state):
        return entry.original(comm, *given, **named)
    arguments, shared = dict(zip(entry.names, given, strict=False), **named), _BLOCKING[entry.name]
    terms = tuple((name, _value(name, arguments)) for name in shared) if shared else ()
    entered, call = time.monotonic(), Constructor(entry.name, terms, arguments)
    kind = _SAME_AS.get(entry.name, entry.name)
    # After a call that raised here alone, the peers are waiting in MPI for it to be made again.
    (failed, number), parent.failed = parent.failed, (None, 0)
    if not failed or failed != (kind, terms, state.context.counts()[0]):
        number = entries.meet(parent.link, entry, digest(terms, 32) if terms else 0, call, None)
    met = time.monotonic()
    try:
        made = entry.original(comm, *given, **named)
    except Exception:
        parent.failed = (kind, terms, state.context.counts()[0]), number
        raise
    if state.recorder:
        parent.record(entry.name, number, 0, entered, met)
    parent.adopt(made, entry.name, arguments.get("color", ""))
    return made


def _start_duplicate(entry: Entry, parent: Wrapped, comm: Any, /, *given: Any, **named: Any) -> Any:
    made, request = entry.original(comm, *given, **named)
    entries.meet(parent.link, entry, 0, Constructor(entry.name, (), {}), request)
    parent.adopt_later(made, entry.name)
    return made, request


def _create_among_some(entry: Entry, parent: Wrapped, /, *given: Any, **named: Any) -> Any:
    """The other ranks of the parent take no part, so the ranks cannot agree there."""
    made = entry.original(*given, **named)
    parent.adopt(made, entry.name, "")
    return made


def _free(entry: Entry, wrapped: Wrapped, comm: Any, /, *given: Any, **named: Any) -> None:
    """The ranks do not meet, as they do not in MPI's libraries, and programs count on that."""
    if comm != MPI.COMM_WORLD and not (given or named):  # Which mpi4py refuses.
        wrapped.close(entry.name)
    entry.original(comm, *given, **named)


def _revoke(entry: Entry, wrapped: Wrapped, comm: Any, /, *given: Any, **named: Any) -> None:
    """Later calls must fail as MPI's do, so they are left to it."""
    entry.original(comm, *given, **named)
    wrapped.give_up(entry.name)
    pass_through(comm)


def _value(name: str, arguments: Mapping[str, Any]) -> Any:
    """In one spelling, or None if mpi4py will refuse it."""
    value: Any = arguments.get(name, 0)
    with contextlib.suppress(TypeError, ValueError):
        if name == "periods" and not hasattr(value, "__len__"):
            value = [value] * len(arguments.get("dims", ()))
        if not hasattr(value, "__len__"):
            return operator.index(value)
        numbers = tuple(map(bool if name in _FLAGS else operator.index, value))
        # mpi4py takes the index of a graph with or without a leading zero.
        return numbers[1:] if name == "index" and numbers[:1] == (0,) else numbers
    return None
