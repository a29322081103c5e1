"""The last thing that a process does before MPI is finalised.

MPI_Finalize would wait for the other ranks in silence. So a process waits for them here instead,
where it can still tell those that need it that it has left.
"""

import sys
from collections.abc import Callable

from mpicoll._base import clock
from mpicoll._base.pacing import pause
from mpicoll._diagnosis import deadlocks, preloaded
from mpicoll._diagnosis.channel import channels, stop_service
from mpicoll._launch import hooks
from mpicoll._launch.mpi import MPI
from mpicoll._runtime.endpoint import endpoints, runtime
from mpicoll.errors import _summary

# Seconds, after which processes that have failed to answer once are asked for the last time.
_PATIENCE = 30.0

exit_callbacks: list[Callable[[], None]] = []  # Called once the communicators have been closed.


def linger(limit: float) -> bool:
    """Answers peers until all are leaving, or for ``limit`` seconds. False if some are lost."""
    stop_service()
    runtime().stop()
    for callback in exit_callbacks:
        callback()
    error = getattr(sys, "last_value", None)
    how = "has ended" + f" with status {hooks.exit_status}" * bool(hooks.exit_status)
    deadlocks.note_end(how + (f" after {_summary(error).splitlines()[0]}" if error else ""))
    began = clock.now()

    def until(ready: Callable[[], bool], seconds: float) -> bool:
        while not (is_ready := ready()) and (waited := clock.now() - began) <= seconds:
            deadlocks.note_lingering(hooks.exit_status)
            pause(waited)
        preloaded.withdraw()
        return is_ready

    def barrier() -> Callable[[], bool]:
        requests = [channel.comm.Ibarrier() for channel in channels]
        return lambda: _serve() is not None and MPI.Request.Testall(requests)

    all_leaving = barrier()
    if not until(all_leaving, min(limit, _PATIENCE)):
        if limit <= _PATIENCE:
            return True
        if any(c.silent and not c.ask(set(c.silent), 0, 0, None) for c in channels):
            return False
        until(all_leaving, limit)

    # Some MPIs complain of messages that nobody received, so all are delivered first.
    for channel in channels:
        channel.mute = True
    began = clock.now()
    ended = until(_serve, _PATIENCE) and until(barrier(), 2 * _PATIENCE)
    for endpoint in endpoints:
        endpoint.drain()
        endpoint.report_unreceived()
    return ended


def _serve() -> bool:
    done = [channel.serve() for channel in channels]
    return all(done + [endpoint.drain() for endpoint in endpoints])
