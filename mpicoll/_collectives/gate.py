"""The gate that every call passes: order, agreement, deadline and trace, each in one place."""

import dataclasses
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mpi4py import MPI

from mpicoll._base import locations
from mpicoll._base.arrays import cupy
from mpicoll._collectives import disputes, queue
from mpicoll._collectives.call import PAIRWISE, Call, Settled
from mpicoll._collectives.mailbox import Mailbox
from mpicoll._collectives.routes import Routes
from mpicoll._collectives.waits import TaskHandle, Wait
from mpicoll._control.channel import Cause, Channel, Group, threaded
from mpicoll._core import engine
from mpicoll._gpu.placing import placed
from mpicoll._launch.settings import Settings
from mpicoll._runtime.tracing import recorder
from mpicoll._transport import arena, choice, notes
from mpicoll._transport.base import HostTransport, Transport
from mpicoll._transport.lane import LaneOver, in_collective
from mpicoll._transport.mpi import MpiTransport
from mpicoll._transport.post import NodePost
from mpicoll._transport.shm import ShmTransport
from mpicoll._transport.steps import Steps
from mpicoll._transport.topology import Topology
from mpicoll._transport.wire import Wire, abandon, free
from mpicoll.errors import Error

Operation = Callable[..., Steps[Any]]

_EAGER_BYTES = 1 << 20  # Larger calls are left to the worker at once, so that `start` is quick.

open_gates: dict["Gate", None] = {}


