"""allreduce on device arrays, with checks on, beside NCCL's other bindings and a trip by the host.

NCCL's bindings take part only if every rank has a GPU of its own. "allreduce host time" does not
wait for the GPU, so on one rank it shows what a call costs the host.
"""

import contextlib
import platform
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpicoll._base.arrays import Array, cupy
from mpicoll._gpu import devices, library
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
        ways: dict[str, _Way] = {
            "mpicoll": lambda x, out: partial(bench.comm.allreduce, x, out=out),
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
        seat = platform.node(), devices.identity(cupy().cuda.runtime.getDevice())
    except NcclError:
        seat = None
    seats = bench.mpi.allgather(seat)
    return None not in seats and len(set(seats)) == bench.size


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
