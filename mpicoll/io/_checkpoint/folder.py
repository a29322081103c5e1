"""What one rank does to checkpoint folders on behalf of all: begin, commit, tidy, list, prune.

A save owns a fresh subfolder, and holds a claim on it: an empty file, without which it cannot
commit. Whoever would remove a subfolder first removes the claim, and then reads the manifest. So
the manifest never points to removed data, even if two jobs save to one path, and there is no lock
for a killed job to leave behind.

These rules keep a save from losing anything:

- It replaces only a manifest that mpicoll wrote (``_refuse_foreign``), and only with one that reads
  back (``commit``).
- In its own folder it removes only subfolders that were there before it began (``retire``), so
  never the one that it has committed, whatever the file system says afterwards.
- It removes only files that have the names of mpicoll's own (``Garbage``).
- It prunes only its own series (``_series``), and no checkpoint to which a link beside it leads.
- Through fsspec, the check of the claim and the commit are two requests. So a save first says that
  it is committing, and whoever ends its claim then spares its data (``_end_claims``).
- It marks data before it removes the manifest. So what a kill leaves can be told from a checkpoint
  that is being copied in, and the next pruning removes it (``_prune``).
"""

import contextlib
import errno
import posixpath
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from posixpath import join
from typing import NamedTuple

from mpicoll.errors import CheckpointError
from mpicoll.io import _messages
from mpicoll.io._checkpoint import manifest
from mpicoll.io._storage import Local, Storage, permissions, tidying

CLAIM = "pending"
_MARK = "pruned"
_COMMITTING = re.compile(r"committing-(\d+)")  # With the time, in seconds.
_LONGEST_COMMIT = 24 * 3600  # After this, a save that said it was committing is taken to be dead.
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")
_BLOCK = re.compile(r"(rank-|\d+-[0-9A-Za-z_-]*\.)\d+\.npy")  # The latter before version 3.

# By parent folder, the last completion that this process has seen there.
_newest: dict[str, int] = {}


class Begun(NamedTuple):
    subfolder: str
    #: Those that were there before. None of them can commit any more.
    earlier: list[str]


class Found(NamedTuple):
    """A complete checkpoint. These sort by completion, a link before its target."""

    completed: int
    is_real: bool
    name: str


class Survey(NamedTuple):
    """The folders in a folder."""

    complete: list[Found]  # Oldest first.
    troubles: list[CheckpointError]  # With the manifests that cannot be read.
    bare: list[str]  # The names of those without a manifest.


@dataclass
class Garbage:
    """What no manifest can come to use any more."""

    subfolders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # Local ones in those, for all ranks to remove.
    pruned: list[str] = field(default_factory=list)  # These go if nothing else is in them.

    def add(self, storage: Storage, folder: str, subfolders: Iterable[str]) -> "Garbage":
        for subfolder in subfolders:
            self.subfolders.append(join(folder, subfolder))
            if isinstance(storage, Local):  # Elsewhere one request removes many.
                self.files += _blocks(storage, self.subfolders[-1])
        return self

    def remove_share(self, storage: Storage, rank: int, size: int) -> None:
        with contextlib.suppress(OSError):  # The next step reports it.
            storage.remove_many(self.files[rank::size])

    def remove_rest(self, storage: Storage) -> None:
        for path in self.subfolders:
            with tidying(path):
                storage.remove_many(_blocks(storage, path))
                storage.remove(join(path, _MARK))
                storage.remove_if_empty(path)
        for path in self.pruned:
            storage.remove_if_empty(path)


def begin(storage: Storage, folder: str) -> Begun:
    """Makes and claims a fresh subfolder, after freeing the space that killed saves hold."""
    with _messages.naming(folder):
        found, earlier = _subfolders(storage, folder), []
        if not (beginning := manifest.beginning(storage, folder)):
            _refuse_foreign(storage, folder, found)
        with tidying(folder):
            earlier = _end_claims(storage, folder, found)
            # As a rule there is only the one that the manifest names in its first line.
            doubtful = [name for name in earlier if name.encode() not in beginning]
            with contextlib.suppress(CheckpointError):
                unused = _unused(storage, folder, doubtful)
                Garbage().add(storage, folder, unused).remove_rest(storage)
        subfolder = f"data-{secrets.token_hex(8)}"
        storage.make_folder(join(folder, subfolder))
        storage.make_claim(join(folder, subfolder, CLAIM))
        return Begun(subfolder, earlier)


