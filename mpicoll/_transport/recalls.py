"""Keeps a late rank from trusting data whose sender has given up.

MPI cannot withdraw a send, and may read its buffer long after the sender has raised and reused it.
So the sender *recalls* it with an empty message, and waits a while before it raises. A receiver
looks for recalls after each transfer, unless it has looked so recently that no sender can have
finished that wait. A healthy job thus sends nothing, and seldom does more than read the clock.

A recall can be missed if it is delayed for longer than the wait, as behind data on a full link.
"""

import contextlib
import time
from collections.abc import Iterable

from mpi4py import MPI

from mpicoll.errors import PeerError

_TRUST, _WAIT = 0.05, 0.2  # Seconds. The difference is the time that a recall has to arrive.
_LOOKS = range(4)  # One probe may only move MPI on, past what came before.


class Recalls:
    """``consequence`` ends the message of the error that a receiver gets."""

    def __init__(self, comm: MPI.Comm, tag: int, consequence: str) -> None:
        self._comm, self._tag, self._consequence = comm, tag, consequence
        self.owed: set[int] = set()  # Ranks to which an abandoned send is still on its way.
        self._told: set[int] = set()
        self._trusted_until = 0.0

    def send(self) -> None:
        """Comes before the caller gets its arrays back."""
        if not (peers := self.owed - self._told):
            return
        self._told |= peers
        with contextlib.suppress(MPI.Exception):  # A peer that has died needs no warning.
            for peer in peers:
                self._comm.Isend(b"", peer, self._tag).Free()
            deadline = time.monotonic() + _WAIT
            while time.monotonic() < deadline:
                self._comm.Iprobe()
                time.sleep(0.001)

    def check(self, sources: Iterable[int]) -> float:
        """Raises if what has just come from these ranks is in doubt.

        Gives the time, by ``time.monotonic``, until which there is no need to ask again.
        """
        now = time.monotonic()
        if now < self._trusted_until:
            return self._trusted_until
        if not any(self._comm.Iprobe(MPI.ANY_SOURCE, self._tag) for _ in _LOOKS):
            self._trusted_until = now + _TRUST
            return self._trusted_until
        for source in sources:
            if self._comm.Iprobe(source, self._tag):
                error = PeerError(f"rank {source} failed with {self._consequence}")
                error._echo = True
                raise error
        return now
