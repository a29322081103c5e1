"""The last calls of this process, and of all ranks in a report."""

import os
from collections.abc import Callable, Mapping

from mpicoll._base import locations, rank_sets
from mpicoll._core import engine

ANYONE, NOBODY = -1, -2  # As a peer. The first also as a tag.
_CALLS_SHOWN, _GROUPS_SHOWN = 6, 10


def spell_call(name: str, dest: int, source: int, tag: int, comm: str) -> str:
    """``recv(source=1, tag=0) on split(0)#2``. The world, whose name is empty, goes unsaid."""
    given = [(n, peer) for n, peer in (("dest", dest), ("source", source)) if peer != NOBODY]
    words = [f"{n}={'ANY' if v == ANYONE else v}" for n, v in (*given, ("tag", tag))]
    return (f"{name}({', '.join(words)})" if given else name) + (comm and f" on {comm}")


def last_calls(name_of: Callable[[int], str], before: str | None) -> str:
    """Oldest first. ``before`` names the call that a report is about, which is left out."""
    calls: list[tuple[str, int]] = []
    current = None
    for name, key, dest, source, tag, place, times, through in engine.history():
        public = through and locations.public_name(through)
        peers = (NOBODY, NOBODY) if public else (dest, source)
        call = f"{spell_call(public or name, *peers, tag, name_of(key))} at {_line(place)}"
        if not (public and calls and calls[-1][0] == call):  # That is many of a communicator's.
            calls.append((call, 1 if public else times))
        current = name
    if calls and current == before:
        call, times = calls.pop()
        calls += [(call, times - 1)] * (times > 1)
    return "; ".join(counted(*each) for each in calls[-_CALLS_SHOWN:])


def counted(call: str, times: int) -> str:
    return call + f" ({times:,} times)" * (times > 1)


def sends() -> dict[tuple[int, int, int], str]:
    """The lines of the latest sends, by communicator, destination and tag."""
    return {
        (key, dest, tag): _line(place)
        for _, key, dest, _, tag, place, *_ in engine.history()
        if dest >= 0
    }


def table(calls: Mapping[int, str]) -> str:
    """A line for each set of ranks with the same last calls, each after a line break."""
    groups = rank_sets.group((rank, text) for rank, text in sorted(calls.items()) if text)
    # The odd ones out say most.
    shown = sorted(
        sorted(groups, key=lambda text: len(groups[text]))[:_GROUPS_SHOWN], key=groups.__getitem__
    )
    return "".join(f"\nLast calls of {rank_sets.spell(groups[text])}: {text}" for text in shown)


def _line(place: tuple[str, int, str]) -> str:
    return f"{os.path.basename(place[0])}:{place[1]}"
