"""The agreement on how a communicator's device arrays travel.

Every step that can fail on one rank ends with all ranks hearing how it went, so that they go on,
fall back or raise together.
"""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from mpicoll._backends.gpu import devices, library, order
from mpicoll._backends.gpu.base import Alone, DeviceTransport
from mpicoll._backends.gpu.ipc import Ipc
from mpicoll._backends.gpu.nccl import Nccl
from mpicoll._backends.gpu.staged import Staged
from mpicoll._backends.gpu.transport import Host, Transport
from mpicoll._base import clock, rank_sets
from mpicoll._base.arrays import cupy
from mpicoll._core import engine
from mpicoll.errors import CommTimeout, Error, LaunchError, NcclError

_log = logging.getLogger("mpicoll")
_said: set[str] = set()

_DONE, _BUSY, _LATE, _FAILED = range(4)
_ROUND_SECONDS = 0.05


class _Unfit(Exception):
    """Raised on all ranks alike, with the reason why a transport cannot serve."""


class _Place(NamedTuple):
    node: int
    gpu: devices.Identity
    nccl_host: str | None  # NCCL takes ranks that differ in this for ranks on different nodes.


def connect(host: Host, id: int, context: engine.Context, choice: str) -> DeviceTransport:
    """The transport of the communicator with this id, for the current device."""
    if host.size == 1:
        return Alone(host)

    def place() -> _Place:
        gpu = devices.identity(cupy().cuda.runtime.getDevice())
        return _Place(host.turn.nodes.node, gpu, os.environ.get("NCCL_HOSTID"))

    try:
        places: list[_Place] = _on_all(host, place)
    except _Unfit as why:
        raise LaunchError(f"the ranks cannot all use a GPU. {why}") from None

    sharing = _sharing([(p.node, p.gpu) for p in places])
    reasons = []
    for name in (["ipc"] if sharing else ["nccl", "ipc"]) if choice == "auto" else [choice]:
        if name == "host":
            return Staged(host)
        try:
            transport = _nccl(host, id, context, places) if name == "nccl" else _ipc(host, places)
        except _Unfit as why:
            reasons.append(f"{'NCCL' if name == 'nccl' else 'CUDA IPC'} cannot serve. {why}")
        else:
            _say(host, "CUDA IPC", reasons)
            return transport
    if choice != "auto":
        raise (NcclError if choice == "nccl" else LaunchError)(
            f'gpu_transport is "{choice}", but {reasons[0]}\nWith "auto" the ranks fall back.'
        )
    _say(host, "host memory", [f"NCCL cannot serve. {sharing}", *reasons] if sharing else reasons)
    return Staged(host)


def _nccl(
    host: Host, id: int, context: engine.Context, places: Sequence[_Place]
) -> DeviceTransport:
    sharing = _sharing([((p.node, p.nccl_host), p.gpu) for p in places])
    transport = None

    def prepare() -> object:
        nonlocal transport
        if sharing and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
            raise NcclError(sharing)
        nccl, transport = library.load(), Nccl(host)
        with library.failures("making its unique id"):
            return None if host.rank else nccl.get_unique_id()

    unique_id, *_ = _on_all(host, prepare)
    assert transport is not None
    turns = order.of_current_gpu()
    turns.users[id] = context
    try:
        _await_on_all(host, transport.join(unique_id))
        if turns.acquire(host.turn, id) == order.Outcome.HELD:  # Or else it has to go untried.
            _await_on_all(host, transport.try_out(turns))
    except BaseException:
        transport.close(failed=True)
        del turns.users[id]
        raise
    finally:
        turns.release(id)
    return transport


def _ipc(host: Host, places: Sequence[_Place]) -> DeviceTransport:
    if (count := len({place.node for place in places})) > 1:
        raise _Unfit(f"The ranks are on {count} nodes.")
    transport = Ipc(host)
    try:
        handles = _on_all(host, transport.export)
        _on_all(host, lambda: transport.open(handles))
    except _Unfit:
        transport.close(failed=False)
        raise
    return transport


def _on_all(host: Host, step: Callable[[], object]) -> list[Any]:
    """Every rank's result of the step."""
    try:
        value, problem = step(), None
    except Exception as error:
        value, problem = None, _text(error)
    return _verdict(host, problem, value)


def _await_on_all(host: Host, step: Future[None]) -> None:
    """For a step that stays blocked if it fails on a peer. The ranks compare notes meanwhile."""
    turn, began, worst = host.turn, clock.now(), _BUSY
    while worst == _BUSY:
        if wait([step], _ROUND_SECONDS).done:
            own = _FAILED if step.exception() else _DONE
        else:
            own = _LATE if clock.now() - began > turn.call.timeout else _BUSY
        worst = turn.comm.allreduce(own, "max")
    if worst == _FAILED:
        error = step.exception() if own == _FAILED else None
        _verdict(host, _text(error) if error else None)
    if worst == _LATE:
        late = [rank for rank, theirs in enumerate(turn.everyone(own)) if theirs != _DONE]
        raise CommTimeout(
            f"{turn.name} timed out after {turn.call.timeout:g} s: all ranks arrived, but NCCL's "
            f"set-up has not ended on {rank_sets.spell(late)}\nThe communicator is now closed. "
            "NCCL_DEBUG=INFO shows how far NCCL came, and NCCL_SOCKET_IFNAME picks its network.",
            late,
        )


def _verdict(host: Host, problem: str | None, value: object = None) -> list[Any]:
    problems, values = zip(*host.turn.everyone((problem, value)), strict=True)
    if failed := rank_sets.group((rank, text) for rank, text in enumerate(problems) if text):
        raise _Unfit("\n".join(f"On {rank_sets.spell(r)}: {text}" for text, r in failed.items()))
    return list(values)


def _text(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _sharing(places: Sequence[tuple[object, devices.Identity]]) -> str:
    """Names the first ranks that share a GPU, if any do."""
    for (_, gpu), ranks in rank_sets.group(enumerate(places)).items():
        if len(ranks) > 1:
            return (
                f"{gpu} is shared by {rank_sets.spell(ranks)}; comm.select_device() spreads ranks."
            )
    return ""


def _say(host: Transport, way: str, reasons: Sequence[str]) -> None:
    message = "\n".join([f"mpicoll: GPU arrays go through {way}.", *reasons])
    if reasons and host.rank == 0 and way not in _said:
        _said.add(way)
        _log.warning(message)
