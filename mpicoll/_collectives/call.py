"""The record of one call, and the agreement with which it opens."""

import hashlib
import operator
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from mpicoll._base import locations
from mpicoll._collectives import disputes
from mpicoll._collectives.disputes import Statement, Terms
from mpicoll._collectives.routes import Routes
from mpicoll._launch.settings import UNSET, checked_timeout
from mpicoll._layout import Layout
from mpicoll._transport import notes
from mpicoll._transport.base import HostTransport, Merge, Transport
from mpicoll._transport.steps import Steps, Waiting
from mpicoll._transport.topology import Topology

if TYPE_CHECKING:
    from mpicoll._collectives.mailbox import Mailbox

_T = TypeVar("_T")
_Operation = TypeVar("_Operation", bound=Callable[..., Any])

# Yielded by a call that has read its arguments, and waits for its turn in the queue.
QUEUED = Waiting((), moving=False)


# Operations that involve only some ranks, and do not queue behind collectives.
PAIRWISE: set[Callable[..., Any]] = set()


def pairwise(operation: _Operation) -> _Operation:
    PAIRWISE.add(operation)
    return operation


class Settled(Exception):
    """Carries an error after which the ranks are still in step, so the communicator is usable."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Context(Protocol):
    """What a call needs of its communicator."""

    rank: int
    size: int
    check: bool
    timeout: float | None
    guards: int
    mailbox: "Mailbox"
    routes: Routes | None
    host: HostTransport
    topology: Topology

    def device_transport(self) -> Steps[Transport]: ...


class Call:
    # The number of a collective. Messages have none.
    number: int | None = None
    # A queued call may be resumed by another thread, so it notes its place when it is made.
    place: locations.Place | None = None
    opened = False
    met = 0.0
    nbytes = 0
    on_device = False
    # The error of a rank that has raised inside `guard()`.
    raised: str | None = None
    terms: Terms = ()

    def __init__(self, context: Context, name: str, arguments: Mapping[str, Any]) -> None:
        self.context, self.name, self.arguments = context, name, arguments
        self.rank, self.size, self.timeout = context.rank, context.size, context.timeout

    def limit(self, timeout: Any) -> None:
        """Takes the call's own ``timeout`` argument."""
        if timeout is not UNSET:
            self.timeout = checked_timeout(timeout, self.name)

    def rank_in(self, value: Any, name: str) -> int:
        try:
            rank = operator.index(value)
        except TypeError:
            raise TypeError(f"{self.name}: {name} must be a rank, not {value!r}") from None
        if not 0 <= rank < self.size:
            raise ValueError(
                f"{self.name}: {name} is {rank}, but the ranks are 0 to {self.size - 1}"
            )
        return rank

    def begin(self) -> Steps[None]:
        """Takes the place of ``open`` in a call that needs no agreement."""
        self.opened = True
        if self.place is not None:
            yield QUEUED

    def open(
        self, terms: Terms, body: bytes = b"", merge: Merge = b"".join, digest: int = 0
    ) -> Steps[bytes]:
        """Meets the other ranks, and gives the merge of their bodies if all agree on the terms.

        A caller that has kept the digest of the terms can pass it.
        """
        self.terms, self.opened = terms, True
        if self.place is not None:
            yield QUEUED
        context = self.context
        digest = (
            digest_of(self.name, ()) if not context.check else digest or digest_of(self.name, terms)
        )
        merged = yield from context.host.meet(digest, body, merge)
        self.met = time.monotonic()
        if merged is None:
            raise (yield from self.dispute())
        return merged

    def open_with(self, terms: Terms, note: Any) -> Steps[list[Any]]:
        """Opens the call, and gives the ranks' distinct notes."""
        return notes.decode((yield from self.open(terms, notes.encode(note), notes.union)))

    def refuse(self, error: Exception) -> Steps[Settled]:
        """Takes the place of ``open`` or ``confirm`` on a rank whose own arguments are bad."""
        if not self.opened:
            yield from self.begin()
        yield from self.context.host.meet(0, b"", b"".join)
        return (yield from self.dispute(error=error))

    def confirm(self, prepare: Callable[[], _T], certain: bool) -> Steps[_T]:
        """Runs a step that could not be taken before the opening, and goes on if it works on all.

        ``certain``, the same on all ranks, says that it will, which saves the meeting.
        """
        if certain:
            return prepare()
        try:
            prepared = prepare()
        except Exception as error:
            raise (yield from self.refuse(error)) from None
        if (yield from self.context.host.meet(1, b"", b"".join)) is None:
            raise (yield from self.dispute())
        return prepared

    def dispute(self, term: str | None = None, error: Exception | None = None) -> Steps[Settled]:
        """What to raise, once each rank has said what it called. They differ in ``term``."""
        mine = Statement(
            self.name,
            tuple((name, _canonical(value)) for name, value in self.terms),
            disputes.show(self.name, self.arguments),
            str(self.place or locations.caller()),
            None if error is None else disputes.summary(error),
            self.raised,
            self.context.guards,
        )
        self.statements: list[Statement] = yield from notes.everyone(self.context.host, mine)
        return Settled(disputes.verdict(self.statements, self.rank, self.number, term, error))

    def fail_together(self, error: Exception) -> Settled:
        """For an error that every rank is about to raise."""
        vars(error)["_echo"] = self.rank != 0
        return Settled(error)

    def transport(self, device: bool) -> Steps[Transport]:
        if not device:
            return self.context.host
        yield from self.use_device()
        return (yield from self.context.device_transport())

    def use_device(self) -> Steps[None]:
        """From here on, a queued call is resumed under its caller's device and stream."""
        if not self.on_device:
            self.on_device = True
            if self.place is not None:
                yield Waiting(())


@lru_cache(maxsize=1024)
def digest_of(name: str, terms: Terms) -> int:
    text = repr((name, _canonical(terms))).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1 or 1


def _canonical(value: Any) -> Any:
    """Plain data whose repr is the same on ranks whose values are equal."""
    if isinstance(value, tuple):
        return tuple(map(_canonical, value))
    if isinstance(value, Layout):
        return value._digest
    if isinstance(value, np.ufunc):
        return "ufunc", value.__name__
    if not isinstance(value, np.dtype):
        return value
    if value.fields is not None:
        fields = [(name, value.fields[name][:2]) for name in value.names or ()]
        return value.itemsize, _canonical(tuple(fields))
    return _canonical(value.subdtype) or (value.name, value.str)
