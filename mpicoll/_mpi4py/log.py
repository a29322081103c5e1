"""Finds where ranks parted, in the logs of their latest collectives.

Ranks compare logs when a call that went on without an agreement has turned out not to match, and
when the program has failed in a way that a skipped collective could explain.
"""

import itertools
import os
import sys
import time
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import CodeType
from typing import NamedTuple

from mpicoll._base import locations, rank_sets
from mpicoll._core import entries
from mpicoll._diagnosis import reports
from mpicoll._diagnosis.channel import Channel, Group, handler
from mpicoll._launch import hooks
from mpicoll._mpi4py import datatypes
from mpicoll.errors import MismatchError, _summary

_ANSWER_TIME, _HURRIED_ANSWER_TIME = 1.5, 0.5  # Seconds.
_MOST_ASKED, _LINES_COMPARED, _CLOSED_KEPT = 16, 256, 256
_OPS = list(datatypes.OPS)
_WENT_ON = (
    "Every rank has to make the same collective calls, in the same order. A rank need not wait in "
    "a repeat of a short call, so some have gone on since."
)


class Call(NamedTuple):
    number: int
    kind: int  # Equal on all ranks, for a call that may go on without an agreement.
    agreement: int  # The engine's number for it, or 0 if it had none.
    unagreed: int  # A digest of the calls since the agreement before.
    shown: str
    place: locations.Place

    def line(self) -> tuple[str, int]:
        return os.path.basename(self.place.file), self.place.line


def calls(
    name: int, first: int = 0, last: int = sys.maxsize, most: int = sys.maxsize
) -> list[Call]:
    """This rank's on one communicator, as far as they are remembered."""
    return [
        Call._make((*fields[:4], _show(*fields[4:9]), _place(*fields[9:])))
        for fields in entries.log(name, most)
        if first <= fields[0] <= last
    ]


def unagreed(log: Sequence[Call]) -> list[Call]:
    """The last call, and those just before it that had no agreement."""
    earlier = itertools.takewhile(lambda call: not call.agreement, reversed(log[:-1]))
    return [*reversed(list(earlier)), *log[-1:]]


def first_difference(logs: Iterable[Mapping[int, int]]) -> int:
    """The number of a collective, from each rank's kinds of call by their numbers."""
    logs = [each for each in logs if each]
    common = range(max(map(min, logs)), min(map(max, logs)) + 1)
    return next((n for n in common if len({each.get(n) for each in logs}) > 1), common.stop)


def mismatch(
    group_name: str, number: int, term: str, made: Mapping[int, Call | str]
) -> MismatchError:
    """``made`` has what each rank called, or what is known in its place."""
    where = group_name and f" on {group_name}"
    return MismatchError(
        f"ranks disagree in collective {number}{where}: {term}\n{_table(made)}\n{_WENT_ON}"
    )


class Question:
    """Asks ranks for a stretch of their logs. The answers come in as the channel is served."""

    def __init__(self, group: Group, name: int, ranks: Collection[int], first: int, last: int):
        self.answers: dict[int, list[Call]] = {}
        self._group, self._count = group, len(ranks)
        _questions[serial := next(_serials)] = self
        for rank in ranks:
            group.tell([rank], "log_wanted", serial, rank, name, first, last)

    def wait(self, seconds: float = _ANSWER_TIME) -> dict[int, list[Call]]:
        deadline = time.monotonic() + seconds
        while len(self.answers) < self._count and time.monotonic() < deadline:
            self._group.channel.serve()
            time.sleep(0.002)
        return dict(self.answers)


_questions: weakref.WeakValueDictionary[int, Question] = weakref.WeakValueDictionary()
_serials = itertools.count()


@handler
def _on_log_wanted(
    channel: Channel, sender: int, serial: int, rank: int, name: int, first: int, last: int
) -> None:
    channel.send([sender], "log", serial, rank, calls(name, first, last))


