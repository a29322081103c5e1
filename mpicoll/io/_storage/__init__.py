"""The few file operations that checkpoints and ``write`` need, by system calls or by fsspec."""

import contextlib
import os
import posixpath
import secrets
import warnings
from collections.abc import Iterator
from typing import TypeAlias

from mpicoll.io import _fs, _messages
from mpicoll.io._storage import permissions
from mpicoll.io._storage.local import Local
from mpicoll.io._storage.remote import Remote

__all__ = ["Local", "Remote", "Storage", "locate", "replace", "require_shared", "tidying"]

Storage: TypeAlias = Local | Remote


def locate(path: _fs.Path, fs: _fs.FileSystem | None) -> tuple[Storage, str]:
    fs, name = _fs.resolve(path, fs)
    return Local() if _fs.is_local(fs) else Remote(fs), name.rstrip("/") or name


def require_shared(storage: Storage, claim: str) -> None:
    """Raises unless this rank sees a file that another has made."""
    with _messages.naming(claim):
        if storage.exists(claim):
            return
        storage.refresh(posixpath.dirname(claim))
        if not storage.exists(claim):
            raise OSError(
                f"{claim} has just been made, but is not there. All ranks must share the file "
                "system, and only one job at a time may write to a path."
            )


def replace(storage: Storage, path: str, data: bytes) -> None:
    """Puts a small file in its place in one step. Many processes may do so at once."""
    if isinstance(storage, Local):
        path = os.path.realpath(path)
    draft = f"{path}.{secrets.token_hex(8)}.tmp"
    storage.make_folder(posixpath.dirname(path))
    try:
        if isinstance(storage, Local):
            storage.make_claim(draft)
            if storage.exists(path):
                permissions.inherit(draft, path)
        storage.publish(data, draft, path)
    except BaseException:
        with contextlib.suppress(Exception):
            storage.remove(draft)
        raise


@contextlib.contextmanager
def tidying(path: str) -> Iterator[None]:
    """Files that cannot be removed are worth a warning, but not the failure of the call."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"mpicoll could not tidy {path}: {error}", RuntimeWarning, stacklevel=1)
