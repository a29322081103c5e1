"""Which GPUs this process sees, and which of them a rank should use."""

import os
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpicoll._backends.gpu import library
from mpicoll._base import rank_sets
from mpicoll._base.arrays import cupy
from mpicoll.errors import LaunchError

_UUID_BYTES = 16


class Identity(NamedTuple):
    """Tells a node's GPUs apart, whatever numbers they have in each process."""

    uuid: bytes
    bus: str

    def __str__(self) -> str:
        whole = len(self.uuid) == _UUID_BYTES
        return f"GPU-{uuid.UUID(bytes=self.uuid)}" if whole else f"the GPU at {self.bus}"


def identity(device: int) -> Identity:
    # CuPy reads the UUID as a C string, which may end early or late. The bus makes up for it.
    runtime = cupy().cuda.runtime
    name = runtime.getDeviceProperties(device)["uuid"][:_UUID_BYTES]
    return Identity(name, runtime.deviceGetPCIBusId(device))


def visible() -> list[Identity]:
    """The GPUs by device number. Raises ``LaunchError``, with the reason, if there are none."""
    try:
        return [identity(device) for device in range(cupy().cuda.runtime.getDeviceCount())]
    except TypeError as error:
        raise LaunchError(str(error)) from None
    except RuntimeError as error:
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
        setting = "is not set" if chosen is None else f"is {chosen!r}"
        raise LaunchError(
            f"no GPU is visible ({error}) and CUDA_VISIBLE_DEVICES {setting}; check it and the "
            "driver with nvidia-smi, and under Slurm ask for GPUs with --gpus-per-node"
        ) from None


def view() -> list[Identity] | str:
    """What this rank sees, or why it sees nothing, for ``select`` on all ranks."""
    try:
        return visible()
    except LaunchError as error:
        return str(error)


def select(views: Sequence[list[Identity] | str], nodes: Sequence[int], rank: int) -> int:
    """Makes this rank's GPU the current device, given every rank's ``view`` and node."""
    if without := rank_sets.group((r, why) for r, why in enumerate(views) if isinstance(why, str)):
        lines = (f"On {rank_sets.spell(ranks)}: {why}" for why, ranks in without.items())
        raise LaunchError("\n".join(["select_device: every rank needs a GPU.", *lines]))
    local = {
        r: gpus
        for r, gpus in enumerate(views)
        if nodes[r] == nodes[rank] and isinstance(gpus, list)
    }
    device = _choose(list(local.values()))[list(local).index(rank)]
    cupy().cuda.Device(device).use()
    return device


def describe() -> dict[str, Any]:
    """The versions of ``cupy`` and ``nccl``, a line for each of ``devices``, and ``problems``.

    ``compiler`` is what keeps CuPy from compiling kernels, if anything does.
    """
    facts: dict[str, Any] = {"cupy": None, "nccl": None, "devices": [], "problems": []}
    try:
        facts["cupy"] = cupy().__version__
        for device, gpu in enumerate(visible()):
            about = cupy().cuda.runtime.getDeviceProperties(device)
            facts["devices"].append(
                f"{about['name'].decode()}, sm_{about['major']}{about['minor']}, "
                f"{about['totalGlobalMem'] / 2**30:.0f} GiB, {gpu}"
            )
        facts["compiler"] = _compiler_trouble()
        facts["nccl"] = ".".join(map(str, library.version()))
    except Exception as error:  # A broken CUDA installation can raise anything.
        facts["problems"].append(str(error))
    return facts


def _compiler_trouble() -> str | None:
    """Compiles, and runs nothing. CuPy's own kernels need CUDA's headers too."""
    source = '#include <cuda_fp16.h>\nextern "C" __global__ void nothing() {}'
    try:
        cupy().RawKernel(source, "nothing").compile()
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def _choose(views: Sequence[Sequence[Identity]]) -> list[int]:
    """A device number for each of a node's ranks, given the GPUs that each sees.

    Ranks with the fewest to choose from go first, and each takes its least used one. When all see
    the same GPUs, that is the local rank modulo their number.
    """
    users = dict.fromkeys((gpu for gpus in views for gpu in gpus), 0)
    devices = [0] * len(views)
    for rank, gpus in sorted(enumerate(views), key=lambda entry: len(entry[1])):
        loads = [users[gpu] for gpu in gpus]
        devices[rank] = loads.index(min(loads))
        users[gpus[devices[rank]]] += 1
    return devices
