"""Writes this process's trace."""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from mpicoll._algorithms.select import ALGORITHMS
from mpicoll._base import helper_threads, locations, shutdown
from mpicoll._core import engine
from mpicoll._diagnosis import preloaded
from mpicoll._diagnosis.channel import waiting_in
from mpicoll._runtime import trace_format
from mpicoll.errors import LaunchError

_BATCH = 8192  # the most records held in memory
_MOST_SITES = 16384  # generated code could otherwise add sites for ever
_PERIOD = 0.25  # seconds between writes; a killed rank loses at most this much

_recorder: "Recorder | None" = None
_creating = threading.Lock()


def recorder(world_rank: int, world_size: int) -> "Recorder | None":
    """The process's one recorder, or ``None`` unless ``MPICOLL_TRACE`` is set."""
    global _recorder
    folder = os.environ.get("MPICOLL_TRACE")
    if not folder:
        return None
    with _creating:
        if _recorder is None:
            try:
                _recorder = Recorder(Path(folder).expanduser(), world_rank, world_size)
            except OSError as error:
                raise LaunchError(
                    f"init: rank {world_rank} cannot write a trace in {folder!r}: "
                    f"{error.strerror}. Set MPICOLL_TRACE to a folder that all ranks can write."
                ) from None
    return _recorder


class Recorder:
    """Appends the executor's records to one rank's file, in batches. Any thread may call it."""

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / trace_format.file_name(rank)
        self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self._pid = os.getpid()
        self._lock = threading.RLock()  # a signal handler may make a call inside `flush`
        self._sites: dict[tuple[str, str, int, str], int] = {}
        self._new_sites: list[tuple[str, str, int, str]] = []
        self.native = engine.Trace(self._site, self.flush, _BATCH)
        self._broken = False
        self._unchecked: dict[str, int] | None = None  # As last written.
        header = {
            "format": trace_format.NAME,
            "version": trace_format.VERSION,
            "rank": rank,
            "size": size,
            "host": socket.gethostname(),
            "started": time.time(),
            "clock": time.monotonic(),
        }
        self._write(json.dumps(header).encode() + b"\n")
        helper_threads.start_unlisted(self._keep_flushing)
        shutdown.add(shutdown.Stage.SERVICES, self.flush)

    def record(
        self,
        group: int,
        number: int,
        call: str,
        file: str,
        line: int,
        nbytes: int,
        *times: float,
        rank: int,
        peer: int = -1,
    ) -> None:
        """Notes what is no planned call. ``trace_format.RECORD`` explains the fields."""
        self.native.add(group, number, nbytes, *times, self._site(call, file, line), rank, peer)

    def flush(self, waits: Sequence[tuple[int, float, float]] = ()) -> None:
        """Writes what is held. A full disk costs the rest of the trace, not the job."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            data = self.native.take()
            sites, self._new_sites = self._new_sites, []
            unchecked = preloaded.mpi_calls()
            if self._broken or not (data or sites or waits or unchecked != self._unchecked):
                return
            count = len(data) // trace_format.RECORD.itemsize
            opening = {"sites": sites, "count": count, "crc32": trace_format.checksum(data)}
            if waits:
                opening["waits"] = waits
            if unchecked != self._unchecked:
                opening["unchecked"] = self._unchecked = unchecked
            try:
                self._write(json.dumps(opening).encode() + b"\n" + data)
            except OSError as error:
                self._broken = True
                sys.stderr.write(f"mpicoll: the trace {self._path} ends here: {error.strerror}\n")

    def _site(self, call: str, file: str, line: int, algorithm: int = -1) -> int:
        site = call, file, line, "" if algorithm < 0 else ALGORITHMS[algorithm]
        with self._lock:
            if site not in self._sites and len(self._sites) >= _MOST_SITES:
                site = call, "<other>", 0, ""
            if site not in self._sites:
                self._sites[site] = len(self._sites)
                self._new_sites.append(site)
            return self._sites[site]

    def _write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._fd, data) :]

    def _keep_flushing(self) -> None:
        since: dict[tuple[int, int], float] = {}  # by thread and site
        due, count = 0.0, 0
        while True:
            time.sleep(_PERIOD)
            now, seen = time.monotonic(), set(self._waits())
            if self.native.count() != count or seen != since.keys():
                since, due, count = dict.fromkeys(seen, now), now, self.native.count()
            if not seen or now < due:
                self.flush()
                continue
            self.flush([(site, began, now) for (_, site), began in since.items()])
            due = now + (now - min(since.values())) / 8  # A job that hangs writes ever less.

    def _waits(self) -> Iterator[tuple[int, int]]:
        """The threads that are waiting in a call, with its site."""
        frames = sys._current_frames()
        for thread, call in waiting_in.copy().items():
            if frame := frames.get(thread):
                file, line, _ = locations.caller(frame)
                yield thread, self._site(call, file, line)
