"""Saving and loading checkpoints, beside each rank's own np.save and np.load.

Short arrays are beside np.savez. Sizes are of all ranks' data. Saves include fsync, and loads come
from the page cache.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from mpicoll import io
from mpicoll._tools.bench import EXTRA_MEMORY, Bench, Case, Contender, MiB
from mpicoll._tools.bench.suites._field import Field

_TORCH = "torch.distributed.checkpoint"
_LOADS = [
    ("load", 2, 0),
    ("load on axis 1 of 2", 2, 1),
    ("load on axis 1 of 3", 3, 1),
    ("load on axis 2 of 3", 3, 2),
]
_SHORT = {
    "1 short array": [100],
    "500 short arrays": [100] * 500,
    "500 short arrays of 500 shapes": list(range(1, 501)),
}


def cases(bench: Bench) -> Iterator[Case]:
    for nbytes in bench.sizes(1024 * MiB, quick=[MiB]):
        save = partial(_save, bench, nbytes)
        yield Case("save", nbytes, save)
        yield Case("save, extra memory", nbytes, save, meter=EXTRA_MEMORY)
        for name, ndim, axis in _LOADS:
            load = partial(_load, bench, nbytes, ndim, axis)
            yield Case(name, nbytes, partial(load, for_memory=False))
            measured = partial(load, for_memory=True)
            yield Case(f"{name}, extra memory", nbytes, measured, meter=EXTRA_MEMORY)
    for name, lengths in _SHORT.items():
        for verb in "save", "load":
            setup = partial(_short, bench, lengths[:: 25 if bench.quick else 1], verb)
            yield Case(f"{verb} {name}", 8 * sum(lengths) * bench.size, setup)


class _Field(Field):
    """It is saved split on its first axis."""

    def __init__(self, bench: Bench, nbytes: int, ndim: int) -> None:
        super().__init__(bench, nbytes, ndim)
        self.x = self.block(0)
        self.file = self.folder / f"{bench.rank}.npy"

    def save(self) -> None:
        io.save(self.bench.comm, self.folder / "mpicoll", {"u": io.Block(self.x, self.layout(0))})

    def load(self, axis: int, out: Any = None) -> Any:
        layouts = {"u": self.layout(axis)}
        return io.load(self.bench.comm, self.folder / "mpicoll", layouts, out={"u": out})["u"]

    def numpy_save(self) -> None:
        with open(self.file, "wb") as file:
            np.save(file, self.x)
            file.flush()
            os.fsync(file.fileno())


class _Torch:
    def __init__(self, field: _Field) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        self._field = field
        self._mesh = init_device_mesh("cpu", (field.bench.size,))

    def _call(self, name: str, x: Any, axis: int) -> Any:
        import torch
        from torch.distributed import checkpoint
        from torch.distributed.tensor import DTensor, Shard

        tensor = DTensor.from_local(torch.from_numpy(x), self._mesh, [Shard(axis)])
        getattr(checkpoint, name)({"u": tensor}, checkpoint_id=self._field.folder / "torch")
        return x

    def save(self) -> None:
        self._call("save", self._field.x, 0)

    def load(self, axis: int, out: Any = None) -> Any:
        shape = self._field.layout(axis).local_shape(self._field.bench.rank)
        return self._call("load", np.empty(shape) if out is None else out, axis)


@contextlib.contextmanager
def _torch(field: _Field) -> Iterator[_Torch | None]:
    """None in a quick run, which should not wait for the import, or where torch is missing."""
    bench = field.bench
    if bench.quick or not all(bench.mpi.allgather(bool(importlib.util.find_spec("torch")))):
        yield None
        return
    import torch.distributed as dist

    if bench.comm.node_count == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = bench.mpi.bcast(f"file://{bench.folder}/torch-{os.urandom(8).hex()}")
    dist.init_process_group("gloo", init_method=store, rank=bench.rank, world_size=bench.size)
    try:
        yield _Torch(field)
    finally:
        dist.destroy_process_group()


def _save(bench: Bench, nbytes: int) -> Iterator[list[Contender]]:
    field = _Field(bench, nbytes, 2)
    bench.comm.barrier()  # Connects, which no contender should pay for.

    def prepare(span: int) -> None:
        field.x[..., 0] = span
        field.clear()

    def contender(name: str, save: Callable[[], None], load: Callable[[], Any]) -> Contender:
        return Contender(name, save, lambda _: np.array_equal(load(), field.x), prepare)

    with _torch(field) as torch:
        yield [
            contender("mpicoll", field.save, partial(field.load, 0)),
            contender("np.save and fsync", field.numpy_save, partial(np.load, field.file)),
            *([contender(_TORCH, torch.save, partial(torch.load, 0))] if torch else []),
        ]
    field.clear()


def _load(
    bench: Bench, nbytes: int, ndim: int, axis: int, for_memory: bool
) -> Iterator[list[Contender]]:
    field = _Field(bench, nbytes, ndim)
    index = field.layout(axis).slices(bench.rank)
    # Timed loads allocate their result, as np.load does. Extra memory is what comes on top of it.
    out = field.x.reshape(field.layout(axis).local_shape(bench.rank)) if for_memory else None

    def contender(name: str, load: Callable[[int, Any], Any]) -> Contender:
        def prepare(span: int) -> None:
            if out is not None:
                out.fill(-1)

        return Contender(name, partial(load, axis, out), partial(field.holds, index), prepare)

    field.save()
    contenders = [contender("mpicoll", field.load)]
    if not for_memory:
        field.numpy_save()
        own = partial(np.array_equal, field.x)
        contenders.append(
            Contender("np.load", partial(np.load, field.file), own, yardstick=axis > 0)
        )
    with _torch(field) as torch:
        if torch:
            torch.save()
            contenders.append(contender(_TORCH, torch.load))
        yield contenders
    field.clear()


def _short(bench: Bench, lengths: list[int], verb: str) -> Iterator[list[Contender]]:
    field = Field(bench, 8, 1)
    path, file = field.folder / "mpicoll", field.folder / f"{bench.rank}.npz"
    own: dict[str, Any] = {f"x{at}": np.zeros(length) for at, length in enumerate(lengths)}
    blocks, axes = {name: io.Block(x) for name, x in own.items()}, dict.fromkeys(own, 0)

    def savez() -> None:
        with open(file, "wb") as stream:
            np.savez(stream, **own)
            stream.flush()
            os.fsync(stream.fileno())

    def loadz() -> dict[str, Any]:
        with np.load(file) as archive:
            return dict(archive)

    def is_own(found: dict[str, Any]) -> bool:
        return found.keys() == own.keys() and all(np.array_equal(found[n], own[n]) for n in own)

    def prepare(span: int) -> None:
        for at, x in enumerate(own.values()):
            x[:] = span + at + bench.rank / 2
        field.clear()

    save, load = (
        partial(io.save, bench.comm, path, blocks),
        partial(io.load, bench.comm, path, axes),
    )
    if verb == "save":
        yield [
            Contender("mpicoll", save, lambda _: is_own(load()), prepare),
            Contender("np.savez and fsync", savez, lambda _: is_own(loadz()), prepare),
        ]
    else:
        prepare(1)
        save()
        savez()
        yield [Contender("mpicoll", load, is_own), Contender("np.load", loadz, is_own)]
    field.clear()
