"""Errors that all ranks raise, with one report, of which a failing job prints one copy.

``run`` and its kin take a local step on every rank, so that a failure on any of them raises on all.
Ranks first compare a digest of their outcomes. Only if those differ does rank 0 gather them.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from mpicoll._base import locations, rank_sets, sameness
from mpicoll.errors import Error, MismatchError, PeerError

_T = TypeVar("_T")
_U = TypeVar("_U")
_E = TypeVar("_E", bound=BaseException)

#: What must be the same on all ranks, by name.
Settings = Mapping[str, Hashable]


class Communicator(Protocol):
    """What is needed here of a communicator, which ``init`` needs before there is one."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def allreduce(self, x: Any, op: Any, /) -> Any: ...
    def gather_object(self, obj: Any, /) -> Any: ...
    def broadcast_object(self, obj: Any, /) -> Any: ...


class Failure(NamedTuple):
    """An exception in a form that is sure to survive pickling."""

    kind: type[Exception]
    text: str
    errno: int | None
    rank: int | None = None  # The first that failed, unless the fault is no one rank's.


@dataclass(frozen=True)
class Shown:
    """A setting that is compared by ``key``, and appears in messages as ``text``."""

    key: Hashable
    text: str = field(compare=False)

    def __str__(self) -> str:
        return self.text


class Opening(NamedTuple):
    """What a rank says first in each call, so that different calls still meet."""

    call: str
    line: str
    settings: Settings
    extra: Any  # Not compared.


def place(comm: Communicator | None) -> tuple[int, int]:
    """The rank and the number of ranks. Without a communicator a process is alone."""
    if comm is None:
        return 0, 1
    if not hasattr(comm, "gather_object"):
        raise TypeError(f"comm must come from mpicoll.init(), or be None, not {comm!r:.80}")
    return comm.rank, comm.size


def decide(
    comm: Communicator | None,
    call: str,
    step: Callable[[], _T],
    conclude: Callable[[list[_T]], _U],
    *,
    if_same: Callable[[_T], _U] | None = None,
    error: type[Error] | None = None,
) -> _U:
    """What rank 0 concludes from every rank's ``step``. Neither makes a collective call itself.

    If a step fails anywhere, all ranks raise with one message: the call, the ranks and the first
    one's reason. They raise ``error`` if that is given. If not, they raise the built-in or mpicoll
    type of the failure, so that all take the same ``except`` branch; on ranks that did not fail it
    is a ``PeerError`` too. If ``conclude`` fails, all raise the same.

    Where all have the same result, ``if_same`` lets each conclude for itself, with no broadcast.
    """
    size = place(comm)[1]
    outcome, cause = _attempt(call, step)
    outcomes: Any = [outcome]
    if comm is not None and size > 1:
        data, trouble = _attempt(call, lambda: pickle.dumps((not if_same, outcome)))
        if isinstance(data, Failure):
            outcome, cause, data = data, trouble, pickle.dumps((not if_same, data))
        if not sameness.holds(data, lambda words: comm.allreduce(words, "max")):
            outcomes = _loaded(comm.gather_object(data), {data: outcome})
        elif if_same and not isinstance(outcome, Failure):
            return if_same(outcome)
        else:
            outcomes = None if comm.rank else [outcome] * size
    verdict: Any = None
    if outcomes is not None and not (verdict := _summarise(call, outcomes)):
        verdict, cause = _attempt(call, lambda: conclude(outcomes))
        if isinstance(verdict, Failure) and verdict.kind is not MismatchError:
            verdict = verdict._replace(text=f"{call}: {verdict.text}")
    if comm is not None and size > 1:
        verdict = comm.broadcast_object(verdict)
    if isinstance(verdict, Failure):
        raise _exception(comm, verdict, cause, error)
    return verdict  # type: ignore[no-any-return]


def run(
    comm: Communicator | None, call: str, step: Callable[[], _T], error: type[Error] | None = None
) -> _T:
    """This rank's result of ``step``, once it has succeeded everywhere."""
    results: list[_T] = []
    decide(comm, call, lambda: results.append(step()), _nothing, if_same=_nothing, error=error)
    return results[0]


def gather(comm: Communicator | None, call: str, step: Callable[[], _T]) -> list[_T]:
    """Every rank's result of ``step``."""
    return decide(comm, call, step, list, if_same=lambda outcome: [outcome] * place(comm)[1])


def lead(
    comm: Communicator | None, call: str, step: Callable[[], _T], error: type[Error] | None = None
) -> _T:
    """The result of ``step``, which rank 0 runs for all."""
    return decide(comm, call, lambda: None, lambda _: step(), error=error)


def agree(comm: Communicator | None, call: str, step: Callable[[], Settings], remedy: str) -> None:
    """Like ``run``, and raises ``MismatchError`` unless all ranks give the same settings."""
    agree_and_decide(comm, call, lambda: (step(), None), _nothing, remedy, anywhere=True)


