"""Proves that waiting ranks can never go on, and ends their waits.

A rank that has waited for a second asks those that hold it up what they are waiting for, and so on.
If that leads to no rank that could go on, it asks again, for evidence that nothing is in flight.
The proof is complete once every wait has polled after that, and none has changed since the first
question.

There are few searches however many wait. A rank puts off its own while a lower rank's is reaching
it. In a collective, only a node's first rank searches, unless the wait is long and that rank turns
out to be elsewhere.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from typing import Any

from mpicoll._base import clock, collective_errors, locations, rank_sets
from mpicoll._diagnosis import history, preloaded, reports, threads, wait_graph
from mpicoll._diagnosis.channel import Channel, Group, channels, handler, name_of
from mpicoll._diagnosis.records import Published
from mpicoll._diagnosis.wait_graph import (
    Blocked,
    Collective,
    Holdup,
    Inquiry,
    Kind,
    Need,
    Row,
    Status,
)
from mpicoll.errors import DeadlockError

# Seconds.
SEARCH_AFTER = 1.0
THOROUGH_AFTER = 10.0  # A search then looks behind late ranks too.
SUSPECT_AFTER = 10.0  # What looks like a deadlock, and cannot be proved, is then a warning.
_STAGGER = 0.05  # For each doubling of the rank.
_LONGEST_PAUSE = 30.0
_ANSWER_TIME, _ROUND_TIME = 1.5, 0.1
# Deadlines this close count as one, and so do all that are this far away.
_SAME_DEADLINE, _DISTANT = 1.5, 600.0
_ROUNDS = 8

# Of two searches, the one with the greater gives way: whether the wait is short, whether its rank
# is not the first of its node, and the rank.
Precedence = tuple[bool, bool, int]
_News = tuple[Any, ...]  # Some processes, the kind of a message to them, and its details.

# What wrapped communicators add: the process's unfinished sends, as in `Status.sending`.
list_sends: Callable[[], Iterable[tuple[int, int, int]]] = tuple

nodes: dict[Channel, Sequence[int]] = {}  # A label for each process, equal within a node.

_waits: dict[int, "Wait"] = {}  # By thread.
_answers: dict[int, dict[int, Status | None]] = {}  # By question.
_counter = itertools.count()
_ended: str | None = None


class Wait:
    """The wait of the calling thread, for as long as nothing but other ranks can end it."""

    def __init__(self, channel: Channel, since: float) -> None:
        self.channel, self._since = channel, since
        self.serial, self.looks = next(_counter), 0
        self.thread, self.task = threading.get_ident(), threading.get_native_id()
        self.blocked = Blocked(self.serial, 0, (None,), False)
        self.name, self.call, self.deadline = "", "", math.inf
        self.sending: frozenset[tuple[int, int, int]] = frozenset()
        self.holdups: Mapping[Collective, Holdup] = {}
        self.verdict: tuple[str, Collection[int], bool] | None = None
        self.due = 0.0
        self._first: int | None = None  # Of this node, if it is another and searches for this one.
        self._search: Generator[None, None, None] | None = None
        self._gives_way = self._warned = self.has_announced = False

    def look(
        self, group: Group, needs: Sequence[Need | None], either: bool, moves: int, first: int
    ) -> None:
        """Follows each poll that was in vain. Raises ``DeadlockError``, for a call on ``group``.

        ``first`` is the group's first rank on this node.
        """
        now, blocked = time.monotonic(), Blocked(self.serial, moves, tuple(needs), either)
        if blocked != self.blocked or not self.looks:
            self.blocked, self._since = blocked, now if self.looks else self._since
            leads = first == group.rank or None in blocked.collectives()
            self._first = None if leads else group.members[first]
            self.due = self._next_search(self._since)
        if not self.looks % 8:
            self.sending = frozenset(list_sends())
        self.looks += 1
        _waits[self.thread] = self
        preloaded.publish((self.serial, moves), True, self._describe)
        if self._search is None and now >= self.due:
            self._search, self.due = self._run_search(), self._next_search(now)
        if self._search is not None and next(self._search, True):
            self._search = None
        self.channel.serve()
        if self.verdict:
            report, absent, duplicate = self.verdict
            error = DeadlockError(report, [r for r, m in enumerate(group.members) if m in absent])
            raise collective_errors.duplicate(error, duplicate)

    def end(self) -> None:
        if _waits.get(self.thread) is self:
            del _waits[self.thread]
            preloaded.withdraw()

    def precedence(self) -> Precedence:
        is_short = time.monotonic() - self._since < THOROUGH_AFTER
        return is_short, self._first is not None, self.channel.rank

    def give_way(self, other: Precedence) -> None:
        """Another rank's search has reached this wait, and will again if it lasts."""
        if other < self.precedence():
            self.due = max(self.due, self._next_search(time.monotonic(), pauses=2))
            self._gives_way = True

    def take_over(self) -> None:
        """Another rank's search suspects this wait, and leaves the proof to it."""
        self._first, self.due = None, 0.0

    def _describe(self) -> Published:
        """For the judge, who knows only the ranks of the world, and of no store."""
        channel, blocked = self.channel, self.blocked
        wait = describe(channel, self.call, self.name)._replace(
            remaining=self.deadline - clock.now()
        )
        needs = [need for need in blocked.needs if need and need.key in channel.groups]
        if not (channel.is_world and needs) or (blocked.either and len(needs) < len(blocked.needs)):
            return wait
        groups = [channel.groups[key] for key in {need.key for need in needs}]
        return wait._replace(
            only_peers_can_end=True,
            senders=list({p for n in needs if n.kind is not Kind.ARRIVAL for p in n.processes}),
            unmatched=[each[1:] for g in groups if g.counted for each in g.list_unmatched()],
        )

    def _next_search(self, now: float, pauses: int = 1) -> float:
        pause = min(max(SEARCH_AFTER, (now - self._since) / 2), _LONGEST_PAUSE)
        doublings = math.log2(1 + self.channel.rank)
        due = now + pauses * pause + _STAGGER * doublings
        if self._first is None:
            return due
        return max(due, self._since + THOROUGH_AFTER + SEARCH_AFTER * doublings / 2)

    def _run_search(self) -> Generator[None, None, None]:
        own, self._gives_way = self.channel.rank, False
        if self._first is not None and (yield from self._is_shared_by(self._first)):
            return
        thorough = time.monotonic() - self._since >= THOROUGH_AFTER
        first: dict[int, Status] = {}
        asked: set[int] = set()
        new = {own}
        while new:
            if self._gives_way and self._first is not None:
                return
            first |= yield from self._ask(dict.fromkeys(new))
            asked |= new
            new = wait_graph.to_ask(first, asked, nodes[self.channel], thorough)

        suspects = wait_graph.stuck(first, proved=False)
        inquiries = wait_graph.inquiries(suspects)
        earlier: dict[int, Status] = {}
        proved: dict[int, Status] = {}
        for _ in range(_ROUNDS):
            if own not in suspects:
                break
            found = yield from self._ask({process: inquiries[process] for process in suspects})
            same = {p: status for p, status in found.items() if status.is_as(first[p])}
            suspects = wait_graph.stuck(same, proved=False)
            polled = {
                p: status
                for p, status in earlier.items()
                if p in suspects and suspects[p].has_polled_since(status)
            }
            if own in (proved := wait_graph.stuck(polled, proved=True)):
                return self._pass_verdict({process: suspects[process] for process in proved})
            if own not in wait_graph.stuck(earlier, proved=True):
                earlier = suspects
            resume = time.monotonic() + _ROUND_TIME
            while time.monotonic() < resume:
                yield
        if own in suspects:
            self._warn(suspects)
        # The suspects have given way to this search, which could go on so for ever.
        if (lowest := _lowest_waiting(proved, _lowest_waiting(suspects, own))) != own:
            self.channel.send([lowest], "suspected")

    def _is_shared_by(self, process: int) -> Generator[None, None, bool]:
        """If it waits for the same, its search serves for this wait, which needs no more."""
        blocked = self.blocked
        status = (yield from self._ask({process: None})).get(process)
        shared = status is not None and any(
            (wait.collectives(), wait.either) == (blocked.collectives(), blocked.either)
            for wait in status.waits
        )
        if shared and blocked == self.blocked and self._first is not None:
            self.due = math.inf
        return shared

    def _ask(
        self, inquiries: Mapping[int, Inquiry | None]
    ) -> Generator[None, None, dict[int, Status]]:
        """Those that are running, or do not answer soon, are left out."""
        question = next(_counter)
        answers = _answers[question] = {}
        try:
            for process, inquiry in inquiries.items():
                self.channel.send([process], "inquiry", question, self.precedence(), inquiry)
            deadline = time.monotonic() + _ANSWER_TIME
            while len(answers) < len(inquiries) and time.monotonic() < deadline:
                yield
        finally:
            del _answers[question]
        return {process: status for process, status in list(answers.items()) if status}

    def _pass_verdict(self, stuck: Mapping[int, Status]) -> None:
        """The waits whose deadlines come first are ended. What follows might free the others."""
        remaining = {
            (process, wait.serial): min(row.remaining, _DISTANT)
            for process, status in stuck.items()
            for wait, row in zip(status.waits, status.rows, strict=True)
        }
        soon = min(remaining.values()) + _SAME_DEADLINE
        ended = sorted(wait for wait, seconds in remaining.items() if seconds <= soon)
        report, news = _report(stuck), list[_News]()
        for need, absentees in wait_graph.hopeless_collectives(stuck).items():
            unasked = set(need.processes) - stuck.keys()
            news.append((unasked, "hopeless", (need.key, need.number), absentees, soon))
        for process, serial in ended:
            absent, duplicate = wait_graph.awaited(stuck, process), (process, serial) != ended[0]
            news.append(([process], "deadlock", serial, absent, duplicate))
        process, serial = ended[0]
        self.channel.send([process], "proved", serial, report, news)

    def _warn(self, suspects: Mapping[int, Status]) -> None:
        lowest = _lowest_waiting(suspects, self.channel.rank)
        patient = time.monotonic() - self._since < SUSPECT_AFTER
        is_standstill = len(suspects) == self.channel.size and preloaded.is_watching()
        if not (self._warned or patient or is_standstill) and lowest == self.channel.rank:
            self._warned = True
            active = [process for process, status in suspects.items() if status.rest is None]
            why = "a transfer may be under way"
            if active:
                why = f"another thread, or a timer, may yet act on {rank_sets.spell(active)}"
            reports.say(
                f"mpicoll: this may be a deadlock, but {why}, so the job goes on: "
                f"{_report(suspects)}"
            )


