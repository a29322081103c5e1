"""A host's replies. None of them ever makes it wait long for one worker."""

from __future__ import annotations

from typing import NamedTuple

from mpi4py import MPI
from mpi4py.MPI import BYTE

from mpicoll._base.arrays import Array
from mpicoll.params import _tuning, _waiting, _wire
from mpicoll.params._shard import Shard
from mpicoll.params._wire import REPLY


class _Reply(NamedTuple):
    request: MPI.Request
    buffer: Array = None  # to give back to the pool
    source: Array = None  # the shard's data, if it is sent from there
    start: int = 0
    stop: int = 0


class Replies:
    def __init__(self, mpi: MPI.Comm, pool: _wire.Pool) -> None:
        self._mpi = mpi
        self._pool = pool
        self.pending: list[_Reply] = []

    def send(self, worker: int, data: bytes = _wire.DONE) -> None:
        request = self._mpi.Isend((data, BYTE), worker, REPLY)
        if not request.Test():
            self.pending.append(_Reply(request))

    def send_buffer(self, worker: int, buffer: Array) -> None:
        self.pending.append(_Reply(self._mpi.Isend((buffer, BYTE), worker, REPLY), buffer))

    def send_range(self, worker: int, shard: Shard, start: int, stop: int) -> None:
        values = shard.data[start:stop]
        if values.nbytes <= _tuning.COPIED_REPLY_BYTES:
            return self.send(worker, values.tobytes())
        request = self._mpi.Isend((values, BYTE), worker, REPLY)
        self.pending.append(_Reply(request, None, shard.data, start, stop))

    def refuse(self, worker: int, fault: _wire.Fault) -> None:
        self.tell(worker, _wire.NOTE, fault)
        self.send(worker, b"")

    def tell(self, rank: int, tag: int, value: object) -> None:
        self.pending.append(_Reply(self._mpi.isend(value, rank, tag)))

    def reap(self) -> bool:
        """Forgets the replies that have been delivered, and says whether there were any."""
        if not MPI.Request.Testsome([reply.request for reply in self.pending]):
            return False
        for reply in self.pending:
            if not reply.request and reply.buffer is not None:
                self._pool.give(reply.buffer)
        self.pending = [reply for reply in self.pending if reply.request]
        return True

    def make_way(self, shard: Shard, start: int, stop: int) -> None:
        """Lets a range of a shard change without changing the replies that were sent from it.

        It waits for them, but if a worker is slow to take one, the shard moves to a copy.
        """

        def clear() -> bool:
            self.reap()
            return not any(
                reply.source is shard.data and reply.start < stop and start < reply.stop
                for reply in self.pending
            )

        patience = _tuning.READER_SECONDS + shard.data.nbytes / _tuning.COPY_BYTES_PER_SECOND
        if self.pending and not _waiting.wait_until(clear, patience):
            shard.data = shard.data.copy()

    def flush(self) -> bool:
        """Waits for as long as replies are being taken, and says whether all were."""
        while self.pending and _waiting.wait_until(self.reap, _tuning.LEAVE_SECONDS):
            pass
        left, self.pending = self.pending, []
        _wire.orphans.extend(left)
        return not left
