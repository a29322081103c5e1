"""Writes the program for a plan's movement. Each method takes the arguments of its namesake.

A dict may hold arrays of both kinds. Each side's then go by a transport of their own.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mpicoll._algorithms.reduce import Operands as Section
from mpicoll._backends.gpu import flattening, indexed
from mpicoll._backends.gpu.base import DeviceTransport
from mpicoll._backends.gpu.flattening import Item
from mpicoll._backends.gpu.operands import Views
from mpicoll._backends.gpu.program import Program
from mpicoll._backends.gpu.transport import Transport
from mpicoll._base import subnormals
from mpicoll._base.arrays import Array, cupy, on_device, same_elements
from mpicoll._calls.star_forest import GhostPattern
from mpicoll._schedule import ops
from mpicoll._schedule.data import Data, Rows
from mpicoll.strided import _rows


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

    def allgather(self, x: Data, pieces: Mapping[int, Data]) -> None:
        mine, into = self._views(x), list(map(self._views, pieces.values()))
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
            flattening.reduce(self._program, transport, theirs, root)

    def reduce_scatter(self, pieces: Mapping[int, Data], out: Data, how: ops.Reduction) -> None:
        views = [view for data in pieces.values() for view in self._views(data)]
        (room,) = self._views(out)
        flattening.reduce_scatter(self._program, self._transport, self._how(how, room), views, room)

    def scan(self, x: Data, out: Data, how: ops.Reduction, exclusive: bool) -> None:
        (array,), (room,), turn = self._views(x), self._views(out), self._transport.host.turn
        item = Item(self._how(how, array), array, room)
        flattening.scan(self._program, self._transport, item, exclusive)
        if exclusive and not turn.rank:
            first = ops.identity(turn.name, turn.arguments["op"], how.result)
            self._program.add(room.fill, first.item())

    def route(
        self, x: Data, receives: Mapping[int, Data], listed: Callable[..., Mapping[int, Rows]]
    ) -> None:
        """``listed`` gives the rows for each rank, from the call's arguments."""
        self._program.reusable, arguments = False, self._transport.host.turn.arguments
        lists = listed(arguments["dest"], arguments["rows"])
        rows = cupy().asarray(indexed.joined(lists))
        sends = indexed.packed(self._program, self._views(x), lists, rows)
        arriving = {peer: self._views(data) for peer, data in receives.items()}
        self._transport.exchange(self._program, sends, arriving)

    def forward_rows(self, pattern: GhostPattern, x: Data, out: Data, kept: list[Any]) -> None:
        """``kept`` is the plan's, for its lists on the GPU."""
        if not kept:
            places = np.argsort(indexed.joined(pattern.leaves))
            kept += indexed.uploaded(indexed.joined(pattern.roots), places)
        arrived = self._trade_rows(x, pattern.roots, kept[0], pattern.leaves)
        for room, whole in zip(self._views(out), arrived, strict=True):
            self._program.add(_rows.gather(room, whole, kept[1]))

    def reverse_rows(
        self,
        pattern: GhostPattern,
        terms: Data,
        x: Data,
        names: Sequence[str | None],
        kept: list[Any],
    ) -> None:
        if not kept:
            groups = _rows.Groups.of(indexed.joined(pattern.roots))
            kept += indexed.uploaded(indexed.joined(pattern.leaves), *groups)
        arrived = self._trade_rows(terms, pattern.leaves, kept[0], pattern.roots)
        for op, array, whole in zip(names, self._views(x), arrived, strict=True):
            self._program.add(_rows.fold(op, array, whole, _rows.Groups(*kept[1:])))

    def forward_boxes(
        self,
        sends: Mapping[int, Data],
        receives: Mapping[int, Data],
        fills: Sequence[tuple[Data, Array]],
    ) -> None:
        """``fills`` has the boxes of a constant boundary, each with its element."""
        self.exchange(sends, receives)
        for data, item in fills:
            (box,) = self._views(data)
            self._program.add(box.fill, item.item())

    def reverse_boxes(
        self, sends: Mapping[int, Data], receives: Mapping[int, Data], names: Sequence[str | None]
    ) -> None:
        """Boxes may overlap, so each has a launch of its own. ``names`` has each array's op."""
        program = self._program
        boxes = {peer: self._views(receives[peer]) for peer in sorted(receives)}
        arriving = {peer: list(map(program.empty_like, each)) for peer, each in boxes.items()}
        self._transport.exchange(program, {p: self._views(d) for p, d in sends.items()}, arriving)
        for peer, each in boxes.items():
            for box, terms, part in zip(each, arriving[peer], receives[peer].parts, strict=True):
                if (name := names[part.first]) is None:
                    program.copy([(box, terms)])
                else:
                    program.add(subnormals.apply, ops.UFUNCS[name], box, terms, box)

    def _trade_rows(
        self, x: Data, leaving: Mapping[int, Rows], rows: Array, arriving: Mapping[int, Rows]
    ) -> list[Array]:
        """For each array, all the rows that arrive, in rank order."""
        arrays = self._views(x)
        sends = indexed.packed(self._program, arrays, leaving, rows)
        wholes, recvs = indexed.rooms(self._program, arrays, arriving)
        self._transport.exchange(self._program, sends, recvs)
        return wholes

    def _how(self, how: ops.Reduction, x: Array) -> ops.Reduction:
        half = how.result.name in ("float16", "bfloat16") and how.name in ("sum", "prod")
        return how._replace(wire=how.result) if half and self._native_half and on_device(x) else how

    def _sides(self, *lists: Sequence[Array]) -> Iterator[tuple[Transport, bool]]:
        for transport, device in (self._transport.host, False), (self._transport, True):
            if any(on_device(array) == device for each in lists for array in each):
                yield transport, device


def _on(device: bool, views: Sequence[Array]) -> list[Array]:
    return [view for view in views if on_device(view) == device]