def describe(channel: Channel, call: str, name: str | None) -> Published:
    """What the calling thread is doing. ``name`` is that of the call, which ``call`` spells out."""
    sends = channel.sent_at().items() if channel.is_world else ()
    return Published(
        call,
        locations.of_thread(threading.get_ident()),
        sent_at=[(receiver, tag, line) for (_, receiver, tag), line in sends],
        last_calls=history.last_calls(name_of, name),
    )


def note_poll(group: Group, call: str, name: str) -> None:
    """The calling thread has looked for something in vain, and may do anything next."""

    def polling() -> Published:
        is_listed = group.counted and group.channel.is_world
        unmatched = [each[1:] for each in group.list_unmatched()] if is_listed else []
        return describe(group.channel, call, name)._replace(unmatched=unmatched)

    preloaded.publish(None, False, polling)


def note_end(how: str) -> None:
    """This process has made its last call. Those that were waiting for it search again."""
    global _ended
    _ended = how
    for channel in channels:
        with channel.lock:
            channel.send(channel.inquirers, "ended")


def note_lingering(status: int) -> None:
    """Follows each look at whether the others have ended too."""

    def ended() -> Published:
        widest = max(channels, key=lambda channel: channel.size)
        return describe(widest, _ended or "", None)._replace(place="", ended=True, status=status)

    preloaded.publish(_ended, True, ended)


