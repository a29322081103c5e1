"""Files: input shared out among ranks, and checkpoints."""

from mpicoll.io._shard import shard_files

__all__ = ["shard_files"]
