"""``io.write`` and ``io.read`` beside MPI-IO with a subarray view, and beside h5py on one rank.

Sizes are of the whole array, which has three axes. Each write makes a new file and syncs it.
Reads come from the page cache, into arrays that exist. MPI-IO moves the data and no header.
With short arrays, each rank reads its rows with h5py, or rank 0 gathers and writes them.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpicoll import io
from mpicoll._tools.bench import EXTRA_MEMORY, Bench, Case, Contender, KiB, MiB
from mpicoll._tools.bench.suites._field import Field, field_for

_SUFFIXES = {"npy": ".npy", "hdf5": ".h5"}
_AXES = {"first axis": 0, "last axis": 2}
_CHUNK = 64  # Along each axis.


def cases(bench: Bench) -> Iterator[Case]:
    for nbytes in bench.sizes(1024 * MiB, quick=[MiB]):
        setups: dict[str, Callable[[bool], Iterator[list[Contender]]]] = {
            f"{verb} {form}, {where}": partial(setup, bench, nbytes, form, axis)
            for verb, setup in (("write", _write), ("read", _read))
            for form in _SUFFIXES
            for where, axis in _AXES.items()
        }
        for where, axis in _AXES.items():
            setups[f"read gzip hdf5, {where}"] = partial(_read_gzip, bench, nbytes, axis)
        for name, setup in setups.items():
            yield Case(name, nbytes, partial(setup, True))
            yield Case(f"{name}, extra memory", nbytes, partial(setup, False), meter=EXTRA_MEMORY)
    for count, nbytes in (1, 16 * KiB), (8 if bench.quick else 200, KiB):
        for verb in "read", "write", "info":
            short = partial(_short, bench, verb, count, nbytes)
            name = f"{verb} hdf5" + " with many short arrays" * (count > 1)
            yield Case(name, count * nbytes, short)


def _field(bench: Bench, nbytes: int, form: str, copies: float) -> tuple[Field, Path]:
    field = field_for(bench, nbytes, 3, copies, *["h5py"] * (form == "hdf5"))
    return field, field.folder / f"u{_SUFFIXES[form]}"


def _store(field: Field, path: Path, x: Any, axis: int) -> None:
    block = io.Block(x, field.layout(axis))
    io.write(field.bench.comm, path, block if path.suffix == ".npy" else {"u": block})


def _data_offset(path: Path) -> int:
    """By the format's own library."""
    if path.suffix == ".npy":
        return int(np.load(path, mmap_mode="r").offset)
    import h5py

    with h5py.File(path) as file:
        return int(file["u"].id.get_offset())


@contextlib.contextmanager
def _mpi_file(field: Field, path: Path, offset: int, axis: int, *, writing: bool) -> Iterator[Any]:
    from mpi4py import MPI

    layout, rank = field.layout(axis), field.bench.rank
    starts = [cut.start for cut in layout.slices(rank)]
    view = MPI.DOUBLE.Create_subarray(field.shape, layout.local_shape(rank), starts).Commit()
    mode = MPI.MODE_WRONLY | MPI.MODE_CREATE if writing else MPI.MODE_RDONLY
    file = MPI.File.Open(field.bench.mpi, str(path), mode)
    try:
        file.Set_view(offset, MPI.DOUBLE, view)
        yield file
    finally:
        file.Close()
        view.Free()


def _write(
    bench: Bench, nbytes: int, form: str, axis: int, with_peer: bool
) -> Iterator[list[Contender]]:
    field, path = _field(bench, nbytes, form, 1.2)
    x, raw = field.block(axis), field.folder / "raw"
    index = field.layout(axis).slices(bench.rank)

    def prepare(span: int) -> None:
        x[..., 0] = span
        field.clear()

    def holds(file: Path, offset: int) -> bool:
        found = np.memmap(file, np.float64, "r", offset, field.shape)[index]
        return all(map(np.array_equal, found, x))

    def write_all() -> None:
        with _mpi_file(field, raw, 0, axis, writing=True) as file:
            file.Write_all(x)
            file.Sync()

    def is_stored(_: object) -> bool:
        return holds(path, _data_offset(path))

    if not with_peer:  # The first call of all imports libraries, which is no memory of the call's.
        io.write(bench.comm, path, np.zeros(1) if form == "npy" else {})
    own = Contender("mpicoll", partial(_store, field, path, x, axis), is_stored, prepare)
    peer = Contender("File.Write_all and Sync", write_all, lambda _: holds(raw, 0), prepare)
    yield [own, peer] if with_peer else [own]
    field.clear()


