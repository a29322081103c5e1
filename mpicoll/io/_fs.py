"""Finds the file system that a path, a URL or ``fs=`` stands for."""

import functools
import os
import re
from typing import Any, TypeAlias

Path: TypeAlias = str | os.PathLike[str]
FileSystem: TypeAlias = Any  # fsspec.AbstractFileSystem, which has no annotations

_written: set[str] = set()  # The remote paths to which this process has written.


def spell(path: object) -> str:
    """The path as the user wrote it."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"expected a path or a URL, not the {type(path).__name__} {path!r:.80}")
    return os.fsdecode(path)


def resolve(path: Path, fs: FileSystem | None = None) -> tuple[FileSystem, str]:
    """An fsspec file system, and the path's name in it. Local names are absolute."""
    name = spell(path)
    if not name:
        raise ValueError("the path is empty")
    if fs is None and "://" not in name:
        # Not url_to_fs, which takes "::" in a plain file name for a chain of URLs.
        if re.match(r"(file|local):(?!/)", name):  # fsspec would drop that, and name another file.
            name = f"./{name}"
        return _anchored(_local(), _local()._strip_protocol(name))
    import fsspec

    if fs is None:
        return _anchored(*fsspec.core.url_to_fs(name))
    if not isinstance(fs, fsspec.AbstractFileSystem):
        raise TypeError(
            f"fs must be an fsspec file system, such as fsspec.filesystem('s3'): {fs!r}"
        )
    return _anchored(fs, fs._strip_protocol(name))


def _anchored(fs: FileSystem, name: str) -> tuple[FileSystem, str]:
    """fsspec leaves ``~x`` relative where no user is named x."""
    if is_local(fs) and not os.path.isabs(name):
        name = os.path.join(os.getcwd(), name)
    return fs, name


def note_written(name: str) -> None:
    _written.add(name)


def resolve_to_read(path: Path, fs: FileSystem | None) -> tuple[FileSystem, str]:
    """Like ``resolve``, but past any cache if this process has written the file."""
    fs, name = resolve(path, fs)
    heads = (name[:at] for at, mark in enumerate(name + "/") if mark == "/")
    return uncached(fs) if _written and not _written.isdisjoint(heads) else fs, name


def is_local(fs: FileSystem) -> bool:
    """Whether the operating system's own calls may stand in for those of ``fs``.

    They may not for a subclass of the local file system, whose methods would be bypassed.
    """
    return type(fs) is type(_local())


@functools.cache
def _local() -> FileSystem:
    from fsspec.implementations.local import LocalFileSystem

    return LocalFileSystem()


def uncached(fs: FileSystem) -> FileSystem:
    """``fs`` without caches such as ``simplecache``, which serve a file after it has changed."""
    from fsspec.implementations.cached import CachingFileSystem
    from fsspec.implementations.dirfs import DirFileSystem

    if isinstance(fs, CachingFileSystem):
        return uncached(fs.fs)
    if type(fs) is DirFileSystem and (inner := uncached(fs.fs)) is not fs.fs:
        return DirFileSystem(fs.path, inner)
    return fs


def underneath(fs: FileSystem) -> FileSystem:
    """The file system of which ``fs`` is a folder, or else ``fs``."""
    from fsspec.implementations.dirfs import DirFileSystem

    return underneath(fs.fs) if isinstance(fs, DirFileSystem) else fs


def name_underneath(fs: FileSystem, name: str) -> str:
    """The same path in ``underneath(fs)``."""
    return name if underneath(fs) is fs else name_underneath(fs.fs, fs._join(name))
