"""NCCL among ranks that each have a GPU of their own.

Its kernels go on the current stream. The host waits only where NCCL sets up a link, and then on a
helper thread, so that the call's deadline holds.

NCCL forbids an abort while a thread is inside one of the communicator's calls, and both an abort
and a destroy return only once every graph that has captured the communicator is gone.
"""

import queue
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpicoll._backends.gpu import chunks, encodings, library
from mpicoll._backends.gpu.base import DeviceTransport, own_copies
from mpicoll._backends.gpu.chunks import Chunk
from mpicoll._backends.gpu.library import BYTE
from mpicoll._backends.gpu.order import LaunchOrder
from mpicoll._backends.gpu.program import Pairs, Program, borrowed
from mpicoll._backends.gpu.transport import Flat, Host, Parts
from mpicoll._base import devices
from mpicoll._base.arrays import Array, cupy, same_elements
from mpicoll._base.pieces import cut
from mpicoll._schedule.ops import Reduction
from mpicoll.errors import NcclError

_STAGE_BYTES = 512 << 20  # To all peers together; it bounds the scratch memory for strided parts.
_LARGEST_CHUNK = 128 << 20
_SMALLEST_CHUNK = 1 << 20
_LARGEST_ALLGATHER = 1 << 30  # Bytes of a result that may pass whole through scratch memory.
_CLOSING_SECONDS = 10.0
_LEAVING_SECONDS = 1.0  # A thread that stays inside NCCL for longer is not waited for.


class _Call(NamedTuple):
    """A method of CuPy's communicator, and its arguments up to the stream."""

    name: str
    arguments: tuple[int, ...]

    @property
    def link(self) -> Hashable:
        """NCCL picks its algorithm, each with links of its own, by size, type and op."""
        if self.name in ("send", "recv"):
            return self.name, self.arguments[-1]
        return self.name, self.arguments[2].bit_length(), *self.arguments[3:]


