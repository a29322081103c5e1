"""Moves the data of plans whose arrays are on a GPU, once the ranks have agreed on the host.

A dict may hold arrays of both kinds. Each side's then go by a transport of their own.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mpicoll._base import arrays, devices
from mpicoll._base.arrays import Array, on_device
from mpicoll._gpu import reducing, streams
from mpicoll._gpu.connect import connect
from mpicoll._gpu.operands import Operands
from mpicoll._gpu.transport import Host, Transport
from mpicoll._plan import ops
from mpicoll._plan.data import Data
from mpicoll._plan.moves import Movement
from mpicoll._plan.plan import Plan
from mpicoll._plan.reducing import Operands as Section
from mpicoll._plan.turn import Turn
from mpicoll.errors import Error


class Executor:
    """One communicator's. It serves the GPU of its first call."""

    def __init__(self, turn: Turn, choice: str) -> None:
        self._host, self._choice = Host(turn.rank, turn.size), choice
        self._transport: Transport | None = None
        self._gpu: int | None = None

    def run(self, turn: Turn, plan: Plan, movement: Movement) -> list[Any] | None:
        """Gives the arrays of the result, unless the caller has passed ``out``."""
        self._host.turn = turn
        with contextlib.ExitStack() as stack:

            def prepare() -> Operands:
                stack.enter_context(self._place(turn, plan).current())
                return Operands(plan, turn.call)

            self._operands = turn.confirm(prepare)
            stack.callback(delattr, self, "_operands")
            self._connect(turn)
            getattr(self, f"_{movement.name}")(*movement.arguments)
            streams.outlive(self._operands.everything())
            return self._operands.values()

    def close(self, failed: bool) -> None:
        if self._transport is not None:
            self._transport.close(failed)

    def _place(self, turn: Turn, plan: Plan) -> devices.Captured:
        if plan.device:
            place: devices.Captured = turn.call.kept
            if self._gpu not in (None, place.device):
                raise ValueError(
                    f"{turn.name}: {plan.gpus[place.device]} is on device {place.device}, but this "
                    f"communicator has been using device {self._gpu}; move the array, or give "
                    "that GPU a communicator from comm.split(0)"
                )
            return place
        cuda = arrays.cupy().cuda  # This rank has passed no array.
        place = turn.call.kept or devices.on(cuda.runtime.getDevice())
        return place if self._gpu in (None, place.device) else devices.on(self._gpu)

    def _connect(self, turn: Turn) -> None:
        if self._transport is None:
            try:
                self._transport = connect(self._host, self._choice)
            except Error as error:
                raise turn.fail_together(error) from None
            self._gpu = arrays.cupy().cuda.runtime.getDevice()

    def _sides(self, *lists: Sequence[Array]) -> Iterator[tuple[Transport, bool]]:
        assert self._transport
        for transport, device in (self._host, False), (self._transport, True):
            if any(on_device(array) == device for each in lists for array in each):
                yield transport, device

    def _exchange(self, sends: Mapping[int, Data], receives: Mapping[int, Data]) -> None:
        leaving, arriving = (
            {p: self._operands(d) for p, d in s.items()} for s in (sends, receives)
        )
        for transport, device in self._sides(*leaving.values(), *arriving.values()):
            transport.exchange(
                *({p: _on(device, v) for p, v in s.items()} for s in (leaving, arriving))
            )

    def _broadcast(self, x: Data | None, out: Data, root: int) -> None:
        if x:
            self._exchange({root: x}, {root: out})
        parts = self._operands(out)
        for transport, device in self._sides(parts):
            transport.broadcast(_on(device, parts), root)

    def _allgather(self, x: Data, pieces: Sequence[Data]) -> None:
        mine, into = self._operands(x), list(map(self._operands, pieces))
        for transport, device in self._sides(mine):
            own, rows = _on(device, mine), [_on(device, each) for each in into]
            in_place = all(map(arrays.same_elements, own, rows[transport.rank]))
            transport.allgather(None if in_place else own, rows)

    def _reduce(self, sections: Sequence[Section], root: int | None) -> None:
        for x, out, how in sections:
            inputs = self._operands(x)
            outputs = self._operands(out) if out else [None] * len(inputs)
            for transport, device in self._sides(inputs):
                pairs = [p for p in zip(inputs, outputs, strict=True) if on_device(p[0]) == device]
                reducing.reduce(transport, how, pairs, root)

    def _reduce_scatter(self, pieces: Mapping[int, Data], out: Data, how: ops.Reduction) -> None:
        assert self._transport
        views = [view for data in pieces.values() for view in self._operands(data)]
        reducing.reduce_scatter(self._transport, how, views, *self._operands(out))

    def _scan(self, x: Data, out: Data, how: ops.Reduction, exclusive: bool) -> None:
        assert self._transport
        (array,), (room,), turn = self._operands(x), self._operands(out), self._host.turn
        reducing.scan(self._transport, how, array, room, exclusive)
        if exclusive and not turn.rank:
            room.fill(ops.identity(turn.name, turn.arguments["op"], how.result).item())


def _on(device: bool, views: Sequence[Array]) -> list[Array]:
    return [view for view in views if on_device(view) == device]
