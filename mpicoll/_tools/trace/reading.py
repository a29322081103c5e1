"""Reads the files of a trace, trusting nothing in them."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpicoll._base.rank_sets import spell
from mpicoll._runtime import trace_format

_LONGEST_HEADER = 4096
_MOST_SECONDS = 1e12  # On any clock.
_MOST_SPELLED = 1 << 16  # Ranks. A damaged header may claim millions.
_DAMAGE = (KeyError, TypeError, ValueError, OverflowError, RecursionError)


class TraceError(Exception):
    """A trace cannot be read."""


class Site(NamedTuple):
    call: str
    file: str
    line: int
    algorithm: str = ""

    def __str__(self) -> str:
        return f"{self.call} at {self.file}:{self.line}"


@dataclasses.dataclass(frozen=True)
class RankFile:
    """A file's header. ``started`` is the wall-clock time at which its clock read ``clock``."""

    path: Path
    rank: int
    size: int
    host: str
    started: float
    clock: float
    version: int
    length: int  # When it was opened. A job that is still running adds to it.


@dataclasses.dataclass
class Calls:
    """One rank's calls. The last ``unfinished`` of the records had not returned."""

    file: RankFile
    records: NDArray[Any]
    sites: list[Site] = dataclasses.field(default_factory=list)
    unfinished: int = 0
    #: The calls of each MPI function that mpicoll did not check. None if they were not counted.
    unchecked: dict[str, int] | None = None


class Trace:
    """The latest job's files in a folder. ``notes`` collects what is missing from them."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise TraceError(f"{folder} is not a folder. Name the one that MPICOLL_TRACE named.")
        self.notes: list[str] = []
        found = []
        for path in sorted(folder.glob(trace_format.PATTERN)):
            if header := _read_header(path):
                found.append(header)
        if not found:
            raise TraceError(f"{folder} holds no trace. Run the job with MPICOLL_TRACE={folder}.")

        # A job overwrites its ranks' files, so those of an earlier, larger job may remain.
        self.size = max(found, key=lambda file: file.started).size
        self.files = sorted((f for f in found if f.size == self.size), key=lambda f: f.rank)
        if stale := len(found) - len(self.files):
            self._note(f"Left out {stale} file(s) of an earlier job with another number of ranks.")
        for first, second in zip(self.files, self.files[1:], strict=False):
            if first.rank == second.rank:
                raise TraceError(
                    f"{first.path} and {second.path} both hold rank {first.rank}. Remove one."
                )
        if count := self.size - len(self.files):
            held = {file.rank for file in self.files}
            absent = (rank for rank in range(self.size) if rank not in held)
            which = spell(absent) if count <= _MOST_SPELLED else f"{count:,} ranks"
            self._note(f"There is no trace of {which}, so waits may be charged to others.")

        began = min(file.started for file in self.files)
        #: What each host's monotonic clock read when the job began, by the hosts' wall clocks.
        self.origins = {file.host: file.clock - (file.started - began) for file in self.files}

    def ranks(self) -> Iterator[Calls]:
        """Each rank's calls, one rank in memory at a time."""
        for file in self.files:
            with file.path.open("rb") as stream:
                stream.readline()
                calls = self._read_batches(stream, file)
            yield calls

    def _read_batches(self, stream: BinaryIO, file: RankFile) -> Calls:
        waiting = np.empty(0, trace_format.RECORD)
        calls, batches = Calls(file, waiting), [waiting]
        while opening := stream.readline(max(0, file.length - stream.tell())):
            offset = stream.tell() - len(opening)
            try:
                records, waits = _read_batch(opening, stream, calls)
            except EOFError:
                self._note(f"{file.path.name} is cut short; its last calls are left out.")
                break
            except _DAMAGE:
                raise TraceError(
                    f"{file.path} is damaged after byte {offset}. It is a binary file: copy it "
                    "unchanged, or remove it to see the other ranks."
                ) from None
            batches.append(records)
            waiting = waits if len(waits) else waiting
        records = np.concatenate(batches)
        waiting = waiting[waiting["left"] > records["left"].max(initial=-np.inf)]
        calls.records, calls.unfinished = np.concatenate([records, waiting]), len(waiting)
        for field in "met", "awaited":
            calls.records[field] = np.clip(
                calls.records[field], calls.records["entered"], calls.records["left"]
            )
        return calls

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _read_header(path: Path) -> RankFile | None:
    """None for the empty file of a rank that was killed as it began."""
    with path.open("rb") as stream:
        line, length = stream.readline(_LONGEST_HEADER), os.fstat(stream.fileno()).st_size
    if not line:
        return None
    try:
        header = json.loads(line)
        if header["format"] != trace_format.NAME:
            raise ValueError
        if (version := header["version"]) not in trace_format.RECORDS:
            raise TraceError(
                f"{path} has trace format {version!r}, and this mpicoll reads those up to "
                f"{trace_format.VERSION}. Read it with the mpicoll that wrote it."
            )
        rank, size = int(header["rank"]), int(header["size"])
        started, clock = float(header["started"]), float(header["clock"])
        if not (0 <= rank < size <= 1 << 24 and _are_times([started, clock])):
            raise ValueError
        return RankFile(
            path, rank, size, _printable(header["host"]), started, clock, version, length
        )
    except _DAMAGE:
        raise TraceError(f"{path} is not an mpicoll trace, or is damaged. Remove it.") from None


def _read_batch(
    opening: bytes, stream: BinaryIO, calls: Calls
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Records, in today's format, of its finished calls and of those that were waiting."""
    if not opening.endswith(b"\n"):
        raise EOFError
    batch, stored = json.loads(opening), trace_format.RECORDS[calls.file.version]
    nbytes = int(batch["count"]) * stored.itemsize
    if nbytes < 0:
        raise ValueError
    if nbytes > calls.file.length - stream.tell():
        raise EOFError
    data = stream.read(nbytes)
    if trace_format.checksum(data) != batch["crc32"]:
        raise ValueError
    for call, file, line, *algorithm in batch["sites"]:
        calls.sites.append(
            Site(_printable(call), _printable(file), int(line), *map(_printable, algorithm))
        )
    if "unchecked" in batch:
        counts = dict(batch["unchecked"]).items()
        calls.unchecked = {_printable(name): int(np.uint64(count)) for name, count in counts}

    records = np.frombuffer(data, stored)
    if stored != trace_format.RECORD:
        records, old = np.empty(len(records), trace_format.RECORD), records
        records[list(stored.names or ())] = old
        records["awaited"], records["rank"], records["peer"] = old["entered"], -1, -1
    waits = np.array(
        [
            (0, -1, 0, since, until, until, site, since, -1, -1)
            for site, since, until in batch.get("waits", ())
        ],
        trace_format.RECORD,
    )
    for each in records, waits:
        times = [each[field] for field in ("entered", "met", "left", "awaited")]
        if (each["site"] >= len(calls.sites)).any() or not _are_times(times):
            raise ValueError
    return records, waits


def _are_times(values: ArrayLike) -> bool:
    return bool((np.abs(values) < _MOST_SECONDS).all())


def _printable(name: object) -> str:
    """A file's name that is not UTF-8 has surrogates, which cannot be printed."""
    return str(name).encode(errors="backslashreplace").decode()
