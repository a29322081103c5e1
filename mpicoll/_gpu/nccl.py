"""NCCL among ranks that each have a GPU of their own.

Its kernels run on a stream that belongs to the communicator and follows the caller's. There, a
kernel that waits for a peer holds up neither the caller's work nor another communicator's.
"""

import queue
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from mpicoll._base.arrays import Array, cupy
from mpicoll._gpu import library, parcels, streams
from mpicoll._gpu.base import DeviceTransport
from mpicoll._gpu.library import BYTE
from mpicoll._gpu.parcels import Parcel, Stage
from mpicoll._gpu.transport import Host
from mpicoll._plan.ops import Reduction
from mpicoll.strided._gpu import copy_disjoint

_STAGE_BYTES = 512 << 20  # To all peers together; it bounds the scratch memory for strided parts.
_LARGEST_PARCEL = 128 << 20
_SMALLEST_PARCEL = 1 << 20
_LARGEST_ALLGATHER = 1 << 30  # Bytes of a result that may pass whole through scratch memory.
_CLOSING_SECONDS = 10.0


class Nccl(DeviceTransport):
    name = "nccl"
    segment = 256 << 20

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        rank, size = host.rank, host.size
        self.parcel_bytes = min(max(_STAGE_BYTES // size, _SMALLEST_PARCEL), _LARGEST_PARCEL)
        self._others = [peer for peer in range(size) if peer != rank]
        self._stream = cupy().cuda.Stream(non_blocking=True)
        self._comm: Any = None
        self._in_use: object = None  # Of a call that was given up; freed after the communicator.
        self._seen: set[Hashable] = set()
        self._helper = _Helper(self.device)

    def open(self, unique_id: object) -> None:
        def join() -> None:
            with library.failures("joining the communicator"):
                self._comm = library.load().NcclCommunicator(self.size, unique_id, self.rank)

        self._aside(join, self._others)

    def close(self, failed: bool) -> None:
        def free() -> None:
            if self._comm is not None:
                self._comm.abort() if failed else self._comm.destroy()
            self._in_use = None

        # A communicator cannot be freed under a call that is stuck in it, and destroying one waits
        # for the node's other ranks, which may close much later. Both then end in the background.
        self._helper.finish(free, _CLOSING_SECONDS)

    def move(self, stages: Iterator[Stage]) -> None:
        for stage in stages:
            self._move(stage)

    def broadcast(self, parts: Sequence[Array], root: int) -> None:
        for parcel in parcels.cut(parts, _LARGEST_PARCEL):
            self._broadcast(parcel, root)

    def allgather(self, mine: Sequence[Array] | None, into: Sequence[Sequence[Array]]) -> None:
        """Equal contributions take NCCL's ring, and the others an exchange."""
        cuts = [parcels.cut(parts, _LARGEST_ALLGATHER // self.size) for parts in into]
        if any(len(cut) != 1 or cut[0].nbytes != cuts[0][0].nbytes for cut in cuts):
            super().allgather(mine, into)
            return
        slots = [parcel for (parcel,) in cuts]
        nbytes, memory = slots[0].nbytes, slots[0].in_place()
        own = slots[self.rank] if mine is None else Parcel([part for part in mine if part.nbytes])
        packing: list[tuple[Array, Array]] = []
        unpacking: list[tuple[Array, Array]] = []
        sent = own.contiguous(packing, leaving=True)
        if not all(
            memory and (place := slot.in_place()) and place.ptr == memory.ptr + rank * nbytes
            for rank, slot in enumerate(slots)
        ):
            memory = cupy().cuda.alloc(nbytes * self.size)
            for rank, slot in enumerate(slots):
                unpacking += slot.unpacking(memory + rank * nbytes)
        copy_disjoint(packing)
        arguments = sent.ptr, memory.ptr, nbytes, BYTE
        self._collective("allGather", nbytes, arguments, (sent, memory))
        copy_disjoint(unpacking)

    def reduce(self, how: Reduction, x: Array, out: Array | None, root: int | None) -> None:
        own = library.reduction(how.name, x.dtype)
        if own is None:
            super().reduce(how, x, out, root)
        elif len(x):
            result = 0 if out is None else out.data.ptr
            arguments = x.data.ptr, result, len(x) * own.per_item, own.type, own.op
            if root is None:
                self._collective("allReduce", x.nbytes, arguments, (x, out))
            else:
                self._collective("reduce", x.nbytes, (*arguments, root), (x, out))

    def _move(self, stage: Stage) -> None:
        packing: list[tuple[Array, Array]] = []
        unpacking: list[tuple[Array, Array]] = []
        sent = {parcel: parcel.contiguous(packing, leaving=True) for parcel in stage.leaving}
        into = {peer: p.contiguous(unpacking, leaving=False) for peer, p in stage.recvs.items()}
        copy_disjoint(packing)

        def launch(stream: int) -> None:
            with library.grouped():
                for peer, parcel in stage.sends.items():
                    self._comm.send(sent[parcel].ptr, parcel.nbytes, BYTE, peer, stream)
                for peer, parcel in stage.recvs.items():
                    self._comm.recv(into[peer].ptr, parcel.nbytes, BYTE, peer, stream)

        links = {("to", peer) for peer in stage.sends} | {("from", peer) for peer in stage.recvs}
        self._run(launch, links, stage.peers, (sent, into))
        copy_disjoint(unpacking)

    def _broadcast(self, parcel: Parcel, root: int) -> None:
        copies: list[tuple[Array, Array]] = []
        memory = parcel.contiguous(copies, leaving=self.rank == root)
        if self.rank == root:
            copy_disjoint(copies)
        arguments = memory.ptr, memory.ptr, parcel.nbytes, BYTE, root
        self._collective("broadcast", parcel.nbytes, arguments, memory)
        if self.rank != root:
            copy_disjoint(copies)

    def _collective(
        self, name: str, nbytes: int, arguments: tuple[int, ...], buffers: object
    ) -> None:
        def launch(stream: int) -> None:
            getattr(self._comm, name)(*arguments, stream)

        # NCCL picks its algorithm, each with links of its own, by the size, the type and the op.
        links = {(name, nbytes.bit_length(), *arguments[3:])}
        self._run(launch, links, self._others, buffers)

    def _run(
        self, launch: Callable[[int], None], links: set[Any], peers: Sequence[int], buffers: object
    ) -> None:
        """Launches NCCL's kernel behind the current stream, and waits until it has finished."""
        self._stream.wait_event(streams.mark())
        self._in_use = buffers
        try:
            if links <= self._seen:
                launch(self._stream.ptr)
            else:
                self._aside(partial(launch, self._stream.ptr), peers)
                self._seen |= links
            done = streams.mark(self._stream)
            streams.until(self.host, done, buffers, peers, self._comm.check_async_error)
            self._in_use = None
        except (library.load().NcclError, KeyError) as error:
            failure = library.explained(error, "moving data")
            self.close(failed=True)
            raise failure from None

    def _aside(self, call: Callable[[], object], peers: Sequence[int]) -> None:
        """Makes a call that sets up links, and so blocks until the peers make it too."""
        pending = self._helper.submit(call)
        self.host.until(pending.done, peers)
        pending.result()


class _Helper:
    """A thread for calls that may block. An executor's would keep the interpreter from exiting."""

    def __init__(self, device: int) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], object], Future[None]] | None]
        self._calls = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="mpicoll-nccl", daemon=True)
        self._device = device
        self._latest: Future[None] | None = None
        self._thread.start()

    def submit(self, call: Callable[[], object]) -> Future[None]:
        self._latest = Future()
        self._calls.put((call, self._latest))
        return self._latest

    def finish(self, call: Callable[[], object], seconds: float) -> None:
        """Makes a last call, and waits for it unless an earlier one is stuck."""
        stuck = self._latest is not None and not self._latest.done()
        self.submit(call)
        self._calls.put(None)
        self._thread.join(0 if stuck else seconds)

    def _work(self) -> None:
        while self._serve():
            pass

    def _serve(self) -> bool:
        if (job := self._calls.get()) is None:
            return False
        call, future = job
        try:
            cupy().cuda.runtime.setDevice(self._device)
            call()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)
        return True
