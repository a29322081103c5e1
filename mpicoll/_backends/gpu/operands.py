"""The arrays of one call, and the views that a plan's selections stand for."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from mpicoll._backends.gpu.program import Program, weak_view
from mpicoll._base import arrays
from mpicoll._base.arrays import Array, cupy, unshared
from mpicoll._core import engine
from mpicoll._schedule.data import Data, Part
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.values import ARRAY, as_kind, decode_form
from mpicoll.strided._gpu import empty


class Operands:
    def __init__(self, plan: Plan, call: engine.Call) -> None:
        """Allocates the result."""
        self.arrays: dict[int, list[Array]] = {}
        self.result: list[Any] | None = None
        self.allocated = False  # Just now, on the current stream.
        for index, (operand, (_, order)) in enumerate(plan.given.items()):
            self.arrays[operand] = list(map(call.kept.arrays[index].__getitem__, order))
        if (made := plan.result.operand()) is not None:
            form = plan.forms.get(made) or decode_form(call.form)
            shapes, rooms = call.shapes(made), call.kept.rooms if call.kept else ()
            self.allocated = not rooms
            each = zip(
                shapes, form.dtypes, form.devices, rooms or [None] * len(shapes), strict=True
            )
            self.arrays[made] = list(itertools.starmap(new_array, each))
            self.result, self._kinds = self.arrays[made], form.kinds
            self._shaped_by_peers = made not in plan.provided

    def key(self) -> Hashable | None:
        """What a program depends on, beside its plan and its cuts. None if any is on the host."""
        key = []
        for array in itertools.chain.from_iterable(self.arrays.values()):
            if isinstance(array, np.ndarray):
                return None
            key.append((array.data.ptr, array.shape, array.strides, unshared(array.dtype)))
        return tuple(key)

    def repeatable(self) -> list[tuple[Any, ...]] | None:
        """The shapes and dtypes of the same call's next result, if this rank alone can tell."""
        if self.result is None:
            return []
        if self._shaped_by_peers or any(kind != ARRAY for kind in self._kinds):
            return None
        return [(array.shape, unshared(array.dtype)) for array in self.result]

    def values(self) -> list[Any] | None:
        """The result, once it is complete."""
        return self.result and list(map(as_kind, self.result, self._kinds))


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any], device: bool, room: Any) -> Array:
    if room is None:
        return (empty if device else np.empty)(shape, unshared(dtype))
    return cupy().ndarray(shape, unshared(dtype), room)


class Views:
    """Resolves selections while a program is written."""

    def __init__(self, plan: Plan, call: engine.Call, operands: Operands, program: Program) -> None:
        """The program begins by copying the inputs that the result would overwrite."""
        self.cuts: dict[int, Any] = {}  # The lengths of those that have been used.
        self._call = call
        self._edges: dict[int, tuple[int, list[list[int]]]] = {}
        self._arrays = {
            operand: [  # Where a scalar is gathered, it has one axis.
                weak_view(array if array.ndim else array.reshape(shape))
                for array, shape in zip(each, call.shapes(operand), strict=True)
            ]
            for operand, each in operands.arrays.items()
        }
        if plan.detached:
            self._detach(program, *plan.detached)

    def __call__(self, data: Data) -> list[Array]:
        return [view for part in data.parts for view in self._select(part)]

    def _select(self, part: Part) -> Sequence[Array]:
        found = self._arrays[part.operand]
        views = []
        for index in range(part.first, len(found) if part.last < 0 else part.last):
            view = found[index]
            if part.cut >= 0:
                axis, edges = self._cut(part.cut)
                piece = slice(edges[index][part.owner], edges[index][part.owner + 1])
                view = view[(slice(None),) * (axis % view.ndim) + (piece,)]
            views.append(view[(..., *itertools.starmap(slice, part.box))] if part.box else view)
        return views

    def _cut(self, cut: int) -> tuple[int, list[list[int]]]:
        if cut not in self._edges:
            axis, rows = self.cuts[cut] = self._call.lengths(cut)
            self._edges[cut] = axis, [[0, *itertools.accumulate(row)] for row in rows]
        return self._edges[cut]

    def _detach(self, program: Program, x: Data, out: Data, own: tuple[Data, Data] | None) -> None:
        inputs, outputs = self._arrays[x.operand], self._arrays[out.operand]
        in_place = list(map(arrays.same_elements, self(own[0]), self(own[1]))) if own else []
        copies = []
        for index, array in enumerate(inputs):
            spared = outputs[index] if in_place and in_place[index] else None
            if any(arrays.overlap(array, each) for each in outputs if each is not spared):
                inputs[index] = program.empty_like(array)
                copies.append((inputs[index], array))
        program.copy(copies)
