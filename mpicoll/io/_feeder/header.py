"""Tells a text file's titles and column names from its rows."""

import itertools
import re
import unicodedata
import warnings
from collections.abc import Iterable

from mpicoll._core.text import is_missing, is_number
from mpicoll.io._feeder import faults, lines
from mpicoll.io._feeder.lines import Line
from mpicoll.io._feeder.samples import Variable

_BINARY = re.compile(r"[\0-\x08\x0e-\x19]")
_NOTE = re.compile(r"\s*(?:[%!@]|//|\"?[^\W\d][^:=,;\t]*[:=])")  # "% made by", "grid: 3 4"
_REMARK = re.compile(r"\s*(?:[%!@]|//|[^\W\d][\w ]*(?:: | = ))")  # Unlike Err:502, never a cell.
_RULE = re.compile(r"(?=.*[-=_]{3})[-=_+|,;\s]*")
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
    for before, line in reversed(list(zip([None, *above], above, strict=False))):
        if line.last_number > line.number and _encloses_numbers(line):
            raise faults.at(variable, line.number, faults.reason(variable, "quote", line.text))
        is_title = _NOTE.match(line.text) or (has_words_below and line.tokens[0][0].isalpha())
        if before and not is_title and "-" in line.cells(separator):  # A unit, or a missing value.
            is_title = _could_be_units(line, names_in(before, separator), separator)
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
    while at and counts[at - 1] == counts[at] and above[at].follows(above[at - 1]):
        at -= 1
    return at


def last_line(variable: Variable, above: list[Line], at: int, separator: str | None) -> Line:
    """Of a header whose names are at this index. All that follows is rows, or is refused.

    Only rules, notes and lines of different words, as units are, can follow, and with a warning.
    """
    is_lone = len(names_in(above[at], separator)) == 1
    follows_words = at and above[at].follows(above[at - 1])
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
        _warn_of_skipping(variable, doubtful[0], above[at])
    return above[at]


def last_of_units(
    variable: Variable, names: list[str], below: Iterable[Line], separator: str | None
) -> Line | None:
    """The last of the rules and units with which these lines begin, if the rows show them as such.

    Units may be dashes, which ``last_line`` takes for missing values, or lie above labels.
    """
    top = list(itertools.islice((line for line in below if line.tokens), 4))
    others = [line for line in top if not _RULE.fullmatch(line.text)]
    if len(others) > 1 and _are_units(variable, names, others[0], others[1], separator):
        del others[0]
    if not others or not (skipped := top[: top.index(others[0])]):
        return None
    _warn_of_skipping(variable, skipped[0], skipped[-1])
    return skipped[-1]


def respelled(names: list[str], wanted: set[str]) -> list[str]:
    """With each wanted name that is absent in place of those that differ from it only in case.

    Single letters must match exactly: t is time, and T is temperature.
    """
    absent = {_folded(name): name for name in sorted(wanted - set(names)) if len(name) > 1}
    return [name if name in wanted else absent.get(_folded(name), name) for name in names]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _could_be_units(line: Line, names: list[str], separator: str | None) -> bool:
    cells = line.cells(separator)
    return 1 < len(names) <= len(cells) and not any(
        _resembles_value(cell) or _DATE_OR_TIME.match(cell) or _FOR_A_VALUE.fullmatch(cell)
        for cell in cells
    )


def _are_units(
    variable: Variable, names: list[str], line: Line, row: Line, separator: str | None
) -> bool:
    if not _could_be_units(line, names, separator):
        return False
    if not any(map(_resembles_value, row.cells(separator))):
        return False
    pairs = list(zip(line.cells(separator)[: len(names)], row.cells(separator), strict=False))
    if {unit for unit, _ in pairs if unit} != {"-"}:
        words = {unit for unit, cell in pairs if cell and lines.is_value(cell)}
        words = {word for word in words if not is_missing(word)}
        return len(words) + any(unit in ("", "-") for unit, _ in pairs) > 1
    if variable.missing is not None and all(lines.is_value(cell) for _, cell in pairs):
        raise faults.at(
            variable,
            line.number,
            f"{faults.show(line.text)} could be units, or a row of missing values. Remove it if "
            "it is units; if it is a row, write NA in it.",
        )
    return True


def _warn_of_skipping(variable: Variable, first: Line, last: Line) -> None:
    # With skip_lines, the names would be skipped too.
    is_by_name = any(isinstance(column, str) for column in variable.columns or ())
    remedy = "" if is_by_name else f" If it is that, skip_lines={last.last_number} says so."
    warnings.warn(
        f"{variable.path}, line {first.number}: {faults.show(first.text.strip())} is skipped as "
        f"part of the header.{remedy} If it is a row, correct it.",
        stacklevel=1,
    )


def _encloses_numbers(line: Line) -> bool:
    """Whether a stray quote in a title may have made the rows below it part of the title."""
    inner = lines.split("\n".join(line.text.splitlines()[1:-1]).encode(), True, 1)
    return any(each.tokens and all(map(lines.is_value, each.tokens)) for each in inner)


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
