"""Tells a text file's titles and column names from its rows."""

import re
import warnings

from mpicoll._core.text import is_missing, is_number
from mpicoll.io._readers import faults, lines
from mpicoll.io._readers.lines import Line
from mpicoll.io._readers.reader import Variable

_BINARY = re.compile(r"[\0-\x08\x0e-\x19]")
_NOTE = re.compile(r"\s*(?:[%!@]|//|\"?[^\W\d][^:=,;\t]*[:=])")  # "% made by", "grid: 3 4"
_REMARK = re.compile(r"\s*(?:[%!@]|//|[^\W\d][\w ]*(?:: | = ))")  # Unlike Err:502, never a cell.
_RULE = re.compile(r"[-=_+|,;\s]*[-=_]{3}[-=_+|,;\s]*")
_DATE_OR_TIME = re.compile(r"\W?(?:\d{1,4}([-/])\d\d?\1\d+|\d\d?\.\d\d?\.\d{4}\b|\d\d?:\d\d)")
_NUMBER_START = re.compile(r"\W*\d|[^\W\d]\d+\.\d\d")
_FOR_A_VALUE = re.compile(r"TRUE|FALSE|True|False|\*+")


def check(variable: Variable, above: list[Line], rows: list[Line], separator: str | None) -> None:
    """Refuses to skip a line that may be a row of numbers with something wrong in it."""
    if any(_BINARY.search(line.text) for line in above):
        raise ValueError(f"{variable.path} is neither text nor .npy, .npz, HDF5 or Zarr.")
    if above and not rows:
        line = next((each for each in above if any(map(_resembles_value, each.tokens))), above[0])
        raise _not_a_number(variable, line, "No line holds numbers alone. ")
    has_words_below = False
    for line in reversed(above):
        is_title = _NOTE.match(line.text) or (has_words_below and line.tokens[0][0].isalpha())
        if not is_title and _resembles_row(line, separator, len(rows[0].filled(separator))):
            raise _not_a_number(variable, line)
        has_words_below |= not any(map(_resembles_value, line.tokens))


def names_in(line: Line, separator: str | None) -> list[str]:
    """None at all unless the line could name columns."""
    if separator is None and "\t" in line.text:
        cells = [cell for cell in line.cells("\t") if cell]
    else:
        cells = line.filled(separator if separator != "\t" or "\t" in line.text else None)
    is_other = _NOTE.match(line.text) or _RULE.fullmatch(line.text) or any(map(is_number, cells))
    return [] if is_other else cells


def find_names(
    variable: Variable, above: list[Line], rows: list[Line], separator: str | None
) -> int | None:
    """The index of the line that names the columns: of several alike in a row, the first."""
    widths = [len(row.filled(separator)) for row in rows]
    counts = [len(names_in(line, separator)) for line in above]

    def fits(count: int) -> bool:
        # A title has few separators but any number of words.
        is_plausible = count == variable.size or (separator is not None and count >= min(widths))
        return count == widths[0] or (count > 1 and is_plausible)

    at = next((at for at in reversed(range(len(above))) if counts[at] and fits(counts[at])), None)
    while at and counts[at - 1] == counts[at] and above[at - 1].number == above[at].number - 1:
        at -= 1
    return at


def last_line(variable: Variable, above: list[Line], at: int, separator: str | None) -> Line:
    """Of a header whose names are at this index. All that follows is rows, or is refused.

    Only rules, notes and lines of different words, as units are, can follow, and with a warning.
    """
    is_lone = len(names_in(above[at], separator)) == 1
    follows_words = at and above[at - 1].number == above[at].number - 1
    # Where a row is one cell, that of the first could be taken for a name under a title.
    doubtful = [above[at]] if is_lone and follows_words and names_in(above[at - 1], None) else []
    for line in above[at + 1 :]:
        words = set(line.cells(separator)) - {""}
        are_units = len(words) > 1 and not any(map(_resembles_value, words))
        is_note = _REMARK.match(line.text)
        if not (_RULE.fullmatch(line.text) or ((are_units or is_note) and not variable.columns)):
            break
        doubtful.append(line)
        at += 1
    if doubtful:
        warnings.warn(
            f"{variable.path}, line {doubtful[0].number}: {faults.show(doubtful[0].text.strip())} "
            f"is skipped as part of the header. If it is that, skip_lines={above[at].number} says "
            "so; if it is a row, correct it.",
            stacklevel=1,
        )
    return above[at]


def _resembles_value(token: str) -> bool:
    """Whether it is a number, or was meant to be: 2.O, $3 or 12kg, but not 2theta or a date."""
    token = token.strip('"')
    if not _NUMBER_START.match(token) or _DATE_OR_TIME.match(token):
        return is_number(token)
    return is_number(token) or sum(map(str.isdigit, token)) >= sum(map(str.isalpha, token))


def _resembles_row(line: Line, separator: str | None, width: int) -> bool:
    alike = list(map(_resembles_value, line.tokens))
    if 2 * sum(alike) + alike[0] > len(alike):  # most of it, or half of it and its start
        return True
    cells = [cell for cell in line.cells(separator) if cell]
    values = sum(map(_resembles_value, cells))
    missing = sum(is_missing(cell) or bool(_FOR_A_VALUE.fullmatch(cell)) for cell in cells)
    if len(cells) != width:
        return bool(values) and values + missing == len(cells) and len(line.tokens) == len(cells)
    # A sentence has words between its blanks too, but column names are seldom numbers.
    return 2 * (values + missing) >= width or bool(values and separator)


def _not_a_number(variable: Variable, line: Line, remark: str = "") -> ValueError:
    token = next((token for token in line.tokens if not lines.is_value(token)), line.text)
    return faults.at(variable, line.number, faults.not_a_number(token, line.number, remark))
