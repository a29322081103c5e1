"""Pieces that differ among ranks and may yet be joined, since an empty one fits any.

``np.array([])`` takes on the others' dtype, unit, labels and shape. Scalars are promoted as in
NumPy.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpicoll._base import arrays, labels, units
from mpicoll._base.arrays import DType
from mpicoll._base.labels import Digests
from mpicoll._base.pieces import checked_axis
from mpicoll._calls import scalars
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import Value, Values

_SHAPELESS = (0,)


class _Description(NamedTuple):
    filled: bool
    dtype: DType
    kind: scalars.ScalarKind | None
    unit: units.Unit
    labels: Digests
    shape: tuple[int, ...]  # Where it is joined on an axis, with 0 for the length there.
    axis: int | None
    shapeless: bool


def adopt(turn: Turn, values: Values, joined: int | None = None, shapes: bool = True) -> Values:
    """The values as the whole has them, in plain arrays.

    Where they are ``joined`` on an axis, that goes for their labels too, and for their ``shapes``.
    """
    axis = joined if shapes else None
    told = turn.distinct([_describe(value, joined, axis) for value in values])
    columns = list(zip(*told, strict=True))
    wholes = [_whole(turn, value, column) for value, column in zip(values, columns, strict=True)]
    empties = [
        None if axis is None else _shape(turn, value, column, axis)
        for value, column in zip(values, columns, strict=True)
    ]

    def convert() -> Values:
        each = zip(values, wholes, empties, strict=True)
        adopted = [_adopted(value, *whole, shape) for value, whole, shape in each]
        return Values(values.argument, values.keys, adopted)

    # Only a promoted scalar can fail to convert.
    promotes = any(
        piece.filled and piece.dtype != dtype
        for column, (dtype, _) in zip(columns, wholes, strict=True)
        for piece in column
    )
    return turn.confirm(convert) if promotes else convert()


def _describe(value: Value, joined: int | None, axis: int | None) -> _Description:
    shape = list(value.array.shape) if axis is not None else []
    if axis is not None and -len(shape) <= axis < len(shape):
        shape[axis] = 0
    filled, shapeless = bool(value.array.size), value.array.shape == _SHAPELESS
    kind = scalars.kind_of(value)
    labelled = () if joined is None else labels.shared(value.axes, [joined])
    return _Description(
        filled, value.dtype, kind, value.unit, labelled, tuple(shape), axis, shapeless
    )


def _whole(turn: Turn, value: Value, column: Sequence[_Description]) -> tuple[DType, units.Unit]:
    first, *rest = deciding = [piece for piece in column if piece.filled] or [
        next((piece for piece in column if not piece.shapeless), column[0])
    ]
    dtype: DType | None = first.dtype
    if any(piece.dtype != dtype for piece in rest):
        dtype = scalars.common_dtype(piece.kind for piece in deciding)
    if dtype is None:
        raise turn.dispute(value.term("dtype"))
    if any(piece.unit != first.unit for piece in rest):
        raise turn.dispute(value.term("unit"))
    if any(piece.labels != first.labels for piece in rest if piece.filled):
        raise turn.dispute(value.term("labels"))
    return dtype, first.unit


def _shape(
    turn: Turn, value: Value, column: Sequence[_Description], axis: int
) -> tuple[int, ...] | None:
    """That of an empty piece, if some rank needs one."""
    model = next((piece.shape for piece in column if not piece.shapeless), _SHAPELESS)
    shapes = [model if piece.shapeless else piece.shape for piece in column]
    axes = [(piece.axis or 0, len(shape) or 1) for piece, shape in zip(column, shapes, strict=True)]
    if not all(-ndim <= given < ndim for given, ndim in axes):
        ndim = len(model if value.array.shape == _SHAPELESS else value.array.shape) or 1
        turn.confirm(lambda: checked_axis(axis, ndim, turn.name))
    if len({ndim for _, ndim in axes}) == 1 and len({given % ndim for given, ndim in axes}) > 1:
        raise turn.dispute(value.term("axis"))
    if len(set(shapes)) > 1:
        raise turn.dispute(value.term("shape off the axis"))
    return (model or _SHAPELESS) if any(piece.shapeless for piece in column) else None


def _adopted(value: Value, dtype: DType, unit: units.Unit, empty: tuple[int, ...] | None) -> Value:
    array = value.array
    if not array.size:
        shape = empty if empty and array.shape == _SHAPELESS else array.shape
        array = arrays.empty(shape, dtype, value.device)
    elif value.dtype != dtype:
        array = np.array(array.item(), dtype)  # It raises where an int does not fit.
    if empty and not array.ndim:
        array = array.reshape(1)
    return value._replace(array=array, dtype=dtype, unit=unit, axes=())
