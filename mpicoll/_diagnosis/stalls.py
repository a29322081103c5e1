"""Watches over one wait, and ends it with its cause if it cannot finish.

When a deadline passes, one rank calls the roll: it asks every rank where it is, writes the report,
and sends it to the others that wait. Higher ranks hold back a little before they call the roll, and
give way to any lower rank that calls it at the same time, so there is one report however many wait.
"""

import math
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpicoll._base import clock, collective_errors, locations, rank_sets
from mpicoll._core import engine
from mpicoll._diagnosis import choices, deadlocks, history, notebooks, reports
from mpicoll._diagnosis.channel import (
    Answer,
    Cause,
    Group,
    row_of,
    survey_if_asked,
    threaded,
    waiting_in,
)
from mpicoll._diagnosis.wait_graph import Holdup, Kind, Need
from mpicoll.errors import CommTimeout, PeerError, _summary

WARN_AFTER = 120.0

# Seconds.
_QUIET = 0.05  # A wait shorter than this sends nothing.
_PERIOD = 0.01  # Between looks at what the channel has heard.
# For what a peer sent before it left: once all its packets have come, and otherwise.
_SETTLING, _IN_FLIGHT = 0.1, 1.5
_ANNOUNCE_AFTER = 0.5
_STAGGER = 0.05  # For each doubling of the rank.
_VERDICT_TIME = 6.0


class Waiting(NamedTuple):
    peers: Sequence[int]  # Without which the call may not finish.
    either: bool  # Any one of them will do.
    moves: int  # Grows whenever data has moved.
    arrived: bool = False  # They have made the call, and leave it undone only if they fail.


class Watcher:
    """Looks at a call that is taking long, or at the earlier one that holds it up."""

    def __init__(self, group: Group, local: Sequence[int], title: str | None = None) -> None:
        """``local`` are the ranks that share memory with this one. ``title`` names the call."""
        self._group, self._local, self._title = group, local, title
        self._watched: tuple[str, int, bool] | None = None
        self._moves = 0
        self._choice: choices.Choice | None = None

    def check(self, call: engine.Call, timed: bool, awaited: Sequence[int]) -> None:
        """Raises if the call cannot finish. ``awaited`` are the peers of a callback."""
        name, number, peers, either, moves = call.holdup()
        if self._watched != (name, number, timed):
            self._shown = locations.public_call() or (number < 0 and self._title) or name
            error = call.arguments.get("error")
            timeout, raised = call.timeout if timed else math.inf, error and _summary(error)
            self._watch = Watch(
                self._group, self._shown, None if number < 0 else number, timeout, raised
            )
            self._watched = name, number, timed
        elif moves != self._moves:
            self._watch.began = clock.now()
        self._moves, waiting_in[threading.get_ident()] = moves, self._shown
        self._look_for_deadlock(call, name, number, peers)
        self._watch.check(Waiting(peers or awaited, either, moves, number < 0 and not peers))
        if number < 0 and (error := notebooks.failure_of(name, self._group, peers, call.cell)):
            call.give_up(error)

    def pause(self) -> None:
        waiting_in.pop(threading.get_ident(), None)
        if self._choice:
            choices.leave(self._choice)

    def _look_for_deadlock(
        self, call: engine.Call, name: str, number: int, peers: Sequence[int]
    ) -> None:
        group, (everyone, source, dest, tag, neighbors) = self._group, call.needs()
        spelled = history.spell_call(self._shown, dest, source, tag, group.name)
        self._watch.spelled, self._choice = spelled, choices.current()
        if self._choice is None:
            return deadlocks.note_poll(group, spelled, name)
        need = holdup = None
        if everyone:
            need = Need(Kind.ARRIVAL, group.key, group.processes, number)
            holdup = self._holdup(peers)
        elif neighbors:
            silent = tuple(group.members[rank] for rank in neighbors)
            need = Need(Kind.EXCHANGE, group.key, silent, tag, counted=True)
        elif dest >= 0:
            need = Need(Kind.RECEIPT, group.key, (group.members[dest],), tag, counted=True)
        elif source != history.NOBODY:
            ranks = range(group.size) if source == history.ANYONE else [source]
            senders = [group.members[r] for r in ranks if not _has_left_for_good(group, r)]
            if set(senders) - {group.channel.rank} or len(senders) == len(ranks):
                need = Need(Kind.MESSAGE, group.key, tuple(senders), tag, counted=True)
        progress = self._moves, self._watch.deadline
        awaited = choices.Awaited(group, self._local[0], need, name, spelled, *progress, holdup)
        self._choice.offer(self, awaited)

    def _holdup(self, peers: Sequence[int]) -> Holdup:
        arrived = self._local if peers and set(peers).isdisjoint(self._local) else ()
        process = self._group.members.__getitem__
        return Holdup(list(map(process, peers)), list(map(process, arrived)))


