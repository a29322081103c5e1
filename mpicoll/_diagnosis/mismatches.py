"""The mismatch report: the errors of ranks that did not agree on a call."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mpicoll._base import collective_errors, labels, rank_sets, units
from mpicoll._base.arrays import as_array, on_device
from mpicoll._diagnosis import history
from mpicoll._launch.settings import UNSET
from mpicoll._schedule.ops import op_name
from mpicoll.errors import MismatchError

if TYPE_CHECKING:
    from mpicoll._diagnosis.notebooks import Failure

# What ranks must agree on, by name.
Terms = tuple[tuple[str, Hashable], ...]

_MOST_KEYS = 6
_HIDDEN = {"obj", "objs", "values", "sep", "end", "board", "depth", "failed", "error", "failure"}
_REMEDIES = {
    "call": "Every rank has to make the same collective calls, in the same order.",
    "source line": "With same_line, every rank has to make a collective from the same line.",
    "dtype": "{call} needs one dtype on all ranks. Convert with astype where they differ.",
    "device": "{call} needs arrays on the host on all ranks, or on a GPU on all ranks.",
    "keys": "{call} needs a dict with the same keys on all ranks, or an array on all ranks.",
    "labels": "{call} matches elements by position, so their labels must be the same on all ranks. "
    "Align them, as with reindex or transpose, or pass plain arrays.",
    "shape": "{call} needs one shape on all ranks. To join pieces of different lengths, use "
    "allgather.",
    "shape off the axis": "{call} needs pieces that differ only in their length on the axis that "
    "joins them.",
}


class Statement(NamedTuple):
    """One rank's side."""

    call: str
    terms: Terms
    shown: str
    place: str
    refusal: str | None  # What was wrong with its own arguments.
    raised: str | None  # What it raised inside `guard()`.
    guards: int
    calls: str = ""  # Its last ones.
    cell: int = 0  # Of a notebook, in which it has made the call.
    failure: "Failure | None" = None  # If the call only stands for a cell that has failed.


def verdict(
    statements: Sequence[Statement],
    rank: int,
    number: int | None,
    term: str | None,
    own: Exception | None,
    comm: str = "",
    remedy: str | None = None,
) -> Exception:
    """What this rank raises: ``own`` if it has failed itself."""
    raised = {r: each.raised for r, each in enumerate(statements) if each.raised}
    refusals = {r: each.refusal for r, each in enumerate(statements) if each.refusal}
    if own is not None:
        return collective_errors.duplicate(own, rank != min(raised or refusals))
    if raised:
        return collective_errors.peer_error("guard()", raised)
    rows = {r: (each.shown, each.place) for r, each in enumerate(statements)}
    if refusals:
        call = f"{statements[rank].call} (collective {number})"
        return collective_errors.peer_error(call, refusals, rows)
    term = term or _first_difference(statements)
    general = term.partition(" of ")[0]
    usual = _REMEDIES.get(general, f"{{call}} needs the same {general} on all ranks.")
    error = MismatchError(
        f"ranks disagree in collective {number}{comm and f' on {comm}'}: {term}\n"
        f"{rank_sets.table(rows.items())}\n"
        + _odd_keys(statements) * (term == "keys")
        + (remedy or usual.format(call=statements[0].call))
        + history.table({r: s.calls for r, s in enumerate(statements)})
    )
    return collective_errors.on_all(error, rank)


def show(call: str, arguments: Mapping[str, Any]) -> str:
    """``allreduce(float64[128, 64], op="sum")``."""
    words = [
        show_value(value) if name == "x" else f"{name}={show_value(value)}"
        for name, value in arguments.items()
        if value is not None and value is not False and value is not UNSET and name not in _HIDDEN
    ]
    return f"{call}({', '.join(words)})"


def show_value(value: Any) -> str:
    if isinstance(value, str):
        return f'"{value:.40}"'
    if isinstance(value, np.ufunc):
        return f"np.{value.__name__}"
    if callable(value):
        return str(op_name(value))
    if isinstance(value, int | float | complex | np.generic):
        return repr(value)[:40] if not isinstance(value, int) or abs(value) < 2**128 else "int"
    if isinstance(value, Mapping):
        items = [
            f"{key!r}: {show_value(value[key])}" for key in sorted(value, key=repr)[:_MOST_KEYS]
        ]
        return "{" + ", ".join(items + ["..."] * (len(value) > _MOST_KEYS)) + "}"
    try:
        array = as_array(value, "")
    except Exception:
        try:
            return " ".join(repr(value).split())[:120]
        except Exception:
            return type(value).__name__
    words = [f"{array.dtype}{list(array.shape)}"]
    if unit := units.of(value):
        words.append(f"in {unit.name}")
    if axes := labels.of(value):
        words.append(f"labelled {labels.spell(axes)}")
    return " ".join(words + ["on a GPU"] * on_device(array))


def _first_difference(statements: Sequence[Statement]) -> str:
    if len({statement.call for statement in statements}) == 1:
        for terms in zip(*(statement.terms for statement in statements), strict=False):
            if len(set(terms)) > 1:
                return str(terms[0][0])
    return "call"


def _odd_keys(statements: Sequence[Statement]) -> str:
    held: list[Any] = [dict(statement.terms).get("keys") for statement in statements]
    if None in held:
        return ""
    odd = sorted(set().union(*held) - set(held[0]).intersection(*held))
    return f"Not on all ranks: {', '.join(odd[:_MOST_KEYS])}{', ...' * (len(odd) > _MOST_KEYS)}\n"
