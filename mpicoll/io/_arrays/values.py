"""What one rank passes to be stored: checked, and summed up for comparison with the others'."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from crc32c import crc32c

from mpicoll._base import labels, units
from mpicoll._base.arrays import Array, as_array, native
from mpicoll._base.collective_errors import Shown
from mpicoll._base.pieces import checked_axis
from mpicoll._layout import Layout
from mpicoll.io._arrays import dtypes, memory, plain
from mpicoll.io._arrays import labels as file_labels
from mpicoll.io._arrays.blocks import check_layout
from mpicoll.io._arrays.plain import Key

_SHAPELESS = (0,)

REMEDY = (
    "All ranks pass the same path, options and names, and a value outside a Block must be equal on "
    "all of them. For an array that is split among ranks, pass io.Block(x, axis=0)."
)


class Block:
    """Marks ``x`` as this rank's part of a larger array.

    ``Block(x, layout)`` says that it is the rank's box of ``layout``; ``x`` may have extra leading
    axes. ``Block(x, axis=0)`` says that the ranks' pieces follow one another along that axis, in
    rank order. A rank with no data can pass ``np.array([])``. ``x`` is not copied.

    ``dims`` names the axes and ``attrs`` holds attributes, for ``write`` and ``Series``. An xarray
    brings its own. A checkpoint keeps neither.
    """

    __module__ = "mpicoll.io"
    __slots__ = ("attrs", "axis", "dims", "layout", "x")

    def __init__(
        self,
        x: Any,
        layout: Layout | None = None,
        *,
        axis: int | None = None,
        dims: Sequence[str] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        # Checked by the call, where one rank's mistake can be reported to all.
        self.x = x
        self.layout = layout
        self.axis = 0 if layout is None and axis is None else axis
        self.dims = dims
        self.attrs = attrs

    def __repr__(self) -> str:
        where = f"axis={self.axis}" if self.layout is None else repr(self.layout)
        return f"Block(<{type(self.x).__name__} of shape {getattr(self.x, 'shape', '?')}>, {where})"


class Part(NamedTuple):
    """What rank 0 must know of each rank's array."""

    kind: Literal["block", "array", "scalar"]
    shape: tuple[int, ...]
    dtype: dtypes.DType
    axis: int | None = None  # As it was given, if the block is shapeless.
    unit: Shown | None = None
    labels: Shown | None = None  # Of a block, but for those along the axes that are cut.
    described: file_labels.Labels = file_labels.NONE  # If a file is to keep them.

    @property
    def is_shapeless(self) -> bool:
        """``np.array([])`` takes its shape from the other ranks' blocks."""
        return self.shape == _SHAPELESS


