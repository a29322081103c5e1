"""One request with its reply, as a worker sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from mpicoll._base.arrays import Array, native
from mpicoll.params._tuning import INLINE_BYTES, LEAST_PIECE_COST

if TYPE_CHECKING:
    from mpicoll.params._client import Operation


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


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _plain(array: Array) -> Array:
    return array.astype(native(array.dtype), copy=False)
