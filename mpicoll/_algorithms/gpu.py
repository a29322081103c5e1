"""Leaves a movement of device arrays to the GPU's back end, which has NCCL's algorithms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mpicoll._core.engine import Condition, Flag
from mpicoll._schedule.plan import Plan

GREET, LAUNCH = range(2)  # The callbacks of a movement among neighbours.


class Movement(NamedTuple):
    """The name and the arguments of a movement, as the callback of a plan."""

    name: str
    arguments: tuple[Any, ...]
    neighbors: Sequence[int] | None = None  # Unless it involves all ranks.


def takes(plan: Plan, name: str, *arguments: Any) -> bool:
    """Whether the arrays are sure to be on a GPU. Where a peer's may be, that gets a branch."""
    if plan.device:
        move(plan, name, *arguments)
    elif plan.may_get_device:
        with plan.when(Condition.DEVICE):
            move(plan, name, *arguments)
    return plan.device


def move(plan: Plan, name: str, *arguments: Any) -> None:
    plan.flag(Flag.UNPREPARED)  # Unless the executor says otherwise, call by call.
    plan.call(Movement(name, arguments))


def move_among(plan: Plan, peers: Sequence[int], name: str, *arguments: Any) -> None:
    """The same for a pattern. A rank prepares, greets its neighbours, and launches.

    It queues with the collectives, because NCCL has no tags. Only all ranks together can set up a
    transport, so the communicator's first call on a GPU is a collective, and ends in ``GREET``.
    """
    movement = Movement(name, arguments, [peer for peer in peers if peer != plan.rank])
    plan.flag(Flag.UNPREPARED)
    plan.queue()
    with plan.when(Condition.NO_GREETINGS):
        plan.agree()
    plan.call(movement)
    plan.greet(peers)
    plan.call(movement)
