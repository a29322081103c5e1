"""What a host does to its shards: it reads them, and applies updates at once or step by step."""

from collections.abc import Mapping

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._core import rows as kernels
from mpicoll.params import _wire
from mpicoll.params._replies import Replies
from mpicoll.params._shard import Shard, Sum


class Holdings:
    def __init__(self, shards: Mapping[int, Shard], sync: bool, replies: Replies) -> None:
        self._shards = shards
        self._sync = sync
        self._replies = replies
        self._held: dict[int, dict[int, Sum]] = {}  # by variable, then by worker

    def get_rows(self, worker: int, number: int, start: int, stop: int, body: Array) -> None:
        shard, ids = self._shards[number], body.view(np.int64)
        rows = np.empty((len(ids), stop - start), shard.dtype)
        kernels.copy(rows, None, shard.table(shard.data, start, stop), ids)
        self._replies.send(worker, rows)

    def update(
        self, worker: int, number: int, start: int, stop: int, rows: int, body: Array
    ) -> None:
        shard = self._shards[number]
        ids = body[: rows * _wire.ID_BYTES].view(np.int64)
        values = body[ids.nbytes :].view(shard.dtype)
        if self._sync:
            held = self._held.setdefault(number, {}).setdefault(worker, Sum(shard))
            if rows:
                held.add_rows(start, stop, ids, values.reshape(rows, -1))
            else:
                held.add(start, stop, values)
        elif rows:
            self._replies.make_way(shard, 0, shard.data.size)
            shard.apply_rows(start, stop, ids, values.reshape(rows, -1))
        else:
            self._replies.make_way(shard, start, stop)
            shard.apply(start, stop, values)

    def finish_step(self, workers: int) -> None:
        """Applies the held updates, summed in worker order, for a step of this many workers."""
        while self._held:
            number, sums = self._held.popitem()
            total, *others = (sums[worker] for worker in sorted(sums))
            for other in others:
                total.absorb(other)
            shard = self._shards[number]
            self._replies.make_way(shard, 0, shard.data.size)
            total.apply(workers)
