"""A worker's call, and the requests with their replies of which it is made."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np

from mpicoll._base import clock
from mpicoll._base.arrays import Array, native
from mpicoll._diagnosis import choices
from mpicoll._runtime.handles import Handle, seconds
from mpicoll.params._tuning import INLINE_BYTES, LEAST_PIECE_COST


class Exchange:
    """Sends ``message``, and ``body`` if there is one. The reply goes to ``into`` or ``finish``."""

    # Set by the client.
    operation: Operation
    reply: Any
    sends: list[Any]

    body: tuple[Array, ...] = ()
    finish: Callable[[Array], None] | None = None

    def __init__(self, host: int, message: bytes, into: Array = None, nbytes: int = 0) -> None:
        self.host = host
        self.message = message
        self.into = into
        self.cost = nbytes if nbytes > LEAST_PIECE_COST else LEAST_PIECE_COST

    def carrying(self, *parts: Array) -> Exchange:
        """Adds a body of these arrays end to end, which must stay as they are."""
        if sum([part.nbytes for part in parts]) <= INLINE_BYTES:
            self.message += b"".join([_plain(part).tobytes() for part in parts])
        else:
            self.body = parts
        return self

    def packed_body(self) -> Array:
        """Several parts take a buffer, and so are packed only when their turn has come."""
        if len(self.body) == 1:
            return self.body[0]
        return np.concatenate([as_bytes(_plain(part)) for part in self.body])


# The exchanges, the result, and what is left to do once every reply is in.
Transfer: TypeAlias = tuple[list[Exchange], Any, Callable[[], None] | None]


class _Client(Protocol):
    meetings: int
    unseen: dict[Exception, None]

    def nudge(self) -> bool: ...
    def drive(self, operation: Operation, limit: float) -> bool: ...
    def offer(self, wait: choices.Choice, operation: Operation) -> None: ...


class Operation(Handle):
    """One call's exchanges. It is done when none remain."""

    def __init__(
        self, client: _Client, call: str, name: str | None, limit: float, transfer: Transfer
    ) -> None:
        self.client = client
        self.call = call
        self.name = name
        self.limit = limit
        self.meetings = client.meetings  # It comes after so many barriers and saves.
        self.deadline = clock.now() + limit
        exchanges, self.result, self.then = transfer
        self.remaining = len(exchanges)
        self.error: Exception | None = None

    def done(self) -> bool:
        if self.remaining:
            self.client.nudge()
            if (wait := choices.current()) and wait.is_due():
                self.client.offer(wait, self)
        return not self.remaining

    def wait(self, timeout: float | None = None) -> Any:
        limit = math.inf if timeout is None else seconds(timeout, "wait")
        if self.remaining and not self.client.drive(self, limit):
            raise TimeoutError(f"{self} has not finished in {limit:g} s; it goes on")
        if self.error is not None:
            self.client.unseen.pop(self.error, None)
            raise self.error
        return self.result

    def conclude(self) -> None:
        """Does what is left once every reply is in."""
        then, self.then = self.then, None
        try:
            if then and self.error is None:
                then()
        except Exception as error:
            self.error = error
        if self.error is not None:
            self.client.unseen[self.error] = None

    def __str__(self) -> str:
        return f"store.{self.call}({'' if self.name is None else repr(self.name)})"

    def __repr__(self) -> str:
        state = "in progress" if self.remaining else "failed" if self.error else "done"
        return f"<Handle of {self}, {state}>"


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _plain(array: Array) -> Array:
    return array.astype(native(array.dtype), copy=False)