class Nccl(DeviceTransport):
    name = "nccl"
    segment = 256 << 20
    stream_ordered = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.chunk_bytes = min(max(_STAGE_BYTES // self.size, _SMALLEST_CHUNK), _LARGEST_CHUNK)
        self._nccl, self._cuda = library.load(), cupy().cuda
        self._comm: Any = None
        self._closed, self._lock = False, threading.Lock()
        self._inside, self._freeing = threading.Lock(), threading.Event()
        self._seen: set[Hashable] = set()
        # Python starts no thread once it is exiting, so the one that closes is made now.
        self._helper, self._closer = _Helper(self.device), _Helper(self.device)

    def join(self, unique_id: object) -> Future[None]:
        """If another rank fails, this never ends. Neither does ``try_out``."""

        def join() -> None:
            with self._inside, library.failures("joining the communicator"):
                if not self._closed:
                    comm = self._nccl.NcclCommunicator(self.size, unique_id, self.rank)
                    self._comm = library.disowned(comm)

        return self._helper.submit(join)

    def try_out(self, turns: LaunchOrder) -> Future[None]:
        """Counts the ranks. NCCL connects them only in its first collective."""

        def count() -> None:
            stream = self._cuda.Stream(non_blocking=True)
            with devices.using(self.device, stream), library.failures("connecting to its peers"):
                x = self._trial = cupy().array(np.ones(1, np.int32), blocking=True)
                how = library.reduction("sum", x.dtype)
                assert how
                call = partial(self._comm.allReduce, x.data.ptr, x.data.ptr, 1, how.type, how.op)
                turns.follow(stream)
                self._post([call], stream.ptr)
                event = stream.record()
                while not devices.reached(event):
                    self.check()
                    time.sleep(1e-3)
                if (found := x.get()[0]) != self.size:
                    raise NcclError(f"a trial allreduce counted {found} ranks of {self.size}")

        return self._helper.submit(count)

    def check(self) -> None:
        with self._lock, library.failures("moving data"):
            if not self._closed:
                self._comm.check_async_error()

    def close(self, failed: bool) -> None:
        """Any thread may call it. What cannot end soon ends in the background, or never."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        freed = self._closer.submit(partial(self._free, failed))
        # Destroying waits for the node's other ranks, which may close much later.
        if self.stopped(_LEAVING_SECONDS) and not self.captured:
            wait([freed], _CLOSING_SECONDS)
        self._helper.stop()
        self._closer.stop()

    def stopped(self, seconds: float) -> bool:
        return self._freeing.wait(seconds)

    def _free(self, failed: bool) -> None:
        with self._inside:  # No thread goes in after this one, since it is closed.
            self._freeing.set()
        if self._comm is not None and failed:
            self._comm.abort()
        elif self._comm is not None and not self.captured:
            self._comm.destroy()

    def exchange(self, program: Program, sends: Parts, recvs: Parts) -> None:
        packing = own_copies(sends, recvs, self.rank)
        for stage in chunks.stages(sends, recvs, self.rank, self.chunk_bytes):
            unpacking: Pairs = []
            with program.scope():
                sent = {p: p.contiguous(program.memory, packing, True) for p in stage.leaving}
                calls = [
                    _Call("send", (sent[chunk].ptr, chunk.nbytes, BYTE, peer))
                    for peer, chunk in stage.sends.items()
                ]
                for peer, chunk in stage.recvs.items():
                    memory = chunk.contiguous(program.memory, unpacking, False)
                    calls.append(_Call("recv", (memory.ptr, chunk.nbytes, BYTE, peer)))
                program.copy(packing)
                self._group(program, calls, stage.peers)
                program.copy(unpacking)
            packing = []
        program.copy(packing)

    def broadcast(self, program: Program, parts: Sequence[Array], root: int) -> None:
        for chunk in chunks.cut(parts, _LARGEST_CHUNK):
            copies: Pairs = []
            with program.scope():
                address = chunk.contiguous(program.memory, copies, self.rank == root).ptr
                program.copy(copies if self.rank == root else [])
                arguments = address, address, chunk.nbytes, BYTE, root
                self._group(program, [_Call("broadcast", arguments)], self.others)
                program.copy([] if self.rank == root else copies)

    def allgather(
        self, program: Program, mine: Sequence[Array] | None, into: Sequence[Sequence[Array]]
    ) -> None:
        """Equal contributions take NCCL's ring, and the others an exchange."""
        cuts = [chunks.cut(parts, _LARGEST_ALLGATHER // self.size) for parts in into]
        if any(len(each) != 1 or each[0].nbytes != cuts[0][0].nbytes for each in cuts):
            super().allgather(program, mine, into)
            return
        slots = [chunk for (chunk,) in cuts]
        nbytes, memory = slots[0].nbytes, slots[0].in_place()
        own = slots[self.rank] if mine is None else Chunk([part for part in mine if part.nbytes])
        packing: Pairs = []
        unpacking: Pairs = []
        sent = own.contiguous(program.memory, packing, True)
        if not all(
            memory and (place := slot.in_place()) and place.ptr == memory.ptr + rank * nbytes
            for rank, slot in enumerate(slots)
        ):
            memory = program.memory(nbytes * self.size)
            for rank, slot in enumerate(slots):
                unpacking += slot.unpacking(memory + rank * nbytes)
        program.copy(packing)
        self._group(
            program, [_Call("allGather", (sent.ptr, memory.ptr, nbytes, BYTE))], self.others
        )
        program.copy(unpacking)

    def reduce(self, program: Program, flats: Sequence[Flat], root: int | None) -> None:
        """All that NCCL can reduce goes in one group."""
        flats = [flat for flat in flats if len(flat.x)]
        own = [flat for flat in flats if _can_reduce(flat.how)]
        calls = []
        for how, x, out in own:
            sent = _encode(program, how, x, out)
            arguments = sent.data.ptr, 0 if out is None else out.data.ptr, *_codes(how, len(x))
            rooted = root is not None and _Call("reduce", (*arguments, root))
            calls.append(rooted or _Call("allReduce", arguments))
        self._group(program, calls, self.others)
        for how, _, out in own:
            _decode(program, how, out)
        super().reduce(program, [flat for flat in flats if not _can_reduce(flat.how)], root)

    def reduce_scatter(
        self, program: Program, how: Reduction, pieces: Sequence[Array], out: Array
    ) -> None:
        """Equal pieces take NCCL's own call, and the others one group of a reduce for each."""
        lengths = list(map(len, pieces))
        if not _can_reduce(how) or not any(lengths):
            return super().reduce_scatter(program, how, pieces, out)
        whole = _joined(pieces)
        if whole is None:
            whole = program.empty((sum(lengths),), out.dtype, True)
            program.copy(list(zip(cut(whole, 0, lengths), pieces, strict=True)))
            whole = _encode(program, how, whole, whole)
        else:
            whole = _encode(program, how, whole, None)
        if len(set(lengths)) == 1:
            calls = [_Call("reduceScatter", (whole.data.ptr, out.data.ptr, *_codes(how, len(out))))]
        else:
            results = [out.data.ptr * (rank == self.rank) for rank in range(self.size)]
            calls = [
                _Call("reduce", (piece.data.ptr, results[rank], *_codes(how, len(piece)), rank))
                for rank, piece in enumerate(cut(whole, 0, lengths))
                if len(piece)
            ]
        self._group(program, calls, self.others)
        _decode(program, how, out)

    def _group(self, program: Program, calls: Sequence[_Call], peers: Sequence[int]) -> None:
        if calls:
            bound = [partial(getattr(self._comm, name), *arguments) for name, arguments in calls]
            links = {call.link for call in calls}
            if len(calls) > 1 and calls[0].name not in ("send", "recv"):
                links = {tuple(call.link for call in calls)}  # NCCL may fuse them, and pick anew.
            program.peers.update(peers)
            program.add(self._launch, bound, links, peers)

    def _launch(
        self, calls: Sequence[Callable[[int], None]], links: set[Hashable], peers: Sequence[int]
    ) -> None:
        stream = self._cuda.get_current_stream()
        try:
            if links <= self._seen:
                self._post(calls, stream.ptr)
            else:
                self._aside(partial(self._post, calls, devices.on_any_thread(stream).ptr), peers)
                self._seen |= links
        except (self._nccl.NcclError, KeyError) as error:
            raise library.explained(error, "moving data") from None

    def _post(self, calls: Sequence[Callable[[int], None]], stream: int) -> None:
        with self._inside:
            if self._closed:
                raise NcclError("NCCL's communicator has been aborted")
            if len(calls) == 1:
                return calls[0](stream)
            self._nccl.groupStart()
            try:
                for call in calls:
                    call(stream)
            finally:
                self._nccl.groupEnd()

    def _aside(self, call: Callable[[], object], peers: Sequence[int]) -> None:
        """Makes a call that sets up links, and so blocks until the peers make it too."""
        pending = self._helper.submit(call)
        self.host.turn.until(pending.done, peers)
        pending.result()


def _can_reduce(how: Reduction) -> bool:
    return bool(encodings.keys_for(how.name, how.wire) or library.reduction(how.name, how.wire))


def _codes(how: Reduction, length: int) -> tuple[int, int, int]:
    """NCCL's count, type and op."""
    wire, _ = encodings.keys_for(how.name, how.wire) or (how.wire, None)
    own = library.reduction(how.name, wire)
    assert own
    return length * own.per_item, own.type, own.op


def _encode(program: Program, how: Reduction, x: Array, room: Array | None) -> Array:
    """What NCCL reduces in place of ``x``. Keys are put in ``room``, or else in scratch memory."""
    if not (keys := encodings.keys_for(how.name, how.wire)):
        return x
    room = (program.empty_like(x) if room is None else room).view(keys[0])
    bits = room if same_elements(x, room) else x.view(keys[0])
    program.add(encodings.key_kernel(*keys), bits, room)
    return room


def _decode(program: Program, how: Reduction, out: Array | None) -> None:
    if (keys := encodings.keys_for(how.name, how.wire)) and out is not None and len(out):
        bits = out.view(keys[0])
        program.add(encodings.key_kernel(keys[0], None), bits, bits)


def _joined(pieces: Sequence[Array]) -> Array | None:
    """Flat pieces as one array, if they lie end to end."""
    first, *others = (piece for piece in pieces if len(piece))
    end = first.data.ptr + first.nbytes
    for piece in others:
        if piece.data.ptr != end:
            return None
        end += piece.nbytes
    return borrowed(first.data.ptr, (sum(map(len, pieces)),), first.dtype, first.data.device_id)


class _Helper:
    """A thread for calls that may block. An executor's would keep the interpreter from exiting."""

    def __init__(self, device: int) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], object], Future[None]] | None]
        self._calls = queue.SimpleQueue()
        self._device = device
        threading.Thread(target=self._work, name="mpicoll-nccl", daemon=True).start()

    def submit(self, call: Callable[[], object]) -> Future[None]:
        future: Future[None] = Future()
        self._calls.put((call, future))
        return future

    def stop(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        devices.adopt_thread()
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
