"""Device arrays on every rank. tests/test_gpu.py runs these, on the double or on real GPUs."""

import collections
import contextlib
import os

import gpus
import numpy as np
import pytest
from mpi4py import MPI

import mpicoll

collect_ignore_glob = gpus.UNCOLLECTED

WAYS = ["nccl", "ipc", "host"]


def pytest_generate_tests(metafunc):
    if "way" in metafunc.fixturenames:
        chosen = (metafunc.config.getoption("--transports") or ",".join(WAYS)).split(",")
        metafunc.parametrize("way", [way for way in WAYS if way in chosen], scope="session")


def pytest_collection_modifyitems(config, items):
    """The double is slow, so there the transports take turns at the matrix's cases.

    Which takes which depends on the number of ranks. --transports runs every case on those named.
    """
    if gpus.REAL or config.getoption("--transports"):
        return
    turns = collections.Counter()

    def chosen(item):
        if item.path.name != "test_device_matrix.py":
            return True
        way = item.callspec.params["way"]
        turns[way] += 1
        return WAYS[(turns[way] + MPI.COMM_WORLD.size) % len(WAYS)] == way

    items[:] = filter(chosen, items)


@pytest.fixture(scope="session", autouse=True)
def _gpu():
    """Ranks that must share a GPU pose to NCCL as nodes of their own, joined by loopback."""
    import cupy

    rank, count = MPI.COMM_WORLD.rank, cupy.cuda.runtime.getDeviceCount()
    if not gpus.REAL and MPI.COMM_WORLD.size == 2:
        count = 1
    if count < MPI.COMM_WORLD.size:
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    cupy.cuda.Device(rank % count).use()


@pytest.fixture(scope="session")
def comm(way):
    with mpicoll.init(gpu_transport=way, timeout=120) as comm:
        yield comm


@pytest.fixture
def new_comm(way):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            mpicoll.init(**{"gpu_transport": way, "timeout": 120, **options})
        )


class Device:
    def __init__(self):
        import cupy

        self._cupy = cupy

    def holds(self, dtype):
        dtype = np.dtype(dtype)
        if dtype.name == "bfloat16":
            return int(self._cupy.__version__.split(".")[0]) >= 14
        return dtype.isnative and dtype.char in "?bhilqBHILQefdFD"

    def put(self, x):
        return self._cupy.asarray(x)

    def get(self, x):
        assert isinstance(x, self._cupy.ndarray), f"expected a device array, got {x!r}"
        return x.get()


@pytest.fixture
def device():
    return Device()