def _lowest_waiting(statuses: Mapping[int, Status], default: int) -> int:
    return min((process for process, status in statuses.items() if status.waits), default=default)


def _report(stuck: Mapping[int, Status]) -> str:
    waiting = sorted(process for process, status in stuck.items() if status.waits)
    title = reports.who_waits(waiting, stuck.keys() - waiting)
    sent_at = {process: status.sent_at for process, status in stuck.items()}
    rows = []
    for process, status in sorted(stuck.items()):
        note = reports.unmatched_at(process, status.unmatched, sent_at)
        rows += [(process, (row.call, row.place, note)) for row in status.rows]
        if status.ended:
            rows.append((process, (status.ended, "", note)))
    calls = history.table({process: status.calls for process, status in stuck.items()})
    return f"{title}\n{rank_sets.table(rows)}{calls}"


def _status(channel: Channel, inquiry: Inquiry | None) -> Status | None:
    waits = [wait for wait in list(_waits.values()) if wait.channel is channel]
    if not (waits or _ended):
        return None
    tasks = [wait.task for wait in waits] + [threading.get_native_id()] * bool(_ended)
    status = Status(
        tuple(wait.blocked for wait in waits),
        _ended,
        threads.at_rest(tasks),
        tuple(wait.looks for wait in waits),
        {key: group.counts()[0] for key, group in channel.groups.items()} | channel.arrivals,
        frozenset().union(*(wait.sending for wait in waits)),
        {collective: each for wait in waits for collective, each in wait.holdups.items()},
    )
    if inquiry is None:
        return status

    channel.send(inquiry.flush, "flush", status.serials())
    known = {key: channel.groups.get(key) or channel.left.get(key) for key, _ in inquiry.packets}
    unmatched = [
        (key, sender, tag)
        for key, sender, tag in inquiry.unmatched
        if (group := channel.groups.get(key)) and group.holds(group.members.index(sender), tag)
    ]
    for key in {need.key for need in status.needs()} & channel.groups.keys():
        unmatched += channel.groups[key].list_unmatched()
    now = clock.now()
    return status._replace(
        flushed=dict(channel.flushed),
        packets={(k, p): each.packets(p) for k, p in inquiry.packets if (each := known[k])},
        unmatched=unmatched,
        rows=[Row(w.call, locations.of_thread(w.thread), w.deadline - now) for w in waits],
        calls=history.last_calls(name_of, waits[-1].name if waits else None),
        sent_at=channel.sent_at(),
    )


