"""Compares the ranks' collectives in full, once their digests have differed.

They may still be legal, as when one rank has a derived datatype and another has not.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from mpicoll._base import collective_errors
from mpicoll._core import entries
from mpicoll._diagnosis import mismatches
from mpicoll._diagnosis.history import ANYONE
from mpicoll._mpi4py import datatypes, log
from mpicoll._mpi4py.waits import MpiGroup
from mpicoll._runtime.callback import Callback
from mpicoll._schedule.turn import Settled
from mpicoll.errors import MismatchError

IN_MPI = object()  # The ranks agree, and MPI is to do the rest.

_OPS = list(datatypes.OPS)
_MOST_ITEMS = 8
_BLOCKS = "What a rank sends has to be what its peer expects, in length and in type."
_BUFFERS = ("buf", "sendbuf", "recvbuf")


class Constructor(NamedTuple):
    name: str
    terms: mismatches.Terms
    arguments: Mapping[str, Any]


class _Block(NamedTuple):
    nbytes: int
    element: int
    shown: str

    def __str__(self) -> str:
        return self.shown


class _Side(NamedTuple):
    """What one rank has passed. Blocks are by peer, or by ``ANYONE`` if all are alike."""

    terms: mismatches.Terms = ()
    op: str | None = None  # If it is predefined. Others cannot be compared.
    sends: Sequence[tuple[int, _Block]] = ()
    expects: Sequence[tuple[int, _Block]] = ()


def arbitrate(turn: Callback, group: MpiGroup, name: int) -> object:
    """Gives ``IN_MPI``, or raises on all ranks. ``name`` is the communicator's in the log."""
    call = turn.arguments["values"]
    made = [each for each in log.calls(name) if each.agreement <= turn.call.number]
    while made and not made[-1].agreement:  # A started call's rank may have gone on.
        made.pop()
    own = _side(call)
    unagreed = made[-1].unagreed if made else None
    told = turn.everyone((turn.statement(own.terms, _show(call), None), own, unagreed))
    statements, sides, earlier = map(list, zip(*told, strict=True))
    if len(set(earlier) - {None}) > 1:
        raise _earlier_mismatch(turn, group.name, log.unagreed(made))

    def verdict(term: str | None, remedy: str | None = None) -> Settled:
        number = made[-1].number if made else None
        return Settled(
            mismatches.verdict(statements, turn.rank, number, term, None, group.name, remedy)
        )

    if len({(statement.call, statement.terms) for statement in statements}) > 1:
        raise verdict(None)
    ops = {side.op for side in sides}
    if len(ops - {None}) > 1 or (len(ops) > 1 and not turn.name.islower()):
        raise verdict("op")
    if difference := _compare_blocks(sides):
        term, sentence = difference
        raise verdict(term, f"{sentence} {_BLOCKS}")
    return IN_MPI


def unbalanced(call: tuple[Any, ...], rank: int, number: int) -> MismatchError:
    """For a non-blocking call, whose ranks have moved on and cannot be asked."""
    error = MismatchError(
        f"ranks disagree in collective {number}: count or datatype\n"
        f"  rank  {rank}  {_show(call)}\n{_BLOCKS} The blocking form names the ranks that differ."
    )
    return collective_errors.duplicate(error, rank != 0)


def _earlier_mismatch(turn: Callback, group_name: str, own: Sequence[log.Call]) -> MismatchError:
    """It is no ``Settled`` error, so it closes the communicator: packets may be left over."""
    logs = turn.distinct({call.number: call.kind for call in own})
    number = log.first_difference(logs)
    made = turn.everyone(next((call for call in own if call.number == number), "is not known"))
    error = log.mismatch(group_name, number, "call", dict(enumerate(made)))
    return collective_errors.duplicate(error, turn.rank != 0)


def _side(call: Any) -> _Side:
    if isinstance(call, Constructor):
        return _Side(call.terms)
    root, op, shares, blocks = entries.describe(*call) or (-1, -1, [], [])
    expects, sends = (
        [(p, _Block(n, e, datatypes.spell(n, e))) for way, p, n, e in blocks if way == outgoing]
        for outgoing in (0, 1)
    )
    terms = ("root", root), ("recvcounts", tuple(shares))
    return _Side(terms, _OPS[op] if op >= 0 else None, sends, expects)


def _compare_blocks(sides: Sequence[_Side]) -> tuple[str, str] | None:
    """The term in which two blocks differ, and a sentence on them."""
    between: dict[tuple[int, int], list[tuple[str, _Block]]] = defaultdict(list)
    for rank, side in enumerate(sides):
        for peer, block in side.sends:
            between[(peer, peer) if peer == ANYONE else (rank, peer)].append(
                (f"{rank} sends", block)
            )
        for peer, block in side.expects:
            between[(peer, peer) if peer == ANYONE else (peer, rank)].append(
                (f"{rank} expects", block)
            )
    for (sender, _), blocks in between.items():
        if sender == ANYONE:
            blocks.sort(key=lambda each: each[0].endswith("expects"))
            typed = next((each for each in blocks if each[1].element), blocks[0])
            pairs = [(typed, each) for each in blocks]
        else:  # Neighbours may be joined by several edges.
            sent, expected = (
                sorted((each for each in blocks if each[0].endswith(verb)), key=lambda e: e[1])
                for verb in ("sends", "expects")
            )
            pairs = list(zip(sent, expected, strict=False))
        for (one, a), (other, b) in pairs:
            types_differ = a.element and b.element and a.element != b.element
            if types_differ or a.nbytes != b.nbytes:
                term = "datatype" if types_differ else "count"
                return term, f"Rank {one} {a}, but rank {other} {b}."
    return None


def _show(call: Any) -> str:
    """``Allreduce(float64[3], float64[3], op=MPI.SUM)``."""
    if isinstance(call, Constructor):
        name, arguments = call.name, call.arguments
    else:
        name, arguments = call[0].name, dict(zip(call[0].names, call[2:], strict=True))
    words = [
        _show_value(value) if key in _BUFFERS else f"{key}={_show_value(value)}"
        for key, value in arguments.items()
        if key in _BUFFERS or (key not in ("obj", "sendobj", "info") and value is not None)
    ]
    return f"{name}({', '.join(words)})"


def _show_value(value: Any, depth: int = 0) -> str:
    if depth and getattr(value, "ndim", 0) == 1 and depth > 1 and value.dtype.kind in "iu":
        value = value.tolist()
    if isinstance(value, list | tuple) and depth < 4:
        items = [
            _show_value(item, depth + 1 + bool(i)) for i, item in enumerate(value[:_MOST_ITEMS])
        ]
        return f"[{', '.join(items + ['...'] * (len(value) > _MOST_ITEMS))}]"
    if value is MPI.IN_PLACE or value is None:
        return "None" if value is None else "MPI.IN_PLACE"
    if isinstance(value, MPI.Op):
        return next((f"MPI.{name}" for name in _OPS if value == getattr(MPI, name)), "an op")
    if isinstance(value, MPI.Datatype):
        named = value and value.is_named
        return value.name.replace("MPI_", "MPI.", 1) if named else "a derived datatype"
    if isinstance(value, MPI.Group):
        return "a group"
    return getattr(value, "__name__", None) or mismatches.show_value(value)
