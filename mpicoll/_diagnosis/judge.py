"""Looks at a job that stands still, reports, and may have it ended.

A rank's monitor, ``csrc/watch/monitor.cpp``, starts this as a process of its own, since ranks that
wait in compiled code may all be holding their GILs. It passes this one's questions to the ranks,
and their records back, on a socket that takes the place of stdin.
"""

import contextlib
import itertools
import math
import os
import queue
import socket
import threading
import time
import zlib
from collections.abc import Iterable

from mpicoll._diagnosis import reports
from mpicoll._diagnosis.records import Record
from mpicoll._diagnosis.standstills import Standstill

# Seconds.
REPORT_AFTER = 10.0
_ANSWER_TIME, _ANSWER_TIME_PER_RANK = 2.0, 1e-3
_BETWEEN_LOOKS = 0.15, 0.25, 0.4
_DISTANT, _SAME_DEADLINE = 600.0, 5.0

_EVERYONE = -1


class Moved(Exception):
    """Some rank no longer stands still."""


class Monitor:
    def __init__(self, link: socket.socket) -> None:
        self._link, self._lines, self._questions = link, link.makefile("rb"), itertools.count()
        self.rank, self.size, timeout_ms, overdue, reported, *digests = map(
            int, self._lines.readline().split()
        )
        self.timeout = math.inf if timeout_ms < 0 else timeout_ms / 1000
        self.overdue = bool(overdue)  # A call of MPI's has passed the timeout on its rank.
        self.has_reported, self.digests = bool(reported), digests
        self._records: queue.SimpleQueue[Record] = queue.SimpleQueue()
        self._epochs: dict[int, int] | None = None
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def ask(self, stacks: bool = False) -> dict[int, Record]:
        """The records of the ranks that answer soon."""
        question, records = next(self._questions), dict[int, Record]()
        self._tell(_EVERYONE, f"{'s' if stacks else 'a'}{question}")
        deadline = time.monotonic() + _ANSWER_TIME + _ANSWER_TIME_PER_RANK * self.size
        while len(records) < self.size:
            try:
                record = self._records.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                break
            if record.question == question:
                records[record.rank] = record
        return records

    def look(self, stacks: bool = False) -> Standstill:
        """Raises ``Moved`` unless all ranks are as they were at the first look."""
        records = self.ask(stacks)
        epochs = {rank: record.epoch for rank, record in records.items() if record.still_ms}
        if len(epochs) < self.size or self._epochs not in (None, epochs):
            raise Moved
        self._epochs = epochs
        return Standstill(records)

    def send_markers(self, sender: int, receivers: Iterable[int]) -> None:
        self._tell(sender, "f" + " ".join(map(str, receivers)))

    def note_report(self, digest: int) -> None:
        self._tell(self.rank, f"d{digest}")

    def end_job(self, report: str, status: int = 1) -> None:
        reports.say(report)
        self._tell(self.rank, f"e{status}")
        self._reader.join()

    def _tell(self, rank: int, message: str) -> None:
        self._link.sendall(f"{rank}{message}\n".encode())

    def _read(self) -> None:
        with contextlib.suppress(ConnectionError):
            for line in self._lines:
                if line.endswith(b"\n"):
                    self._records.put(Record.read(line))
        os._exit(0)  # The job has gone on, or has ended.


def prove(monitor: Monitor, first: Standstill) -> Standstill | None:
    """The records with their stacks, if they prove a deadlock."""
    soon = min(_DISTANT, monitor.timeout - first.seconds - _SAME_DEADLINE)
    if not first.nothing_can_complete(soon) or (markers := first.markers()) is None:
        return None
    for sender, receivers in markers.items():
        monitor.send_markers(sender, receivers)
    for pause in _BETWEEN_LOOKS:  # On a busy node, a thread may not have had its turn.
        stacks = monitor.look(stacks=True)
        time.sleep(pause)
        earlier = monitor.look()
        time.sleep(pause)
        last = monitor.look()
        if last.nothing_can_complete(soon) and last.is_at_rest(earlier, stacks):
            return stacks
    return None


def judge_standstill(monitor: Monitor) -> None:
    first = monitor.look()
    if first.may_await_others():
        return
    status = first.exit_status() or 1
    if first.has_no_deadline() and (proof := prove(monitor, first)):
        return monitor.end_job(f"mpicoll.DeadlockError: {proof.title()}\n{proof.table()}", status)

    what = "every rank waits, and no call has completed anywhere for"
    if first.seconds >= monitor.timeout and first.has_no_deadline():
        monitor.end_job(
            f"mpicoll.CommTimeout: {what} {monitor.timeout:g} s\n{monitor.look(True).table()}\n"
            "If the job is only slow, raise --timeout.",
            status,
        )
    elif first.seconds >= REPORT_AFTER and not (monitor.has_reported or first.is_expected()):
        report = f"mpicoll: {what} {first.seconds:.0f} s\n{(last := monitor.look(True)).table()}\n"
        if first.exit_status():
            return monitor.end_job(f"{report}A rank has failed, which ends the job.", status)
        # A correct program may come to the same lines again and again.
        digest = zlib.crc32(repr(last.outline()).encode())
        monitor.note_report(digest)
        if digest not in monitor.digests:
            reports.say(f"{report}This may be legal, so the job goes on. --timeout would end it.")


def judge_overdue(monitor: Monitor) -> None:
    records = monitor.ask(stacks=True)
    calls = [t.call for t in records[monitor.rank].waiting()] if monitor.rank in records else []
    if any(calls):
        absent = [rank for rank in range(monitor.size) if rank not in records]
        monitor.end_job(
            f"mpicoll.CommTimeout: {next(filter(None, calls))} timed out after {monitor.timeout:g} "
            f"s on rank {monitor.rank}\n{Standstill(records).table(absent)}\n"
            "If the other ranks are only slow, raise --timeout."
        )


def main() -> None:
    monitor = Monitor(socket.socket(fileno=0))
    with contextlib.suppress(Moved, ConnectionError):
        (judge_overdue if monitor.overdue else judge_standstill)(monitor)
    os._exit(0)


if __name__ == "__main__":
    main()
