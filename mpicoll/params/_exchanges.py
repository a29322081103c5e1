"""One request with its reply, as a worker sees it. Buffers are taken only while it is in flight."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mpicoll import strided
from mpicoll._base.arrays import Array
from mpicoll._core import rows as kernels
from mpicoll.params._tuning import INLINE_BYTES, LEAST_PIECE_COST
from mpicoll.params._wire import Pool

if TYPE_CHECKING:
    from mpi4py import MPI

    from mpicoll.params._client import Operation


class Exchange:
    """Sends ``message``, and ``body`` if there is one, and receives the reply into ``into``."""

    __slots__ = ("body", "cost", "host", "into", "message", "operation", "reply", "sends")

    # Set by the client.
    operation: Operation
    reply: MPI.Request
    sends: list[MPI.Request]

    def __init__(self, host: int, message: bytes, into: Any, nbytes: int = 0) -> None:
        self.host = host
        self.message = message
        self.into = into
        self.body: Any = None
        self.cost = nbytes if nbytes > LEAST_PIECE_COST else LEAST_PIECE_COST

    def carrying(self, body: bytes | Array) -> Exchange:
        """Adds a body, of contiguous bytes that stay as they are."""
        data = body if isinstance(body, bytes) else body.data
        if memoryview(data).nbytes <= INLINE_BYTES:
            self.message += data
        else:
            self.body = body
        return self


class Staged(Exchange):
    """An exchange whose data passes through a buffer."""

    __slots__ = ("_buffer",)

    _buffer: Array

    def stage(self, pool: Pool) -> None:
        """Called before it is sent."""
        raise NotImplementedError

    def unstage(self) -> None:
        """Called once it has succeeded."""

    def release(self, pool: Pool) -> None:
        pool.give(self._buffer)


class Upload(Staged):
    """Sends values that need packing, after their rows' ids if they have any."""

    __slots__ = ("_dtype", "_ids", "_values")

    def __init__(
        self, host: int, header: bytes, ids: Array, values: Array, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(host, header, bytearray(1), ids.nbytes + values.nbytes)
        self._ids, self._values, self._dtype = ids, values, dtype

    def stage(self, pool: Pool) -> None:
        ids, values = self._ids, self._values
        self.body = self._buffer = pool.take(ids.nbytes + values.nbytes)
        self.body[: ids.nbytes] = ids.view(np.uint8)
        copy(self.body[ids.nbytes :].view(self._dtype).reshape(values.shape), values)


class Download(Staged):
    """Receives a piece whose place in the result is not one run of native elements."""

    __slots__ = ("_dtype", "_target")

    def __init__(self, host: int, header: bytes, target: Array, dtype: np.dtype[Any]) -> None:
        super().__init__(host, header, None, target.nbytes)
        self._target, self._dtype = target, dtype

    def stage(self, pool: Pool) -> None:
        self.into = self._buffer = pool.take(self._target.nbytes)

    def unstage(self) -> None:
        copy(self._target, self._buffer.view(self._dtype).reshape(self._target.shape))


class RowDownload(Staged):
    """Receives rows, and puts them at ``target[positions]``."""

    __slots__ = ("_nbytes", "_positions", "_target")

    def __init__(
        self, host: int, header: bytes, target: Array, positions: Array, nbytes: int
    ) -> None:
        super().__init__(host, header, None, nbytes + positions.nbytes)
        self._target, self._positions, self._nbytes = target, positions, nbytes

    def stage(self, pool: Pool) -> None:
        self.into = self._buffer = pool.take(self._nbytes)

    def unstage(self) -> None:
        target = self._target
        rows = self._buffer.view(target.dtype).reshape(len(self._positions), -1)
        if target[:1].flags.c_contiguous:
            kernels.copy(target.reshape(len(target), -1), self._positions, rows, None)
        else:
            target[self._positions] = rows.reshape(-1, *target.shape[1:])


def copy(dst: Array, src: Array) -> None:
    """Copies between host arrays that may differ in strides and byte order."""
    if dst.dtype == src.dtype:
        strided.copy(dst, src)
    else:
        np.copyto(dst, src)
