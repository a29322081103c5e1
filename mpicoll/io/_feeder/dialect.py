"""Finds from a text file's first rows what its commas, spaces and tabs mean.

The parser holds the rest of the file to what is found here, and refuses whatever does not fit.
"""

import re
from typing import NamedTuple

from mpicoll._core.text import could_be_one_number, is_missing
from mpicoll.io._feeder.lines import Line, unquoted
from mpicoll.io._feeder.samples import Variable

_DECIMAL_COMMA = re.compile(r"[-+\u2212]?\d*,\d+(?:[eEdD][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}(?:,\d{3})+")
_GROUPED_WITH_POINT = re.compile(r"[-+\u2212]?[1-9]\d{0,2}(?:,\d{3})+\.\d+")
_GROUPED_WITH_COMMA = re.compile(r"[-+\u2212]?[1-9]\d{0,2}(?:\.\d{3})+,\d+")
_SPACED = re.compile(r"[-+\u2212]?[1-9]\d{0,2}(?:\s\d{3}){1,4}(?:[.,]\d+)?")
_PADDED_FRACTION = re.compile(r",0\d")


class Dialect(NamedTuple):
    """``csrc/kernels/text/parser.h`` explains the fields."""

    decimal_comma: bool
    comma_separates: bool
    comma_table: bool
    tab_table: bool
    doubt: bool
    skip_empty_rows: bool
    thousands: bool
    space_table: bool = False
    blank_is_cell: bool = False


def separator_of(variable: Variable, rows: list[Line]) -> str | None:
    """What divides the cells of rows of numbers, or None for blanks."""
    texts = [unquoted(row.text) for row in rows]
    # One at the end of a row counts only if nothing else divides it.
    edges = " ;" if any(len(row.tokens) > 1 for row in rows) else " "
    text = "".join(each.strip(edges) for each in texts)
    if ";" in text:
        return ";"
    tabbed = any("\t" in row.text.strip() for row in rows)
    in_numbers = variable.decimal == "," and not _has_quoted_commas(rows)
    if "," in text and not in_numbers and (not tabbed or re.search(r",\s|\s,", text)):
        return ","
    return "\t" if any("\t" in each for each in texts) else None


def of_stream(variable: Variable, rows: list[Line], separator: str | None) -> Dialect:
    if separator == ";":
        cells = [cell for row in rows for cell in row.cells(separator)]
    else:
        cells = [token.strip('"') for row in rows for token in row.tokens]
    return of_table(variable, cells, separator)._replace(
        comma_separates=not _has_decimal_commas(variable, cells)
        or (separator == "," and _has_quoted_commas(rows)),
        comma_table=separator == "," and is_comma_table(variable, rows, 0),
        tab_table=separator == "\t" and is_tab_table(variable, rows),
        space_table=is_space_table(variable, rows),
    )


def of_table(variable: Variable, cells: list[str], separator: str | None) -> Dialect:
    """``cells`` are some of those that will be read."""
    decimal_comma = _has_decimal_commas(variable, cells)
    grouped = _GROUPED_WITH_COMMA if decimal_comma else _GROUPED_WITH_POINT
    return Dialect(
        decimal_comma=decimal_comma,
        comma_separates=separator == ",",
        comma_table=separator == ",",
        tab_table=separator == "\t",
        doubt=variable.decimal != ".",
        skip_empty_rows=not variable.is_paired and variable.missing is None,
        thousands=variable.decimal == "." or any(map(grouped.fullmatch, cells)),
    )


def is_comma_table(variable: Variable, rows: list[Line], names: int) -> bool:
    """Whether a line such as 1,5 is two numbers, judging by the other lines and the arguments."""
    if names > 1 and variable.size % names == 0:  # "depth, m" may name a single column
        return True
    texts = [row.text.strip().rstrip(",;") for row in rows if len(row.tokens) > 1]
    if not all(could_be_one_number(text) or _DECIMAL_COMMA.fullmatch(text) for text in texts):
        return True
    if any(map(_PADDED_FRACTION.search, texts)):
        return False
    whole = variable.dtype is not None and variable.dtype.kind != "f"
    if whole and not all(map(_THOUSANDS.fullmatch, texts)):
        return True
    return (
        not texts
        or all(len(row.cells(",")) == variable.size for row in rows)
        or all(len(row.tokens) == variable.size for row in rows)
    )


def is_space_table(variable: Variable, rows: list[Line]) -> bool:
    """Whether a line such as 1 234 is two numbers, judging by the other lines and the arguments."""
    if variable.decimal == ".":
        return True
    spaced = [text for row in rows if len((text := row.text.strip().rstrip(",; ")).split()) > 1]
    if not all(map(_SPACED.fullmatch, spaced)):
        return True
    widths = {len(row.cells(None)) for row in rows}
    return bool(spaced) and len(widths) == 1 and variable.size % min(widths) == 0


def is_tab_table(variable: Variable, rows: list[Line]) -> bool:
    """Whether each tab ends a cell. If not, tabs indent and align as spaces do."""
    shapes = {(row.text.count("\t") + 1, len(row.tokens)) for row in rows}
    if len({cells for cells, _ in shapes}) == 1:
        return len(shapes) > 1 or any(cells in (values, variable.size) for cells, values in shapes)
    full = {cells for cells, values in shapes if cells == values}
    return any(values < cells and cells in full for cells, values in shapes)


def _has_quoted_commas(rows: list[Line]) -> bool:
    return any("," in token for row in rows for token in row.tokens)


def _has_decimal_commas(variable: Variable, cells: list[str]) -> bool:
    """Whether these cells have commas within numbers, and not as 1,234."""
    if variable.decimal is not None:
        return variable.decimal == ","
    if any(map(_GROUPED_WITH_COMMA.fullmatch, cells)):
        return True
    with_commas = ["".join(cell.split()) for cell in cells if "," in cell]
    return (
        not any("." in cell and not is_missing(cell) for cell in cells)
        and all(map(_DECIMAL_COMMA.fullmatch, with_commas))
        and not all(map(_THOUSANDS.fullmatch, with_commas))
    )
