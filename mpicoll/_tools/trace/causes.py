"""Finds the rank that each wait was for, and the rank that caused it.

In a collective, the rank that waited least came last. Only lengths of time are compared there, so
the hosts' clocks need not agree. A message or a halo names the peer that it waited for, but that
peer may have been waiting for a third. Such chains are followed to their ends, at sample moments.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

NOBODY = -1
_MEETING = np.dtype([("least", "f8"), ("last", "i4"), ("site", "i4")])
_SAMPLES = 1 << 22  # Of all ranks together.
_LEAST_MOMENTS, _MOST_MOMENTS = 256, 1 << 16


def _by_group(records: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.intp]]]:
    order = np.argsort(records["group"], kind="stable")
    groups, starts = np.unique(records["group"][order], return_index=True)
    return zip(groups.tolist(), np.split(order, starts[1:]), strict=False)


class Communicator:
    """Who its ranks are, and who came last to each of its collectives, at which site."""

    def __init__(self) -> None:
        self.members: dict[int, int] = {}
        self.numbers: NDArray[np.int64] = np.empty(0, np.int64)
        self.meetings: NDArray[Any] = np.empty(0, _MEETING)

    def add(self, row: int, records: NDArray[Any], sites: NDArray[Any]) -> None:
        self.members[int(records["rank"][0])] = row
        collective = records["number"] >= 0
        numbers, sites = records["number"][collective], sites[collective]
        wait = (records["met"] - records["entered"])[collective]
        if not np.array_equal(numbers, self.numbers):
            merged = np.union1d(self.numbers, numbers)
            meetings = np.zeros(len(merged), _MEETING)
            meetings["least"] = np.inf
            meetings[np.searchsorted(merged, self.numbers)] = self.meetings
            self.numbers, self.meetings = merged, meetings
        at = np.searchsorted(self.numbers, numbers)
        later = wait < self.meetings["least"][at]
        self.meetings["least"][at[later]] = wait[later]
        self.meetings["last"][at[later]] = row
        self.meetings["site"][at[later]] = sites[later]


class Causes:
    """It sees each rank twice: in ``meet``, and once all have been met, in ``charge``.

    A rank is known by its row among the trace's files. Times count from the job's start.
    """

    def __init__(self, ranks: int) -> None:
        self._communicators: defaultdict[int, Communicator] = defaultdict(Communicator)
        self._first, self.end = np.inf, -np.inf
        self._charges: defaultdict[tuple[int, int], float] = defaultdict(float)
        self._for_peers = np.zeros(ranks)  # Each rank's seconds of waiting for single peers.
        shape = ranks, min(max(_SAMPLES // ranks, _LEAST_MOMENTS), _MOST_MOMENTS)
        # At each moment: whom a rank waits for, or itself; whether that is a single peer; and the
        # site of its next call.
        self._awaited = np.empty(shape, np.int32)
        self._on_peer = np.zeros(shape, bool)
        self._next = np.full(shape, NOBODY, np.int32)

    def meet(self, row: int, records: NDArray[Any], sites: NDArray[Any]) -> None:
        self._first = min(self._first, records["entered"].min(initial=np.inf))
        self.end = max(self.end, records["left"].max(initial=-np.inf))
        for group, at in _by_group(records):
            self._communicators[group].add(row, records[at], sites[at])

    def charge(self, row: int, records: NDArray[Any], sites: NDArray[Any]) -> NDArray[Any]:
        """Gives the seconds for which this rank has waited for each other one."""
        seconds = np.maximum(records["met"] - records["awaited"], 0)
        late, late_at = np.full((2, len(records)), NOBODY)
        collective = records["number"] >= 0
        for group, at in _by_group(records):
            comm = self._communicators[group]
            met, sent = at[collective[at]], at[~collective[at] & (records["peer"][at] >= 0)]
            meetings = comm.meetings[np.searchsorted(comm.numbers, records["number"][met])]
            late[met], late_at[met] = meetings["last"], meetings["site"]
            beyond = records["met"][met] - records["entered"][met] - meetings["least"]
            seconds[met] = np.minimum(seconds[met], beyond)
            peers, which = np.unique(records["peer"][sent], return_inverse=True)
            late[sent] = np.array([comm.members.get(p, NOBODY) for p in peers.tolist()], int)[which]
        known = (late != NOBODY) & (late != row) & (seconds > 0)
        self._add(
            late[known & collective], late_at[known & collective], seconds[known & collective]
        )
        self._for_peers[row] = seconds[known & ~collective].sum()
        self._sample(row, records, sites, np.where(known, late, NOBODY))
        return np.bincount(late[known], seconds[known], len(self._for_peers))

    def charges(self) -> dict[tuple[int, int], float]:
        """The seconds of others' waiting that each rank has caused, by its row and site."""
        ranks = len(self._awaited)
        cause = self._awaited
        for _ in range(ranks.bit_length()):
            cause = np.where(cause == NOBODY, NOBODY, np.take_along_axis(cause, cause, axis=0))
        rows, at = np.nonzero(self._on_peer)
        shares = self._for_peers[rows] / self._on_peer.sum(axis=1)[rows]
        found = cause[rows, at]
        # A chain may also end in a circle, or at a rank that waits for anyone.
        ended = (found != NOBODY) & (self._awaited[found, at] == found)
        self._add(found[ended], self._next[found, at][ended], shares[ended])
        return self._charges

    def _sample(
        self, row: int, records: NDArray[Any], sites: NDArray[Any], late: NDArray[Any]
    ) -> None:
        self._awaited[row] = row
        if not len(records):
            return
        count = self._awaited.shape[1]
        # One in each interval, at a random place, so that they cannot keep step with a loop.
        places = np.arange(count) + np.random.default_rng(0).random(count)
        moments = self._first + places * (self.end - self._first) / count
        order = np.argsort(records["left"], kind="stable")
        following = np.searchsorted(records["left"][order], moments)
        self._next[row] = np.append(sites[order], NOBODY)[following]

        waits = np.flatnonzero(records["met"] > records["awaited"])
        if not len(waits):
            return
        waits = waits[np.argsort(records["awaited"][waits], kind="stable")]
        latest = waits[np.searchsorted(records["awaited"][waits], moments, "right") - 1]
        waiting = (records["awaited"][latest] <= moments) & (moments < records["met"][latest])
        self._awaited[row, waiting] = late[latest[waiting]]
        self._on_peer[row] = waiting & (late[latest] != NOBODY) & (records["number"][latest] < 0)

    def _add(self, rows: NDArray[Any], sites: NDArray[Any], seconds: NDArray[Any]) -> None:
        keys, which = np.unique(rows.astype(np.int64) << 32 | sites + 1, return_inverse=True)
        for key, total in zip(keys.tolist(), np.bincount(which, seconds).tolist(), strict=True):
            self._charges[key >> 32, key % (1 << 32) - 1] += total
