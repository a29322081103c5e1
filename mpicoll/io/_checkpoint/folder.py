"""What one rank does to checkpoint folders on behalf of all: begin, commit, tidy, list, prune.

A save owns a fresh subfolder, and holds a claim on it: an empty file, without which it cannot
commit. Whoever would remove a subfolder first removes the claim, and then reads the manifest. So
the manifest never points to removed data, even if two jobs save to one path, and there is no lock
for a killed job to leave behind.
"""

import contextlib
import os
import posixpath
import secrets
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from posixpath import join
from typing import NamedTuple

from mpicoll.errors import CheckpointError
from mpicoll.io import _together
from mpicoll.io._checkpoint import manifest
from mpicoll.io._checkpoint.storage import Storage

_CLAIM = "pending"

# By parent folder, the last completion that this process has seen there.
_newest: dict[str, int] = {}


class Found(NamedTuple):
    """A complete checkpoint. These sort by completion, a link before its target."""

    completed: int
    is_real: bool
    name: str


@dataclass
class Garbage:
    """What no manifest can come to use any more."""

    subfolders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # Local ones in those, for all ranks to remove.
    pruned: list[str] = field(default_factory=list)  # These go if nothing else is in them.

    def remove_share(self, rank: int, size: int) -> None:
        for path in self.files[rank::size]:
            with contextlib.suppress(OSError):  # The next step reports it.
                os.unlink(path)

    def remove_rest(self, storage: Storage) -> None:
        for path in self.subfolders:
            with tidying(path), contextlib.suppress(FileNotFoundError):
                storage.remove_tree(path)
        for path in self.pruned:
            storage.remove_if_empty(path)


def begin(storage: Storage, folder: str) -> str:
    """Makes and claims a fresh subfolder, after freeing the space that killed saves hold."""
    with _together.naming(folder):
        if stale := _subfolders(storage, folder):
            with tidying(folder), contextlib.suppress(CheckpointError):
                sweep(storage, folder, stale)
        else:
            _refuse_foreign(storage, folder)
        subfolder = f"data-{secrets.token_hex(8)}"
        storage.make_folder(join(folder, subfolder))
        with storage.create(join(folder, subfolder, _CLAIM), 0):
            return subfolder


def _refuse_foreign(storage: Storage, folder: str) -> None:
    try:
        manifest.read(storage, folder)
    except manifest.Foreign as error:
        raise CheckpointError(f"{error}. It was left alone; save to another folder.") from None
    except CheckpointError:
        pass  # Absent or damaged, which must not stand in the way of a new one.


def check_claim(storage: Storage, folder: str, subfolder: str) -> None:
    """Raises unless this rank sees the subfolder that another has made."""
    claim = join(folder, subfolder, _CLAIM)
    with _together.naming(claim):
        if storage.exists(claim):
            return
        # NFS remembers that a name was missing until the folder that holds it is listed.
        for path in (posixpath.dirname(folder), folder):
            with contextlib.suppress(OSError):
                storage.folders(path)
        if not storage.exists(claim):
            raise CheckpointError(
                f"{claim} has just been made, but is not there. All ranks must share the file "
                "system, and only one job at a time may save to a path."
            )


def commit(storage: Storage, folder: str, subfolder: str, content: manifest.Manifest) -> None:
    data = manifest.dump(content)
    target = join(folder, manifest.NAME)
    if len(data) > manifest.MOST_BYTES:
        raise CheckpointError(
            f"{target} would have {len(data)} bytes, but a manifest has at most "
            f"{manifest.MOST_BYTES >> 20} MiB. Spread the values over several checkpoints, and "
            "pass long lists as arrays."
        )
    try:
        with _together.naming(target):
            storage.publish(data, join(folder, subfolder, _CLAIM), target)
    except FileNotFoundError as error:
        raise CheckpointError(
            f"{join(folder, subfolder)} was removed while it was being written. "
            "Only one job at a time may save to a path."
        ) from error


