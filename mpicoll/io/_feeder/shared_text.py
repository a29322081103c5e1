"""Reads samples from plain text, with each rank scanning only its share of the bytes.

A block is the lines that begin in one stretch of the file. At a fault, a very long line, or blocks
whose edges may not fit together, every rank scans on alone from the last block that was sound. So
values and errors are just those of one process, and the rules exist only in the parser.

That covers line breaks in quoted cells too. The first block begins with a row. A block that ends
within quotes is a fault, so if it is sound, the next begins with a row as well.
"""

import functools
import re
from typing import NamedTuple

import numpy as np

from mpicoll.io._feeder.dealer import Block, Dealer
from mpicoll.io._feeder.samples import Piece, Share, Team
from mpicoll.io._feeder.text import TextReader

_SMALLEST_BLOCK, _LARGEST_BLOCK = 32 << 10, 1 << 20
_LONGEST_LINE = 4 << 20
_OVERHANG = 4 << 10  # What is read at first in search of the end of a block's last line.

_LINE_END = re.compile(rb"\n|\r(?=[^\n])")
_EVERYTHING = Share(1, 0, 1)


class _Note(NamedTuple):
    """What a rank tells of a block. Its lines count from 1."""

    offset: int
    lines: int
    last_line: int
    #: The values and separators in its first and last lines with values.
    first: tuple[int, int]
    last: tuple[int, int]
    ends_in_empty_row: bool


class _Mark(NamedTuple):
    """The start of a block."""

    offset: int
    line: int
    values: int  # Before it.


class SharedText:
    length: int | None = None

    def __init__(self, alone: TextReader, team: Team) -> None:
        assert alone.origin is not None and alone.source.size is not None
        self.variable, self._alone = alone.variable, alone
        self._source = functools.cache(alone.reopen)
        self._origin, self._end = alone.origin, alone.source.size
        share = max(-(-(self._end - self._origin) // team.comm.size), _SMALLEST_BLOCK)
        self._block_bytes = -(-share // -(-share // _LARGEST_BLOCK))  # As many for each rank.
        self._blocks_left = -(-(self._end - self._origin) // self._block_bytes)

        self._line, self._last_line = alone.form.header_lines + 1, 0
        self._marks = [_Mark(self._origin, self._line, 0)]
        self._above, self._after_empty_row = (0, 0), False
        self._is_shared = True
        self._dealer = Dealer(alone.share, alone.variable.size, alone.dtype, self._parse)
        self._dealer.join(team)

    def read(self, start: int, stop: int) -> Piece:
        share, size, dealer = self._alone.share, self.variable.size, self._dealer
        while self._marks[1:] and self._marks[1].values < start * size:
            del self._marks[0]
        # One value further, so that the checks which involve the next line have run.
        while self._is_shared and self._blocks_left > 0 and dealer.count <= stop * size:
            values, told = dealer.fetch()
            self._blocks_left -= len(told)
            if not self._accept(told):
                self._give_up()
            else:
                dealer.deal(values, told)
        if self._is_shared and dealer.count < stop * size and dealer.count % size:
            self._give_up()
        if not self._is_shared:
            return self._alone.read(start, stop)
        stop = min(stop, dealer.count // size)
        count = share.among(stop) - share.among(start)
        return Piece(dealer.take(count * size).reshape(count, *self.variable.dims), stop)

    def ending(self) -> str:
        return self._alone.ending(self._last_line if self._is_shared else None)

    def _give_up(self) -> None:
        self._is_shared = False
        self._alone.resume(*self._marks[0])

    def _accept(self, told: list[tuple[int, _Note | None]]) -> bool:
        """Whether these blocks are sound, and follow on from those before."""
        count = self._dealer.count
        for length, note in told:
            if note is None:
                return False
            if length:
                (values, marks), (values_above, marks_above) = note.first, self._above
                may_lack_a_cell = 0 < marks == marks_above and values != values_above
                if may_lack_a_cell or self._after_empty_row:
                    return False
                if count:  # Or the first mark stands, with any empty rows that follow it.
                    self._marks.append(_Mark(note.offset, self._line, count))
                self._above, self._last_line = note.last, self._line + note.last_line - 1
            self._after_empty_row |= note.ends_in_empty_row
            self._line, count = self._line + note.lines, count + length
        return True

    def _parse(self, index: int) -> Block:
        alone, nothing = self._alone, np.empty(0, self._alone.dtype)
        if (found := self._lines_of(index)) is None:
            return nothing, None
        offset, text = found
        parser, parts = alone.parser(1, 0, _EVERYTHING, is_first=index == 0), [nothing]
        while text or parser.has_backlog:
            text, values, fault = alone.parse(parser, text, True, 1 << 62)
            if fault:
                return nothing, None
            parts.append(values)
        note = _Note(offset, parser.line - 1, parser.last_line, *parser.edges)
        return np.concatenate(parts, dtype=alone.dtype), note

    def _lines_of(self, index: int) -> tuple[int, memoryview] | None:
        """A block's offset and text, or None if its last line is too long."""
        start = self._origin + index * self._block_bytes
        stop = min(start + self._block_bytes, self._end)
        if start >= stop:
            return self._end, memoryview(b"")
        at = start - (index > 0)  # A line begins at ``start`` if one ends just before.
        data = self._bytes(at, stop + _OVERHANG)
        begun = 0 if index == 0 else found.end() if (found := _LINE_END.search(data)) else len(data)
        if at + begun >= stop:
            return self._end, memoryview(b"")
        while not (ended := _LINE_END.search(data, stop - 1 - at)) and at + len(data) < self._end:
            if (beyond := at + len(data) - stop) > _LONGEST_LINE:
                return None
            data += self._bytes(at + len(data), at + len(data) + beyond)
        return at + begun, memoryview(data)[begun : ended.end() if ended else None]

    def _bytes(self, start: int, stop: int) -> bytearray:
        data = bytearray(min(stop, self._end) - start)
        if self._source().read_into(memoryview(data), start) < len(data):
            raise OSError(f"{self.variable.path} became shorter while it was read.")
        return data
