"""Reductions that fold strictly from rank 0 upwards, as NumPy would fold the stacked arrays.

They serve a caller's own ufunc, of which nothing is known: regrouping it might change the result.
"""

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._base.pieces import cut, even_sizes
from mpicoll._transport.base import Transport
from mpicoll._transport.fold import Fold
from mpicoll._transport.steps import Steps


def reduce(
    transport: Transport, fold: Fold, x: Array, out: Array | None, root: int | None
) -> Steps[None]:
    sizes = even_sizes(len(x), transport.size)
    shares = cut(np.empty_like(x) if out is None else out, 0, sizes)
    own = shares[transport.rank]
    yield from transport.reduce_scatter(fold, cut(x, 0, sizes), own)
    if root is None:
        yield from transport.allgather(None, [[share] for share in shares])
    elif root == transport.rank:
        yield from transport.exchange({}, {r: [s] for r, s in enumerate(shares) if r != root})
    else:
        yield from transport.exchange({root: [own]}, {})


def scan(transport: Transport, fold: Fold, x: Array, out: Array, exclusive: bool) -> Steps[None]:
    rank = transport.rank
    before, prefix = np.empty_like(x), np.empty_like(x) if exclusive else out
    if rank:
        yield from transport.exchange({}, {rank - 1: [before]})
    fold(prefix, [before, x] if rank else [x])
    if rank + 1 < transport.size:
        yield from transport.exchange({rank + 1: [prefix]}, {})
    if exclusive and rank:
        out[...] = before
