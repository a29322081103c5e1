"""Says what is wrong with a line of text, and what to do about it."""

from mpicoll._core.text import could_be_one_number, is_missing
from mpicoll.io._feeder.samples import Variable

_MISSING = "Pass missing=np.nan, or another value to put in its place."
_REASONS = {
    "empty": "a cell is empty. Fill it in, with nan if its value is missing. In a table whose rows "
    "all have the same number of cells, missing= does that.",
    "empty row": "the row has only empty cells, and to skip it could pair the wrong samples. "
    "Remove it, or pass missing=np.nan to read it as a row of a table.",
    "comma": '{shown} could be one number, or part of one, or several. Pass decimal="," for '
    'decimal commas, or decimal="." if commas separate numbers. A number with commas between '
    "its thousands needs quotes.",
    "space": "a space between digits could separate thousands, or two numbers. Remove it, or pass "
    'decimal="." if every space and comma separates numbers.',
    "whole": "{shown} is not a whole number, so {dtype} cannot hold it.",
    "range": "{shown} is outside the range of {dtype}.",
    "quote": "{shown} has a quote that is not closed at the end of its cell. Close or remove it.",
    "blank": "it is blank, which in a file of one column may be an empty cell. Remove the line, or "
    "pass missing=np.nan to read it as a missing value.",
    "total": "{shown} labels the last row, so it seems to hold totals. Remove the row, or give it "
    "another label if it is a sample.",
    "hash": "{shown} is not a number, and could begin a row or a comment. Put a space after the # "
    "of a comment, and quotes around a label.",
}


def at(variable: Variable, line: int, reason: str) -> ValueError:
    return ValueError(f"{variable.path}, line {line}: {reason}")


def show(token: str) -> str:
    return repr(token if len(token) <= 40 else token[:37] + "...")


def reason(variable: Variable, kind: str, token: str) -> str:
    """For a fault of the parser's that needs no further context."""
    dtype = "float64" if variable.dtype is None else variable.dtype
    text = _REASONS[kind].format(shown=show(token) if token else "a comma", dtype=dtype)
    return f"{text} missing= can replace it." if token.lower() == "nan" else text


def not_a_number(token: str, line: int | None, remark: str = "") -> str:
    """``line`` is None if it cannot be part of the header."""
    if not token.strip("\"' "):
        return f"a cell is empty. {_MISSING}"
    if could_be_one_number(token.strip('"')):
        remedy = 'Pass decimal="," for decimal commas, or decimal="." if commas separate thousands.'
    elif len(parts := token.strip('"').split()) > 1 and all(part[-1].isdigit() for part in parts):
        remedy = "If its spaces separate thousands, remove them."
    elif is_missing(token):
        remedy = _MISSING
    else:
        remedy = "Correct it, or leave its column out with columns=."
        if line is not None:
            remedy += f" If the header ends with this line, pass skip_lines={line}."
    return f"{show(token)} is not a number. {remark}{remedy}"
