"""What a series needs of its file, whatever the format."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from mpicoll.io._arrays.dataset import Info
from mpicoll.io._storage import Local, Storage
from mpicoll.io._writers.content import Held, Ranks

FOREIGN = "was not written by io.Series"


class File(ABC):
    """Rank 0 opens it, and the others get a copy, with which they can only ``put``.

    A step is written where no reader looks, and synced. Then one small write commits it.
    """

    path: str
    #: One step of each variable in time, as the format's ``describe`` gives it. Time is one.
    variables: dict[str, Info]

    @functools.cached_property
    def step_bytes(self) -> int:
        steps = self.variables.values()
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in steps if x.dtype is not None)

    @abstractmethod
    def read_times(self, storage: Storage, first: int = 0) -> list[float]: ...

    @abstractmethod
    def lock(self, storage: Local) -> AbstractContextManager[None]: ...

    @abstractmethod
    def is_unchanged(self, storage: Storage) -> bool:
        """Whether the file is as this object found it or left it."""

    def make_room(self, storage: Storage, step: int) -> None:  # noqa: B027
        """Comes before a ``put`` by several ranks."""

    @abstractmethod
    def put(
        self, ranks: Ranks, storage: Storage, step: int, time: float, arrays: Mapping[str, Held]
    ) -> None:
        """Collective. Writes a step that is not yet counted."""

    @abstractmethod
    def commit(self, storage: Storage, earlier: Sequence[float], time: float) -> None: ...

    @abstractmethod
    def cut(self, storage: Storage, count: int) -> None:
        """Keeps this many steps, and removes what there is of later ones."""

    def refresh(self, storage: Storage) -> None:  # noqa: B027
        """Makes this rank's node see a commit or a cut."""
