"""The trace file of one rank.

A line of JSON, the header, is followed by any number of batches. A batch is a line of JSON,
``{"sites": [[call, file, line, algorithm], ...], "count": n, "crc32": c}``, and then n records with
that checksum. The algorithm is empty, or missing, where the table chose none. Sites are numbered in
the order of their appearance in the file. A rank that was killed may leave half a batch at the end.

A batch may also have ``"waits": [[site, since, until], ...]``, the calls that had not returned when
it was written, and ``"unchecked": {MPI function: calls so far}``.
"""

import zlib

import numpy as np

NAME = "mpicoll-trace"
VERSION = 2
PATTERN = "rank-*.trace"

RECORD = np.dtype(
    [
        ("group", "<u8"),  # the communicator's id
        ("number", "<i8"),  # the count of its collectives, or -1 if only peers take part
        ("nbytes", "<i8"),
        ("entered", "<f8"),  # seconds on the host's monotonic clock
        ("met", "<f8"),  # when the ranks that it needs had arrived
        ("left", "<f8"),
        ("site", "<u4"),
        ("awaited", "<f8"),  # from when the program waited for it: later, if it was started
        ("rank", "<i4"),  # this rank, in the communicator
        ("peer", "<i4"),  # the peer that it waited for, in the communicator, or negative
    ]
)
RECORDS = {1: np.dtype(RECORD.descr[:7]), 2: RECORD}  # by version
checksum = zlib.crc32


def file_name(rank: int) -> str:
    return PATTERN.replace("*", f"{rank:05d}")
