"""Which of mpi4py's methods get an entry, and of what kind. See ``csrc/mpi4py/entry.h``."""

import ctypes
import enum
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import mpi4py
from mpi4py import MPI

from mpicoll._base import shutdown
from mpicoll._core import engine, entries
from mpicoll._launch.library import function_address
from mpicoll._mpi4py import constructors, datatypes, memory, plans, strict
from mpicoll._mpi4py.comparison import IN_MPI

Kind = enum.IntEnum(
    "Kind",
    "COLLECTIVE STARTED_COLLECTIVE CHECKED OBJECTS OBJECT_REDUCTION OBJECT_SCAN OBJECT_EXSCAN "
    "PYTHON RECEIVE SEND EXCHANGE STARTED_RECEIVE STARTED_SEND NOTED WAIT_ALL WAIT_ANY TEST "
    "OUTER",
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
_KNOWN = {*(name for role in _ROLES for name in role), "info", "statuses"}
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
_OBJECTS: Mapping[str, tuple[Kind, Pattern, plans.Planner | None]] = {
    "bcast": (Kind.OBJECTS, Pattern.BROADCAST, plans.broadcast_object),
    "scatter": (Kind.OBJECTS, Pattern.SCATTER, plans.scatter_objects),
    "gather": (Kind.OBJECTS, Pattern.GATHER, None),
    "allgather": (Kind.OBJECTS, Pattern.ALLGATHER, plans.allgather_objects),
    "alltoall": (Kind.OBJECTS, Pattern.ALLTOALL, plans.alltoall_objects),
    "reduce": (Kind.OBJECT_REDUCTION, Pattern.REDUCE, None),
    "allreduce": (Kind.OBJECT_REDUCTION, Pattern.REDUCE, plans.gather_numbers),
    "scan": (Kind.OBJECT_SCAN, Pattern.REDUCE, plans.gather_numbers),
    "exscan": (Kind.OBJECT_EXSCAN, Pattern.REDUCE, plans.gather_numbers),
    "neighbor_allgather": (Kind.OBJECTS, Pattern.NEIGHBOR_ALLGATHER, None),
    "neighbor_alltoall": (Kind.OBJECTS, Pattern.NEIGHBOR_ALLTOALL, None),
}
_STARTED_DIRECTLY = [
    "Ibcast",
    "Igather",
    "Iscatter",
    "Iallgather",
    "Ialltoall",
    "Ireduce",
    "Iallreduce",
    "Iscan",
]
_CLASSES = MPI.Comm, MPI.Intracomm, MPI.Topocomm, MPI.Cartcomm, MPI.Request
_MAJOR_VERSION = "4"

_prepared: dict[str, tuple[type, Any]] = {}  # By name, a class and what is to be its method.


class UnknownVersion(Exception):
    """This mpi4py is not made as the entries expect, and has been left as it was."""


def install() -> None:
    version = mpi4py.__version__
    try:
        if version.partition(".")[0] != _MAJOR_VERSION:
            raise LookupError(f"it needs version {_MAJOR_VERSION}")
        _configure()
        _prepare_collectives()
        _prepare_messages()
        for name, (call, handler) in constructors.handlers().items():
            _prepare(name, Kind.PYTHON, (plans.method(call, plans.check), None, handler))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnknownVersion(f"this mpicoll does not know mpi4py {version}: {error}") from error
    _install_prepared()


@functools.cache
def install_strict() -> None:
    for name, handler in strict.handlers([f"I{name.lower()}" for name in _BUFFERS]).items():
        classes = (MPI.Request,) if name.startswith(".") else _CLASSES
        _prepare(name.removeprefix("."), Kind.OUTER, (None, None, handler), classes=classes)
    _install_prepared()
    shutdown.add(shutdown.Stage.STORES, strict.report_unfinished)


def _install_prepared() -> None:
    while _prepared:
        name, (owner, method) = _prepared.popitem()
        entries.install(owner, name, method)


def _prepare_collectives() -> None:
    def prepare(
        name: str, kind: Kind, planner: plans.Planner | None, pattern: int = 0, form: int = 0
    ) -> None:
        helpers = plans.method(name, plans.check), planner and plans.method(name, planner), None
        _prepare(name, kind, helpers, pattern, form)

    for name, (pattern, planner) in _BUFFERS.items():
        form = _FORMS.get(name[-1], 0)
        prepare(name, Kind.COLLECTIVE, planner, pattern, form)
        prepare(f"I{name.lower()}", Kind.STARTED_COLLECTIVE, None, pattern, form)
        prepare(f"{name}_init", Kind.CHECKED, None, pattern, form)
    for name, (kind, pattern, planner) in _OBJECTS.items():
        prepare(name, kind, planner, pattern)
    # MPI matches it with Barrier, and so must the engine.
    barrier = plans.method("Barrier", plans.check)
    _prepare("barrier", Kind.COLLECTIVE, (barrier, barrier, None), pickles=False)


def _prepare_messages() -> None:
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
        _prepare(name, kind, tuple(rest))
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
            _prepare(name, kind, (None, None, None))


def _prepare(
    name: str,
    kind: Kind,
    helpers: tuple[Any, Any, Any],
    pattern: int = Pattern.NONE,
    form: int = 0,
    pickles: bool | None = None,
    classes: Sequence[type] = _CLASSES,
) -> None:
    owner = next((each for each in classes if name in vars(each)), None)
    if owner is None:
        raise LookupError(f"it has no method {name}")
    found = vars(owner)[name]
    original: Any = found.__func__ if isinstance(found, classmethod) else found
    code, defaults = original.__code__, original.__defaults__ or ()
    names = code.co_varnames[1 : code.co_argcount]
    if kind not in (Kind.PYTHON, Kind.OUTER) and (code.co_kwonlyargcount or set(names) - _KNOWN):
        raise LookupError(f"its {name} has new parameters")
    places = [next((names.index(n) for n in role if n in names), -1) for role in _ROLES]
    entry = entries.entry(
        *(original, name, names, defaults, helpers, kind, pattern, form),
        *(name.islower() if pickles is None else pickles, places),
        function_address(name, watched=True) if name in _STARTED_DIRECTLY else 0,
    )
    functools.update_wrapper(entry, original)
    _prepared[name] = owner, entry if found is original else classmethod(entry)


def _layout() -> tuple[int, int, int]:
    """The bytes of a handle, its place in mpi4py's objects, and that of a request's buffers.

    mpi4py's C header declares these fields. They are tried here, since it may have changed.
    """
    width, place = MPI._sizeof(MPI.Comm), MPI._addressof(MPI.COMM_WORLD) - id(MPI.COMM_WORLD)
    pointer = ctypes.sizeof(ctypes.c_void_p)
    last = MPI.Request.__basicsize__ - pointer
    fields = [
        (each, place, width, each.handle) for each in (MPI.COMM_WORLD, MPI.SUM, MPI.Request())
    ]
    for each, offset, nbytes, value in [*fields, (MPI.Request(), last, pointer, id(None))]:
        is_inside = 0 < offset <= type(each).__basicsize__ - nbytes
        if not is_inside or ctypes.string_at(id(each) + offset, nbytes) != _bytes(value, nbytes):
            raise LookupError("its objects are laid out in another way")
    return width, place, last


def _bytes(value: int, nbytes: int) -> bytes:
    return (value & (1 << 8 * nbytes) - 1).to_bytes(nbytes, sys.byteorder)


def _configure() -> None:
    if not hasattr(MPI, "_comm_lock"):
        raise LookupError("it has no locks for collectives of objects")
    entries.configure(
        tuple(map(function_address, ("Iprobe", "Recv", "Request_get_status"))),
        _layout(),
        (MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.PROC_NULL),
        *(MPI.Datatype, MPI.Comm, MPI.REQUEST_NULL, MPI.IN_PLACE, MPI.Exception),
        tuple(getattr(MPI, name) for name in datatypes.OPS),
        tuple(name for name, _ in datatypes.OPS.values()),
        IN_MPI,
        (datatypes.describe, datatypes.compare, memory.examine, memory.repack, datatypes.reducer),
        (MPI.pickle.dumps, MPI.pickle.loads, MPI.buffer),
        (engine.note_call, engine.packet_calls),
    )
