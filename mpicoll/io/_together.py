"""Runs a local step on every rank, so that a failure on any of them raises on all."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mpicoll import _ranks
from mpicoll.errors import Error, MismatchError, PeerError

if TYPE_CHECKING:
    from mpicoll._comm import Communicator  # type: ignore[import-not-found, unused-ignore]

_T = TypeVar("_T")


class _Failure(NamedTuple):
    """An exception in a form that is sure to survive pickling."""

    kind: type[Exception]
    text: str
    errno: int | None


def place(comm: Communicator | None) -> tuple[int, int]:
    """The rank and the number of ranks. Without a communicator a process is alone."""
    if comm is None:
        return 0, 1
    if not hasattr(comm, "allgather_object"):
        raise TypeError(f"comm must come from mpicoll.init(), or be None, not {comm!r:.80}")
    return comm.rank, comm.size


def run(
    comm: Communicator | None,
    call: str,
    step: Callable[[], _T],
    *,
    error: type[Error] | None = None,
) -> _T:
    """This rank's result of ``step``, once it has succeeded everywhere. See ``gather``."""
    results: list[_T] = []
    gather(comm, call, lambda: results.append(step()), error=error)
    return results[0]


def gather(
    comm: Communicator | None,
    call: str,
    step: Callable[[], _T],
    *,
    error: type[Error] | None = None,
) -> list[_T]:
    """Every rank's result of ``step``, which makes no collective call itself.

    If it fails anywhere, all ranks raise with one message: the call, the ranks and the first
    one's reason. They raise ``error`` if that is given. If not, they raise the built-in or mpicoll
    type of the failure, so that all take the same ``except`` branch; on ranks that did not fail it
    is a ``PeerError`` too.
    """
    rank, size = place(comm)
    cause = None
    outcome: _T | _Failure
    try:
        outcome = step()
    except Exception as caught:
        cause, outcome = caught, _describe(caught)
    outcomes: list[Any] = [outcome] if comm is None else comm.allgather_object(outcome)
    failed = [r for r, other in enumerate(outcomes) if isinstance(other, _Failure)]
    if not failed:
        return outcomes

    first = outcomes[failed[0]]
    alike = [r for r in failed if outcomes[r] == first]
    where = f" failed on {_ranks.spell(alike)}" if size > 1 else ""
    message = f"{call}{where}: {first.text}"
    if others := set(failed) - set(alike):
        message += f"\nIt also failed on {_ranks.spell(others)}: {outcomes[min(others)].text}"
    raised = (error or (first.kind if cause else _from_peer(first.kind)))(message)
    if isinstance(raised, OSError):
        raised.errno = first.errno
    vars(raised)["_echo"] = rank != failed[0]
    raise raised from cause


def agree(
    comm: Communicator | None, call: str, step: Callable[[], dict[str, str]], remedy: str
) -> None:
    """Like ``gather``, and raises ``MismatchError`` unless all ranks give the same settings."""
    settings = gather(comm, call, step)
    for name in dict.fromkeys(name for each in settings for name in each):
        values = [each.get(name, "not given") for each in settings]
        if len(set(values)) > 1:
            table = _ranks.table((rank, (value,)) for rank, value in enumerate(values))
            raise mismatch(comm, f"ranks disagree in {call}: {name}\n{table}\n{remedy}")


def mismatch(comm: Communicator | None, message: str) -> MismatchError:
    """The error for a disagreement that every rank has seen."""
    raised = MismatchError(message)
    raised._echo = place(comm)[0] != 0
    return raised


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Puts the path into errors that lack it, such as that of a write to a full disk."""
    try:
        yield
    except Exception as caught:
        if path in str(caught) and str(caught) != path:
            raise
        kind, text, errno = _describe(caught)
        # Several fsspec file systems give the bare path as the whole message.
        bare = not text or path.endswith(text)
        named = kind(f"{path}: {type(caught).__name__ if bare else text}")
        if isinstance(named, OSError):
            named.errno = errno
        raise named from caught


def _describe(caught: Exception) -> _Failure:
    kind: Any = next(
        base
        for base in type(caught).__mro__
        if base.__module__ in ("builtins", "mpicoll")
        # These two cannot be made from a message alone.
        and not issubclass(base, UnicodeError | BaseExceptionGroup)
    )
    text = str(caught)
    if kind is Exception:
        kind, text = Error, f"{type(caught).__name__}: {text}"
    return _Failure(kind, text, caught.errno if isinstance(caught, OSError) else None)


@functools.cache
def _from_peer(kind: type[Exception]) -> type[Exception]:
    if issubclass(PeerError, kind):
        return PeerError
    if issubclass(kind, Error):
        return kind
    return type("PeerError", (PeerError, kind), {"__module__": "mpicoll"})
