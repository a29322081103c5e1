"""The engine's methods for mpi4py's collectives, whose buffers the entries pass as flat arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from mpi4py import MPI

from mpicoll._api.planned import planned
from mpicoll._core import engine
from mpicoll._plan import gathers, objects, reducing, reductions, results, rooted
from mpicoll._plan.data import Data
from mpicoll._plan.ops import reduction
from mpicoll._plan.plan import INLINED, Plan, Section
from mpicoll._plan.values import Values


class Operands(NamedTuple):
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
        """The shape of ``y`` is a digest of the call, and ``values`` are its own arguments."""

    def plan_it(plan: Plan, y: Any, values: Any, obj: Any, **operands: Any) -> None:
        plan.same("planner", planner.__name__)
        plan.sign_shapes(plan.input(Values.read(name, "y", y)))
        planner(plan, Operands(**operands))

    plan_it.__name__ = name
    return planned(plan_it)(declared)  # type: ignore[return-value]


def check(plan: Plan, given: Operands) -> None:
    """Only the agreement, and perhaps a few sums that come with it."""
    if given.x is None:
        plan.agree()
    else:
        reductions.allreduce(plan, given.x, "sum", given.out)


def broadcast(plan: Plan, given: Operands) -> None:
    if given.root == plan.rank:
        rooted.send_broadcast(plan, plan.input(Values.read(plan.name, "x", given.x)), None)
    else:
        rooted.broadcast(plan, None, given.root, given.out)


def gather(plan: Plan, given: Operands) -> None:
    gathers.gather(plan, given.x, 0, given.root, given.out, False)


def scatter(plan: Plan, given: Operands) -> None:
    rooted.scatter(plan, given.x, 0, given.root, given.sizes, given.out)


def allgather(plan: Plan, given: Operands) -> None:
    gathers.allgather(plan, given.x, 0, given.out, False)


def alltoall(plan: Plan, given: Operands) -> None:
    gathers.alltoall(plan, given.x, 0, 0, given.sizes, given.out, False)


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
        reducing.scan(plan, x, out, how, True)


# Objects go through `MPI.pickle`, which a program may have changed.


def broadcast_object(plan: Plan, given: Operands) -> None:
    if given.root == plan.rank:
        rooted.send_broadcast(plan, data := _pickled(plan), None)
    else:
        data = rooted.receive_broadcast(plan, given.root)
    plan.result = results.of_bytes(data, _load)


def gather_objects(plan: Plan, given: Operands) -> None:
    objects.gather_bytes(plan, _pickled(plan), given.root, _load)


def scatter_objects(plan: Plan, given: Operands) -> None:
    if given.root == plan.rank:
        joined = plan.made(partial(_dump_each, plan.size), ["obj"], objects.BYTES)
        data = rooted.send_pieces(plan, joined, 0)
    else:
        data = rooted.receive_piece(plan, given.root, 0)
    plan.result = results.of_bytes(data, _load)


def _pickled(plan: Plan) -> Data:
    return plan.made(_dump, ["obj"], objects.BYTES)


def _dump(obj: Any) -> bytes:
    return bytes(MPI.pickle.dumps(obj))


def _dump_each(size: int, objs: Any) -> tuple[bytes, list[int]]:
    items = [None] * size if objs is None else list(objs)
    if len(items) != size:
        raise ValueError(f"expecting {size} items, got {len(items)}")
    pieces = [_dump(item) for item in items]
    return b"".join(pieces), list(map(len, pieces))


def _load(view: memoryview) -> Any:
    return MPI.pickle.loads(bytes(view))  # The view's memory ends with the call.
