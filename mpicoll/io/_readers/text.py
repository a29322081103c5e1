"""Reads samples from text: a stream of numbers, however its lines break."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpicoll._core import text as native
from mpicoll.io._readers import dialect
from mpicoll.io._readers.reader import Piece, Share, Variable
from mpicoll.io._readers.source import Source

_BLOCK_BYTES = 1 << 20  # read at a time; the header must end within as many
_BLOCK_VALUES = 1 << 17  # parsed at a time
_MOST_VALUES = 1 << 62  # no file has more, and the parser counts in 64 bits

_LINE_END = re.compile(rb"\r\n?|\n")
# By byte-order mark, or by the zeros beside the first characters.
_WIDE_ENCODINGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"([\t-~]\0){2}": "utf-16-le",
    rb"(\0[\t-~]){2}": "utf-16-be",
}


class TextReader:
    length: int | None = None

    def __init__(self, variable: Variable, share: Share, source: Source) -> None:
        self.variable, self._share = variable, share
        self._dtype = np.dtype(float) if variable.dtype is None else variable.dtype
        self._parsed, limits = _storage(variable.path, self._dtype)
        self._blocks = _utf8_blocks(source)
        self._text, self._final = memoryview(b""), False

        self._skip_lines()
        while len(self._text) < _BLOCK_BYTES and not self._final:
            self._refill()
        self._dialect, header = dialect.detect(variable, bytes(self._text), self._final)
        self._text = self._text[header.nbytes :]
        take = min(share.batch_size * variable.size, _MOST_VALUES // share.ranks)
        self._parser = native.Parser(
            self._dialect,
            limits,
            (share.rank * take, take, share.ranks * take),
            header.last_line + 1,
            header.columns,
        )

    def read(self, start: int, stop: int) -> Piece:
        size, parser = self.variable.size, self._parser
        parts, error = [], None
        while True:
            until = min(stop * size, parser.count + _BLOCK_VALUES)
            out = np.empty(until - parser.count, self._parsed)
            used, stored, fault = parser.parse(self._text, self._final, until, out)
            self._text = self._text[used:]
            parts.append(out[:stored].astype(self._dtype))
            if fault:
                kind, line, sound, token = fault
                stop, error = max(start, sound // size), self._fault(kind, line, token)
                break
            if self._final and not self._text:
                stop, left = divmod(parser.count, size)
                error = self._leftover(left) if left else None
                break
            if parser.count == stop * size:
                break
            if parser.count < until:
                self._refill()

        count = self._share.among(stop) - self._share.among(start)
        values = np.concatenate(parts, dtype=self._dtype) if len(parts) > 1 else parts[0]
        return Piece(values[: count * size].reshape(count, *self.variable.dims), stop, error)

    def ending(self) -> str:
        line = self._parser.last_line
        return f"{self.variable.path}, line {line}," if line else self.variable.path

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

    def _fault(self, kind: str, line: int, token: bytes) -> ValueError:
        text = token.decode(errors="replace")
        shown = dialect.show(text)
        if kind == "empty" or (kind == "number" and not text.strip("\"' ")):
            reason = "a cell is empty. Fill it in, with nan if its value is missing."
        elif kind == "comma":
            reason = (
                f"{shown if text else 'a comma'} could be one number, or part of one, or several. "
                'Pass decimal="," for decimal commas, or decimal="." if commas separate numbers. '
                "Thousands separators must be removed."
            )
        elif kind == "space":
            reason = (
                "a space between digits could separate thousands, or two numbers. Remove it, or "
                'pass decimal="." if every space and comma separates numbers.'
            )
        elif kind == "whole":
            reason = f"{shown} is not a whole number, so {self._dtype} cannot hold it."
        elif kind == "range":
            reason = f"{shown} is outside the range of {self._dtype}."
        elif self._dialect.decimal_comma and "." in text:
            reason = f"{shown} has a point, but this file is read with decimal commas."
        else:
            reason = f"{shown} is not a number. {dialect.advice(text, line)}"
        return ValueError(f"{self.variable.path}, line {line}: {reason}")


def _storage(path: str, dtype: np.dtype[Any]) -> tuple[str, tuple[bool, float, int, int]]:
    """The type in which the parser stores values, and the range in which they must lie."""
    if dtype.kind == "b":
        return "u8", (True, 0, 0, 1)
    if dtype.kind in "iu":
        return f"{dtype.kind}8", (True, 0, -int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    if dtype.kind != "f" or dtype.itemsize > 8:
        raise TypeError(
            f"{path} is text, which is read as bools, integers or floats up to float64, not as "
            f"{dtype}. For complex numbers, read pairs of floats and view them as complex."
        )
    largest = np.finfo(dtype).max
    half_step = float(largest - np.nextafter(largest, dtype.type(0))) / 2
    return "f8", (False, float(largest) + half_step, 0, 0)


def _utf8_blocks(source: Source) -> Iterator[bytes]:
    """The text without its byte-order mark. 8-bit encodings pass: numbers are alike in all."""
    block = source.stream.read(_BLOCK_BYTES)
    wide = next((name for start, name in _WIDE_ENCODINGS.items() if re.match(start, block)), None)
    decoder = codecs.getincrementaldecoder(wide)(errors="replace") if wide else None
    following = block.removeprefix(codecs.BOM_UTF8)
    while following:
        yield decoder.decode(following).encode() if decoder else following
        following = source.stream.read(_BLOCK_BYTES)
    if decoder:
        yield decoder.decode(b"", final=True).encode()
