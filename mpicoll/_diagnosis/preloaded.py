"""This process's side of the library that ``mpicoll run`` preloads, ``csrc/watch``.

Without that library, nothing here has any effect.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import json
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpicoll._core import engine
from mpicoll._diagnosis.records import Published

if TYPE_CHECKING:
    from mpi4py import MPI

_process = ctypes.CDLL(None)
# Seconds. Most waits are over before they are worth describing.
_DESCRIBED_AFTER, _DESCRIBED_EVERY = 0.15, 0.5


class _Thread(threading.local):
    shown: object = None  # What its published wait was made from.
    due = 0.0


_thread = _Thread()


@functools.cache
def is_loaded() -> bool:
    return hasattr(_process, "mpicoll_watch_attach")


def is_watching() -> bool:
    return is_loaded() and bool(_function("is_watching", ctypes.c_bool)())


def is_unaware() -> bool:
    """Whether it has missed the start of MPI, which Fortran's bindings can make past it."""
    return is_loaded() and not _function("saw_start", ctypes.c_bool)()


@functools.cache
def connect(mpi: Any) -> None:
    """Tells it which calls are mpi4py's, and how to see the engine's progress."""
    if is_loaded():
        in_mpi4py = ctypes.CDLL(mpi.__file__).PyInit_MPI
        _function("connect", None, *[ctypes.c_void_p] * 3)(in_mpi4py, *engine.watch_addresses())


def ignore(comm: MPI.Comm) -> None:
    """Its messages are mpicoll's own, and so no sign that the program moves."""
    if is_loaded():
        _function("ignore", None, ctypes.c_size_t)(comm.handle)


def end_set_up(comm: MPI.Comm) -> None:
    """Its collectives so far have been mpicoll's own, which reports leave out."""
    if is_loaded():
        _function("end_set_up", None, ctypes.c_size_t)(comm.handle)


def label(comm: MPI.Comm) -> str:
    """Such as ``Dup()#2``, the same on all its ranks whoever has made it, or else empty."""
    if not is_loaded():
        return ""
    return str(_function("label", ctypes.c_char_p, ctypes.c_size_t)(comm.handle).decode())


def publish(wait: object, blocks: bool, describe: Callable[[], Published]) -> None:
    """Follows each poll in vain. ``wait`` changes when the thread has moved on, or data has."""
    if not is_loaded():
        return
    now, moved, _thread.shown = time.monotonic(), blocks and wait != _thread.shown, wait
    text: bytes | None = b""  # As before.
    if moved:
        text, _thread.due = None, now + _DESCRIBED_AFTER
    elif now > _thread.due:
        text, _thread.due = json.dumps(describe()).encode(), now + _DESCRIBED_EVERY
    _publish(text, blocks, moved)


def withdraw() -> None:
    if _thread.shown is not None:
        _thread.shown = None
        _publish(None, False, True)


def stderr() -> int | None:
    """A copy of the descriptor that the process was started with."""
    return int(_function("stderr", ctypes.c_int)()) if is_loaded() else None


def mpi_calls() -> dict[str, int] | None:
    """The sends, receives and collectives that the program has made unchecked, by MPI's names.

    Those are all but mpi4py's on intracommunicators.
    """
    if not is_loaded():
        return None
    ask = _function("count", ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p)
    count = ctypes.c_uint64()
    names = itertools.takewhile(
        lambda name: name is not None, (ask(i, ctypes.byref(count)) for i in itertools.count())
    )
    return {name.decode(): count.value for name in names if count.value}


def _publish(text: bytes | None, blocks: bool, moved: bool) -> None:
    _function("publish", None, ctypes.c_char_p, ctypes.c_bool, ctypes.c_bool)(text, blocks, moved)


@functools.cache
def _function(name: str, result: Any, *parameters: Any) -> Any:
    function = _process[f"mpicoll_watch_{name}"]
    function.restype, function.argtypes = result, parameters
    return function
