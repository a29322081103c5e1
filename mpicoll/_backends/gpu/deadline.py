"""The deadline of calls that have returned with their work still on the GPU."""

import logging
import time
from collections.abc import Callable

from mpicoll._backends.gpu.base import DeviceTransport
from mpicoll._backends.gpu.streams import Pending
from mpicoll._base import locations, rank_sets
from mpicoll._launch import hooks
from mpicoll.errors import CommTimeout, Error

_EVENTS = 256  # For calls in flight. More are made if the host runs further ahead.
_GRACE = 5.0  # Seconds for a thread to come out of NCCL, which cannot be aborted before.


class InFlight(Pending):
    """One communicator's. If a call fails, it aborts the transport, which frees the stream."""

    def __init__(self, transport: DeviceTransport, report: Callable[[Error], None]) -> None:
        super().__init__(transport.device, _EVENTS)
        self.failure: Error | None = None
        self._transport, self._report = transport, report

    def look(self) -> bool:
        with self._lock:
            if self.failure or not self._transport.others:
                return super().look()
            try:
                return self._check()
            except Error as error:
                self.failure = error
            except RuntimeError as error:
                self.failure = Error(f"a queued call failed on the GPU: {error}")
            self._report(self.failure)  # Before the abort lets the program see wrong values.
            self._transport.close(failed=True)
            if not self._transport.stopped(_GRACE):
                logging.getLogger("mpicoll").error(
                    "mpicoll: a thread is stuck inside NCCL, so nothing can free the stream. "
                    "Ending the job."
                )
                hooks.abort(1)
            return True

    def finish(self) -> None:
        """Waits until every call that depends on peers has finished, or one has failed."""
        while self._transport.others and self.look() and not self.failure:
            time.sleep(1e-3)

    def _check(self) -> bool:
        if (oldest := self.release()) is None:
            return False
        self._transport.check()
        ((name, number, place, timeout), program), age = oldest
        if age > timeout:
            peers = sorted(program.peers) or [self._transport.rank]
            title, who = f"{name} (collective {number})", "ranks"
            if number < 0:
                title, who = name, "neighbours"
            raise CommTimeout(
                f"{title} timed out after {timeout:g} s: all "
                f"{who} arrived, but on the GPU the exchange with {rank_sets.spell(peers)} "
                f"stalled\n  rank {self._transport.rank} queued it at "
                f"{locations.Place(*place)}\nIts result, and those of later calls, are not "
                "valid. The communicator is now closed. If the GPUs are only slow, raise "
                "comm.timeout.",
                peers,
            )
        return True
