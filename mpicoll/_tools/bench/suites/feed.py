"""``feed`` on one rank beside NumPy's readers, on files in the page cache.

Each contender sums the columns of what it reads. Sizes are those of the values as float64.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._tools.bench import EXTRA_MEMORY, Bench, Case, Contender, KiB, MiB
from mpicoll.io import feed

_COLUMNS = 16
_BATCH_SIZE = 256
# The file's suffix, and how its numbers are spelled and separated.
_TEXTS = {
    "text": (".txt", "%.18e", None),
    "csv": (".csv", "%.4f", ","),
    "csv with names": (".csv", "%.4f", ","),
    "csv of integers": (".csv", "%d", ","),
    "gzipped csv": (".csv.gz", "%.4f", ","),
}


def cases(bench: Bench) -> Iterator[Case]:
    for nbytes in bench.sizes(16 * KiB, 16 * MiB, quick=[64 * KiB]):
        for kind in (*_TEXTS, "npy", "npy in Fortran order"):
            yield Case(f"feed {kind}", nbytes, partial(_read, bench, nbytes, kind), solo=True)
    for nbytes in bench.sizes(64 * MiB, quick=[64 * KiB]):
        setup = partial(_read, bench, nbytes, "csv")
        yield Case("feed csv, memory", nbytes, setup, solo=True, meter=EXTRA_MEMORY)


def _read(bench: Bench, nbytes: int, kind: str) -> Iterator[list[Contender]]:
    suffix, spelling, delimiter = _TEXTS.get(kind, (".npy", "", None))
    path = bench.folder / f"feed{suffix}"
    shape = (max(1, nbytes // (8 * _COLUMNS)), _COLUMNS)
    x = np.random.default_rng(0).normal(scale=100, size=shape).round(0 if spelling == "%d" else 4)
    sums = x.sum(axis=0)
    names = ",".join(f"x{at}" for at in range(_COLUMNS)) if "names" in kind else ""
    if bench.rank == 0:
        if spelling:
            np.savetxt(path, x, spelling, delimiter or " ", header=names, comments="")
        else:
            np.save(path, np.asfortranarray(x) if "Fortran" in kind else x)
    del x

    def verify(result: NDArray[Any]) -> bool:
        return np.allclose(result, sums, rtol=0, atol=1e-5)

    loadtxt = partial(np.loadtxt, delimiter=delimiter, ndmin=2, skiprows=int(bool(names)))
    load = loadtxt if spelling else np.load
    yield [
        Contender("mpicoll", partial(_column_sums, path), verify),
        Contender("np.loadtxt" if spelling else "np.load", lambda: load(path).sum(axis=0), verify),
    ]
    if bench.rank == 0:
        path.unlink()


def _column_sums(path: Path) -> Any:
    return sum(batch["x"].sum(axis=0) for batch in feed({"x": path}, {"x": _COLUMNS}, _BATCH_SIZE))
