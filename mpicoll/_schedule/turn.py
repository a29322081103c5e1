"""What a planner's callback can do while its collective has the communicator's turn."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from mpicoll._core import engine
from mpicoll._schedule.topology import Topology

_T = TypeVar("_T")


class Settled(Exception):
    """Carries an error after which the ranks are still in step, so the communicator is usable.

    Any other exception from a callback closes it.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Turn(Protocol):
    """All ranks are in the same callback, and must use these in step."""

    name: str
    rank: int
    size: int
    call: engine.Call
    arguments: dict[str, Any]
    nodes: Topology  # The real ones, whatever the transport.
    comm: Any  # Has the communicator's calls, which here do not queue behind this one.
    start: Any

    def everyone(self, value: _T) -> list[_T]:
        """All ranks' values, in rank order. Its cost grows with the job, unlike ``distinct``'s."""

    def distinct(self, value: _T) -> list[_T]:
        """The values whose pickles differ, in the order of the first rank that has each."""

    def again(self, **changes: Any) -> Any:
        """The result of the same call with some arguments changed."""

    def confirm(self, step: Callable[[], _T]) -> _T:
        """Runs a step that may raise on some ranks, and goes on only if it works on all."""

    def dispute(self, term: str) -> Settled:
        """What to raise if the ranks differ in ``term``."""

    def compare(
        self, refusal: Exception | None, captured: bool
    ) -> tuple[list[int], Settled | None]:
        """After a greeting, with the neighbours whose own differed, and with no other rank.

        Gives those that are in another call or cannot make it, and what to raise.
        """

    def fail_together(self, error: Exception) -> Settled:
        """What to raise for an error that every rank has found."""

    def shared_memory(self, nbytes: int) -> Any:
        """An array of bytes that this node's ranks share, or on all ranks None."""

    def until(self, ready: Callable[[], bool], peers: Sequence[int]) -> None:
        """Polls something that depends on these ranks, under the call's deadline."""
