"""Tells a step that is like the last, which then needs no full checks."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._layout import Layout
from mpicoll.io._arrays import memory
from mpicoll.io._arrays.values import Block


class Summary(NamedTuple):
    """A step of plain NumPy arrays and numbers, unchecked."""

    #: All that the full checks look at, but for the numbers.
    form: list[Hashable]
    #: Of the values that must be equal on all ranks.
    checksum: int
    arrays: list[Array]


def summary(values: Any) -> Summary | None:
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
    return Summary(form, checksum, arrays)


def _place(block: Block) -> bytes | None:
    """Bytes, since the caller may change the attributes in place."""
    layout = block.layout._digest if isinstance(block.layout, Layout) else block.layout
    with contextlib.suppress(Exception):  # The full checks say what is wrong.
        return pickle.dumps(
            (type(block.layout).__name__, layout, block.axis, block.dims, block.attrs)
        )
    return None
