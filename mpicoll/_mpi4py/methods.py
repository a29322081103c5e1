"""Which of mpi4py's methods get an entry, and of what kind. See ``csrc/mpi4py/entry.h``."""

import enum
import functools
from collections.abc import Mapping
from typing import Any

from mpi4py import MPI

from mpicoll._core import engine, entries
from mpicoll._launch.library import function_address
from mpicoll._mpi4py import constructors, datatypes, memory, plans
from mpicoll._mpi4py.comparison import IN_MPI

Kind = enum.IntEnum(
    "Kind",
    "COLLECTIVE STARTED_COLLECTIVE CHECKED OBJECTS OBJECT_REDUCTION OBJECT_SCAN OBJECT_EXSCAN "
    "PYTHON RECEIVE SEND EXCHANGE STARTED_RECEIVE STARTED_SEND NOTED WAIT_ALL WAIT_ANY TEST",
    start=0,
)
Pattern = enum.IntEnum(
    "Pattern",
    "NONE BROADCAST GATHER SCATTER ALLGATHER ALLTOALL REDUCE REDUCE_SCATTER_BLOCK REDUCE_SCATTER "
    "NEIGHBOR_ALLGATHER NEIGHBOR_ALLTOALL",
    start=0,
)

# For each role, the names that mpi4py gives its parameter.
_ROLES = (
    ("sendbuf", "sendobj", "buf", "obj"),
    ("recvbuf", "buf"),
    ("root",),
    ("op",),
    ("recvcounts", "requests"),
    ("dest",),
    ("sendtag", "tag"),
    ("source",),
    ("recvtag", "tag"),
    ("status",),
)
_FORMS = {"v": 1, "w": 2}

# Each has a non-blocking and a persistent form too. Without a planner, MPI moves the data.
_BUFFERS: Mapping[str, tuple[Pattern, plans.Planner | None]] = {
    "Barrier": (Pattern.NONE, plans.check),
    "Bcast": (Pattern.BROADCAST, plans.broadcast),
    **dict.fromkeys(("Gather", "Gatherv"), (Pattern.GATHER, plans.gather)),
    **dict.fromkeys(("Scatter", "Scatterv"), (Pattern.SCATTER, plans.scatter)),
    **dict.fromkeys(("Allgather", "Allgatherv"), (Pattern.ALLGATHER, plans.gather)),
    **dict.fromkeys(("Alltoall", "Alltoallv"), (Pattern.ALLTOALL, plans.alltoall)),
    "Alltoallw": (Pattern.ALLTOALL, None),
    "Reduce": (Pattern.REDUCE, plans.reduce),
    "Allreduce": (Pattern.REDUCE, plans.allreduce),
    "Scan": (Pattern.REDUCE, plans.scan),
    "Exscan": (Pattern.REDUCE, plans.exscan),
    "Reduce_scatter_block": (Pattern.REDUCE_SCATTER_BLOCK, plans.reduce_scatter),
    "Reduce_scatter": (Pattern.REDUCE_SCATTER, plans.reduce_scatter),
    **{f"Neighbor_allgather{v}": (Pattern.NEIGHBOR_ALLGATHER, None) for v in ("", "v")},
    **{f"Neighbor_alltoall{v}": (Pattern.NEIGHBOR_ALLTOALL, None) for v in ("", "v", "w")},
}
_OBJECTS: Mapping[str, tuple[Kind, plans.Planner | None]] = {
    "bcast": (Kind.OBJECTS, plans.broadcast_object),
    "scatter": (Kind.OBJECTS, plans.scatter_objects),
    "alltoall": (Kind.OBJECTS, plans.alltoall_objects),
    **dict.fromkeys(("gather", "allgather"), (Kind.OBJECTS, plans.gather_objects)),
    **dict.fromkeys(("reduce", "allreduce"), (Kind.OBJECT_REDUCTION, plans.gather_numbers)),
    "scan": (Kind.OBJECT_SCAN, plans.gather_numbers),
    "exscan": (Kind.OBJECT_EXSCAN, plans.gather_numbers),
    **dict.fromkeys(("neighbor_allgather", "neighbor_alltoall"), (Kind.CHECKED, None)),
}
_CLASSES = MPI.Comm, MPI.Intracomm, MPI.Topocomm, MPI.Cartcomm, MPI.Request


