"""Chooses the reader for a file."""

import contextlib

from mpicoll.io import _formats, _fs
from mpicoll.io._feeder.samples import Samples, Share, Team, Variable
from mpicoll.io._feeder.shared_text import SharedText
from mpicoll.io._feeder.stored import ArrayReader
from mpicoll.io._feeder.text import TextReader
from mpicoll.io._formats import source
from mpicoll.io._opening import Limit, Opened

#: Samples that each rank reads by itself.
Reader = ArrayReader | TextReader


def open_reader(
    variable: Variable,
    share: Share,
    fs: _fs.FileSystem | None,
    files: contextlib.ExitStack,
    limit: Limit,
) -> tuple[Reader, Opened]:
    """The reader for what the file holds, whatever its name. ``files`` closes what it opens."""
    path = variable.path
    with source.naming(path):
        opened = _formats.open_any(path, fs, files, source.STREAMING)
        if not isinstance(opened, source.Source):
            array = opened.open(variable.name, "(path, name)", decode=variable.decode).within(limit)
            return ArrayReader(variable, share, array, files), Opened.of(opened.versions, array)
        if variable.name is not None:
            raise ValueError(
                f"{path} is text, so it has no array named {variable.name!r}. "
                "Choose its columns with columns=."
            )

        def reopen() -> source.Source:
            if opened.file:
                return opened
            again = source.open_source(path, fs, files, source.SEEKING)
            for first, second in zip(opened.versions, again.versions, strict=False):
                if first.stamp != second.stamp:
                    raise first.changed()
            return again

        return TextReader(variable, share, opened, reopen), Opened(opened.versions)


def shared(reader: Reader, team: Team) -> Samples:
    """The same samples, read collectively by ranks whose readers have the same ``signature``."""
    return SharedText(reader, team) if isinstance(reader, TextReader) else reader.join(team)
