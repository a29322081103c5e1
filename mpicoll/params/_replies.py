"""A host's replies. None of them ever makes it wait long for one worker."""

from typing import Any, NamedTuple

from mpicoll._base.arrays import Array
from mpicoll._core import engine
from mpicoll.params import _tuning, _waiting, _wire
from mpicoll.params._shard import Shard
from mpicoll.params._wire import REPLY, Wire


class _Reply(NamedTuple):
    handle: Any
    rank: int
    source: Array = None  # the shard's data, if it is sent from there
    start: int = 0
    stop: int = 0


class Replies:
    def __init__(self, wire: Wire) -> None:
        self._start = wire.start
        self.pending: list[_Reply] = []

    def send(self, worker: int, data: Array = True) -> None:
        if not (handle := self._start.send(data, worker, tag=REPLY)).done():
            self.pending.append(_Reply(handle, worker))

    def send_range(
        self, worker: int, shard: Shard, start: int, stop: int, shape: tuple[int, ...]
    ) -> None:
        values = shard.data[start:stop]
        handle = self._start.send(
            values if len(shape) == 1 else values.reshape(shape), worker, tag=REPLY
        )
        if not handle.done():
            self.pending.append(_Reply(handle, worker, shard.data, start, stop))

    def refuse(self, worker: int, fault: _wire.Fault) -> None:
        self.tell(worker, _wire.NOTE, fault)
        self.send(worker, _wire.REFUSAL)

    def tell(self, rank: int, tag: int, value: object) -> None:
        self.pending.append(_Reply(self._start.send_object(value, rank, tag=tag), rank))

    def reap(self) -> bool:
        """Forgets the replies that have been delivered, and says whether there were any."""
        before, self.pending = self.pending, [r for r in self.pending if not r.handle.done()]
        return len(self.pending) < len(before)

    def drop(self, worker: int) -> None:
        """For a worker that has given up, and will take no more."""
        for reply in self.pending:
            if reply.rank == worker:
                engine.cancel(reply.handle, True)

    def make_way(self, shard: Shard, start: int, stop: int) -> None:
        """Lets a range of a shard change without changing the replies that were sent from it.

        It waits for them, but if a worker is slow to take one, the shard moves to a copy.
        """
        if not self.pending:
            return
        readers = [
            reply.handle
            for reply in self.pending
            if reply.source is shard.data and reply.start < stop and start < reply.stop
        ]
        patience = _tuning.READER_SECONDS + shard.data.nbytes / _tuning.COPY_BYTES_PER_SECOND
        if not _waiting.finish(readers, patience):
            shard.data = shard.data.copy()

    def flush(self) -> None:
        """Waits for as long as replies are being taken."""
        while self.pending:
            engine.wait_any([reply.handle for reply in self.pending], _tuning.LEAVE_SECONDS, False)
            if not self.reap():
                return
