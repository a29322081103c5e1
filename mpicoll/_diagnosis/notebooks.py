"""Keeps the ranks of a notebook in step when a cell fails on only some of them.

An exception ends no process there, and the failed rank's next cell would pair with the calls that
the others are still making in this one. So that rank starts one more collective, ``failed_cell``.
Ranks that meet it from within that cell raise, and it comes again. Ranks that meet it from any
other cell have not missed anything, and make their call again. Messages carry their cell, and the
executor keeps those of a failed one away from any other.

Nothing waits for a peer here, because a cell may run on some ranks only. A cell is known by its
text, and by how often this rank has run that text.
"""

import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpicoll._base import collective_errors
from mpicoll._diagnosis.channel import Channel, Group, channels, handler
from mpicoll._schedule.dtypes import digest
from mpicoll.errors import PeerError, _summary

_OnChange = Callable[[int, Sequence[int]], None]  # Takes the running cell, and the failed ones.
_REMEMBERED = 64  # Cells. A rank may be so many ahead of another.


class Failure(NamedTuple):
    cell: int
    error: str
    before: tuple[int, ...]  # The latest cells that had ended on its rank.


class _Cells:
    """Follows the cells of an IPython shell."""

    def __init__(self, on_change: _OnChange, on_failure: Callable[[Failure], None]) -> None:
        self._on_change, self._on_failure = on_change, on_failure
        self._runs: Counter[int] = Counter()
        self._running = [(digest("the cell that has called init"), None)]  # A magic may nest them.
        self._ended: deque[int] = deque(maxlen=_REMEMBERED)
        self._failures: deque[Failure] = deque(maxlen=_REMEMBERED)

    def begin(self, info: Any) -> None:
        text = digest(info.raw_cell)
        self._runs[text] += 1
        self._running.append((digest((text, self._runs[text])), info))
        self.tell_executor()

    def end(self, result: Any) -> None:
        # An empty cell ends without having begun.
        if not self._running or self._running[-1][1] not in (None, getattr(result, "info", None)):
            return
        cell, _ = self._running.pop()
        if result is not None and not result.success:
            error = result.error_before_exec or result.error_in_exec
            self._failures.append(failure := Failure(cell, _summary(error), tuple(self._ended)))
            self._on_failure(failure)
            for channel in channels:
                channel.announce("failed_cells", {f.cell: f.error for f in self._failures})
        self._ended.append(cell)
        self.tell_executor()

    def tell_executor(self) -> None:
        running = self._running[-1][0] if self._running else 0
        self._on_change(running, [failure.cell for failure in self._failures])


_cells: _Cells | None = None
_failed: dict[tuple[Channel, int], dict[int, str]] = {}  # By process, the errors of its cells.


def follow(on_change: _OnChange, on_failure: Callable[[Failure], None]) -> None:
    """Does nothing outside IPython. It follows each ``init``."""
    global _cells
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return
    if _cells is None:
        _cells = _Cells(on_change, on_failure)
        shell.events.register("pre_run_cell", _cells.begin)
        shell.events.register("post_run_cell", _cells.end)
    _cells.tell_executor()


def is_following() -> bool:
    return _cells is not None


def settle(call: str, rank: int, calls: Sequence[tuple[int, Failure | None]]) -> bool:
    """Whether this rank makes its call again, after some ranks have come with a failure.

    ``calls`` has each rank's cell or failure. A call from within a failed cell raises.
    """
    cell, own = calls[rank]
    failures = {r: failure for r, (_, failure) in enumerate(calls) if failure}
    if own is None:
        if errors := {r: each.error for r, each in failures.items() if each.cell == cell}:
            raise _peer_error(call, errors)
        return True
    if any(theirs == own.cell for theirs, failure in calls if not failure):
        return True
    # A rank that has failed in an earlier cell may yet come to this one, so it goes first.
    cells = {each.cell for each in failures.values()}
    later = {each.cell for each in failures.values() if cells.intersection(each.before)}
    return own.cell in later and later != cells


def failure_of(call: str, group: Group, peers: Sequence[int], cell: int) -> PeerError | None:
    """Why a message from or to these ranks, in this cell, will never be complete."""
    if not cell:
        return None
    known = {peer: _failed.get((group.channel, group.members[peer]), {}) for peer in peers}
    errors = {peer: cells[cell] for peer, cells in known.items() if cell in cells}
    return _peer_error(call, errors) if errors else None


def _peer_error(call: str, errors: dict[int, str]) -> PeerError:
    return collective_errors.peer_error(f"{call} cannot finish, because this cell has", errors)


@handler
def _on_failed_cells(channel: Channel, sender: int, errors: dict[int, str]) -> None:
    _failed[channel, sender] = errors