class Gate:
    """The state of one communicator. ``members`` are its ranks' numbers on the channel."""

    def __init__(
        self,
        private: MPI.Intracomm,
        public: MPI.Intracomm,
        channel: Channel,
        key: int,
        members: Sequence[int],
        topology: Topology,
        settings: Settings,
    ) -> None:
        self.rank, self.size = private.Get_rank(), private.Get_size()
        self.public, self.topology, self.settings = public, topology, settings
        self.check, self.timeout = settings.check, settings.timeout
        self.guards = 0
        self.closed: str | None = None
        self.wire = Wire(private, key, topology.crowded)
        self.mailbox = Mailbox(self.wire)
        self.host: HostTransport = MpiTransport(self.wire, range(self.size))
        self.lane: engine.Lane | None = None
        self.lane_calls: Sequence[str] = ()
        self._over: LaneOver | None = None
        self.routes: Routes | None = None
        self.gpu: int | None = None  # The device that its transport serves.
        self._device: Transport | None = None
        # Collectives of the general path, of which the set-up is number 0. The lane counts its own.
        self._issued = self._settled = -1
        self._in_use = threading.Lock()
        self._queue = queue.Queue(self._release_lane, self.abandon)
        self._recorder = recorder(MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size())
        self.group = Group(channel, key, members, self._counts)
        open_gates[self] = None

        def init(call: Call) -> Steps[tuple[HostTransport, str]]:
            call.opened, call.timeout = True, settings.init_timeout
            return choice.choose(self.host, self.wire, topology, settings.transport)

        self.host, self.report = self.run(init)
        if isinstance(self.host, ShmTransport):
            self.mailbox.post_office = NodePost(self.host.node)
        if self._recorder is None and settings.transport != "mpi":
            held = self._queue.messages, self.mailbox.unclaimed
            over = LaneOver(self.host, self.wire, topology, self._await_lane, self.abandon, *held)
            self._over, self.lane, self.lane_calls = over, over.lane, over.calls
            self.routes = Routes(self.lane) if over.calls else None

    @property
    def reads_arenas(self) -> bool:
        """Whether calls gain from arrays that peers can read in place."""
        return self.lane is not None and isinstance(self.host, ShmTransport)

    def run(self, operation: Operation, /, **arguments: Any) -> Any:
        """Makes a call, and gives its result."""
        call = self._admit(operation, arguments)
        try:
            if not (self._queue.messages if call.number is None else self._queue.collectives):
                return self._drive(call, self._steps(call, operation))
            handle = self._enqueue(call, operation)
            try:
                return handle.wait()
            except BaseException as error:
                if not handle.task.finished:
                    self.abandon(error)
                raise
        finally:
            self._dismiss()

    def start(self, operation: Operation, /, **arguments: Any) -> TaskHandle:
        call = self._admit(operation, arguments)
        try:
            handle = self._enqueue(call, operation)
            if call.nbytes <= _EAGER_BYTES or not threaded():
                self._queue.advance()
            if not handle.task.finished:
                queue.wake_worker()
            return handle
        finally:
            self._dismiss()

    def child(self, number: int, ranks: Sequence[int]) -> "Gate | None":
        """The communicator of these ranks, as split ``number`` has agreed. Collective."""
        first, rank = (ranks[0], ranks.index(self.rank)) if ranks else (MPI.UNDEFINED, 0)
        try:
            private = MPI.Intracomm(self.wire.comm.Split(first, rank))
            if not ranks:
                return None
            public = private.Dup()
        except MPI.Exception as error:
            raise Error(
                "split: MPI cannot make another communicator. Close those that are no longer "
                f"needed; each uses two of MPI's.\n{error}"
            ) from None
        name = hashlib.blake2b(repr((self.group.key, number, first)).encode(), digest_size=7)
        members = [self.group.members[each] for each in ranks]
        labels = [self.topology.node_of[each] for each in ranks]
        topology = Topology(labels, rank, self.topology.crowded)
        settings = dataclasses.replace(self.settings, timeout=self.timeout)
        key = int.from_bytes(name.digest())
        return Gate(private, public, self.group.channel, key, members, topology, settings)

    def device_transport(self) -> Steps[Transport]:
        if self._device is None:
            from mpicoll._gpu.connect import connect

            everyone = partial(notes.everyone, self.host)
            choice, nodes = self.settings.gpu_transport, self.topology.node_of
            try:
                self._device = yield from connect(self.host, everyone, choice, nodes)
            except Error as error:
                error._echo = self.rank != 0
                raise Settled(error) from None
            self.gpu = cupy().cuda.Device().id
        elif (device := cupy().cuda.runtime.getDevice()) != self.gpu:
            # Only a call that was started before the first one had connected gets this far.
            raise ValueError(
                f"one communicator was given arrays on devices {self.gpu} and {device}"
            )
        return self._device

    def close(self, how: str, reported: bool = False) -> None:
        """Finishes the calls that have been started, and tells any rank that waits for this one."""
        if self.closed:
            return
        self._take("close")
        try:
            if not reported:
                self._drain()
            self._shut(Cause(self.rank, how, reported), Error(f"rank {self.rank} {how}"), False)
        finally:
            self._dismiss()

    def abandon(self, error: BaseException) -> None:
        """Closes at once, because a call has broken off and the ranks are out of step."""
        how = f"gave up after {disputes.summary(error).splitlines()[0]}"
        self._shut(Cause(self.rank, how, True), error, True)
        self.wire.recalls.send()  # For a call that has broken off only after the closing.

    def check_open(self, name: str) -> None:
        if self.closed:
            raise Error(f"{name}: the communicator is closed, because {self.closed}")

    def _admit(self, operation: Operation, arguments: dict[str, Any]) -> Call:
        call = Call(self, operation.__name__, arguments)
        if self.closed:
            self.check_open(call.name)
        self._take(call.name)
        self.group.thread = threading.get_ident()
        if operation not in PAIRWISE:
            self._issued += 1
            call.number = self._issued + self.lane.completed if self.lane else self._issued
        return call

    def _take(self, name: str) -> None:
        if self._in_use.acquire(blocking=False):
            if self.lane is None or not self.lane.hold():
                return
            self._dismiss()
        raise Error(
            f"{name}: another thread, or a signal handler, is in a call on this communicator. "
            "Give each thread its own, from comm.split(0)."
        )

    def _dismiss(self) -> None:
        self._release_lane()
        self._in_use.release()

    def _release_lane(self) -> None:
        if self.lane is not None:
            self.lane.release()

    def _steps(self, call: Call, operation: Operation) -> Steps[Any]:
        entered = self._recorder and time.monotonic()
        try:
            try:
                result = yield from placed(call, operation, self.gpu)
            except Exception as error:
                if call.opened:
                    raise
                if call.number is not None:
                    raise (yield from call.refuse(error)) from None
                yield from call.begin()
                raise Settled(error) from None
        except Settled:
            self._settled += call.number is not None
            raise
        self._settled += call.number is not None
        if self._recorder and entered:
            file, line, _ = call.place or locations.caller()
            number, left = -1 if call.number is None else call.number, time.monotonic()
            self._recorder.record(
                self.group.key, number, call.name, file, line, call.nbytes,
                entered, call.met or entered, left,
            )  # fmt: skip
        return result

    def _drive(self, call: Call, steps: Steps[Any]) -> Any:
        wait = None
        try:
            while True:
                waiting = next(steps)
                wait = wait or Wait(self.group, call, call.timeout)
                queue.advance_all()
                if self.closed:
                    self.check_open(call.name)
                wait.pause(waiting)
        except StopIteration as stop:
            return stop.value
        except Settled as settled:
            error = settled.error
        except BaseException as broken:
            steps.close()
            self.abandon(broken)
            raise
        finally:
            if wait:
                wait.end()
        raise error

    def _await_lane(self, awaiting: int) -> None:
        over = self._over
        if over is None:
            raise Error(f"the communicator was closed in mid-call, because {self.closed}")
        call = Call(self, over.lane.serving or "", {})
        call.number = self._counts()[0] if in_collective(over.lane) else None
        self.group.thread = threading.get_ident()
        self._drive(call, over.steps(awaiting))

    def _enqueue(self, call: Call, operation: Operation) -> TaskHandle:
        call.place = locations.caller()
        task = queue.Task(call, self._steps(call, operation))
        try:
            task.step()  # Reads the arguments now, while they are as the caller meant them.
        except BaseException as error:
            self.abandon(error)
            raise
        if self.lane is not None and call.number is not None:
            self.lane.hold()
        self._queue.add(task)
        return TaskHandle(task, self._queue, self.group, self.abandon)

    def _counts(self) -> tuple[int, int]:
        lane = self.lane
        if lane is None:
            return self._issued, self._settled
        return self._issued + lane.completed + in_collective(lane), self._settled + lane.completed

    def _drain(self) -> None:
        self._queue.advance()
        for task in self._queue.tasks():
            if _involves_peers(task):
                try:
                    TaskHandle(task, self._queue, self.group, self.abandon).wait()
                except Exception as error:
                    logging.getLogger("mpicoll").warning(
                        "mpicoll: the %s started at %s failed on rank %d while closing: %s",
                        *(task.call.name, task.call.place, self.rank, disputes.summary(error)),
                    )

    def _shut(self, cause: Cause, error: BaseException, failed: bool) -> None:
        with self._queue.lock:
            if self.closed:
                return
            self.closed = f"rank {cause.rank} {cause.text}"
            if self.lane is not None:
                self.lane.hold()
                if failed:
                    arena.retire_blocks()
                    abandon([self.lane])  # MPI may still use its buffers.
            failed = failed or any(map(_involves_peers, self._queue.tasks()))
            stopped = self._queue.stop()
        try:
            self._leave(cause, failed)
            self.wire.recalls.send()
        finally:
            for task in stopped:
                task.fail(error)

    def _leave(self, cause: Cause, failed: bool) -> None:
        del open_gates[self]
        self.group.leave(cause)
        self.lane = self._over = self.routes = None
        self.host, self.mailbox = MpiTransport(self.wire, range(self.size)), Mailbox(self.wire)
        if self._device is not None:
            self._device.close(failed)
        # After a failure, messages may be in flight that a recycled communicator would receive.
        if not failed:
            free(self.wire.comm)
            free(self.public)


def _involves_peers(task: queue.Task) -> bool:
    """A receive that no message has matched can simply be dropped."""
    return task.call.name != "recv" or task.waiting.moving


def _after_fork() -> None:
    for gate in open_gates:
        gate.closed = "this process was forked from a rank, and only the rank itself may use it"
        if gate.lane is not None:
            gate.lane.hold()
    open_gates.clear()
    queue.forget_all()


os.register_at_fork(after_in_child=_after_fork)
