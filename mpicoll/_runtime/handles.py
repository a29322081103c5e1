"""Handles of calls that have been started and may not have finished."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from mpicoll._base.pacing import pause
from mpicoll._core import engine
from mpicoll._diagnosis import choices
from mpicoll._launch.settings import seconds as seconds

if TYPE_CHECKING:
    import typing_extensions

    _T = typing_extensions.TypeVar("_T", covariant=True, default=Any)
else:
    _T = TypeVar("_T", covariant=True)


class Handle(ABC, Generic[_T]):
    """A call in progress. It keeps its arrays alive; leave them alone until it is done."""

    __module__ = "mpicoll"

    @abstractmethod
    def done(self) -> bool:
        """Whether the call has finished or failed, so that ``wait`` would not block."""

    @abstractmethod
    def wait(self, timeout: float | None = None) -> _T:
        """The call's result, or its error.

        Raises ``TimeoutError`` after ``timeout`` seconds; the call goes on and can be waited for
        again.
        """


Handle.register(engine.Request)

_SLICE = 1e-4  # Seconds between looks at handles of other kinds.


def wait_any(handles: Iterable[Handle], timeout: float | None = None) -> int:
    """The index of a handle that is done. Its ``wait`` gives the result."""
    handles = _checked(handles, "wait_any")
    if not handles:
        raise ValueError("wait_any: handles is empty, so none can finish")
    limit = seconds(timeout, "wait_any")
    places = [index for index, handle in enumerate(handles) if isinstance(handle, engine.Request)]
    if len(places) == len(handles):
        done = engine.wait_any(handles, limit, False)
    else:
        with choices.among(len(handles)) if math.isinf(limit) else contextlib.nullcontext():
            done = _poll_any(handles, places, limit)
    if done < 0:
        raise TimeoutError(f"wait_any: none of {len(handles)} calls finished in {limit:g} s")
    return done


def _poll_any(handles: list[Handle], places: list[int], limit: float) -> int:
    """``places`` are those of the engine's handles. Gives -1 after ``limit`` seconds."""
    requests, began = [handles[index] for index in places], time.monotonic()
    others = sorted(set(range(len(handles))) - set(places))
    while (done := next((index for index in others if handles[index].done()), -1)) < 0:
        waited = time.monotonic() - began
        if not requests:
            pause(waited)
        elif (found := engine.wait_any(requests, min(max(limit - waited, 0), _SLICE), False)) >= 0:
            return places[found]
        if time.monotonic() - began >= limit:
            break
    return done


def wait_all(handles: Iterable[Handle[_T]], timeout: float | None = None) -> list[_T]:
    """Every handle's result. If some fail, the first error is raised once all are done."""
    if timeout is None and (found := engine.wait_all(handles)) is not None:
        return found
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


def _checked(handles: Iterable[Handle], call: str) -> list[Handle]:
    handles = list(handles)
    for index, handle in enumerate(handles):
        if not isinstance(handle, Handle):
            raise TypeError(f"{call}: item {index} is {handle!r:.80}, not a Handle")
    return handles
