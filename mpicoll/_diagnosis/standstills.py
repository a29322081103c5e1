"""What the records of a job that stands still amount to. Nothing here communicates.

Every rank waits, so only something that is under way could free one. A deadlock is proved where
there is no such thing: no send and receive that match, no collective that all its ranks have
joined, no message in flight, and no thread that could act.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

from mpicoll._base import locations, rank_sets
from mpicoll._diagnosis import history, reports, threads
from mpicoll._diagnosis.history import ANYONE, NOBODY
from mpicoll._diagnosis.records import Comm, Record, Thread, Transfer

# The other end of a transfer may be unseen, as in Fortran. So a transfer counts as under way for as
# long as it would take at this many items a second.
_SLOWEST_TRANSFER = 1 << 19
_MARKERS_PER_RANK = 256
_MOST_SHOWN = 3


class Standstill:
    def __init__(self, records: Mapping[int, Record]) -> None:
        self.records = records
        self.seconds = min(record.still_ms for record in records.values()) / 1000
        self.waits = [(r, thread) for r, record in records.items() for thread in record.waiting()]
        # By communicator, the ranks that have it: theirs in the world by theirs in it.
        self._members: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for rank, record in records.items():
            for comm in record.comms.values():
                self._members[comm.name][comm.rank] = rank
        self._unjoined: dict[tuple[int, int, str], bool] = {}

    def has_no_deadline(self) -> bool:
        """Whether some wait is in MPI or polls. mpicoll's own calls end by themselves."""
        return any(
            thread.polling or not (thread.published or thread.has_ended) for _, thread in self.waits
        )

    def is_expected(self) -> bool:
        """Whether all ranks have ended, or are all in one collective on a file."""
        calls = {(t.call, *(each[2:4] for each in t.transfers)) for _, t in self.waits}
        on_file = len(calls) == 1 and self.waits[0][1].call.startswith("MPI_File")
        return on_file or all(thread.has_ended for _, thread in self.waits)

    def may_await_others(self) -> bool:
        """Whether some rank waits on a communicator that may reach processes of another job."""
        return any(each.call and not each.comm for _, t in self.waits for each in t.transfers)

    def exit_status(self) -> int:
        return max((t.published.status for _, t in self.waits if t.published), default=0)

    def nothing_can_complete(self, soon: float) -> bool:
        """A call whose deadline is ``soon`` raises, and the program may then go on."""
        return (
            all(self._is_held(rank, thread, soon) for rank, thread in self.waits)
            and all(self._is_unjoined(rank, each) for rank, each in self._collectives())
            and not self._has_matching_pair()
        )

    def markers(self) -> dict[int, set[int]] | None:
        """To whom each rank has to send a message behind all others. None if they are too many."""
        pairs = ((sender, rank) for rank, t in self.waits for sender in self._senders(rank, t))
        found, most = collections.defaultdict(set), _MARKERS_PER_RANK * len(self.records)
        for sender, receiver in itertools.islice(pairs, most):
            found[sender].add(receiver)
        return None if next(pairs, None) else found

    def is_at_rest(self, earlier: "Standstill", stacks: "Standstill") -> bool:
        """Whether all markers had come by ``earlier``, and no thread has acted since, or could."""
        for rank, record in self.records.items():
            before = {thread.task: thread for thread in earlier.records[rank].threads}
            frames = {thread.task: thread.stack for thread in stacks.records[rank].threads}
            if earlier.records[rank].markers or threads.is_alarm_soon(record.alarm_ms / 1000):
                return False
            for thread in record.threads:
                if not _is_at_rest(thread, before.get(thread.task), frames.get(thread.task, ())):
                    return False
        return True

    def title(self) -> str:
        waiting = {rank for rank, thread in self.waits if not thread.has_ended}
        return reports.who_waits(waiting, self.records.keys() - waiting)

    def outline(self) -> list[str]:
        """The main threads' calls and lines, which are the same each time the job comes here."""
        mains = (t for record in self.records.values() for t in record.threads if t.main)
        return sorted(
            {t.published.place if t.published else f"{t.call}{t.stack[-1:]}" for t in mains}
        )

    def table(self, absent: Sequence[int] = ()) -> str:
        rows = [(rank, row) for rank in sorted(self.records) for row in self._rows(rank)]
        rows += [(rank, ("is not waiting", "", "")) for rank in absent]
        calls = {rank: self._last_calls(rank, thread) for rank, thread in self.waits}
        return rank_sets.table(rows) + history.table(calls)

    def _is_held(self, rank: int, thread: Thread, soon: float) -> bool:
        if thread.polling:
            return False
        if thread.has_ended:
            return True
        if wait := thread.published:
            return wait.only_peers_can_end and wait.remaining > soon
        comms = self.records[rank].comms
        return bool(thread.transfers) and all(
            each.kind != "other"
            and each.comm in comms
            and not comms[each.comm].inter
            and each.items < self.seconds * _SLOWEST_TRANSFER
            for each in thread.transfers
        )

    def _under_way(self) -> Iterator[tuple[int, Transfer]]:
        for rank, record in self.records.items():
            awaited = (each for thread in record.threads for each in thread.transfers)
            yield from ((rank, each) for each in itertools.chain(record.pending, awaited))

    def _collectives(self) -> Iterator[tuple[int, Transfer]]:
        return ((rank, each) for rank, each in self._under_way() if each.number)

    def _is_unjoined(self, rank: int, collective: Transfer) -> bool:
        """Whether one of its ranks has made another call in its place, or has not come."""
        name, number, call = key = collective.comm, collective.number, collective.call
        if key not in self._unjoined:
            theirs = [self.records[peer].comms[name] for peer in self._members[name].values()]
            self._unjoined[key] = not any(comm.erred for comm in theirs) and any(
                comm.collective(number) not in (call, None)
                or (comm.issued < number and collective.kind == "collective")
                for comm in theirs
            )
        return self._unjoined[key]

    def _has_matching_pair(self) -> bool:
        """A transfer on a freed or unknown communicator is taken to match any with its tag."""
        sends: set[tuple[int, int, int, int]] = set()
        receives: set[tuple[int, int, int, int]] = set()
        tags: dict[tuple[str, bool], set[int]] = collections.defaultdict(set)
        for rank, each in self._under_way():
            if each.kind not in ("send", "receive") or each.peer == NOBODY:
                continue
            comm = self.records[rank].comms.get(each.comm)
            matched = {each.tag, ANYONE} if each.kind == "send" else {each.tag}
            tags[each.kind, False] |= matched
            if comm is None or comm.inter:
                tags[each.kind, True] |= matched
            elif each.kind == "receive":
                receives.add((comm.name, comm.rank, each.peer, each.tag))
            else:
                sources = comm.rank, ANYONE
                sends.update((comm.name, each.peer, s, tag) for s in sources for tag in matched)
        by_tag = (tags["send", vague] & tags["receive", not vague] for vague in (True, False))
        return any(by_tag) or not sends.isdisjoint(receives)

    def _senders(self, rank: int, thread: Thread) -> Iterator[int]:
        if thread.published:
            yield from thread.published.senders
        for each in thread.transfers:
            members = self._members[each.comm]
            if each.kind != "receive" or each.peer == NOBODY:
                continue
            if each.peer in members:
                yield members[each.peer]
            else:  # A rank that has freed the communicator cannot be told from the others.
                whole = len(members) == self.records[rank].comms[each.comm].size
                yield from members.values() if whole else self.records

    def _rows(self, rank: int) -> Iterator[tuple[str, str, str]]:
        record = self.records[rank]
        for thread in record.threads:
            place = locations.spell(thread.stack)
            if wait := thread.published:
                call, place = wait.call, wait.place
            elif thread.has_ended:
                call = "has ended"
            else:
                call = _spell(thread, record.comms)
            if thread.waits:
                yield "polls " * thread.polling + call, place, self._unmatched(rank, thread)
            elif thread.main:
                yield "waits for another thread" if record.still_ms else "running", place, ""

    def _unmatched(self, rank: int, thread: Thread) -> str:
        """Those on the communicators that it waits on come first."""
        awaited = {each.comm for each in thread.transfers}
        comms = sorted(self.records[rank].comms.values(), key=lambda c: c.name not in awaited)
        messages = list(thread.published.unmatched) if thread.published else []
        for comm in comms:
            members = {} if comm.inter else self._members[comm.name]
            messages += [(members.get(source, source), tag) for source, tag in comm.unmatched]
        return reports.unmatched((s, tag, self._sent_at(s, rank, tag)) for s, tag in messages)

    def _sent_at(self, sender: int, receiver: int, tag: int) -> str | None:
        waits = self.records[sender].waiting() if sender in self.records else []
        sends = (each for t in waits if t.published for each in t.published.sent_at)
        return next((line for *given, line in sends if given == [receiver, tag]), None)

    def _last_calls(self, rank: int, thread: Thread) -> str:
        if thread.published:
            return thread.published.last_calls
        comms = self.records[rank].comms
        comm = next((comms.get(each.comm) for each in thread.transfers if each.number), None)
        if comm is None or not (earlier := comm.history[1 : comm.issued - comm.set_up]):
            return ""
        runs = itertools.groupby(reversed(earlier))
        calls = "; ".join(history.counted(call, len(list(run))) for call, run in runs)
        return f"{calls} (collectives on {comm.label or 'COMM_WORLD'})"


