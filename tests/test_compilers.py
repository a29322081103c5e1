"""Numba finds mpicoll by itself and caches its calls, and JAX's tracers are told what to do."""

import sys

import jobs
import pytest

CACHED = """
    import numba, numpy as np, mpicoll

    @numba.njit(cache=True)
    def inner(halo, u):
        halo.forward({"u": u})

    @numba.njit(cache=True)
    def step(comm, halo, u):
        inner(halo, u)
        return comm.allreduce(u, "max"), comm.allreduce(np.float32(comm.rank))

    comm = mpicoll.init()
    halo = comm.halo(mpicoll.Layout(comm.size, comm.size), boundary=9)
    found = step(comm, halo, np.full(3, comm.rank + 1.0))
    comm.print(*found, len(step.stats.cache_hits))
"""

TRACED = """
    import jax, jax.experimental, numpy as np, mpicoll

    comm = mpicoll.init()
    try:
        jax.jit(lambda x: comm.allreduce(x))(np.ones(2))
    except TypeError as error:
        comm.print(error)

    @jax.jit
    def total(x):
        return jax.experimental.io_callback(lambda x: comm.allreduce(x), x, x, ordered=True)

    comm.print(total(np.ones(2)))
"""


@pytest.mark.slow
def test_compiled_calls_are_cached(tmp_path):
    path = jobs.script(tmp_path, CACHED)
    assert jobs.mpiexec(1, path, timeout=200).stdout == "[9. 1. 9.] 0.0 0\n"
    assert jobs.mpiexec(2, path, timeout=200).stdout == "[9. 2. 9.] 1.0 1\n"


def test_neither_library_burdens_the_other():
    program = (
        "import sys, mpicoll; assert 'numba' not in sys.modules; import numba; "
        "numba.njit(lambda: 1)(); assert 'mpicoll._numba.methods' in sys.modules; "
        "assert 'mpi4py.MPI' not in sys.modules"
    )
    jobs.run([sys.executable, "-W", "error", "-c", program])


def test_the_advice_under_jax_jit_works(job):
    pytest.importorskip("jax")
    *refusal, total = job(2, TRACED, timeout=200).stdout.splitlines()
    assert "under jax.jit" in refusal[-1] and "io_callback" in refusal[-1]
    assert total == "[2. 2.]"