def _has_left_for_good(group: Group, rank: int) -> bool:
    """Whether it has left, and all that it sent has come."""
    left = group.departures.get(rank)
    return left is not None and group.packets(group.members[rank])[1] >= left.packets


class Watch:
    """The deadline runs from ``began``, which moves on whenever data has. Both are on ``clock``."""

    def __init__(
        self, group: Group, call: str, number: int | None, timeout: float, raised: str | None
    ) -> None:
        """``number`` is that of a collective. ``raised`` is the error that ends a guard."""
        self._group, self._call, self._number, self._raised = group, call, number, raised
        self._title = call if number is None else f"{call} (collective {number})"
        self._title += group.name and f" on {group.name}"
        self._closing = "The communicator is now closed. " * (group.counted or number is not None)
        self._timeout, self.spelled = timeout, call  # The call with its peers and tag.
        self._stagger = 0 if number is None else _STAGGER * math.log2(1 + group.rank)
        self._warned = False
        self._hopeless_since: tuple[tuple[int, bool], float] | None = None
        self.began, self._next = clock.now(), time.monotonic() + min(_QUIET, timeout)

    @property
    def deadline(self) -> float:
        return self.began + self._timeout

    def check(self, waiting: Waiting) -> None:
        """Raises ``PeerError`` or ``CommTimeout`` if the wait has to end."""
        if (now := time.monotonic()) < self._next:
            return
        self._next = now + _PERIOD
        group, waited = self._group, clock.now() - self.began
        group.watch(waiting.peers)
        group.channel.serve()
        if not threaded():
            survey_if_asked()
        if self._raised and self._number is not None and waited > _ANNOUNCE_AFTER:
            group.channel.announce("raised", group.key, self._number, self._raised)
            self._raised = None

        if self._awaits_verdict(now):
            return
        if error := self._hopeless(waiting, now):
            raise error
        if waited > self._timeout + self._stagger:
            self._time_out(waiting)
        elif waited > WARN_AFTER + self._stagger and not self._warned:
            self._warned = True
            self._warn(waiting)

    def _awaits_verdict(self, now: float) -> bool:
        group = self._group
        if group.verdict is not None and group.verdict[0] == self._number:
            raise collective_errors.duplicate(CommTimeout(*group.verdict[1:]))
        caller, when = self._roll(fatal=True) or (group.rank, now)
        return (
            caller != group.rank and caller not in group.departures and now - when < _VERDICT_TIME
        )

    def _roll(self, fatal: bool) -> tuple[int, float] | None:
        return None if self._number is None else self._group.rolls.get((self._number, fatal))

    def _hopeless(self, waiting: Waiting, now: float) -> PeerError | None:
        group, number = self._group, self._number
        needed = math.inf if number is None else number
        left = group.departures
        gone = [peer for peer in waiting.peers if peer in left and left[peer].completed < needed]
        # A wildcard may yet hear from another rank, and MPI's messages outlast their communicator.
        outlasts = number is None and not group.counted
        if outlasts or (waiting.either and len(gone) < len(waiting.peers)):
            gone = [peer for peer in gone if left[peer].cause.crashed]
        if waiting.arrived:
            gone = [peer for peer in gone if left[peer].cause.crashed or left[peer].cause.reported]
        absent = () if waiting.arrived else waiting.peers
        cause = left[gone[0]].cause if gone else self._raised_in_guard(absent)
        if cause is None:
            return None
        if number is None or not gone:
            # Only collectives are counted. Otherwise, what this rank needs may yet be on its way.
            arrived = group.counted and all(_has_left_for_good(group, r) for r in gone)
            if self._hopeless_since is None or self._hopeless_since[0] != (waiting.moves, arrived):
                self._hopeless_since = (waiting.moves, arrived), now
            if now - self._hopeless_since[1] < (_SETTLING if gone and arrived else _IN_FLIGHT):
                return None
        # A rank that has failed may be in no state to answer, and its error says enough.
        answers = {} if cause.reported else group.ask({group.rank, cause.rank})
        error = PeerError(
            f"{self._title} cannot finish on rank {group.rank}: rank {cause.rank} {cause.text}"
            f"{self._unmatched(answers)}\n{self._closing}Every rank has to make the calls that its "
            f"peers wait for before it leaves.{_last_calls(answers)}"
        )
        group.cause = cause
        reported = cause.reported or (number is not None and group.rank != (cause.rank == 0))
        return collective_errors.duplicate(error, reported)

    def _raised_in_guard(self, peers: Sequence[int]) -> Cause | None:
        """A peer that waits at the end of a guard, which this rank has not reached."""
        group = self._group
        for process, (key, number, text) in list(group.channel.raised.items()):
            guarded = group.channel.groups.get(key)
            if guarded is None or guarded.counts()[1] >= number:
                continue
            if guarded is group and self._number is not None:
                continue  # This collective will meet the end of the guard.
            for peer in peers:
                if group.members[peer] == process:
                    return Cause(peer, f"raised inside guard(): {text}", True)
        return None

    def _time_out(self, waiting: Waiting) -> None:
        group = self._group
        absence, table, calls, missing, present = self._call_roll(waiting, fatal=True)
        limit = "comm.timeout" if group.counted else "--timeout"
        if self._awaits_verdict(time.monotonic()):
            return
        report = (
            f"{self._title} timed out after {self._timeout:g} s: {absence}\n{table}\n"
            f"{self._closing}If those ranks are only slow, raise {limit}.{calls}"
        )
        if self._number is not None:
            group.tell(present, "verdict", group.key, self._number, report, missing)
        raise CommTimeout(report, missing)

    def _warn(self, waiting: Waiting) -> None:
        if self._roll(fatal=False):
            return
        absence, table, calls, missing, _ = self._call_roll(waiting, fatal=False)
        if missing and (self._roll(fatal=False) or (self._group.rank,))[0] == self._group.rank:
            end = "for ever" if math.isinf(self._timeout) else f"until {self._timeout:g} s"
            reports.say(
                f"mpicoll: {self._title} has waited {WARN_AFTER:g} s, and will go on {end}: "
                f"{absence}\n{table}{calls}"
            )

    def _unmatched(self, answers: Mapping[int, Answer]) -> str:
        """A line on the messages that have come instead of the one that a receive waits for."""
        group = self._group
        if self._number is not None:
            return ""
        sent_at = {group.members[rank]: answer.sent_at for rank, answer in answers.items()}
        notes = reports.unmatched_at(group.channel.rank, group.list_unmatched(), sent_at)
        place = locations.of_thread(threading.get_ident())
        return notes and f"\n  {self.spelled} at {place}  {notes}"

    def _call_roll(
        self, waiting: Waiting, fatal: bool
    ) -> tuple[str, str, str, list[int], list[int]]:
        """Who is absent in words, the table, the last calls, the absent, and others that wait."""
        group, number = self._group, self._number
        ranks = sorted({group.rank, *waiting.peers}) if number is None else range(group.size)
        answers = group.ask(ranks, None if number is None else (number, fatal))
        if fatal:
            group.channel.silent |= {group.members[r] for r in ranks if r not in answers}
        present = [
            r for r, answer in answers.items() if number is not None and answer.issued >= number
        ]
        missing = sorted(set(ranks) - {group.rank, *present})
        if number is None:
            missing = missing or [group.rank]
            absence = f"{rank_sets.spell(missing)} did not make the matching call"
            if waiting.arrived:
                absence = f"the exchange with {rank_sets.spell(missing)} stalled"
        elif missing:
            absence = f"{rank_sets.spell(missing)} did not arrive"
        else:
            missing = sorted(set(waiting.peers))
            absence = f"all ranks arrived, but the exchange with {rank_sets.spell(missing)} stalled"
        order = [*missing, *sorted(set(ranks) - set(missing))]
        rows = (
            (r, row_of(answers.get(r), "has started it" if r in present else "absent"))
            for r in order
        )
        table = rank_sets.table(rows) + self._unmatched(answers)
        if len(answers) < len(ranks):
            table += "\n" + (
                "A rank cannot answer if it is dead, cut off, or in C code that holds the GIL."
                if threaded()
                else "Without MPI_THREAD_MULTIPLE, a rank answers only while it is in mpicoll."
            )
        others = [rank for rank in present if rank != group.rank]
        return absence, table, _last_calls(answers), missing, others


def _last_calls(answers: Mapping[int, Answer]) -> str:
    return history.table({rank: answer.calls for rank, answer in answers.items()})
