"""How a thread passes the time between two polls, and how it gets the GIL back."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from mpicoll._core import engine

# Seconds of polling before the first nap. Naps slow a transfer many times over, so once all peers
# are known to have arrived they start only when it has plainly stalled.
_AWAKE = 1e-3
_AWAKE_MOVING = 0.1
_LONGEST_NAP = 1e-3


def pause(idle: float, moving: bool = False) -> None:
    """Gives way to other threads and ranks, after ``idle`` seconds in which nothing happened.

    A nap lasts a sixteenth of the wait so far, which bounds the delay that it can add.
    """
    if idle < (_AWAKE_MOVING if moving else _AWAKE):
        engine.give_way()
    else:
        time.sleep(min(idle / 16, _LONGEST_NAP))


_PROMPT_INTERVAL = 2.5e-4  # Seconds. Python's own is 5 ms.
_interval_lock = threading.RLock()
_usual_intervals: list[float] = []  # One for each `prompt` block that is running.


@contextlib.contextmanager
def prompt() -> Iterator[None]:
    """Shortens Python's switch interval, for a thread that answers peers while the user computes.

    mpi4py gives up the GIL in every call. Python demands it back only after a whole interval in
    which its holder never let go, so a loop that does let go, but only for an instant, can keep it
    for seconds.
    """
    with _interval_lock:
        _usual_intervals.append(usual := sys.getswitchinterval())
        sys.setswitchinterval(min(usual, _PROMPT_INTERVAL))
    try:
        yield
    finally:
        with _interval_lock:
            usual = _usual_intervals.pop()
            if not _usual_intervals and sys.getswitchinterval() <= _PROMPT_INTERVAL:
                sys.setswitchinterval(usual)
