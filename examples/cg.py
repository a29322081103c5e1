"""Conjugate gradients whose iterates have the same bits on any number of ranks.

    mpiexec -n 4 python examples/cg.py --poisson 256
    mpiexec -n 4 python examples/cg.py matrix.mtx

Solves A x = A 1 for a symmetric positive definite A, with the diagonal as preconditioner. Each rank
holds a run of rows. A row's product is summed in the order of its columns wherever the row lives,
so only the dot products could depend on the number of ranks, and exact_dot sees that they do not.
Needs SciPy.
"""

import argparse
import array
import gzip
import hashlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

import mpicoll

Vector = NDArray[np.float64]
BANNER = "%%matrixmarket matrix coordinate (real|integer) (general|symmetric)"


class Operator(Protocol):
    diagonal: Vector

    def __matmul__(self, x: Vector) -> Vector: ...


class Matrix:
    """This rank's rows, and the plan for fetching the entries of a vector that they multiply."""

    def __init__(self, comm: mpicoll.Communicator, rows: sparse.csr_array) -> None:
        self.diagonal = rows.diagonal(comm.scan(int(rows.shape[0]), exclusive=True))

        rows.sort_indices()
        needed, columns = np.unique(rows.indices, return_inverse=True)
        self.rows = sparse.csr_array(
            (rows.data, columns, rows.indptr), shape=(rows.shape[0], needed.size)
        )
        self.ghosts = comm.ghosts(rows.shape[0], needed)

    def __matmul__(self, x: Vector) -> Vector:
        return self.rows @ self.ghosts.forward(x)


def conjugate_gradients(
    comm: mpicoll.Communicator, a: Operator, b: Vector
) -> Iterator[tuple[Vector, float]]:
    """Yields each iterate, with the norm of its residual relative to that of b."""
    dot = comm.exact_dot
    x, r = np.zeros_like(b), b
    p = z = r / a.diagonal
    rz, bb = dot(r, z), dot(b, b)
    while True:
        ap = a @ p
        curvature = dot(p, ap)
        if not curvature > 0:
            raise ValueError("the matrix is not positive definite")
        x, r = x + rz / curvature * p, r - rz / curvature * ap
        yield x, math.sqrt(dot(r, r) / bb)
        z = r / a.diagonal
        rz, previous = dot(r, z), rz
        p = z + rz / previous * p


def poisson_rows(comm: mpicoll.Communicator, n: int) -> sparse.csr_array:
    """This rank's rows of the five-point Laplacian on a grid of n by n."""
    (lines,) = mpicoll.Layout((n,), (comm.size,)).slices(comm.rank)
    second = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n), format="csr")
    one = sparse.eye_array(n, format="csr")
    return sparse.kron(second[lines], one, "csr") + sparse.kron(one[lines], second, "csr")


def read_matrix(path: Path) -> sparse.csr_array:
    """A real Matrix Market file in coordinate form, perhaps gzipped."""
    # Not scipy.io.mmread, which reads both 1,5 and 1D3 as 1 without a word.
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        lines = ((number, line.lower()) for number, line in enumerate(file, 1) if line.strip())
        number, banner = next(lines, (1, ""))
        if not re.fullmatch(BANNER, " ".join(banner.split())):
            raise ValueError(f"line {number} must read {BANNER}, in any case")
        entries = array.array("d")
        for number, line in lines:
            if words := line.partition("%")[0].replace("d", "e").split():
                try:
                    i, j, value = words
                    entries.extend((int(i), int(j), float(value)))
                except ValueError:
                    raise ValueError(f"line {number} is not two integers and a number") from None

    table = np.reshape(entries, (-1, 3))
    if len(table) < 2 or table[0, 0] != table[0, 1] or table[0, 2] != len(table) - 1:
        raise ValueError("the size line must describe a square matrix, and count its entries")
    n, indices, values = int(table[0, 0]), table[1:, :2].T.astype(int) - 1, table[1:, 2]
    if indices.min() < 0 or indices.max() >= n or not np.isfinite(values).all():
        raise ValueError(f"indices must lie between 1 and {n}, and values must be finite")
    if len(values) < n:
        raise ValueError("the matrix is not positive definite")
    a = sparse.csr_array((values, tuple(indices)), shape=(n, n))
    if "symmetric" in banner:
        if sparse.triu(a, 1).nnz and sparse.tril(a, -1).nnz:
            raise ValueError("a symmetric file must hold one triangle only")
        a = a + (a - sparse.diags_array(a.diagonal())).T
    if abs(a - a.T).max() > 1e-12 * abs(a).max():
        raise ValueError("the matrix is not symmetric")
    if not (a.diagonal() > 0).all():
        raise ValueError("the matrix is not positive definite")
    return a


def file_rows(comm: mpicoll.Communicator, path: Path) -> sparse.csr_array:
    """This rank's rows of a matrix that rank 0 reads."""
    pieces = None
    with comm.guard():
        if comm.rank == 0:
            a = read_matrix(path)
            layout = mpicoll.Layout(a.shape, (comm.size, 1))
            pieces = [a[layout.slices(rank)] for rank in range(comm.size)]
    return comm.scatter_object(pieces)


def solve(comm: mpicoll.Communicator, args: argparse.Namespace) -> None:
    rows = file_rows(comm, args.matrix) if args.matrix else poisson_rows(comm, args.poisson)
    a = Matrix(comm, rows)
    b = a @ np.ones(rows.shape[0])
    for iteration, (x, residual) in enumerate(conjugate_gradients(comm, a, b), 1):
        converged = residual <= args.tolerance
        if (converged or iteration % args.every == 0) and (whole := comm.gather(x)) is not None:
            digest = hashlib.sha256(whole.data).hexdigest()[:16]
            print(f"iteration {iteration}: residual {residual:.16e}, SHA-256 of x {digest}")
        if converged:
            error = comm.allreduce(abs(x - 1).max(initial=0), "max")
            comm.print(f"converged after {iteration} iterations, with an error of {error:.1e}")
            return
        if iteration == args.iterations:
            raise ValueError(f"the residual is still {residual:.1e} after {iteration} iterations")


def main() -> None:
    parser = argparse.ArgumentParser(description="Reproducible conjugate gradients.")
    problem = parser.add_mutually_exclusive_group()
    problem.add_argument("matrix", nargs="?", type=Path, help="a Matrix Market file")
    problem.add_argument("--poisson", type=int, default=128, metavar="N", help="an N by N grid")
    parser.add_argument("--tolerance", type=float, default=1e-10, help="of the relative residual")
    parser.add_argument("--iterations", type=int, default=100_000, help="give up after this many")
    parser.add_argument("--every", type=int, default=50, help="iterations between reports")
    args = parser.parse_args()
    if min(args.poisson - 1, args.iterations, args.every) < 1 or not args.tolerance >= 0:
        parser.error("--poisson must be at least 2, and the other options positive")

    with mpicoll.init() as comm:
        try:
            solve(comm, args)
        except (OSError, EOFError, ValueError, mpicoll.PeerError) as error:
            # Every rank gets here. Rank 0, which has the cause, ends the job.
            if comm.rank == 0:
                raise SystemExit(f"{args.matrix or 'Poisson problem'}: {error}") from None


if __name__ == "__main__":
    main()
