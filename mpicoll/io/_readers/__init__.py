"""Reads one variable's samples from a file, for ``feed``."""

import contextlib

from mpicoll.io import _fs
from mpicoll.io._readers import npy, source, text
from mpicoll.io._readers.reader import Piece, Reader, Share, Variable

__all__ = ["Piece", "Reader", "Share", "Variable", "open_reader"]


def open_reader(
    variable: Variable, share: Share, fs: _fs.FileSystem | None, files: contextlib.ExitStack
) -> Reader:
    """The reader for what the file holds, whatever its name. ``files`` closes what it opens."""
    with source.naming(variable.path):
        opened = source.open_source(variable.path, fs, files)
        if opened.starts_with(npy.MAGIC):
            return npy.NpyReader(variable, share, opened, files)
        return text.TextReader(variable, share, opened)
