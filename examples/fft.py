"""A 3-D FFT on pencils: each rank transforms the lines that it holds whole, one axis at a time.

mpiexec -n 4 python examples/fft.py                       # a noisy wave, whose frequency it finds
mpiexec -n 4 python examples/fft.py field.npy --output spectrum.npy
mpiexec -n 4 python examples/fft.py --device gpu          # with CuPy and cuFFT
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

import mpicoll


def pencils(shape: tuple[int, ...], ranks: int) -> list[mpicoll.Layout]:
    """For each axis, a layout that leaves it whole.

    From one to the next only one side of the grid of ranks changes axis, so a rank trades with its
    row or its column alone.
    """
    rows = max(n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0)
    columns = ranks // rows
    grids = [(1, rows, columns), (rows, 1, columns), (rows, columns, 1)]
    return [mpicoll.Layout(shape, grid) for grid in grids]


def fftn(
    comm: mpicoll.Communicator, block: np.ndarray, layouts: list[mpicoll.Layout]
) -> np.ndarray:
    """``np.fft.fftn``, from a block of the last layout to a block of the first."""
    block = np.fft.fft(block, axis=2)  # NumPy passes a CuPy array on to cupy.fft.
    for axis in (1, 0):
        block = comm.redistribute(block, layouts[axis + 1], layouts[axis])
        if isinstance(block, np.ndarray):
            np.fft.fft(block, axis=axis, out=block)
        else:  # CuPy has no out.
            block = np.fft.fft(block, axis=axis)
    return block


def open_field(path: Path | None) -> np.ndarray:
    """The whole field. A file is mapped rather than read, so a rank touches only its own block."""
    if path is None:
        x, y, z = np.ix_(*(np.arange(n) / n for n in (64, 48, 40)))
        wave = np.exp(2j * np.pi * (3 * x + 5 * y + 7 * z))
        return wave + np.random.default_rng(0).normal(0, 2, wave.shape)
    try:
        field = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"not a whole .npy file of numbers, as numpy.save writes ({error})"
        ) from None
    if field.dtype.kind not in "biufc" or field.ndim != 3 or not field.size:
        raise ValueError(f"holds {field.dtype}{list(field.shape)}; it needs numbers on 3 axes")
    return field


def strongest(
    comm: mpicoll.Communicator, spectrum: np.ndarray, layout: mpicoll.Layout
) -> tuple[float, tuple[int, ...]]:
    """The largest magnitude in the spectrum, and its index in the whole."""
    magnitude, owner, flat = comm.argmax(np.abs(spectrum))
    within = np.unravel_index(flat, layout.local_shape(owner))
    cuts = layout.slices(owner)
    return magnitude, tuple(cut.start + int(i) for cut, i in zip(cuts, within, strict=True))


def run(comm: mpicoll.Communicator, path: Path | None, output: Path | None, gpu: bool) -> int:
    field, problem = np.empty(0), None
    try:
        field = open_field(path)
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    if problems := [text for text in comm.allgather_object(problem) if text]:
        if comm.rank == 0:
            print(f"fft: {path}: {problems[0]}", file=sys.stderr, flush=True)
        comm.barrier()  # The first rank to exit would end the job before that is printed.
        return 1

    layouts = pencils(field.shape, comm.size)
    block = field[layouts[-1].slices(comm.rank)].astype(np.complex128)
    if gpu:
        import cupy

        comm.select_device()
        block = cupy.asarray(block)
    spectrum = fftn(comm, block, layouts)

    magnitude, mode = strongest(comm, spectrum, layouts[0])
    comm.print(f"strongest mode {mode}, amplitude {magnitude / field.size:.3g}")
    if output:
        whole: Any = comm.assemble(spectrum, layouts[0], root=0)  # NumPy's, CuPy's or None.
        if comm.rank == 0:
            np.save(output, whole.get() if gpu else whole)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("field", nargs="?", type=Path, help="a .npy file with three axes")
    parser.add_argument("--output", type=Path, help="a .npy file for the whole spectrum")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="gpu needs CuPy")
    options = parser.parse_args()
    with mpicoll.init(gpu_sync=False) as comm:
        return run(comm, options.field, options.output, options.device == "gpu")


if __name__ == "__main__":
    sys.exit(main())
