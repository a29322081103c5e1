"""The executor of strided copies for NumPy arrays, whose shapes and dtypes have been checked."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._base import cpus
from mpicoll._base.arrays import has_holes, same_elements
from mpicoll._core import _copy

# How hard NumPy may try to prove that two arrays within the same bounds share no byte.
_OVERLAP_EFFORT = 10_000


def copy(dst: NDArray[Any], src: NDArray[Any]) -> None:
    """Copies as if all of ``src`` were read first."""
    if np.may_share_memory(dst, src):
        if same_elements(dst, src):
            return
        src = apart_from(dst, src)
    join(dst, (src,), 0)


def apart_from(dst: NDArray[Any], src: NDArray[Any]) -> NDArray[Any]:
    """``src``, or a copy of it if writing to ``dst`` might change it."""
    with contextlib.suppress(np.exceptions.TooHardError):
        if not np.shares_memory(dst, src, max_work=_OVERLAP_EFFORT):  # type: ignore[arg-type]
            return src
    spare = np.empty_like(src)
    join(spare, (src,), 0)
    return spare


def join(dst: NDArray[Any], parts: Sequence[NDArray[Any]], axis: int, field: bool = False) -> None:
    """Fills ``dst`` with parts that do not overlap it. A ``field`` shares its lines with others."""
    if has_holes(dst.dtype):
        # Bytes between fields may be someone else's, as in the view records[["x", "z"]].
        for name in dst.dtype.names or ():
            join(dst[name], [part[name] for part in parts], axis, field=True)
        return
    if not dst.ndim:
        dst, parts = dst[None], [parts[0][None]]
    streaming = not field and dst.nbytes >= _copy.STREAM_FROM
    _copy.join(dst, tuple(parts), axis, streaming, threads_for(dst.nbytes))


def threads_for(nbytes: int) -> int:
    """As many threads as have enough to copy and a core to themselves."""
    useful = min(nbytes // _copy.BYTES_PER_THREAD, _copy.MOST_THREADS)
    if useful < 2:
        return 1
    limit = os.environ.get("MPICOLL_COPY_THREADS", "").strip() or str(useful)
    if not limit.isdecimal() or not int(limit):
        raise ValueError(f"MPICOLL_COPY_THREADS is {limit!r}, but must be a positive integer")
    return min(useful, int(limit), cpus.own_cores())
