"""Puts a communicator's programs on the GPU, and waits for them where a call has to.

A blocking call runs on the caller's stream. A started one runs on the communicator's own, behind
what the caller had queued at the start: there, it neither waits for the caller's later work nor
holds that up.
"""

import contextlib
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

from mpicoll._backends.gpu import streams
from mpicoll._backends.gpu.base import DeviceTransport
from mpicoll._backends.gpu.deadline import InFlight
from mpicoll._backends.gpu.operands import Operands
from mpicoll._backends.gpu.order import LaunchOrder, of_current_gpu
from mpicoll._backends.gpu.program import Program
from mpicoll._base import devices
from mpicoll._base.arrays import cupy
from mpicoll._schedule.turn import Turn
from mpicoll.errors import Error


class Ready(NamedTuple):
    """A call that can no longer fail on this rank alone, short of a broken GPU."""

    place: devices.Captured
    operands: Operands | None  # None for a call that was offered.
    program: Program
    captured: bool = False  # It goes into a graph.
    goes_round: bool = False  # It has not got its GPU's turn, and so stays off NCCL.


class Launcher:
    def __init__(
        self, transport: DeviceTransport, id: int, sync: bool, report: Callable[[Error], None]
    ) -> None:
        """The transport's GPU must be the current one."""
        self._transport, self._id = transport, id
        self._in_flight = InFlight(transport, report)
        self._current_device = cupy().cuda.runtime.getDevice
        # Whether a blocking call returns without waiting for the GPU.
        self.queues = (transport.stream_ordered and not sync) or not transport.others
        self.takes_turns = transport.name == "nccl"  # With the other communicators on its GPU.
        self.order = of_current_gpu() if self.takes_turns else LaunchOrder()
        self.own_stream = cupy().cuda.Stream(non_blocking=True)
        self.graph_memory: list[object] = []

    def finish(self) -> None:
        self._in_flight.finish()

    def close(self, failed: bool) -> None:
        self._transport.close(failed or (self._transport.size > 1 and self._in_flight.busy))
        self.order.release(self._id)
        self.order.users.pop(self._id, None)

    def run(
        self, turn: Turn, ready: Ready, keeps_turn: bool, must_wait: bool = False
    ) -> list[Any] | None:
        """A call that ``keeps_turn`` has it for as long as it waits for the GPU."""
        device, stream, _, producers, *_ = ready.place
        waits = must_wait or ready.goes_round or not self.only_queues(turn) or None in producers
        if ready.goes_round:
            self._in_flight.finish()  # Nothing else orders it behind the communicator's calls.
        if turn.call.started and self._transport.others:
            stream = self.own_stream
        if not turn.call.started and device == self._current_device():
            self._launch(turn, ready, stream, waits, keeps_turn)
        else:
            with devices.using(device, stream):
                self._launch(turn, ready, stream, waits, keeps_turn)
        return ready.operands.values() if ready.operands else turn.call.offered[-1]

    def only_queues(self, turn: Turn) -> bool:
        return self.queues and not (turn.call.started and self._transport.others)

    def _launch(self, turn: Turn, ready: Ready, stream: Any, waits: bool, keeps_turn: bool) -> None:
        place, _, program, captured, goes_round = ready
        if captured:
            self._transport.captured = True
            with devices.graph_safe(self.graph_memory):
                for step in program.steps:
                    step()
            return devices.hand_back(stream, place.producers)
        about = None if waits else (turn.name, *turn.call.summary[2:])
        # The legacy stream is ordered with the streams that CuPy makes by default.
        held = ready if stream.ptr > devices.LEGACY else None
        behind = LaunchOrder() if goes_round else self.order
        event = self.queue(program, stream, behind, held, about)
        if self.takes_turns and not keeps_turn:
            self.order.release(self._id)
        if waits:
            try:
                peers = sorted(program.peers) or [turn.rank]
                streams.until(self._transport.host, event, peers, self._transport.check)
            except BaseException as error:
                raise self._broken(error, ready) from None
        elif place.producers:
            devices.hand_back(stream, place.producers)

    def queue(
        self, program: Program, stream: Any, order: LaunchOrder, held: object, about: Any
    ) -> Any:
        """Gives an event behind the program. The watchdog gets a call that it is told ``about``."""
        try:
            order.follow(stream)
            for step in program.steps:
                step()
            if about:
                event = self._in_flight.add(stream, held, (about, program))
            else:
                (event := self._transport.event).record(stream)
        except BaseException as error:
            raise self._broken(error, (program, held)) from None
        order.latest, program.has_run = (stream, get_ident(), event), True
        return event

    def _broken(self, error: BaseException, buffers: object) -> BaseException:
        with contextlib.suppress(RuntimeError):
            streams.hold(buffers)
        return self._in_flight.failure or error
