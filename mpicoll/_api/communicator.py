"""The communicator."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import numpy.typing as npt

from mpicoll._api.methods import ArrayMethods
from mpicoll._base import locations, unfinished
from mpicoll._base.wildcard import ANY, Wildcard
from mpicoll._collectives import agreements, disputes, from_root, messages, objects, totals
from mpicoll._collectives.messages import Message
from mpicoll._core import engine
from mpicoll._launch.settings import UNSET, checked_timeout
from mpicoll._launch.signals import SignalWatch
from mpicoll._layout import checked_shape
from mpicoll._transport import arena
from mpicoll.errors import Error

if TYPE_CHECKING:
    from mpi4py import MPI

    from mpicoll._collectives.gate import Gate

_ROUTED = ("redistribute", "exchange_halo")
_EXACT = ("exact_sum", "exact_dot", "exact_vdot")


class Starter(ArrayMethods):
    """``comm.start``: the same calls, which return a ``Handle`` at once."""

    def __init__(self, gate: Gate) -> None:
        self._submit = gate.start


class Communicator(ArrayMethods):
    """A group of ranks and their calls. It comes from ``mpicoll.init`` or from ``split``."""

    __module__ = "mpicoll"

    def __init__(self, gate: Gate) -> None:
        self._gate, self._submit = gate, gate.run
        self._start = Starter(gate)
        self._transport_name, self._transport_report = gate.host.name, gate.report
        # A shortcut hides its method, and calls it for whatever the lane cannot serve.
        if gate.lane is not None and gate.routes is not None:
            for name in gate.lane_calls:
                method = getattr(self, name)
                shortcut = engine.Shortcut(gate.lane, name, method)
                setattr(self, name, functools.update_wrapper(shortcut, method))
            for name in _ROUTED:
                setattr(self, name, getattr(gate.routes, name)(getattr(self, name)))
            for name in _EXACT:
                setattr(self, name, totals.exact_on_lane(gate.lane, getattr(self, name)))

    @property
    def rank(self) -> int:
        """This process's number, from 0 to ``size - 1``."""
        return self._gate.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._gate.size

    @property
    def local_rank(self) -> int:
        """This rank's number among those on its node."""
        return self._gate.topology.local_rank

    @property
    def local_size(self) -> int:
        """The number of ranks on this node."""
        return len(self._gate.topology.local)

    @property
    def node_rank(self) -> int:
        """This node's number. Nodes are in the order of their lowest ranks."""
        return self._gate.topology.node

    @property
    def node_count(self) -> int:
        """The number of nodes."""
        return len(self._gate.topology.nodes)

    @property
    def timeout(self) -> float | None:
        """The seconds that a call may wait, or None for no limit. It can be set."""
        return self._gate.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._gate.timeout = checked_timeout(seconds, "Communicator")

    @property
    def mpi(self) -> MPI.Intracomm:
        """An mpi4py communicator of the same ranks, which carries no traffic of mpicoll's."""
        self._gate.check_open("mpi")
        return self._gate.public

    @property
    def start(self) -> Starter:
        """``comm.start.allreduce(x)``, and so for each array call, gives a ``Handle`` at once."""
        return self._start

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
        found: Message | None = self._submit(
            messages.probe, source=source, tag=tag, timeout=timeout
        )
        return found

    def broadcast_object(self, obj: Any = None, *, root: int = 0) -> Any:
        """A copy of the root's object, by pickle."""
        return self._submit(objects.broadcast_object, _obj=obj, root=root)

    def allgather_object(self, obj: Any) -> list[Any]:
        """The ranks' objects, in rank order."""
        gathered: list[Any] = self._submit(objects.allgather_object, _obj=obj)
        return gathered

    def gather_object(self, obj: Any, *, root: int = 0) -> list[Any] | None:
        """The ranks' objects on ``root``, and None elsewhere."""
        gathered: list[Any] | None = self._submit(objects.gather_object, _obj=obj, root=root)
        return gathered

    def scatter_object(self, objs: Iterable[Any] | None = None, *, root: int = 0) -> Any:
        """The root's ``objs[rank]``."""
        return self._submit(objects.scatter_object, _objs=objs, root=root)

    def send_object(self, obj: Any, dest: int | None, *, tag: int = 0) -> None:
        """Like ``send``, for any object that can be pickled."""
        self._submit(messages.send_object, _obj=obj, dest=dest, tag=tag)

    def recv_object(
        self,
        source: int | Wildcard | None,
        *,
        tag: int | Wildcard = 0,
        timeout: float | None = UNSET,
    ) -> Any:
        """Like ``recv``, for what ``send_object`` sent."""
        return self._submit(messages.recv_object, source=source, tag=tag, timeout=timeout)

    def share(self, x: Any = None, *, root: int = 0) -> npt.NDArray[Any]:
        """The root's array, read-only, in host memory that each node holds once."""
        shared: npt.NDArray[Any] = self._submit(from_root.share, x=x, root=root)
        return shared

    def shared_empty(
        self, shape: int | Iterable[int], dtype: npt.DTypeLike = float
    ) -> npt.NDArray[Any]:
        """Like ``np.empty``, in memory that this node's ranks can read, so calls on it copy less.

        Not collective. A forked child shares the array with its parent instead of copying it.
        """
        shape, dtype = checked_shape(shape, "shared_empty: shape"), np.dtype(dtype)
        if dtype.hasobject:
            raise TypeError(f"shared_empty: dtype {dtype} holds objects, which cannot be shared")
        return arena.empty(shape, dtype) if self._gate.reads_arenas else np.empty(shape, dtype)

    def print(self, *values: Any, rank: int | None = 0, sep: str = " ") -> None:
        """Prints a whole line on one rank. ``rank=None`` is collective, and prints all in order."""
        if rank is None:
            self._submit(objects.print, _values=values, _sep=sep)
        elif rank not in range(self.size):
            raise ValueError(f"print: rank is {rank!r}, but must be None or 0 to {self.size - 1}")
        elif rank == self.rank:
            objects.write(objects.line_of(values, sep))

    def select_device(self) -> int:
        """Makes a GPU of this node current, a different one on each rank if there are enough.

        Collective. Gives CuPy's number for the device.
        """
        from mpicoll._gpu import devices

        views = self.allgather_object(devices.view())
        return devices.select(views, self._gate.topology.node_of, self.rank)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Makes an exception in the block catchable on all ranks: the others get ``PeerError``.

        Collective. The communicator stays usable if the others were only in its collectives.
        """
        gate = self._gate
        gate.check_open("guard")
        gate.guards += 1
        try:
            yield
        except Exception as error:
            with contextlib.suppress(Error):  # This rank's own error says more than any it causes.
                while gate.run(agreements.guard, _error=error):
                    pass
            raise
        else:
            gate.run(agreements.guard, _error=None)
        finally:
            gate.guards -= 1

    def watch_signal(self, signum: int) -> SignalWatch:
        """Catches a signal. The collective ``requested()`` turns true on all ranks at one call."""
        return SignalWatch(signum, lambda seen: bool(self.allreduce(seen, "or")))

    def split(self, color: int | str | None, key: int = 0) -> Communicator | None:
        """A communicator of the ranks with this color, in order of ``key``. None gives None."""
        number, ranks = self._gate.run(agreements.split, color=color, key=key)
        child = self._gate.child(number, ranks)
        return None if child is None else Communicator(child)

    def close(self) -> None:
        """Finishes started calls and frees the communicator. It never finalises MPI."""
        unfinished.finish(self)
        self._close(f"closed the communicator at {locations.caller()}")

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
            self._close(f"closed the communicator after {disputes.summary(error)}", reported=True)

    def __repr__(self) -> str:
        state = "closed" if self._gate.closed else f"transport {self._transport_name}"
        return f"<mpicoll.Communicator: rank {self.rank} of {self.size}, {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Communicator belongs to its process, and cannot be pickled or copied")

    def _close(self, how: str, reported: bool = False) -> None:
        self._gate.close(how, reported)
        for name in (*self._gate.lane_calls, *_ROUTED, *_EXACT):
            vars(self).pop(name, None)

    def _whereabouts(self, ranks: Iterable[int]) -> dict[int, str]:
        """Where each rank's code is now. It waits a short time for the answers."""
        ranks = list(ranks)
        answers = self._gate.group.ask(ranks)
        return {rank: str(answers.get(rank, "gave no answer")) for rank in ranks}

    def _departed(self, ranks: Iterable[int]) -> list[int]:
        """Those known to have left. The news takes a moment, so a long wait asks repeatedly."""
        group, ranks = self._gate.group, list(ranks)
        group.watch(ranks)
        group.channel.serve()
        return [rank for rank in ranks if rank in group.departures]
