"""Collectives of Python objects, which are those of arrays applied to their pickles."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from mpicoll._calls import gathers, pickles, rooted
from mpicoll._schedule import results
from mpicoll._schedule.data import Data
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.values import Form

BYTES = Form.of_one(np.dtype(np.uint8))


def broadcast_object(plan: Plan, root: Any) -> None:
    if (root := plan.rank_in(root, "root")) == plan.rank:
        x = pickled(plan)
        rooted.send_broadcast(plan, x, data := plan.provide(None, x, BYTES))
    else:
        data = rooted.receive_broadcast(plan, root)
    plan.result = results.of_bytes(data, pickles.loads)


def allgather_object(plan: Plan) -> None:
    gather_bytes(plan, pickled(plan, padded=True), None, pickles.loads)


def gather_object(plan: Plan, root: Any) -> None:
    gather_bytes(plan, pickled(plan, padded=True), plan.rank_in(root, "root"), pickles.loads)


def scatter_object(plan: Plan, root: Any) -> None:
    if (root := plan.rank_in(root, "root")) == plan.rank:
        data = rooted.send_pieces(plan, _each_pickled(plan, "the root"), 0)
    else:
        data = rooted.receive_piece(plan, root, 0)
    plan.result = results.of_bytes(data, pickles.loads)


def alltoall_object(plan: Plan) -> None:
    joined = _each_pickled(plan, "a rank")
    plan.result = results.of_pieces(*gathers.alltoall_bytes(plan, joined), pickles.loads)


def allgather_pickles(plan: Plan) -> None:
    """The ranks' pickles as they are, so that equal ones need be loaded only once."""
    gather_bytes(plan, plan.made(partial(pickles.plain, plan.name), ["obj"], BYTES), None, bytes)


def print(plan: Plan) -> None:
    """Rank 0 gets the lines, because launchers do not keep the order of different ranks' output."""

    def line(values: Iterable[Any], sep: str, end: str) -> bytes:
        return line_of(values, sep, end).encode(errors="surrogatepass")

    text = partial(str, encoding="utf-8", errors="surrogatepass")
    gather_bytes(plan, plan.made(line, ["values", "sep", "end"], BYTES), 0, text)


def line_of(values: Iterable[Any], sep: str | None, end: str | None) -> str:
    return (" " if sep is None else sep).join(map(str, values)) + ("\n" if end is None else end)


def gather_bytes(plan: Plan, x: Data, root: int | None, load: Callable[[memoryview], Any]) -> None:
    """The result is ``load`` of each rank's bytes."""
    out, cut = gathers.gather_data(plan, x, 0, root)
    plan.result = results.of_pieces(out, cut, load) if out else results.NONE


def pickled(plan: Plan, padded: bool = False) -> Data:
    return plan.made(partial(pickles.dumps, plan.name, padded), ["obj"], BYTES)


def _each_pickled(plan: Plan, who: str) -> Data:
    return plan.made(partial(pickles.dumps_each, plan.name, plan.size, who), ["objs"], BYTES)
