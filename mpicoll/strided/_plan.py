"""The copy planner's result, for executors that are written in Python."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from mpicoll._core import _copy


class CopyAxis(NamedTuple):
    """A length of at least 2, and a stride in bytes on each side."""

    length: int
    dst: int
    src: int


class CopyPlan(NamedTuple):
    """A strided copy in canonical form.

    ``item`` is the longest run of bytes that is contiguous on both sides, or 0 if there is nothing
    to copy. The offsets lead from each array's pointer to its first item. ``axes`` are merged where
    both sides allow, and ordered by their strides in the destination, which are positive and
    rising. Strides in the source may be negative or zero.

    ``method`` is ``"transpose"`` if items have 1, 2, 4, 8 or 16 bytes and each side is contiguous
    along axes of its own for at least 8 items, the source for 16 bytes too; else ``"interleave"``
    if items under 16 bytes are contiguous in the destination and close together in the source;
    else ``"runs"``.
    """

    method: Literal["runs", "transpose", "interleave"]
    item: int
    dst_offset: int
    src_offset: int
    axes: tuple[CopyAxis, ...]


def plan(
    shape: Sequence[int], itemsize: int, dst_strides: Sequence[int], src_strides: Sequence[int]
) -> CopyPlan:
    """Plans a copy from its geometry alone. Strides are in bytes."""
    method, item, dst_offset, src_offset, axes = _copy.plan(
        shape, itemsize, dst_strides, src_strides
    )
    return CopyPlan(method, item, dst_offset, src_offset, tuple(map(CopyAxis._make, axes)))
