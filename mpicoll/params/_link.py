"""A worker's exchanges with one host."""

from collections import deque
from collections.abc import Iterator

from mpicoll._core import engine
from mpicoll.params import _wire
from mpicoll.params._operations import Exchange
from mpicoll.params._wire import BODY, REPLY, REQUEST, Wire


class Link:
    """Keeps exchanges in order: first those in flight, then those that await room in the window."""

    __slots__ = ("_load", "_start", "_window", "_wire", "host", "posted", "waiting")

    def __init__(self, wire: Wire, host: int, window: int) -> None:
        self._wire, self._start = wire, wire.start
        self._window = window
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
        start, host = self._start, self.host
        exchange.sends = [start.send_bytes(exchange.message, host, REQUEST)]
        if exchange.body:
            exchange.sends.append(start.send(exchange.packed_body(), host, tag=BODY))
        exchange.reply = start.recv(host, tag=REPLY, out=exchange.into)
        self.posted.append(exchange)
        self._load += exchange.cost

    def poll(self) -> bool:
        """Finishes the oldest exchange if its reply is in. There must be one in flight."""
        exchange = self.posted[0]
        if not exchange.reply.done():
            return False
        operation = exchange.operation
        try:
            reply = exchange.reply.wait()
        except ValueError:  # It does not fit `into`.
            reply = _wire.REFUSAL
        if reply is not True and not reply.size:
            fault = self._start.recv_object(self.host, tag=_wire.NOTE).wait()
            operation.error = operation.error or fault.error(self._wire.rank)
        elif exchange.finish and operation.error is None:
            exchange.finish(reply)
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
        unsure = (*self.waiting, *(sent for sent in self.posted if sent.body))
        return any(each.operation.call not in ("get", "prefetch", "close") for each in unsure)

    def give_up(self, last_words: bytes | None, intact: bool) -> None:
        """Drops all exchanges. No late reply touches the caller's arrays."""
        for exchange in self.posted:
            for handle in [exchange.reply, *(() if intact else exchange.sends)]:
                engine.cancel(handle, True)
        if last_words is not None:
            self._start.send_bytes(last_words, self.host, REQUEST)
        self.posted, self.waiting = deque(), deque()
