"""A block's values on its host, and the updates that a sync step holds for it."""

from __future__ import annotations

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._core import rows as kernels
from mpicoll.params import _rows, _tuning
from mpicoll.params._placement import Block
from mpicoll.params._rules import Optimiser
from mpicoll.params._variable import Variable, sum_dtype


class Shard:
    """``data`` and ``state`` are flat. ``start`` and ``stop`` mean what they do in a request."""

    def __init__(self, variable: Variable, block: Block) -> None:
        self.shape = block.shape
        self.dtype = variable.dtype
        self.wide = sum_dtype(self.dtype)
        self.update = variable.update
        self.data = np.zeros(block.nbytes // self.dtype.itemsize, self.dtype)
        self.state = np.zeros(self.data.size, self.wide) if variable._has_state else None
        init = np.broadcast_to(variable.init, variable.shape)[block.slices]
        self.data.reshape(self.shape)[...] = init

    def table(self, flat: Array, start: int, stop: int) -> Array:
        """A lane of every row of an array that is laid out as ``data`` is."""
        return flat.reshape(self.shape[0], -1)[:, start:stop]

    @np.errstate(all="ignore")
    def apply(self, start: int, stop: int, values: Array) -> None:
        data = self.data[start:stop]
        if isinstance(self.update, Optimiser):
            state = None if self.state is None else self.state[start:stop]
            self._descend(self.update, data, values, state)
        elif self.update == "add":
            np.add(data, values, out=data, casting="unsafe")
        else:
            np.copyto(data, values, casting="unsafe")

    @np.errstate(all="ignore")
    def apply_rows(self, start: int, stop: int, ids: Array, values: Array) -> None:
        """Like ``apply``, for distinct rows."""
        table = self.table(self.data, start, stop)
        if isinstance(self.update, Optimiser):
            states = None if self.state is None else self.table(self.state, start, stop)
            rows = _rows.take(table, ids)
            state = None if states is None else _rows.take(states, ids)
            self._descend(self.update, rows, values, state)
            kernels.copy(table, ids, rows, None)
            if states is not None and state is not None:
                kernels.copy(states, ids, state, None)
        elif self.update == "add":
            _rows.add(table, ids, values)
        else:
            kernels.copy(table, ids, values.astype(self.dtype, copy=False), None)

    def _descend(self, rule: Optimiser, data: Array, gradient: Array, state: Array | None) -> None:
        step = max(1, _tuning.OPTIMISER_ELEMENTS // data[:1].size)
        for low in range(0, len(data), step):
            part = slice(low, low + step)
            wide = gradient[part].astype(self.wide, copy=False)
            descent = rule._descent(wide, None if state is None else state[part])
            np.subtract(data[part], descent, out=data[part], casting="unsafe")


class Sum:
    """Updates to a shard, added in the order given. It stays sparse while they all are."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._dense: Array | None = None
        self._lanes: dict[tuple[int, int], _RowSum] = {}

    @np.errstate(all="ignore")
    def add(self, start: int, stop: int, values: Array) -> None:
        if self._dense is None:
            self._dense = np.zeros(self._shard.data.size, self._shard.wide)
            while self._lanes:
                lane, rows = self._lanes.popitem()
                self.add_rows(*lane, *rows.total())
        self._dense[start:stop] += values

    def add_rows(self, start: int, stop: int, ids: Array, values: Array) -> None:
        shard = self._shard
        if self._dense is not None:
            wide = values.astype(shard.wide, copy=False)
            _rows.add(shard.table(self._dense, start, stop), ids, wide)
        else:
            rows = self._lanes.setdefault((start, stop), _RowSum(shard.shape[0]))
            rows.add(ids.copy(), values.astype(shard.wide))

    def absorb(self, other: Sum) -> None:
        if other._dense is not None:
            self.add(0, other._dense.size, other._dense)
        for lane, rows in other._lanes.items():
            self.add_rows(*lane, *rows.total())

    @np.errstate(all="ignore")
    def apply(self, workers: int) -> None:
        """Updates the shard. An optimiser gets the mean over this many workers."""
        shard = self._shard

        def scaled(total: Array) -> Array:
            if isinstance(shard.update, Optimiser) and workers > 1:
                total /= workers
            return total

        if self._dense is not None:
            shard.apply(0, self._dense.size, scaled(self._dense))
        for lane, rows in self._lanes.items():
            ids, total = rows.total()
            shard.apply_rows(*lane, ids, scaled(total))


class _RowSum:
    """Sparse updates, merged whenever they have doubled so that their memory stays bounded."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._parts: list[tuple[Array, Array]] = []
        self._count = 0

    def add(self, ids: Array, values: Array) -> None:
        self._parts.append((ids, values))
        self._count += len(ids)
        if self._count > 2 * len(self._parts[0][0]):
            self.total()

    def total(self) -> tuple[Array, Array]:
        """The distinct ids, and their sums."""
        if len(self._parts) > 1:
            ids, values = map(np.concatenate, zip(*self._parts, strict=True))
            found = kernels.route(ids, np.array([0, self._length], np.int64))
            assert not isinstance(found, int)
            route = _rows.Route(*found)
            self._parts = [(route.ids, _rows.sum_by_slot(route, values))]
            self._count = len(route.ids)
        return self._parts[0]
