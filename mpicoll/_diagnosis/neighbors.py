"""The report of neighbours that did not agree on a call of a plan of ghosts or halos."""

from collections.abc import Mapping
from typing import NamedTuple

from mpicoll._base import collective_errors, locations, rank_sets
from mpicoll._core import engine
from mpicoll._diagnosis import mismatches
from mpicoll._schedule.dtypes import canonical
from mpicoll.errors import Error, MismatchError, _summary

ORDER = "number of plans' calls since the last collective"

_REMEDY = (
    "Neighbours have to make a plan's calls in the same order, with the same op, and with arrays "
    "that differ only in how much of them each rank holds."
)
_REMEDY_FOR_ORDER = (
    "On a GPU every rank has to make all of a communicator's calls in the same order, also those "
    "of a plan in which it has no neighbours."
)


class Side(NamedTuple):
    terms: mismatches.Terms
    shown: str
    place: str
    refusal: str | None


def side(call: engine.Call, refusal: Exception | None, more: mismatches.Terms = ()) -> Side:
    name = _name(call)
    return Side(
        canonical([("call", name), *call.source.terms, *more]),
        mismatches.show(name, call.arguments),
        str(locations.Place(*call.place)),
        None if refusal is None else _summary(refusal),
    )


def verdict(call: engine.Call, rank: int, sides: Mapping[int, Side]) -> Error:
    """``sides`` are this rank's and those of the neighbours that differ from it."""
    sides, title = dict(sorted(sides.items())), f"{_name(call)} {call.source.origin[1]}"
    rows = {peer: (each.shown, each.place) for peer, each in sides.items()}
    if refusals := {peer: each.refusal for peer, each in sides.items() if each.refusal}:
        return collective_errors.peer_error(title, refusals, rows)
    terms = zip(*(each.terms for each in sides.values() if each.terms), strict=False)
    term = next((each[0][0] for each in terms if len(set(each)) > 1), "call")
    error = MismatchError(
        f"neighbours disagree in {title}: {term}\n{rank_sets.table(rows.items())}\n"
        f"{_REMEDY_FOR_ORDER if term == ORDER else _REMEDY}"
    )
    return collective_errors.duplicate(error, rank != min(sides))


def _name(call: engine.Call) -> str:
    return f"{call.source.origin[0]}.{call.method.planner.__name__}"
