"""Writes the program for a plan's movement. Each method takes the arguments of its namesake.

A dict may hold arrays of both kinds. Each side's then go by a transport of their own.
"""

from collections.abc import Iterator, Mapping, Sequence

from mpicoll._base.arrays import Array, on_device, same_elements
from mpicoll._gpu import reducing
from mpicoll._gpu.base import DeviceTransport
from mpicoll._gpu.operands import Views
from mpicoll._gpu.program import Program
from mpicoll._gpu.reducing import Item
from mpicoll._gpu.transport import Transport
from mpicoll._plan import ops
from mpicoll._plan.data import Data
from mpicoll._plan.reducing import Operands as Section


class Movements:
    def __init__(
        self, program: Program, transport: DeviceTransport, views: Views, native_half: bool
    ) -> None:
        self._program, self._transport, self._views = program, transport, views
        self._native_half = native_half

    def exchange(self, sends: Mapping[int, Data], receives: Mapping[int, Data]) -> None:
        both = [{peer: self._views(data) for peer, data in s.items()} for s in (sends, receives)]
        for transport, device in self._sides(*both[0].values(), *both[1].values()):
            leaving, arriving = ({p: _on(device, v) for p, v in side.items()} for side in both)
            transport.exchange(self._program, leaving, arriving)

    def broadcast(self, x: Data | None, out: Data, root: int) -> None:
        if x:
            self.exchange({root: x}, {root: out})
        parts = self._views(out)
        for transport, device in self._sides(parts):
            transport.broadcast(self._program, _on(device, parts), root)

    def allgather(self, x: Data, pieces: Sequence[Data]) -> None:
        mine, into = self._views(x), list(map(self._views, pieces))
        for transport, device in self._sides(mine):
            own, rows = _on(device, mine), [_on(device, each) for each in into]
            in_place = all(map(same_elements, own, rows[transport.rank]))
            transport.allgather(self._program, None if in_place else own, rows)

    def reduce(self, sections: Sequence[Section], root: int | None) -> None:
        items = []
        for x, out, how in sections:
            inputs = self._views(x)
            outputs = self._views(out) if out else [None] * len(inputs)
            items += [Item(self._how(how, x), x, o) for x, o in zip(inputs, outputs, strict=True)]
        for transport, device in self._sides([item.x for item in items]):
            theirs = [item for item in items if on_device(item.x) == device]
            reducing.reduce(self._program, transport, theirs, root)

    def reduce_scatter(self, pieces: Mapping[int, Data], out: Data, how: ops.Reduction) -> None:
        views = [view for data in pieces.values() for view in self._views(data)]
        (room,) = self._views(out)
        reducing.reduce_scatter(self._program, self._transport, self._how(how, room), views, room)

    def scan(self, x: Data, out: Data, how: ops.Reduction, exclusive: bool) -> None:
        (array,), (room,), turn = self._views(x), self._views(out), self._transport.host.turn
        item = Item(self._how(how, array), array, room)
        reducing.scan(self._program, self._transport, item, exclusive)
        if exclusive and not turn.rank:
            first = ops.identity(turn.name, turn.arguments["op"], how.result)
            self._program.add(room.fill, first.item())

    def _how(self, how: ops.Reduction, x: Array) -> ops.Reduction:
        half = how.result.name in ("float16", "bfloat16") and how.name in ("sum", "prod")
        return how._replace(wire=how.result) if half and self._native_half and on_device(x) else how

    def _sides(self, *lists: Sequence[Array]) -> Iterator[tuple[Transport, bool]]:
        for transport, device in (self._transport.host, False), (self._transport, True):
            if any(on_device(array) == device for each in lists for array in each):
                yield transport, device


def _on(device: bool, views: Sequence[Array]) -> list[Array]:
    return [view for view in views if on_device(view) == device]
