"""allreduce, reduce, scan and reduce_scatter."""

import itertools
import marshal
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mpicoll._base import arrays as _arrays
from mpicoll._base.arrays import Array, on_device, segments
from mpicoll._base.pieces import checked_axis, checked_sizes, cut
from mpicoll._collectives import scalars
from mpicoll._collectives.call import Call, digest_of
from mpicoll._collectives.disputes import Terms
from mpicoll._collectives.ops import Op, Recipe, checked_op, identity, recipe
from mpicoll._collectives.values import Bundle, DType, Form, Value, apart, as_kind, convert
from mpicoll._core import engine
from mpicoll._transport import in_order
from mpicoll._transport.base import Transport
from mpicoll._transport.steps import Steps

_RIDING = 4096  # Bytes that are reduced while the ranks meet.
_FUSED = 256 << 10  # A dict's arrays up to this many bytes are packed together.
_LEAST_SEGMENT = 16 << 10
_QUICK_SCALARS = (float, np.float64)


class _Operand:
    """An array that is to be reduced, and the array for its result."""

    def __init__(self, call: Call, value: Value, op: Op, wanted: bool) -> None:
        self.value, self.x = value, value.x
        shape, dtype, self.device, _ = value.form()
        self.recipe = recipe(call.name, op, dtype)
        self.loose = not shape and scalars.is_loose(value)
        self.terms = _terms(shape, scalars.TERM if self.loose else dtype, self.device)
        self.room: Array = None
        if wanted:
            self.room = value.room(Form(shape, self.recipe.result, self.device), any_order=True)
        call.nbytes += self.x.nbytes

    def finish(self, scalar: Array = None) -> Any:
        if scalar is not None:
            if self.value.target is None:
                return as_kind(scalar, self.value.kind)
            self.room[...] = scalar
        return self.value.result(self.value.kind)


def allreduce(call: Call, x: Any, op: Any, out: Any) -> Steps[Any]:
    if type(op) is str:
        if engine.are_plain(x, out):
            if plan := _plain_plan(op, x.dtype, x.shape):
                return _allreduce_plain(call, x, np.empty_like(x) if out is None else out, *plan)
        elif out is None and type(x) in _QUICK_SCALARS and op in ("sum", "min", "max", "mean"):
            return _allreduce_float(call, x, op)
    return _reduce(call, Bundle(call.name, x, out), checked_op(call.name, op), None)


def reduce(call: Call, x: Any, op: Any, root: Any, out: Any) -> Steps[Any]:
    root = call.rank_in(root, "root")
    bundle = Bundle(call.name, x, out if root == call.rank else None)
    return _reduce(call, bundle, checked_op(call.name, op), root)


