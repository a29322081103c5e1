"""Where the ranks of an MPI communicator run: on which nodes, NUMA domains and L3 caches."""

import os
from typing import NamedTuple

import numpy as np

from mpicoll._base import cpus
from mpicoll._launch.mpi import MPI


class Placement(NamedTuple):
    nodes: tuple[int, ...]  # A number for each rank, equal on ranks that can share memory.
    # These two compare only within a node. Ranks that are not bound to one have -1.
    domains: tuple[int, ...]
    caches: tuple[int, ...]
    # This machine has more ranks than cores, so a rank that spins may be starving its peer.
    oversubscribed: bool


def find(comm: MPI.Intracomm) -> Placement:
    """Collective."""
    machine = comm.Split_type(MPI.COMM_TYPE_SHARED)
    cpus.share_node(machine.Get_size())
    oversubscribed = _lacks_cores(machine) | _lacks_quota(machine)
    machine.Free()
    nodes, domains, caches = node_labels(comm), domain_labels(comm), cache_labels(comm)
    return Placement(tuple(nodes), tuple(domains), tuple(caches), oversubscribed)


def node_labels(comm: MPI.Intracomm) -> list[int]:
    machine, lowest = comm.Split_type(MPI.COMM_TYPE_SHARED), np.array(comm.Get_rank())
    machine.Bcast(lowest)
    machine.Free()
    return _labels(comm, int(lowest))


def domain_labels(comm: MPI.Intracomm) -> list[int]:
    return _labels(comm, cpus.numa_domain())


def cache_labels(comm: MPI.Intracomm) -> list[int]:
    return _labels(comm, cpus.l3_cache())


def _labels(comm: MPI.Intracomm, own: int) -> list[int]:
    labels = np.empty(comm.Get_size(), np.int32)
    comm.Allgather(np.array(own, np.int32), labels)
    return list(labels.tolist())


def _lacks_cores(machine: MPI.Comm) -> bool:
    allowed = list(os.sched_getaffinity(0))
    highest = np.array(max(allowed))
    machine.Allreduce(MPI.IN_PLACE, highest, MPI.MAX)
    used = np.zeros(highest + 1, np.uint8)
    used[allowed] = 1
    machine.Allreduce(MPI.IN_PLACE, used, MPI.BOR)
    return machine.Get_size() > int(used.sum())


def _lacks_quota(machine: MPI.Comm) -> bool:
    quotas = np.empty((machine.Get_size(), 2))
    machine.Allgather(np.array(cpus.quota() or (np.inf, 0), float), quotas)
    distinct, ranks = np.unique(quotas, axis=0, return_counts=True)
    return bool((ranks > distinct[:, 0]).any())
