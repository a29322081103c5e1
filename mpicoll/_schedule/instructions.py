"""The instructions of a plan. ``csrc/sched/program.h`` says what each one does."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from mpicoll._core.engine import Collective, Condition, Hazard, Length, Reducer
from mpicoll._schedule.data import Data, Ranks

# What `MpiCollective` can name, by their names in mpi4py. The ops are in the order of the kernels.
MPI_DATATYPES = "BYTE", "INT32_T", "INT64_T", "UINT32_T", "UINT64_T", "FLOAT", "DOUBLE"
MPI_OPS = "SUM", "PROD", "MIN", "MAX", "BAND", "BOR", "BXOR"

Change = tuple[int, Length, int]  # An axis, its new length, and that number or else the cut.


class Section(NamedTuple):
    """Arrays that are reduced in the same way."""

    data: Data
    reducer: Reducer
    divisor: int = 1


class Transfers(NamedTuple):
    peers: Ranks
    data: Sequence[Data]  # For each of them, or one for all.
    start: int = 0
    step: int = 1


# Shapes, and what the ranks agree on.


class Cut(NamedTuple):
    cut: int
    operand: int
    axis: int


class ReadSizes(NamedTuple):
    operand: int
    first: int


class Partition(NamedTuple):
    cut: int
    operand: int
    dest: int
    rows: int
    signed_dest: bool
    signed_rows: bool
    most_noted: int


class Shape(NamedTuple):
    operand: int
    like: int
    changes: Sequence[Change]


class Provide(NamedTuple):
    out: int
    like: int


class Sign(NamedTuple):
    operand: int
    off_axis: int | None
    field: int | None


class SignCut(NamedTuple):
    cut: int
    field: int | None


class SignDigest(NamedTuple):
    operand: int


class Claim(NamedTuple):
    out: int


class NoteLengths(NamedTuple):
    operand: int
    axis: int
    growth: int


class Describe(NamedTuple):
    operand: int
    cut: int


class ReadLengths(NamedTuple):
    cut: int
    operand: int
    axis: int


class ReadCounts(NamedTuple):
    cut: int
    operand: int


class Adopt(NamedTuple):
    operand: int
    rank: int
    cut: int
    axis: int


class Divide(NamedTuple):
    cut: int
    evenly: bool


class Detach(NamedTuple):
    operand: int
    out: int
    own: tuple[Data, Data] | None


class Fill(NamedTuple):
    data: Data
    element: bytes


# Branches.


class JumpUnless(NamedTuple):
    target: int
    condition: Condition
    data: Data | None
    nbytes: int


class Choose(NamedTuple):
    algorithm: int


class Segments(NamedTuple):
    end: int
    data: Data
    nbytes: int


class NextSegment(NamedTuple):
    start: int


class Call(NamedTuple):
    callback: int


# Agreements.


class Agree(NamedTuple):
    data: Data | None
    limit: int
    sections: Sequence[Section]
    early: Transfers | None
    early_limit: int


class Confirm(NamedTuple):
    out: int
    like: int
    alike: bool


class Unpack(NamedTuple):
    into: Data
    rank: int


class Combine(NamedTuple):
    into: Sequence[Section]
    ranks: int


# The tasks of a round.


class Send(NamedTuple):
    data: Data
    peers: Sequence[int]
    after: int
    channel: int
    hazard: Hazard
    reduced: bool
    answered: bool = False
    streams: int = 1


class Receive(NamedTuple):
    data: Data
    peer: int
    channel: int


class Pairwise(NamedTuple):
    sends: Transfers
    receives: Transfers
    channel: int
    window: int
    sent_early: int
    answered: bool
    reduced: bool


class Relay(NamedTuple):
    leaving: Data
    arriving: Data
    order: Ranks
    groups: Ranks
    position: int
    source: int
    dest: int
    channel: int
    sparse: bool


class Copy(NamedTuple):
    into: Data
    data: Data
    after: int


class Reduce(NamedTuple):
    into: Data
    sources: Sequence[int | Data]
    reducer: Reducer
    divisor: int
    after: int
    followed: bool = False


class Post(NamedTuple):
    operand: int
    pickled: bool
    progress: int


class Take(NamedTuple):
    out: int
    result: int
    pickled: bool


class Exchange(NamedTuple):
    neighbors: Sequence[tuple[int, Data, Data]]
    ordered: bool
    reducers: Sequence[Reducer | None]


class Await(NamedTuple):
    pass


# MPI's own collectives.


class ConnectMpi(NamedTuple):
    pass


class EnterMpi(NamedTuple):
    pass


class LeaveMpi(NamedTuple):
    pass


class MpiCollective(NamedTuple):
    kind: Collective
    on_lane: bool
    input: Data | None
    output: Data | None
    peers: Ranks
    rank: int
    root: int = 0
    datatype: int = 0
    op: int = 0
    itemsize: int = 1


Task: TypeAlias = Send | Receive | Pairwise | Relay | Copy | Reduce | Post | Take | Exchange
Instruction: TypeAlias = (
    Cut | ReadSizes | Partition | Shape | Provide | Sign | SignCut | SignDigest | Claim
    | NoteLengths | Describe | ReadLengths | ReadCounts | Adopt | Divide | Detach | Fill
    | JumpUnless | Choose | Segments | NextSegment | Call | Agree | Confirm | Unpack | Combine
    | Task | Await | ConnectMpi | EnterMpi | LeaveMpi | MpiCollective
)  # fmt: skip
