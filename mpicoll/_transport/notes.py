"""Small Python values that travel with a meeting."""

import marshal
import pickle
from collections.abc import Sequence
from typing import Any

from mpicoll._transport.base import HostTransport
from mpicoll._transport.steps import Steps


def encode(note: Any) -> bytes:
    """The body of a meeting. A note of None costs nothing, and is left out of the result."""
    return b"" if note is None else marshal.dumps([pickle.dumps(note, pickle.HIGHEST_PROTOCOL)])


def union(bodies: Sequence[bytes]) -> bytes:
    """Equal notes are kept once, so a note that does not name its rank costs no more on many."""
    filled = [body for body in bodies if body]
    if len(filled) < 2:
        return b"".join(filled)
    return marshal.dumps(list({note: None for body in filled for note in marshal.loads(body)}))


def decode(body: bytes) -> list[Any]:
    return [pickle.loads(note) for note in marshal.loads(body)] if body else []


def pool(host: HostTransport, note: Any) -> Steps[list[Any]]:
    """All ranks' notes, in one order everywhere. The ranks must have agreed on the call."""
    return decode((yield from host.meet(1, encode(note), union)) or b"")


def everyone(host: HostTransport, value: Any) -> Steps[list[Any]]:
    """All ranks' values, in rank order."""
    values = dict((yield from pool(host, (host.rank, value))))
    return [values[rank] for rank in range(host.size)]
