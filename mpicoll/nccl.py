"""Collectives in one process that drives several GPUs, with one array on each. No MPI is used.

Array ``i`` belongs to rank ``i``. Arrays are C-contiguous and of one dtype, and are matched as flat
runs of elements. A call is queued on ``streams[i]``, or on the current stream of array ``i``'s GPU,
and returns without waiting for it. ``comms`` replaces the cached ``communicators`` of those GPUs.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mpicoll._backends.gpu import library, single_process
from mpicoll._backends.gpu.library import BYTE, LARGEST_BROADCAST
from mpicoll._backends.gpu.single_process import Call
from mpicoll._base.arrays import Array
from mpicoll.errors import NcclError

__all__ = [
    "allgather",
    "allreduce",
    "broadcast",
    "communicators",
    "group",
    "is_available",
    "max_count",
    "reduce",
    "reduce_scatter",
    "version",
]


def version() -> tuple[int, int, int]:
    """The version of the NCCL library in use, such as ``(2, 28, 9)``."""
    return library.version()


def max_count() -> int:
    """The most elements that an array may have. NCCL counts in 64 bits, so NumPy sets the limit."""
    return sys.maxsize


def is_available(arrays: Iterable[Array]) -> bool:
    """Whether NCCL loads, and the arrays are contiguous, of one dtype and on distinct GPUs."""
    try:
        Call("is_available", "arrays", arrays)
        library.load()
    except (TypeError, ValueError, NcclError):
        return False
    return True


def communicators(devices: Iterable[Any]) -> list[Any]:
    """CuPy's NCCL communicators for these devices in this order. They last until the exit."""
    single_process.spare_at_exit(numbers := single_process.checked_devices(devices))
    return list(single_process.communicators(numbers))


@contextlib.contextmanager
def group() -> Iterator[None]:
    """Launches the block's calls together, at its end. None may read what another writes."""
    with single_process.batch():
        yield


def broadcast(
    arrays: Sequence[Array],
    *,
    root: int = 0,
    streams: Sequence[Any] | None = None,
    comms: Sequence[Any] | None = None,
) -> None:
    """Copies ``arrays[root]`` into the others."""
    call = Call("broadcast", "arrays", arrays)
    root = call.root(root)
    with call.launching(streams, comms) as ranks:
        for rank in ranks:
            address, nbytes = rank.x.data.ptr, rank.x.nbytes
            for start in range(address, address + nbytes, LARGEST_BROADCAST):
                count = min(LARGEST_BROADCAST, address + nbytes - start)
                rank.post("broadcast", start, start, count, BYTE, root)


def reduce(
    inputs: Sequence[Array],
    output: Array | None = None,
    *,
    op: str = "sum",
    root: int = 0,
    streams: Sequence[Any] | None = None,
    comms: Sequence[Any] | None = None,
) -> None:
    """Reduces the inputs into ``output``, on the root's GPU, or else into ``inputs[root]``."""
    call = Call("reduce", "inputs", inputs)
    root = call.root(root)
    call.output(root, "output", call.inputs[root] if output is None else output, call.count)
    call.reduce("reduce", op, streams, comms, root)


def allreduce(
    inputs: Sequence[Array],
    outputs: Sequence[Array] | None = None,
    *,
    op: str = "sum",
    streams: Sequence[Any] | None = None,
    comms: Sequence[Any] | None = None,
) -> None:
    """Reduces the inputs into every output, or else in place."""
    call = Call("allreduce", "inputs", inputs)
    call.outputs(call.inputs if outputs is None else outputs, call.count)
    call.reduce("allReduce", op, streams, comms)


def allgather(
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    *,
    streams: Sequence[Any] | None = None,
    comms: Sequence[Any] | None = None,
) -> None:
    """Puts the inputs end to end in every output. An input may be its own place in its output."""
    call = Call("allgather", "inputs", inputs)
    call.outputs(outputs, call.count * call.size)
    with call.launching(streams, comms) as ranks:
        for rank in ranks:
            rank.post("allGather", rank.x.data.ptr, rank.out.data.ptr, rank.x.nbytes, BYTE)


def reduce_scatter(
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    *,
    op: str = "sum",
    streams: Sequence[Any] | None = None,
    comms: Sequence[Any] | None = None,
) -> None:
    """Reduces the inputs, and puts equal part ``i`` of the result in ``outputs[i]``."""
    call = Call("reduce_scatter", "inputs", inputs)
    if call.count % call.size:
        raise ValueError(
            f"nccl.reduce_scatter: inputs[0] has {call.count} elements, which {call.size} GPUs "
            f"cannot share equally; pad the inputs to a multiple of {call.size}"
        )
    call.outputs(outputs, call.count // call.size)
    call.reduce("reduceScatter", op, streams, comms)
