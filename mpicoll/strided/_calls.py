"""The public calls. Each checks everything, and only then hands the copy to an executor."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from mpicoll._base.arrays import Array, as_array, as_output, empty, on_device
from mpicoll._base.devices import hand_back_arrays
from mpicoll._base.pieces import checked_axis, checked_sizes, cut
from mpicoll._core import _copy
from mpicoll._layout import Box, check_tiling, checked_shape, slices_within, table_of
from mpicoll.strided import _cpu, _gpu


def copy(dst: Array, src: Array) -> None:
    """``np.copyto(dst, src)`` for arrays of one shape and dtype, which may overlap."""
    if _copy.copy_if_short(dst, src):
        return
    call, given = "strided.copy", (dst, src)
    dst, src = as_output(dst, call, "dst"), as_array(src, call, "src")
    if dst.shape != src.shape:
        raise ValueError(
            f"{call}: dst has shape {dst.shape} and src has shape {src.shape}; they must be equal. "
            "To repeat src, pass np.broadcast_to(src, dst.shape)"
        )
    _check_alike(call, dst, "dst", src, "src")
    if on_device(dst):
        _gpu.copy_pieces([(dst, src)])
        hand_back_arrays(dst, given)
    else:
        _cpu.copy(dst, src)


def concatenate(parts: Iterable[Array], axis: int = 0, *, out: Array | None = None) -> Array:
    """``np.concatenate(parts, axis)`` for parts of one dtype, which may overlap ``out``."""
    if (joined := _copy.concatenate(parts, axis, out, _cpu.threads_for)) is not None:
        return joined
    call = "strided.concatenate"
    parts = _listed(parts, call, "parts", "arrays")
    if not parts:
        raise ValueError(f"{call}: parts is empty; there must be at least one array")
    if on_device(parts[0]) and (joined := _gpu.join_alike(parts, axis, out)) is not None:
        return joined
    arrays = [as_array(part, call, f"part {i}") for i, part in enumerate(parts)]
    first = arrays[0]
    axis = checked_axis(axis, first.ndim, call)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for i, array in enumerate(arrays):
        shape = array.shape
        if len(shape) != first.ndim or shape[:axis] != before or shape[axis + 1 :] != after:
            raise ValueError(
                f"{call}: part 0 has shape {first.shape} and part {i} has shape {shape}; they may "
                f"differ only on axis {axis}"
            )
        _check_alike(call, first, "part 0", array, f"part {i}")
    sizes = [array.shape[axis] for array in arrays]
    whole = _output(call, out, (*before, sum(sizes), *after), arrays, "part 0")

    if on_device(whole):
        _gpu.copy_pieces(list(zip(cut(whole, axis, sizes), arrays, strict=True)))
        hand_back_arrays(whole, [*parts, out])
    elif out is None:
        _cpu.join(whole, arrays, axis)
    else:
        _cpu.join(whole, [_cpu.apart_from(whole, array) for array in arrays], axis)
    return whole if out is None else out


def split(
    x: Array, count: int | None = None, axis: int = 0, *, sizes: Sequence[int] | None = None
) -> list[Array]:
    """Views of ``x``: ``count`` as ``np.array_split`` cuts them, or one for each of ``sizes``."""
    call = "strided.split"
    array = as_array(x, call)
    axis = checked_axis(axis, array.ndim, call)
    if count is not None:
        try:
            count = operator.index(count)
        except TypeError:
            raise TypeError(
                f"{call}: count must be an integer, not {count!r}; lengths go in sizes"
            ) from None
        if count < 1:
            raise ValueError(f"{call}: count is {count}, but must be at least 1")
    elif sizes is None:
        raise ValueError(f"{call}: give count, the number of pieces, or sizes, their lengths")
    return cut(array, axis, checked_sizes(sizes, array.shape[axis], count, call))


def assemble(
    pieces: Iterable[tuple[Sequence[int], Array]],
    shape: int | Sequence[int],
    *,
    out: Array | None = None,
) -> Array:
    """The array of ``shape`` that the ``(offset, array)`` pieces tile, with no gap or overlap."""
    if (whole := _copy.assemble(pieces, shape, out, _cpu.threads_for)) is not None:
        return whole
    call = "strided.assemble"
    shape = checked_shape(shape, f"{call}: shape")
    pieces = _listed(pieces, call, "pieces", "(offset, array) pairs")
    placed = [_placed(piece, shape, call, f"piece {i}") for i, piece in enumerate(pieces)]
    boxes, arrays = [box for box, _ in placed], [array for _, array in placed]
    for i, array in enumerate(arrays):
        _check_alike(call, arrays[0], "piece 0", array, f"piece {i}")
    table = table_of(boxes, len(shape))
    check_tiling(shape, table, call, "piece")
    if not arrays and out is None:
        raise ValueError(f"{call}: pieces is empty, so the dtype is unknown; pass out")
    whole = _output(call, out, shape, arrays, "piece 0")

    if out is not None and not on_device(whole):
        arrays = [_cpu.apart_from(whole, array) for array in arrays]
    plain = list(zip(table[..., 0].tolist(), arrays, strict=True))
    if _copy.assemble(plain, shape, whole, _cpu.threads_for) is None:
        places = slices_within(table, [0] * len(shape))
        pairs = [(whole[*at, ...], x) for at, x in zip(places, arrays, strict=True)]
        if on_device(whole):
            _gpu.copy_pieces(pairs)
            hand_back_arrays(whole, [*(piece[1] for piece in pieces), out])
        else:
            for place, array in pairs:
                _cpu.join(place, (array,), 0)
    return whole if out is None else out


def _listed(values: Any, call: str, name: str, of: str) -> list[Any]:
    if not np.iterable(values):
        raise TypeError(f"{call}: {name} must be a sequence of {of}, not {type(values).__name__}")
    return list(values)


def _check_alike(call: str, a: Array, a_name: str, b: Array, b_name: str) -> None:
    if a.dtype != b.dtype:
        raise TypeError(
            f"{call}: {a_name} has dtype {a.dtype} and {b_name} has dtype {b.dtype}; values are "
            "never converted, so use astype first"
        )
    if on_device(a) != on_device(b):
        device, host = (a_name, b_name) if on_device(a) else (b_name, a_name)
        raise TypeError(
            f"{call}: {device} is on a GPU and {host} is in host memory; move one of them with "
            "cupy.asarray or cupy.asnumpy"
        )


def _output(
    call: str, out: Array | None, shape: tuple[int, ...], sources: list[Array], first_name: str
) -> Array:
    """``out`` if it fits, or else a new array, in Fortran order if the sources are."""
    if out is not None:
        whole = as_output(out, call)
        if whole.shape != shape:
            raise ValueError(f"{call}: out has shape {whole.shape}, but the result has {shape}")
        if sources:
            _check_alike(call, whole, "out", sources[0], first_name)
        return whole
    if on_device(sources[0]):
        with sources[0].device:
            return empty(shape, sources[0].dtype, device=True)
    order: Literal["C", "F"] = "C"
    if all(x.flags.f_contiguous for x in sources) and any(x.flags.fnc for x in sources):
        order = "F"
    # Zeros keep stale memory out of the padding of records.
    allocate = np.empty if sources[0].dtype.names is None else np.zeros
    return allocate(shape, sources[0].dtype, order)


def _placed(piece: Any, shape: tuple[int, ...], call: str, name: str) -> tuple[Box, Array]:
    if not isinstance(piece, Sequence) or len(piece) != 2:
        raise TypeError(f"{call}: {name} must be a pair (offset, array), not {piece!r:.80}")
    offset = checked_shape(piece[0], f"{call}: the offset of {name}")
    array = as_array(piece[1], call, name)
    if not len(offset) == array.ndim == len(shape):
        raise ValueError(
            f"{call}: {name} has offset {offset} and shape {array.shape}; both need one entry for "
            f"each axis of shape {shape}"
        )
    return tuple((at, at + n) for at, n in zip(offset, array.shape, strict=True)), array
