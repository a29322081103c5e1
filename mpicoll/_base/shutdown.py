"""The one order in which a process winds up, whether it exits or calls MPI.Finalize itself.

At exit that comes after all of the program's ``atexit`` handlers, whenever they were registered, so
they can still communicate.
"""

import atexit
import enum
import os
import traceback
from collections.abc import Callable, Iterable


class Stage(enum.Enum):
    SAVES = enum.auto()
    EXIT_STATUS = enum.auto()
    STORES = enum.auto()
    COMMUNICATORS = enum.auto()
    SERVICES = enum.auto()  # Traces, and what GPUs need.
    MPI = enum.auto()
    LAUNCH = enum.auto()


_steps: dict[Stage, dict[Callable[[], object], None]] = {stage: {} for stage in Stage}


def add(stage: Stage, step: Callable[[], object]) -> None:
    """The step will run once, in this process only, before those added to its stage earlier."""
    _steps[stage][step] = None


def remove(stage: Stage, step: Callable[[], object]) -> None:
    _steps[stage].pop(step, None)


def before_finalize() -> None:
    """Ends everything that needs MPI."""
    _run([Stage.SAVES, Stage.STORES, Stage.COMMUNICATORS])


def _run(stages: Iterable[Stage]) -> None:
    for stage in stages:
        while _steps[stage]:
            try:
                _steps[stage].popitem()[0]()
            except BaseException:
                traceback.print_exc()


class _Last:
    """``atexit`` lets go of its handlers' arguments only when it has called them all."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def __del__(self) -> None:
        if self._pid == os.getpid():
            _run(Stage)


def _begin() -> None:
    for steps in _steps.values():
        steps.clear()
    atexit.register(id, _Last())


_begin()
os.register_at_fork(after_in_child=_begin)
