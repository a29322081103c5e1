"""Handles of calls that have been started and may not have finished."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from mpicoll._launch.settings import checked_timeout
from mpicoll._runtime.pacing import pause


class Handle(ABC):
    """A call in progress. It keeps its arrays alive; leave them alone until it is done."""

    __module__ = "mpicoll"

    @abstractmethod
    def done(self) -> bool:
        """Whether the call has finished or failed, so that ``wait`` would not block."""

    @abstractmethod
    def wait(self, timeout: float | None = None) -> Any:
        """The call's result, or its error.

        Raises ``TimeoutError`` after ``timeout`` seconds; the call goes on and can be waited for
        again.
        """

    def _awaited(self) -> bool:
        """``done``, asked by a loop that does nothing but wait."""
        return self.done()


def wait_any(handles: Iterable[Handle], timeout: float | None = None) -> int:
    """The index of a handle that is done. Its ``wait`` gives the result."""
    handles = _checked(handles, "wait_any")
    if not handles:
        raise ValueError("wait_any: handles is empty, so none can finish")
    limit = seconds(timeout, "wait_any")
    began = time.monotonic()
    while True:
        for index, handle in enumerate(handles):
            if handle._awaited():
                return index
        waited = time.monotonic() - began
        if waited >= limit:
            raise TimeoutError(f"wait_any: none of {len(handles)} calls finished in {limit:g} s")
        pause(waited)


def wait_all(handles: Iterable[Handle], timeout: float | None = None) -> list[Any]:
    """Every handle's result. If some fail, the first error is raised once all are done."""
    handles = _checked(handles, "wait_all")
    deadline = time.monotonic() + seconds(timeout, "wait_all")
    results, errors = [], []
    for handle in handles:
        left = None if timeout is None else max(deadline - time.monotonic(), 0)
        try:
            results.append(handle.wait(left))
        except Exception as error:
            if not handle.done():
                raise
            errors.append(error)
    if errors:
        raise errors[0]
    return results


def seconds(timeout: Any, call: str) -> float:
    """How long to wait: zero only polls, and None has no end."""
    limit = checked_timeout(timeout, call)
    return math.inf if limit is None else limit


def _checked(handles: Iterable[Handle], call: str) -> list[Handle]:
    handles = list(handles)
    for index, handle in enumerate(handles):
        if not isinstance(handle, Handle):
            raise TypeError(f"{call}: item {index} is {handle!r:.80}, not a Handle")
    return handles
