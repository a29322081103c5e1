"""What tests of device arrays run on: MPICOLL_TEST_GPU is 1 for a GPU, or `standin`.

Both need CuPy and NVRTC, so without that variable such tests are skipped. `.ci/gpu` runs them.
"""

import contextlib
import os
import sys
import time
import types
from pathlib import Path

import pytest

REAL = os.environ.get("MPICOLL_TEST_GPU") == "1"
CHOSEN = REAL or os.environ.get("MPICOLL_TEST_GPU") == "standin"
STANDIN = Path(__file__).with_name("standin")

# tests/gpu and tests/ranks/gpu import CuPy, so only the jobs of test_gpu.py collect them.
UNCOLLECTED = [] if os.environ.get("MPICOLL_TEST_GPU_JOB") else ["test_*.py"]

needs_real = pytest.mark.skipif(not REAL, reason="needs a GPU: run `make test-gpu`")
needs_standin = pytest.mark.skipif(REAL, reason="looks inside the stand-in")


def standin(gpus=4, **variables):
    """The environment of a job that runs on the stand-in, even beside a GPU."""
    if not CHOSEN:
        pytest.skip("needs CuPy: run .ci/gpu")
    paths = [STANDIN, STANDIN.parent, os.environ.get("PYTHONPATH")]
    return {
        "MPICOLL_TEST_GPU": "standin",
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        **variables,
    }


def env(**variables):
    """The environment of a job that uses device arrays."""
    return variables if REAL else standin(**variables)


def needs_gpus(count):
    import cupy

    return pytest.mark.skipif(cupy.cuda.runtime.getDeviceCount() < count, reason=f"{count} GPUs")


def counting():
    import cuda_standin

    return cuda_standin.counting()


def dawdle():
    """Keeps the current stream busy. The stand-in's streams are always late."""
    import cupy

    source = """extern "C" __global__ void dawdle(long long turns) {
        for (volatile long long turn = 0; turn < turns;) turn = turn + 1;
    }"""
    cupy.RawKernel(source, "dawdle")((1,), (1,), (20_000_000 if REAL else 1,))


def slowly_fill(x, values):
    """Queues `x[...] = values` on the current stream, behind a kernel that takes its time."""
    import cupy

    values = cupy.asarray(values)
    dawdle()
    x[...] = values


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def graph_of(stream, queue, mode=None):
    with stream:
        stream.begin_capture(mode)
        try:
            queue()
        finally:
            graph = stream.end_capture()
    return graph


class Tensor:
    """Another library's array, whose work goes on a stream of its own. DLPack is all it offers."""

    def __init__(self, x, stream):
        self.x, self.stream, self.device = x, stream, x.device
        self.__dlpack_device__ = x.__dlpack_device__

    def __dlpack__(self, **options):
        from mpicoll._base.devices import using

        if options.get("stream") == 2:  # As torch does.
            raise BufferError("per-thread default stream is not supported.")
        with using(self.device.id, self.stream):
            return self.x.__dlpack__(**options)


@contextlib.contextmanager
def as_torch(streams):
    """`Tensor` passes for torch's, whose current streams, by device, can be asked for."""

    def current_stream(device):
        return types.SimpleNamespace(cuda_stream=streams[device.id].ptr)

    cuda = types.SimpleNamespace(current_stream=current_stream)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=Tensor, cuda=cuda))
        yield
