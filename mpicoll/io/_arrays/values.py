"""What one rank passes to be stored: checked, and summed up for comparison with the others'."""

import functools
import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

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
    described: file_labels.Labels | None = None  # If a file is to keep them.

    @property
    def is_shapeless(self) -> bool:
        """``np.array([])`` takes its shape from the other ranks' blocks."""
        return self.shape == _SHAPELESS


class _Whole(NamedTuple):
    """What ranks compare of an array that each of them holds."""

    shape: tuple[int, ...]
    dtype: dtypes.DType
    checksum: int

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}, checksum {self.checksum:08x}"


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
        #: Each array or ``Block``, as it was given.
        self.given: dict[Key, Any] = {}
        self.settings: dict[str, Hashable] = {}  # These must be equal on all ranks.
        for name, value in values.items():
            if not isinstance(name, str):
                raise TypeError(f"the name {name!r} is not a string")
            if (name := plain.checked_text(name)) in self.outlines:
                raise ValueError(f"the name {name!r} is given twice")
            outline = self.outlines[name] = plain.map_arrays(value, Key(name), self._add)
            if not isinstance(outline, Key):
                self.outlines[name] = self._add_plain(name, outline)

    def summary(self) -> dict[tuple[Any, ...], tuple[Any, ...]]:
        """``parts`` as plain tuples, which are pickled several times as fast."""
        return {key[:]: part[:] for key, part in self.parts.items()}

    def release(self) -> None:
        """Lets go of the caller's arrays."""
        self.given.clear()
        self.arrays.clear()

    def _add_plain(self, name: str, value: Any) -> Any:
        """Gives a copy, since the caller may go on changing it while a background save runs."""
        try:
            text = json.dumps(plain.encode(value, lambda _: "array", ordered=False))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name!r} cannot be stored: {error}") from None
        digest = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
        shown = text if len(text) <= 60 else f"{text[:40]}... checksum {digest[:8]}"
        self.settings[f"value {name!r}"] = Shown(digest, shown)
        return plain.decode(plain.encode(value, lambda leaf: leaf), lambda leaf: leaf)

    def _add(self, key: Key, value: Any) -> Key:
        block = value if isinstance(value, Block) else None
        given, label = block.x if block else value, str(key)
        x = as_array(given, self._call, label)
        dtypes.encode(x.dtype)
        setting: Hashable
        if block:
            part, setting = self._add_block(key, block, x)
        else:
            part = Part("scalar" if isinstance(value, np.generic) else "array", x.shape, x.dtype)
            checksum = memory.fingerprint(x) if self._size > 1 else 0
            setting = _Whole(x.shape, native(x.dtype), checksum)
            if part.kind == "scalar":
                setting = Shown(setting, repr(value))
        if given is not x:  # A plain array has neither a unit nor labels.
            if unit := units.of(given):
                part = part._replace(unit=Shown(str(unit), unit.name))
            if block:
                part = part._replace(labels=_labels(given, block.layout or [part.axis or 0]))
        self.given[key], self.arrays[key], self.parts[key] = value, x, part
        self.settings[f"value {label}"] = setting
        return key

    def _add_block(self, key: Key, block: Block, x: Array) -> tuple[Part, Hashable]:
        layout = block.layout
        if layout is None:
            if x.shape == _SHAPELESS and isinstance(block.axis, int | np.integer):
                axis = int(block.axis)
            else:
                axis = checked_axis(block.axis, x.ndim, str(key))
            return Part("block", x.shape, x.dtype, axis), _along(axis)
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
        self.layouts[key] = layout
        return Part("block", x.shape, x.dtype), Shown(layout._digest, f"Block(x, {layout!r})")


@functools.lru_cache(maxsize=64)
def _along(axis: int) -> Shown:
    return Shown("along an axis", f"Block(x, axis={axis})")  # The join compares the axes.


def dims_and_attrs(value: Any) -> tuple[Any, Any]:
    """Those of an array or a ``Block``, as they were given."""
    if not isinstance(value, Block):
        return file_labels.own(value)
    dims, attrs = file_labels.own(value.x)
    if attrs and isinstance(value.attrs, Mapping):
        attrs = {**attrs, **value.attrs}
    elif value.attrs is not None:
        attrs = value.attrs
    return dims if value.dims is None else value.dims, attrs


def _labels(x: Any, cut: list[int] | Layout) -> Shown | None:
    if not (axes := labels.of(x)):
        return None
    if isinstance(cut, Layout):
        lengths = np.diff(cut._table)[..., 0]
        is_cut = (lengths[lengths.all(axis=1)] != cut.shape).any(axis=0)
        cut = (np.flatnonzero(is_cut) - len(cut.shape)).tolist()
    return Shown(shared, labels.spell(axes)) if (shared := labels.shared(axes, cut)) else None
