from collections.abc import Callable, Mapping, Sequence
from mmap import mmap
from typing import Any, TypeAlias

import numpy as np

# Its tag, shape, dtype and kind of value, and its data or the MPI tag on which that follows.
LaneLetter: TypeAlias = tuple[int, tuple[int, ...], np.dtype[Any], int, bytes | int]

def kernel(op: str, dtype: np.dtype[Any], /) -> int | None:
    """The vectorised kernel for a named op on a native dtype, if there is one."""

def fold(kernel: int, out: Any, sources: Sequence[Any], /) -> None:
    """Folds contiguous arrays from left to right. ``out`` may be one of them."""

def fold_bytes(kernel: int, bodies: Sequence[bytes], /) -> bytes: ...
def pack(parts: Sequence[Any], buffer: Any, /) -> None:
    """Fills a contiguous array with the bytes of the parts, each in C order."""

def unpack(parts: Sequence[Any], buffer: Any, /) -> None: ...
def segment_bytes(size: int, ring: int, /) -> int:
    """The shared memory that a ``Node`` of this many ranks needs."""

def set_arena(fd: int, address: int, nbytes: int, /) -> None:
    """Lets peers map the first bytes of this file, which this process has mapped at ``address``."""

def address(array: Any, /) -> int: ...
def are_plain(x: Any, out: Any, /) -> bool:
    """Whether both are contiguous, native, numeric and alike, and ``out`` is writable or None.

    They may be the same memory, but may not overlap otherwise.
    """

def give_way() -> None:
    """``sched_yield`` without the GIL."""

def read_letter(message: bytes, /) -> LaneLetter:
    """Of an MPI message that the lane has sent."""

class Node:
    def __new__(
        cls,
        memory: mmap,
        rank: int,
        size: int,
        ring: int,
        group: int,
        crowded: bool,
        direct_handicap: float,
        /,
    ) -> Node: ...
    def post(self, dest: int, tag: int, data: bytes, /) -> bool:
        """Sends a letter of at most 4 KiB, unless the ring is too full."""

    def collect(self) -> list[tuple[int, int, bytes | LaneLetter]]:
        """Each new letter's source, tag and content."""

    def arrive(self, digest: int, body: bytes, /) -> None: ...
    def arrived(self, spin: bool, /) -> bool: ...
    def absent(self) -> list[int]:
        """The ranks that this one is polling in vain."""

    def bodies(self) -> list[Any] | None:
        """None if digests differ. A body too long for its slot is replaced by its length."""

    # These four plan a job. The caller keeps the arrays alive until `advance` has finished it.
    def move(self, sends: Mapping[int, Any], recvs: Mapping[int, Any], cast: bool, /) -> None:
        """With ``cast``, this rank's sends to itself go to all, and receives come from casts."""

    def reduce(self, kernel: int, x: Any, out: Any, root: int, /) -> None:
        """A root of -1 means all ranks."""

    def reduce_scatter(self, kernel: int, pieces: Sequence[Any], out: Any, /) -> None: ...
    def scan(self, kernel: int, x: Any, out: Any, exclusive: bool, /) -> None: ...
    def advance(self) -> int:
        """0 if the job is finished, 1 if it has advanced, and 2 if it is stuck."""

    def read_directly(self) -> int:
        """How many bytes the kernel has read for this rank from its peers' memory."""

class Lane:
    """``wait(awaiting)`` sees out a wait that lasts; ``fail(error)`` hears of a broken call.

    Messages stay off the lane unless the lists ``started`` and ``unclaimed`` are empty.
    """

    def __new__(
        cls,
        node: Node,
        wait: Callable[[int], None],
        fail: Callable[[BaseException], None],
        started: list[Any],
        unclaimed: list[Any],
        /,
    ) -> Lane: ...
    @property
    def completed(self) -> int: ...
    @property
    def serving(self) -> str | None:
        """The name of the call that is on the lane."""

    def connect(self, *network: Any) -> None:
        """Lets calls reach other nodes. See ``_transport/lane.py``."""

    def poll(self, spin: bool, /) -> bool:
        """Whether what the lane awaits of other nodes has happened."""

    def correspondents(self) -> list[int]:
        """The ranks with which a message is still on its way."""

    def hold(self) -> bool:
        """Keeps new calls off the lane until ``release``, and tells whether one is on it."""

    def release(self) -> None: ...

class Route:
    """An exchange between views of ``x`` and of ``out``. It keeps none of them alive."""

    def __new__(
        cls,
        lane: Lane,
        digest: int,
        x: Any,
        out: Any,
        sends: Mapping[int, Any],
        recvs: Mapping[int, Any],
        /,
    ) -> Route: ...

class Shortcut:
    """Tries the lane, then ``method``; without one it then gives None.

    redistribute and exchange_halo take (route, x, out), and the exact sums take their limbs.
    """

    def __new__(cls, lane: Lane, name: str, method: Callable[..., Any] | None, /) -> Shortcut: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
