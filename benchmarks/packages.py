"""Programs of real packages that are built on mpi4py. They know nothing of mpicoll.

    mpiexec -n 2 python benchmarks/packages.py NAME [STEPS]
    mpiexec -n 2 mpicoll run benchmarks/packages.py NAME [STEPS]

Each checks its answer against NumPy, and prints it with the seconds that it took.
"""

import sys
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD


def fft(steps):
    """mpi4py-fft, which makes Cartesian communicators and calls Alltoallw."""
    from mpi4py_fft import PFFT, newDistArray

    whole = np.random.default_rng(0).normal(size=(48, 40, 32))
    plan = PFFT(comm, whole.shape, planner_effort="FFTW_ESTIMATE")
    x = newDistArray(plan, False)
    x[...] = whole[x.local_slice()]
    for _ in range(steps):
        spectrum = plan.forward(x).copy()
        x[...] = plan.backward(spectrum)
    assert np.allclose(spectrum, np.fft.rfftn(whole, norm="forward")[plan.local_slice(True)])
    plan.destroy()
    return comm.allreduce(float(np.sum(abs(spectrum) ** 2)))


def pylops(steps):
    """pylops-mpi, whose solver makes many short reductions."""
    import pylops
    import pylops_mpi

    rng = np.random.default_rng(comm.rank)
    matrix, truth = rng.normal(size=(96, 32)), rng.normal(size=32)
    operator = pylops_mpi.MPIBlockDiag([pylops.MatrixMult(matrix)])
    x = pylops_mpi.DistributedArray(32 * comm.size)
    x[:] = truth
    data = operator @ x
    for _ in range(steps):
        found = pylops_mpi.cgls(operator, data, x0=x * 0, niter=40, tol=0)[0]
    assert np.allclose(found.local_array, truth)
    return float(np.linalg.norm(found.asarray()))


def petsc(steps):
    """petsc4py, whose compiled code shares the communicator with the program."""
    from petsc4py import PETSc

    n = 200
    matrix = PETSc.Mat().createAIJ((n, n), nnz=3, comm=comm)
    dense = 2.5 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
    for row in range(*matrix.getOwnershipRange()):
        columns = np.flatnonzero(dense[row]).astype(PETSc.IntType)
        matrix.setValues(row, columns, dense[row, columns])
    matrix.assemble()
    x, b = matrix.createVecs()
    solver = PETSc.KSP().create(comm)
    solver.setOperators(matrix)
    solver.setTolerances(rtol=1e-12)
    for step in range(steps):
        b.set(comm.bcast(step + 1.0))
        solver.solve(b, x)
        comm.Allgatherv(x.array_r, whole := np.empty(n))
    assert np.allclose(whole, np.linalg.solve(dense, np.full(n, float(steps))))
    return float(whole.sum())


if __name__ == "__main__":
    began = time.perf_counter()
    answer = {f.__name__: f for f in (fft, pylops, petsc)}[sys.argv[1]](int([*sys.argv, 200][2]))
    if comm.rank == 0:
        print(f"{answer:.10g} in {time.perf_counter() - began:.2f} s")