def agree_and_decide(
    comm: Communicator | None,
    call: str,
    step: Callable[[], tuple[Settings, Any]],
    conclude: Callable[[list[Opening]], _U],
    remedy: str,
    *,
    anywhere: bool = False,
) -> _U:
    """``step`` gives the settings, and an extra for ``conclude``, which runs if they agree.

    With ``anywhere``, one rank's opening can stand for all that are the same.
    """

    def opening() -> Opening:
        return Opening(call, str(locations.caller()), *step())

    def compare(openings: list[Opening]) -> _U:
        calls = [getattr(each, "call", "another call") for each in openings]
        if len(set(calls)) > 1:
            raise disagreement(openings, "call", calls, "Make the same calls in the same order.")
        if any(each.settings != openings[0].settings for each in openings):
            for name in dict.fromkeys(name for each in openings for name in each.settings):
                values = [each.settings.get(name, "not given") for each in openings]
                if len(set(values)) > 1:
                    raise disagreement(openings, name, values, remedy)
        return conclude(openings)

    if_same = (lambda own: conclude([own])) if anywhere else None
    return decide(comm, call, opening, compare, if_same=if_same)


def disagreement(
    openings: Sequence[Opening], what: str, values: Sequence[object], remedy: str
) -> MismatchError:
    """The error that shows each rank's value and source line."""
    cells = zip(map(str, values), (getattr(each, "line", "") for each in openings), strict=True)
    table = rank_sets.table(enumerate(cells))
    return MismatchError(f"ranks disagree in {openings[0].call}: {what}\n{table}\n{remedy}")


def report(
    call: str, failures: Mapping[int, str], rows: Mapping[int, tuple[str, ...]] | None = None
) -> str:
    """Which ranks failed and why, given each one's reason. ``rows`` show their arguments."""
    (reason, alike), *_ = rank_sets.group(sorted(failures.items())).items()
    lines = [f"{call} failed on {rank_sets.spell(alike)}: {reason}"]
    if others := failures.keys() - set(alike):
        lines.append(f"It also failed on {rank_sets.spell(others)}: {failures[min(others)]}")
    if rows:
        lines.append(rank_sets.table((rank, rows[rank]) for rank in sorted(failures)))
    return "\n".join(lines)


def peer_error(
    call: str, failures: Mapping[int, str], rows: Mapping[int, tuple[str, ...]] | None = None
) -> PeerError:
    """The error for a rank that did not fail. Those that did raise their own."""
    return duplicate(PeerError(report(call, failures, rows)))


def duplicate(error: _E, when: bool = True) -> _E:
    """Marks an error that another rank reports too, so that this rank need not print it."""
    vars(error)["_duplicate"] = when
    return error


def is_duplicate(error: BaseException | None) -> bool:
    return getattr(error, "_duplicate", False)


def on_all(error: _E, rank: int, reporter: int = 0) -> _E:
    """Marks an error that all ranks raise at the same point, and that ``reporter`` prints."""
    vars(error)["_on_all"] = True
    return duplicate(error, rank != reporter)


def is_on_all(error: BaseException) -> bool:
    """Whether all ranks raise it at the same point, so that they can still act together."""
    return hasattr(error, "_on_all")


def _loaded(pickles: list[bytes] | None, known: dict[bytes, Any]) -> list[Any] | None:
    """In a large job, most ranks say the same."""
    for data in set(pickles or ()) - known.keys():
        known[data] = pickle.loads(data)[1]
    return pickles and [known[data] for data in pickles]


def _nothing(_: object) -> None:
    pass


def _attempt(call: str, step: Callable[[], _T]) -> tuple[_T | Failure, Exception | None]:
    try:
        return step(), None
    except Exception as caught:
        failure = describe(caught)
        return failure._replace(text=failure.text.removeprefix(f"{call}: ")), caught


def _summarise(call: str, outcomes: list[Any]) -> Failure | None:
    failures = {r: each.text for r, each in enumerate(outcomes) if isinstance(each, Failure)}
    if not failures:
        return None
    first: Failure = outcomes[min(failures)]
    text = report(call, failures) if len(outcomes) > 1 else f"{call}: {first.text}"
    return first._replace(text=text, rank=min(failures))


def _exception(
    comm: Communicator | None, failure: Failure, cause: Exception | None, error: type[Error] | None
) -> Exception:
    bystander = cause is None and failure.rank is not None
    kind: Any = failure.kind
    raised: Exception = (error or (_from_peer(kind) if bystander else kind))(failure.text)
    if isinstance(raised, OSError):
        raised.errno = failure.errno
    # The message tells all of an expected failure. Only another one needs its traceback shown.
    bad_argument = error is None and isinstance(cause, TypeError | ValueError)
    expected = bad_argument or isinstance(cause, Error | OSError)
    raised.__context__, raised.__cause__ = cause, None if expected else cause
    return on_all(raised, place(comm)[0], failure.rank or 0)


def describe(caught: Exception) -> Failure:
    kind: Any = next(
        base
        for base in getattr(caught, "_kind", type(caught)).__mro__
        if base.__module__ in ("builtins", "mpicoll")
        # These two cannot be made from a message alone.
        and not issubclass(base, UnicodeError | BaseExceptionGroup)
    )
    text = str(caught)
    if kind is Exception:
        kind, text = Error, f"{type(caught).__name__}: {text}"
    return Failure(kind, text, caught.errno if isinstance(caught, OSError) else None)


@functools.cache
def _from_peer(kind: type[Exception]) -> type[Exception]:
    if issubclass(PeerError, kind):
        return PeerError
    if issubclass(kind, Error):
        return kind

    def reduce(error: Exception) -> Any:  # The class has no name by which pickle could find it.
        return _restored, (kind, error.args), vars(error)

    members = {"__module__": "mpicoll", "__reduce__": reduce, "_kind": kind}
    return type("PeerError", (PeerError, kind), members)


def _restored(kind: Any, arguments: tuple[Any, ...]) -> Exception:
    return _from_peer(kind)(*arguments)
