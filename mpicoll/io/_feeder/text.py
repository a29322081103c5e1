"""Reads samples from text, with each rank scanning all of it."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._core import text as native
from mpicoll.io._feeder import faults, form, lines
from mpicoll.io._feeder.samples import Piece, Share, Variable, convert
from mpicoll.io._formats.source import STREAMING, Source

_BLOCK_BYTES = 1 << 20  # read at a time; the header must end within as many
_FIRST_BYTES = 96 << 10  # enough for most headers and the rows that are looked at
_BLOCK_VALUES = 1 << 17  # parsed at a time
_LONGEST_ROW = 16 << 20  # of a table, in bytes
_MOST_VALUES = 1 << 62  # no file has more, and the parser counts in 64 bits

_LINE_END = re.compile(rb"\r\n?|\n")


class TextReader:
    length: int | None = None

    def __init__(
        self, variable: Variable, share: Share, source: Source, reopen: Callable[[], Source]
    ) -> None:
        """``reopen`` gives a source of the same file that suits reading it in parts."""
        self.variable, self.share, self.source, self.reopen = variable, share, source, reopen
        self.dtype = np.dtype(float) if variable.dtype is None else variable.dtype
        self._parsed, self._range = _storage(variable, self.dtype)
        first = source.stream.read(min(_FIRST_BYTES, _BLOCK_BYTES))
        self._encoding = json.detect_encoding(first)  # By its mark, or by the zeros in it.
        self._blocks = self._utf8_blocks(first)
        self._text, self._final = memoryview(b""), False

        self._skip_lines()
        self.form = self._detect()
        self._text = self._text[self.form.header_bytes :]
        #: Where the rows begin, if the file goes on and its bytes can be parsed from anywhere.
        self.origin: int | None = None
        if source.size is not None and self._encoding.startswith("utf-8") and not self._final:
            self.origin = source.stream.tell() - len(self._text)
        self._parser = self.parser(self.form.header_lines + 1, 0, share, is_first=True)

    def parser(self, line: int, count: int, share: Share, *, is_first: bool) -> native.Parser:
        take = min(share.batch_size * self.variable.size, _MOST_VALUES // share.ranks)
        table = self.form.table
        return native.Parser(
            self.form.dialect,
            self._range,
            (share.rank * take, take, share.ranks * take),
            (line, count),
            table if is_first or table.columns else table._replace(width=0),
        )

    def parse(
        self, parser: native.Parser, text: memoryview, final: bool, until: int
    ) -> tuple[memoryview, NDArray[Any], Any]:
        """Takes one step towards ``until``. Gives the text left, the values and any fault."""
        until = min(until, parser.count + _BLOCK_VALUES)
        out = np.empty(until - parser.count, self._parsed)
        used, stored, fault = parser.parse(text, final, until, out)
        return text[used:], out[:stored].astype(self.dtype), fault

    def resume(self, offset: int, line: int, count: int) -> None:
        """Goes on from the start of this line, at this offset, which follows so many values."""
        self.source.stream.seek(offset)
        self._encoding, self._text, self._final = "utf-8", memoryview(b""), False
        self._blocks = self._utf8_blocks(self.source.stream.read(_BLOCK_BYTES))
        self._parser = self.parser(line, count, self.share, is_first=offset == self.origin)

    def read(self, start: int, stop: int) -> Piece:
        size, parser = self.variable.size, self._parser
        if parser.count < start * size and (error := self._scan(start)[2]):  # After ``resume``.
            return Piece(np.empty((0, *self.variable.dims), self.dtype), start, error)
        parts, stop, error = self._scan(stop)
        stop = max(start, stop)
        count = self.share.among(stop) - self.share.among(start)
        values = np.concatenate(parts, dtype=self.dtype) if len(parts) > 1 else parts[0]
        return Piece(values[: count * size].reshape(count, *self.variable.dims), stop, error)

    def signature(self) -> object:
        size = self.source.size or 0
        # The first request has brought a small remote file whole.
        is_small = size <= (STREAMING if self.source.is_remote else _FIRST_BYTES)
        return None if self.origin is None or is_small else (size, self.origin, self.form)

    def ending(self, line: int | None = None) -> str:
        line = line or self._parser.last_line
        return f"{self.variable.path}, line {line}," if line else self.variable.path

    def _scan(self, stop: int) -> tuple[list[NDArray[Any]], int, Exception | None]:
        """This rank's values up to that sample, the sample reached, and what stopped it short."""
        size, parser = self.variable.size, self._parser
        parts = []
        while True:
            before = parser.count
            self._text, values, fault = self.parse(parser, self._text, self._final, stop * size)
            parts.append(values)
            if fault:
                kind, line, sound, token, cells = fault
                reason = self._reason(kind, line, token.decode(errors="replace"), cells, sound)
                return parts, sound // size, faults.at(self.variable, line, reason)
            if self._final and not self._text and not parser.has_backlog:
                stop, left = divmod(parser.count, size)
                return parts, stop, self._leftover(left) if left else None
            if parser.count == stop * size:
                return parts, stop, None
            if parser.count < before + _BLOCK_VALUES:
                if len(self._text) > _LONGEST_ROW:
                    reason = f"a row has at most {_LONGEST_ROW >> 20} MiB. Is a quote left open?"
                    return (
                        parts,
                        parser.count // size,
                        faults.at(self.variable, parser.line, reason),
                    )
                self._refill()

    def _detect(self) -> form.Form:
        """Reads no further than it must, since with ``comm`` every rank reads this part."""
        while len(self._text) < min(_FIRST_BYTES // 2, _BLOCK_BYTES) and not self._final:
            self._refill()
        is_enough = self._final or form.is_enough(bytes(self._text))
        while len(self._text) < _BLOCK_BYTES and not self._final and not is_enough:
            self._refill()
        return form.detect(self.variable, bytes(self._text), self._final)

    def _utf8_blocks(self, block: bytes) -> Iterator[bytes]:
        """The text without its byte-order mark. 8-bit encodings pass: numbers are alike in all."""
        decoder = codecs.getincrementaldecoder(self._encoding)(errors="replace")
        is_wide = not self._encoding.startswith("utf-8")
        block = block.removeprefix(codecs.BOM_UTF8)
        while block:
            yield decoder.decode(block).encode() if is_wide else block
            block = self.source.stream.read(_BLOCK_BYTES)
        if rest := decoder.decode(b"", final=True):
            yield rest.encode()

    def _refill(self) -> None:
        block = next(self._blocks, None)
        if block is None:
            self._final = True
        else:
            self._text = memoryview(b"".join((self._text, block)))

    def _skip_lines(self) -> None:
        for skipped in range(self.variable.skip_lines):
            begun = False
            while True:
                end = _LINE_END.search(self._text)
                # A carriage return at the end of the text may have its line feed in the next block.
                if self._final or (end and end.end() < len(self._text)):
                    break
                self._text = self._text[-2:]
                self._refill()
                begun = bool(self._text)
            if not (end or begun or self._text):
                raise ValueError(
                    f"{self.variable.path} has {skipped} lines, "
                    f"but skip_lines is {self.variable.skip_lines}."
                )
            self._text = self._text[end.end() if end else len(self._text) :]

    def _leftover(self, left: int) -> ValueError:
        size = self.variable.size
        return ValueError(
            f"{self.variable.path}, line {self._parser.last_line}: the file ends with {left} of "
            f"the {size} numbers of a sample of {self.variable.dims}, after "
            f"{self._parser.count // size} whole ones. Check dims, and that the file is complete."
        )

    def _reason(self, kind: str, line: int, token: str, cells: int, sound: int) -> str:
        names_line = self.form.names_line
        if kind == "cells":
            width = self.form.table.width
            why = f"line {names_line} names" if names_line else "the first row has"
            remedy = "Give each row all its cells."
            if names_line and self.variable.columns is None:
                remedy += (
                    f" If line {names_line} is a title above a stream of numbers, pass "
                    f"skip_lines={self.form.header_lines}."
                )
            return f"it has {cells} cell{'s' * (cells != 1)}, but {why} {width}. {remedy}"
        if kind == "empty row" and self.form.dialect.blank_is_cell:
            kind = "blank"
        if kind != "number":
            return faults.reason(self.variable, kind, token)
        if self.form.dialect.decimal_comma and "." in token and native.is_number(token):
            return f"{faults.show(token)} has a point, but this file is read with decimal commas."
        is_early = line <= lines.SAMPLE_ROWS and not (sound and self.form.table.columns)
        return faults.not_a_number(token, line if is_early else None)


def _storage(
    variable: Variable, dtype: np.dtype[Any]
) -> tuple[str, tuple[bool, float, int, int, int | None]]:
    """The type in which the parser stores values, their range, and the bits of a missing one."""
    if dtype.kind == "b":
        parsed, limits = "u8", (True, 0.0, 0, 1)
    elif dtype.kind in "iu":
        parsed = f"{dtype.kind}8"
        limits = True, 0.0, -int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    elif dtype.kind == "f" and dtype.itemsize <= 8:
        largest = np.finfo(dtype).max
        half_step = float(largest - np.nextafter(largest, dtype.type(0))) / 2
        parsed, limits = "f8", (False, float(largest) + half_step, 0, 0)
    else:
        raise TypeError(
            f"{variable.path} is text, which is read as bools, integers or floats up to float64, "
            f"not as {dtype}. For complex numbers, read pairs of floats and view them as complex."
        )
    if variable.missing is None:
        return parsed, (*limits, None)
    missing = np.array([variable.missing])
    if missing.dtype.hasobject or (converted := convert(missing, dtype))[1] is not None:
        raise ValueError(
            f"missing is {variable.missing}, which does not fit {dtype}, the dtype of "
            f"{variable.path}. It can be a dict, with a value for each variable that needs one."
        )
    return parsed, (*limits, int(converted[0].astype(parsed).view("u8")[0]))
