"""Deals out a file that is read in blocks, where a rank cannot skip to its own samples.

In a team each rank reads one block in turn, and sends the others their values from it. So a file is
decoded once across the job. Without a team, each rank reads every block and keeps its own values.
"""

import collections
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._base import collective_errors
from mpicoll.io._feeder.samples import Share, Team
from mpicoll.io._formats import source

#: A block's values in the file's order, and what all ranks must know of it.
Block = tuple[NDArray[Any], Any]


class Dealer:
    def __init__(
        self, share: Share, sample_size: int, dtype: np.dtype[Any], read: Callable[[int], Block]
    ) -> None:
        #: The values dealt so far, to all ranks.
        self.count = 0
        self._share, self._dtype, self._read = share, dtype, read
        self._take = share.batch_size * sample_size
        self._hand: collections.deque[NDArray[Any]] = collections.deque()
        self._index = 0
        self._team: Team | None = None
        self._next: Future[Block] | None = None

    def join(self, team: Team) -> None:
        self._team, self._index = team, self._share.rank
        self._read_ahead()

    def fetch(self) -> tuple[NDArray[Any], list[tuple[int, Any]]]:
        """This rank's next block, and the length of each rank's with what it tells of it."""
        if self._team is None:
            values, note = self._read(self._index)
            self._index += 1
            return values, [(len(values), note)]
        comm, call, path, _ = self._team
        assert self._next is not None
        future = self._next

        def tell() -> tuple[int, Any]:
            with source.naming(path):
                return len(future.result()[0]), future.result()[1]

        told = collective_errors.gather(comm, call, tell)
        self._index += comm.size
        self._read_ahead()
        return future.result()[0], told

    def deal(self, values: NDArray[Any], told: list[tuple[int, Any]]) -> None:
        rank, ranks = self._share.rank, self._share.ranks
        if self._team is None:
            self._hand.extend(self._share_of(rank, values, self.count))
        else:
            first = self.count + sum(length for length, _ in told[:rank])
            shares = [self._share_of(peer, values, first) for peer in range(ranks)]
            sizes = [sum(part.nbytes for part in parts) for parts in shares]
            parts = [part for parts in shares for part in parts]
            packed = np.concatenate(parts or [values], dtype=self._dtype).view(np.uint8)
            self._hand.append(self._team.comm.alltoall(packed, sizes=sizes).view(self._dtype))
        self.count += sum(length for length, _ in told)

    def take(self, count: int) -> NDArray[Any]:
        """This rank's next values."""
        taken, at = np.empty(count, self._dtype), 0
        while at < count:
            part = self._hand.popleft()
            if len(part) > count - at:
                self._hand.appendleft(part[count - at :])
                part = part[: count - at]
            taken[at : at + len(part)] = part
            at += len(part)
        return taken

    def _read_ahead(self) -> None:
        assert self._team is not None
        index = self._index
        self._next = self._team.submit(lambda: self._read(index))

    def _share_of(self, rank: int, values: NDArray[Any], first: int) -> list[NDArray[Any]]:
        """A rank's values among these, of which the first has this place in the file."""
        take, period = self._take, self._take * self._share.ranks
        phase = first % period
        head = min(-first % period, len(values))  # The rest of the round that has begun.
        tail = head + (len(values) - head) // period * period
        own = slice(rank * take, (rank + 1) * take)
        parts = [values[:head][max(own.start - phase, 0) : max(own.stop - phase, 0)]]
        if tail > head:
            parts.append(values[head:tail].reshape(-1, period)[:, own].reshape(-1))
        return [part for part in (*parts, values[tail:][own]) if len(part)]
