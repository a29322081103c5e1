from collections.abc import Sequence
from typing import Literal

def plan(
    shape: Sequence[int], itemsize: int, dst_strides: Sequence[int], src_strides: Sequence[int], /
) -> tuple[
    Literal["runs", "transpose", "interleave"], int, int, int, tuple[tuple[int, int, int], ...]
]: ...
