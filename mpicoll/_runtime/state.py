"""The state of one communicator, and Python's part in its calls.

A call whose plan is cached and whose peers are on time never comes here. The native entry calls a
hook when it needs a plan, has waited for a while, has come to a callback, or has failed.
"""

import contextlib
import hashlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from mpicoll._backends.mpi import Connection
from mpicoll._base import devices, locations
from mpicoll._calls import agreements
from mpicoll._core import engine
from mpicoll._diagnosis import deadlocks, faults, notebooks
from mpicoll._diagnosis.channel import Cause, Group, Origin, threaded
from mpicoll._diagnosis.stalls import Watcher
from mpicoll._launch.library import NO_LIBRARY, is_serial
from mpicoll._launch.mpi import MPI
from mpicoll._launch.settings import Settings, seconds
from mpicoll._runtime import heap
from mpicoll._runtime.callback import Callback
from mpicoll._runtime.endpoint import Endpoint, Offer, Spare, plans
from mpicoll._runtime.tracing import Recorder, recorder
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.turn import Settled
from mpicoll.errors import Error, LaunchError, _summary

open_states: dict["CommState", None] = {}


class CommState:
    group_class = Group
    is_wrapped = False  # It has no MPI communicator of its own, and the executor does not trace it.
    origin: Origin = None
    recorder: Recorder | None
    splits = 0
    _mpi: Connection | None = None  # Once a call has wanted MPI's own collectives.
    _public = MPI.Intracomm()
    _shown = False  # The program has had its MPI communicator.

    def __init__(
        self,
        endpoint: Endpoint,
        members: tuple[int, ...],
        id: int,
        settings: Settings,
        calls: Callable[..., Any],
        parent: "CommState | None" = None,
    ) -> None:
        """``members`` are the ranks' numbers on the endpoint. ``calls`` has all the methods."""
        self.endpoint, self.id, self.settings, self._calls = endpoint, id, settings, calls
        self.site = site = endpoint.site(members, settings.check, settings.algorithm)
        self.nodes, self.refusal, self.plans = site.nodes, site.refusal, plans
        self.rank, self.size = site.nodes.rank, site.nodes.size
        world = MPI.COMM_WORLD
        self.recorder = parent.recorder if parent else recorder(world.rank, world.size)
        trace = self.recorder.native if self.recorder and not self.is_wrapped else None
        self.context = engine.Context(
            endpoint.runtime, endpoint.native, site.native, id, plans, site.number, trace
        )
        self.timeout = settings.timeout
        if settings.same_line:
            self.context.same_line = True
        self.guards = 0
        self.closed: str | None = None
        self.turn: Callback | None = None  # Of the collective that is in its callback.
        self.gpu: Any = None  # The executor of device arrays, once there have been any.
        self._members = members
        self._error: BaseException | None = None  # Of the calls that its closing broke off.
        self._pending_error: BaseException | None = None
        self._exited = False
        self._shutting = threading.RLock()

    def open(
        self, offer: Offer, board: tuple[int, int], same_spare: bool, timeout: float = math.inf
    ) -> None:
        """Collective. ``board`` is the one that this node's first rank has offered."""
        local, entered = self.site.topology.local, time.monotonic()
        if not self.is_wrapped:
            self._public = offer.public(self._members, self.id, same_spare, timeout)
        self.context.open(board)
        offer.board_taken = local[0] == self.rank and len(local) > 1
        endpoint = self.endpoint
        self.group = self.group_class(
            endpoint.channel, self.id, self._members, self.context, endpoint.packets, self.origin
        )
        open_states[self] = None
        if self.recorder and not self.is_wrapped:  # Its making is its collective number 0.
            file, line, _ = locations.caller()
            times = entered, entered, time.monotonic()
            self.recorder.record(self.id, 0, "init", file, line, 0, *times, rank=self.rank)

    @property
    def public(self) -> MPI.Intracomm:
        if is_serial():
            raise LaunchError(f"mpi: {NO_LIBRARY}")
        self._shown = True
        return self._public

    @property
    def timeout(self) -> float | None:
        return None if math.isinf(self.context.timeout) else self.context.timeout

    @timeout.setter
    def timeout(self, limit: float | None) -> None:
        self.context.timeout = math.inf if limit is None else limit

    def calls(self, starts: bool = False, nested: bool = False, quiet: bool = False) -> Any:
        """An object with all the calls, mpicoll's own too. ``engine.Caller`` has the options."""
        return self._calls(self, self.context, starts, nested, quiet)

    def split(self, color: Any, key: Any) -> "CommState | None":
        with self.endpoint.expecting() as offer:
            try:
                records = self.calls().split(color, key, offer.terms)
            except BaseException:
                if self.closed:
                    offer.board_taken = True  # A peer may have begun to use it.
                raise
            ranks, same_spare = agreements.group_of(records, self.rank)
            self.splits += 1
            if not ranks:
                return None
            name = repr((self.id, self.context.counts()[0], ranks[0])).encode()
            id = int.from_bytes(hashlib.blake2b(name, digest_size=8).digest())
            members = tuple(map(self._members.__getitem__, ranks))
            child = CommState(self.endpoint, members, id, self.settings, self._calls, self)
            child.timeout, child.origin = self.timeout, (self.origin, "split", color, self.splits)
            board = agreements.board_of(records, ranks[child.site.topology.local[0]])
            child.open(offer, board, same_spare, self.context.timeout)
            return child

    def shared_empty(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        return heap.empty(shape, dtype, shared=len(self.site.topology.local) > 1)

    def close(self, how: str, reported: bool = False) -> None:
        """Finishes the calls that have been started, and tells any rank that waits for this one."""
        if self.closed:
            return
        if self.context.busy:
            self.refuse("close")
        self.context.busy = True
        try:
            if not reported:
                self._drain()
                if self.gpu is not None:
                    self.gpu.finish()
                self._raise_pending()
            self._shut(Cause(self.rank, how, reported), Error(f"rank {self.rank} {how}"), False)
        finally:
            self.context.busy = False

    def exit(self, how: str, reported: bool) -> None:
        """Closes for good. A daemon thread that is in a call, or makes one, ends quietly."""
        self._exited = True
        if self.context.busy:
            self._shut(Cause(self.rank, how, reported), SystemExit(), True)
        self.close(how, reported)

    def abandon(self, error: BaseException) -> None:
        """Closes at once, because a call has broken off and the ranks are out of step."""
        if devices.this_thread.is_ours and not threaded():
            self._pending_error = (
                error  # Only the program's thread may call MPI, when it next waits.
            )
            while not self.closed:
                time.sleep(0.01)
        how = f"gave up after {_summary(error).splitlines()[0]}"
        self._shut(Cause(self.rank, how, True), error, True)

    def fail_later(self, error: Error) -> None:
        """For any thread: a call that has returned has failed on the GPU, so the next raises."""
        if not self.closed:
            logging.getLogger("mpicoll").error("mpicoll: on rank %d, %s", self.rank, error)
            self._pending_error, self.context.closed = error, True

    def end_daemon(self) -> None:
        if self._exited and threading.current_thread().daemon:
            raise SystemExit

    def check_open(self, name: str) -> None:
        self.end_daemon()
        self._raise_pending()
        if self.closed:
            raise Error(f"{name}: the communicator is closed, because {self.closed}")

    def note_probe(self, source: Any, tag: Any) -> None:
        """It has found nothing."""
        deadlocks.note_poll(self.group, f"probe(source={source!r}, tag={tag!r})", "probe")

    def arbitrate(self, turn: Callback) -> Any:
        """The result of a call whose ranks have not simply agreed."""
        return turn.reconcile()

    # The hooks.

    def refuse(self, name: str) -> None:
        self.check_open(name)
        raise Error(
            f"{name}: another thread, or a signal handler, is in a call on this communicator. "
            "Give each thread its own, from comm.split(0)."
        )

    def plan(self, call: engine.Call, cached: engine.Plan | None) -> engine.Plan:
        """A ``cached`` plan comes only in tests, which so find what is missing from its key."""
        plan = self.run_planner(call)
        if cached is not None and cached.source.outline() != plan.outline():
            raise AssertionError(f"{plan.name} has two plans for one key")
        return cached or plan.compile()

    def run_planner(self, call: engine.Call) -> Plan:
        return Plan.of(call, self.site.table, self.settings.check)

    def seconds(self, call: engine.Call, _: None) -> float:
        return seconds(call.arguments["timeout"], call.method.planner.__name__)

    def watch(self, call: engine.Call, timed: bool, title: str | None = None) -> None:
        if self.closed:
            return
        if self._pending_error:
            return self.abandon(self._pending_error)
        watcher = call.watcher = call.watcher or Watcher(
            self.group, self.site.topology.local, title
        )
        turn = self.turn
        try:
            watcher.check(call, timed, turn.awaited if turn else ())
        except Error as error:
            self.abandon(error.with_traceback(None))

    def callback(self, call: engine.Call, _: None) -> Any:
        outer, gpu, offered = self.turn, self.gpu, call.offered
        try:
            if offered and gpu and gpu.replay(call, offered):
                return offered[-1]
            devices.this_thread.is_ours |= call.started
            self.turn = turn = Callback(self, call, outer)
            return turn.run()
        except Settled as settled:
            error = settled.error
        except BaseException as broken:
            self.abandon(error := broken)
        finally:
            self.turn = outer
            if self.closed and not outer:
                self._close_gpu(failed=True)
        raise self._error or error

    def connect(self, call: engine.Call, _: None) -> None:
        def make(ranks: Sequence[int]) -> MPI.Intracomm:
            members = [self._members[rank] for rank in ranks]
            return self.endpoint.public(members, self.id, self.context.timeout)

        in_background = call.started or (call.nested and devices.this_thread.is_ours)
        possible = not self.is_wrapped and (threaded() or not in_background)
        self._mpi = Connection(self.group)
        try:
            self._mpi.open(self.site.topology, make, self.calls(nested=True), possible)
        except BaseException as error:
            self.abandon(error)
            raise

    def failure(self, call: engine.Call, _: None) -> BaseException:
        error, fatal = faults.explain(call)
        if fatal:
            self.abandon(error)
        return self._error if fatal and self._error else error

    def break_off(self, call: engine.Call, error: BaseException) -> None:
        self.abandon(error)

    def _raise_pending(self) -> None:
        if self._pending_error and not self.closed:
            self.abandon(self._pending_error)
            raise self._pending_error

    def _drain(self) -> None:
        for handle, name, place in self.context.started():
            if name == "failed_cell":  # No rank need ever meet it.
                continue
            try:
                handle.wait()
            except Exception as error:
                logging.getLogger("mpicoll").warning(
                    "mpicoll: the %s started at %s failed on rank %d while closing: %s",
                    *(name, locations.Place(*place), self.rank, _summary(error)),
                )

    def _shut(self, cause: Cause, error: BaseException, failed: bool) -> None:
        with self._shutting:
            if self.closed:
                return
            self.closed, self._error = f"rank {cause.rank} {cause.text}", error
            self.context.closed = True
        failed = failed or bool(self.context.started())
        del open_states[self]
        self.context.close()
        self.group.leave(cause)
        if self.turn is None:  # A callback may be using it, and closes it itself.
            self._close_gpu(failed)
        if self._mpi:
            self._mpi.close(failed)
        if self._shown:
            # MPICH refuses to free a communicator that holds a message, which can come any time.
            with contextlib.suppress(MPI.Exception):
                if self._public and not self._public.Iprobe():
                    self._public.Free()
        elif self._public:
            self.endpoint.keep(Spare(self.id, self._members, self._public))
        self.endpoint.note_closing(self.id, None if cause.reported else self.closed)

    def _close_gpu(self, failed: bool) -> None:
        with self._shutting:
            gpu, self.gpu, self.context.offer = self.gpu, None, None
        if gpu is not None:
            gpu.close(failed)


def after_failed_cell(failure: notebooks.Failure) -> None:
    for state in list(open_states):
        if (
            state.size > 1
            and not state.is_wrapped
            and state.context.thread == threading.get_ident()
        ):
            with contextlib.suppress(Error):
                state.calls(starts=True, quiet=True).failed_cell(failure)


def _after_fork() -> None:
    for state in open_states:
        state.closed = "this process was forked from a rank, and only the rank itself may use it"
        state.context.closed = True
    open_states.clear()


os.register_at_fork(after_in_child=_after_fork)
