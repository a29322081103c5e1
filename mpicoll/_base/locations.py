"""Where in the user's program a thread is."""

import contextlib
import os
import sys
import sysconfig
from types import FrameType
from typing import NamedTuple

OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen")


class Place(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line} in {self.function}"


def caller() -> Place:
    """The line that called into mpicoll."""
    return _place(_outside(sys._getframe(1), OURS))


def of_thread(thread: int) -> str:
    """The innermost line of a thread, and the program's own line if that is in a library."""
    frame = sys._current_frames().get(thread)
    if frame is None:
        return "its thread has ended"
    inner = _outside(frame, OURS)
    own = _outside(inner, OURS + _LIBRARIES)
    if own is inner or own.f_code.co_filename.startswith(OURS + _LIBRARIES):
        return str(_place(inner))
    return f"{_place(own)}, inside {_place(inner)}"


def _outside(frame: FrameType, prefixes: tuple[str, ...]) -> FrameType:
    while frame.f_back is not None and frame.f_code.co_filename.startswith(prefixes):
        frame = frame.f_back
    return frame


def _place(frame: FrameType) -> Place:
    return Place(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
