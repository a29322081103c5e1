"""The one table that chooses algorithms, and every threshold that they have.

All ranks choose alike, because the table sees only what they have agreed on: the movement, where
the ranks are, the op, and a size in bytes. That size is known only when a call runs, so a plan has
a branch for each row that can apply to it.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from mpicoll._core.engine import Condition
from mpicoll._schedule import instructions as ins
from mpicoll._schedule.data import Data
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.topology import Topology

KIB, MIB = 1 << 10, 1 << 20

WIDEST_BOARD = 16  # Ranks that read each other's agreements. More meet in groups.
WIDEST_TIER = 8  # Ranks of a node that swap stripes of a short array with each other.
FEW = 8  # Ranks on several nodes that send each other short pieces directly.
MOST_EARLY = 64  # Peers to which a sparse exchange sends ahead of its agreement.
WINDOW = 16  # Transfers under way in each direction.
# A rank names so many destinations of a route in the agreement, which covers the neighbours of a
# box. All ranks read them, so a larger job relays the counts instead.
MOST_NOTED, NOTED_UP_TO = 32, 256

INLINE, INLINE_PAIR = 4 * KIB, 32 * KIB  # From one rank of a node.
INLINE_NODE = 128 * KIB  # From all of them, which one rank reduces, if a job has several nodes.
INLINE_NEAR, INLINE_FAR, LEAST_INLINE = 256 * KIB, 64 * KIB, 64  # In one posting or message.
EARLY_FAR = 8 * KIB  # Beyond it, the copies in and out of a packet cost more than a round.
HALVE_FROM, HALVE_PAIR_FROM = 8 * KIB, MIB  # For a pair, halving saves only arithmetic.
SEGMENT, CACHED_SEGMENT, MPI_SEGMENT = 8 * MIB, MIB, 256 * MIB
MPI_COUNT = 2**31  # Bytes, from which a count may not fit in MPI's int.


class Job(NamedTuple):
    """What the table knows of a call, apart from its size."""

    ranks: int
    nodes: int
    domains: int  # NUMA domains, on all nodes together.
    lanes: int  # Ranks on each node if the nodes are alike, and otherwise 0.
    in_order: bool = False  # Its op must be applied from the left.
    mpi: bool = True  # MPI would give our answer.

    @property
    def near(self) -> bool:
        return self.nodes == 1

    @property
    def few(self) -> bool:
        return self.near or self.ranks <= FEW

    @property
    def hands_over(self) -> bool:
        return self.mpi and not self.near


class Row(NamedTuple):
    algorithm: str
    possible: Callable[[Job], object]
    #: The size in bytes below which it is chosen, unless an earlier row is.
    below: Callable[[Job], float]


def _always(_: Job) -> float:
    return math.inf


def _unordered(job: Job) -> bool:
    return not job.in_order


def _on_lanes(job: Job) -> bool:
    return job.hands_over and job.lanes > 0


def _on_all(job: Job) -> bool:
    return job.hands_over


def _rooted_pieces() -> list[Row]:
    # A relay copies each piece twice more, which costs little while they are short together.
    def relayed(job: Job) -> float:
        return 0 if job.few else max(job.ranks * 256, 128 * KIB * (job.ranks > job.nodes))

    return [
        Row("relay", _always, relayed),
        Row("pairwise", _always, lambda j: j.ranks * EARLY_FAR * j.few),
        Row("mpi", _on_all, lambda j: MPI_COUNT),
        Row("pairwise", _always, _always),
    ]


def _striped(job: Job) -> float:
    """MPI may take a round for each node, which pays only if each gets a long block of a stripe.

    Unless the nodes are a power of two, halving sends some of their arrays a third time.
    """
    if not job.lanes:
        return 0
    most = math.inf if job.nodes.bit_count() == 1 else MIB
    return max(job.lanes * 8 * KIB, min(job.ranks * 4 * KIB, most))


def _reductions() -> list[Row]:
    return [
        Row("whole", lambda j: j.near, lambda j: 64 * KIB // j.ranks if j.ranks > 2 else math.inf),
        Row(
            "shares", _always, lambda j: math.inf if j.in_order and (j.near or j.ranks <= 32) else 0
        ),
        Row("chain", _always, lambda j: math.inf if j.in_order else 0),
        Row("stripes", _unordered, _striped),
        Row("mpi", _on_lanes, _always),
        Row("stripes", _unordered, _always),
    ]


# The size is that of the whole array, or of all ranks' pieces together.
TABLE: Mapping[str, Sequence[Row]] = {
    "allreduce": _reductions(),
    "reduce": _reductions(),
    "reduce_scatter": [
        Row("direct", _always, lambda j: math.inf if j.near else j.ranks * EARLY_FAR * j.few),
        # MPI may send each rank's array off its node, so it pays to add on the node first.
        Row("allreduce", _always, lambda j: 0 if j.few else 256 * KIB * (j.ranks > j.nodes)),
        Row("mpi", _on_all, lambda j: MPI_COUNT),
        Row("direct", _always, lambda j: math.inf if j.few else 0),
        Row("allreduce", _always, _always),
    ],
    "scan": [
        Row("chain", _always, lambda j: math.inf if j.in_order or j.domains == 1 else 0),
        # A chain moves each byte once, but takes a chunk's time for each node to fill.
        Row(
            "doubling",
            _unordered,
            lambda j: j.nodes * 16 * KIB if j.nodes > 4 else j.ranks * 4 * KIB * (j.ranks > 4),
        ),
        Row("chain", _always, _always),
    ],
    "broadcast": [
        Row("mpi", _on_lanes, _always),
        Row("tree", _always, _always),
    ],
    "allgather": [
        Row("direct", _always, lambda j: math.inf if j.near else 0),
        Row("bruck", _always, lambda j: j.ranks * KIB * (j.lanes > 1)),
        Row("mpi", _on_lanes, lambda j: MPI_COUNT),
        Row("direct", _always, lambda j: math.inf if j.ranks <= 3 else 0),
        Row("bruck", _always, _always),
    ],
    "gather": _rooted_pieces(),
    "scatter": _rooted_pieces(),
    "alltoall": [
        Row("relay", _always, lambda j: 0 if j.few or j.ranks == j.nodes else j.ranks**2 * 256),
        Row("pairwise", _always, lambda j: j.ranks**2 * EARLY_FAR * j.few),
        Row("mpi", _on_all, lambda j: j.ranks * MPI_COUNT),
        Row("relay", _always, lambda j: 0 if j.few else j.ranks**2 * 256),
        Row("pairwise", _always, _always),
    ],
}
ALGORITHMS = sorted({row.algorithm for rows in TABLE.values() for row in rows})


class Table:
    """The table, for the ranks of one communicator."""

    def __init__(self, topology: Topology, forced: Mapping[str, str] | None = None) -> None:
        """``forced`` names algorithms by movement. Each is used wherever it is possible."""
        self.topology, self._forced = topology, forced or {}
        self.early_limit = MIB if topology.one_node else EARLY_FAR
        self.most_noted = MOST_NOTED * (topology.size <= NOTED_UP_TO)
        lanes = topology.lanes * topology.congruent
        domains = 1 if topology.size == 1 else len(topology.domains)
        self.job = Job(topology.size, len(topology.nodes), domains, lanes)
        self._fullest = max(map(len, topology.nodes))

    def inline_limit(self, collected: bool) -> int:
        """The most bytes that a rank should bring to an agreement.

        A round carries either all ranks' data, ``collected``, or one rank's worth.
        """
        job, near = self.job, INLINE_PAIR if self._fullest == 2 else INLINE
        if self._forced:
            return 0
        if job.near:
            return min(near, INLINE_NEAR // job.ranks) if collected else near
        copies = job.ranks if collected else (job.nodes - 1).bit_length()
        far = max(INLINE_FAR // copies, LEAST_INLINE * (not collected))
        near = min(max(INLINE_NODE // self._fullest, INLINE), INLINE_PAIR)
        return min(near if self._fullest > 1 else EARLY_FAR, far)

    def sends_early(self, peers: int) -> bool:
        return not self._forced and (self.job.near or peers <= MOST_EARLY)

    def limits_beside_mpi(self) -> tuple[int, int, int]:
        """The longest blocks of a wrapped call that are not left to MPI, as in ``entry.h``."""
        if self.job.near:
            return -1, -1, -1
        return self.inline_limit(False), self.inline_limit(True), EARLY_FAR * self.job.few

    def rows(self, movement: str, job: Job) -> list[tuple[str, float]]:
        """The algorithms that can come up, each with the size below which it is chosen."""
        rows = [row for row in TABLE[movement] if row.possible(job)]
        forced = [row for row in rows if row.algorithm == self._forced.get(movement)][:1]
        found = [(r.algorithm, r.below(job) if r.algorithm == "mpi" else math.inf) for r in forced]
        covered = 0.0
        for row in rows:
            below = row.below(job)
            if below > covered:
                found.append((row.algorithm, below))
                covered = below if row.algorithm != "mpi" else covered
        last = next(
            i for i, (name, below) in enumerate(found) if name != "mpi" and math.isinf(below)
        )
        return found[: last + 1]


def table_of(plan: Plan) -> Table:
    return cast(Table, plan.table)


def choices(
    plan: Plan, movement: str, size: Data, *, in_order: bool = False, mpi: bool = True
) -> Iterator[str]:
    """Names the algorithms to be written, each while the plan is in its branch.

    ``size`` must be equally long on all ranks. MPI is passed over where it cannot take some
    rank's arrays as they are.
    """
    table = table_of(plan)
    return _branches(
        plan, size, table.rows(movement, table.job._replace(in_order=in_order, mpi=mpi))
    )


def _branches(plan: Plan, size: Data, rows: Sequence[tuple[str, float]]) -> Iterator[str]:
    ends: list[int] = []
    for algorithm, below in rows:
        with contextlib.ExitStack() as conditions:
            if not math.isinf(below):
                conditions.enter_context(plan.when_shorter(size, int(below)))
            if algorithm == "mpi":
                plan.add(ins.ConnectMpi())
                conditions.enter_context(plan.when(Condition.SUITS_MPI))
                plan.add(ins.EnterMpi())
            plan.add(ins.Choose(ALGORITHMS.index(algorithm)))
            yield algorithm
            if algorithm == "mpi":
                plan.add(ins.LeaveMpi())
            if (algorithm, below) != rows[-1]:
                ends.append(plan.add(ins.Await()))  # It keeps the place of a jump past the rest.
    for end in ends:
        plan.instructions[end] = ins.JumpUnless(len(plan.instructions), Condition.NEVER, None, 0)


def parse(text: str) -> dict[str, str]:
    """Reads ``MPICOLL_ALGORITHM``, as in ``mpi`` or ``allreduce=stripes,alltoall=relay``."""
    forced: dict[str, str] = {}
    for item in filter(None, "".join(text.split()).split(",")):
        movement, _, algorithm = item.rpartition("=")
        offered = {
            name: sorted({row.algorithm for row in rows})
            for name, rows in TABLE.items()
            if movement in ("", name)
        }
        if not (found := [name for name, names in offered.items() if algorithm in names]):
            known = "; ".join(f"{name} has {', '.join(names)}" for name, names in offered.items())
            raise ValueError(
                f"init: MPICOLL_ALGORITHM has {item!r}, but "
                + (known or f"the movements are {', '.join(TABLE)}")
            )
        forced |= dict.fromkeys(found, algorithm)
    return forced
