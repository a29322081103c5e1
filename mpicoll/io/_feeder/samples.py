"""What a reader is asked for, and what it gives."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mpicoll._api.communicator import Communicator
from mpicoll.io import _messages


@dataclass(frozen=True)
class Variable:
    """The arguments of ``feed`` for one name, checked."""

    path: str
    #: Of the array, in a file that can hold several.
    name: str | None
    dims: tuple[int, ...]
    dtype: np.dtype[Any] | None
    skip_lines: int
    decimal: str | None
    columns: tuple[int | str, ...] | None
    missing: float | None
    decode: bool
    #: Whether its samples go with those of another file, so that a row's place matters.
    is_paired: bool

    @property
    def size(self) -> int:
        """The values in a sample."""
        return math.prod(self.dims)

    def places(self, names: Sequence[str], width: int) -> tuple[int, ...]:
        """The numbers of its ``columns`` in a table of this width, which may have no names."""
        places, counts = [], collections.Counter(names)
        numbers = {name: at for at, name in enumerate(names)}
        for column in self.columns or ():
            if isinstance(column, int) and -width <= column < width:
                places.append(column % width)
            elif isinstance(column, str) and counts[column] == 1:
                places.append(numbers[column])
            else:
                problem = "several columns named" if column in names else "no column"
                held = f", or named {_messages.listing(names)}" if names else ""
                raise ValueError(
                    f"{self.path} has {problem} {column!r}. Its columns are 0 to {width - 1}"
                    f"{held}. columns can be a dict, with entries for the variables that need it."
                )
        if len(set(places)) < len(places):
            raise ValueError(f"columns is {list(self.columns or ())}, which has a column twice.")
        if self.size % len(places) and len(places) % self.size:
            raise ValueError(
                f"columns chooses {len(places)} of {self.path}, but dims is {self.dims}, so "
                "samples would mix the rows."
            )
        return tuple(places)


class Share(NamedTuple):
    """A file is dealt out in rounds, in each of which every rank in turn takes one batch."""

    batch_size: int
    rank: int
    ranks: int

    @property
    def round_size(self) -> int:
        return self.batch_size * self.ranks

    def among(self, samples: int) -> int:
        """How many of the file's first ``samples`` are this rank's."""
        rounds, rest = divmod(samples, self.round_size)
        last = min(max(rest - self.rank * self.batch_size, 0), self.batch_size)
        return rounds * self.batch_size + last

    def in_file(self, index: int) -> int:
        """The place in the file of this rank's sample number ``index``."""
        rounds, rest = divmod(index, self.batch_size)
        return rounds * self.round_size + self.rank * self.batch_size + rest


class Piece(NamedTuple):
    """The outcome of one read."""

    #: This rank's samples, from where the last read stopped up to ``stop``.
    samples: NDArray[Any]
    #: Counts all ranks' samples. It falls short only at the end of the file, or at an error.
    stop: int
    error: Exception | None = None
    #: Gives the true piece, if the rest of the work is for the caller's thread.
    finish: Callable[[], Piece] | None = None


class Team(NamedTuple):
    """What a reader needs in order to work with the other ranks."""

    comm: Communicator
    call: str
    path: str
    #: Runs work on the thread that reads ahead.
    submit: Callable[[Callable[[], Any]], Future[Any]]


class Samples(Protocol):
    variable: Variable
    #: The number of samples, if it is known before they are read.
    length: int | None

    def read(self, start: int, stop: int) -> Piece:
        """Reads on from sample ``start``, where the last read stopped. Both begin a round."""

    def ending(self) -> str:
        """The file and the place of its last sample, for a message."""


def convert(stored: NDArray[Any], dtype: np.dtype[Any]) -> tuple[NDArray[Any], int | None]:
    """The values as ``dtype``, and the index of the first that more than rounding has changed."""
    with np.errstate(all="ignore"):
        values = stored.astype(dtype, copy=False)
        if np.can_cast(stored.dtype, dtype):
            return values, None
        if dtype.kind in "fc":
            changed = np.isfinite(stored) & ~np.isfinite(values)
        else:
            changed = values != stored
            if stored.dtype.kind == "f" and dtype.kind != "b":
                # A cast that saturates at 2**63 - 1 compares equal to the float 2**63.
                changed |= stored >= np.float64(np.iinfo(dtype).max + 1)
    return values, int(changed.argmax()) if changed.any() else None
