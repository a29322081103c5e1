"""Writes one block as a ``.npy`` file, and checksums it on the way."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mpicoll.io import _messages
from mpicoll.io._arrays import dtypes, memory
from mpicoll.io._checkpoint.checksums import crc32c
from mpicoll.io._formats import npy
from mpicoll.io._storage import Storage

# This much is checksummed and then written, while it is still in the cache.
WINDOW_BYTES = 1 << 20
# After each write a background thread waits for its turn at the GIL, so it makes fewer.
BACKGROUND_WINDOW_BYTES = 16 << 20


def write(
    storage: Storage, path: str, x: Any, dtype: dtypes.DType, chunk_bytes: int, window_bytes: int
) -> tuple[int, bytes]:
    """Gives the length of the header, and the checksums."""
    head = npy.header(dtype, x.shape)
    checksums = [crc32c(head)]
    room = 0  # In the last chunk.
    with _messages.naming(path), storage.create(path, len(head) + x.nbytes) as put:
        put(memoryview(head))
        for window in _windows(memory.stream(x, dtype), len(head), window_bytes):
            rest = window
            while rest:
                if not room:
                    checksums.append(0)
                    room = chunk_bytes
                part, rest = rest[:room], rest[room:]
                checksums[-1] = crc32c(part, checksums[-1])
                room -= len(part)
            put(window)
    return len(head), np.array(checksums, "<u4").tobytes()


def _windows(pieces: Iterable[memoryview], position: int, size: int) -> Iterator[memoryview]:
    """Cuts at multiples of ``size`` in the file, so that writes fill whole pages and stripes."""
    for piece in pieces:
        while piece:
            window = piece[: size - position % size]
            piece, position = piece[len(window) :], position + len(window)
            yield window