@handler
def _on_inquiry(
    channel: Channel, sender: int, question: int, precedence: Precedence, inquiry: Inquiry | None
) -> None:
    channel.inquirers.add(sender)
    for wait in list(_waits.values()) if sender != channel.rank else ():
        if wait.channel is channel:
            wait.give_way(precedence)
    channel.send([sender], "status", question, _status(channel, inquiry))


@handler
def _on_status(channel: Channel, sender: int, question: int, status: Status | None) -> None:
    _answers.get(question, {})[sender] = status


@handler
def _on_flush(channel: Channel, sender: int, serials: tuple[int, ...]) -> None:
    channel.flushed[sender] = serials


@handler
def _on_suspected(channel: Channel, sender: int) -> None:
    for wait in list(_waits.values()):
        if wait.channel is channel:
            wait.take_over()


@handler
def _on_proved(channel: Channel, sender: int, serial: int, report: str, news: list[_News]) -> None:
    """Two searches may prove one deadlock, so its first wait is the one to announce it."""
    for wait in list(_waits.values()):
        if wait.serial == serial and not wait.has_announced:
            wait.has_announced = True
            if reports.is_captured():  # A test runner shows the error only if the job goes on.
                reports.say(f"mpicoll.DeadlockError: {report}")
            for processes, kind, *details in news:
                channel.send(processes, kind, report, *details)


@handler
def _on_hopeless(
    channel: Channel,
    sender: int,
    report: str,
    collective: Collective,
    absent: Collection[int],
    soon: float,
) -> None:
    """The verdict, for those in a collective whom the proof did not need."""
    for wait in list(_waits.values()):
        awaited = wait.blocked.collectives()
        held = awaited == {collective} if wait.blocked.either else collective in awaited
        if held and not wait.verdict and min(wait.deadline - clock.now(), _DISTANT) <= soon:
            wait.verdict = report, absent, True


@handler
def _on_ended(channel: Channel, sender: int) -> None:
    for wait in list(_waits.values()):
        wait.due = min(wait.due, time.monotonic() + SEARCH_AFTER)


@handler
def _on_deadlock(
    channel: Channel,
    sender: int,
    report: str,
    serial: int,
    absent: Collection[int],
    duplicate: bool,
) -> None:
    for wait in list(_waits.values()):
        if wait.serial == serial:
            wait.verdict = report, absent, duplicate
