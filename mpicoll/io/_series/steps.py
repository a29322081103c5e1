"""What keeps a step cheap: knowing one that is like the last, and gathering a short one."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._layout import Layout
from mpicoll.io._arrays import memory, tiles
from mpicoll.io._arrays.values import Block
from mpicoll.io._writers.content import Held

if TYPE_CHECKING:
    from mpicoll._api.communicator import Communicator


class Glance(NamedTuple):
    """A step of plain NumPy arrays and numbers, unchecked."""

    #: All that the full checks look at, but for the numbers.
    form: list[Hashable]
    #: Of the values that must be equal on all ranks.
    checksum: int
    arrays: list[Array]


def glance(values: Any) -> Glance | None:
    """None for a step with anything else, which gets the full checks each time."""
    if type(values) is not dict:
        return None
    form: list[Hashable] = []
    checksum, arrays = 0, []
    for name, value in values.items():
        is_block = type(value) is Block
        x = value.x if is_block else value
        if type(x) in (bool, int, float) or isinstance(x, np.generic):
            x = np.asarray(x)
        if type(x) is not np.ndarray or x.dtype.hasobject:
            return None
        if not is_block:
            checksum, place = memory.fingerprint(x, checksum), None
        elif (place := _place(value)) is None:
            return None
        form.append((name, x.shape, x.dtype, place))
        arrays.append(x)
    return Glance(form, checksum, arrays)


def _place(block: Block) -> bytes | None:
    """Bytes, since the caller may change the attributes in place."""
    layout = block.layout._digest if isinstance(block.layout, Layout) else block.layout
    with contextlib.suppress(Exception):  # The full checks say what is wrong.
        return pickle.dumps(
            (type(block.layout).__name__, layout, block.axis, block.dims, block.attrs)
        )
    return None


def gathered(comm: Communicator | None, arrays: Mapping[str, Held]) -> dict[str, Held]:
    """Collective. Rank 0 gets each array whole, flat and on the host."""
    found = {}
    for name, (x, shape, dtype, boxes, labels) in arrays.items():
        is_split = comm is not None and boxes is not None and comm.size > 1
        if x.size and not memory.is_flat(x, dtype):
            x = memory.snapshot(x, dtype)
        if 0 in shape:
            x = np.empty(shape, dtype)
        elif is_split:
            assert comm is not None and boxes is not None
            layout = _layout(shape, comm.size, boxes.tobytes())
            mine = x if x.size else np.empty(tiles.shape_of(tiles.box_at(boxes, comm.rank)), dtype)
            x = comm.assemble(mine, layout, root=0)
        found[name] = Held(x, shape, dtype, None, labels)
    return found


@functools.lru_cache(maxsize=64)
def _layout(shape: tuple[int, ...], size: int, boxes: bytes) -> Layout:
    table = np.frombuffer(boxes, np.int64).reshape(size, len(shape), 2)
    return Layout.from_boxes(shape, [tiles.within(box) for box in tiles.boxes_in(table)])
