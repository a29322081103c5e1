"""A suite with torch.distributed's gloo backend as the peer, on one host, over loopback.

    mpiexec -n 2 -bind-to core mpicoll bench --suite benchmarks/gloo.py

It needs torch 2.13 or later. torch reduces in place, so in allreduce and reduce it is spared the
separate output that mpicoll fills.
"""

import functools
import importlib.util
import os
import platform
from collections.abc import Iterator

from mpicoll._tools.bench import Bench, Case, Contender, KiB, Skip
from mpicoll._tools.bench.suites import collectives
from mpicoll._tools.bench.workload import Round, Workload

CALLS = {
    "allreduce": "dist.all_reduce(x)",
    "reduce": "dist.reduce(x, root)",
    "reduce_scatter": "dist.reduce_scatter_single(out, x)",
    "broadcast": "dist.broadcast(out, root)",
    "allgather": "dist.all_gather_single(out, x)",
    "gather": "dist.gather(x, out_pieces, root)",
    "scatter": "dist.scatter(out, x_pieces, root)",
    "alltoall": "dist.all_to_all_single(out, x)",
}


def cases(bench: Bench) -> Iterator[Case]:
    places = bench.mpi.allgather((platform.node(), bool(importlib.util.find_spec("torch"))))
    if not all(found for _, found in places):
        raise Skip("torch is not installed")
    if len({host for host, _ in places}) > 1:
        raise Skip("gloo is kept to loopback, so all ranks must be on one host")
    for name in CALLS:
        for nbytes in bench.sizes(*collectives.SIZES, quick=[64 * KiB]):
            yield Case(name, nbytes, functools.partial(contest, bench, name, nbytes))


def contest(bench: Bench, name: str, nbytes: int) -> Iterator[list[Contender]]:
    import torch
    import torch.distributed as dist

    def tensors(each: Round) -> dict[str, object]:
        names: dict[str, object] = {"dist": dist}
        for key, array in ("x", each.x), ("out", each.out):
            tensor = names[key] = None if array is None else torch.from_numpy(array)
            names[f"{key}_pieces"] = None if tensor is None else list(tensor.chunk(bench.size))
        return names

    bench.need_memory(5 * nbytes)
    ours = Workload(bench, name, nbytes)
    theirs = Workload(bench, name, nbytes, in_place=name in ("allreduce", "reduce"))
    # Ranks meet through a file, since a TCP store would listen on every interface.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(bench.folder / f"gloo-{name}-{nbytes}"), bench.size)
    dist.init_process_group("gloo", store=store, rank=bench.rank, world_size=bench.size)
    yield [
        ours.contender("mpicoll", collectives.CALLS[name][0], lambda _: {"comm": bench.comm}),
        theirs.contender("torch gloo", CALLS[name], tensors),
    ]
    dist.destroy_process_group()
