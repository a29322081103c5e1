"""Shares out a list of files among ranks."""

import heapq
import os
from collections.abc import Iterable
from typing import Literal, TypeVar

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors
from mpicoll.io import _fs, _messages

_File = TypeVar("_File", bound=_fs.Path)
_CALL = "shard_files"
_MOST_SHOWN = 3


def shard_files(
    comm: Communicator | None,
    files: Iterable[_File],
    *,
    by: Literal["count", "bytes"] = "count",
    fs: _fs.FileSystem | None = None,
) -> list[_File]:
    """This rank's share of ``files``, in rank 0's order. Each file goes to exactly one rank.

    Collective: all ranks list the same files, in any order. ``by="count"`` gives contiguous runs,
    the first ranks taking one more, and does not look at the files. ``by="bytes"`` balances their
    sizes. A share may be empty.
    """
    rank, size = collective_errors.place(comm)
    listed: dict[str, _File] = {}

    def check() -> dict[str, str]:
        if by not in ("count", "bytes"):
            raise ValueError(f'by must be "count" or "bytes", not {by!r}')
        listed.update(_by_name(files))
        return {"by": by}

    collective_errors.agree(comm, _CALL, check, "Pass the same value on every rank.")
    names = list(listed) if comm is None else _order_of_rank_0(comm, list(listed))
    each, extra = divmod(len(names), size)
    start = rank * each + min(rank, extra)
    mine = names[start : start + each + (rank < extra)]
    if by == "bytes":
        runs = collective_errors.gather(
            comm, _CALL, lambda: [_weigh(listed[name], fs) for name in mine]
        )
        owners = _balance([weight for run in runs for weight in run], size)
        mine = [name for name, owner in zip(names, owners, strict=True) if owner == rank]
    return [listed[name] for name in mine]


def _by_name(files: Iterable[_File]) -> dict[str, _File]:
    if isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable):
        raise TypeError(f"files must be a list of paths, such as glob.glob gives, not {files!r}")
    listed: dict[str, _File] = {}
    for file in files:
        name = _fs.spell(file)
        if "://" not in name and ".." not in name:  # "link/.." need not be "."
            name = os.path.normpath(name)
        if name in listed:
            raise ValueError(f"{name} is listed twice, so it would be read twice. List it once.")
        listed[name] = file
    return listed


def _order_of_rank_0(comm: Communicator, names: list[str]) -> list[str]:
    ordered: list[str] = comm.broadcast_object(names if comm.rank == 0 else None)
    mine, theirs = set(names), set(ordered)
    differences = [
        f"{verb} {_some(odd)}"
        for verb, odd in (("lacks", theirs - mine), ("adds", mine - theirs))
        if odd
    ]
    files = {"files": "; ".join(differences) or f"{len(ordered)} files"}
    remedy = (
        "Every rank must list the same files, in any order. "
        "If only rank 0 can list them, send its list with broadcast_object."
    )
    collective_errors.agree(comm, _CALL, lambda: files, remedy)
    return ordered


def _some(names: set[str]) -> str:
    more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    return ", ".join(heapq.nsmallest(_MOST_SHOWN, names)) + more


def _weigh(file: _fs.Path, fs: _fs.FileSystem | None) -> int:
    with _messages.naming(_fs.spell(file)):
        fs, name = _fs.resolve(file, fs)
        info = fs.info(name)
        weight = fs.du(name) if info["type"] == "directory" else info["size"]
        if weight is None:
            raise ValueError('its file system does not tell its size. Use by="count".')
        return int(weight)


def _balance(weights: list[int], size: int) -> list[int]:
    """Each file's rank. The largest file left goes to the rank that has the least so far."""
    loads = [(0, 0, rank) for rank in range(size)]
    owners = [0] * len(weights)
    for index in sorted(range(len(weights)), key=lambda index: -weights[index]):
        load, count, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + weights[index], count + 1, owners[index]))
    return owners
