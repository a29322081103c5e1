"""Watches over a wait for MPI's own messages and requests."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from mpicoll._base import clock
from mpicoll._core import entries
from mpicoll._diagnosis import deadlocks, history, preloaded
from mpicoll._diagnosis.channel import Group, waiting_in
from mpicoll._diagnosis.stalls import Waiting, Watch
from mpicoll._diagnosis.wait_graph import Kind, Need

# MPI does not tell whether a posted receive has been matched, and its sender may be compiled code,
# of whose sends nothing is known. So it counts as under way for as long as it would take at this
# many bytes a second.
_SLOWEST_TRANSFER = 4 << 20
_MOST_PROBED, _MOST_SHOWN = 64, 3
_FOREIGN = "Comm()"  # Compiled code has made it, and ranks number those as they meet them.
_OF_COLLECTIVE = -3  # In the place of a tag, for a packet that one collective waits for.


class Transfer(NamedTuple):
    """A message, or a non-blocking collective, that is not complete."""

    wrapped: Any
    name: str
    dest: int
    source: int
    tag: int
    nbytes: int  # That may be arriving.
    latest: bool  # No later send has the same destination and tag.
    number: int  # Of a collective.

    @property
    def group(self) -> Group:
        group: Group = self.wrapped.state.group
        return group

    def __str__(self) -> str:
        if self.tag == _OF_COLLECTIVE:
            return history.spell_call(self.name, history.NOBODY, history.NOBODY, 0, self.group.name)
        return history.spell_call(self.name, self.dest, self.source, self.tag, self.group.name)

    def peers(self) -> Sequence[int]:
        if self.number or self.source == history.ANYONE:
            return [rank for rank in range(self.group.size) if rank != self.group.rank]
        return [peer for peer in (self.dest, self.source) if peer >= 0]

    def need(self, arrived: bool) -> Need | None:
        """``arrived`` says that whatever was on its way to this rank has had time to come."""
        group = self.group
        if self.number:
            return Need(Kind.ARRIVAL, group.key, group.processes, self.number)
        if self.dest >= 0 and self.latest:
            return Need(Kind.RECEIPT, group.key, (group.members[self.dest],), self.tag)
        if self.source == history.NOBODY or (self.nbytes and not arrived):
            return None
        anyone = self.source == history.ANYONE
        senders = group.processes if anyone else (group.members[self.source],)
        return Need(Kind.MESSAGE, group.key, senders, self.tag)


class MpiGroup(Group):
    """A communicator whose messages are MPI's."""

    counted = False
    comm = MPI.Intracomm()  # Null again once it has been freed, through whichever object.

    @property
    def name(self) -> str:
        """The program's own for it, if it has one."""
        is_open, name = bool(self.comm) and self.key in self.channel.groups, super().name
        if is_open and (given := self.comm.Get_name()) and not given.startswith("MPI"):
            return given
        return (is_open and name.startswith(_FOREIGN) and preloaded.label(self.comm)) or name

    def holds(self, source: int, tag: int) -> bool:
        return bool(self.comm) and self.comm.Iprobe(source, tag)

    def unmatched(self) -> list[tuple[int, int]]:
        """MPI shows only the first from each rank."""
        status, found = MPI.Status(), []
        sources = range(self.size) if self.size <= _MOST_PROBED else [MPI.ANY_SOURCE]
        for source in sources if self.comm and self.key in self.channel.groups else ():
            if self.comm.Iprobe(source, MPI.ANY_TAG, status):
                found.append((status.source, status.tag))
        return found


class RequestWatcher:
    def __init__(self, name: str, timeout: float) -> None:
        self._name, self._timeout, self._moved = name, timeout, clock.now()
        self._count = 0
        self._wait: deadlocks.Wait | None = None

    def look(self, awaited: Sequence[tuple[Any, ...]], either: bool) -> None:
        """Raises if the wait has to end."""
        transfers, now = [Transfer(*each) for each in awaited], clock.now()
        if not transfers:
            return
        group = transfers[0].group
        if self._wait is None:
            self._wait = deadlocks.Wait(group.channel, time.monotonic())
        wait = self._wait
        if len(transfers) != self._count:
            self._count, self._moved = len(transfers), now
            self._watch = Watch(group, self._name, None, self._timeout, None)
            self._peers = sorted({p for t in transfers if t.group is group for p in t.peers()})
            wait.name, wait.call = self._name, self._spell(transfers)
            self._watch.spelled, wait.deadline = wait.call, self._watch.deadline
        waiting_in[threading.get_ident()] = self._name

        room = sum(math.inf if each.nbytes < 0 else each.nbytes for each in transfers)
        arrived = now - self._moved > room / _SLOWEST_TRANSFER
        needs = [t.need(arrived) if t.group.channel is wait.channel else None for t in transfers]
        first = transfers[0].wrapped.state.site.topology.local[0]
        wait.look(group, list(dict.fromkeys(needs)), either, len(transfers), first)
        self._watch.check(Waiting(self._peers, either, len(transfers)))

    def pause(self) -> None:
        waiting_in.pop(threading.get_ident(), None)
        if self._wait:
            self._wait.end()

    def _spell(self, transfers: Sequence[Transfer]) -> str:
        if transfers[0].name == self._name:
            return str(transfers[0])
        shown = ", ".join(map(str, transfers[:_MOST_SHOWN]))
        more = len(transfers) - _MOST_SHOWN
        return f"{self._name} for {shown}" + f" and {more} more" * (more > 0)


def list_sends() -> Iterator[tuple[int, int, int]]:
    for send in map(Transfer._make, entries.unfinished_sends()):
        yield send.group.key, send.group.members[send.dest], send.tag
