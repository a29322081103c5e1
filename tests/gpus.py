"""Chooses the CuPy that a test's jobs import: the double, or the real one under `make test-gpu`."""

import os
from pathlib import Path

import pytest

REAL = os.environ.get("MPICOLL_TEST_GPU") == "1"
DOUBLE = Path(__file__).with_name("double")

needs_real = pytest.mark.skipif(not REAL, reason="needs a GPU: run `make test-gpu`")


def double(gpus=4, version=14, **variables):
    """The environment of a job that runs on the double, whatever is installed."""
    path = os.pathsep.join(filter(None, [str(DOUBLE), os.environ.get("PYTHONPATH")]))
    return {
        "PYTHONPATH": path,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "CUPY_DOUBLE_GPUS": str(gpus),
        "CUPY_DOUBLE_VERSION": str(version),
        **variables,
    }


def env(**variables):
    """The environment of a job that uses device arrays."""
    return variables if REAL else double(**variables)
