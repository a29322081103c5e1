"""CUDA IPC among the ranks of one node, which may share GPUs.

Each rank has an outbox in device memory that the others have mapped. A rank fills its outbox, waits
for its stream, and tells its readers through the host's transport; they tell it when they have read
it. So no kernel ever waits for another process, which on a shared GPU would waste its time slice.
"""

import collections
import contextlib
import ctypes
import importlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mpicoll._backends.gpu.base import HostDriven
from mpicoll._backends.gpu.chunks import ALIGNMENT, Stage, aligned
from mpicoll._backends.gpu.program import Program
from mpicoll._backends.gpu.transport import Flat, Host, combine
from mpicoll._base.arrays import Array, cupy
from mpicoll._base.devices import using
from mpicoll.strided._gpu import copy_disjoint

OUTBOX_BYTES = 64 << 20

# Outboxes by device and size. They are reused and never freed, because CUDA forbids freeing one
# before every peer has unmapped it, and closing a communicator does not wait for peers.
_idle: dict[tuple[int, int], list[int]] = collections.defaultdict(list)


class Ipc(HostDriven):
    name = "ipc"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.segment = OUTBOX_BYTES
        self.chunk_bytes = OUTBOX_BYTES // len(self.others) // ALIGNMENT * ALIGNMENT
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
        for peer in self.others:
            self._adopt(peer, _mapped(handles[peer]))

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

    def move(self, stages: Sequence[Stage]) -> None:
        outbox = self._boxes[self.rank]
        for stage in stages:
            starts = itertools.accumulate((aligned(p.nbytes) for p in stage.leaving), initial=0)
            at = dict(zip(stage.leaving, starts, strict=False))
            if at:
                copy_disjoint([pair for p in at for pair in p.packing(outbox + at[p])])
                self.settle([self.rank])
            told = self._tell({r: at[p] for r, p in stage.sends.items()}, stage.recvs)
            if told:
                sources = [(stage.recvs[r], self._boxes[r] + start) for r, start in told.items()]
                copy_disjoint([pair for p, memory in sources for pair in p.unpacking(memory)])
                self.settle([self.rank])
            self._tell(dict.fromkeys(stage.recvs, 0), stage.sends)

    def broadcast(self, program: Program, parts: Sequence[Array], root: int) -> None:
        if self.rank == root:
            self.exchange(program, dict.fromkeys(self.others, parts), {}, self.segment)
        else:
            self.exchange(program, {}, {root: parts}, self.segment)

    def allgather(
        self, program: Program, mine: Sequence[Array] | None, into: Sequence[Sequence[Array]]
    ) -> None:
        self.exchange(program, *self.to_all(mine, into), self.segment)

    def reduce_one(self, program: Program, flat: Flat, root: int | None) -> None:
        """Each rank reduces its slice of all the outboxes into its own, and then collects."""
        how, x, out = flat
        most = self.segment // x.itemsize
        for start in range(0, len(x), most):
            part = x[start : start + most]
            boxes = [cupy().ndarray(part.shape, x.dtype, self._boxes[r]) for r in range(self.size)]
            width = aligned(-(-len(part) // self.size))
            slices = [slice(r * width, (r + 1) * width) for r in range(self.size)]
            program.copy([(boxes[self.rank], part)])
            program.add(self._barrier)
            sources = [box[slices[self.rank]] for box in boxes]
            combine(program, how, sources[self.rank], sources)
            program.add(self._barrier)
            if out is not None:
                total = out[start : start + most]
                program.copy([(total[s], box[s]) for s, box in zip(slices, boxes, strict=True)])
            program.add(self._barrier)

    def _adopt(self, rank: int, address: int) -> None:
        cuda = cupy().cuda
        memory = cuda.UnownedMemory(address, self.segment, None, self.device)
        self._boxes[rank] = cuda.MemoryPointer(memory, 0)

    def _tell(self, numbers: Mapping[int, int], sources: Iterable[int]) -> dict[int, int]:
        """Sends a number to some peers, and gives the numbers that others send."""
        heard = {peer: [np.empty(1, np.int64)] for peer in sources}
        said = {peer: [np.array([number], np.int64)] for peer, number in numbers.items()}
        self.host.trade(said, heard)
        return {peer: int(number[0]) for peer, (number,) in heard.items()}

    def _barrier(self) -> None:
        """Waits until every rank's stream has done the work queued so far."""
        self.settle([self.rank])
        self._tell(dict.fromkeys(self.others, 0), self.others)


def _mapped(handle: bytes) -> int:
    runtime = cupy().cuda.runtime
    try:
        return int(runtime.ipcOpenMemHandle(handle))
    except OverflowError:  # CuPy 14.3.0 refuses bytes from 0x80 up. It comes with these bindings.
        bindings = importlib.import_module("cuda.bindings.runtime")
    theirs = bindings.cudaIpcMemHandle_t()
    ctypes.memmove(theirs.getPtr(), handle, len(handle))
    status, address = bindings.cudaIpcOpenMemHandle(theirs, bindings.cudaIpcMemLazyEnablePeerAccess)
    if status:
        raise runtime.CUDARuntimeError(int(status))
    return int(address)
