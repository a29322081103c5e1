"""The top of a text file as lines, cells and tokens."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from mpicoll._core.text import could_be_one_number, is_missing, is_number

# How many rows are looked at, and the bytes after which no further one is begun.
SAMPLE_ROWS = 200
SAMPLE_BYTES = 32 << 10

_LINE = re.compile(rb"([^\r\n]*)(\r\n?|\n|\Z)")
# It goes on past the line breaks in a quoted cell.
_ROW = re.compile(
    rb'(?!\s*#)((?:(?<![^\s,;])"[^"]*(?:""[^"]*)*"(?![^\s,;])|[^\r\n])*)(\r\n?|\n|\Z)'
)
_UNCOMMENTED = re.compile(r'(?:"[^"]*"|[^#])*')
_UNCOMMENTED_LABELS = re.compile(r'\s*(?=#)|(?:"[^"]*"|[^#]|#(?=\S))*')  # As in "Apt #3".
_TOKEN = re.compile(r'"[^"]*"|[^\s,;\x1a]+')
_QUOTED = re.compile(r'"[^"]*"')


class Line(NamedTuple):
    """Or several, if a quoted cell has a line break in it."""

    number: int
    last_number: int
    start: int  # In bytes.
    end: int  # Past its line end.
    whole: str
    text: str  # Without its comment.
    tokens: list[str]
    is_cut: bool  # It may go on in the next block.

    def follows(self, other: "Line") -> bool:
        return self.start == other.end

    def cells(self, separator: str | None) -> list[str]:
        return cells_of(self.text, separator)

    def filled(self, separator: str | None) -> list[str]:
        """Its cells up to the last that has anything in it."""
        cells = self.cells(separator)
        while cells and not cells[-1]:
            cells.pop()
        return cells


def split(head: bytes, final: bool, first: int, *, has_labels: bool = False) -> Iterator[Line]:
    """The lines that are not blank. ``head`` is all of the text, if ``final``."""
    uncommented = _UNCOMMENTED_LABELS if has_labels else _UNCOMMENTED
    start, number = 0, first
    while start < len(head) and (match := _LINE.match(head, start)):
        breaks = 0
        if b'"' in match[1]:
            match = _ROW.match(head, start) or match
            breaks = len(match[1].splitlines()) - 1
        text = whole = match[1].decode(errors="replace").replace("\ufeff", "")
        if "#" in text:
            text = next(uncommented.finditer(text))[0]
        tokens = _TOKEN.findall(text)
        if is_cut := not final and match.end() == len(head):
            del tokens[-1:]
        if whole.strip():
            yield Line(number, number + breaks, start, match.end(), whole, text, tokens, is_cut)
        start, number = match.end(), number + breaks + 1


def sample(lines: Iterable[Line], is_row: Callable[[Line], bool]) -> tuple[list[Line], list[Line]]:
    """The lines above the first row, and some from there on. Those with no token are left out."""
    above: list[Line] = []
    rows: list[Line] = []
    for line in lines:
        if line.tokens and not (rows and line.is_cut):
            (rows if rows or is_row(line) else above).append(line)
        if rows and (len(rows) == SAMPLE_ROWS or line.end - rows[0].end > SAMPLE_BYTES):
            break
    return above, rows


def cells_of(text: str, separator: str | None) -> list[str]:
    """Without their padding and quotes. A separator of None stands for blanks."""
    text = text.replace("\x1a", " ")
    if separator != ";":  # Some programs end each row with a semicolon.
        text = text.rstrip("; ")
    if '"' not in text:
        return [cell.strip() for cell in text.split(separator)]
    if separator is None:
        cells = re.findall(r'(?:"[^"]*")+|\S+', text)
    else:
        cells = re.findall(rf'(?:^|{separator})( *(?:"[^"]*")*[^{separator}]*)', " " + text)
    return [_unwrapped(cell.strip()) for cell in cells]


def _unwrapped(cell: str) -> str:
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"').strip() if is_quoted else cell


def unquoted(text: str) -> str:
    """With a bare pair of quotes for each quoted cell."""
    return _QUOTED.sub('""', text)


def is_value(token: str) -> bool:
    """Whether it is a number in some dialect, or stands for a missing one."""
    return is_number(token) or is_missing(token) or could_be_one_number(token.strip('"'))
