"""The gate that every call passes: order, agreement, deadline and trace, each in one place."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from mpi4py import MPI

from mpicoll import _places
from mpicoll._collectives import disputes, queue
from mpicoll._collectives.call import Call, Settled
from mpicoll._collectives.mailbox import Mailbox
from mpicoll._collectives.queue import Queue, Task
from mpicoll._control.channel import Cause, Channel, Group, threaded, waiting_in
from mpicoll._control.stalls import Departed, Watch
from mpicoll._core import engine
from mpicoll._handles import Handle, seconds
from mpicoll._launch.settings import UNSET, Settings, checked_timeout
from mpicoll._pacing import pause
from mpicoll._trace import recorder
from mpicoll._transport import choice, notes
from mpicoll._transport.base import HostTransport, Transport
from mpicoll._transport.mpi import MpiTransport
from mpicoll._transport.shm import ShmTransport
from mpicoll._transport.steps import Steps, Waiting
from mpicoll._transport.topology import Topology
from mpicoll._transport.wire import Wire
from mpicoll.errors import Error

Operation = Callable[..., Steps[Any]]

_EAGER_BYTES = 1 << 20  # Larger calls are left to the worker at once, so that `start` is quick.

open_gates: dict["Gate", None] = {}


class Gate:
    """The state of one communicator. It owns both MPI communicators that it is given."""

    def __init__(
        self,
        private: MPI.Intracomm,
        public: MPI.Intracomm,
        channel: Channel,
        key: int,
        members: list[int],
        topology: Topology,
        settings: Settings,
    ) -> None:
        self.rank, self.size = private.Get_rank(), private.Get_size()
        self.public, self.topology, self.settings = public, topology, settings
        self.check, self.timeout = settings.check, settings.timeout
        self.guards = 0
        self.closed: str | None = None
        self.wire = Wire(private, key)
        self.mailbox = Mailbox(self.wire)
        self.host: HostTransport = MpiTransport(self.wire, range(self.size))
        self.report = ""
        self.lane: engine.Lane | None = None
        self._device: Transport | None = None
        # Collectives of the general path. The lane counts its own.
        self._issued = self._settled = 0
        self._in_use = threading.Lock()
        self._queue = Queue(self._release_lane, self.abandon)
        self._recorder = recorder(MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size())
        self.group = Group(channel, key, members, self._counts)
        open_gates[self] = None

    def connect(self) -> None:
        """Moves from MPI alone to the best transport. Collective."""

        def init(call: Call) -> Steps[tuple[HostTransport, str]]:
            call.opened = True
            return choice.choose(self.host, self.wire, self.topology, self.settings.transport)

        self.host, self.report = self._run(init, {}, self.settings.init_timeout, number=0)
        if isinstance(self.host, ShmTransport) and self._recorder is None:
            self.lane = engine.Lane(self.host.node, partial(self._await_lane, self.host), self.abandon)

    def run(self, operation: Operation, timeout: Any = UNSET, /, **arguments: Any) -> Any:
        """Makes a collective call, and gives its result."""
        return self._run(operation, arguments, timeout, number=None)

    def run_alone(self, operation: Operation, timeout: Any = UNSET, /, **arguments: Any) -> Any:
        """Makes a call that involves only some ranks, and does not queue behind collectives."""
        return self._run(operation, arguments, timeout, number=-1)

    def start(self, operation: Operation, timeout: Any = UNSET, /, **arguments: Any) -> Handle:
        return self._start(operation, arguments, timeout, number=None)

    def start_alone(self, operation: Operation, timeout: Any = UNSET, /, **arguments: Any) -> Handle:
        return self._start(operation, arguments, timeout, number=-1)
