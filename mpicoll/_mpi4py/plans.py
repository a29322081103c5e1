"""The engine's methods for mpi4py's collectives, whose buffers the entries pass as flat arrays.

Each rank has named what it sends and what it expects, and the agreement proves that those match. So
the plans that move buffers need to exchange no shapes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from mpicoll._algorithms import broadcast as broadcasting
from mpicoll._algorithms import exchange
from mpicoll._algorithms import scan as scanning
from mpicoll._api.planned import ARRAY, OPAQUE, SIZES, planned
from mpicoll._calls import gathers, objects, reductions, rooted
from mpicoll._core import engine
from mpicoll._schedule import results
from mpicoll._schedule.data import Data, Pieces
from mpicoll._schedule.instructions import Section
from mpicoll._schedule.ops import reduction
from mpicoll._schedule.plan import INLINED, Plan
from mpicoll._schedule.values import Values

_FIRST_LENGTH = 2  # In ``words``.


class Operands(NamedTuple):
    #: The call's digest and balance, the bytes for each rank, and the bytes from each.
    words: Data
    x: Any
    out: Any
    op: Any
    root: Any
    sizes: Any


Planner = Callable[[Plan, Operands], None]


def method(name: str, planner: Planner) -> engine.Method:
    """One that reports call ``name``. Ranks agree only if they use the same planner."""

    def declared(
        self: Any, y: Any, values: Any, x: Any, out: Any, op: Any, root: Any, sizes: Any, obj: Any
    ) -> Any:
        """``y`` has the operands' ``words``, and ``values`` are its own arguments."""

    def plan_it(plan: Plan, y: Any, **operands: Any) -> None:
        plan.same("planner", planner.__name__)
        plan.sign_digest(words := plan.input(Values.read(name, "y", y)))
        planner(plan, Operands(words, **operands))

    plan_it.__name__ = name
    declare = planned(plan_it, y=ARRAY, values=OPAQUE, x=ARRAY, out=ARRAY, sizes=SIZES, obj=OPAQUE)
    return declare(declared)  # type: ignore[return-value]


def check(plan: Plan, given: Operands) -> None:
    """Only the agreement, and perhaps a few sums that come with it."""
    if given.x is None:
        plan.agree()
    else:
        reductions.allreduce(plan, given.x, "sum", given.out)


def broadcast(plan: Plan, given: Operands) -> None:
    x, out = _buffers(plan, given)
    plan.agree(x)
    with plan.when(INLINED):
        if out:
            plan.unpack(out, given.root)
    with plan.otherwise():
        broadcasting.broadcast(plan, x, out, given.root)


def gather(plan: Plan, given: Operands) -> None:
    """Without a root, to all ranks."""
    x, out = _buffers(plan, given)
    assert x
    pieces = _pieces(plan, out, given, _FIRST_LENGTH + plan.size) if out else None
    sends = gathers.agree_to_gather(plan, x, given.root)
    if sends:  # Only the root knows all the lengths, which the other algorithms need.
        move = functools.partial(exchange.exchange, plan, sends, pieces or {})
        return gathers.collect_by(plan, x, sends, pieces, move)
    assert pieces
    gathers.collect(plan, x, sends, pieces, False)


def scatter(plan: Plan, given: Operands) -> None:
    x, out = _buffers(plan, given)
    assert out
    sends = _pieces(plan, x, given, _FIRST_LENGTH) if x else {}
    plan.agree(early=sends)
    if x:
        plan.detach(x, out, (sends[plan.rank], out))
    exchange.exchange(plan, sends, {given.root: out})


def alltoall(plan: Plan, given: Operands) -> None:
    x, out = _buffers(plan, given)
    assert x and out
    sends = _pieces(plan, x, given, _FIRST_LENGTH)
    receives = _pieces(plan, out, given, _FIRST_LENGTH + plan.size)
    plan.agree(early=sends)
    plan.detach(x, out)
    exchange.exchange(plan, sends, receives)


def _buffers(plan: Plan, given: Operands) -> tuple[Data | None, Data | None]:
    def read(name: str, array: Any, written: bool) -> Data | None:
        if array is None:
            return None
        return plan.input(Values.read(plan.name, name, array, written=written), written=written)

    return read("x", given.x, False), read("out", given.out, True)


def _pieces(plan: Plan, data: Data, given: Operands, first: int) -> Pieces:
    return data.pieces(plan.cut_by(data, given.words, first), plan.size)


def reduce(plan: Plan, given: Operands) -> None:
    reductions.reduce(plan, given.x, given.op, given.root, given.out)


def allreduce(plan: Plan, given: Operands) -> None:
    reductions.allreduce(plan, given.x, given.op, given.out)


def reduce_scatter(plan: Plan, given: Operands) -> None:
    reductions.reduce_scatter(plan, given.x, given.op, 0, given.sizes, given.out)


def scan(plan: Plan, given: Operands) -> None:
    reductions.scan(plan, given.x, given.op, False, given.out)


def exscan(plan: Plan, given: Operands) -> None:
    """Rank 0's buffer is left alone, as MPI's libraries leave it."""
    values = Values.read(plan.name, "x", given.x)
    how, x = reduction(plan.name, given.op, values[0].dtype), plan.input(values)
    out = plan.provide(values.outputs(plan.name, given.out), x, values.form())
    plan.agree(x, collected=True)
    with plan.when(INLINED):
        if plan.rank:
            plan.combine([Section(out, how.reducer)], plan.rank)
    with plan.otherwise():
        plan.detach(x, out, (x, out))
        scanning.scan(plan, x, out, how, True)


# The entries pickle objects and load them. `obj` is a pickle, or all ranks' with their lengths.


def broadcast_object(plan: Plan, given: Operands) -> None:
    if given.root == plan.rank:
        rooted.send_broadcast(plan, data := _pickle(plan), None)
    else:
        data = rooted.receive_broadcast(plan, given.root)
    plan.result = results.of_bytes(data, bytes)


def gather_numbers(plan: Plan, given: Operands) -> None:
    x, out = _buffers(plan, given)
    assert x and out
    pieces = out.pieces(plan.cut(out, 0), plan.size)
    gathers.collect(plan, x, gathers.agree_to_gather(plan, x, None), pieces, False)


def allgather_objects(plan: Plan, given: Operands) -> None:
    objects.gather_bytes(plan, _pickle(plan), None, bytes)


def scatter_objects(plan: Plan, given: Operands) -> None:
    if given.root == plan.rank:
        data = rooted.send_pieces(plan, _pickles(plan), 0)
    else:
        data = rooted.receive_piece(plan, given.root, 0)
    plan.result = results.of_bytes(data, bytes)


def alltoall_objects(plan: Plan, given: Operands) -> None:
    plan.result = results.of_pieces(*gathers.alltoall_bytes(plan, _pickles(plan)), bytes)


def _pickle(plan: Plan) -> Data:
    return plan.made(bytes, ["obj"], objects.BYTES)


def _pickles(plan: Plan) -> Data:
    return plan.made(tuple, ["obj"], objects.BYTES)
