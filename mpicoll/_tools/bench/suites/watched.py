"""Short calls of compiled code while ``mpicoll run`` watches them, beside MPI's own entry points.

Start it with ``mpicoll run -m mpicoll bench --suite watched``. Numba compiles the loops.
"""

import ctypes
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpicoll._diagnosis import preloaded
from mpicoll._launch.library import load_mpi
from mpicoll._tools.bench import Bench, Case, Contender, Skip

_CALLS = 1000
_ARITIES = {"Allreduce": 6, "Send": 6, "Recv": 7, "Isend": 7, "Irecv": 7, "Wait": 2}

_Loop = Callable[..., None]


def cases(bench: Bench) -> Iterator[Case]:
    if not preloaded.is_watching():
        raise Skip("it needs `mpicoll run -m mpicoll bench`")
    if bench.size % 2 or not importlib.util.find_spec("numba"):
        raise Skip("it needs Numba, and pairs of ranks")
    yield Case("MPI_Allreduce", 8, partial(_contest, bench, _allreduce, bench.size))
    yield Case("MPI_Send and MPI_Recv", 8, partial(_contest, bench, _ping_pong, 1))
    yield Case("MPI_Irecv, MPI_Isend and MPI_Wait", 8, partial(_contest, bench, _exchange, 1))


def _contest(
    bench: Bench, make: Callable[..., _Loop], factor: int
) -> Iterator[Sequence[Contender]]:
    """Each loop leaves ``factor`` times the input in the output."""
    import numba

    mpi, comm = load_mpi(), bench.mpi.Dup()
    x, out, room = np.zeros(1), np.zeros(1), np.zeros(64)
    addresses = (each.ctypes.data for each in (x, out, room))
    arguments = *addresses, mpi.DOUBLE.handle, mpi.SUM.handle, comm.handle, bench.rank ^ 1

    def contender(who: str, library: ctypes.CDLL, prefix: str) -> Contender:
        functions = {name: library[prefix + name] for name in _ARITIES}
        for name, function in functions.items():
            function.argtypes = [ctypes.c_size_t] * _ARITIES[name]
        loop = partial(numba.njit(make(functions)), *arguments)
        return Contender(who, loop, lambda _: out[0] == factor * x[0], x.fill, _CALLS)

    yield [
        contender("mpicoll", ctypes.CDLL(None), "MPI_"),
        contender("unwatched", ctypes.CDLL(mpi.__file__), "PMPI_"),
    ]
    comm.Free()


def _allreduce(mpi: dict[str, Any]) -> _Loop:
    allreduce = mpi["Allreduce"]

    def loop(x: int, out: int, room: int, double: int, add: int, comm: int, peer: int) -> None:
        for _ in range(_CALLS):
            allreduce(x, out, 1, double, add, comm)

    return loop


def _ping_pong(mpi: dict[str, Any]) -> _Loop:
    send, receive = mpi["Send"], mpi["Recv"]

    def loop(x: int, out: int, room: int, double: int, add: int, comm: int, peer: int) -> None:
        for turn in range(_CALLS):
            if (turn + peer) % 2:
                send(x, 1, double, peer, 0, comm)
            else:
                receive(out, 1, double, peer, 0, comm, room)

    return loop


def _exchange(mpi: dict[str, Any]) -> _Loop:
    send, receive, wait = mpi["Isend"], mpi["Irecv"], mpi["Wait"]

    def loop(x: int, out: int, room: int, double: int, add: int, comm: int, peer: int) -> None:
        for _ in range(_CALLS):
            receive(out, 1, double, peer, 0, comm, room)
            send(x, 1, double, peer, 0, comm, room + 8)
            wait(room, room + 16)
            wait(room + 8, room + 16)

    return loop
