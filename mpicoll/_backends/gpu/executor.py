"""Runs the plans whose arrays are on a GPU, once the ranks have agreed on the host.

A blocking call runs on the caller's stream. A started one runs on the communicator's own, behind
what the caller had queued at the start: there, it neither waits for the caller's later work nor
holds that up.

Writing a call's program can fail on one rank, so the ranks meet again before they launch it. A call
that every rank has made before needs no such meeting: each says in the agreement that it is ready.
"""

import collections
import contextlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

from mpicoll._algorithms.gpu import Movement
from mpicoll._backends.gpu import order, streams
from mpicoll._backends.gpu.base import DeviceTransport
from mpicoll._backends.gpu.connect import connect
from mpicoll._backends.gpu.deadline import InFlight
from mpicoll._backends.gpu.movements import Movements
from mpicoll._backends.gpu.operands import Operands, Views, new_array
from mpicoll._backends.gpu.program import Program
from mpicoll._backends.gpu.transport import Host
from mpicoll._base import devices
from mpicoll._base.arrays import cupy
from mpicoll._core import engine
from mpicoll._launch.settings import Settings
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.turn import Turn
from mpicoll.errors import CommTimeout, Error

_MOST_PROGRAMS = 256
_UNPREPARED = int(engine.Flag.UNPREPARED)


class _Cached(NamedTuple):
    program: Program
    cuts: dict[int, Any]
    plan: Plan
    callback: int

    def suits(self, call: engine.Call) -> bool:
        """Whether the pieces, whose lengths may come from peers, are those that it moves."""
        return list(map(call.lengths, self.cuts)) == list(self.cuts.values())


class _Repeat(NamedTuple):
    """A blocking call that has been made on arrays at certain addresses."""

    results: Sequence[tuple[Any, ...]]  # What ``new_array`` takes for each array that it makes.
    programs: dict[tuple[int, ...], _Cached]  # By their addresses.


class _Ready(NamedTuple):
    """A call that can no longer fail on this rank alone, short of a broken GPU."""

    place: devices.Captured
    values: Callable[[], list[Any] | None]  # Gives the result. It keeps the arrays alive.
    program: Program
    captured: bool  # It goes into a graph.


