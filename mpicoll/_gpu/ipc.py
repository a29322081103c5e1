"""CUDA IPC among the ranks of one node, which may share GPUs.

Each rank has an outbox in device memory that the others have mapped. A rank fills its outbox, waits
for its stream, and tells its readers through the host's transport; they tell it when they have read
it. So no kernel ever waits for another process, which on a shared GPU would waste its time slice.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mpicoll._base.arrays import Array, cupy
from mpicoll._base.devices import using
from mpicoll._gpu.base import DeviceTransport
from mpicoll._gpu.parcels import ALIGNMENT, Stage, aligned
from mpicoll._gpu.transport import Host, combine
from mpicoll._plan.ops import Reduction
from mpicoll.strided._gpu import copy_bytes, copy_disjoint

OUTBOX_BYTES = 64 << 20

# Outboxes by device and size. They are reused and never freed, because CUDA forbids freeing one
# before every peer has unmapped it, and closing a communicator does not wait for peers.
_idle: dict[tuple[int, int], list[int]] = collections.defaultdict(list)


class Ipc(DeviceTransport):
    name = "ipc"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._others = [peer for peer in range(self.size) if peer != self.rank]
        self.segment = OUTBOX_BYTES
        self.parcel_bytes = OUTBOX_BYTES // len(self._others) // ALIGNMENT * ALIGNMENT
        self._boxes: dict[int, Any] = {}

    def export(self) -> bytes:
        """Makes this rank's outbox, and gives the handle with which the others map it."""
        runtime = cupy().cuda.runtime
        try:
            address = _idle[self.device, self.segment].pop()
        except IndexError:
            address = runtime.malloc(self.segment)  # A block of the pool cannot be exported alone.
        self._adopt(self.rank, address)
        return bytes(runtime.ipcGetMemHandle(address))

    def open(self, handles: Sequence[bytes]) -> None:
        for peer in self._others:
            self._adopt(peer, cupy().cuda.runtime.ipcOpenMemHandle(handles[peer]))

    def close(self, failed: bool) -> None:
        if failed:
            return  # A kernel here or on a peer may still be using any of the outboxes.
        cuda = cupy().cuda
        with using(self.device, cuda.Stream.null):
            for peer, box in self._boxes.items():
                if peer == self.rank:
                    _idle[self.device, self.segment].append(box.ptr)
                else:
                    with contextlib.suppress(cuda.runtime.CUDARuntimeError):
                        cuda.runtime.ipcCloseMemHandle(box.ptr)
        self._boxes.clear()

    def move(self, stages: Iterator[Stage]) -> None:
        outbox = self._boxes[self.rank]
        for stage in stages:
            starts = itertools.accumulate((aligned(p.nbytes) for p in stage.leaving), initial=0)
            at = dict(zip(stage.leaving, starts, strict=False))
            if at:
                copy_disjoint([pair for p in at for pair in p.packing(outbox + at[p])])
                self.settled(stage)
            told = self._tell({r: at[p] for r, p in stage.sends.items()}, stage.recvs)
            if told:
                sources = [(stage.recvs[r], self._boxes[r] + start) for r, start in told.items()]
                copy_disjoint([pair for p, memory in sources for pair in p.unpacking(memory)])
                self.settled(stage)
            self._tell(dict.fromkeys(stage.recvs, 0), stage.sends)

    def broadcast(self, parts: Sequence[Array], root: int) -> None:
        if self.rank == root:
            self.exchange(dict.fromkeys(self._others, parts), {}, self.segment)
        else:
            self.exchange({}, {root: parts}, self.segment)

    def allgather(self, mine: Sequence[Array] | None, into: Sequence[Sequence[Array]]) -> None:
        peers = self._others if mine is None else range(self.size)
        sends = dict.fromkeys(peers, into[self.rank] if mine is None else mine)
        self.exchange(sends, {peer: into[peer] for peer in peers}, self.segment)

    def reduce(self, how: Reduction, x: Array, out: Array | None, root: int | None) -> None:
        """Each rank reduces its slice of all the outboxes into its own, and then collects."""
        most = self.segment // x.itemsize
        for start in range(0, len(x), most):
            part = x[start : start + most]
            boxes = [cupy().ndarray(part.shape, x.dtype, self._boxes[r]) for r in range(self.size)]
            width = aligned(-(-len(part) // self.size))
            slices = [slice(r * width, (r + 1) * width) for r in range(self.size)]
            copy_bytes(self._boxes[self.rank].ptr, part.data.ptr, part.nbytes)
            self._barrier(x)
            sources = [box[slices[self.rank]] for box in boxes]
            combine(how, sources[self.rank], sources)
            self._barrier(x)
            if out is not None:
                total = out[start : start + most]
                copy_disjoint([(total[s], box[s]) for s, box in zip(slices, boxes, strict=True)])
            self._barrier(out)

    def _adopt(self, rank: int, address: int) -> None:
        cuda = cupy().cuda
        memory = cuda.UnownedMemory(address, self.segment, None, self.device)
        self._boxes[rank] = cuda.MemoryPointer(memory, 0)

    def _tell(self, numbers: Mapping[int, int], sources: Iterable[int]) -> dict[int, int]:
        """Sends a number to some peers, and gives the numbers that others send."""
        heard = {peer: [np.empty(1, np.int64)] for peer in sources}
        said = {peer: [np.array([number], np.int64)] for peer, number in numbers.items()}
        self.host.exchange(said, heard)
        return {peer: int(number[0]) for peer, (number,) in heard.items()}

    def _barrier(self, buffers: object) -> None:
        """Waits until every rank's stream has done the work queued so far."""
        self.settled(buffers)
        self._tell(dict.fromkeys(self._others, 0), self._others)
