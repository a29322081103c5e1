"""``whole[index]``, for an array that is held in blocks."""

import operator
from typing import Any, NamedTuple

import numpy as np

from mpicoll._layout.layout import Layout, _restore


class Selection(NamedTuple):
    """An index of integers and slices, applied to one shape."""

    ranges: tuple[range, ...]  # What it takes from each axis.
    kept: tuple[int, ...]  # The axes that the result has, which are those without an integer.
    scalar: bool  # NumPy gives no array.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([len(self.ranges[axis]) for axis in self.kept])

    def restricted(self, layout: Layout, rank: int) -> tuple[Layout, tuple[Any, ...]]:
        """The layout of what is selected, and the index of a rank's part of it in its block."""
        extra = len(self.ranges) - len(layout.shape)
        within = [
            slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in self.ranges[:extra]
        ]
        table, ranges = np.empty_like(layout._table), self.ranges[extra:]
        for axis, taken in enumerate(ranges):
            edges = layout._table[:, axis]
            distances = edges - taken.start if taken.step > 0 else taken.start + 1 - edges[:, ::-1]
            table[:, axis] = (-(-distances // abs(taken.step))).clip(0, len(taken))
            own, origin = taken[slice(*table[rank, axis].tolist())], int(edges[rank, 0])
            stop = own.stop - origin if own.stop >= origin else None
            within.append(slice(own.start - origin, stop, own.step) if own else slice(0, 0))
        return _restore(tuple(map(len, ranges)), table), (*within, ...)


def select(call: str, index: Any, shape: tuple[int, ...]) -> Selection:
    entries = list(index) if isinstance(index, tuple) else [index]
    dots = [at for at, entry in enumerate(entries) if entry is ...]
    if len(dots) > 1 or len(entries) - len(dots) > len(shape):
        raise IndexError(f"{call}: index {index!r:.80} has too many entries for shape {shape}")
    at = dots[0] if dots else len(entries)
    entries[at : at + 1] = [slice(None)] * (len(shape) - len(entries) + len(dots))
    try:
        ranges = tuple(map(_taken, entries, shape))
    except IndexError:
        raise IndexError(f"{call}: index {index!r:.80} lies outside shape {shape}") from None
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{call}: index takes integers, slices with a step other than 0, and ..., as in "
            f"np.s_[-1, ::2], not {index!r:.80}"
        ) from None
    kept = tuple([axis for axis, entry in enumerate(entries) if isinstance(entry, slice)])
    return Selection(ranges, kept, not kept and not dots)


def _taken(entry: Any, length: int) -> range:
    """Equal ranges have equal fields, so ranks can compare how they are spelled."""
    if isinstance(entry, bool | np.bool_):
        raise TypeError
    taken = range(length)[entry if isinstance(entry, slice) else operator.index(entry)]
    if isinstance(taken, int):
        return range(taken, taken + 1)
    step = taken.step if len(taken) > 1 else 1
    return range(taken[0], taken[-1] + step, step) if taken else range(0)
