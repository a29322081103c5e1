"""Writes reports where they are seen: on the stderr that the process was started with."""

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping

from mpicoll._base import rank_sets
from mpicoll._diagnosis import preloaded

_UNMATCHED_SHOWN = 3

_stderr = preloaded.stderr()


def keep_stderr() -> None:
    """For a test runner that is about to capture it."""
    global _stderr
    if _stderr is None:
        with contextlib.suppress(OSError):
            _stderr = os.dup(2)


def is_captured() -> bool:
    with contextlib.suppress(OSError):
        return _stderr is not None and not os.path.sameopenfile(_stderr, 2)
    return False


def say(text: str) -> None:
    """In one write, so that other ranks' output cannot cut into it."""
    # A progress bar leaves its line open.
    with contextlib.suppress(OSError):
        os.write(_stderr or 2, f"\n{text}\n".encode(errors="backslashreplace"))


def who_waits(waiting: Collection[int], gone: Collection[int]) -> str:
    """The first line of a deadlock's report."""
    pair = len(waiting) == 2
    who = "ranks {} and {}".format(*sorted(waiting)) if pair else rank_sets.spell(waiting)
    verb = "waits" if len(waiting) == 1 else "wait"
    if gone:
        have = "has" if len(gone) == 1 else "have"
        return f"{who} {verb} for {rank_sets.spell(gone)}, which {have} ended"
    return f"{who} {verb} for {'itself' if len(waiting) == 1 else 'each other'}"


def unmatched(messages: Iterable[tuple[int, int, str | None]]) -> str:
    """``unmatched: tag 3 from rank 1, sent at farm.py:18``, from senders, tags and lines."""
    notes = [
        f"tag {tag} from rank {sender}" + (f", sent at {line}" if line else "")
        for sender, tag, line in dict.fromkeys(messages)
    ]
    shown = notes[:_UNMATCHED_SHOWN] + ["..."] * (len(notes) > _UNMATCHED_SHOWN)
    return f"unmatched: {'; '.join(shown)}" if notes else ""


def unmatched_at(
    process: int,
    messages: Iterable[tuple[int, int, int]],
    sent_at: Mapping[int, Mapping[tuple[int, int, int], str]],
) -> str:
    """The same from communicators, senders and tags, and the senders' ``Channel.sent_at``."""
    return unmatched(
        (sender, tag, sent_at.get(sender, {}).get((key, process, tag)))
        for key, sender, tag in messages
    )
