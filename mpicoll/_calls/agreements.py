"""Collectives that move no arrays: barrier, the end of a guard, and who goes where in a split."""

import hashlib
import operator
import struct
import sys
from functools import lru_cache
from typing import Any

import numpy as np

from mpicoll._base import collective_errors
from mpicoll._calls import gathers, objects
from mpicoll._schedule import results
from mpicoll._schedule.plan import IRREGULAR, REFUSED, Plan
from mpicoll._schedule.turn import Settled, Turn
from mpicoll.errors import _summary

# What a rank brings to a split: its color, a key that sorts as bytes, and its offer, which is a
# board and the id of a spare MPI communicator.
_SPLIT = struct.Struct("<16s32sQQQ")
_SPLITS = np.dtype([("color", "S16"), ("key", "S32"), ("board", "<u8", 2), ("spare", "<u8")])
_NUMPY_FROM = 64  # Ranks. For fewer, a loop is over before NumPy's calls have begun.
_NO_COLOR = bytes(16)
_KEY_BYTES = 32


def barrier(plan: Plan) -> None:
    plan.agree()


def refusal(plan: Plan) -> None:
    """Takes the place of any collective on a rank whose own arguments are bad."""
    plan.flag(REFUSED)
    plan.agree()


def split(plan: Plan) -> None:
    record = plan.made(_split_record, ["color", "key", "board"], objects.BYTES)
    out, _ = gathers.gather_data(plan, record, 0, None)
    assert out
    # MPI's part cannot be broken off, so a rank that came late must first learn who has given up.
    plan.agree()
    plan.result = results.of_bytes(out, bytes)


def group_of(records: bytes, rank: int) -> tuple[list[int], bool]:
    """The ranks of this one's color in their new order, and whether they offer the same spare."""
    color, *_, spare = _SPLIT.unpack_from(records, rank * _SPLIT.size)
    if color == _NO_COLOR:
        return [], False
    if len(records) < _NUMPY_FROM * _SPLIT.size:
        rows = enumerate(_SPLIT.iter_unpack(records))
        group = sorted([(row[1], r, row[4]) for r, row in rows if row[0] == color])
        _, ranks, spares = zip(*group, strict=True)
        return list(ranks), spares.count(spare) == len(spares)
    table = np.frombuffer(records, _SPLITS)
    found = np.flatnonzero(table["color"] == color)
    found = found[np.argsort(table["key"][found], kind="stable")]
    return found.tolist(), bool((table["spare"][found] == spare).all())


def board_of(records: bytes, rank: int) -> tuple[int, int]:
    return _SPLIT.unpack_from(records, rank * _SPLIT.size)[2:4]


def guard(plan: Plan, depth: int, failed: bool) -> None:
    plan.same("depth of guard()", depth)
    if failed:
        plan.flag(IRREGULAR)
    plan.reconcile = _tell_failures
    plan.agree()


def failed_cell(plan: Plan) -> None:
    plan.flag(IRREGULAR)
    plan.agree()


def _tell_failures(turn: Turn) -> None:
    error = turn.arguments["error"]
    own = None if error is None else (collective_errors.is_duplicate(error), _summary(error))
    told = {rank: note for rank, note in enumerate(turn.everyone(own)) if note}
    if error is None:
        failures = {rank: text for rank, (_, text) in told.items()}
        firsthand = {rank: text for rank, (duplicate, text) in told.items() if not duplicate}
        raise Settled(collective_errors.peer_error("guard()", firsthand or failures))


def _split_record(color: Any, key: Any, board: tuple[int, int, int]) -> bytes:
    try:
        color = color if color is None or isinstance(color, str) else operator.index(color)
        key = operator.index(key)
    except TypeError:
        raise TypeError(
            f"split: color must be an integer, a string or None, and key an integer, not {color!r} "
            f"and {key!r}"
        ) from None
    if color == getattr(sys.modules.get("mpi4py.MPI"), "UNDEFINED", None):
        color = None
    try:
        order = (key + (1 << 8 * _KEY_BYTES - 1)).to_bytes(_KEY_BYTES)
    except OverflowError:
        raise ValueError(f"split: key must fit in {8 * _KEY_BYTES} bits") from None
    return _SPLIT.pack(_color_code(color), order, *board)


@lru_cache(maxsize=256)
def _color_code(color: int | str | None) -> bytes:
    if color is None:
        return _NO_COLOR
    text = ascii(str.__str__(color)) if isinstance(color, str) else hex(color)
    return hashlib.blake2b(text.encode(), digest_size=len(_NO_COLOR)).digest()
