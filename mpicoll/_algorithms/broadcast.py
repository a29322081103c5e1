"""Copies the root's data to all ranks. It enters each node once."""

from mpicoll._algorithms import gpu, mpi, select
from mpicoll._base import trees
from mpicoll._core.engine import Collective
from mpicoll._schedule.data import Data
from mpicoll._schedule.plan import Plan


def broadcast(plan: Plan, x: Data | None, out: Data | None, root: int) -> None:
    """The root has ``x``, and perhaps ``out``. The other ranks have only ``out``."""
    if gpu.takes(plan, "broadcast", x, out, root):
        return
    data = x or out
    assert data
    for algorithm in select.choices(plan, "broadcast", data):
        (_by_mpi if algorithm == "mpi" else by_tree)(plan, data, out, root)


def by_tree(plan: Plan, data: Data, out: Data | None, root: int) -> None:
    """A pipeline down a binary tree of one rank from each node, which serves that node too."""
    topology = plan.topology
    first, count = topology.node_of[root], len(topology.nodes)

    def speaker(place: int) -> int:
        return topology.nodes[(first + place) % count][0] if place else root

    place = (topology.node - first) % count
    with plan.round():
        if plan.rank != speaker(place):
            plan.receive(data, speaker(place))
            return
        parent, children = trees.binary(place, count)
        after = -1 if parent is None else plan.receive(data, speaker(parent))
        neighbors = [rank for rank in topology.local if rank != plan.rank]
        plan.send(data, *map(speaker, children), *neighbors, after=after)
        if out and out is not data:
            plan.copy(out, data)


def _by_mpi(plan: Plan, data: Data, out: Data | None, root: int) -> None:
    """MPI serves the root's lane, and each rank of that its node."""
    topology = plan.topology
    speaker = topology.local[topology.nodes[topology.node_of[root]].index(root)]
    with plan.segments(data, select.MPI_SEGMENT):
        if plan.rank == speaker:
            mpi.on_lane(plan, Collective.BROADCAST, None, data, root)
        with plan.round():
            if plan.rank != speaker:
                plan.receive(data, speaker)
            else:
                plan.send(data, *(rank for rank in topology.local if rank != speaker))
            if out and out is not data:
                plan.copy(out, data)
