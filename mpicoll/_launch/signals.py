"""Turns a signal that reaches ranks at different moments into one decision."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self

from mpicoll.errors import Error


class SignalWatch:
    """What ``Communicator.watch_signal`` gives. As a context manager, it closes on exit."""

    def __init__(self, signum: int, any_rank: Callable[[bool], bool]) -> None:
        if isinstance(signum, bool) or not isinstance(signum, int):
            raise TypeError(f"watch_signal needs a signal such as signal.SIGUSR1, not {signum!r}")
        if signum not in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            raise ValueError(f"watch_signal: {signum!r} is not a signal that a process can catch")
        if threading.current_thread() is not threading.main_thread():
            raise Error("watch_signal: Python lets only the main thread set a signal handler")
        self._signum = signum
        self._any_rank = any_rank
        self._seen = False
        self._previous = signal.getsignal(signum)
        signal.signal(signum, self._handle)

    def requested(self) -> bool:
        """Whether the signal has reached any rank. Collective; once true, it stays true."""
        return bool(self._any_rank(self._seen))

    def close(self) -> None:
        """Puts the earlier handler back, unless another has been set since. Not collective."""
        if signal.getsignal(self._signum) == self._handle:
            previous = signal.SIG_DFL if self._previous is None else self._previous
            signal.signal(self._signum, previous)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        self._seen = True
        # Python's own SIGINT handler would raise KeyboardInterrupt, which the watch replaces.
        if callable(self._previous) and self._previous is not signal.default_int_handler:
            self._previous(signum, frame)
