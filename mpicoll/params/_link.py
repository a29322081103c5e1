"""A worker's exchanges with one host."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from mpi4py import MPI
from mpi4py.MPI import BYTE

from mpicoll.params import _wire
from mpicoll.params._exchanges import Exchange, Staged
from mpicoll.params._wire import BODY, REPLY, REQUEST


class Link:
    """Keeps exchanges in order: first those in flight, then those that await room in the window."""

    __slots__ = ("_load", "_mpi", "_pool", "_status", "_window", "host", "posted", "waiting")

    def __init__(self, mpi: MPI.Comm, host: int, window: int, pool: _wire.Pool) -> None:
        self._mpi = mpi
        self._window = window
        self._pool = pool
        self._status = MPI.Status()
        self._load = 0
        self.host = host
        self.posted: deque[Exchange] = deque()
        self.waiting: deque[Exchange] = deque()

    def __iter__(self) -> Iterator[Exchange]:
        yield from self.posted
        yield from self.waiting

    def push(self, exchange: Exchange) -> None:
        """Sends the exchange if there is room. There is none while others wait."""
        if self._load >= self._window:
            self.waiting.append(exchange)
            return
        mpi, host = self._mpi, self.host
        if isinstance(exchange, Staged):
            exchange.stage(self._pool)
        exchange.sends = [mpi.Isend((exchange.message, BYTE), host, REQUEST)]
        if exchange.body is not None:
            exchange.sends.append(mpi.Isend((exchange.body, BYTE), host, BODY))
        exchange.reply = mpi.Irecv((exchange.into, BYTE), host, REPLY)
        self.posted.append(exchange)
        self._load += exchange.cost

    def poll(self) -> bool:
        """Finishes the oldest exchange if its reply is in. There must be one in flight."""
        exchange = self.posted[0]
        if not exchange.reply.Test(self._status):
            return False
        for request in exchange.sends:
            request.Wait()  # The host has replied, so it has them.
        operation = exchange.operation
        if not self._status.Get_count():
            fault = self._mpi.recv(source=self.host, tag=_wire.NOTE)
            operation.error = operation.error or fault.error(self._mpi.rank)
        if isinstance(exchange, Staged):
            if operation.error is None:
                exchange.unstage()
            exchange.release(self._pool)
        if operation.remaining == 1 and (operation.then or operation.error):
            operation.conclude()
        operation.remaining -= 1
        self.posted.popleft()
        self._load -= exchange.cost
        while self.waiting and self._load < self._window:
            self.push(self.waiting[0])
            self.waiting.popleft()
        return True

    def holds_back(self) -> bool:
        """Whether giving up now might leave the host without part of an update, or a barrier."""
        unsure = (*self.waiting, *(sent for sent in self.posted if sent.body is not None))
        return any(each.operation.call not in ("get", "prefetch", "close") for each in unsure)

    def give_up(self, last_words: bytes | None) -> None:
        """Drops all exchanges. Late replies are still taken off the host, but into a sink."""
        requests = [request for exchange in self.posted for request in exchange.sends]
        if last_words is not None:
            requests.append(self._mpi.Isend(last_words, self.host, REQUEST))
        # From the newest, so that no reply can slip into the place of the next one.
        cancelled = [exchange for exchange in reversed(self.posted) if self._cancel(exchange.reply)]
        for exchange in reversed(cancelled):
            requests.append(self._mpi.Irecv(bytearray(exchange.cost), self.host, REPLY))
        _wire.orphans.append((requests, self.posted))
        self.posted, self.waiting = deque(), deque()

    def _cancel(self, receive: MPI.Request) -> bool:
        if not receive:
            return False
        receive.Cancel()
        return receive.Test(self._status) and self._status.Is_cancelled()
