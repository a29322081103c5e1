"""The array that the suites on files write and read."""

import importlib.util
import math
import os
import shutil
from typing import Any

import numpy as np

from mpicoll import Layout
from mpicoll._tools.bench import Bench, Skip


class Field:
    """A float64 cube or square in which no two elements are alike, and a folder for its files."""

    def __init__(self, bench: Bench, nbytes: int, ndim: int) -> None:
        # torch cuts an axis as NumPy does only where the cut is even.
        side = max(round((nbytes / 8) ** (1 / ndim) / bench.size), 1) * bench.size
        self.shape = (side,) * ndim
        self.bench = bench
        self.folder = bench.folder / "field"
        self.folder.mkdir(exist_ok=True)

    def layout(self, axis: int) -> Layout:
        grid = [self.bench.size if at == axis else 1 for at in range(len(self.shape))]
        return Layout(self.shape, grid)

    def block(self, axis: int) -> Any:
        return self.part(self.layout(axis).slices(self.bench.rank))

    def part(self, index: tuple[slice, ...]) -> Any:
        steps = (float(math.prod(self.shape[at + 1 :])) for at in range(len(self.shape)))
        return sum(cells * step for cells, step in zip(np.ogrid[index], steps, strict=True))

    def holds(self, index: tuple[slice, ...], x: Any) -> bool:
        """Whether ``x`` is this part. It is compared a slice at a time, so as to need no memory."""
        slices = enumerate(x, index[0].start)
        return x.shape == tuple(cut.stop - cut.start for cut in index) and all(
            (each == self.part((slice(at, at + 1), *index[1:]))).all() for at, each in slices
        )

    def clear(self) -> None:
        """Untimed, so that no contender pays for freeing an earlier file."""
        self.bench.mpi.Barrier()
        if self.bench.rank == 0:
            shutil.rmtree(self.folder)
            self.folder.mkdir()
            os.sync()
        self.bench.mpi.Barrier()


def field_for(bench: Bench, nbytes: int, ndim: int, copies: float, *packages: str) -> Field:
    """Skips the case unless it has these packages, and memory for so many copies."""
    for package in packages:
        if not all(bench.mpi.allgather(bool(importlib.util.find_spec(package)))):
            raise Skip(f"it needs {package}")
    bench.need_memory(int(copies * nbytes / bench.size))
    bench.comm.barrier()  # Connects, which no contender should pay for.
    return Field(bench, nbytes, ndim)
