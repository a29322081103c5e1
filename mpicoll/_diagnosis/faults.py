"""The errors of calls that the executor could not finish."""

import os

from mpicoll._base import collective_errors
from mpicoll._core import engine
from mpicoll._core.engine import FaultKind
from mpicoll._launch.mpi import MPI
from mpicoll.errors import Error, MismatchError, PeerError

_NOW_CLOSED = "\nThe communicator is now closed."


def explain(call: engine.Call) -> tuple[BaseException, bool]:
    """The error, and whether it leaves the ranks out of step."""
    name, (kind, detail) = call.method.planner.__name__, call.take_fault()
    if kind == FaultKind.NONE:
        return _other_kind(name, *call.match), False
    error: BaseException
    if kind == FaultKind.UFUNC:
        error = detail
    elif kind == FaultKind.MEMORY:
        error = MemoryError(
            f"{name}: cannot allocate {f'{detail:,} bytes' if detail else 'memory'}"
        )
    elif kind == FaultKind.SYSTEM:
        error = Error(f"{name}: shared memory has failed: {os.strerror(detail)}{_NOW_CLOSED}")
    elif kind == FaultKind.THREAD:
        error = Error(
            f"{name}: cannot start a thread for Python's part of a started call: "
            f"{os.strerror(detail)}. Raise the limits on threads and address space (ulimit -u and "
            f"-v), or use the blocking call.{_NOW_CLOSED}"
        )
    elif kind == FaultKind.MPI:
        error = Error(f"{name}: MPI has failed: {MPI.Get_error_string(detail)}{_NOW_CLOSED}")
    elif kind == FaultKind.REVOKED:
        error = PeerError(
            f"{name}: a peer failed with its data under way, and may have changed it since, so "
            f"what has arrived cannot be trusted{_NOW_CLOSED}"
        )
        collective_errors.duplicate(error)
    elif kind == FaultKind.GARBLED:
        error = MismatchError(
            f"{name}: a peer sent data of another size than this rank expects. With check=True, "
            f"the report says how their calls differ.{_NOW_CLOSED}"
        )
    else:
        error = Error(f"{name}: the communicator was closed in mid-call")
    return error, True


def _other_kind(name: str, source: int, tag: int) -> TypeError:
    sent, wanted = ("an array", "recv") if name == "recv_object" else ("an object", "recv_object")
    return TypeError(
        f"{name}: the message from rank {source} with tag {tag} is {sent}. It is still there, for "
        f"{wanted}."
    )
