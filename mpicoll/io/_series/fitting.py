"""Whether a step, or the coordinates of a job that goes on, fit what a series already holds."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mpicoll._base.arrays import native
from mpicoll.io import _messages
from mpicoll.io._arrays import labels, memory, tiles
from mpicoll.io._arrays.dataset import Info
from mpicoll.io._arrays.joining import Joined
from mpicoll.io._formats import decoding, standins
from mpicoll.io._writers.content import Held
from mpicoll.io._writers.names import TIME

# The attributes that tell how a dtype is stored, and those that change what numbers mean.
_OF_DTYPE = ("dtype", "_Encoding", "numpy_dtype")
_OF_MEANING = ("units", "calendar", *decoding.NAMES)

_REMEDY = "The first step fixes that; for other output, start another series."


def check_step(
    stored: Mapping[str, Info], step: Mapping[str, Joined], describe: Callable[[str, Joined], Info]
) -> None:
    if step.keys() != (expected := stored.keys() - {TIME}):
        raise ValueError(
            f"this step has {_messages.listing(sorted(step))}, but the series has "
            f"{_messages.listing(sorted(expected))}. {_REMEDY}"
        )
    for name, array in step.items():
        new, old = describe(name, array), stored[name]
        if new != old or any(new.attrs.get(key) != old.attrs.get(key) for key in _OF_DTYPE):
            raise ValueError(
                f"{name!r} is {_spell(new)} in this step, but {_spell(old)} in the series. "
                f"{_REMEDY}"
            )
        if array.labels.dims is not None and new.dims != old.dims:
            raise ValueError(
                f"{name!r} has the dims {new.dims} in this step, but {old.dims} in the series. "
                f"{_REMEDY}"
            )
        check_meaning(name, new.attrs, old.attrs)


def check_meaning(name: str, given: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """Attributes may be left out once they are stored."""
    for key in filter(given.__contains__, _OF_MEANING):
        new, old = given[key], stored.get(key)
        if isinstance(new, str) and isinstance(old, str) and new == old:
            continue
        new, old = (np.ravel(labels.as_json({key: x})[key]).tolist() for x in (new, old))
        if repr(new) != repr(old) and new != old:
            raise ValueError(
                f"{name!r} is given {key}={given[key]!s:.80}, but has {stored.get(key)!s:.80} in "
                "the series. Convert it, or start another series."
            )


def _spell(variable: Info) -> str:
    dtype = variable.attrs.get("numpy_dtype") or variable.attrs.get("dtype") or variable.dtype
    if variable.dtype == "S1" and (variable.dims or ("",))[-1].startswith("string"):
        *shape, width = variable.shape
        return f"{f'U{width // 4}' if '_Encoding' in variable.attrs else f'S{width}'}{shape}"
    return f"{dtype}{list(variable.shape)}"


def check_coordinate(
    name: str, array: Held, how: standins.Encoding, rank: int, read: Callable[[Any], Any]
) -> None:
    """Compares this rank's part with what ``read`` gives for an index."""
    if array.boxes is None and rank:
        return
    held = tiles.whole(array.shape) if array.boxes is None else tiles.box_at(array.boxes, rank)
    steps = tiles.slab(array.shape, tiles.TILE_BYTES // max(array.dtype.itemsize, 1))
    for box in tiles.boxes_in(tiles.grid(held, steps)):
        given = memory.snapshot(array.x[(*tiles.within(box, held), ...)], how.real)
        found = read((*tiles.within(box), ...))
        if native(found.dtype) != native(how.real) or found.shape != given.shape:
            given = how.encode(given)
        if not np.array_equal(given, found, equal_nan=given.dtype.kind in "fcmM"):
            raise ValueError(
                f"the coordinate {name!r} has other values than in the series. For another grid, "
                "start another series."
            )
