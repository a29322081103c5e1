from collections.abc import Callable, Sequence
from typing import Any, Literal

from numpy.typing import NDArray

STREAM_FROM: int
BYTES_PER_THREAD: int
MOST_THREADS: int

def plan(
    shape: Sequence[int], itemsize: int, dst_strides: Sequence[int], src_strides: Sequence[int], /
) -> tuple[
    Literal["runs", "transpose", "interleave"], int, int, int, tuple[tuple[int, int, int], ...]
]: ...
def join(
    dst: NDArray[Any], parts: tuple[NDArray[Any], ...], axis: int, streaming: bool, threads: int, /
) -> None: ...
def copy_if_short(dst: object, src: object, /) -> bool: ...
def concatenate(
    parts: object, axis: object, out: object, threads_for: Callable[[int], int], /
) -> NDArray[Any] | None: ...
def assemble(
    pieces: object, shape: object, out: object, threads_for: Callable[[int], int], /
) -> NDArray[Any] | None: ...
def simd_levels() -> tuple[str, ...]: ...
def use_simd(name: str, /) -> None: ...