def install() -> None:
    _configure()
    _install_collectives()
    _install_messages()
    for name, handler in constructors.handlers().items():
        _install(name, Kind.PYTHON, (None, None, handler))


def _install_collectives() -> None:
    def install(
        name: str, kind: Kind, planner: plans.Planner | None, pattern: int = 0, form: int = 0
    ) -> None:
        helpers = plans.method(name, plans.check), planner and plans.method(name, planner), None
        _install(name, kind, helpers, pattern, form)

    for name, (pattern, planner) in _BUFFERS.items():
        form = _FORMS.get(name[-1], 0)
        install(name, Kind.COLLECTIVE, planner, pattern, form)
        install(f"I{name.lower()}", Kind.STARTED_COLLECTIVE, None, pattern, form)
        install(f"{name}_init", Kind.CHECKED, None, pattern, form)
    for name, (kind, planner) in _OBJECTS.items():
        install(name, kind, planner)
    # MPI matches it with Barrier, and so must the engine.
    barrier = plans.method("Barrier", plans.check)
    _install("barrier", Kind.COLLECTIVE, (barrier, barrier, None), pickles=False)


def _install_messages() -> None:
    comm, wait = MPI.Comm, MPI.Request.Wait
    # The last helper of a send says that it waits at any size. Persistent requests are left alone:
    # a look at one makes MPICH forget its completion, which Waitany then never reports.
    helpers: Mapping[str, tuple[Kind, Any, Any, Any]] = {
        "Send": (Kind.SEND, comm.Isend, wait, None),
        "Rsend": (Kind.SEND, comm.Irsend, wait, None),
        "Ssend": (Kind.SEND, comm.Issend, wait, True),
        "send": (Kind.SEND, comm.isend, wait, None),
        "ssend": (Kind.SEND, comm.issend, wait, True),
        "Sendrecv": (Kind.EXCHANGE, comm.Isend, wait, comm.Recv),
        "sendrecv": (Kind.EXCHANGE, comm.isend, wait, comm.recv),
    }
    for name, (kind, *rest) in helpers.items():
        _install(name, kind, tuple(rest))
    for kind, names in {
        Kind.RECEIVE: "Recv recv Probe probe Mprobe mprobe",
        Kind.STARTED_RECEIVE: "Irecv irecv",
        Kind.STARTED_SEND: "Isend isend Issend issend Irsend",
        Kind.NOTED: "Bsend bsend Ibsend ibsend Sendrecv_replace Isendrecv Isendrecv_replace",
        Kind.WAIT_ALL: "Wait wait Waitall waitall",
        Kind.WAIT_ANY: "Waitany waitany Waitsome waitsome",
        Kind.TEST: "Test test Testall testall Testany testany Testsome testsome",
    }.items():
        for name in names.split():
            _install(name, kind, (None, None, None))


def _install(
    name: str,
    kind: Kind,
    helpers: tuple[Any, Any, Any],
    pattern: int = Pattern.NONE,
    form: int = 0,
    pickles: bool | None = None,
) -> None:
    owner = next(each for each in _CLASSES if name in vars(each))
    found = vars(owner)[name]
    original: Any = found.__func__ if isinstance(found, classmethod) else found
    names = original.__code__.co_varnames[1 : original.__code__.co_argcount]
    places = [next((names.index(n) for n in role if n in names), -1) for role in _ROLES]
    entry = entries.entry(
        *(original, name, names, original.__defaults__ or (), helpers, kind, pattern, form),
        *(name.islower() if pickles is None else pickles, places),
    )
    functools.update_wrapper(entry, original)
    entries.install(owner, name, entry if found is original else classmethod(entry))


def _configure() -> None:
    comm, request = MPI.COMM_NULL, MPI.REQUEST_NULL
    entries.configure(
        tuple(map(function_address, ("Iprobe", "Recv", "Request_get_status"))),
        (MPI._sizeof(comm), MPI._addressof(comm) - id(comm), MPI._addressof(request) - id(request)),
        (MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.PROC_NULL),
        MPI.Datatype,
        request,
        MPI.IN_PLACE,
        MPI.Exception,
        tuple(getattr(MPI, name) for name in datatypes.OPS),
        tuple(name for name, _ in datatypes.OPS.values()),
        IN_MPI,
        datatypes.describe,
        memory.examine,
        engine.note_call,
    )
