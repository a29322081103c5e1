"""Permutations and concatenations on one core of rank 0, beside NumPy and a plain copy.

Every contender writes into memory that has been touched before. A case's size is that of its
result, give or take the rounding of its sides.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from mpicoll import strided
from mpicoll._tools.bench import Bench, Case, Contender, KiB, MiB

_Contest = Iterator[Sequence[Contender]]

_DTYPES = ("uint8", "float16", "float32", "float64", "complex128")

# In a shape, these sides are as long as the size needs: powers of two, or odd numbers.
_POWER, _ODD = -2, -1

# The source's shape, and the order of its axes in the result.
_PERMUTATIONS = {
    "2-d": ((_POWER, _POWER), (1, 0)),
    "2-d odd": ((_ODD, _ODD), (1, 0)),
    "2-d 100 rows": ((100, _ODD), (1, 0)),
    "2-d 100 columns": ((_ODD, 100), (1, 0)),
    "2-d 3 rows": ((3, _POWER), (1, 0)),
    "2-d 3 columns": ((_ODD, 3), (1, 0)),
    "2-d 13 rows": ((13, _ODD), (1, 0)),
    "2-d 13 columns": ((_POWER, 13), (1, 0)),
    "3-d reversed": ((_POWER,) * 3, (2, 1, 0)),
    "3-d inner pair odd": ((_ODD,) * 3, (0, 2, 1)),
    "3-d outer pair odd": ((_ODD,) * 3, (1, 0, 2)),
    "3-d image": ((_ODD, _ODD, 3), (1, 0, 2)),
    "3-d small matrices": ((_ODD, 5, 7), (0, 2, 1)),
    "3-d short ends": ((5, _ODD, 3), (2, 1, 0)),
    "4-d": ((_POWER,) * 4, (1, 3, 0, 2)),
    "4-d channels last": ((_ODD, 24, _ODD, _ODD), (0, 2, 3, 1)),
    "5-d reversed": ((_POWER,) * 5, (4, 3, 2, 1, 0)),
    "5-d odd": ((_ODD,) * 5, (3, 0, 4, 2, 1)),
}
# A part's shape, the axis, and the parts' lengths on it as multiples of the shape's.
_CONCATENATIONS = {
    "rows": ((_POWER, _POWER), 0, [1] * 8),
    "wide": ((_ODD, _ODD), 1, [1] * 8),
    "middle axis": ((_ODD, 3, 10), 1, [1] * 6),
    "2 columns": ((_POWER, 1), 1, [1] * 2),
    "3 columns": ((_ODD, 1), 1, [1] * 3),
    "12 columns": ((_ODD, 1), 1, [1] * 12),
    "256 columns": ((_POWER, 1), 1, [1] * 256),
    "4 pairs": ((_POWER, 2), 1, [1] * 4),
    "uneven narrow": ((_ODD, 1), 1, [1, 3, 2, 7]),
    "uneven many": ((_ODD, 1), 1, [1, 3, 2, 7] * 10),
    "uneven wide": ((_ODD, 1), 1, [1, 50, 300, 17]),
}


def cases(bench: Bench) -> Iterator[Case]:
    for side in 8, 64:
        setup = partial(_permute, np.dtype(float), (side, side), (1, 0))
        yield Case(f"small transpose {side} x {side}", 8 * side * side, setup, solo=True)
    for nbytes in bench.sizes(64 * MiB, quick=[32 * KiB]):
        for dtype in map(np.dtype, ["float32"] if bench.quick else _DTYPES):
            count = nbytes // dtype.itemsize
            for name, (sides, order) in _PERMUTATIONS.items():
                setup = partial(_permute, dtype, _shape(sides, count), order)
                yield Case(f"permute {name} {dtype}", nbytes, setup, solo=True)
            for name, (sides, axis, lengths) in _CONCATENATIONS.items():
                shape = _shape(sides, count // sum(lengths))
                setup = partial(_concatenate, dtype, shape, axis, lengths)
                yield Case(f"concatenate {name} {dtype}", nbytes, setup, solo=True)


def _shape(sides: Sequence[int], count: int) -> tuple[int, ...]:
    """Fills in the open sides, about equally, for about ``count`` elements."""
    shape = list(sides)
    for axis, side in enumerate(sides):
        if side < 0:
            left = max(count / math.prod(n for n in shape if n > 0), 1)
            root = left ** (1 / sum(n < 0 for n in shape))
            shape[axis] = 2 ** round(math.log2(root)) if side == _POWER else math.ceil(root) | 1
    return tuple(shape)


def _permute(dtype: np.dtype[Any], shape: tuple[int, ...], order: tuple[int, ...]) -> _Contest:
    source = np.empty(shape, dtype)
    view = source.transpose(order)
    out = np.empty(view.shape, dtype)
    yield _contest(source, out, partial(strided.copy, out, view), partial(np.copyto, out, view))


def _concatenate(
    dtype: np.dtype[Any], shape: tuple[int, ...], axis: int, lengths: Sequence[int]
) -> _Contest:
    unit = math.prod(shape)
    source = np.empty(unit * sum(lengths), dtype)
    stretched = (*shape[:axis], -1, *shape[axis + 1 :])
    parts = [x.reshape(stretched) for x in strided.split(source, sizes=[unit * n for n in lengths])]
    out = np.empty_like(source).reshape(stretched)
    ours = partial(strided.concatenate, parts, axis, out=out)
    yield _contest(source, out, ours, partial(np.concatenate, parts, axis, out=out))


def _contest(
    source: NDArray[Any], out: NDArray[Any], ours: Callable[[], Any], numpy: Callable[[], Any]
) -> list[Contender]:
    """Each span adds its number to every byte of the source, and so of the right result."""
    read, written = (x.reshape(-1).view(np.uint8) for x in (source, out))
    read[:] = original = np.random.default_rng(0).integers(0, 256, read.size, np.uint8)
    numpy()
    reordered = written.copy()
    added = np.uint8(0)

    def prepare(span: int) -> None:
        nonlocal added
        added = np.uint8(1 + span % 255)
        np.add(original, added, out=read)

    def equals(expected: NDArray[np.uint8]) -> Callable[[object], bool]:
        return lambda _: np.array_equal(written - added, expected)

    one_thread = partial(mock.patch.dict, os.environ, MPICOLL_COPY_THREADS="1")
    plain = partial(np.copyto, written, read)
    return [
        Contender("mpicoll", ours, equals(reordered), prepare, turn=one_thread),
        Contender("NumPy", numpy, equals(reordered), prepare),
        Contender("plain copy", plain, equals(original), prepare, yardstick=True),
    ]
