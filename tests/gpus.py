"""Chooses the CuPy that a test's jobs import: the double, or the real one under `make test-gpu`."""

import os
from pathlib import Path

import pytest

REAL = os.environ.get("MPICOLL_TEST_GPU") == "1"
DOUBLE = Path(__file__).with_name("double")

# tests/gpu and tests/ranks/gpu import CuPy, so only the jobs of test_gpu.py collect them.
UNCOLLECTED = [] if os.environ.get("MPICOLL_TEST_GPU_JOB") else ["test_*.py"]

needs_real = pytest.mark.skipif(not REAL, reason="needs a GPU: run `make test-gpu`")
needs_double = pytest.mark.skipif(REAL, reason="looks inside the double")


def double(gpus=4, version=14, **variables):
    """The environment of a job that runs on the double, whatever is installed."""
    path = os.pathsep.join(filter(None, [str(DOUBLE), os.environ.get("PYTHONPATH")]))
    return {
        "MPICOLL_TEST_GPU": "0",
        "PYTHONPATH": path,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "CUPY_DOUBLE_GPUS": str(gpus),
        "CUPY_DOUBLE_VERSION": str(version),
        **variables,
    }


def env(**variables):
    """The environment of a job that uses device arrays."""
    return variables if REAL else double(**variables)


def slowly_fill(x, values):
    """Queues `x[...] = values` on the current stream, behind a kernel that takes its time."""
    import cupy

    source = """extern "C" __global__ void dawdle(long long turns) {
        for (volatile long long turn = 0; turn < turns;) turn = turn + 1;
    }"""
    values = cupy.asarray(values)
    cupy.RawKernel(source, "dawdle")((1,), (1,), (20_000_000,))
    x[...] = values
