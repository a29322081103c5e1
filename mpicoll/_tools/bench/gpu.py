"""What the GPU suites share."""

import importlib
from collections.abc import Callable
from typing import Any

from mpicoll._base.arrays import cupy
from mpicoll._tools.bench.cases import Bench, Skip
from mpicoll.errors import LaunchError


def need_gpus(bench: Bench) -> None:
    try:
        bench.comm.select_device()
    except LaunchError as error:
        raise Skip(str(error)) from None


def optional(bench: Bench, name: str, usable: Callable[[Any], object] = bool) -> Any:
    """A peer's module if every rank can use it, else None."""
    try:
        module = importlib.import_module(name)
    except ImportError:
        module = None
    return module if all(bench.mpi.allgather(bool(module and usable(module)))) else None


def finish() -> None:
    """Torch's default stream is CuPy's too."""
    cupy().cuda.get_current_stream().synchronize()


def repeated(call: Callable[[], object], times: int, wait: bool = True) -> Callable[[], None]:
    """Makes the call several times in a row, so that the GPU's queue does not run dry."""

    def calls() -> None:
        for _ in range(times):
            call()
        if wait:
            finish()

    return calls
