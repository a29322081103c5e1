"""Cuts the parts of an exchange into chunks: runs of bytes of a bounded size."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mpicoll._backends.gpu.transport import Parts, batches
from mpicoll._base.arrays import Array, cupy

ALIGNMENT = 16  # Of each view in a chunk, so that the widest loads serve.


class Chunk:
    """Views that travel end to end. Its layout follows from their shapes and dtypes alone."""

    def __init__(self, views: Sequence[Array]) -> None:
        self.views = views
        self.offsets = [0, *itertools.accumulate(aligned(view.nbytes) for view in views[:-1])]
        self.nbytes: int = self.offsets[-1] + views[-1].nbytes

    def in_place(self) -> Any:
        """The views' own memory if it has the chunk's layout already, else None."""
        view = self.views[0]
        return view.data if len(self.views) == 1 and view.flags.c_contiguous else None

    def packing(self, memory: Any) -> list[tuple[Array, Array]]:
        """The (dst, src) pairs that put the chunk at this device pointer."""
        array = cupy().ndarray
        return [
            (array(view.shape, view.dtype, memory + offset), view)
            for view, offset in zip(self.views, self.offsets, strict=True)
        ]

    def unpacking(self, memory: Any) -> list[tuple[Array, Array]]:
        return [(view, packed) for packed, view in self.packing(memory)]

    def contiguous(
        self, allocate: Callable[[int], Any], copies: list[tuple[Array, Array]], leaving: bool
    ) -> Any:
        """Device memory for the chunk. If that is not its own, adds the pairs to copy."""
        if (memory := self.in_place()) is None:
            memory = allocate(self.nbytes)
            copies += self.packing(memory) if leaving else self.unpacking(memory)
        return memory


class Stage(NamedTuple):
    """At most one chunk to and from each peer. Peers that get the same parts share a chunk."""

    sends: dict[int, Chunk]
    recvs: dict[int, Chunk]

    @property
    def leaving(self) -> list[Chunk]:
        return list(dict.fromkeys(self.sends.values()))

    @property
    def peers(self) -> list[int]:
        return sorted({*self.sends, *self.recvs})


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def cut(parts: Sequence[Array], most: int) -> list[Chunk]:
    """Chunks of at most ``most`` bytes."""
    parts = [part if part.itemsize <= most else _by_byte(part) for part in parts if part.nbytes]
    chunks = []
    for batch in batches(parts, most):
        views: list[Array] = []
        held = 0
        for view in batch:  # Padding can take a batch of small views past the limit.
            if views and held + view.nbytes > most:
                chunks.append(Chunk(views))
                views, held = [], 0
            views.append(view)
            held += aligned(view.nbytes)
        if views:
            chunks.append(Chunk(views))
    return chunks


def stages(sends: Parts, recvs: Parts, rank: int, most: int) -> Iterator[Stage]:
    """The exchange with other ranks. Both ends of a chunk put it in the same stage."""
    by_list: dict[int, list[Chunk]] = {}
    for peer, parts in (*sends.items(), *recvs.items()):
        if peer != rank and id(parts) not in by_list:
            by_list[id(parts)] = cut(parts, most)
    sides = [
        {peer: by_list[id(parts)] for peer, parts in side.items() if peer != rank}
        for side in (sends, recvs)
    ]
    for k in range(max(map(len, by_list.values()), default=0)):
        yield Stage(*({p: row[k] for p, row in side.items() if k < len(row)} for side in sides))


def _by_byte(part: Array) -> Array:
    return cupy().ndarray((*part.shape, part.itemsize), "u1", part.data, (*part.strides, 1))
