"""How a thread passes the time between two polls."""

import os
import time

_AWAKE = 1e-3  # Seconds of polling before the first nap.
_LONGEST_NAP = 1e-3


def pause(idle: float) -> None:
    """Gives way to other threads and ranks, after ``idle`` seconds in which nothing happened.

    A nap lasts a sixteenth of the wait so far, which bounds the delay that it can add.
    """
    if idle < _AWAKE:
        os.sched_yield()
    else:
        time.sleep(min(idle / 16, _LONGEST_NAP))
