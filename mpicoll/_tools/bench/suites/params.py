"""Named variables, with a worker on rank 0 and a server on rank 1. Other ranks stay idle."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpicoll import params
from mpicoll._tools.bench import Bench, Case, Contender, KiB, MiB, Skip, batch

_WORKER, _SERVER = 0, 1
_STOP = -1
_SMALL = 8  # float64 elements
_WIDTH = 64

_Contest = Iterator[Sequence[Contender]]


def cases(bench: Bench) -> Iterator[Case]:
    if bench.size < 2:
        raise Skip("it needs 2 ranks: a worker and a server")
    for name, setup in ("get", _get), ("send", _send):
        for nbytes in bench.sizes(64 * KiB, 64 * MiB, quick=[MiB]):
            yield Case(name, nbytes, partial(setup, bench, max(nbytes // 4, 1)), solo=True)
    for count, length in [(100, 10_000)] + [(10_000, 1_000_000)] * (not bench.quick):
        name = f"prefetch {count} of {length} rows"
        yield Case(name, count * _WIDTH * 4, partial(_prefetch, bench, count, length), solo=True)
    yield Case("get round trip", _SMALL * 8, partial(_round_trip, bench), solo=True)


class _Served:
    """A store of one variable, ``w``, which is open for the length of a turn."""

    store: params.Store

    def __init__(self, bench: Bench, variable: params.Variable) -> None:
        self._bench = bench
        self._program = params.Program(w=variable)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if pair := self._bench.comm.split(0 if self._bench.rank <= _SERVER else None):
                stack.enter_context(pair)
                self.store = stack.enter_context(params.open(pair, self._program, servers=1))
                if self.store.is_server:
                    self.store.serve()
            yield

    def stamp(self, span: int) -> None:
        """Assigns the last element. This also leaves the server awake, as steady load would."""
        self.store.send("w", np.full(1, span, self._program["w"].dtype), rows=[-1]).wait()


@contextlib.contextmanager
def _raw_turn(bench: Bench, answer: Callable[[int], object]) -> Iterator[None]:
    """The server calls ``answer`` with each span number that ``_announce`` sends it."""
    if bench.rank == _SERVER:
        while (span := bench.mpi.recv(source=_WORKER)) != _STOP:
            answer(span)
    try:
        yield
    finally:
        if bench.rank == _WORKER:
            _announce(bench, _STOP)


def _announce(bench: Bench, span: int) -> None:
    bench.mpi.ssend(span, _SERVER)


def _get(bench: Bench, count: int) -> _Contest:
    bench.need_memory(16 * count)
    mpi, token = bench.mpi, bytearray(1)
    source = (np.arange(count) % 1021).astype(np.float32)
    out = np.zeros_like(source)
    served = _Served(bench, params.Variable(count, "float32", "assign", init=source))

    def prepare(tell: Callable[[int], None], span: int) -> None:
        out.fill(-1)
        source[-1] = span
        tell(span)

    def answer(span: int) -> None:
        source[-1] = span
        mpi.Recv(token, _WORKER)
        mpi.Send(source, _WORKER)

    def raw() -> None:
        mpi.Send(token, _SERVER)
        mpi.Recv(out, _SERVER)

    def verify(_: object) -> bool:
        return np.array_equal(out, source)

    yield [
        Contender(
            "mpicoll",
            lambda: served.store.get("w", out=out).wait(),
            verify,
            partial(prepare, served.stamp),
            turn=served.turn,
        ),
        Contender(
            "mpi4py",
            raw,
            verify,
            partial(prepare, partial(_announce, bench)),
            turn=partial(_raw_turn, bench, answer),
        ),
    ]


def _send(bench: Bench, count: int) -> _Contest:
    """Each span's update is checked whole, and then taken back."""
    bench.need_memory(16 * count)
    mpi, token = bench.mpi, bytearray(1)
    x, total = np.zeros((2, count), np.float32)
    served = _Served(bench, params.Variable(count, "float32"))

    def prepare(span: int) -> None:
        x.fill(span % 1021 + 1)
        served.store.prefetch("w", [0]).wait()

    def verify(_: object) -> bool:
        right = np.array_equal(served.store.get("w", out=total).wait(), x)
        served.store.send("w", np.negative(total, out=total)).wait()
        return right

    def prepare_raw(span: int) -> None:
        x.fill(span % 1021 + 1)
        _announce(bench, span)

    def answer(span: int) -> None:
        mpi.Recv(x, _WORKER)
        np.add(total, x, out=total)
        mpi.Send(token, _WORKER)
        mpi.Send(total, _WORKER)
        total.fill(0)

    def raw() -> None:
        mpi.Send(x, _SERVER)
        mpi.Recv(token, _SERVER)

    def verify_raw(_: object) -> bool:
        mpi.Recv(total, _SERVER)
        return np.array_equal(total, x)

    turn = partial(_raw_turn, bench, answer)
    yield [
        Contender(
            "mpicoll", lambda: served.store.send("w", x).wait(), verify, prepare, turn=served.turn
        ),
        Contender("mpi4py + add", raw, verify_raw, prepare_raw, turn=turn),
    ]


def _prefetch(bench: Bench, count: int, length: int) -> _Contest:
    bench.need_memory(length * _WIDTH * 4)
    numbers = np.arange(length, dtype=np.float32)[:, None]
    table = np.repeat(numbers, _WIDTH if bench.rank == _WORKER else 0, axis=1)
    served = _Served(bench, params.Variable((length, _WIDTH), "float32", init=numbers))
    rows = np.zeros(count, np.int64)

    def draw(span: int) -> None:
        rows[:] = np.random.default_rng(span).integers(length, size=count)

    def prepare(span: int) -> None:
        draw(span)
        served.store.prefetch("w", [0]).wait()

    def verify(result: Any) -> bool:
        return bool(result.shape == (count, _WIDTH) and (result == numbers[rows]).all())

    yield [
        Contender(
            "mpicoll",
            lambda: served.store.prefetch("w", rows).wait(),
            verify,
            prepare,
            turn=served.turn,
        ),
        Contender("local table[rows]", lambda: table[rows], verify, draw, yardstick=True),
    ]


def _round_trip(bench: Bench) -> _Contest:
    mpi, calls = bench.mpi, 20 if bench.quick else 500
    served = _Served(bench, params.Variable(_SMALL, "float64", "assign"))
    expected, ping, pong = np.zeros((3, _SMALL))
    gets = batch("served.store.get('w').wait()", [{"served": served}] * calls)

    def prepare(tell: Callable[[int], object], span: int) -> None:
        expected[-1] = span
        tell(span)

    def verify(results: Any) -> bool:
        return all(np.array_equal(result, expected) for result in results)

    def answer(span: int) -> None:
        pong[-1] = span
        for _ in range(calls):
            mpi.Recv(ping, _WORKER)
            mpi.Send(pong, _WORKER)

    def raw() -> list[Any]:
        for _ in range(calls):
            mpi.Send(ping, _SERVER)
            mpi.Recv(pong, _SERVER)
        return [pong]

    announce, turn = partial(_announce, bench), partial(_raw_turn, bench, answer)
    yield [
        Contender("mpicoll", gets, verify, partial(prepare, served.stamp), calls, served.turn),
        Contender(
            "mpi4py ping-pong", raw, verify, partial(prepare, announce), calls, turn, yardstick=True
        ),
    ]
