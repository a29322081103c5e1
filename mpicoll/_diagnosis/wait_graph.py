"""What processes say of their waits, and which of them can therefore never go on.

Processes are numbered as on their channel. Nothing here communicates.
"""

import collections
import enum
import functools
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from mpicoll._diagnosis.history import ANYONE

Collective = tuple[int, int]  # A communicator and a number.


class Kind(enum.Enum):
    ARRIVAL = enum.auto()  # Of all the processes, at collective `number`.
    MESSAGE = enum.auto()  # From any of the processes, with the tag `number`.
    EXCHANGE = enum.auto()  # A message from each of the processes, which are a plan's neighbours.
    RECEIPT = enum.auto()  # By the process, of the latest message with the tag `number`.


class Need(NamedTuple):
    """Something that only other processes can do."""

    kind: Kind
    key: int  # The communicator.
    processes: Sequence[int]
    number: int
    counted: bool = False  # The message would come in the engine's packets, which are counted.


class Holdup(NamedTuple):
    """What a process in a collective's agreement can see of the others."""

    awaited: Sequence[int]  # They have not come, or pass on the word of some that have not.
    arrived: Sequence[int]  # The processes of its node, once they all have.


class Blocked(NamedTuple):
    """One thread's wait, which has no end of its own but its deadline."""

    serial: int
    moves: int
    needs: tuple[Need | None, ...]  # None is one of which nothing can be proved.
    either: bool  # Any one of them ends the wait.

    def collectives(self) -> set[Collective | None]:
        """None stands for the needs of other kinds."""
        return {
            (need.key, need.number) if need and need.kind is Kind.ARRIVAL else None
            for need in self.needs
        }


class Inquiry(NamedTuple):
    """The evidence that a process is asked for."""

    flush: frozenset[int] = frozenset()  # Send these a message, behind all that is in flight.
    packets: frozenset[tuple[int, int]] = frozenset()  # By communicator and peer.
    unmatched: frozenset[tuple[int, int, int]] = frozenset()  # By communicator, sender and tag.


class Row(NamedTuple):
    """A wait in words."""

    call: str
    place: str
    remaining: float  # Seconds until its deadline.


class Status(NamedTuple):
    """A process that waits, or has ended."""

    waits: tuple[Blocked, ...]
    ended: str | None
    rest: object  # What `threads.at_rest` gives.
    looks: tuple[int, ...]  # How often each wait has polled in vain.
    issued: Mapping[int, int]  # Collectives begun, by communicator.
    # Its sends through MPI that are not complete, by communicator, receiver and tag.
    sending: frozenset[tuple[int, int, int]] = frozenset()
    holdups: Mapping[Collective, Holdup] = {}
    # In answer to an inquiry.
    flushed: Mapping[int, tuple[int, ...]] = {}  # The `serials` of those whose message has come.
    packets: Mapping[tuple[int, int], tuple[int, int]] = {}  # Sent, and received.
    unmatched: Sequence[tuple[int, int, int]] = ()
    # For the report.
    rows: Sequence[Row] = ()
    calls: str = ""
    sent_at: Mapping[tuple[int, int, int], str] = {}

    def serials(self) -> tuple[int, ...]:
        return tuple(wait.serial for wait in self.waits)

    def needs(self) -> list[Need]:
        return [need for wait in self.waits for need in wait.needs if need]

    def is_as(self, earlier: "Status") -> bool:
        return self[:3] == earlier[:3]

    def has_polled_since(self, earlier: "Status") -> bool:
        """The first look may belong to a poll that was made before."""
        return all(now > then + 1 for now, then in zip(self.looks, earlier.looks, strict=True))


def to_ask(
    statuses: Mapping[int, Status], asked: Set[int], nodes: Sequence[int], thorough: bool
) -> set[int]:
    """The processes that a search goes on to. ``nodes`` has a label for each process.

    In a collective, those are each node's first and whoever is awaited. But a late process hides
    those whose word it passes on, so a ``thorough`` search ends with all not known to have come.
    """
    senders: set[Sequence[int]] = set()
    members: dict[Collective, Sequence[int]] = {}
    arrived: dict[Collective, set[int]] = collections.defaultdict(set)
    found: set[int] = set()
    for status in statuses.values():
        for need in status.needs():
            if need.kind is Kind.ARRIVAL:
                members[need.key, need.number] = need.processes
            else:
                senders.add(need.processes)
        for collective, holdup in status.holdups.items():
            found.update(holdup.awaited)
            arrived[collective].update(holdup.arrived)
    found.update(*senders)
    for processes in members.values():
        found.update({nodes[process]: process for process in reversed(processes)}.values())
    if thorough and found <= asked:
        found.update(*(set(members[each]) - arrived[each] for each in members))
    return found - asked


