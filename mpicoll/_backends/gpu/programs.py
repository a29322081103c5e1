"""Writes a communicator's programs, and keeps them for later calls at the same addresses."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from mpicoll._algorithms.gpu import Movement
from mpicoll._backends.gpu.base import DeviceTransport
from mpicoll._backends.gpu.movements import Movements
from mpicoll._backends.gpu.operands import Operands, Views
from mpicoll._backends.gpu.program import Program
from mpicoll._base.arrays import cupy
from mpicoll._core import engine
from mpicoll._schedule.plan import Plan

_MOST_PROGRAMS = 256


class Cached(NamedTuple):
    program: Program
    cuts: dict[int, Any]
    plan: Plan
    callback: int
    greets: bool  # It is a plan's call, which meets only neighbours.

    def suits(self, call: engine.Call) -> bool:
        """Whether the pieces, whose lengths may come from peers, are those that it moves."""
        return list(map(call.lengths, self.cuts)) == list(self.cuts.values())


class Repeat(NamedTuple):
    """A call that has been made on arrays at certain addresses."""

    results: Sequence[tuple[Any, ...]]  # The shape and dtype of each array that it makes.
    programs: dict[tuple[int, ...], Cached]  # By their addresses.


class Programs:
    def __init__(self, transport: DeviceTransport, native_half: bool, greets: bool) -> None:
        self.repeats: dict[int, Repeat] = {}  # By ``call.placement``.
        self._transport, self._native_half, self._greets = transport, native_half, greets
        self._cached: collections.OrderedDict[Hashable, Cached] = collections.OrderedDict()
        self._scratch: Any = None

    def find(self, call: engine.Call, movement: Movement, operands: Operands) -> Program:
        """One that shares its scratch memory with the others, and so must not run beside them."""
        key = call.source, call.callback, operands.key()
        cached = self._cached.get(key)
        if cached is None or not cached.suits(call):
            write = self._transport, call, movement, operands
            while not (made := self._write(*write, self._scratch)).program.fits:
                self.forget()
                self._scratch = cupy().cuda.alloc(_rounded(made.program.scratch_bytes))
            cached = made
            if key[-1] is None or not cached.program.reusable:
                return cached.program
            self._cached[key] = cached
            if len(self._cached) > _MOST_PROGRAMS:
                self._cached.popitem(last=False)
                self.repeats.clear()
        self._cached.move_to_end(key)
        if call.placement and (results := operands.repeatable()) is not None:
            repeat = self.repeats.setdefault(call.placement, Repeat(results, {}))
            repeat.programs[tuple([array.data.ptr for array in operands.result or ()])] = cached
        return cached.program

    def apart(
        self, transport: DeviceTransport, call: engine.Call, movement: Movement, operands: Operands
    ) -> Program:
        """One that has scratch memory of its own, and is not kept."""
        write, scratch = (transport, call, movement, operands), None
        while not (program := self._write(*write, scratch).program).fits:
            scratch = cupy().cuda.alloc(program.scratch_bytes)
        return program

    def forget(self) -> None:
        """Follows a program that did not run: what it has prepared is ordered with no stream."""
        self._cached.clear()
        self.repeats.clear()
        self._scratch = None

    def _write(
        self,
        transport: DeviceTransport,
        call: engine.Call,
        movement: Movement,
        operands: Operands,
        scratch: Any,
    ) -> Cached:
        program = Program(transport.device, scratch)
        views = Views(call.source, call, operands, program)
        writer = Movements(program, transport, views, self._native_half)
        getattr(writer, movement.name)(*movement.arguments)
        greets = self._greets and movement.neighbors is not None
        return Cached(program, views.cuts, call.source, call.callback, greets)


def _rounded(nbytes: int) -> int:
    """Up by at most an eighth, so that a need that creeps up does not often empty the cache."""
    step = 1 << max(nbytes.bit_length() - 4, 16)
    return -(-nbytes // step) * step
