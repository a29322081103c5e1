"""Rank 0's decision on who writes which block, and where."""

import heapq
from collections.abc import Mapping
from typing import Any, NamedTuple

from mpicoll.io._arrays import dtypes, tiles
from mpicoll.io._arrays.joining import Joined
from mpicoll.io._arrays.plain import Key
from mpicoll.io._checkpoint import manifest

# Small chunks let a rank skip more of what it does not need, but make the manifest longer.
_SMALLEST_CHUNK = 64 << 10
_CHUNKS_WANTED = 1 << 16


class Plan(NamedTuple):
    """What all ranks need. Their files hold the arrays in this order."""

    #: Each array's key and dtype, and who writes it. None stands for each rank that has a block.
    arrays: list[tuple[Any, dtypes.DType, int | None]]
    chunk_bytes: int


def make(joined: Mapping[Key, Joined], size: int) -> Plan:
    arrays, total = [], 0
    # A heap. Short arrays go to one rank, so that they are read from one file.
    loads = [(0, rank, 0) for rank in range(size)]
    for key, array in joined.items():
        total += (nbytes := array.nbytes)
        writer = None
        if array.boxes is None:
            _, writer, load = loads[0]
            heapq.heapreplace(loads, ((load + nbytes) // tiles.LARGE_BYTES, writer, load + nbytes))
        arrays.append((key[:], array.dtype, writer))
    chunk_bytes = 1 << (total // _CHUNKS_WANTED).bit_length()
    chunk_bytes = min(max(chunk_bytes, _SMALLEST_CHUNK), manifest.LARGEST_CHUNK)
    if (least := total // chunk_bytes * 16 // 3) > manifest.MOST_BYTES:  # Checksums, in base64.
        raise manifest.too_long(f"the manifest of {total} bytes", least)
    return Plan(arrays, chunk_bytes)
