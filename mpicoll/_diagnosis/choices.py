"""Gathers the calls of one wait, which the end of any one of them ends, for the table of waits."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from mpicoll._core import engine
from mpicoll._diagnosis.wait_graph import Holdup, Need

if TYPE_CHECKING:
    from mpicoll._diagnosis.channel import Group
    from mpicoll._diagnosis.deadlocks import Wait

_MOST_SHOWN = 3
_PERIOD = 0.02  # Seconds.


class Awaited(NamedTuple):
    """A call that is not complete."""

    group: Group
    first: int  # The group's first rank on this node.
    need: Need | None
    name: str
    spelled: str
    moves: int
    deadline: float
    holdup: Holdup | None = None


class Choice:
    def __init__(self, count: int) -> None:
        self._count, self._began = count, time.monotonic()
        self._calls: dict[int, Awaited] = {}
        self._wait: Wait | None = None
        self._looked = self._began

    def is_due(self) -> bool:
        """For a caller that polls too often to offer a call each time."""
        return time.monotonic() - self._looked > _PERIOD

    def offer(self, call: object, awaited: Awaited) -> None:
        """Follows each poll in vain. Once all calls have come, it may raise ``DeadlockError``."""
        self._calls[id(call)] = awaited
        if len(self._calls) < self._count:
            return
        from mpicoll._diagnosis.deadlocks import Wait  # It needs MPI, which this may come before.

        calls, self._calls, self._looked = list(self._calls.values()), {}, time.monotonic()
        wait = self._wait = self._wait or Wait(awaited.group.channel, self._began)
        needs = [each.need if each.group.channel is wait.channel else None for each in calls]
        wait.holdups = {
            (need.key, need.number): each.holdup
            for each, need in zip(calls, needs, strict=True)
            if need and each.holdup
        }
        shown = [each.spelled for each in calls[:_MOST_SHOWN]]
        wait.call = " or ".join(shown + ["..."] * (len(calls) > _MOST_SHOWN))
        wait.name, wait.deadline = awaited.name, min(each.deadline for each in calls)
        moves = sum(each.moves for each in calls)
        wait.look(awaited.group, list(dict.fromkeys(needs)), True, moves, awaited.first)

    def end(self) -> None:
        if self._wait:
            self._wait.end()


class _Thread(threading.local):
    serial = 0
    in_engine: Choice
    in_python: Choice | None = None


_thread = _Thread()


def current() -> Choice | None:
    """The wait that the calling thread is in, unless that has an end of its own."""
    serial, count = engine.blocked()
    if not count:
        return _thread.in_python
    if _thread.serial != serial:
        _thread.serial, _thread.in_engine = serial, Choice(count)
    return _thread.in_engine


def leave(choice: Choice) -> None:
    """The thread has returned from the engine."""
    if choice is not _thread.in_python:
        choice.end()


@contextlib.contextmanager
def among(count: int) -> Iterator[None]:
    """The block polls so many calls, and only the end of one of them ends it."""
    outer, _thread.in_python = _thread.in_python, Choice(count)
    try:
        yield
    finally:
        _thread.in_python.end()
        _thread.in_python = outer
