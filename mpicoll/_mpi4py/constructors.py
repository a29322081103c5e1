"""The collectives that make and free communicators."""

import contextlib
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from mpi4py import MPI

from mpicoll._core import engine, entries
from mpicoll._mpi4py import plans
from mpicoll._mpi4py.comparison import Constructor
from mpicoll._mpi4py.wrapped import Wrapped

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


def handlers() -> dict[str, Callable[..., Any]]:
    def check(name: str) -> engine.Method:
        return plans.method(_SAME_AS.get(name, name), plans.check)

    return {
        **{name: partial(_construct, check(name)) for name in _BLOCKING},
        **{name: partial(_start_duplicate, check(name)) for name in ("Idup", "Idup_with_info")},
        "Create_group": _create_among_some,
        **dict.fromkeys(("Free", "Disconnect"), _free),
        "Revoke": _revoke,
    }


def _construct(
    check: engine.Method, parent: Wrapped, entry: entries.Entry, /, *given: Any, **named: Any
) -> Any:
    arguments = dict(zip(entry.names, given, strict=False)) | named
    terms = tuple((name, _value(name, arguments)) for name in _BLOCKING[entry.name])
    with parent.meeting(check, Constructor(entry.name, terms, arguments)):
        made = entry.original(parent.comm, *given, **named)
    parent.adopt(made, entry.name, arguments.get("color", ""))
    return made


def _start_duplicate(
    check: engine.Method, parent: Wrapped, entry: entries.Entry, /, *given: Any, **named: Any
) -> Any:
    made, request = entry.original(parent.comm, *given, **named)
    parent.start_meeting(check, Constructor(entry.name, (), {}), entry, request)
    parent.adopt_later(made, entry.name)
    return made, request


def _create_among_some(parent: Wrapped, entry: entries.Entry, /, *given: Any, **named: Any) -> Any:
    """The other ranks of the parent take no part, so the ranks cannot agree there."""
    made = entry.original(parent.comm, *given, **named)
    parent.adopt(made, entry.name, "")
    return made


def _free(wrapped: Wrapped, entry: entries.Entry, /, *given: Any, **named: Any) -> None:
    """The ranks do not meet, as they do not in MPI's libraries, and programs count on that."""
    if wrapped.comm != MPI.COMM_WORLD and not (given or named):  # Which mpi4py refuses.
        wrapped.close(entry.name)
    entry.original(wrapped.comm, *given, **named)


def _revoke(wrapped: Wrapped, entry: entries.Entry, /, *given: Any, **named: Any) -> None:
    """Later calls must fail as MPI's do, so they are left to it."""
    entry.original(wrapped.comm, *given, **named)
    wrapped.close(entry.name)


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
