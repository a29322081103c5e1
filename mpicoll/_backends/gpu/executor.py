"""Runs the plans whose arrays are on a GPU, once the ranks have agreed on the host.

Writing a call's program can fail on one rank, so the ranks meet again before they launch it. A call
that every rank has made before needs no such meeting: each says in the agreement that it is ready.

A plan's call is prepared first, and then meets only its neighbours, in a greeting.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mpicoll._algorithms.gpu import GREET, LAUNCH, Movement
from mpicoll._backends.gpu import order
from mpicoll._backends.gpu.base import DeviceTransport
from mpicoll._backends.gpu.connect import connect
from mpicoll._backends.gpu.divided import Divided
from mpicoll._backends.gpu.launcher import Launcher, Ready
from mpicoll._backends.gpu.operands import Operands, new_array
from mpicoll._backends.gpu.order import Outcome
from mpicoll._backends.gpu.programs import Cached, Programs
from mpicoll._backends.gpu.staged import Staged
from mpicoll._backends.gpu.transport import Host
from mpicoll._base import devices, locations
from mpicoll._base.arrays import cupy
from mpicoll._core import engine
from mpicoll._diagnosis import notebooks
from mpicoll._launch.settings import Settings
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.turn import Turn
from mpicoll.errors import CommTimeout, Error

_UNPREPARED = int(engine.Flag.UNPREPARED)
_USUAL, _GOES_ROUND, _CAPTURED = range(3)  # What a greeting says of a call.

_Offer = tuple[bool, Cached, Any, Any]


class Executor:
    """One communicator's. It serves the GPU of its first call."""

    _transport: DeviceTransport
    _programs: Programs
    _launcher: Launcher
    _order: order.LaunchOrder

    def __init__(
        self,
        turn: Turn,
        id: int,
        context: engine.Context,
        settings: Settings,
        report: Callable[[Error], None],
    ) -> None:
        """``report`` hears, on any thread, of the failure of a call that has already returned."""
        self._host, self._settings, self._report = Host(turn.rank, turn.size), settings, report
        self._id, self._context = id, context
        self._gpu: int | None = None
        self._takes_turns = False
        self._has_gone_round = False
        # The call that is greeting its neighbours, unless ``replay`` has left it as it was offered.
        self._greeting: Ready | Exception | None = None

    def offer(self, placement: int, idle: bool, start: devices.Captured | None) -> _Offer | None:
        """Before the agreement: whether this rank is ready, the program, its stream and its result.

        A process is ``idle`` if it has no started collective under way. A started call has its
        ``start``, with the only memory that its result may have.
        """
        repeat = self._programs.repeats.get(placement)
        if repeat is None or self._current_device() != self._gpu:
            return None
        stream, result, addresses = self._current_stream(self._gpu), None, ()
        if stream.ptr > devices.LEGACY and stream.is_capturing():
            return None
        if repeat.results:
            rooms = start.rooms if start else [None] * len(repeat.results)
            if not rooms:
                return None
            each = zip(repeat.results, rooms, strict=True)
            result = [new_array(shape, dtype, True, room) for (shape, dtype), room in each]
            addresses = tuple([array.data.ptr for array in result])
        if (cached := repeat.programs.get(addresses)) is None or not cached.program.has_run:
            return None
        ready = not cached.greets and (
            not self._takes_turns or self._order.is_held_unasked(self._id, idle and not start)
        )
        return ready, cached, stream, result

    def replay(self, call: engine.Call, offered: _Offer) -> bool:
        """Queues what was offered, if the ranks are all ready and none need wait for its GPU."""
        _, cached, stream, result = offered
        callback, flags, *about = call.summary
        if flags & _UNPREPARED or not self._launcher.queues or call.started:
            return False
        if not cached.greets:
            if callback != cached.callback or (cached.cuts and not cached.suits(call)):
                return False
        elif callback == GREET:
            if claimed := not self._takes_turns or self._order.claim(self._id):
                call.proceed(_USUAL, False)
            return claimed
        elif call.differing or self._greeting is not None:
            return False
        held = (call.device_arrays, result) if stream.ptr > devices.LEGACY else None
        self._launcher.queue(cached.program, stream, self._order, held, (cached.plan.name, *about))
        if cached.greets:
            self._order.release(self._id)
        return True

    def run(self, turn: Turn, plan: Plan, movement: Movement) -> list[Any] | None:
        """Gives the arrays of the result, unless the caller has passed ``out``."""
        self._host.turn = turn
        try:
            if movement.neighbors is None or turn.call.number >= 0:
                return self._run_with_all(turn, plan, movement)
            if turn.call.callback == LAUNCH:
                return self._run_with_neighbors(turn, movement, movement.neighbors)
            self._greet(turn, plan, movement)
            return None
        finally:
            if self._takes_turns and self._greeting is None:
                self._order.release(self._id)
            del self._host.turn  # It would keep the call's arguments alive.

    def finish(self) -> None:
        """Waits for the work of calls that have returned, under their deadlines."""
        if self._gpu is not None:
            self._launcher.finish()

    def close(self, failed: bool) -> None:
        if self._gpu is not None:
            self._launcher.close(failed)

    def _run_with_all(self, turn: Turn, plan: Plan, movement: Movement) -> list[Any] | None:
        if self._gpu is None:
            self._connect(turn, turn.confirm(partial(self._place, turn, plan)))
        try:
            meet = self._agree if turn.call.flags & _UNPREPARED else self._prepare
            ready = meet(turn, plan, movement)
        except BaseException:
            self._programs.forget()
            raise
        return self._launcher.run(turn, ready, keeps_turn=False)

    def _agree(self, turn: Turn, plan: Plan, movement: Movement) -> Ready:
        """Returns once every rank has prepared the call, and may launch it."""
        error, own = None, None
        try:
            ready = self._prepare(turn, plan, movement)
            own = Outcome.HELD if ready.captured else None
        except Exception as raised:
            error, own = raised, Outcome.FAILED
        outcome = self._order.acquire(turn, self._id, own) if self._takes_turns else None
        if outcome == Outcome.GO_ROUND:
            self._warn_of_going_round(turn)
            ready = ready._replace(goes_round=True)
            return turn.confirm(lambda: self._rewrite(turn, movement, ready, Staged))
        if outcome != Outcome.HELD:
            turn.confirm(partial(_raise, error))
        return ready

    def _greet(self, turn: Turn, plan: Plan, movement: Movement) -> None:
        try:
            _raise(turn.call.refusal)
            ready = self._prepare(turn, plan, movement)
        except Exception as error:
            self._greeting = error
            return turn.call.proceed(_USUAL, True)
        word = _CAPTURED if ready.captured else _USUAL
        if word == _USUAL and self._takes_turns and not self._order.await_claim(turn, self._id):
            word, ready = _GOES_ROUND, ready._replace(goes_round=True)
        self._greeting = ready
        turn.call.proceed(word, False)

    def _run_with_neighbors(
        self, turn: Turn, movement: Movement, neighbors: Sequence[int]
    ) -> list[Any] | None:
        call, ready, self._greeting = turn.call, self._greeting, None
        if isinstance(ready, Exception):
            self._programs.forget()
            raise turn.compare(ready, False)[1] or ready
        ready = ready or self._as_offered(turn)
        if not (call.differing or ready.goes_round):
            return self._launcher.run(turn, ready, keeps_turn=True)
        differing, error = turn.compare(None, ready.captured)
        if error and ready.captured:  # No neighbour has launched.
            raise error
        by_host = neighbors if ready.goes_round else call.differing
        divided = partial(Divided, usual=self._transport, by_host=by_host, differing=differing)
        ready = self._rewrite(turn, movement, ready, divided)
        result = self._launcher.run(turn, ready, keeps_turn=True, must_wait=True)
        _raise(error)
        return result

    def _warn_of_going_round(self, turn: Turn) -> None:
        if turn.rank == 0 and not self._has_gone_round:
            logging.getLogger("mpicoll").warning(
                "mpicoll: the %s at %s goes through host memory. For %g s it could not use NCCL, "
                "since a call on another communicator was waiting for a rank. Make the two in "
                "the same order on all ranks.",
                *(turn.name, locations.Place(*turn.call.place), order.PATIENCE),
            )
        self._has_gone_round = True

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
        # Only a collective can meet a cell that has failed, so in notebooks a plan's call is one.
        greets = not turn.comm.allreduce(notebooks.is_following(), "or")
        with devices.using(place.device, place.stream):
            choice = self._settings.gpu_transport
            try:
                self._transport = connect(self._host, self._id, self._context, choice)
            except CommTimeout:
                raise
            except Error as error:
                raise turn.fail_together(error) from None
            settings, cuda = self._settings, cupy().cuda
            self._programs = Programs(self._transport, settings.gpu_half == "native", greets)
            self._launcher = Launcher(self._transport, self._id, settings.gpu_sync, self._report)
        self._takes_turns, self._order = self._launcher.takes_turns, self._launcher.order
        self._current_device, self._current_stream = cuda.runtime.getDevice, cuda.get_current_stream
        self._gpu = place.device
        self._context.offer = self.offer
        if greets:
            self._context.allow_greetings()

    def _prepare(self, turn: Turn, plan: Plan, movement: Movement) -> Ready:
        call = turn.call
        cached = call.offered and call.offered[1]
        if cached and cached.callback == call.callback and cached.suits(call):
            return self._as_offered(turn)
        place = self._place(turn, plan)
        with devices.using(place.device, place.stream):
            if place.started is None and devices.capturing(place.stream):
                return self._prepare_for_graph(turn, plan, movement, place)
            operands = Operands(plan, call)
            if call.started:
                self._change_stream(place, operands.allocated)
            return Ready(place, operands, self._programs.find(call, movement, operands))

    def _as_offered(self, turn: Turn) -> Ready:
        call = turn.call
        _, cached, stream, result = call.offered
        place = devices.Captured(self._transport.device, stream, [call.device_arrays, result], ())
        if call.started:
            place = self._place(turn, call.source)
            with devices.using(place.device, place.stream):
                self._change_stream(place, allocated=False)
        return Ready(place, None, cached.program)

    def _rewrite(
        self, turn: Turn, movement: Movement, ready: Ready, make: Callable[[Host], Staged]
    ) -> Ready:
        """The same call on another transport."""
        call, place = turn.call, ready.place
        self._programs.forget()
        stream = self._launcher.own_stream if call.started else place.stream
        with devices.using(place.device, stream):
            operands = ready.operands or Operands(call.source, call)
            program = self._programs.apart(make(self._host), call, movement, operands)
        return ready._replace(operands=operands, program=program)

    def _change_stream(self, place: devices.Captured, allocated: bool) -> None:
        """The rest of a started call goes on the communicator's stream, its allocations too."""
        if not self._transport.others:
            return
        if place.started is None or allocated:
            devices.follow(self._launcher.own_stream.ptr, place.stream.ptr)
        if place.started is not None:
            devices.follow_start(self._launcher.own_stream, place)
        self._launcher.own_stream.use()

    def _prepare_for_graph(
        self, turn: Turn, plan: Plan, movement: Movement, place: devices.Captured
    ) -> Ready:
        """A graph may be launched at any time, so it gets scratch memory of its own."""
        with devices.graph_safe(self._launcher.graph_memory):
            operands = Operands(plan, turn.call)
            on_host = operands.key() is None or movement.name == "route"
            if turn.call.started or on_host or not self._launcher.only_queues(turn):
                raise ValueError(
                    f"{turn.name}: the current stream is capturing a CUDA graph, which needs "
                    "init(gpu_sync=False), the transport NCCL, a call without start, and all its "
                    f"data on the GPU; here gpu_sync is {self._settings.gpu_sync} and the "
                    f'transport is "{self._transport.name}"'
                )
            program = self._programs.apart(self._transport, turn.call, movement, operands)
        self._launcher.graph_memory.append(program)
        return Ready(place, operands, program, captured=True)


def _raise(error: Exception | None) -> None:
    if error is not None:
        raise error
