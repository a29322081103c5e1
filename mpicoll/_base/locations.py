"""Where in the user's program a thread is."""

import contextlib
import itertools
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen")
_COMMANDS = (sysconfig.get_path("scripts") + os.sep,)
# Of pdb and those built on it, of PuDB, and of the debugger in VS Code and PyCharm.
_PROMPTS = {"Pdb.interaction", "Debugger.interaction", "PyDB.do_wait_suspend"}
_CALLERS = 2  # So that a call made through a helper or two can be told from another.


class Place(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file.rpartition(os.sep)[2]}:{self.line} in {self.function}"


def caller(frame: FrameType | None = None) -> Place:
    """The line that called into mpicoll, in this thread or on the stack of ``frame``."""
    return _place(_outside(frame or sys._getframe(1), OURS))


def of_thread(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    if frame is None:
        return "its thread has ended"
    stack, main = [_place(each) for each, _ in traceback.walk_stack(frame)], threading.main_thread()
    if thread == main.ident or any(map(_is_the_programs, stack)):
        return spell(stack)
    return f"another thread, with the main one at {of_thread(main.ident or 0)}"


def spell(stack: Sequence[Place]) -> str:
    """The program's own line and its callers, and the innermost line if that is in a library.

    The stack starts with the innermost frame.
    """
    if not stack:
        return ""
    inner = next((place for place in stack if not place.file.startswith(OURS)), stack[-1])
    own = filter(_is_the_programs, stack)
    first, *callers = list(itertools.islice(own, 1 + _CALLERS)) or [inner]
    text = str(first) if first is inner else f"{first}, inside {inner}"
    return text + "".join(f", from {each}" for each in callers)


def public_call() -> str | None:
    """The function, such as ``io.save``, for which this thread is making a communicator's call."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda frame: frame.f_code.co_filename.startswith(OURS), frames)
    names = [public_name(frame.f_code) for frame in ours]
    return next(filter(None, reversed(names)), None)


def public_name(code: CodeType) -> str | None:
    """Of a function of ``mpicoll.io`` or ``mpicoll.params``, or of the one that it is nested in."""
    package = code.co_filename.removeprefix(OURS[0]).partition(os.sep)[0]
    name = code.co_qualname.partition(".<locals>")[0].partition("._")[0]
    exported = getattr(sys.modules.get(f"mpicoll.{package}"), "__all__", ())
    return f"{package}.{name}" if name.partition(".")[0] in exported else None


def is_at_prompt() -> bool:
    """Whether a debugger is waiting for its user, in any thread."""
    if "bdb" not in sys.modules and "pydevd" not in sys.modules:
        return False
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code.co_qualname in _PROMPTS for stack in stacks for frame, _ in stack)


def _is_the_programs(place: Place) -> bool:
    return not place.file.startswith(OURS + _LIBRARIES + _COMMANDS)


def _outside(frame: FrameType, prefixes: tuple[str, ...]) -> FrameType:
    while frame.f_back is not None and frame.f_code.co_filename.startswith(prefixes):
        frame = frame.f_back
    return frame


def _place(frame: FrameType) -> Place:
    return Place(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
