"""The transport across nodes: shared memory within each node, and MPI between them.

Large arrays are cut into as many *strands* as the fullest node has ranks. Every node deals the
strands out to its ranks, and the ranks that hold the same strand carry it between the nodes. So
each byte enters a node once, and all of a node's ranks share that work.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from mpicoll._base.arrays import Array
from mpicoll._transport.base import HostTransport, Merge, Parts, batches
from mpicoll._transport.fold import Fold
from mpicoll._transport.mpi import MpiTransport
from mpicoll._transport.shm import ShmTransport
from mpicoll._transport.steps import Steps, together
from mpicoll._transport.topology import Topology
from mpicoll._transport.wire import Wire

_LEAST_STRAND = 16 << 10  # Bytes, below which more strands cost more than they save.


class TwoLevelTransport(HostTransport):
    name = "shm+mpi"

    def __init__(self, local: ShmTransport, wire: Wire, topology: Topology) -> None:
        self.rank, self.size = wire.comm.Get_rank(), wire.comm.Get_size()
        self.local, self._topology = local, topology
        self._flat = MpiTransport(wire, range(self.size))
        self._local_rank = {rank: index for index, rank in enumerate(topology.local)}
        self._strands = max(map(len, topology.nodes))
        # For each strand that this rank holds, the transport among its holders, ranked by node.
        self._across = {
            strand: MpiTransport(
                wire, [node[self._holder(strand, node)] for node in topology.nodes]
            )
            for strand in range(self._strands)
            if self._holder(strand, topology.local) == local.rank
        }

    def meet(self, digest: int, body: bytes, merge: Merge) -> Steps[bytes | None]:
        merged = yield from self.local.meet(digest, body, merge)
        news = b""
        if 0 in self._across:
            digest = 0 if merged is None else digest
            merged = yield from self._across[0].meet(digest, merged or b"", merge)
            news = b"" if merged is None else b"+" + merged
        told = yield from self.local.meet(1, news, b"".join)
        return told[1:] if told else None

    def exchange(self, sends: Parts, recvs: Parts) -> Steps[None]:
        local = self._local_rank
        near = [{local[p]: side[p] for p in side if p in local} for side in (sends, recvs)]
        far = [{p: side[p] for p in side if p not in local} for side in (sends, recvs)]
        return together(self._flat.exchange(*far), self.local.exchange(*near))

    def broadcast(self, parts: Sequence[Array], root: int) -> Steps[None]:
        nbytes = sum(part.nbytes for part in parts)
        count = self._count(nbytes)
        pieces = batches(parts, -(-nbytes // count)) if count > 1 else [list(parts)]
        strands = [list(itertools.chain(*pieces[strand::count])) for strand in range(count)]
        node = self._topology.node_of[root]
        if node == self._topology.node:
            yield from self.local.broadcast(parts, self._local_rank[root])
        for strand, across in self._across.items():
            if strand < count:
                yield from across.broadcast(strands[strand], node)
        if node != self._topology.node:
            yield from self.local.allgather(None, self._by_holder(strands))

    def allgather(
        self, mine: Sequence[Array] | None, into: Sequence[Sequence[Array]]
    ) -> Steps[None]:
        """Strand ``s`` is the parts of each node's rank ``s``."""
        topology = self._topology
        yield from self.local.allgather(mine, [into[rank] for rank in topology.local])
        strands = [
            [into[node[strand]] if strand < len(node) else () for node in topology.nodes]
            for strand in range(self._strands)
        ]
        for strand, across in self._across.items():
            yield from across.allgather(None, strands[strand])
        for by_node in strands:
            del by_node[topology.node]
        remote = [list(itertools.chain(*by_node)) for by_node in strands]
        yield from self.local.allgather(None, self._by_holder(remote))

    def reduce(self, fold: Fold, x: Array, out: Array | None, root: int | None) -> Steps[None]:
        local, topology = self.local, self._topology
        total = np.empty_like(x) if out is None else out
        count = self._count(x.nbytes)
        edges = [len(x) * min(strand, count) // count for strand in range(self._strands + 1)]
        # A rank's strands are neighbours, so its share is one slice.
        firsts = [-(-rank * self._strands // local.size) for rank in range(local.size + 1)]
        shares = [slice(edges[lo], edges[hi]) for lo, hi in itertools.pairwise(firsts)]
        own = total[shares[local.rank]]

        yield from local.reduce_scatter(fold, [x[share] for share in shares], own)
        node = None if root is None else topology.node_of[root]
        for strand, across in self._across.items():
            if strand < count:
                span = total[edges[strand] : edges[strand + 1]]
                yield from across.reduce(
                    fold, span, span if node in (None, across.rank) else None, node
                )
        if root is None:
            yield from local.allgather(None, [[total[share]] for share in shares])
        elif root == self.rank:
            others = {
                rank: [total[share]] for rank, share in enumerate(shares) if rank != local.rank
            }
            yield from local.exchange({}, others)
        elif node == topology.node:
            yield from local.exchange({self._local_rank[root]: [own]}, {})

    def _count(self, nbytes: int) -> int:
        return max(1, min(self._strands, nbytes // _LEAST_STRAND))

    def _holder(self, strand: int, node: Sequence[int]) -> int:
        return strand * len(node) // self._strands

    def _by_holder(self, strands: Sequence[Sequence[Array]]) -> list[list[Array]]:
        held: list[list[Array]] = [[] for _ in self._topology.local]
        for strand, parts in enumerate(strands):
            held[self._holder(strand, self._topology.local)] += parts
        return held
