"""Makes a file or a store appear whole or not at all. Rank 0 does this on behalf of all.

Each write has a claim: an empty file, without which it does not commit. The rule is that nothing
committed is ever cleaned up, whatever another job does at the same time.
"""

import abc
import contextlib
import hashlib
import os
import posixpath
import re
import secrets
from dataclasses import dataclass, replace
from posixpath import join

from mpicoll.io import _messages
from mpicoll.io._formats import zarr
from mpicoll.io._storage import Local, Remote, Storage, permissions, tidying

_DRAFT = re.compile(r"[0-9a-f]{16}")
_DISCARDED = re.compile(r"discarded-[0-9a-f]{16}")
_CLAIM_WITHIN = re.compile(r"\.pending-[0-9a-f]{16}")
_ASIDE = "replaced"


@dataclass(frozen=True)
class Draft(abc.ABC):
    target: str
    claim: str
    #: Where the ranks write.
    content: str

    def check(self, storage: Storage) -> None:
        """Comes last before the step that makes the content appear."""
        if not storage.exists(self.claim):
            raise self._overtaken()

    @abc.abstractmethod
    def commit(self, storage: Storage) -> None:
        """Makes the content appear, unless it was written at the target."""

    @abc.abstractmethod
    def finish(self, storage: Storage) -> None:
        """Tidies up after a commit."""

    def abandon(self, storage: Storage) -> None:
        """Tidies up after a failure, which may have come after the commit."""
        self.finish(storage)

    def _overtaken(self) -> OSError:
        return OSError(
            f"the draft of {self.target} was removed while it was being written. "
            "Only one job at a time may write to a path."
        )


def begin(storage: Storage, target: str, is_folder: bool, may_replace: bool) -> Draft:
    if isinstance(storage, Local):
        target = os.path.realpath(target)  # A link keeps leading to the data.
    with _messages.naming(target):
        if is_folder and storage.holds_objects:
            return InPlace.begin(storage, target)
        return Beside.begin(storage, target, is_folder, may_replace)


