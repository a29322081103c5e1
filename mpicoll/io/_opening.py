"""Ranks that each open a path prove that they have opened the same version of the file.

They compare stamps. If those differ, the file may just have been replaced, so they open it again.
If each then sees what it saw before, they have copies of their own, whose contents are compared.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors
from mpicoll._base.collective_errors import agree_and_decide
from mpicoll.errors import MismatchError
from mpicoll.io._arrays.dataset import Dataset
from mpicoll.io._arrays.dtypes import DType
from mpicoll.io._formats.versions import Stamp, Version

_REMEDY = "Every rank must see the same file, and it must not change while it is read."
_ATTEMPTS = 6
# Larger copies are compared only once, and not at all if they have one size and one date.
_ALWAYS_COMPARED = 64 << 20
_found_equal: collections.deque[frozenset[Stamp]] = collections.deque(maxlen=64)

#: The shape to which to cut an array that is growing, or None.
Limit: TypeAlias = tuple[int, ...] | None


class Opened(NamedTuple):
    """What a rank has found at a path."""

    versions: Sequence[Version]
    shape: tuple[int, ...] = ()
    #: What else must be the same on all ranks.
    dtype: DType | None = None
    chunks: tuple[int, ...] | None = None
    #: What may differ. The ranks are told whether it does.
    signature: object = None

    @classmethod
    def of(cls, versions: Sequence[Version], array: Dataset) -> Opened:
        return cls(versions, array.shape, array.dtype, array.chunks)

    def check(self) -> None:
        """Raises unless all that has been read so far is of these versions."""
        for version in self.versions:
            version.check()


class _Seen(NamedTuple):
    stamps: list[tuple[str, Stamp]]
    may_grow: bool
    found: Opened  # Without its versions.


class _Verdict(NamedTuple):
    again: dict[str, Limit]
    #: For each file of which there are copies, the rank that reads each copy.
    copies: dict[str, dict[Stamp, int]]
    alike: Sequence[str] = ()


def open_alike(
    comm: Communicator | None,
    call: str,
    keys: Sequence[str],
    open_some: Callable[[Mapping[str, Limit]], Mapping[str, Opened]],
) -> Sequence[str]:
    """Calls ``open_some``, with all keys and then with those that ranks see differently.

    Gives the keys that have a signature, and the same one on all ranks.
    """
    if collective_errors.place(comm)[1] == 1:
        collective_errors.run(comm, call, lambda: open_some(dict.fromkeys(keys)))
        return ()
    opened: dict[str, Opened] = {}
    judge = _Judge()
    verdict = _Verdict(dict.fromkeys(keys), {})

    def step() -> tuple[collective_errors.Settings, object]:
        opened.update(open_some(verdict.again))
        return {}, {key: _seen(each) for key, each in opened.items()}

    while verdict.again:
        verdict = agree_and_decide(comm, call, step, judge.conclude, _REMEDY, anywhere=True)
    if verdict.copies:
        versions = {each.name: each for found in opened.values() for each in found.versions}
        _compare_copies(comm, call, versions, verdict.copies)
    return verdict.alike


def _seen(opened: Opened) -> _Seen:
    stamps = [(each.name, each.stamp) for each in opened.versions]
    may_grow = any(each.may_grow for each in opened.versions)
    return _Seen(stamps, may_grow, opened._replace(versions=()))


class _Judge:
    """Rank 0's part."""

    def __init__(self) -> None:
        self._attempts = 0
        self._before: dict[str, dict[Stamp, int]] = {}

    def conclude(self, said: list[collective_errors.Opening]) -> _Verdict:
        self._attempts += 1
        may_retry = self._attempts < _ATTEMPTS
        by_key = {key: [each.extra[key] for each in said] for key in said[0].extra}
        unlike = _unlike(by_key)
        before, self._before = self._before, unlike
        if changing := [name for name in unlike if unlike[name] != before.get(name)]:
            if not may_retry:
                raise _different(said, changing[0], _stamps_of(said, changing[0]))
            keys = [key for key, seen in by_key.items() if unlike.keys() & dict(seen[0].stamps)]
            return _Verdict(dict.fromkeys(keys or by_key), {})

        again: dict[str, Limit] = {}
        alike = []
        for key, seen in by_key.items():
            found = [each.found for each in seen]
            if found[0].signature is not None and all(x == found[0] for x in found):
                alike.append(key)
            if len({(each.dtype, each.chunks, each.shape) for each in found}) == 1:
                continue
            is_growing = len({(each.dtype, each.chunks, len(each.shape)) for each in found}) == 1
            if not (may_retry and is_growing and any(each.may_grow for each in seen)):
                arrays = [f"{x.dtype} of shape {x.shape}, with chunks {x.chunks}" for x in found]
                raise collective_errors.disagreement(said, "the array", arrays, _REMEDY)
            again[key] = tuple(map(min, zip(*(each.shape for each in found), strict=True)))
        return _Verdict(again, {n: held for n, held in unlike.items() if _in_doubt(held)}, alike)


def _unlike(by_key: Mapping[str, list[_Seen]]) -> dict[str, dict[Stamp, int]]:
    """The files that have several stamps, with the first rank that saw each."""
    holders: dict[str, dict[Stamp, int]] = {}
    growing: set[str] = set()
    for seen in by_key.values():
        for rank, each in enumerate(seen):
            for name, stamp in each.stamps:
                holders.setdefault(name, {}).setdefault(stamp, rank)
                if each.may_grow and stamp.inode is not None:
                    growing.add(name)
    return {
        name: held
        for name, held in holders.items()
        if len({stamp.inode for stamp in held} if name in growing else held) > 1
    }


def _in_doubt(stamps: Mapping[Stamp, int]) -> bool:
    if frozenset(stamps) in _found_equal:
        return False
    # Some file systems, such as those that mount a bucket, number a file anew on each node.
    (size, _), *others = {(stamp.size, stamp.modified) for stamp in stamps}
    return bool(others) or (size or 0) <= _ALWAYS_COMPARED


def _stamps_of(said: list[collective_errors.Opening], name: str) -> list[Hashable]:
    return [
        tuple(dict(seen.stamps).get(name) for _, seen in sorted(each.extra.items()))
        for each in said
    ]


def _compare_copies(
    comm: Communicator | None,
    call: str,
    versions: Mapping[str, Version],
    copies: Mapping[str, Mapping[Stamp, int]],
) -> None:
    rank = collective_errors.place(comm)[0]

    def step() -> tuple[collective_errors.Settings, object]:
        own = {name: versions[name] for name in copies if name in versions}
        readers = {name: copies[name][each.stamp] for name, each in own.items()}
        digests = {name: own[name].digest() for name in own if readers[name] == rank}
        return {}, (readers, digests)

    def conclude(said: list[collective_errors.Opening]) -> None:
        for name in copies:
            digests = [said[each.extra[0].get(name, 0)].extra[1].get(name) for each in said]
            if len(set(digests)) > 1:
                raise _different(said, name, digests)
            if digests[0][0] > _ALWAYS_COMPARED:
                _found_equal.append(frozenset(copies[name]))

    agree_and_decide(comm, call, step, conclude, _REMEDY)


def _different(
    said: list[collective_errors.Opening], name: str, marks: list[Hashable]
) -> MismatchError:
    numbers = {mark: at for at, mark in enumerate(dict.fromkeys(marks), 1)}
    shown = [f"version {numbers[mark]}" for mark in marks]
    return collective_errors.disagreement(said, f"the content of {name}", shown, _REMEDY)
