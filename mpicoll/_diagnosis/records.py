"""What each rank's monitor tells the judge: see ``csrc/watch/record.cpp``.

Ranks are those of ``MPI_COMM_WORLD``, but for the peers of a ``Transfer`` and of a ``Comm``.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self

from mpicoll._base.locations import Place

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[\da-f]{2}|u[\da-f]{4}|U000[\da-f]{5})")


class Published(NamedTuple):
    """A wait in one of mpicoll's own calls, or the end of the program."""

    call: str
    place: str = ""
    ended: bool = False
    status: int = 0  # With which the program has ended.
    only_peers_can_end: bool = False
    remaining: float = float("inf")  # Seconds until its deadline.
    senders: Sequence[int] = ()  # Whose messages it awaits.
    unmatched: Sequence[tuple[int, int]] = ()  # By sender and tag.
    sent_at: Sequence[tuple[int, int, str]] = ()  # The receivers, tags and lines of its last sends.
    last_calls: str = ""


class Transfer(NamedTuple):
    call: str  # Empty for a request of which nothing is known.
    kind: Literal["send", "receive", "collective", "neighborhood", "other"]
    comm: int
    number: int  # Of a collective.
    peer: int
    tag: int
    items: int


class Comm(NamedTuple):
    name: int  # The same on all its ranks.
    label: str
    rank: int
    size: int
    inter: bool
    issued: int  # Collectives begun.
    history: Sequence[str]  # The latest of those, from the last backwards.
    unmatched: Sequence[tuple[int, int]]  # By sender and tag.
    erred: bool = False  # One of its collectives has failed, so `issued` may be off.
    set_up: int = 0  # The first so many were mpicoll's own.

    def collective(self, number: int) -> str | None:
        """Which call that was, if it is remembered."""
        back = self.issued - number
        return self.history[back] if 0 <= back < len(self.history) else None


class Thread(NamedTuple):
    task: int
    name: str
    main: bool
    call: str  # Of MPI's, in which it waits or with which it polls.
    transfers: Sequence[Transfer]
    published: Published | None
    polling: bool
    polls: int
    parked: bool  # Only another thread of its process can wake it.
    switches: int
    stack: Sequence[Place]  # From the innermost frame.

    @property
    def has_ended(self) -> bool:
        return self.call == "MPI_Finalize" or bool(self.published and self.published.ended)

    @property
    def waits(self) -> bool:
        return bool(self.call or self.published or self.polling)


class Record(NamedTuple):
    question: int
    rank: int
    epoch: int  # It changes whenever the process moves.
    still_ms: int
    alarm_ms: int  # Until SIGALRM, or 0.
    markers: int  # That it has sent and that have not arrived.
    threads: Sequence[Thread]
    pending: Sequence[Transfer]  # The requests that have not been completed.
    comms: Mapping[int, Comm]

    @classmethod
    def read(cls, line: bytes) -> Self:
        given = json.loads(line.decode(errors="replace"))
        for thread in given["threads"]:
            thread["transfers"] = list(map(Transfer._make, thread["transfers"]))
            thread["published"] = thread["published"] and Published(*thread["published"])
            frames = _FRAME.findall(thread["stack"])
            thread["stack"] = [Place(_unescaped(f), int(n), _unescaped(c)) for f, n, c in frames]
        given["threads"] = [Thread(**each) for each in given["threads"]]
        given["pending"] = list(map(Transfer._make, given["pending"]))
        given["comms"] = {each["name"]: Comm(**each) for each in given["comms"]}
        return cls(**given)

    def waiting(self) -> list[Thread]:
        return [thread for thread in self.threads if thread.waits]


def _unescaped(text: str) -> str:
    """Python's fault handler writes only ASCII."""
    return _ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), text)
