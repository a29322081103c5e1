"""What workers and hosts say to each other, on a communicator of the store's own.

A worker cuts each operation into *requests* of bounded size. A request is a header and perhaps a
body, which rides with the header if it is small and otherwise follows under its own tag. A host
carries out each worker's requests in order, and sends one reply to each: the data asked for, or
True. So replies need no names, and are received in place. An empty reply means that the request
failed, and comes with a note that says why.

A request that meets other workers (a barrier or a save) *parks* its worker: what it sent later
waits until all workers have arrived. ``ASK`` and ``BROKEN`` alone jump the queue.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors
from mpicoll._base.wildcard import ANY
from mpicoll._core import engine
from mpicoll.errors import CommTimeout, DeadlockError, Error

# kind, variable, start, stop, rows, bytes in the body. Without rows, start and stop are a range of
# the flattened block; with them, a range of each row, and the body starts with the row ids.
HEADER = struct.Struct("<6q")
ID_BYTES = 8

GET, SEND, BATCH, FETCH, SAVE, CLOSE, ASK, BROKEN = range(8)
MEETINGS = {BATCH: "batch_barrier", FETCH: "fetch_barrier", SAVE: "save"}

# What `start` holds in BATCH and CLOSE.
HAS_SENT = 1  # since its last batch barrier
GAVE_UP = 2  # and will take no more replies

# Tags.
REQUEST, BODY, REPLY = range(3)
# These carry pickles, off the fast path. A host that fails sends its notice to all.
NOTE, ANSWER, WORKER_NOTICE, HOST_NOTICE = range(3, 7)

# What a worker that is BROKEN has failed with.
LOOSE_ENDS = "updates under way, which may have been applied in part, so the store has closed"

REFUSAL = np.empty(0, bool)
_LONGEST_NOTE = 2000


def control(kind: int, value: int = 0, body_bytes: int = 0) -> bytes:
    """The header of a request that concerns no variable."""
    return HEADER.pack(kind, -1, value, 0, 0, body_bytes)


class SaveNote(NamedTuple):
    """The body of SAVE, pickled."""

    path: str = ""
    keep: int | None = None
    fs: bytes = b""  # pickled by itself, so that a host which cannot load it fails only the save
    problem: str = ""  # with this worker's arguments

    def __str__(self) -> str:
        return repr(self.path) + ("" if self.keep is None else f", keep={self.keep!r}")


class Fault(NamedTuple):
    """An exception in a form that is small and sure to survive pickling."""

    kind: type[Error]
    text: str
    missing: tuple[int, ...] = ()
    reporter: int | None = None  # the rank whose traceback is shown if the job ends with it

    @classmethod
    def of(cls, error: BaseException) -> Fault:
        kind, text = type(error), str(error)[:_LONGEST_NOTE]
        if isinstance(error, CommTimeout):
            proved = isinstance(error, DeadlockError)
            return cls(DeadlockError if proved else CommTimeout, text, tuple(error.missing))
        for base in kind.__mro__:
            if issubclass(base, Error) and base.__module__ == "mpicoll" and not base.__bases__[1:]:
                return cls(base, text)
        return cls(Error, f"{kind.__name__}: {text}")

    def error(self, rank: int) -> Error:
        kind = self.kind
        error = kind(self.text, self.missing) if issubclass(kind, CommTimeout) else kind(self.text)
        return collective_errors.duplicate(error, self.reporter not in (None, rank))


class Wire:
    """The store's communicator. Any thread may use it, and its calls have no deadline."""

    def __init__(self, comm: Communicator) -> None:
        own = comm.split(0)
        assert own is not None
        self.rank, self.state = own.rank, own._state
        self.start = self.state.calls(starts=True, quiet=True)

    def take(self, tag: int) -> Any:
        """An object that has come with this tag, or None."""
        handle = self.start.recv_object(ANY, tag=tag)
        if not handle.done():
            engine.cancel(handle, False)
        return handle.wait()

    def close(self) -> None:
        self.state.close("closed the store", reported=True)
