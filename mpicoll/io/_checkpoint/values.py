"""What one rank passes to ``save``: checked, and summed up for comparison with the others'."""

from __future__ import annotations

import hashlib
import json
import reprlib
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from crc32c import crc32c

from mpicoll._base.arrays import Array, as_array, native
from mpicoll._base.pieces import checked_axis
from mpicoll._layout import Layout
from mpicoll.io._checkpoint import dtypes, memory, scalars
from mpicoll.io._together import Shown


class Block:
    """Marks ``x`` as this rank's part of a larger array.

    ``Block(x, layout)`` says that it is the rank's box of ``layout``; ``x`` may have extra leading
    axes. ``Block(x, axis=0)`` says that the ranks' pieces follow one another along that axis, in
    rank order. A part may be empty. ``x`` is not copied.
    """

    __module__ = "mpicoll.io"
    __slots__ = ("axis", "layout", "x")

    def __init__(self, x: Any, layout: Layout | None = None, *, axis: int | None = None) -> None:
        # Checked by save, where one rank's mistake can be reported to all.
        self.x = x
        self.layout = layout
        self.axis = 0 if layout is None and axis is None else axis

    def __repr__(self) -> str:
        where = f"axis={self.axis}" if self.layout is None else repr(self.layout)
        return f"Block(<{type(self.x).__name__} of shape {getattr(self.x, 'shape', '?')}>, {where})"


class Part(NamedTuple):
    """What rank 0 must know of each rank's array."""

    kind: Literal["block", "array", "scalar"]
    shape: tuple[int, ...]
    dtype: dtypes.DType
    axis: int | None = None


class Values:
    """One rank's values by kind, each in the order given."""

    def __init__(self, values: Any, rank: int, size: int) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f"values must be a dict by name, not a {type(values).__name__}")
        self._rank, self._size = rank, size
        self.names: list[str] = []
        self.plain: dict[str, Any] = {}
        self.arrays: dict[str, Array] = {}
        self.parts: dict[str, Part] = {}
        self.layouts: dict[str, Layout] = {}
        self.settings: dict[str, Hashable] = {}  # These must be equal on all ranks.
        for name, value in values.items():
            if not isinstance(name, str):
                raise TypeError(f"the name {name!r} is not a string")
            name = str.__str__(name)
            self.names.append(name)
            if isinstance(value, Block):
                setting = self._add_block(name, value)
            elif isinstance(value, scalars.KINDS) and not isinstance(value, np.generic):
                setting = self._add_plain(name, value)
            else:
                setting = self._add_whole(name, value)
            self.settings[f"value {name!r}"] = setting

    def _add_plain(self, name: str, value: Any) -> Hashable:
        try:
            # A copy, which the caller may go on changing while a background save runs.
            self.plain[name] = scalars.decode(scalars.encode(value))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name!r} cannot be stored: {error}") from None
        text = json.dumps(scalars.encode(value, ordered=False))
        digest = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
        return Shown(digest, text if len(text) <= 60 else f"{text[:40]}... checksum {digest[:8]}")

    def _add_whole(self, name: str, value: Any) -> Hashable:
        x = self._add_array(name, value)
        is_scalar = isinstance(value, np.generic)
        self.parts[name] = Part("scalar" if is_scalar else "array", x.shape, x.dtype)
        checksum = _fingerprint(x) if self._size > 1 else 0
        text = repr(value) if is_scalar else f"{x.dtype}{list(x.shape)}, checksum {checksum:08x}"
        return Shown((is_scalar, x.shape, native(x.dtype), checksum), text)

    def _add_block(self, name: str, block: Block) -> Hashable:
        x, layout = self._add_array(name, block.x), block.layout
        if layout is None:
            axis = checked_axis(block.axis, x.ndim, repr(name))
            self.parts[name] = Part("block", x.shape, x.dtype, axis)
            return f"Block(x, axis={axis})"
        if block.axis is not None:
            raise TypeError(f"the Block {name!r} has both a layout and an axis; give only one")
        check_layout(name, layout, self._size)
        local = layout.local_shape(self._rank)
        if x.shape[max(x.ndim - len(local), 0) :] != local:
            raise ValueError(
                f"{name!r} has shape {x.shape}, but {layout!r} gives this rank a block of shape "
                f"{local}. If the array has halos, pass a view without them."
            )
        self.parts[name] = Part("block", x.shape, x.dtype)
        self.layouts[name] = layout
        return Shown(layout._digest, f"Block(x, {layout!r})")

    def _add_array(self, name: str, value: Any) -> Array:
        x = self.arrays[name] = as_array(value, "save", repr(name))
        dtypes.encode(x.dtype)
        return x


def check_layout(name: str, layout: Any, size: int) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"the layout of {name!r} is {reprlib.repr(layout)}, not a mpicoll.Layout")
    if layout.size != size:
        raise ValueError(
            f"the layout of {name!r} is {layout!r}, which is for {layout.size} ranks, not {size}"
        )


def _fingerprint(x: Array) -> int:
    """A checksum of the elements, whatever their order in memory, byte order and padding."""
    dtype, checksum = native(x.dtype), 0
    mask = dtypes.significant(dtype)
    if mask.all():
        for piece in memory.stream(x, dtype):
            checksum = crc32c(piece, checksum)
        return checksum
    for piece in memory.staged(x, dtype):
        items = np.frombuffer(piece, np.uint8).reshape(-1, dtype.itemsize)
        items &= mask
        checksum = crc32c(piece, checksum)
    return checksum
