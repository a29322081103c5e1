"""Files: arrays in the usual formats, output in time, shared input, and checkpoints."""

from mpicoll.io._arrays.values import Block
from mpicoll.io._checkpoint.load import info, latest, load
from mpicoll.io._checkpoint.save import save
from mpicoll.io._feeder.batches import feed
from mpicoll.io._read import read
from mpicoll.io._series.series import Series
from mpicoll.io._shard_files import shard_files
from mpicoll.io._writers.write import write

__all__ = [
    "Block",
    "Series",
    "feed",
    "info",
    "latest",
    "load",
    "read",
    "save",
    "shard_files",
    "write",
]
