"""The arrays that a plan's selections stand for in one call."""

import itertools
from collections.abc import Sequence
from typing import Any

from mpicoll._base import arrays
from mpicoll._base.arrays import Array
from mpicoll._core import engine
from mpicoll._plan.data import Data, Part
from mpicoll._plan.plan import Plan
from mpicoll._plan.values import as_kind, decode_form


class Operands:
    def __init__(self, plan: Plan, call: engine.Call) -> None:
        """Allocates the result, and copies the inputs that it would overwrite."""
        self._call = call
        self._arrays: dict[int, list[Array]] = {}
        self._edges: dict[int, tuple[int, list[list[int]]]] = {}
        for index, (operand, (_, order)) in enumerate(plan.given.items()):
            given = [call.kept.arrays[index][place] for place in order]
            shapes = call.shapes(operand)  # Where a scalar is gathered, it has one axis.
            self._arrays[operand] = [
                array if array.ndim else array.reshape(shape)
                for array, shape in zip(given, shapes, strict=True)
            ]
        self.result: list[Any] | None = None
        if (made := plan.result.operand()) is not None:
            form = plan.forms.get(made) or decode_form(call.form)
            each = zip(call.shapes(made), form.dtypes, form.devices, strict=True)
            self._arrays[made] = [arrays.empty(tuple(shape), d, gpu) for shape, d, gpu in each]
            self.result, self._kinds = self._arrays[made], form.kinds
        if plan.detached:
            self._detach(*plan.detached)

    def __call__(self, data: Data) -> list[Array]:
        return [view for part in data.parts for view in self._select(part)]

    def values(self) -> list[Any] | None:
        """The result, once it is complete."""
        return self.result and list(map(as_kind, self.result, self._kinds))

    def everything(self) -> object:
        return self._arrays

    def _select(self, part: Part) -> Sequence[Array]:
        found = self._arrays[part.operand]
        views = []
        for index in range(part.first, len(found) if part.last < 0 else part.last):
            view = found[index]
            if part.cut >= 0:
                axis, edges = self._cut(part.cut)
                piece = slice(edges[index][part.start], edges[index][part.stop])
                view = view[(slice(None),) * (axis % view.ndim) + (piece,)]
            views.append(view[(..., *itertools.starmap(slice, part.box))] if part.box else view)
        return views

    def _cut(self, cut: int) -> tuple[int, list[list[int]]]:
        if cut not in self._edges:
            axis, rows = self._call.lengths(cut)
            self._edges[cut] = axis, [[0, *itertools.accumulate(row)] for row in rows]
        return self._edges[cut]

    def _detach(self, x: Data, out: Data, own: tuple[Data, Data] | None) -> None:
        inputs, outputs = self._arrays[x.operand], self._arrays[out.operand]
        in_place = list(map(arrays.same_elements, self(own[0]), self(own[1]))) if own else []
        for index, array in enumerate(inputs):
            spared = outputs[index] if in_place and in_place[index] else None
            if any(arrays.overlap(array, each) for each in outputs if each is not spared):
                inputs[index] = array.copy()
