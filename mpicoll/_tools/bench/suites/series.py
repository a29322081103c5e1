"""``Series.append`` beside a gather to rank 0 and netCDF4, and reading one step beside xarray.

Sizes are of one step, a square that is cut by rows. Both writers sync twice: the step's data, and
then the count of steps, so that a crash leaves no step half written. netCDF4 writes the same
format, and fills nothing beforehand. Reads come from the page cache, and open the file each time.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpicoll import io
from mpicoll._tools.bench import EXTRA_MEMORY, Bench, Case, Contender, KiB, MiB
from mpicoll._tools.bench.suites._field import Field, field_for

_DIMS = ("y", "x")
_STEPS_READ = 100
_LONG_STEP = MiB  # After so long a step, the file is cut back, so that the disk does not fill.


def cases(bench: Bench) -> Iterator[Case]:
    for nbytes in bench.sizes(KiB, 64 * KiB, 256 * MiB, quick=[64 * KiB, 2 * MiB]):
        yield Case("append", nbytes, partial(_append, bench, nbytes))
    late = 30 if bench.quick else 10_000
    yield Case(f"append step {late:,}", 64 * KiB, partial(_late_append, bench, 64 * KiB, late))
    nbytes = 64 * KiB if bench.quick else 16 * MiB
    yield Case(f"read one step of {_STEPS_READ}", nbytes, partial(_read, bench, nbytes))
    for nbytes in bench.sizes(256 * MiB, 2560 * MiB, quick=[2 * MiB]):
        for suffix in (".nc", ".zarr"):
            for axis, where in enumerate(("rows", "columns")):
                for verb in ("append", "read"):
                    setup = partial(_memory, bench, nbytes, suffix, axis, verb)
                    name = f"{verb} {suffix} by {where}, extra memory"
                    yield Case(name, nbytes, setup, meter=EXTRA_MEMORY)


class _Steps:
    """This rank's block of the step that a span writes, and the check of what was written."""

    def __init__(self, field: Field, axis: int = 0) -> None:
        self.field, self.layout = field, field.layout(axis)
        self.x, self.index = field.block(axis), self.layout.slices(field.bench.rank)
        self.time = 0

    def advance(self) -> None:
        self.time += 1
        self.x[:, 0] = self.time

    def append_to(self, series: io.Series) -> None:
        series.append(self.time, {"u": io.Block(self.x, self.layout, dims=_DIMS)})

    def is_last_in(self, path: Path) -> bool:
        """By the format's own library, a band of rows at a time."""
        self.field.bench.mpi.Barrier()
        with contextlib.ExitStack() as stack:
            if path.suffix == ".nc":
                file = stack.enter_context(importlib.import_module("netCDF4").Dataset(path))
                file.set_auto_mask(False)
            else:
                file = importlib.import_module("zarr").open_group(path, mode="r")
            (rows, columns), band = self.index, max(16 * MiB // self.x[0].nbytes, 1)
            is_right = file["time"][-1] == self.time
            for at in range(0, len(self.x), band):
                mine = self.x[at : at + band]
                part = slice(rows.start + at, rows.start + at + len(mine))
                is_right &= np.array_equal(file["u"][-1, part, columns], mine)
        self.field.bench.mpi.Barrier()
        return bool(is_right)


def _appender(name: str, steps: _Steps, path: Path, earlier: int, **options: Any) -> Contender:
    """Its series has this many steps, to which each turn, and each long step, goes back."""
    series = io.Series(steps.field.bench.comm, path)
    for _ in range(earlier):
        steps.advance()
        steps.append_to(series)
    last, is_long = steps.time, steps.x.nbytes * steps.field.bench.size > _LONG_STEP

    def prepare(span: int) -> None:
        if is_long:
            series.truncate(last)
        steps.advance()

    @contextlib.contextmanager
    def turn() -> Iterator[None]:
        series.truncate(last)
        yield

    call = partial(steps.append_to, series)
    return Contender(name, call, lambda _: steps.is_last_in(path), prepare, turn=turn, **options)


class _Gathering:
    """Rank 0 keeps its file open, and has a buffer for the whole step."""

    def __init__(self, steps: _Steps, path: Path) -> None:
        self._steps, self._path, self._bench = steps, path, steps.field.bench
        self._whole = None if self._bench.rank else np.ones(steps.field.shape)
        self._open = contextlib.ExitStack()
        self._count = 0

    def start(self) -> None:
        """A new file."""
        self.close()
        if self._bench.rank == 0:
            self._path.unlink(missing_ok=True)
            netcdf = importlib.import_module("netCDF4")
            file = netcdf.Dataset(self._path, "w", format="NETCDF3_64BIT_DATA")
            self._file = self._open.enter_context(file)
            file.set_fill_off()
            for dim, length in zip(("time", *_DIMS), (None, *self._steps.field.shape), strict=True):
                file.createDimension(dim, length)
            self._u = file.createVariable("u", "f8", ("time", *_DIMS))
            self._time = file.createVariable("time", "f8", ("time",))
            file.set_auto_maskandscale(False)
            file.sync()
            self._descriptor = self._open.enter_context(open(self._path, "rb")).fileno()  # noqa: SIM115
            os.fdatasync(self._descriptor)
        self._count = 0

    def prepare(self, span: int) -> None:
        if self._steps.x.nbytes * self._bench.size > _LONG_STEP:
            self.start()
        self._steps.advance()

    def append(self) -> None:
        self._bench.mpi.Gather(self._steps.x, self._whole)
        if self._bench.rank == 0:
            self._u[self._count] = self._whole
            self._time[self._count] = self._steps.time
            os.fdatasync(self._descriptor)
            self._file.sync()  # Writes the count.
            os.fdatasync(self._descriptor)
            self._count += 1

    def close(self) -> None:
        self._open.close()


def _append(bench: Bench, nbytes: int) -> Iterator[list[Contender]]:
    field = field_for(bench, nbytes, 2, 1.5 + bench.size, "netCDF4")
    steps, path = _Steps(field), field.folder / "gathered.nc"
    with contextlib.closing(_Gathering(steps, path)) as peer:
        peer.start()
        yield [
            _appender("mpicoll", steps, field.folder / "u.nc", 1),
            Contender(
                "Gather, netCDF4", peer.append, lambda _: steps.is_last_in(path), peer.prepare
            ),
        ]
    field.clear()


def _late_append(bench: Bench, nbytes: int, late: int) -> Iterator[list[Contender]]:
    field = field_for(bench, nbytes, 2, 2, "netCDF4")
    steps = _Steps(field)
    yield [
        _appender("mpicoll", steps, field.folder / "long.nc", late - 1),
        _appender("mpicoll, first steps", steps, field.folder / "short.nc", 1),
    ]
    field.clear()


def _read(bench: Bench, nbytes: int) -> Iterator[list[Contender]]:
    field = field_for(bench, nbytes, 2, 4, "netCDF4", "xarray")
    steps, path, chosen = _Steps(field), field.folder / "u.nc", [0]
    xarray = importlib.import_module("xarray")
    _appender("", steps, path, _STEPS_READ)

    def prepare(span: int) -> None:
        chosen[0] = span % _STEPS_READ
        steps.x[:, 0] = chosen[0] + 1

    def by_index() -> Any:
        return io.read(bench.comm, path, steps.layout, name="u", index=chosen[0])

    def by_xarray() -> Any:
        with xarray.open_dataset(path, engine="netcdf4", decode_times=False) as file:
            return file["u"][(chosen[0], *steps.index)].values

    ways: dict[str, Callable[[], Any]] = {"mpicoll": by_index, "xarray on each rank": by_xarray}
    yield [Contender(n, way, partial(np.array_equal, steps.x), prepare) for n, way in ways.items()]
    field.clear()


def _memory(
    bench: Bench, nbytes: int, suffix: str, axis: int, verb: str
) -> Iterator[list[Contender]]:
    field = field_for(bench, nbytes, 2, 1.2, "netCDF4" if suffix == ".nc" else "zarr")
    steps, path = _Steps(field, axis), field.folder / f"u{suffix}"
    # The first calls of all import libraries, which is no memory of the call's.
    io.Series(bench.comm, first := path.with_stem("first")).append(0, {"u": np.ones(1)})
    io.read(bench.comm, first, None, name="u")
    if verb == "append":
        yield [_appender("mpicoll", steps, path, 0)]
    else:
        _appender("", steps, path, 1)
        read = partial(io.read, bench.comm, path, steps.layout, name="u", index=0, out=steps.x)
        yield [
            Contender("mpicoll", read, lambda _: steps.is_last_in(path), lambda _: steps.x.fill(-1))
        ]
    field.clear()
