"""What a reader is asked for, and what it gives."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Variable:
    """The arguments of ``feed`` for one name, checked."""

    path: str
    dims: tuple[int, ...]
    dtype: np.dtype[Any] | None
    skip_lines: int
    decimal: str | None

    @property
    def size(self) -> int:
        """The values in a sample."""
        return math.prod(self.dims)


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


class Reader(Protocol):
    variable: Variable
    #: The number of samples, if it is known before they are read.
    length: int | None

    def read(self, start: int, stop: int) -> Piece:
        """Reads on from sample ``start``, where the last read stopped. Both begin a round."""

    def ending(self) -> str:
        """The file and the place of its last sample, for a message."""