def _reader(
    name: str, field: Field, index: tuple[slice, ...], out: Any, call: Callable[[], object]
) -> Contender:
    return Contender(name, call, lambda _: field.holds(index, out), lambda span: out.fill(-1))


def _own_reader(field: Field, path: Path, axis: int, out: Any) -> Contender:
    layout, bench = field.layout(axis), field.bench
    read = partial(io.read, bench.comm, path, layout, out=out)
    return _reader("mpicoll", field, layout.slices(bench.rank), out, read)


def _read(
    bench: Bench, nbytes: int, form: str, axis: int, with_peer: bool
) -> Iterator[list[Contender]]:
    field, path = _field(bench, nbytes, form, 1.2)
    out = field.block(axis)
    _store(field, path, out, axis)
    offset, index = _data_offset(path), field.layout(axis).slices(bench.rank)

    def read_all() -> None:
        with _mpi_file(field, path, offset, axis, writing=False) as file:
            file.Read_all(out)

    own = _own_reader(field, path, axis, out)
    yield [own, _reader("File.Read_all", field, index, out, read_all)] if with_peer else [own]
    field.clear()


def _read_gzip(bench: Bench, nbytes: int, axis: int, with_peer: bool) -> Iterator[list[Contender]]:
    field, path = _field(bench, nbytes, "hdf5", 1.2 + with_peer * bench.size)
    import h5py

    side = field.shape[0]
    chunk, whole = min(_CHUNK, -(-side // 4)), (slice(0, side),) * 3
    if bench.rank == 0:
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset(
                "u", field.shape, "f8", chunks=(chunk,) * 3, compression=1
            )
            for at in range(0, side, chunk):
                slab = (slice(at, min(at + chunk, side)), *whole[1:])
                dataset[slab] = field.part(slab)
    bench.comm.barrier(timeout=None)
    contenders = [_own_reader(field, path, axis, field.block(axis))]
    if with_peer:
        out = np.zeros(field.shape if bench.rank == 0 else (0, side, side))
        index = (slice(0, len(out)), *whole[1:])

        def read_alone() -> None:
            if bench.rank == 0:
                with h5py.File(path) as file:
                    file["u"].read_direct(out)

        contenders.append(_reader("h5py on one rank", field, index, out, read_alone))
    yield contenders
    field.clear()


def _short(bench: Bench, verb: str, count: int, nbytes: int) -> Iterator[list[Contender]]:
    field, path = _field(bench, nbytes, "hdf5", 1)
    import h5py

    x, rows = field.block(0), field.layout(0).slices(bench.rank)[0]
    names = [f"u{at}" for at in range(count)]
    write = partial(io.write, bench.comm, path, dict.fromkeys(names, io.Block(x)))

    def plain_write() -> None:
        if parts := bench.mpi.gather([x.copy() for _ in names]):
            with h5py.File(path, "w") as file:
                for name, *blocks in zip(names, *parts, strict=True):
                    file[name] = np.concatenate(blocks)
            with open(path, "rb") as written:
                os.fsync(written.fileno())
        bench.mpi.Barrier()

    def plain_read() -> Any:
        with h5py.File(path) as file:
            return file[names[-1]][rows]

    def plain_info() -> Any:
        with h5py.File(path) as file:
            return {name: (u.shape, u.dtype, dict(u.attrs)) for name, u in file.items()}

    def prepare(span: int) -> None:
        if verb == "write":
            x[..., 0] = span
            field.clear()

    contests: dict[str, tuple[Callable[..., Any], ...]] = {
        "write": (write, plain_write, lambda _: np.array_equal(plain_read(), x)),
        "read": (
            partial(io.read, bench.comm, path, name=names[-1]),
            plain_read,
            partial(np.array_equal, x),
        ),
        "info": (
            partial(io.info, bench.comm, path),
            plain_info,
            lambda found: all(found[name][0] == field.shape for name in names),
        ),
    }
    own, plain, verify = contests[verb]
    write()
    yield [Contender("mpicoll", own, verify, prepare), Contender("h5py", plain, verify, prepare)]
    field.clear()
