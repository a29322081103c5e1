"""Collectives that move no arrays: barrier, the end of a guard, and who goes where in a split."""

import operator
from typing import Any

from mpicoll._collectives import disputes
from mpicoll._collectives.call import Call, Settled
from mpicoll._transport.steps import Steps


def barrier(call: Call, timeout: Any) -> Steps[None]:
    call.limit(timeout)
    yield from call.open(())


def split(call: Call, color: Any, key: Any) -> Steps[tuple[int | None, list[int]]]:
    """The call's number, and the ranks of this one's color in their new order."""
    try:
        color = color if color is None or isinstance(color, str) else operator.index(color)
        key = operator.index(key)
    except TypeError:
        raise TypeError(
            f"split: color must be an integer, a string or None, and key an integer, not {color!r} "
            f"and {key!r}"
        ) from None
    told = yield from call.open_with((), None if color is None else (key, call.rank, color))
    return call.number, [rank for _, rank, theirs in sorted(told) if theirs == color]


def guard(call: Call, _error: Exception | None) -> Steps[bool]:
    """Ends a guard. True if this rank has failed, and has to come again.

    A rank that failed early meets the collectives that the others still make in the block, which
    makes each of them raise. It keeps coming until they reach the end of the block too.
    """
    depth = call.context.guards
    note = None
    if _error is not None:
        call.raised = disputes.summary(_error)
        note = getattr(_error, "_echo", False), call.rank, call.raised
    try:
        told = yield from call.open_with((("depth of guard()", depth),), note)
    except Settled:
        if _error is None:
            raise
        return all(statement.guards >= depth for statement in call.statements)
    if told and _error is None:
        firsthand = [note for note in told if not note[0]] or told
        raise Settled(disputes.raised_in_guard({rank: text for _, rank, text in firsthand}))
    return False