def completion(storage: Storage, folder: str) -> int:
    """The time now, or if the clock is behind that of the checkpoints beside this one, later."""
    parent = posixpath.dirname(folder)
    if parent not in _newest:  # Only once, or the nth save in a series would read n manifests.
        _newest[parent] = 0
        with contextlib.suppress(Exception):  # A save does not need the right to list.
            survey(storage, parent)
    _newest[parent] = max(time.time_ns() // 1000, _newest[parent] + 1)
    return _newest[parent]


def sweep(storage: Storage, folder: str, subfolders: Iterable[str]) -> None:
    """Removes those of these subfolders that the manifest does not use."""
    Garbage(_condemn(storage, folder, subfolders)).remove_rest(storage)


def retire(storage: Storage, folder: str, completed: int, keep: int | None) -> Garbage:
    """What a new checkpoint makes obsolete: the data that it replaces, and those past ``keep``."""
    garbage = Garbage()

    def add(path: str) -> None:
        for subfolder in _condemn(storage, path, _subfolders(storage, path)):
            garbage.subfolders.append(subfolder)
            garbage.files += storage.files_to_unlink(subfolder)

    with tidying(folder):
        add(folder)
    with tidying(posixpath.dirname(folder)):
        for path in _surplus(storage, folder, completed, keep) if keep else ():
            with tidying(path):
                # The manifest goes first, so a half-removed checkpoint never looks complete.
                storage.remove(join(path, manifest.NAME))
                garbage.pruned.append(path)
                add(path)
    return garbage


def _surplus(storage: Storage, folder: str, completed: int, keep: int) -> list[str]:
    parent, own = posixpath.split(folder)
    found, _ = survey(storage, parent)
    older = [f.name for f in found if f.is_real and f.completed < completed and f.name != own]
    return [join(parent, name) for name in older[::-1][keep - 1 :]]


def _condemn(storage: Storage, folder: str, subfolders: Iterable[str]) -> list[str]:
    """Ends the claims on these subfolders, and gives the paths of those that are unused."""
    doomed = set(subfolders)
    for subfolder in doomed:
        storage.remove(join(folder, subfolder, _CLAIM))
    with contextlib.suppress(manifest.Absent):
        doomed -= manifest.read(storage, folder).subfolders
    return [join(folder, subfolder) for subfolder in doomed]


def _subfolders(storage: Storage, folder: str) -> list[str]:
    try:
        listed = storage.folders(folder)
    except FileNotFoundError:
        return []
    return [name for name in listed if manifest.SUBFOLDER.fullmatch(name) and not listed[name]]


def survey(storage: Storage, parent: str) -> tuple[list[Found], list[CheckpointError]]:
    """The complete checkpoints in a folder, oldest first, and the trouble with unreadable ones."""
    try:
        with _together.naming(parent):
            listed = storage.folders(parent) if parent else {}  # "" would list every bucket.
    except FileNotFoundError:
        return [], []
    found = []
    troubles: list[CheckpointError] = []
    for name, is_link in sorted(listed.items()):
        folder = join(parent, name)
        try:
            found.append(Found(manifest.read(storage, folder).completed, not is_link, name))
        except manifest.Absent:
            pass
        except manifest.Foreign as error:
            if _subfolders(storage, folder):
                troubles.append(manifest.Damaged(str(error)))
        except CheckpointError as error:
            # A folder that may not even be entered, such as lost+found, is someone else's.
            closed = isinstance(error.__cause__, PermissionError)
            if not closed or storage.exists(join(folder, manifest.NAME)):
                troubles.append(error)
    found.sort()
    if found and parent in _newest:
        _newest[parent] = max(_newest[parent], found[-1].completed)
    return found, troubles


@contextlib.contextmanager
def tidying(path: str) -> Iterator[None]:
    """Files that cannot be removed are worth a warning, but not the failure of a save."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"save could not tidy {path}: {error}", RuntimeWarning, stacklevel=1)