@dataclass(frozen=True)
class Beside(Draft):
    """A fresh folder in a hidden one beside the target, from which the content is renamed.

    The next write to the target removes the drafts that it finds, since their jobs may have been
    killed. It renames a draft's content before it removes any of it, so if that job is alive and
    commits, only one of the two gets the content.

    Where an upload appears in one step, the content goes straight to the target.
    """

    is_folder: bool
    may_replace: bool

    @classmethod
    def begin(cls, storage: Storage, target: str, is_folder: bool, may_replace: bool) -> Draft:
        parent, name = posixpath.split(target)
        digest = hashlib.blake2b(os.fsencode(name), digest_size=4).hexdigest()
        home = join(parent, f".{re.sub(r'[^0-9A-Za-z_.-]', '_', name[:60])}.{digest}.draft")

        def at(name: str) -> Beside:
            paths = join(home, name, "pending"), join(home, name, "content")
            return cls(target, *paths, is_folder, may_replace)

        draft = at(secrets.token_hex(8))
        with tidying(home), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for stale in filter(_DRAFT.fullmatch, storage.folders(home)):
                at(stale).finish(storage)
            draft._put_back(storage)
        replaces = _check_target(storage, target, is_folder)
        try:
            if isinstance(storage, Local) and storage.is_folder(parent):
                os.makedirs(draft._folder)  # A draft need not outlive a crash, so no sync.
            else:
                storage.make_folder(draft._folder)
            if replaces and isinstance(storage, Local):  # Others may have no right to the data.
                permissions.make_private(draft._folder)
            storage.make_claim(draft.claim)
            if isinstance(storage, Remote) and storage.uploads_whole:
                storage.check_uploads(draft.claim)
                return replace(draft, content=target)
        except BaseException:
            if storage.holds_objects or storage.is_folder(draft._folder):
                draft.abandon(storage)
            raise
        return draft

    @property
    def _folder(self) -> str:
        return posixpath.dirname(self.claim)

    @property
    def _home(self) -> str:
        return posixpath.dirname(self._folder)

    def commit(self, storage: Storage) -> None:
        if self.content == self.target:
            return
        with _messages.naming(self.target):
            self.check(storage)
            replaces = _check_target(storage, self.target, self.is_folder)
            # NFS may have answered the check from a cache, but only its server removes a file.
            if isinstance(storage, Local) and not storage.remove(self.claim, sync=False):
                raise self._overtaken()
            try:
                if replaces and isinstance(storage, Local):
                    self._inherit_permissions(storage)
                self._rename(storage)
            except FileNotFoundError as error:
                raise self._overtaken() from error

    def _inherit_permissions(self, storage: Local) -> None:
        if self.is_folder and (old := _root_metadata(storage, self.target)):
            new = join(self.content, zarr.METADATA[0])
            permissions.inherit_within(self.content, new, self.target, old)
        permissions.inherit(self.content, self.target)

    def _rename(self, storage: Storage) -> None:
        if self.may_replace and not self.is_folder:
            storage.move(self.content, self.target)
        elif not storage.move_if_free(self.content, self.target):
            if not (self.may_replace and _root_metadata(storage, self.target)):
                raise refusal(self.target, "is no longer free")
            if not storage.swap(self.content, self.target) and not (
                storage.move_if_free(self.target, join(self._home, _ASIDE))
                and storage.move_if_free(self.content, self.target)
            ):
                raise self._overtaken()

    def finish(self, storage: Storage) -> None:
        with tidying(self._folder), contextlib.suppress(FileNotFoundError):
            storage.remove(self.claim)
            self._put_back(storage)
            if self.content != self.target:
                self._discard(storage, self.content)
            if not storage.holds_objects:
                storage.remove_if_empty(self._folder)
                for name in filter(_DISCARDED.fullmatch, storage.names(self._home)):
                    storage.remove_tree(join(self._home, name))
                storage.remove_if_empty(self._home)

    def _discard(self, storage: Storage, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if storage.is_folder(path):
                storage.move(path, join(self._home, f"discarded-{secrets.token_hex(8)}"))
            else:
                storage.remove(path)

    def _put_back(self, storage: Storage) -> None:
        """A store that was set aside goes only if its successor has arrived."""
        aside = join(self._home, _ASIDE)
        with contextlib.suppress(FileNotFoundError):
            if not self.is_folder or not storage.exists(aside):
                return
            is_back = storage.move_if_free(aside, self.target)
            if not is_back and _root_metadata(storage, self.target):
                self._discard(storage, aside)


@dataclass(frozen=True)
class InPlace(Draft):
    """A Zarr store in an object store, which cannot rename. The root's metadata commits it.

    Two jobs would overwrite each other's chunks, and a job cannot tell whether another is alive.
    So each makes its claim within the target, and goes on only if it then finds nothing else there.
    """

    @classmethod
    def begin(cls, storage: Storage, target: str) -> Draft:
        draft = cls(target, join(target, f".pending-{secrets.token_hex(8)}"), target)
        draft._check_alone(storage)
        storage.make_claim(draft.claim)
        try:
            draft._check_alone(storage)
        except BaseException:
            draft.finish(storage)
            raise
        return draft

    def _check_alone(self, storage: Storage) -> None:
        assert isinstance(storage, Remote)
        if not storage.exists(self.target):
            return
        if not storage.is_folder(self.target):
            raise refusal(self.target, "is a file")
        names = set(storage.names(self.target)) - {posixpath.basename(self.claim)}
        if not names.isdisjoint(zarr.METADATA):
            raise refusal(self.target, "is a store that an object store cannot replace in one step")
        if any(map(_CLAIM_WITHIN.fullmatch, names)):
            raise refusal(self.target, "is being written by another job, or by one that was killed")
        if names and set(storage.files(self.target)) - {self.claim}:  # Azure keeps empty folders.
            raise refusal(self.target, "is a folder with other files than a Zarr store's")

    def commit(self, storage: Storage) -> None:
        """The root's metadata has done that."""

    def finish(self, storage: Storage) -> None:
        with tidying(self.claim):
            storage.remove(self.claim)

    def abandon(self, storage: Storage) -> None:
        assert isinstance(storage, Remote)
        with tidying(self.target):
            # One listing shows whose these files are, and whether they have been committed.
            files = storage.files(self.target)
            root = join(self.target, zarr.METADATA[0])
            if self.claim in files and root not in files and not storage.exists(root):
                storage.remove_many([path for path in files if path != self.claim])
            storage.remove(self.claim)


def _root_metadata(storage: Storage, folder: str) -> str | None:
    """The file that makes a folder a Zarr store."""
    return next(filter(storage.exists, (join(folder, name) for name in zarr.METADATA)), None)


def _check_target(storage: Storage, target: str, is_folder: bool) -> bool:
    """Whether there is anything to replace. Only a file replaces a file, and a store a store."""
    if not storage.exists(target):
        return False
    local = isinstance(storage, Local)
    if storage.is_folder(target) != is_folder:
        raise refusal(target, "is a file" if is_folder else "is a folder")
    if local and not is_folder and not os.path.isfile(target):
        raise refusal(target, "is not a regular file")
    if local and not os.access(target, os.W_OK):
        raise PermissionError(f"{target} is read-only, and was left alone.")
    if is_folder and not _root_metadata(storage, target) and storage.names(target):
        raise refusal(target, "is a folder with other files than a Zarr store's")
    return True


def refusal(target: str, problem: str) -> FileExistsError:
    return FileExistsError(f"{target} {problem}. It was left alone; remove it, or name another.")