def stuck(statuses: Mapping[int, Status], proved: bool) -> dict[int, Status]:
    """The most processes that each wait only for others among them.

    With ``proved``, there must also be evidence that nothing is under way which would free one.
    """
    found = {p: status for p, status in statuses.items() if not proved or status.rest is not None}
    while True:
        judge = _Judge(found, proved)
        free = [p for p, s in found.items() if not all(judge.holds(p, w) for w in s.waits)]
        if not free:
            return found
        for process in free:
            del found[process]


def awaited(statuses: Mapping[int, Status], process: int) -> set[int]:
    """Those of these stuck processes that hold one of them up."""
    judge = _Judge(statuses, proved=False)
    return {peer for need in statuses[process].needs() for peer in judge.culprits(process, need)}


def hopeless_collectives(statuses: Mapping[int, Status]) -> dict[Need, Sequence[int]]:
    """The collectives that these stuck processes wait in, with those of them that are absent."""
    judge = _Judge(statuses, proved=False)
    needs = {
        (need.key, need.number): (process, need)
        for process, status in statuses.items()
        for need in status.needs()
        if need.kind is Kind.ARRIVAL
    }
    return {need: absent for p, need in needs.values() if (absent := judge.culprits(p, need))}


def inquiries(statuses: Mapping[int, Status]) -> dict[int, Inquiry]:
    """What each of these processes has to be asked, for a proof that they are stuck."""
    flush: dict[int, set[int]] = {p: set() for p in statuses}
    packets: dict[int, set[tuple[int, int]]] = {p: set() for p in statuses}
    unmatched: dict[int, set[tuple[int, int, int]]] = {p: set() for p in statuses}
    for process, status in statuses.items():
        for need in status.needs():
            for peer in statuses.keys() & need.processes if need.kind is not Kind.ARRIVAL else ():
                flush[peer].add(process)
                if need.kind is Kind.RECEIPT:
                    unmatched[peer].add((need.key, process, need.number))
                if need.counted:
                    packets[process].add((need.key, peer))
                    packets[peer].add((need.key, process))
    return {
        p: Inquiry(frozenset(flush[p]), frozenset(packets[p]), frozenset(unmatched[p]))
        for p in statuses
    }


class _Judge:
    """Takes these processes to be stuck."""

    def __init__(self, statuses: Mapping[int, Status], proved: bool) -> None:
        self._statuses, self._proved = statuses, proved
        self._absent = functools.cache(self._find_absent)  # Many wait in the same collective.

    def holds(self, process: int, wait: Blocked) -> bool:
        held = (need is not None and self._is_unmet(process, need) for need in wait.needs)
        return all(held) if wait.either else any(held)

    def culprits(self, process: int, need: Need) -> Sequence[int]:
        if need.kind is Kind.ARRIVAL:
            return self._absent(need)
        if need.kind is Kind.EXCHANGE:
            return [peer for peer in need.processes if self._will_not(process, need, peer)]
        return need.processes if self._is_unmet(process, need) else ()

    def _is_unmet(self, process: int, need: Need) -> bool:
        if need.kind in (Kind.ARRIVAL, Kind.EXCHANGE):
            return bool(self.culprits(process, need))
        return all(self._will_not(process, need, peer) for peer in need.processes)

    def _find_absent(self, need: Need) -> list[int]:
        return [
            peer
            for peer in need.processes
            if peer in self._statuses
            and self._statuses[peer].issued.get(need.key, need.number) < need.number
        ]

    def _will_not(self, process: int, need: Need, peer: int) -> bool:
        if peer not in self._statuses:
            return False
        own, other = self._statuses[process], self._statuses[peer]
        if need.kind is Kind.MESSAGE and any(
            (key, receiver) == (need.key, process) and need.number in (tag, ANYONE)
            for key, receiver, tag in other.sending
        ):
            return False
        if not self._proved:
            return True
        if own.flushed.get(peer) != other.serials():
            return False
        if need.counted:
            sent = other.packets.get((need.key, process))
            received = own.packets.get((need.key, peer))
            if sent is None or received is None or sent[0] != received[1]:
                return False
        if need.kind is not Kind.RECEIPT or other.ended:
            return True
        return (need.key, process, need.number) in other.unmatched
