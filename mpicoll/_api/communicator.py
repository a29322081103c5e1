"""The communicator."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TextIO, overload

import numpy as np
import numpy.typing as npt

from mpicoll._api.methods import Methods, OwnCalls, Starter
from mpicoll._base import locations, unfinished
from mpicoll._base.wildcard import ANY, Wildcard
from mpicoll._calls.messages import Message
from mpicoll._calls.objects import line_of
from mpicoll._core import engine
from mpicoll._launch.settings import checked_timeout, seconds
from mpicoll._launch.signals import SignalWatch
from mpicoll._layout import checked_shape
from mpicoll.errors import Error, _summary

if TYPE_CHECKING:
    from mpi4py import MPI

    from mpicoll._runtime.state import CommState

_PROBE_SLICE = 0.05  # Seconds, after which a timed probe answers other ranks' questions.


class Communicator(Methods):
    """A group of ranks and their calls. It comes from ``mpicoll.init`` or from ``split``."""

    __module__ = "mpicoll"

    start: Starter
    """``comm.start.allreduce(x)``, and so for each array call, gives a ``Handle`` at once."""

    def __init__(self, state: CommState) -> None:
        super().__init__(state, state.context)
        self._state: CommState = state
        self._own: OwnCalls = state.calls()
        self.start = Starter(state, state.context, starts=True)

    @property
    def rank(self) -> int:
        """This process's number, from 0 to ``size - 1``."""
        return self._state.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._state.size

    @property
    def local_rank(self) -> int:
        """This rank's number among those on its node."""
        return self._state.nodes.local_rank

    @property
    def local_size(self) -> int:
        """The number of ranks on this node."""
        return len(self._state.nodes.local)

    @property
    def node_rank(self) -> int:
        """This node's number. Nodes are in the order of their lowest ranks."""
        return self._state.nodes.node

    @property
    def node_count(self) -> int:
        """The number of nodes."""
        return len(self._state.nodes.nodes)

    @property
    def timeout(self) -> float | None:
        """The seconds that a call may wait, or None for no limit. It can be set."""
        return self._state.timeout

    @timeout.setter
    def timeout(self, limit: float | None) -> None:
        self._state.timeout = checked_timeout(limit, "Communicator")

    @property
    def mpi(self) -> MPI.Intracomm:
        """An mpi4py communicator of the same ranks, which carries no traffic of mpicoll's."""
        self._state.check_open("mpi")
        return self._state.public

    def probe(
        self,
        source: int | Wildcard | None = ANY,
        *,
        tag: int | Wildcard = ANY,
        timeout: float | None = None,
    ) -> Message | None:
        """The ``source`` and ``tag`` of the next message, or None after ``timeout`` seconds.

        Without a ``timeout``, the communicator's own applies, and raises ``CommTimeout``.
        """
        if timeout is None:
            return self._own.probe(source, tag)
        # With an end of its own, the wait is not in vain even if the peer has left.
        deadline = time.monotonic() + seconds(timeout, "probe")
        look = self._state.calls(starts=True, quiet=True).probe(source, tag)
        try:
            while not look.done() and (left := deadline - time.monotonic()) > 0:
                if engine.wait_any([look], min(left, _PROBE_SLICE), False) < 0:
                    self._state.group.channel.serve()
        finally:
            engine.cancel(look, False)
        self._state.end_daemon()
        found: Message | None = look.wait()
        if found is None:
            self._state.note_probe(source, tag)
        return found

    def shared_empty(
        self, shape: int | Iterable[int], dtype: npt.DTypeLike = float
    ) -> npt.NDArray[Any]:
        """Like ``np.empty``, in memory that this node's ranks can read, so calls on it copy less.

        Not collective. A forked child shares the array with its parent instead of copying it.
        """
        shape, dtype = checked_shape(shape, "shared_empty: shape"), np.dtype(dtype)
        if dtype.hasobject:
            raise TypeError(f"shared_empty: dtype {dtype} holds objects, which cannot be shared")
        return self._state.shared_empty(shape, dtype)

    def print(
        self,
        *values: Any,
        rank: int | None = 0,
        sep: str | None = " ",
        end: str | None = "\n",
        file: TextIO | None = None,
        flush: bool = True,
    ) -> None:
        """Prints a whole line on one rank. ``rank=None`` is collective, and prints all in order.

        The other options are those of the built-in, but the line is always flushed.
        """
        if rank is None:
            _write("".join(self._own.print(values, sep, end) or ()), file)
        elif rank not in range(self.size):
            raise ValueError(f"print: rank is {rank!r}, but must be None or 0 to {self.size - 1}")
        elif rank == self.rank:
            _write(line_of(values, sep, end), file)

    def select_device(self) -> int:
        """Makes a GPU of this node current, a different one on each rank if there are enough.

        Collective. Gives CuPy's number for the device.
        """
        from mpicoll._backends.gpu import devices

        views = self.allgather_object(devices.view())
        return devices.select(views, self._state.nodes.node_of, self.rank)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Makes an exception in the block catchable on all ranks: the others get ``PeerError``.

        Collective. The communicator stays usable if the others were only in its collectives.
        """
        state = self._state
        state.check_open("guard")
        state.guards += 1
        try:
            yield
        except Exception as error:
            with contextlib.suppress(Error):  # This rank's own error says more than any it causes.
                while self._own.guard(state.guards, True, error):
                    pass
            raise
        else:
            self._own.guard(state.guards, False, None)
        finally:
            state.guards -= 1

    def watch_signal(self, signum: int) -> SignalWatch:
        """Catches a signal. The collective ``requested()`` turns true on all ranks at one call."""
        return SignalWatch(signum, lambda seen: bool(self.allreduce(seen, "or")))

    @overload
    def split(self, color: int | str, key: int = 0) -> Communicator: ...
    @overload
    def split(self, color: int | str | None, key: int = 0) -> Communicator | None: ...
    def split(self, color: int | str | None, key: int = 0) -> Communicator | None:
        """A communicator of the ranks with this color, in order of ``key``. None gives None.

        So does ``MPI.UNDEFINED``.
        """
        child = self._state.split(color, key)
        return None if child is None else Communicator(child)

    def close(self) -> None:
        """Finishes started calls and frees the communicator. It never finalises MPI."""
        unfinished.finish(self)
        self._state.close(f"closed the communicator at {locations.caller()}")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._state.close(f"closed the communicator after {_summary(error)}", reported=True)

    def __repr__(self) -> str:
        state = "closed" if self._state.closed else f"transport {self._transport_name}"
        return f"<mpicoll.Communicator: rank {self.rank} of {self.size}, {state}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        """Itself, so that what holds it can be copied. ``split(0)`` makes another."""
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a Communicator belongs to its process, and cannot be pickled")

    @property
    def _transport_report(self) -> str:
        return self._state.site.transport

    @property
    def _transport_name(self) -> str:
        return self._transport_report.partition(",")[0]

    def _whereabouts(self, ranks: Iterable[int]) -> dict[int, str]:
        """Where each rank's code is now. It waits a short time for the answers."""
        ranks = list(ranks)
        answers = self._state.group.ask(ranks)
        return {rank: str(answers.get(rank, "gave no answer")) for rank in ranks}

    def _departed(self, ranks: Iterable[int]) -> list[int]:
        """Those known to have left. The news takes a moment, so a long wait asks repeatedly."""
        group, ranks = self._state.group, list(ranks)
        group.watch(ranks)
        group.channel.serve()
        return [rank for rank in ranks if rank in group.departures]


def _write(text: str, file: TextIO | None) -> None:
    """In one piece, so that another rank's output cannot cut into it."""
    if text:
        file = sys.stdout if file is None else file
        file.write(text)
        file.flush()
