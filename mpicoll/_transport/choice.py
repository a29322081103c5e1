"""Picks the transport of host arrays, the same one on all ranks."""

from mpicoll._transport import segment
from mpicoll._transport.base import HostTransport
from mpicoll._transport.shm import ShmTransport
from mpicoll._transport.steps import Steps
from mpicoll._transport.topology import Topology
from mpicoll._transport.two_level import TwoLevelTransport
from mpicoll._transport.wire import Wire


def choose(
    plain: HostTransport, wire: Wire, topology: Topology, asked: str
) -> Steps[tuple[HostTransport, str]]:
    """The transport and the reason for it. ``plain`` is MPI alone, which always works."""
    nodes = len(topology.nodes)
    if asked == "mpi":
        return plain, 'mpi, because transport="mpi" was asked for'
    if 1 < nodes == plain.size:
        return plain, "mpi, because no two ranks share a node"
    memory = yield from segment.on_each_node(plain, topology, ShmTransport.bytes_needed(topology))
    if isinstance(memory, str):
        return plain, f"mpi, because shared memory cannot be had ({memory})"
    local = ShmTransport(memory, topology)
    if nodes == 1:
        return local, "shm, because all ranks share one node"
    return TwoLevelTransport(local, wire, topology), f"shm+mpi, because there are {nodes} nodes"