def _is_at_rest(thread: Thread, before: Thread | None, stack: Sequence[locations.Place]) -> bool:
    if before is None:
        return False
    if thread.waits:
        return thread.has_ended or not thread.published or thread.polls > before.polls + 1
    if thread.name == threads.HELPER or threads.never_sends(stack):
        return True
    return thread.parked and before.parked and thread.switches == before.switches


def _spell(thread: Thread, comms: Mapping[int, Comm]) -> str:
    calls = list(dict.fromkeys(_spell_transfer(each, comms) for each in thread.transfers))
    if calls and thread.transfers[0].call == thread.call:
        return " and ".join(calls)
    more = len(calls) - _MOST_SHOWN
    awaited = ", ".join(calls[:_MOST_SHOWN]) + f" and {more} more" * (more > 0)
    return thread.call + (awaited and f" for {awaited}")


def _spell_transfer(transfer: Transfer, comms: Mapping[int, Comm]) -> str:
    if not transfer.call:
        return "a request"
    comm = comms.get(transfer.comm)
    label, number = (
        ("another communicator", 0) if comm is None else (comm.label, transfer.number - comm.set_up)
    )
    call = transfer.call + f" (collective {number})" * (number > 0)
    dest, source = (transfer.peer if transfer.kind == k else NOBODY for k in ("send", "receive"))
    return history.spell_call(call, dest, source, transfer.tag, label)
