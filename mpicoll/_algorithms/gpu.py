"""Leaves a movement of device arrays to the GPU's back end, which has NCCL's algorithms."""

from typing import Any, NamedTuple

from mpicoll._core.engine import Condition, Flag
from mpicoll._schedule.plan import Plan


class Movement(NamedTuple):
    """The name and the arguments of a movement, as the callback of a plan."""

    name: str
    arguments: tuple[Any, ...]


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
