"""What the calls that only move data have in common."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mpicoll._base.arrays import Array
from mpicoll._collectives.call import Call
from mpicoll._collectives.values import Form
from mpicoll._transport.base import Parts, Transport
from mpicoll._transport.steps import Steps

# A result from this size on may not find memory, which all ranks should then hear of.
_LARGE = 16 << 20


def fits(out: Sequence[Any] | None, form: Form) -> bool:
    """Whether a rank that has described its ``out`` so is sure to have room for this result."""
    if out is None:  # A GPU may be full, and a rank that only receives may lack one.
        return form.nbytes < _LARGE and not form.device
    return out[:3] == form.flat()[:3]


def on_each_side(
    call: Call,
    devices: Sequence[bool],
    move: Callable[[Transport, Callable[..., Any]], Steps[None]],
) -> Steps[None]:
    """Runs ``move(transport, select)`` for the host's values, then for the GPU's.

    ``select`` takes one item for each value, and gives those of that side.
    """
    for device in sorted(set(devices)):

        def select(items: Iterable[Array], device: bool = device) -> list[Array]:
            return [item for item, side in zip(items, devices, strict=True) if side == device]

        yield from move((yield from call.transport(device)), select)


def exchange(call: Call, devices: Sequence[bool], sends: Parts, recvs: Parts) -> Steps[None]:
    """Each peer's parts are one for each value."""

    def move(transport: Transport, select: Callable[..., Any]) -> Steps[None]:
        return transport.exchange(*({p: select(s[p]) for p in s} for s in (sends, recvs)))

    return on_each_side(call, devices, move)


def adopted(x: Array, form: Form) -> Array:
    """An empty piece, or a scalar, in the dtype of the whole."""
    if x.dtype == form.dtype:
        return x
    return x.astype(form.dtype) if x.size else form._replace(shape=x.shape).empty()
