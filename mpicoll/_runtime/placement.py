"""Where the ranks of an MPI communicator run: on which nodes and in which NUMA domains."""

import collections
import os
from typing import NamedTuple

from mpi4py import MPI

from mpicoll._base import cpus


class Placement(NamedTuple):
    nodes: tuple[int, ...]  # A number for each rank, equal on ranks that can share memory.
    domains: tuple[int, ...]
    # This machine has more ranks than cores, so a rank that spins may be starving its peer.
    oversubscribed: bool


def find(comm: MPI.Intracomm) -> Placement:
    """Collective."""
    machine = comm.Split_type(MPI.COMM_TYPE_SHARED)
    affinities, quotas = zip(
        *machine.allgather((os.sched_getaffinity(0), cpus.quota())), strict=True
    )
    machine.Free()
    cpus.share_node(len(affinities))
    sharing = collections.Counter(filter(None, quotas))
    oversubscribed = len(affinities) > len(set().union(*affinities)) or any(
        ranks > quota.cores for quota, ranks in sharing.items()
    )
    return Placement(tuple(node_labels(comm)), tuple(domain_labels(comm)), oversubscribed)


def node_labels(comm: MPI.Intracomm) -> list[int]:
    machine = comm.Split_type(MPI.COMM_TYPE_SHARED)
    label = machine.bcast(comm.Get_rank())
    machine.Free()
    return list(comm.allgather(label))


def domain_labels(comm: MPI.Intracomm) -> list[int]:
    return list(comm.allgather(cpus.numa_domain()))
