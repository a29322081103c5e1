"""allreduce on device arrays, with checks on, beside NCCL's other bindings and a trip by the host.

NCCL's bindings take part only if every rank has a GPU of its own. "allreduce host time" does not
wait for the GPU, so it shows what a call costs the host. "mpicoll queued" has gpu_sync=False.
"""

import contextlib
import platform
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import mpicoll
from mpicoll._backends.gpu import devices, library
from mpicoll._base.arrays import Array, cupy
from mpicoll._tools.bench import Bench, Case, Contender, KiB, MiB, gpu
from mpicoll.errors import NcclError

DEVICE = "gpu"

# Given the input and the output, the call to time.
_Way = Callable[[Array, Array], Callable[[], object]]


def cases(bench: Bench) -> Iterator[Case]:
    gpu.need_gpus(bench)
    for nbytes in bench.sizes(8, 64 * KiB, MiB, 64 * MiB, 256 * MiB, quick=[64 * KiB]):
        yield Case("allreduce", nbytes, partial(_allreduce, bench, nbytes, wait=True))
    yield Case("allreduce host time", KiB, partial(_allreduce, bench, KiB, wait=False))
    for side in bench.sizes(64, 256, quick=[8]):
        for name, planned in ("periodic 3-D halo", False), ("periodic 3-D halo by a plan", True):
            yield Case(name, 8 * side**3, partial(_halo, bench, side, planned))
    for nbytes in bench.sizes(512 * KiB, quick=[KiB]):
        yield Case("allreduce of a dict of ten", 10 * nbytes, partial(_dict, bench, nbytes))


def _both_ways(
    bench: Bench,
    call_on: Callable[[mpicoll.Communicator], Callable[[], object]],
    verify: Callable[[object], bool],
    prepare: Callable[[int], None],
) -> Iterator[Sequence[Contender]]:
    calls = 2 if bench.quick else 100
    with mpicoll.init(bench.mpi, gpu_sync=False) as queuing:
        yield [
            Contender(name, gpu.repeated(call_on(comm), calls), verify, prepare, calls)
            for name, comm in {"mpicoll": bench.comm, "mpicoll queued": queuing}.items()
        ]


def _halo(bench: Bench, side: int, planned: bool) -> Iterator[Sequence[Contender]]:
    layout = mpicoll.Layout((side * bench.size, side, side), (bench.size, 1, 1))
    u = cupy().empty((side + 2,) * 3)
    planes = cupy().arange(side * bench.rank - 1, side * (bench.rank + 1) + 1) % layout.shape[0]
    filled = planes.astype(u.dtype)[:, None, None]

    def prepare(_: int) -> None:
        u.fill(-1)
        u[1:-1, 1:-1, 1:-1] = filled[1:-1]
        gpu.finish()

    def call_on(comm: mpicoll.Communicator) -> Callable[[], object]:
        if planned:
            return partial(comm.halo(layout, periodic=True).forward, u)
        return partial(comm.exchange_halo, u, layout, periodic=True)

    return _both_ways(bench, call_on, lambda _: bool((u == filled).all()), prepare)


def _dict(bench: Bench, nbytes: int) -> Iterator[Sequence[Contender]]:
    x = {key: cupy().full(nbytes // 4, key, "float32") for key in range(10)}
    out = {key: cupy().empty_like(each) for key, each in x.items()}

    def prepare(_: int) -> None:
        for each in out.values():
            each.fill(-1)
        gpu.finish()

    def verify(_: object) -> bool:
        return all((each == key * bench.size).all() for key, each in out.items())

    return _both_ways(bench, lambda comm: partial(comm.allreduce, x, out=out), verify, prepare)


def _allreduce(bench: Bench, nbytes: int, wait: bool) -> Iterator[Sequence[Contender]]:
    pattern = (cupy().arange(max(nbytes // 4, 1)) % 251).astype("float32")
    x, out = cupy().empty_like(pattern), cupy().empty_like(pattern)
    calls = 1 if nbytes > MiB else 2 if bench.quick else 100
    added = 0

    def prepare(span: int) -> None:
        nonlocal added
        added = span % 1000
        cupy().add(pattern, added + bench.rank, out=x)
        gpu.finish()

    def verify(_: object) -> bool:
        ranks = bench.size
        return bool((out == (pattern + added) * ranks + ranks * (ranks - 1) // 2).all())

    with contextlib.ExitStack() as stack:
        queuing = stack.enter_context(mpicoll.init(bench.mpi, gpu_sync=False))
        ways: dict[str, _Way] = {
            "mpicoll": lambda x, out: partial(bench.comm.allreduce, x, out=out),
            "mpicoll queued": lambda x, out: partial(queuing.allreduce, x, out=out),
            **(_nccl_bindings(bench, stack) if _nccl_serves(bench) else {}),
        }
        if wait:
            ways["get, Allreduce, set"] = lambda x, out: partial(_by_host, bench, x, out)
        yield [
            Contender(name, gpu.repeated(way(x, out), calls, wait), verify, prepare, calls)
            for name, way in ways.items()
        ]


def _by_host(bench: Bench, x: Array, out: Array) -> None:
    mine = x.get()
    total = np.empty_like(mine)
    bench.mpi.Allreduce(mine, total)
    out.set(total)


def _nccl_serves(bench: Bench) -> bool:
    try:
        library.load()
        place = platform.node(), devices.identity(cupy().cuda.runtime.getDevice())
    except NcclError:
        place = None
    places = bench.mpi.allgather(place)
    return None not in places and len(set(places)) == bench.size


def _nccl_bindings(bench: Bench, stack: contextlib.ExitStack) -> dict[str, _Way]:
    nccl = library.load()
    unique_id = bench.mpi.bcast(None if bench.rank else nccl.get_unique_id())
    raw = nccl.NcclCommunicator(bench.size, unique_id, bench.rank)
    stack.callback(raw.destroy)
    codes = nccl.NCCL_FLOAT32, nccl.NCCL_SUM, cupy().cuda.get_current_stream().ptr
    ways: dict[str, _Way] = {
        "CuPy NCCL": lambda x, out: partial(raw.allReduce, x.data.ptr, out.data.ptr, x.size, *codes)
    }
    if distributed := gpu.optional(bench, "cupyx.distributed"):
        backend = distributed.init_process_group(bench.size, bench.rank, use_mpi=True)
        stack.callback(backend._comm.destroy)
        ways["cupyx.distributed"] = lambda x, out: partial(backend.all_reduce, x, out)
    if torch := gpu.optional(bench, "torch", lambda torch: torch.cuda.is_available()):
        ways["torch"] = _torch(bench, torch, stack)
    return ways


def _torch(bench: Bench, torch: Any, stack: contextlib.ExitStack) -> _Way:
    """Torch reduces in place only, so it copies first."""
    torch.cuda.set_device(cupy().cuda.runtime.getDevice())
    store = bench.folder / f"torch-{bench.mpi.bcast(np.random.default_rng().integers(1 << 62))}"
    group = torch.distributed
    group.init_process_group("nccl", store.as_uri(), rank=bench.rank, world_size=bench.size)
    stack.callback(group.destroy_process_group)

    def way(x: Array, out: Array) -> Callable[[], object]:
        source, total = torch.from_dlpack(x), torch.from_dlpack(out)
        return lambda: group.all_reduce(total.copy_(source))

    return way
