"""Decides from the top of a text file whether it is a table or a stream, and where its rows begin.

It is a table if it has column names, or if the caller chooses columns or fills gaps.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from mpicoll._core.text import is_number
from mpicoll.io import _messages
from mpicoll.io._feeder import dialect, faults, header, lines
from mpicoll.io._feeder.lines import Line
from mpicoll.io._feeder.samples import Variable

_SEPARATORS = (";", "\t", ",")


class Table(NamedTuple):
    width: int
    separator: str
    #: Those to read. There are none in a stream, whose ``width`` is that of a full line, or 0.
    columns: tuple[int, ...]


class Form(NamedTuple):
    dialect: dialect.Dialect
    table: Table
    #: Of all that lies above the rows.
    header_bytes: int
    header_lines: int
    names_line: int | None


class _Found(NamedTuple):
    separator: str | None
    last: Line | None  # Of the header.
    names_line: int | None
    names: list[str]
    rows: list[Line]


def is_enough(head: bytes) -> bool:
    """Whether rows have plainly begun by the middle of this text, so that it has a sample."""
    top = next(lines.split(head, False, 1), None)
    if top and top.is_cut:  # One line of numbers may be all that there is.
        return bool(top.tokens) and all(map(lines.is_value, top.tokens))
    whole_lines = itertools.islice(lines.split(head[len(head) // 2 :], False, 1), 1, None)
    line = next(whole_lines, None)
    if line is None or line.is_cut:
        return False
    return 2 * sum(map(lines.is_value, line.tokens)) >= len(line.tokens) > 0


def detect(variable: Variable, head: bytes, final: bool) -> Form:
    """``head`` is the text that follows the skipped lines: all of it, if ``final``."""
    split = functools.partial(lines.split, has_labels=bool(variable.columns))
    text = split(head, final, variable.skip_lines + 1)
    if variable.columns is None:
        found = _find_numbers(variable, text)
    elif any(isinstance(column, str) for column in variable.columns):
        found = _find_by_name(variable, text)
    else:
        found = _find_by_number(variable, text)
    if found.names and found.last:
        names_end = found.last.end
        text = split(head, final, variable.skip_lines + 1)
        below = itertools.dropwhile(lambda line: line.end <= names_end, text)
        if units := header.last_of_units(variable, found.names, below, found.separator):
            found = found._replace(last=units, rows=[r for r in found.rows if r.end > units.end])
    _check_first_row(variable, found)
    separator, last, names_line, _, rows = found
    ends = (last.end, last.last_number) if last else (0, variable.skip_lines)
    if width := _width(variable, found):
        table = Table(width, separator or " ", _choose(variable, found, width))
        whole_rows = [cells for row in rows if len(cells := row.cells(separator)) >= width]
        cells = [each[column] for each in whole_rows for column in table.columns]
        spelling = dialect.of_table(variable, cells, separator)
        # Python's csv module on Windows ends its lines with CR CR LF unless told not to.
        if width == 1 and rows and b"\r\r\n" not in head:
            _check_blank_lines(variable, found, head)
            spelling = spelling._replace(blank_is_cell=True)
            ends = ends if found.names else (rows[0].start, rows[0].number - 1)
    else:
        # Rows as wide as a sample lack their last value if they end with a separator.
        widths = {len(row.cells(separator)) for row in rows}
        table = Table(
            variable.size if widths == {variable.size} and variable.size > 2 else 0, " ", ()
        )
        spelling = dialect.of_stream(variable, rows, separator)
    return Form(spelling, table, *ends, names_line)


def _check_first_row(variable: Variable, found: _Found) -> None:
    """Refuses what the parser would read as numbers, though it may well be something else."""
    if found.names or not found.rows:
        return
    separator, (first, *rest) = found.separator, found.rows
    cells = first.cells(separator)
    if variable.columns is not None:
        is_split = separator is None and any(len(row.cells(None)) > 1 for row in found.rows)
        if (
            is_split
            and variable.columns in ((0,), (-1,))
            and not dialect.is_space_table(variable, found.rows)
        ):
            raise faults.at(variable, first.number, faults.reason(variable, "space", ""))
    elif (
        separator
        and rest
        and len(cells) > 2
        and cells == [str(number) for number in range(len(cells))]
        and not any(cell.lstrip("-").isdigit() for row in rest for cell in row.cells(separator))
    ):
        raise faults.at(
            variable,
            first.number,
            f"{faults.show(first.text)} may number the columns, as pandas does, since no other row "
            f"has integers. If so, pass skip_lines={first.number}; if it is a row, pass "
            f"columns=range({len(cells)}).",
        )


def _check_blank_lines(variable: Variable, found: _Found, head: bytes) -> None:
    """Refuses to take blank lines for empty cells where they may only space out the text."""
    last, rows = found.last, found.rows

    def is_blank_between(above: Line, below: Line) -> bool:
        return not all(line.strip() for line in head[above.end : below.start].splitlines())

    is_by_name = any(isinstance(column, str) for column in variable.columns or ())
    if found.names and last and not is_by_name and is_blank_between(last, rows[0]):
        raise faults.at(
            variable,
            last.last_number + 1,
            f"a blank line may follow a title, or be an empty cell. If {faults.show(last.text)} is "
            f"a title, pass skip_lines={last.last_number}; if it is a name, pass it as columns=.",
        )
    gaps = [at for at in range(1, len(rows)) if is_blank_between(rows[at - 1], rows[at])]
    if len(rows) > 3 and gaps and gaps == list(range(variable.size, len(rows), variable.size)):
        raise faults.at(
            variable,
            rows[gaps[0] - 1].last_number + 1,
            "a blank line follows every sample, and in a file of one column those may be empty "
            "cells. Remove them, or write NA in them.",
        )


def _find_numbers(variable: Variable, text: Iterator[Line]) -> _Found:
    above, rows = lines.sample(text, lambda line: all(map(lines.is_value, line.tokens)))
    separator = dialect.separator_of(variable, rows)
    header.check(variable, above, rows, separator)
    if separator == "\t" and not dialect.is_tab_table(variable, rows):
        # The tabs align, unless some line has one name above each cell.
        width = len(rows[0].cells("\t"))
        if not any(len(names := line.filled("\t")) == width and all(names) for line in above):
            separator = None
    found = _with_names(variable, above, rows, separator)
    if separator == "\t" and found.names and len(found.names) > len(rows[0].cells("\t")):
        return found._replace(names=[name for name in found.names if name])
    return found


def _find_by_number(variable: Variable, text: Iterator[Line]) -> _Found:
    top = list(itertools.islice((line for line in text if line.tokens), 5 * lines.SAMPLE_ROWS))
    lower = [lines.unquoted(line.text) for line in top[len(top) // 2 :]]
    common = (each for each in _SEPARATORS if 2 * sum(each in row for row in lower) > len(lower))
    separator = next(common, None)
    if separator == "," and variable.decimal == "," and not any('"' in row.text for row in top):
        separator = None
    width = len(top[len(top) // 2].cells(separator)) if top else 0

    def is_row(line: Line) -> bool:
        cells = line.cells(separator)
        is_alike = len(cells) == width and any(map(is_number, cells))
        return is_alike or _has_values(variable, line, separator, [])

    above, rows = lines.sample(top, is_row)
    if above and not rows:  # The parser tells what is wrong with the first line after the names.
        above, rows = above[:-1], above[-1:]
    header.check(variable, above, rows, separator)
    found = _with_names(variable, above, rows, separator)
    if (
        above
        and not found.names
        and len(above[-1].cells(separator)) == len(rows[0].cells(separator))
    ):
        reason = f"{faults.show(above[-1].text)} could be a title, or a row with gaps"
        remedy = f"If it is a title, pass skip_lines={above[-1].number}."
        raise faults.at(variable, above[-1].number, f"{reason}. {remedy}")
    return found


def _find_by_name(variable: Variable, text: Iterator[Line]) -> _Found:
    """The last line above the rows that has all the names, also if it is a comment.

    One that has them in another case counts only if none has them exactly.
    """
    wanted = {column for column in variable.columns or () if isinstance(column, str)}
    found, is_exact = None, False
    seen: list[list[str]] = []
    for line in text:
        if found and _has_values(variable, line, found.separator, found.names):
            return found._replace(
                rows=lines.sample(itertools.chain([line], text), lambda _: True)[1]
            )
        names = re.split(r"\s#\s", re.sub(r"\A\s*# ?", "", line.whole))[0]
        for separator in (*(each for each in _SEPARATORS if each in names), None):
            cells = line._replace(text=names).filled(separator)
            if set(header.respelled([names.strip()], wanted)) == wanted:
                cells = [names.strip()]
            spelled = cells if is_exact else header.respelled(cells, wanted)
            if wanted <= set(spelled):
                found = _Found(separator, line, line.number, spelled, [])
                is_exact = spelled == cells
                break
            if len(seen) < lines.SAMPLE_ROWS and not all(map(lines.is_value, line.tokens or cells)):
                seen.append(spelled)
    if found:
        return found
    likeliest = max(seen, key=lambda cells: (len(wanted & set(cells)), len(cells)), default=[])
    absent = " or ".join(map(repr, sorted(wanted - set(likeliest))))
    held = f"Its names seem to be {_messages.listing(likeliest)}." if seen else "It has no names."
    raise ValueError(
        f"{variable.path} has no column named {absent}. {held} Columns have numbers too."
    )


def _has_values(variable: Variable, line: Line, separator: str | None, names: list[str]) -> bool:
    """Whether the chosen cells are all numbers or missing, and not all empty."""
    cells = line.cells(separator)
    numbers = {name: at for at, name in enumerate(names)}
    places = [numbers[each] if isinstance(each, str) else each for each in variable.columns or ()]
    chosen = [cells[at] if -len(cells) <= at < len(cells) else "absent" for at in places]
    return any(chosen) and all(map(lines.is_value, chosen))


def _with_names(
    variable: Variable, above: list[Line], rows: list[Line], separator: str | None
) -> _Found:
    at = header.find_names(variable, above, rows, separator) if above else None
    if at is None:
        return _Found(separator, above[-1] if above else None, None, [], rows)
    last = header.last_line(variable, above, at, separator)
    return _Found(separator, last, above[at].number, header.names_in(above[at], separator), rows)


def _width(variable: Variable, found: _Found) -> int:
    """The cells in each row of a table, or 0 for a stream."""
    separator, _, _, names, rows = found
    chosen = variable.columns is not None
    if separator == "," and not chosen and not dialect.is_comma_table(variable, rows, len(names)):
        return 0
    is_lone = all(len(row.cells(separator)) == 1 for row in rows)
    # "head count" may name a single column.
    if len(names) > 1 and not (separator or chosen or is_lone):
        return len(names) if dialect.is_space_table(variable, rows) else 0
    if names or not rows:
        return len(names)
    # A blank line among single values matters if it can be filled, or could pair the wrong ones.
    if is_lone and variable.size == 1 and (variable.is_paired or variable.missing is not None):
        return 1
    counts = {len(row.cells(separator)) for row in rows}
    if chosen:
        return len(rows[0].cells(separator)) if len(counts) == 1 else len(rows[0].filled(separator))
    if variable.missing is None or separator is None or len(counts) > 1:
        return 0
    filled = max(len(row.filled(separator)) for row in rows)
    return variable.size if counts == {variable.size} else filled


def _choose(variable: Variable, found: _Found, width: int) -> tuple[int, ...]:
    """The columns to read, which must make whole samples, or samples whole rows."""
    names, size, line = found.names, variable.size, found.names_line or 0
    if variable.columns is not None:
        return variable.places(names, width)
    if names and not names[0] and size % width:
        raise faults.at(
            variable,
            line,
            "the first column has no name, so it looks like an index. Leave it out with "
            f"columns=range(1, {width}), or count it in dims.",
        )
    if (
        names
        and size % width
        and width % size
        and len(found.rows[0].filled(found.separator)) == width
    ):
        raise faults.at(
            variable,
            line,
            f"it names {width} columns, but dims is {variable.dims}, so samples would mix rows. "
            f"Choose some with columns=. If the line is a title, pass skip_lines={line}.",
        )
    return tuple(range(width))
