"""Permutations and concatenations on rank 0's GPU, beside CuPy, torch and a plain copy.

Times include the host's. A case's size is that of its result, give or take an odd width.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpicoll import strided
from mpicoll._base.arrays import Array, cupy
from mpicoll._tools.bench import Bench, Case, Contender, KiB, MiB, gpu
from mpicoll.strided._gpu import copy_bytes

DEVICE = "gpu"

_CALLS = 10
_DTYPES = ("uint8", "float16", "float32", "float64", "complex128")
_Contest = Iterator[Sequence[Contender]]

# Given a number of elements: the source's shape, and the order of its axes in the result.
_PERMUTATIONS: dict[str, Callable[[int], tuple[tuple[int, ...], tuple[int, ...]]]] = {
    "transpose": lambda n: ((_side(n, 2), n // _side(n, 2)), (1, 0)),
    "transpose odd": lambda n: ((_side(n, 2) - 3, n // _side(n, 2) + 1), (1, 0)),
    "3 channels first": lambda n: ((n // 12 * 4, 3), (1, 0)),
    "3 channels last": lambda n: ((3, n // 12 * 4), (1, 0)),
    "reverse 3 axes": lambda n: ((_side(n, 3), _side(n, 3), n // _side(n, 3) ** 2), (2, 1, 0)),
    "swap outer axes": lambda n: ((_side(n, 3), _side(n, 3), n // _side(n, 3) ** 2), (1, 0, 2)),
}
# Given the elements in one of 8 parts: its shape, and the axis.
_CONCATENATIONS: dict[str, Callable[[int], tuple[tuple[int, int], int]]] = {
    "rows": lambda n: ((n // _side(n, 2), _side(n, 2)), 0),
    "wide": lambda n: ((n // _side(n, 2), _side(n, 2)), 1),
    "odd width": lambda n: ((n // _side(n, 2), _side(n, 2) - 3), 1),
    "narrow": lambda n: ((n // 2, 2), 1),
}


def cases(bench: Bench) -> Iterator[Case]:
    gpu.need_gpus(bench)
    torch = gpu.optional(bench, "torch", lambda torch: torch.cuda.is_available())
    for nbytes in bench.sizes(256 * MiB, quick=[64 * KiB]):
        for dtype in ["float32"] if bench.quick else _DTYPES:
            count = nbytes // np.dtype(dtype).itemsize
            for name, geometry in _PERMUTATIONS.items():
                setup = partial(_permute, torch, dtype, *geometry(count))
                yield Case(f"{name} {dtype}", nbytes, setup, solo=True)
            for name, part in _CONCATENATIONS.items():
                setup = partial(_concatenate, torch, dtype, 8, *part(count // 8))
                yield Case(f"concatenate {name} {dtype}", nbytes, setup, solo=True)
    shape = (2, 16) if bench.quick else (64, 256)
    setup = partial(_concatenate, torch, "float32", 512, shape, 1)
    yield Case("concatenate 512 pieces", 512 * 4 * math.prod(shape), setup, solo=True)


def _side(count: int, axes: int) -> int:
    """A power of two near the side of a cube with this many elements."""
    return 1 << max((count.bit_length() - 1) // axes, 2)


def _permute(torch: Any, dtype: str, shape: tuple[int, ...], order: tuple[int, ...]) -> _Contest:
    source = cupy().empty(shape, dtype)
    view = source.transpose(order)
    out = cupy().empty(view.shape, dtype)
    ways = {
        "mpicoll": partial(strided.copy, out, view),
        "CuPy": partial(cupy().copyto, out, view),
    }
    if torch:
        ways["torch"] = partial(torch.from_dlpack(out).copy_, torch.from_dlpack(view))
    yield _contenders(ways, source, out, lambda: view)


def _concatenate(torch: Any, dtype: str, count: int, shape: tuple[int, int], axis: int) -> _Contest:
    source = cupy().empty((count, *shape), dtype)
    parts = list(source)
    out = cupy().concatenate(parts, axis)
    ways = {
        "mpicoll": partial(strided.concatenate, parts, axis, out=out),
        "CuPy": partial(cupy().concatenate, parts, axis, out=out),
    }
    if torch:
        tensors = [torch.from_dlpack(part) for part in parts]
        ways["torch"] = partial(torch.cat, tensors, axis, out=torch.from_dlpack(out))
    yield _contenders(
        ways, source, out, lambda: cupy().moveaxis(source, 0, axis).reshape(out.shape)
    )


def _contenders(
    ways: dict[str, Any], source: Array, out: Array, expected: Callable[[], Array]
) -> list[Contender]:
    def prepare(span: int) -> None:
        source.reshape(-1)[...] = cupy().arange(span, span + source.size) % 251
        gpu.finish()

    def contender(name: str, call: Callable[[], object], want: Callable[[], Array]) -> Contender:
        return Contender(
            name,
            gpu.repeated(call, _CALLS),
            lambda _: bool((out == want()).all()),
            prepare,
            calls=_CALLS,
            yardstick=name not in ways,
        )

    plain = partial(copy_bytes, out.data.ptr, source.data.ptr, out.nbytes)
    return [
        *(contender(name, call, expected) for name, call in ways.items()),
        contender("plain copy", plain, lambda: source.reshape(out.shape)),
    ]
