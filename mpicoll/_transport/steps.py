"""Operations as generators, so that one loop can drive them all.

An operation never blocks. It does what it can, yields a ``Waiting`` when it needs a peer, and is
resumed until it returns its result. The loop that resumes it owns sleeping, signals and deadlines.
When that loop gives up it closes the generator, which must then keep alive any buffer that is still
in the hands of MPI or a GPU.
"""

from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

_T = TypeVar("_T")


class Waiting(NamedTuple):
    """Yield the same object for as long as nothing happens, and a new one after progress."""

    # Ranks of the communicator without which the operation may not finish.
    peers: Sequence[int]
    # All peers are known to be in the call, so the loop polls instead of sleeping.
    moving: bool = True
    # Any one of the peers will do.
    either: bool = False


Steps: TypeAlias = Generator[Waiting, None, _T]


def together(*operations: Steps[None]) -> Steps[None]:
    """Runs the operations side by side."""
    running: dict[Steps[None], Waiting | None] = dict.fromkeys(operations)
    waiting = Waiting(())
    try:
        while True:
            latest = {steps: state for steps in running if (state := next(steps, None))}
            if not latest:
                return
            if any(state is not running[steps] for steps, state in latest.items()) or (
                len(latest) < len(running)
            ):
                peers = [peer for state in latest.values() for peer in state.peers]
                waiting = Waiting(peers, any(state.moving for state in latest.values()))
            running = dict(latest)
            yield waiting
    finally:
        for steps in operations:
            steps.close()
