"""Writes a trace in the Trace Event Format, which Perfetto opens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._tools.trace.reading import RankFile, Site, Trace


def write_timeline(trace: Trace, path: Path, most_calls: int) -> int:
    """Writes each rank's first calls, at most this many in all. Gives the number left out."""
    share = max(1, most_calls // len(trace.files))
    left_out = 0
    with path.open("w") as stream:
        separator = '{"displayTimeUnit": "ms", "traceEvents": [\n'
        for calls in trace.ranks():
            file, records = calls.file, calls.records
            shown = records[np.argsort(records["entered"], kind="stable")[:share]]
            left_out += len(records) - len(shown)
            for event in _events(file, calls.sites, shown, trace.origins[file.host]):
                stream.write(separator + json.dumps({**event, "pid": file.rank + 1}))
                separator = ",\n"
        stream.write("\n]}\n")
    return left_out


def _events(
    file: RankFile, sites: list[Site], records: NDArray[Any], origin: float
) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {file.rank} on {file.host}"}}
    # Slices on a track must nest, so calls that overlap go on tracks of their own.
    busy_until: list[int] = []
    for group, number, nbytes, *times, site, _, _, peer in records.tolist():
        start, met, end = (round((time - origin) * 1e9) for time in times)
        track = next((i for i, free in enumerate(busy_until) if free <= start), len(busy_until))
        busy_until[track : track + 1] = [end]
        call, source, line, algorithm = sites[site]
        details = {"line": f"{source}:{line}", "bytes": nbytes, "communicator": f"{group:x}"}
        if number >= 0:
            details["collective"] = number
        if peer >= 0:
            details["waited for"] = peer
        if algorithm:
            details["algorithm"] = algorithm
        common = {"ph": "X", "tid": track + 1, "ts": start / 1e3}
        yield {**common, "name": call, "dur": (end - start) / 1e3, "args": details}
        if met > start:
            yield {**common, "name": "waiting", "dur": (min(met, end) - start) / 1e3}
