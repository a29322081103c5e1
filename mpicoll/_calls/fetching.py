"""Brings a message from a GPU to the host, while the message already has its place in line."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._base import devices, pacing
from mpicoll._base.arrays import Array, cupy
from mpicoll._core.engine import Progress
from mpicoll._schedule.values import Form, Value, Values
from mpicoll.strided._staging import to_host

PROGRESS = Form.of_one(np.dtype(np.int64))
_AT_ONCE = 256 << 10  # Up to this many bytes, from idle streams, are fetched by the caller.

_latest = threading.local()


class _Download(NamedTuple):
    pairs: Sequence[tuple[Array, Value]]  # Room on the host, and what is to go there.
    events: dict[int, Any]  # By device, behind the work that writes it.
    progress: Array


def begin(x: Any) -> Array | dict[int, Array]:
    """The host arrays that will hold ``x``, once ``progress`` says so."""
    values = Values.read("", "x", x, dicts=True)
    rooms = [
        np.empty(v.array.shape, v.dtype) if v.device else v.array.astype(v.dtype, copy=False)
        for v in values
    ]
    pairs = [(room, value) for room, value in zip(rooms, values, strict=True) if value.device]
    events, busy = {}, False
    for device in {value.array.data.device_id for _, value in pairs}:
        with cupy().cuda.Device(device):
            stream = cupy().cuda.get_current_stream()
            busy |= not stream.done
            events[device] = stream.record()
    if busy or sum(room.nbytes for room, _ in pairs) > _AT_ONCE:
        _latest.progress = np.full(1, Progress.PENDING, np.int64)
        _fetcher().put(_Download(pairs, events, _latest.progress))
    else:
        _latest.progress = np.full(1, Progress.READY, np.int64)
        for room, value in pairs:
            to_host(room, value.array)
    return rooms[0] if values.keys is None else dict(enumerate(rooms))


def progress() -> Array:
    """That of this thread's latest ``begin``."""
    return _latest.progress


@functools.cache
def _fetcher() -> queue.SimpleQueue[_Download]:
    """The queue of the thread that fetches all messages."""
    coming: queue.SimpleQueue[_Download] = queue.SimpleQueue()
    threading.Thread(target=_serve, args=[coming], name="mpicoll-fetch", daemon=True).start()
    return coming


def _serve(coming: queue.SimpleQueue[_Download]) -> None:
    """It blocks on no message, whose stream may be waiting for the answer to another."""
    devices.adopt_thread()
    waiting: list[_Download] = []
    while True:
        while not (waiting and coming.empty()):
            waiting.append(coming.get())
            latest = time.monotonic()
        if waiting := [message for message in waiting if not _fetch(message)]:
            pacing.pause(time.monotonic() - latest)


def _fetch(message: _Download) -> bool:
    """Whether it is done with. It keeps off the caller's stream, for the same reason."""
    try:
        for device, event in message.events.items():
            cupy().cuda.runtime.setDevice(device)
            if not devices.reached(event):
                return False
        for room, value in message.pairs:
            cupy().cuda.runtime.setDevice(device := value.array.data.device_id)
            with devices.using(device, devices.side_stream(device)):
                to_host(room, value.array)
    except Exception:
        logging.getLogger("mpicoll").exception("mpicoll: a message could not leave its GPU")
        message.progress[0] = Progress.FAILED
    else:
        message.progress[0] = Progress.READY
    return True
