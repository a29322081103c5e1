"""What workers and hosts say to each other, on a communicator of the store's own.

A worker cuts each operation into *requests* of bounded size. A request is a header and perhaps a
body, which rides with the header if it is small and otherwise follows under its own tag. A host
carries out each worker's requests in order, and sends one reply to each: the data asked for, or
one byte. So replies need no names, and are received in place. An empty reply means that the request
failed, and comes with a note that says why.

A request that meets other workers (a barrier or a save) *parks* its worker: what it sent later
waits until all workers have arrived. ``ASK`` and ``BROKEN`` alone jump the queue.
"""

import struct
from typing import NamedTuple

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll.errors import CommTimeout, Error
from mpicoll.params import _tuning

# kind, variable, start, stop, rows, bytes in the body. Without rows, start and stop are a range of
# the flattened block; with them, a range of each row, and the body starts with the row ids.
HEADER = struct.Struct("<6q")
ID_BYTES = 8

GET, SEND, BATCH, FETCH, SAVE, CLOSE, ASK, BROKEN = range(8)
MEETINGS = {BATCH: "batch_barrier", FETCH: "fetch_barrier", SAVE: "save"}

# What `start` holds in BATCH and CLOSE.
HAS_SENT = 1  # since its last batch barrier
GAVE_UP = 2  # and so may leave messages unread

# Tags.
REQUEST, BODY, REPLY = range(3)
# These carry pickles, off the fast path. A host that fails sends its notice to all.
NOTE, ANSWER, WORKER_NOTICE, HOST_NOTICE = range(3, 7)
RECALL = 7

# What a worker that is BROKEN has failed with.
LOOSE_ENDS = "updates under way, which may have been applied in part, so the store has closed"

DONE = b"\1"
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
    def of(cls, error: BaseException) -> "Fault":
        kind, text = type(error), str(error)[:_LONGEST_NOTE]
        if isinstance(error, CommTimeout):
            return cls(CommTimeout, text, tuple(error.missing))
        for base in kind.__mro__:
            if issubclass(base, Error) and base.__module__ == "mpicoll" and not base.__bases__[1:]:
                return cls(base, text)
        return cls(Error, f"{kind.__name__}: {text}")

    def error(self, rank: int) -> Error:
        timeout = self.kind is CommTimeout
        error = CommTimeout(self.text, self.missing) if timeout else self.kind(self.text)
        error._echo = self.reporter not in (None, rank)
        return error


class Pool:
    """Buffers for pieces. One that is used again has its pages, and is often in the cache."""

    def __init__(self) -> None:
        self._free: dict[int, list[Array]] = {}
        self._kept = 0

    def take(self, nbytes: int) -> Array:
        size = 1 << (nbytes - 1).bit_length()
        if free := self._free.get(size):
            self._kept -= size
            return free.pop()[:nbytes]
        return np.empty(size, np.uint8)[:nbytes]

    def give(self, taken: Array) -> None:
        buffer = taken.base
        if self._kept + buffer.size <= _tuning.POOL_BYTES:
            self._kept += buffer.size
            self._free.setdefault(buffer.size, []).append(buffer)


# What MPI may still use after a failure: pending requests, which hold their buffers.
orphans: list[object] = []
