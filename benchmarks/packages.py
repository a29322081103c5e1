"""Programs of real packages that are built on mpi4py. They know nothing of mpicoll.

    mpiexec -n 3 python benchmarks/packages.py NAME [STEPS] [BUG]
    mpiexec -n 3 mpicoll run benchmarks/packages.py NAME [STEPS] [BUG]

Each checks its answer, and prints it with the seconds that it took. All but the first two can have
a bug planted in their last step, for planted.py: "skip" leaves out a collective on one rank, "tag"
sends a message with the wrong tag, and "barrier" adds a barrier on one rank.
"""

import sys
import time

import numpy as np
from mpi4py import MPI
from tqdm import tqdm

comm = MPI.COMM_WORLD
NAME, STEPS, BUG = *sys.argv[1:], *[None, 200, None][len(sys.argv) - 1 :]


def planted(bug, step):
    """Whether this rank is to go wrong now. It then says when."""
    if strikes := (bug, step, comm.rank) == (BUG, int(STEPS) - 1, 1):
        print(f"planted at {time.time()}", flush=True)
    return strikes


def report_to_first(comm, value, step):
    """The sum of the ranks' values on rank 0, by messages."""
    if comm.rank:
        return comm.send(value, 0, tag=2 if planted("tag", step) else 1)
    return value + sum(comm.recv(source=rank, tag=1) for rank in range(1, comm.size))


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
    for step in tqdm(range(steps)):
        b.set(comm.bcast(step + 1.0))
        if planted("barrier", step):
            matrix.comm.barrier()
        solver.solve(b, x)
        if not planted("skip", step):
            x.dot(b)
        total = report_to_first(matrix.comm.tompi4py(), x.array_r.sum(), step)
        comm.Allgatherv(x.array_r, whole := np.empty(n))
    assert np.allclose(whole, np.linalg.solve(dense, np.full(n, float(steps))))
    return total


def dolfinx(steps):
    """DOLFINx, which hands its own communicator back. The exact solution is in the space."""
    import ufl
    from dolfinx import fem, la, mesh
    from dolfinx.fem.petsc import LinearProblem

    square = mesh.create_unit_square(comm, 12, 12)
    space = fem.functionspace(square, ("Lagrange", 1))
    u, v, x = ufl.TrialFunction(space), ufl.TestFunction(space), ufl.SpatialCoordinate(square)
    options = {"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-12}
    problem = LinearProblem(
        u * v * ufl.dx, x[0] * v * ufl.dx, petsc_options_prefix="mass_", petsc_options=options
    )
    integral = fem.form(problem.u * ufl.dx)
    for step in tqdm(range(steps)):
        if planted("barrier", step):
            square.comm.Barrier()
        solution = problem.solve()
        if not planted("skip", step):
            la.norm(solution.x)
        total = report_to_first(square.comm, fem.assemble_scalar(integral), step)
        total = square.comm.bcast(total)
    assert np.isclose(total, 0.5)
    return total


def hdf5(steps):
    """Parallel h5py, whose library makes collectives on a file and on its own communicator."""
    import h5py

    with h5py.File("packages.h5", "w", driver="mpio", comm=comm) as file:
        rows = file.create_dataset("rows", (steps, comm.size, 100), "f8")
        for step in tqdm(range(steps)):
            if planted("barrier", step):
                comm.Barrier()
            with rows.collective:
                if not planted("skip", step):
                    rows[step, comm.rank] = step + comm.rank
            report_to_first(comm, 1, step)
    with h5py.File("packages.h5", driver="mpio", comm=comm) as file:
        found = file["rows"][...]
    assert (found[..., 0] == np.add.outer(range(steps), range(comm.size))).all()
    return float(found.sum())


def numba_mpi(steps):
    """numba-mpi, whose compiled loops find MPI's functions through ctypes."""
    import numba
    import numba_mpi as mpi

    @numba.njit
    def advance(x, skips, tag, strays):
        total, received = np.zeros(1), np.zeros(1)
        if strays:
            mpi.barrier()
        if not skips:
            mpi.allreduce(x, total)
        if mpi.rank():
            mpi.send(x, 0, tag)
        else:
            for source in range(1, mpi.size()):
                mpi.recv(received, source, 1)
        mpi.bcast(total, 0)
        return total[0]

    for step in tqdm(range(steps)):
        bugs = planted("skip", step), 1 + planted("tag", step), planted("barrier", step)
        total = advance(np.array([step + 1.0]), *bugs)
    assert total == steps * comm.size
    return total


def task(number):
    """A worker's part in a pool. A bug strikes in the first task that rank 1 is given."""
    last = int(STEPS) - 1
    if planted("barrier", last):
        comm.Barrier()
    if planted("skip", last):  # All other ranks leave it out.
        comm.allreduce(number)
    if planted("tag", last):  # It asks rank 0, which does not listen for that tag.
        comm.sendrecv(number, 0, sendtag=77, source=0, recvtag=77)
    time.sleep(0.05)
    return number**2


def futures(steps):
    """mpi4py.futures, whose master polls from a thread, on an intercommunicator."""
    from mpi4py.futures import MPICommExecutor

    with MPICommExecutor(comm) as pool:
        if pool is None:
            return None
        total = sum(tqdm(pool.map(task, range(steps)), total=steps))
    assert total == sum(number**2 for number in range(steps))
    return total


def libensemble(steps):
    """libEnsemble, whose manager polls its workers."""
    from libensemble.alloc_funcs.give_pregenerated_work import give_pregenerated_sim_work
    from libensemble.libE import libE

    def simulate(given):
        bar.update()
        return np.array([(task(given["x"][0]),)], [("f", float)])

    inputs = np.zeros(steps, [("x", float), ("sim_id", int), ("sim_started", bool)])
    inputs["x"] = inputs["sim_id"] = range(steps)
    with tqdm(total=steps) as bar:
        history, *_ = libE(
            {"sim_f": simulate, "in": ["x"], "out": [("f", float)]},
            {},
            {"sim_max": steps},
            alloc_specs={"alloc_f": give_pregenerated_sim_work},
            libE_specs={"comms": "mpi", "disable_log_files": True},
            H0=inputs,
        )
    if comm.rank:
        return None
    assert (history["f"] == inputs["x"] ** 2).all()
    return float(history["f"].sum())


PROGRAMS = fft, pylops, petsc, dolfinx, hdf5, numba_mpi, futures, libensemble

if __name__ == "__main__":
    began = time.perf_counter()
    answer = {program.__name__: program for program in PROGRAMS}[NAME](int(STEPS))
    if comm.rank == 0:
        print(f"{answer:.10g} in {time.perf_counter() - began:.2f} s")
