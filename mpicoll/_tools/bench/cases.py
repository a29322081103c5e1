"""What a suite is made of: cases, each a contest among ways to do the same work."""

import contextlib
import functools
import platform
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpicoll._api.communicator import Communicator
from mpicoll._tools.bench import units


class Skip(Exception):
    """Raised on all ranks alike by a suite or a set-up that cannot run here, with the reason."""


@dataclass(frozen=True)
class Contender:
    """One way to do a case's work.

    A *span* is ``prepare``, ``call``, ``verify``, of which only ``call`` is timed. A *turn* is
    one or more spans in a row by one contender.
    """

    name: str
    call: Callable[[], Any]
    #: Given what ``call`` returned, reads the whole result and says whether it is right.
    verify: Callable[[Any], object]
    #: Writes the input. It gets a number that is the same on all ranks and new for each span, to
    #: put into the data so that a stale result fails.
    prepare: Callable[[int], object] = lambda span: None
    #: How many operations ``call`` makes. Times are reported for one.
    calls: int = 1
    #: Entered on all ranks around each turn, untimed.
    turn: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    #: A yardstick, such as a plain copy, which does other work and so is never the best peer.
    yardstick: bool = False


@dataclass(frozen=True)
class Meter:
    """Measures something other than time, of which less is better."""

    unit: str
    #: Makes the call, and gives this rank's figure and the call's result.
    measure: Callable[[Callable[[], Any]], tuple[float, Any]]


@dataclass(frozen=True)
class Case:
    """One row of a table. All ranks must list the same cases and contenders in the same order."""

    name: str
    nbytes: int
    #: A generator function that allocates, yields the contenders once, and cleans up. The first
    #: contender is mpicoll, with which the others are compared.
    setup: Callable[[], Iterator[Sequence[Contender]]]
    #: Only rank 0 runs spans. The others enter each ``turn``, where they may serve it, then sleep.
    solo: bool = False
    #: With a meter, each contender runs one span, cold, and the largest rank's figure counts.
    meter: Meter | None = None


class Bench:
    """What a suite is given. ``mpi`` is a plain mpi4py communicator of the same ranks."""

    def __init__(
        self,
        comm: Communicator,
        *,
        quick: bool = False,
        sizes: Sequence[int] = (),
        scratch: Path = Path(),
    ) -> None:
        self.comm = comm
        self.mpi = comm.mpi
        self.rank = comm.rank
        self.size = comm.size
        self.quick = quick
        self._sizes = sizes
        self._scratch = scratch
        self._made: Path | None = None

    def sizes(self, *full: int, quick: Sequence[int]) -> Sequence[int]:
        """The sizes in bytes to run: the user's, or else the suite's for a full or a quick run."""
        return self._sizes or (quick if self.quick else full)

    def need_memory(self, nbytes: int) -> None:
        """Skips the case unless every host has this much free for each of its ranks."""
        places = self.mpi.allgather((platform.node(), _free_memory()))
        sharing = Counter(host for host, _ in places)
        if any(free < nbytes * sharing[host] for host, free in places):
            raise Skip(f"it needs {units.spell_bytes(nbytes)} of free memory for each rank")

    @functools.cached_property
    def folder(self) -> Path:
        """An empty folder for all ranks, removed after the run. Its first use is collective."""
        if self.rank == 0:
            self._made = Path(
                tempfile.mkdtemp(prefix="mpicoll-bench-", dir=self._scratch)
            ).resolve()
        return Path(self.mpi.bcast(self._made))

    def remove_folder(self) -> None:
        if self._made:
            shutil.rmtree(self._made, ignore_errors=True)


def _free_memory() -> int:
    text = Path("/proc/meminfo").read_text()
    return int(text.partition("MemAvailable:")[2].split()[0]) * units.KiB


def batch(
    expression: str,
    rounds: Sequence[Mapping[str, object]],
    common: Mapping[str, object] | None = None,
) -> Callable[[], Any]:
    """A call that evaluates an expression once with each round's names, and lists the values.

    The loop is compiled, as ``timeit`` does it, because a function call around each operation
    would be a large part of a time well under a microsecond.
    """
    names = [name for name in compile(expression, "<batch>", "eval").co_names if name in rounds[0]]
    scope = {"_rounds": [tuple(each[name] for name in names) for each in rounds]}
    call: Callable[[], Any] = eval(
        f"lambda: [{expression} for [{', '.join(names)}] in _rounds]", {**(common or {}), **scope}
    )
    return call