def scan(call: Call, x: Any, op: Any, exclusive: Any, out: Any) -> Steps[Any]:
    op, exclusive = checked_op(call.name, op), bool(exclusive)
    operand = _Operand(call, Value(call.name, x, out), op, True)
    how, count = operand.recipe, call.rank + (not exclusive)
    first = identity(call.name, op, how.result) if exclusive else None
    terms = (*operand.terms, ("op", op), ("exclusive", exclusive))
    if operand.loose:
        (folds,) = yield from _prefixes(call, terms, op, [operand])
        # Every rank goes through all the results, so that an overflow in any is raised on all.
        results = []
        for used, fold in enumerate(folds[: call.size - exclusive] or folds, 1):
            results.append((yield from scalars.settle(call, op, fold, used, "")))
        return operand.finish(
            results[count - 1] if count else identity(call.name, op, results[0].dtype)
        )

    (source,) = apart([operand.x], [operand.value.target], [operand.room])
    yield from call.open(terms)
    transport = yield from call.transport(operand.device)
    run = transport.scan if how.fold.name else partial(in_order.scan, transport)
    for index in segments(source.shape, transport.segment // how.fold.dtype.itemsize):
        segment = _Segment(how, source[index], operand.room[index])
        yield from run(how.fold, segment.x, segment.out, exclusive)
        if count:
            segment.finish(count)
    if first is not None and not count:
        operand.room.fill(first.item())
    return operand.finish()


def reduce_scatter(call: Call, x: Any, op: Any, axis: Any, sizes: Any, out: Any) -> Steps[Any]:
    op, value = checked_op(call.name, op), Value(call.name, x, out)
    shape, dtype, device, _ = value.form()
    how = recipe(call.name, op, dtype)
    axis = checked_axis(axis, len(shape), call.name)
    sizes = checked_sizes(sizes, shape[axis], call.size, call.name)
    pieces = cut(value.x, axis, sizes)
    room = value.room(Form(pieces[call.rank].shape, how.result, device), any_order=True)
    if out is not None and not _arrays.same_elements(room, pieces[call.rank]):
        pieces = cut(apart([value.x], [room])[0], axis, sizes)
    call.nbytes = value.x.nbytes
    terms = *_terms(shape, dtype, device), ("op", op), ("axis", axis)
    yield from call.open((*terms, ("sizes", tuple(sizes))))

    transport = yield from call.transport(device)
    most = max(transport.segment // call.size, _LEAST_SEGMENT) // how.fold.dtype.itemsize
    nothing = _arrays.empty((0,), how.fold.dtype, device)
    for indices in itertools.zip_longest(*(segments(piece.shape, most) for piece in pieces)):
        views = [
            nothing if i is None else piece[i] for piece, i in zip(pieces, indices, strict=True)
        ]
        index = indices[call.rank]
        own = _Segment(how, views[call.rank], nothing if index is None else room[index])
        flat = [own.x if r == call.rank else _flat(view, how) for r, view in enumerate(views)]
        yield from transport.reduce_scatter(how.fold, flat, own.out)
        own.finish(call.size)
    return value.result()


# Reading arguments in Python takes longer than a message does. These two serve the commonest calls
# with less of it, where they are started or there is no lane. Ranks may mix them with `_reduce`.


@lru_cache(maxsize=256)
def _plain_plan(op: str, dtype: DType, shape: tuple[int, ...]) -> tuple[Terms, int, Recipe] | None:
    how = recipe("allreduce", checked_op("allreduce", op), dtype)
    if not shape or how.fold.dtype != dtype:
        return None
    terms = _allreduce_terms(shape, dtype, op)
    return terms, digest_of("allreduce", terms), how


def _allreduce_plain(
    call: Call, x: Array, out: Array, terms: Terms, digest: int, how: Recipe
) -> Steps[Array]:
    call.nbytes = nbytes = x.nbytes
    if nbytes <= _RIDING:
        merged = yield from call.open(terms, x.tobytes(), how.fold.merge, digest)
        _store(how, out, np.ndarray(x.shape, x.dtype, merged), call.size)
    else:
        yield from call.open(terms, digest=digest)
        yield from _reduce_array(call.context.host, how, x, out, None)
    return out


def _allreduce_float(call: Call, x: float, op: str) -> Steps[Any]:
    python = type(x) is float
    call.nbytes = 8
    terms = _allreduce_terms((), scalars.TERM, op)
    body = marshal.dumps([scalars.term_of_float(float(x), python)])
    (fold,) = marshal.loads((yield from call.open(terms, body, scalars.merger(op))))
    total = yield from scalars.settle(call, op, fold, call.size, "")
    return total.item() if python else total[()]


def _allreduce_terms(shape: tuple[int, ...], dtype: DType | str, op: str) -> Terms:
    """What `_reduce` opens with for one host value, so that the digests agree."""
    return ("keys", None), *_terms(shape, dtype, False), ("op", op), ("root", None)


def _terms(shape: tuple[int, ...], dtype: DType | str, device: bool) -> Terms:
    return ("shape", shape), ("dtype", dtype), ("device", device)


def _reduce(call: Call, bundle: Bundle, op: Op, root: int | None) -> Steps[Any]:
    wanted = root is None or root == call.rank
    operands = [_Operand(call, value, op, wanted) for value in bundle.values]
    terms = (*bundle.terms([operand.terms for operand in operands]), ("op", op), ("root", root))
    if len(operands) == 1 and _rides(only := operands[0]):
        fold = only.recipe.fold
        body = only.x.astype(fold.dtype, copy=False).tobytes()
        merged = yield from call.open(terms, body, fold.merge)
        if not wanted:
            return None
        _store(only.recipe, only.room, np.ndarray(only.x.shape, fold.dtype, merged), call.size)
        return bundle.results([only.finish()])

    loose = [operand for operand in operands if operand.loose]
    arrays = [operand for operand in operands if not operand.loose]
    targets = [value.target for value in bundle.values]
    sources = apart([each.x for each in arrays], targets, [each.room for each in arrays])
    for operand, source in zip(arrays, sources, strict=True):
        operand.x = source

    if not loose:
        yield from call.open(terms)
        folds = []
    elif isinstance(op, str):
        body = marshal.dumps([scalars.term_of(operand.value) for operand in loose])
        folds = marshal.loads((yield from call.open(terms, body, scalars.merger(op))))
    else:
        folds = [each[-1] for each in (yield from _prefixes(call, terms, op, loose))]
    settled = {}
    for operand, fold in zip(loose, folds, strict=True):
        settled[operand] = yield from scalars.settle(call, op, fold, call.size, operand.value.key)

    for batch in _batches(arrays, call.context.host.segment):
        transport = yield from call.transport(batch[0].device)
        if len(batch) == 1:
            yield from _reduce_array(transport, batch[0].recipe, batch[0].x, batch[0].room, root)
        else:
            yield from _reduce_fused(transport, batch, root)
    if not wanted:
        return None
    return bundle.results([operand.finish(settled.get(operand)) for operand in operands])


def _rides(operand: _Operand) -> bool:
    fold = operand.recipe.fold
    small = operand.x.size * fold.dtype.itemsize <= _RIDING
    return small and fold.name is not None and not operand.device and not operand.loose


def _prefixes(call: Call, terms: Any, op: Op, loose: Sequence[_Operand]) -> Steps[list[list[Any]]]:
    """Opens the call, and gives each scalar's folds over the first one, two and more ranks."""
    mine = call.rank, [scalars.term_of(operand.value) for operand in loose]
    by_rank = [each for _, each in sorted((yield from call.open_with(terms, mine)))]
    return [scalars.prefixes(op, column) for column in zip(*by_rank, strict=True)]


def _batches(operands: Sequence[_Operand], most: int) -> Iterator[list[_Operand]]:
    """Large arrays alone, and small ones with others that are combined in the same way."""
    filling: dict[Any, tuple[list[_Operand], int]] = {}
    for operand in operands:
        key = operand.device, operand.recipe.fold.dtype, operand.recipe.result
        nbytes = operand.x.size * operand.recipe.fold.dtype.itemsize
        if nbytes > _FUSED:
            yield [operand]
            continue
        batch, held = filling.pop(key, ([], 0))
        batch.append(operand)
        if held + nbytes < most:
            filling[key] = batch, held + nbytes
        else:
            yield batch
    for batch, _ in filling.values():
        yield batch


def _reduce_array(
    transport: Transport, how: Recipe, x: Array, room: Array, root: int | None
) -> Steps[None]:
    run: Callable[..., Steps[None]]
    run = transport.reduce if how.fold.name else partial(in_order.reduce, transport)
    for index in segments(x.shape, transport.segment // how.fold.dtype.itemsize):
        if room is None:
            yield from run(how.fold, _flat(x[index], how), None, root)
        else:
            segment = _Segment(how, x[index], room[index])
            yield from run(how.fold, segment.x, segment.out, root)
            segment.finish(transport.size)


def _reduce_fused(transport: Transport, batch: Sequence[_Operand], root: int | None) -> Steps[None]:
    how, wanted = batch[0].recipe, batch[0].room is not None
    flats = [operand.x.reshape(-1) for operand in batch]
    packed = np.concatenate(flats, dtype=how.fold.dtype, casting="unsafe")
    summed = how._replace(result=how.fold.dtype)
    yield from _reduce_array(transport, summed, packed, packed if wanted else None, root)
    start = 0
    with np.errstate(all="ignore"):
        for operand in batch if wanted else ():
            room = operand.room
            room[...] = packed[start : (start := start + room.size)].reshape(room.shape)


class _Segment:
    """Part of an array and of its result, flat and in the dtype in which they are combined.

    They are the caller's own memory where that suits, and otherwise one scratch array.
    """

    def __init__(self, how: Recipe, x: Array, room: Array) -> None:
        self._how, self._room = how, room
        self.x = _flat(x, how)
        self._direct = _suits(room, how)
        if self._direct:
            self.out = room.reshape(-1)
        else:
            self.out = np.empty_like(self.x) if _suits(x, how) else self.x

    def finish(self, count: int) -> None:
        if self._how.mean:
            with np.errstate(all="ignore"):
                self.out /= count
        if not self._direct:
            convert(self._room, self.out.reshape(self._room.shape))


def _suits(array: Array, how: Recipe) -> bool:
    return bool(array.dtype == how.fold.dtype and array.flags.c_contiguous)


def _flat(x: Array, how: Recipe) -> Array:
    if _suits(x, how):
        return x.reshape(-1)
    flat = _arrays.empty((math.prod(x.shape),), how.fold.dtype, on_device(x))
    convert(flat.reshape(x.shape), x)
    return flat


def _store(how: Recipe, room: Array, total: Array, count: int) -> None:
    if how.mean or how.result != total.dtype:
        with np.errstate(all="ignore"):
            room[...] = total / count if how.mean else total
    else:
        room[...] = total
