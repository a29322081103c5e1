"""Random calls of a wrapped mpi4py communicator for soak.py, with serial NumPy's results."""

from collections.abc import Callable

import numpy as np
from mpi4py import MPI
from soak_calls import Draw, reduced

DTYPES = list(map(np.dtype, ["f8", "f4", "i8", "i2", "u1"]))


def run(comm: MPI.Intracomm, draw: Draw) -> None:
    rank, size, root = draw.rank, draw.size, draw.root
    xs = [x.ravel() for x in draw.arrays(DTYPES)]
    x, length = xs[rank].copy(), len(xs[0])
    # Rank a has table[a][b] elements for rank b.
    table = np.array([[draw.rng.randint(0, length // size) for _ in xs] for _ in xs])
    sent, received, own = table[rank], table[:, rank], table[0]
    pieces = [np.split(each, np.cumsum(row)) for each, row in zip(xs, table, strict=True)]
    gathered = np.concatenate([each[:count] for each, count in zip(xs, own, strict=True)])
    right, left = (rank + 1) % size, (rank - 1) % size
    # The engine does not take a memoryview, so now and then MPI has to move the data.
    given = memoryview(x) if draw.whim.random() < 0.002 else x

    def broadcast(out: np.ndarray) -> None:
        out[:] = x
        comm.Bcast(out, root)

    calls: dict[str, tuple[Callable[[np.ndarray], object], np.ndarray]] = {
        "Allreduce": (lambda y: comm.Allreduce(given, y, MPI.MAX), reduced(xs, "max")),
        "Iallreduce": (lambda y: comm.Iallreduce(x, y, MPI.MIN).Wait(), reduced(xs, "min")),
        "Bcast": (broadcast, xs[root]),
        "Allgatherv": (lambda y: comm.Allgatherv([given, own[rank]], [y, own]), gathered),
        "Scatterv": (lambda y: comm.Scatterv([given, sent], y, root), pieces[root][rank]),
        "Alltoallv": (
            lambda y: comm.Alltoallv([given, sent], [y, received]),
            np.concatenate([each[rank] for each in pieces]),
        ),
        "Sendrecv": (lambda y: comm.Sendrecv(x, right, 0, y, left), xs[left]),
        "scan": (lambda y: y.fill(comm.scan(rank)), np.array([rank * (rank + 1) // 2])),
        "bcast": (lambda y: np.copyto(y, comm.bcast(x, root)), xs[root]),
    }
    name = draw.rng.choice(list(calls))
    call, expected = calls[name]
    call(out := np.zeros_like(expected))
    if not np.array_equal(out, expected):
        raise AssertionError(f"{name} on rank {rank} gave {out!r}\nnot {expected!r}")