@handler
def _on_log(channel: Channel, sender: int, serial: int, rank: int, log: list[Call]) -> None:
    if question := _questions.get(serial):
        question.answers[rank] = log


def note_on_lines(group: Group, name: int) -> str:
    """For a rank that has failed: a collective that it made from another line than its peers."""
    own = calls(name, most=_LINES_COMPARED)
    ranks = {*range(0, group.size, -(-group.size // _MOST_ASKED)), group.size - 1} - {group.rank}
    if not (own and ranks):
        return ""
    question = Question(group, name, ranks, own[0].number, own[-1].number + _LINES_COMPARED)
    logs = {group.rank: own, **question.wait(_HURRIED_ANSWER_TIME)}
    by_number = {rank: {call.number: call for call in log} for rank, log in logs.items()}
    used = {rank: {call.line() for call in log} for rank, log in logs.items()}
    made: dict[int, Call] = {}
    number = 0
    for call in own:
        found = {rank: log[call.number] for rank, log in by_number.items() if call.number in log}
        lines = {each.line() for each in found.values()}
        if len(lines) > 1:
            made, number = found, call.number
            # The two branches of an `if` may differ for ever. A rank that uses both has slipped.
            if any(len(lines & used[rank]) > 1 for rank in found):
                break
    where = group.name and f" on {group.name}"
    title = f"mpicoll: the ranks' lines differed in collective {number}{where}, a possible cause"
    return f"{title}\n{_table(made)}\n" if made else ""


# No agreement follows a communicator's last calls. So a rank that closes it after calls that had
# none sends them to the next rank, which compares them with its own once it has closed it too.


class _Closing(NamedTuple):
    rank: int
    group_name: str
    log: list[Call]


_closed: OrderedDict[int, int] = OrderedDict()  # This process's rank, by communicator.
_early: dict[int, _Closing] = {}


def close(group: Group, name: int, is_ahead: bool) -> None:
    with group.channel.lock:
        if is_ahead:
            closing = _Closing(group.rank, group.name, unagreed(calls(name)))
            group.tell([(group.rank + 1) % group.size], "closing", name, closing)
        _closed[name] = group.rank
        if len(_closed) > _CLOSED_KEPT:
            _closed.popitem(last=False)
        if name in _early:
            _compare_last(name, _early.pop(name))


@handler
def _on_closing(channel: Channel, sender: int, name: int, closing: _Closing) -> None:
    if name in _closed:
        return _compare_last(name, closing)
    _early[name] = closing
    if len(_early) > _CLOSED_KEPT:
        del _early[next(iter(_early))]


def _compare_last(name: int, theirs: _Closing) -> None:
    logs = {_closed[name]: unagreed(calls(name)), theirs.rank: theirs.log}
    if not all(logs.values()) or len({(g[-1].number, g[-1].unagreed) for g in logs.values()}) == 1:
        return
    number = first_difference({call.number: call.kind for call in log} for log in logs.values())
    made = {
        rank: next((call for call in log if call.number == number), "made no more")
        for rank, log in logs.items()
    }
    # The calls have returned, so there is none to raise it in.
    reports.say(f"mpicoll.{_summary(mismatch(theirs.group_name, number, 'call', made))}")
    hooks.fail()


def _table(made: Mapping[int, Call | str]) -> str:
    return rank_sets.table(
        (rank, (call, "") if isinstance(call, str) else (call.shown, str(call.place)))
        for rank, call in sorted(made.items())
    )


def _show(name: str, root: int, op: int, nbytes: int, element: int) -> str:
    words = [datatypes.spell(nbytes, element)] * bool(nbytes)
    words += [f"op=MPI.{_OPS[op]}"] * (op >= 0) + [f"root={root}"] * (root >= 0)
    return f"{name}({', '.join(words)})"


def _place(code: CodeType | None, line: int) -> locations.Place:
    file, function = (code.co_filename, code.co_name) if code else ("<unknown>", "?")
    return locations.Place(file, line, function)