def _refuse_foreign(storage: Storage, folder: str, subfolders: list[str]) -> None:
    """A damaged checkpoint must not stand in the way of a new one, if it is plainly that."""
    try:
        manifest.read(storage, folder)
    except (manifest.Absent, manifest.Newer):
        return
    except CheckpointError as error:
        for path in (join(folder, subfolder) for subfolder in subfolders):
            if _blocks(storage, path) and not storage.exists(join(path, CLAIM)):
                return
        raise CheckpointError(
            f"{error}. It may be another program's, and was left alone; save to another folder."
        ) from None


def commit(storage: Storage, folder: str, subfolder: str, data: bytes) -> None:
    target = join(folder, manifest.NAME)
    if len(data) > manifest.MOST_BYTES:
        raise manifest.too_long(target, len(data))
    try:
        with _messages.naming(target):
            _publish(storage, data, join(folder, subfolder), target)
    except FileNotFoundError as error:
        raise CheckpointError(
            f"{join(folder, subfolder)} was removed while it was being written. "
            "Only one job at a time may save to a path."
        ) from error


def _publish(storage: Storage, data: bytes, subfolder: str, target: str) -> None:
    claim = join(subfolder, CLAIM)
    if isinstance(storage, Local):
        if storage.exists(target):
            permissions.inherit_within(subfolder, claim, posixpath.dirname(target), target)
        storage.publish(data, claim, target)
        return
    note = join(subfolder, f"committing-{int(time.time())}")
    with storage.create(note, 0):
        pass
    may_yet_commit = True  # A request that timed out, or was interrupted, can still take effect.
    try:
        if not storage.exists(claim):
            raise FileNotFoundError(claim)
        storage.publish(data, claim, target)
        may_yet_commit = False
    except OSError as error:
        is_refused = isinstance(error, FileNotFoundError | PermissionError)
        may_yet_commit = not is_refused and error.errno not in (errno.ENOSPC, errno.EDQUOT)
        raise
    finally:
        if not may_yet_commit:
            with tidying(note):
                storage.remove(note)


