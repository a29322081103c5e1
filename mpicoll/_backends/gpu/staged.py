"""Device arrays by way of pinned host memory and the host's transport. It works everywhere."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._backends.gpu import streams
from mpicoll._backends.gpu.base import HostDriven
from mpicoll._backends.gpu.chunks import Chunk, Stage, cut
from mpicoll._backends.gpu.program import Program
from mpicoll._backends.gpu.transport import Host, Parts
from mpicoll._base.arrays import Array, cupy
from mpicoll.strided._gpu import copy_bytes, copy_disjoint

_STAGE_BYTES = 32 << 20  # To all peers together.
_LARGEST_CHUNK = 4 << 20
_SMALLEST_CHUNK = 64 << 10


class _Fetched(NamedTuple):
    """A stage whose leaving chunks are on the host once the event has passed."""

    stage: Stage
    event: Any
    buffers: dict[Chunk, Array]


class Staged(HostDriven):
    """While the host moves one stage, the GPU delivers the one before and fetches the next."""

    name = "host"
    segment = 64 << 20

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.chunk_bytes = min(max(_STAGE_BYTES // host.size, _SMALLEST_CHUNK), _LARGEST_CHUNK)

    def move(self, stages: Sequence[Stage]) -> None:
        self._pipeline(stages, self.host.trade)

    def broadcast(self, program: Program, parts: Sequence[Array], root: int) -> None:
        def spread(leaving: Parts, arrived: Parts) -> None:
            self.host.spread((leaving or arrived)[root][0], root)

        sides = [{root: chunk} for chunk in cut(parts, _LARGEST_CHUNK)]
        stages = [Stage(each, {}) if self.rank == root else Stage({}, each) for each in sides]
        program.add(self._pipeline, stages, spread)

    def _pipeline(self, stages: Sequence[Stage], carry: Callable[[Parts, Parts], None]) -> None:
        fetches = map(_fetch, stages)
        coming, current = next(fetches, None), None
        try:
            while coming:
                current, coming = coming, next(fetches, None)
                stage, event, buffers = current
                streams.until(self.host, event, [self.rank])
                arrived = {peer: [_pinned(chunk.nbytes)] for peer, chunk in stage.recvs.items()}
                carry({peer: [buffers[chunk]] for peer, chunk in stage.sends.items()}, arrived)
                _deliver(stage, arrived)
        except BaseException:
            streams.hold((current, coming))
            raise


def _pinned(nbytes: int) -> Array:
    return np.frombuffer(cupy().cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)


def _fetch(stage: Stage) -> _Fetched:
    copies: list[tuple[Array, Array]] = []
    memories = {p: p.contiguous(cupy().cuda.alloc, copies, leaving=True) for p in stage.leaving}
    copy_disjoint(copies)
    buffers = {chunk: _pinned(chunk.nbytes) for chunk in memories}
    for chunk, memory in memories.items():
        copy_bytes(buffers[chunk].ctypes.data, memory.ptr, chunk.nbytes)
    return _Fetched(stage, cupy().cuda.get_current_stream().record(), buffers)


def _deliver(stage: Stage, arrived: dict[int, list[Array]]) -> None:
    copies: list[tuple[Array, Array]] = []
    for peer, chunk in stage.recvs.items():
        memory = chunk.contiguous(cupy().cuda.alloc, copies, leaving=False)
        copy_bytes(memory.ptr, arrived[peer][0].ctypes.data, chunk.nbytes)
    copy_disjoint(copies)
    # The pool of pinned memory knows nothing of streams.
    streams.hold(arrived)
