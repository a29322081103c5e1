"""Which ranks share a node, and what that node is like."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

_LEAST_RING, _MOST_RING = 128 << 10, 512 << 10


class Topology:
    def __init__(self, labels: Sequence[int], rank: int, crowded: bool) -> None:
        numbers: dict[int, int] = {}
        # Each rank's node. Nodes are numbered in the order of their lowest ranks.
        self.node_of = [numbers.setdefault(label, len(numbers)) for label in labels]
        self.nodes: list[list[int]] = [[] for _ in numbers]
        for member, node in enumerate(self.node_of):
            self.nodes[node].append(member)
        self.node = self.node_of[rank]
        self.local = self.nodes[self.node]
        self.local_rank = self.local.index(rank)
        # There are more ranks than cores, so a rank that spins may be starving its peer.
        self.crowded = crowded


def node_labels(mpi_comm: Any) -> list[int]:
    """A number for each rank, equal on ranks that can share memory."""
    node = _node_of(mpi_comm)
    label = node.bcast(mpi_comm.Get_rank())
    node.Free()
    return list(mpi_comm.allgather(label))


def ranks_and_cores(mpi_comm: Any) -> tuple[int, int]:
    """How many of the ranks run on this machine, and on how many cores."""
    node = _node_of(mpi_comm)
    affinities = node.allgather(os.sched_getaffinity(0))
    node.Free()
    return len(affinities), len(set().union(*affinities))


@cache
def ring_bytes() -> int:
    """The largest power of two within half a core's second-level cache."""
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        half = int(text.strip().removesuffix("K")) << 9
    except (OSError, ValueError):
        return _MOST_RING
    return 1 << min(max(half, _LEAST_RING), _MOST_RING).bit_length() - 1


def _node_of(mpi_comm: Any) -> Any:
    from mpi4py import MPI

    return mpi_comm.Split_type(MPI.COMM_TYPE_SHARED)
