"""Makes a file or a store appear whole or not at all. Rank 0 does this on behalf of all.

A draft is a fresh folder in a hidden one beside the target. It holds the content and a claim: an
empty file, without which it is not committed. The next write to the same target removes the drafts
of killed jobs, each one's claim first.
"""

import contextlib
import hashlib
import os
import posixpath
import re
import secrets
import stat
from posixpath import join
from typing import NamedTuple

from mpicoll.io import _together
from mpicoll.io._formats import zarr
from mpicoll.io._storage import Local, Storage, tidying

_DRAFT = re.compile(r"[0-9a-f]{16}")
_CLAIM = "pending"
_ASIDE = "replaced"


class Draft(NamedTuple):
    target: str
    folder: str
    is_folder: bool
    #: An object store cannot rename a folder, so there a new store is written where it will stay.
    in_place: bool

    @property
    def claim(self) -> str:
        return join(self.folder, _CLAIM)

    @property
    def content(self) -> str:
        return self.target if self.in_place else join(self.folder, "content")

    @classmethod
    def begin(cls, storage: Storage, target: str, is_folder: bool) -> "Draft":
        if isinstance(storage, Local):
            target = os.path.realpath(target)  # A link keeps leading to the data.
        parent, name = posixpath.split(target)
        digest = hashlib.blake2b(os.fsencode(name), digest_size=4).hexdigest()
        home = join(parent, f".{re.sub(r'[^0-9A-Za-z_.-]', '_', name[:60])}.{digest}.draft")
        in_place = is_folder and storage.holds_objects
        draft = cls(target, join(home, secrets.token_hex(8)), is_folder, in_place)
        with _together.naming(target):
            with tidying(home), contextlib.suppress(FileNotFoundError, NotADirectoryError):
                draft._put_back(storage)
                for stale in filter(_DRAFT.fullmatch, storage.folders(home)):
                    draft._replace(folder=join(home, stale)).remove(storage)
            draft._check_target(storage)
            storage.make_folder(draft.folder)
            with storage.create(draft.claim, 0):
                return draft

    def check(self, storage: Storage) -> None:
        if not storage.exists(self.claim):
            raise OSError(
                f"the draft of {self.target} was removed while it was being written. "
                "Only one job at a time may write to a path."
            )

    def commit(self, storage: Storage) -> None:
        with _together.naming(self.target):
            self.check(storage)
            if self.in_place:
                return
            self._check_target(storage)
            replaces = storage.exists(self.target)
            if replaces and isinstance(storage, Local):
                with contextlib.suppress(OSError):  # Not all file systems have modes.
                    os.chmod(self.content, stat.S_IMODE(os.stat(self.target).st_mode))
            if not (replaces and self.is_folder):
                storage.move(self.content, self.target)
            elif not storage.swap(self.content, self.target):
                storage.move(self.target, self._aside)
                storage.move(self.content, self.target)

    def remove(self, storage: Storage) -> None:
        """Whether it has been committed or not."""
        with tidying(self.folder):
            if self.in_place and storage.exists(self.claim) and not self._is_store(storage):
                storage.remove_tree(self.target)
            storage.remove(self.claim)
            self._put_back(storage)
            with contextlib.suppress(FileNotFoundError):
                storage.remove_tree(self.folder)
            storage.remove_if_empty(posixpath.dirname(self.folder))

    @property
    def _aside(self) -> str:
        return join(posixpath.dirname(self.folder), _ASIDE)

    def _put_back(self, storage: Storage) -> None:
        """A store that was set aside goes only if its successor has arrived."""
        if self.is_folder and not self.in_place and storage.exists(self._aside):
            if storage.exists(self.target):
                storage.remove_tree(self._aside)
            else:
                storage.move(self._aside, self.target)

    def _is_store(self, storage: Storage) -> bool:
        return any(storage.exists(join(self.target, name)) for name in zarr.METADATA)

    def _check_target(self, storage: Storage) -> None:
        """Only a file replaces a file, and only a store replaces a store."""
        target = self.target
        if not storage.exists(target):
            return
        local = isinstance(storage, Local)
        if storage.is_folder(target) != self.is_folder:
            problem = "is a file" if self.is_folder else "is a folder"
        elif local and not self.is_folder and not os.path.isfile(target):
            problem = "is not a regular file"
        elif local and not os.access(target, os.W_OK):
            raise PermissionError(f"{target} is read-only, and was left alone.")
        elif self.is_folder and not self._is_store(storage) and storage.names(target):
            problem = "is a folder with other files than a Zarr store's"
        elif self.in_place and self._is_store(storage):
            problem = "is a store that an object store cannot replace in one step"
        else:
            return
        raise FileExistsError(f"{target} {problem}. It was left alone; remove it, or name another.")
