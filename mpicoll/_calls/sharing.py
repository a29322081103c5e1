"""share: the root's arrays, end to end in one piece of memory that each node holds once."""

import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll import strided
from mpicoll._base import trees
from mpicoll._calls import composed, rooted
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import Values

_ALIGNMENT = 64  # Of each array, in bytes.


def share(plan: Plan, x: Any, root: Any) -> None:
    root = plan.rank_in(root, "root")
    if plan.rank == root:
        rooted.read_on_root(plan, x)
    plan.same("root", root)
    composed.in_python(plan, _share)


def _share(turn: Turn) -> Any:
    root, values = operator.index(turn.arguments["root"]), None
    if turn.rank == root:
        values = Values.read(turn.name, "x", turn.arguments["x"], dicts=True)
    form, shapes = turn.comm.broadcast_object(
        None if values is None else (values.form(), [v.array.shape for v in values]), root=root
    )
    kinds = list(zip(shapes, form.dtypes, strict=True))
    lengths = (-(-math.prod(s) * d.itemsize // _ALIGNMENT) * _ALIGNMENT for s, d in kinds)
    *starts, nbytes = itertools.accumulate(lengths, initial=0)

    def arrays_in(memory: NDArray[np.uint8]) -> list[NDArray[Any]]:
        return [np.ndarray(*kind, memory, at) for kind, at in zip(kinds, starts, strict=True)]

    memory: Any = turn.shared_memory(nbytes) if nbytes else None
    private = memory is None
    if private:
        memory = turn.confirm(lambda: np.zeros(nbytes, np.uint8))
    for source, array in zip(values or (), arrays_in(memory), strict=False):
        whole = source.array.get() if source.device else source.array
        strided.copy(array, whole) if whole.dtype == array.dtype else np.copyto(array, whole)
    if private:
        turn.comm.broadcast(memory if turn.rank == root else None, root=root, out=memory)
    else:
        home = turn.nodes.node_of[root]
        holders = [root, *(node[0] for at, node in enumerate(turn.nodes.nodes) if at != home)]
        if turn.rank in holders:
            parent, children = trees.binary(holders.index(turn.rank), len(holders))
            if parent is not None:
                turn.comm.recv(holders[parent], out=memory)
            for child in children:
                turn.comm.send(memory, holders[child])
        turn.comm.barrier()

    shared = arrays_in(np.frombuffer(memory.data.toreadonly(), np.uint8))
    if form.keys is None:
        return shared[0]
    return {key: shared[index] for key, index in zip(form.keys, form.order, strict=True)}