class Executor:
    """One communicator's. It serves the GPU of its first call."""

    _transport: DeviceTransport
    _in_flight: InFlight
    _order: order.LaunchOrder

    def __init__(
        self, turn: Turn, id: int, settings: Settings, report: Callable[[Error], None]
    ) -> None:
        """``report`` hears, on any thread, of the failure of a call that has already returned."""
        self._host, self._settings, self._report = Host(turn.rank, turn.size), settings, report
        self._id = id
        self._gpu: int | None = None
        self._takes_turns = False  # With the other communicators on its GPU.
        self._programs: collections.OrderedDict[Hashable, _Cached] = collections.OrderedDict()
        self._repeats: dict[int, _Repeat] = {}  # By ``call.placement``.
        self._scratch: Any = None
        self._graph_memory: list[object] = []

    def offer(self, placement: int, idle: bool) -> tuple[bool, _Cached, Any, Any] | None:
        """Before the agreement: whether this rank is ready, the program, its stream and its result.

        A process is ``idle`` if it has no started collective under way.
        """
        if (repeat := self._repeats.get(placement)) is None or self._current_device() != self._gpu:
            return None
        stream, result, addresses = self._current_stream(self._gpu), None, ()
        if stream.ptr > devices.LEGACY and stream.is_capturing():
            return None
        if repeat.results:
            result = [new_array(*each) for each in repeat.results]
            addresses = tuple([array.data.ptr for array in result])
        if (cached := repeat.programs.get(addresses)) is None:
            return None
        ready = not self._takes_turns or (idle and self._order.has_one_caller())
        return ready, cached, stream, result

    def replay(self, call: engine.Call, offered: tuple[bool, _Cached, Any, Any]) -> bool:
        """Queues what was offered, if the ranks are all ready and none need wait for its GPU."""
        _, cached, stream, result = offered
        callback, flags, *about = call.summary
        if flags & _UNPREPARED or not self._queues or callback != cached.callback:
            return False
        if cached.cuts and not cached.suits(call):
            return False
        held = (call.device_arrays, result) if stream.ptr > devices.LEGACY else None
        self._queue(cached.program, stream, held, (cached.plan.name, *about))
        return True

    def run(self, turn: Turn, plan: Plan, movement: Movement) -> list[Any] | None:
        """Gives the arrays of the result, unless the caller has passed ``out``."""
        self._host.turn = turn
        try:
            return self._run(turn, plan, movement)
        finally:
            if self._takes_turns:
                self._order.release(self._id)
            del self._host.turn  # It would keep the call's arguments alive.

    def _run(self, turn: Turn, plan: Plan, movement: Movement) -> list[Any] | None:
        if self._gpu is None:
            self._connect(turn, turn.confirm(partial(self._place, turn, plan)))
        try:
            meet = self._agree if turn.call.flags & _UNPREPARED else self._prepare
            ready = meet(turn, plan, movement)
        except BaseException:
            self._forget()  # What has been prepared on this stream is ordered with no other.
            raise
        device, stream, _, producers, *_ = ready.place
        waits = not self._only_queues(turn) or None in producers
        if turn.call.started and self._transport.others:
            with devices.using(device, self._own_stream):
                self._launch(turn, ready, self._own_stream, True)
        elif not turn.call.started and device == self._current_device():
            self._launch(turn, ready, stream, waits)
        else:
            with devices.using(device, stream):
                self._launch(turn, ready, stream, waits)
        return ready.values()

    def _agree(self, turn: Turn, plan: Plan, movement: Movement) -> _Ready:
        """Returns once every rank has prepared the call, and may launch it."""
        error = None
        try:
            ready = self._prepare(turn, plan, movement)
        except Exception as raised:
            error = raised
        if not (self._takes_turns and self._order.acquire(turn, self._id, error is not None)):
            turn.confirm(partial(_raise, error))
        return ready

    def finish(self) -> None:
        """Waits for the work of calls that have returned, under their deadlines."""
        if self._gpu is not None:
            self._in_flight.finish()

    def close(self, failed: bool) -> None:
        if self._gpu is not None:
            self._transport.close(failed or (self._host.size > 1 and self._in_flight.busy))

    def _forget(self) -> None:
        self._programs.clear()
        self._repeats.clear()
        self._scratch = None

    def _only_queues(self, turn: Turn) -> bool:
        """Whether a call returns without waiting for the GPU."""
        return self._queues and not (turn.call.started and self._transport.others)

    def _place(self, turn: Turn, plan: Plan) -> devices.Captured:
        place: devices.Captured = turn.call.kept or devices.on(cupy().cuda.runtime.getDevice())
        if self._gpu not in (None, place.device):
            if plan.device:
                raise ValueError(
                    f"{turn.name}: {plan.gpus[place.device]} is on device {place.device}, but this "
                    f"communicator has been using device {self._gpu}; move the array, or give "
                    "that GPU a communicator from comm.split(0)"
                )
            place = devices.on(self._gpu)  # This rank has passed no array.
        if turn.call.started:
            return place._replace(stream=devices.on_any_thread(place.stream))
        return place

    def _connect(self, turn: Turn, place: devices.Captured) -> None:
        with devices.using(place.device, place.stream):
            try:
                self._transport = connect(self._host, self._id, self._settings.gpu_transport)
            except CommTimeout:
                raise
            except Error as error:
                raise turn.fail_together(error) from None
            transport, cuda = self._transport, cupy().cuda
            queues = transport.stream_ordered and not self._settings.gpu_sync
            self._queues = queues or not transport.others  # In a blocking call.
            self._order = (
                order.of_current_gpu() if transport.name == "nccl" else order.LaunchOrder()
            )
            self._takes_turns = transport.name == "nccl"
            self._in_flight = InFlight(self._transport, self._report)
            self._own_stream = cuda.Stream(non_blocking=True)
            self._current_device = cuda.runtime.getDevice
            self._gpu, self._current_stream = place.device, cuda.get_current_stream

    def _prepare(self, turn: Turn, plan: Plan, movement: Movement) -> _Ready:
        call = turn.call
        if call.offered:
            _, cached, stream, result = call.offered
            if cached.callback == call.callback and cached.suits(call):
                place = devices.Captured(self._transport.device, stream, [call.device_arrays], ())
                return _Ready(place, lambda: result, cached.program, False)
        place = self._place(turn, plan)
        with devices.using(place.device, place.stream):
            if place.started is None and devices.capturing(place.stream):
                return self._prepare_for_graph(turn, plan, movement, place)
            operands = Operands(plan, call)
            if call.started and self._transport.others:
                self._change_stream(place, operands)
            cached = self._program(plan, movement, operands, call)
            return _Ready(place, operands.values, cached.program, False)

    def _program(
        self, plan: Plan, movement: Movement, operands: Operands, call: engine.Call
    ) -> _Cached:
        key = plan, call.callback, operands.key()
        cached = self._programs.get(key)
        if cached is None or not cached.suits(call):
            while not (made := self._write(plan, movement, operands, self._scratch)).program.fits:
                self._forget()
                self._scratch = cupy().cuda.alloc(_rounded(made.program.scratch_bytes))
            cached = made
            if key[-1] is None or not cached.program.reusable:
                return cached
            self._programs[key] = cached
            if len(self._programs) > _MOST_PROGRAMS:
                self._programs.popitem(last=False)
                self._repeats.clear()
        self._programs.move_to_end(key)
        if call.placement and (results := operands.repeatable()) is not None:
            repeat = self._repeats.setdefault(call.placement, _Repeat(results, {}))
            repeat.programs[tuple([array.data.ptr for array in operands.result or ()])] = cached
        return cached

    def _change_stream(self, place: devices.Captured, operands: Operands) -> None:
        """The rest of a started call goes on the communicator's stream, its allocations too."""
        if place.started is None or operands.allocated:
            devices.follow(self._own_stream.ptr, place.stream.ptr)
        if place.started is not None:
            devices.follow_start(self._own_stream, place)
        self._own_stream.use()

    def _prepare_for_graph(
        self, turn: Turn, plan: Plan, movement: Movement, place: devices.Captured
    ) -> _Ready:
        """A graph may be launched at any time, so it gets scratch memory of its own."""
        with devices.graph_safe(self._graph_memory):
            operands, scratch = Operands(plan, turn.call), None
            on_host = operands.key() is None or movement.name == "route"
            if turn.call.started or on_host or not self._only_queues(turn):
                raise ValueError(
                    f"{turn.name}: the current stream is capturing a CUDA graph, which needs "
                    "init(gpu_sync=False), the transport NCCL, a call without start, and all its "
                    f"data on the GPU; here gpu_sync is {self._settings.gpu_sync} and the "
                    f'transport is "{self._transport.name}"'
                )
            while not (program := self._write(plan, movement, operands, scratch).program).fits:
                scratch = cupy().cuda.alloc(program.scratch_bytes)
        self._graph_memory.append(program)
        return _Ready(place, operands.values, program, True)

    def _write(self, plan: Plan, movement: Movement, operands: Operands, scratch: Any) -> _Cached:
        program, call = Program(self._transport.device, scratch), self._host.turn.call
        views = Views(plan, call, operands, program)
        writer = Movements(program, self._transport, views, self._settings.gpu_half == "native")
        getattr(writer, movement.name)(*movement.arguments)
        return _Cached(program, views.cuts, plan, call.callback)

    def _launch(self, turn: Turn, ready: _Ready, stream: Any, waits: bool) -> None:
        place, _, program, captured = ready
        if captured:
            self._transport.captured = True
            with devices.graph_safe(self._graph_memory):
                for step in program.steps:
                    step()
            return devices.hand_back(stream, place.producers)
        about = None if waits else (turn.name, *turn.call.summary[2:])
        # The legacy stream is ordered with the streams that CuPy makes by default.
        event = self._queue(program, stream, ready if stream.ptr > devices.LEGACY else None, about)
        if self._takes_turns:
            self._order.release(self._id)
        if waits:
            try:
                peers = sorted(program.peers) or [turn.rank]
                streams.until(self._host, event, peers, self._transport.check)
            except BaseException as error:
                raise self._broken(error, ready) from None
        elif place.producers:
            devices.hand_back(stream, place.producers)

    def _queue(self, program: Program, stream: Any, held: object, about: Any) -> Any:
        """Gives an event behind the program. The watchdog gets a call that it is told ``about``."""
        order = self._order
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
        order.latest = stream, get_ident(), event
        return event

    def _broken(self, error: BaseException, buffers: object) -> BaseException:
        with contextlib.suppress(RuntimeError):
            streams.hold(buffers)
        return self._in_flight.failure or error


def _raise(error: Exception | None) -> None:
    if error:
        raise error


def _rounded(nbytes: int) -> int:
    """Up by at most an eighth, so that a need that creeps up does not often empty the cache."""
    step = 1 << max(nbytes.bit_length() - 4, 16)
    return -(-nbytes // step) * step
