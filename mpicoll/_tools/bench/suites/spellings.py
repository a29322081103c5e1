"""Short calls drawn at random, each beside the plainest spelling of the same call and shape.

That is a blocking call on contiguous float64 along axis 0, with ``out=``. The draw is the same in
every run. A ratio far below the others shows a spelling that has left the engine's fast path.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._tools.bench import Bench, Case, Contender, batch
from mpicoll._tools.bench.workload import BATCH_CALLS

_DRAWS, _QUICK_DRAWS, _PENDING, _PENDING_TAG = 200, 12, 8, 77

_REDUCING = ("allreduce", "reduce", "scan", "reduce_scatter")
_MOVING = ("broadcast", "allgather", "gather", "scatter", "alltoall", "sendrecv")
_AXIS = {
    **dict.fromkeys(("reduce_scatter", "allgather", "gather", "scatter"), "axis"),
    "alltoall": "split_axis",
}
_DTYPES = (
    "bool",
    "uint8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
    "complex128",
)
_OPS: dict[str, tuple[np.ufunc, str]] = {  # With the kinds of dtype that each is drawn for.
    "'sum'": (np.add, "uifc"),
    "'max'": (np.maximum, "uif"),
    "'or'": (np.bitwise_or, "bui"),
    "np.minimum": (np.minimum, "buif"),
    "np.fmax": (np.fmax, "uif"),
}
_LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "contiguous": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "reversed": lambda x: x.copy()[::-1, ::-1],
    "stepped": lambda x: np.repeat(x, 2, 1)[:, ::2],
}


class _Spelling(NamedTuple):
    call: str
    columns: int
    dtype: str = "float64"
    swapped: bool = False
    layout: str = "contiguous"
    axis: int = 0
    op: str = "'sum'"
    kind: str = "array"
    out: bool = True
    started: bool = False
    pending: bool = False

    def __str__(self) -> str:
        words = [self.call, f"{self.columns}-column"]
        for name, default in self._field_defaults.items():
            if (value := getattr(self, name)) != default:
                words.append(name if value is True else f"{name}={value}")
        return " ".join(words)


def cases(bench: Bench) -> Iterator[Case]:
    draws = random.Random(0)
    for _ in range(_QUICK_DRAWS if bench.quick else _DRAWS):
        drawn = _draw(draws)
        yield Case(str(drawn), 0, functools.partial(_contest, bench, drawn))


def _draw(draws: random.Random) -> _Spelling:
    call, dtype = draws.choice(_REDUCING + _MOVING), draws.choice(_DTYPES)
    ops = [op for op, (_, kinds) in _OPS.items() if np.dtype(dtype).kind in kinds]
    return _Spelling(
        call,
        draws.choice([2, 8, 32]),
        dtype,
        swapped=np.dtype(dtype).itemsize > 1 and draws.random() < 0.25,
        layout=draws.choice(list(_LAYOUTS)),
        axis=draws.choice([0, 1, -1]) if call in _AXIS else 0,
        op=draws.choice(ops) if call in _REDUCING else "'sum'",
        kind=draws.choice(["array", "array", "dict", "subclass"]),
        out=draws.random() < 0.5,
        started=draws.random() < 0.3,
        pending=draws.random() < 0.3,
    )


def _contest(bench: Bench, drawn: _Spelling) -> Iterator[Sequence[Contender]]:
    plainest = _Spelling(drawn.call, drawn.columns)
    yield [_contender("mpicoll", bench, drawn), _contender("plainest", bench, plainest)]


class _Subclass(np.ndarray[Any, Any]):
    pass


def _contender(name: str, bench: Bench, spelling: _Spelling) -> Contender:
    comm, shape = bench.comm, (bench.size, spelling.columns)
    dtype = np.dtype(spelling.dtype).newbyteorder("S" if spelling.swapped else "=")

    def inputs(span: int) -> list[Any]:
        ramp = np.arange(np.prod(shape)).reshape(shape)
        return [((ramp + span + 3 * rank) % 7).astype(dtype) for rank in range(bench.size)]

    def given(array: Any) -> Any:
        if spelling.kind == "dict":
            return {"x": array}
        return array.view(_Subclass) if spelling.kind == "subclass" else array

    x = _LAYOUTS[spelling.layout](inputs(0)[bench.rank])
    right = _answer(spelling, inputs(0), bench.rank)
    out = None if right is None or not spelling.out else given(np.empty(right.shape, dtype))

    def prepare(span: int) -> None:
        nonlocal right
        x[...] = inputs(span)[bench.rank]
        right = _answer(spelling, inputs(span), bench.rank)

    def verify(results: list[Any]) -> bool:
        found = results[-1]["x"] if isinstance(results[-1], dict) else results[-1]
        return bool(np.array_equal(found, right))

    @contextlib.contextmanager
    def turn() -> Iterator[None]:
        count = _PENDING * spelling.pending
        receives = [comm.start.recv(bench.rank, tag=_PENDING_TAG) for _ in range(count)]
        yield
        for receive in receives:
            comm.send(0, bench.rank, tag=_PENDING_TAG)
            receive.wait()

    names = {"comm": comm, "np": np, "x": given(x), "out": out}
    run = batch(_expression(spelling, bench.rank, bench.size), [{}] * BATCH_CALLS, names)
    return Contender(name, run, verify, prepare, BATCH_CALLS, turn)


def _expression(spelling: _Spelling, rank: int, size: int) -> str:
    arguments = ["x"]
    if spelling.call in _REDUCING:
        arguments.append(spelling.op)
    if spelling.call == "sendrecv":
        arguments += [str((rank + 1) % size), str((rank - 1) % size)]
    if spelling.axis:
        arguments.append(f"{_AXIS[spelling.call]}={spelling.axis}")
    if spelling.out:
        arguments.append("out=out")
    call = f"{spelling.call}({', '.join(arguments)})"
    return f"comm.start.{call}.wait()" if spelling.started else f"comm.{call}"


def _answer(spelling: _Spelling, xs: list[Any], rank: int) -> Any:
    """NumPy's result for this rank. The root is rank 0."""
    call, axis = spelling.call, spelling.axis

    def piece(x: Any) -> Any:
        return np.array_split(x, len(xs), axis)[rank]

    if rank and call in ("reduce", "gather"):
        return None
    if call in _REDUCING:
        total = functools.reduce(_OPS[spelling.op][0], xs[: rank + 1] if call == "scan" else xs)
        return piece(total) if call == "reduce_scatter" else total
    if call in ("allgather", "gather"):
        return np.concatenate(xs, axis)
    if call == "alltoall":
        return np.concatenate([piece(x) for x in xs])
    return piece(xs[0]) if call == "scatter" else xs[rank - 1 if call == "sendrecv" else 0]