def completion(storage: Storage, folder: str) -> int:
    """The time now, or if the clock is behind that of the checkpoints beside this one, later."""
    parent = posixpath.dirname(folder)
    if parent not in _newest:  # Only once, or the nth save in a series would read n manifests.
        _newest[parent] = 0
        with contextlib.suppress(Exception):  # A save does not need the right to list.
            survey(storage, parent)
    _newest[parent] = max(time.time_ns() // 1000, _newest[parent] + 1)
    return _newest[parent]


def abandon(storage: Storage, folder: str, begun: Begun, has_tried: bool) -> None:
    """Removes a failed save's data, unless it has tried to commit and that went through."""
    with tidying(folder):
        unused = _end_claims(storage, folder, [begun.subfolder])
        if has_tried:
            unused = _unused(storage, folder, unused)
        Garbage().add(storage, folder, unused).remove_rest(storage)


def retire(
    storage: Storage, folder: str, begun: Begun, completed: int, keep: int | None
) -> Garbage:
    """What a new checkpoint makes obsolete: the data that it replaces, and those past ``keep``."""
    garbage = Garbage()
    with tidying(folder):
        storage.remove(join(folder, begun.subfolder, CLAIM))
        storage.remove_if_empty(join(folder, begun.subfolder))  # As with plain values alone.
        garbage.add(storage, folder, begun.earlier)
    if keep:
        parent, own = posixpath.split(folder)
        with tidying(parent):
            complete, _, bare = survey(storage, parent)
            for name in _surplus(complete, own, completed, keep):
                with tidying(join(parent, name)):
                    _mark(storage, join(parent, name))
                    garbage.pruned.append(join(parent, name))
                    bare.append(name)
            for name in _series(own, bare):
                with tidying(join(parent, name)):
                    _prune(storage, join(parent, name), garbage)
    return garbage


def _series(own: str, names: Iterable[str]) -> list[str]:
    """The names that differ from this one in their numbers alone."""
    words = _NUMBER.split(own)
    return [name for name in names if _NUMBER.split(name) == words]


def _surplus(complete: list[Found], own: str, completed: int, keep: int) -> list[str]:
    # A link shows its target's manifest, however many links lie between them.
    linked = {each.completed for each in complete if not each.is_real}
    series = set(_series(own, (each.name for each in complete))) - {own}
    older = [f for f in complete if f.is_real and f.completed < completed and f.name in series]
    return [each.name for each in older[::-1][keep - 1 :] if each.completed not in linked]


def _mark(storage: Storage, folder: str) -> None:
    """The manifest goes before the data, so a half-removed checkpoint never looks complete."""
    for subfolder in _subfolders(storage, folder):
        path = join(folder, subfolder)
        if _blocks(storage, path) or storage.exists(join(path, CLAIM)):
            with contextlib.suppress(FileExistsError), storage.create(join(path, _MARK), 0):
                storage.sync_folder(path)
    storage.remove(join(folder, manifest.NAME))


def _prune(storage: Storage, folder: str, garbage: Garbage) -> None:
    """Adds what is marked in a folder without a manifest. The mark is the last file to go."""
    with contextlib.suppress(PermissionError):  # The folder is someone else's.
        names = {name: storage.names(join(folder, name)) for name in _subfolders(storage, folder)}
        if marked := [name for name, files in names.items() if _MARK in files or not files]:
            ended = _end_claims(storage, folder, marked)
            garbage.add(storage, folder, _unused(storage, folder, ended))
            garbage.pruned.append(folder)


def _end_claims(storage: Storage, folder: str, subfolders: Iterable[str]) -> list[str]:
    """Gives those whose saves can no longer commit."""
    ended = []
    for subfolder in subfolders:
        path = join(folder, subfolder)
        storage.remove(join(path, CLAIM))
        notes = [note for name in _names(storage, path) if (note := _COMMITTING.fullmatch(name))]
        if all(int(note[1]) + _LONGEST_COMMIT < time.time() for note in notes):
            storage.remove_many([join(path, note[0]) for note in notes])
            ended.append(subfolder)
    return ended


def _unused(storage: Storage, folder: str, unclaimed: list[str]) -> list[str]:
    try:
        used = manifest.read(storage, folder).subfolders if unclaimed else set()
    except manifest.Absent:  # Data must not go on the strength of one answer.
        return [] if manifest.NAME in _names(storage, folder) else unclaimed
    # A manifest whose data is gone is an old one out of some cache, and tells nothing.
    if not all(storage.exists(join(folder, subfolder)) for subfolder in used):
        return []
    return [subfolder for subfolder in unclaimed if subfolder not in used]


def _blocks(storage: Storage, subfolder: str) -> list[str]:
    return [join(subfolder, name) for name in _names(storage, subfolder) if _BLOCK.fullmatch(name)]


def _names(storage: Storage, folder: str) -> list[str]:
    try:
        return storage.names(folder)
    except FileNotFoundError:
        return []


def _subfolders(storage: Storage, folder: str) -> list[str]:
    try:
        listed = storage.folders(folder)
    except FileNotFoundError:
        return []
    return [name for name in listed if manifest.SUBFOLDER.fullmatch(name) and not listed[name]]


def survey(storage: Storage, parent: str) -> Survey:
    try:
        with _messages.naming(parent):
            listed = storage.folders(parent) if parent else {}  # "" would list every bucket.
    except FileNotFoundError:
        return Survey([], [], [])
    found, bare = [], []
    troubles: list[CheckpointError] = []
    for name, is_link in sorted(listed.items()):
        folder = join(parent, name)
        try:
            found.append(Found(manifest.read(storage, folder).completed, not is_link, name))
        except manifest.Absent:
            bare += [] if is_link else [name]
        except manifest.Foreign as error:
            if _subfolders(storage, folder):
                troubles.append(manifest.Damaged(str(error)))
        except CheckpointError as error:
            # A folder that may not even be entered, such as lost+found, is someone else's.
            with contextlib.suppress(PermissionError):
                closed = isinstance(error.__cause__, PermissionError)
                if not closed or storage.exists(join(folder, manifest.NAME)):
                    troubles.append(error)
    found.sort()
    if found and parent in _newest:
        _newest[parent] = max(_newest[parent], found[-1].completed)
    return Survey(found, troubles, bare)