class Values:
    """One rank's values, in the order given."""

    def __init__(self, call: str, values: Any, rank: int, size: int) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f"values must be a dict by name, not a {type(values).__name__}")
        self._call, self._rank, self._size = call, rank, size
        #: A copy of each value, with a ``Key`` in place of each array.
        self.outlines: dict[str, Any] = {}
        self.arrays: dict[Key, Array] = {}
        self.parts: dict[Key, Part] = {}
        self.layouts: dict[Key, Layout] = {}
        #: Each array's dims and attrs, as they were given.
        self.labels: dict[Key, tuple[Any, Any]] = {}
        self.settings: dict[str, Hashable] = {}  # These must be equal on all ranks.
        for name, value in values.items():
            if not isinstance(name, str):
                raise TypeError(f"the name {name!r} is not a string")
            if (name := plain.checked_text(name)) in self.outlines:
                raise ValueError(f"the name {name!r} is given twice")
            self.outlines[name] = plain.map_arrays(self._outline(name, value), Key(name), self._add)

    def _outline(self, name: str, value: Any) -> Any:
        """A copy, which the caller may go on changing while a background save runs."""
        # The wrapping keeps arrays and NumPy's scalars apart from the plain values.
        value = plain.map_arrays(value, Key(name), lambda _, leaf: _Leaf(leaf))
        if isinstance(value, _Leaf):
            return value
        try:
            text = json.dumps(plain.encode(value, lambda _: "array", ordered=False))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name!r} cannot be stored: {error}") from None
        digest = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
        shown = text if len(text) <= 60 else f"{text[:40]}... checksum {digest[:8]}"
        self.settings[f"value {name!r}"] = Shown(digest, shown)
        return plain.decode(plain.encode(value, lambda leaf: leaf), lambda leaf: leaf)

    def _add(self, key: Key, leaf: _Leaf) -> Key:
        add = self._add_block if isinstance(leaf.value, Block) else self._add_whole
        self.settings[f"value {key}"] = add(key, leaf.value)
        unit = units.of(leaf.value.x if isinstance(leaf.value, Block) else leaf.value)
        self.parts[key] = self.parts[key]._replace(unit=Shown(str(unit), unit.name or "none"))
        self.labels[key] = _dims_and_attrs(leaf.value)
        return key

    def _add_whole(self, key: Key, value: Any) -> Hashable:
        x = self._add_array(key, value)
        is_scalar = isinstance(value, np.generic)
        self.parts[key] = Part("scalar" if is_scalar else "array", x.shape, x.dtype)
        checksum = _fingerprint(x) if self._size > 1 else 0
        text = repr(value) if is_scalar else f"{x.dtype}{list(x.shape)}, checksum {checksum:08x}"
        return Shown((is_scalar, x.shape, native(x.dtype), checksum), text)

    def _add_block(self, key: Key, block: Block) -> Hashable:
        x, layout = self._add_array(key, block.x), block.layout
        if layout is None:
            if x.shape == _SHAPELESS and isinstance(block.axis, int | np.integer):
                axis = int(block.axis)
            else:
                axis = checked_axis(block.axis, x.ndim, str(key))
            self.parts[key] = Part("block", x.shape, x.dtype, axis, labels=_labels(block.x, [axis]))
            return Shown("along an axis", f"Block(x, axis={axis})")  # The join compares the axes.
        if block.axis is not None:
            raise TypeError(f"the Block {key} has both a layout and an axis; give only one")
        check_layout(str(key), layout, self._size)
        local = layout.local_shape(self._rank)
        fits = x.shape[max(x.ndim - len(local), 0) :] == local
        if not fits and not (x.shape == _SHAPELESS and 0 in local):
            raise ValueError(
                f"{key} has shape {x.shape}, but {layout!r} gives this rank a block of shape "
                f"{local}. If the array has halos, pass a view without them."
            )
        self.parts[key] = Part("block", x.shape, x.dtype, labels=_labels(block.x, layout))
        self.layouts[key] = layout
        return Shown(layout._digest, f"Block(x, {layout!r})")

    def _add_array(self, key: Key, value: Any) -> Array:
        x = self.arrays[key] = as_array(value, self._call, str(key))
        dtypes.encode(x.dtype)
        return x


@dataclass
class _Leaf:
    value: Any


def _dims_and_attrs(value: Any) -> tuple[Any, Any]:
    if not isinstance(value, Block):
        return file_labels.own(value)
    dims, attrs = file_labels.own(value.x)
    if attrs and isinstance(value.attrs, Mapping):
        attrs = {**attrs, **value.attrs}
    elif value.attrs is not None:
        attrs = value.attrs
    return dims if value.dims is None else value.dims, attrs


def _labels(x: Any, cut: list[int] | Layout) -> Shown:
    if not (axes := labels.of(x)):
        return Shown((), "no labels")
    if isinstance(cut, Layout):
        lengths = np.diff(cut._table)[..., 0]
        is_cut = (lengths[lengths.all(axis=1)] != cut.shape).any(axis=0)
        cut = (np.flatnonzero(is_cut) - len(cut.shape)).tolist()
    return Shown(labels.shared(axes, cut), labels.spell(axes))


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
