"""Exchanges that the general path has checked and planned once, for the lane to repeat.

A solver makes the same redistribution or halo exchange at every step. Its route depends only on the
options and on the arrays' dtype, shape and strides, so those are the key under which it is kept.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll._core import engine
from mpicoll._transport.base import Parts

_KEPT = 64


class Routes:
    def __init__(self, lane: engine.Lane) -> None:
        self._lane = lane
        self._kept: dict[Any, tuple[engine.Route, tuple[int, ...]]] = {}

    def remember(
        self,
        options: tuple[Any, ...],
        x: Any,
        out: Any,
        room: Any,
        digest: int,
        sends: Parts,
        recvs: Parts,
    ) -> None:
        """``room`` is the array that was written: ``out``, a new array, or ``x`` itself."""
        try:
            key = _key(options, x, out)
            hash(key)
        except TypeError:
            return
        if len(self._kept) == _KEPT:
            del self._kept[next(iter(self._kept))]
        self._kept[key] = engine.Route(self._lane, digest, x, room, sends, recvs), room.shape

    def redistribute(self, general: Callable[..., Any]) -> Callable[..., Any]:
        follow = engine.Shortcut(self._lane, "redistribute", None)

        @functools.wraps(general)
        def redistribute(x: Any, src: Any, dst: Any, *, out: Any = None) -> Any:
            try:
                route, shape = self._kept[_key((src, dst), x, out)]
                room = np.empty(shape, x.dtype) if out is None else out
            except (KeyError, TypeError, MemoryError):
                pass
            else:
                if not np.may_share_memory(x, room) and follow(route, x, room) is not None:
                    return room
            return general(x, src, dst, out=out)

        return redistribute

    def exchange_halo(self, general: Callable[..., Any]) -> Callable[..., Any]:
        follow = engine.Shortcut(self._lane, "exchange_halo", None)

        @functools.wraps(general)
        def exchange_halo(x: Any, layout: Any, width: Any = 1, periodic: Any = False) -> Any:
            try:
                route, _ = self._kept[_key((layout, width, periodic), x, None)]
            except (KeyError, TypeError):
                pass
            else:
                if follow(route, x, x) is not None:
                    return x
            return general(x, layout, width, periodic)

        return exchange_halo


def _key(options: tuple[Any, ...], x: Any, out: Any) -> tuple[Any, ...]:
    if type(x) is not np.ndarray or not (out is None or type(out) is np.ndarray):
        raise TypeError("only plain arrays have routes")
    written = None if out is None else (out.dtype, out.shape, out.strides)
    return options, x.dtype, x.shape, x.strides, written
