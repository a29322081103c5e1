"""Finds from the top of a text file where its numbers begin, and what its commas and tabs mean.

The parser holds the rest of the file to what is found here, and refuses whatever does not fit.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from mpicoll._core.text import could_be_one_number, is_number
from mpicoll.io._readers.reader import Variable

# How many rows of numbers are looked at, and the bytes after which no further one is begun.
_SAMPLE_ROWS = 200
_SAMPLE_BYTES = 32 << 10

_LINE = re.compile(rb"([^\r\n]*)(\r\n?|\n|\Z)")
_UNCOMMENTED = re.compile(r'(?:"[^"]*"|[^#])*')
_TOKEN = re.compile(r'"[^"]*"|[^\s,;\x1a]+')
_QUOTED = re.compile(r'"[^"]*"')
_BINARY = re.compile(r"[\0-\x08\x0e-\x19]")
_NOTE = re.compile(r"\s*(?:[%!@]|//|\"?[^\W\d][^:=,;\t]*[:=])")  # "% made by", "grid: 3 4"
_DATE_OR_TIME = re.compile(r"\W?(?:\d{1,4}([-/])\d\d?\1\d+|\d\d?\.\d\d?\.\d{4}\b|\d\d?:\d\d)")
_NUMBER_START = re.compile(r"\W*\d|[^\W\d]\d+\.\d\d")
_MISSING = re.compile(r"NA|N/A|n/a|NULL|null|None|missing|TRUE|FALSE|True|False|[?.-]|--|\*+")
_DECIMAL_COMMA = re.compile(r"[-+\u2212]?\d*,\d+(?:[eEdD][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}(?:,\d{3})+")
_PADDED_FRACTION = re.compile(r",0\d")


class Dialect(NamedTuple):
    """``src/text/parser.h`` explains the fields."""

    decimal_comma: bool
    comma_separates: bool
    comma_table: bool
    tab_table: bool
    doubt: bool


class Header(NamedTuple):
    """All that lies above the numbers."""

    nbytes: int
    last_line: int
    #: How many values a full row has, or 0 if that is not known.
    columns: int


class _Line(NamedTuple):
    number: int
    end: int
    text: str  # without its comment
    tokens: list[str]


def detect(variable: Variable, head: bytes, final: bool) -> tuple[Dialect, Header]:
    """``head`` is the text that follows the skipped lines: all of it, if ``final``."""
    above: list[_Line] = []
    rows: list[_Line] = []
    for line in _lines(head, final, variable.skip_lines + 1):
        if rows or all(map(_is_value, line.tokens)):
            rows.append(line)
            if len(rows) == _SAMPLE_ROWS or line.end - rows[0].end > _SAMPLE_BYTES:
                break
        elif _BINARY.search(line.text):
            raise ValueError(f"{variable.path} is neither text nor a .npy file.")
        else:
            above.append(line)

    separator = _separator(rows)
    _check_header(variable, above, rows, separator)
    names = _cells(above[-1].text, separator) if above else []
    while names and not names[-1]:
        names.pop()
    if len(names) == variable.size + 1 and not names[0] and separator != "\t":
        raise ValueError(
            f"{variable.path}, line {above[-1].number}: the first column has no name, so it looks "
            "like an index. Save the table without it, or count it in dims."
        )
    named = _names_columns(names, rows, separator)
    columns = len(names) if named else 0

    commas = _has_decimal_commas(rows, separator, named)
    commas = commas if variable.decimal is None else variable.decimal == ","
    quoted = any("," in token for row in rows for token in row.tokens)
    dialect = Dialect(
        decimal_comma=commas,
        comma_separates=not commas or (quoted and separator == ","),
        comma_table=separator == "," and _is_comma_table(variable, rows, columns),
        tab_table=separator == "\t" and (named or _is_tab_table(variable, rows)),
        doubt=variable.decimal != ".",
    )
    # Rows as wide as a sample lack their last value if they end with a separator.
    widths = {len(_cells(row.text, separator)) for row in rows}
    if not named and widths == {variable.size} and variable.size > 2:
        columns = variable.size
    if not above:
        return dialect, Header(0, variable.skip_lines, columns)
    return dialect, Header(above[-1].end, above[-1].number, columns)


def show(token: str) -> str:
    return repr(token if len(token) <= 40 else token[:37] + "...")


def advice(token: str, line: int) -> str:
    """What to do about a token that is not a number."""
    if could_be_one_number(token.strip('"')):
        return 'Pass decimal="," for decimal commas. Thousands separators must be removed.'
    missing = token.startswith("#") or _MISSING.fullmatch(token)
    remedy = "Write nan for a missing value." if missing else "Correct it or remove it."
    if line > _SAMPLE_ROWS:
        return remedy
    return f"{remedy} If the header ends with this line, pass skip_lines={line}."


def _lines(head: bytes, final: bool, first: int) -> Iterator[_Line]:
    """The lines that hold more than blanks, separators and a comment."""
    for number, match in enumerate(_LINE.finditer(head), first):
        text = match[1].decode(errors="replace").replace("\ufeff", "")
        if "#" in text:
            text = next(_UNCOMMENTED.finditer(text))[0]
        tokens = _TOKEN.findall(text)
        if not final and match.end() == len(head):
            tokens = tokens[:-1]  # it may go on in the next block
        if tokens:
            yield _Line(number, match.end(), text, tokens)


def _is_value(token: str) -> bool:
    return is_number(token) or token == '""' or could_be_one_number(token.strip('"'))


def _resembles_value(token: str) -> bool:
    """Whether it is a number, or was meant to be: 2.O, $3 or 12kg, but not 2theta or a date."""
    token = token.strip('"')
    if not _NUMBER_START.match(token) or _DATE_OR_TIME.match(token):
        return is_number(token)
    return is_number(token) or sum(map(str.isdigit, token)) >= sum(map(str.isalpha, token))


def _separator(rows: list[_Line]) -> str | None:
    """What divides cells, or None for blanks."""
    text = "".join(_QUOTED.sub("", row.text).strip(" ;") for row in rows)
    if ";" in text:
        return ";"
    tabbed = any("\t" in row.text.strip() for row in rows)
    if "," in text and (not tabbed or re.search(r",\s|\s,", text)):
        return ","
    return "\t" if any("\t" in row.text for row in rows) else None


def _cells(text: str, separator: str | None) -> list[str]:
    if separator is None:
        return re.findall(r'"[^"]*"|\S+', text)
    text = _QUOTED.sub(lambda quoted: quoted[0].replace(separator, "."), text)
    return [cell.strip() for cell in text.split(separator)]


def _names_columns(names: list[str], rows: list[_Line], separator: str | None) -> bool:
    table = (_cells(row.text, separator) for row in rows)
    return (
        bool(names)
        and all(names)
        and all(len(cells) >= len(names) and not any(cells[len(names) :]) for cells in table)
    )


def _check_header(
    variable: Variable, above: list[_Line], rows: list[_Line], separator: str | None
) -> None:
    """Refuses to skip a line that may be a row of numbers with something wrong in it."""
    if not above:
        return
    if not rows:
        line = next((each for each in above if any(map(_resembles_value, each.tokens))), above[0])
        raise _not_a_number(variable, line, "No line holds numbers alone. ")
    width = sum(map(bool, _cells(rows[0].text, separator)))
    has_words_below = False
    for line in reversed(above):
        is_title = _NOTE.match(line.text) or (has_words_below and line.tokens[0][0].isalpha())
        if not is_title and _resembles_row(line, separator, width):
            raise _not_a_number(variable, line)
        has_words_below |= not any(map(_resembles_value, line.tokens))


def _resembles_row(line: _Line, separator: str | None, width: int) -> bool:
    alike = list(map(_resembles_value, line.tokens))
    if 2 * sum(alike) + alike[0] > len(alike):  # most of it, or half of it and its start
        return True
    cells = [cell for cell in _cells(line.text, separator) if cell]
    values = sum(map(_resembles_value, cells))
    missing = sum(bool(_MISSING.fullmatch(cell)) for cell in cells)
    if len(cells) != width:
        return bool(values) and values + missing == len(cells) and len(line.tokens) == len(cells)
    # A sentence has words between its blanks too, but column names are seldom numbers.
    return 2 * (values + missing) >= width or bool(values and separator)


def _not_a_number(variable: Variable, line: _Line, remark: str = "") -> ValueError:
    token = next(token for token in line.tokens if not _is_value(token))
    return ValueError(
        f"{variable.path}, line {line.number}: {show(token)} is not a number. "
        f"{remark}{advice(token, line.number)}"
    )


def _has_decimal_commas(rows: list[_Line], separator: str | None, named: bool) -> bool:
    """Whether semicolons, quotes or named columns show commas within numbers, and not as 1,234."""
    if separator == ";" or (separator == "\t" and named):
        cells = [cell.strip('"') for row in rows for cell in _cells(row.text, separator)]
    else:
        cells = [token.strip('"') for row in rows for token in row.tokens]
    with_commas = [cell for cell in cells if "," in cell]
    return (
        not any("." in row.text for row in rows)
        and all(map(_DECIMAL_COMMA.fullmatch, with_commas))
        and not all(map(_THOUSANDS.fullmatch, with_commas))
    )


def _is_comma_table(variable: Variable, rows: list[_Line], columns: int) -> bool:
    """Whether a line such as 1,5 is two numbers, judging by the other lines and the arguments."""
    if columns > 1 and variable.size % columns == 0:  # "depth, m" may name a single column
        return True
    texts = [row.text.strip().rstrip(",;") for row in rows if len(row.tokens) > 1]
    if not all(could_be_one_number(text) or _DECIMAL_COMMA.fullmatch(text) for text in texts):
        return True
    if any(map(_PADDED_FRACTION.search, texts)):
        return False
    whole = variable.dtype is not None and variable.dtype.kind != "f"
    if whole and not all(map(_THOUSANDS.fullmatch, texts)):
        return True
    return all(len(row.tokens) == variable.size for row in rows)


def _is_tab_table(variable: Variable, rows: list[_Line]) -> bool:
    """Whether each tab ends a cell. If not, tabs indent and align as spaces do."""
    shapes = {(row.text.count("\t") + 1, len(row.tokens)) for row in rows}
    if len({cells for cells, _ in shapes}) == 1:
        return len(shapes) > 1 or any(cells in (values, variable.size) for cells, values in shapes)
    full = {cells for cells, values in shapes if cells == values}
    return any(values < cells and cells in full for cells, values in shapes)
