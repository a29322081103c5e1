"""Files: input shared out among ranks, and checkpoints."""

from mpicoll.io._checkpoint.load import info, latest, load
from mpicoll.io._checkpoint.save import save
from mpicoll.io._checkpoint.values import Block
from mpicoll.io._feed import feed
from mpicoll.io._shard import shard_files

__all__ = ["Block", "feed", "info", "latest", "load", "save", "shard_files"]
