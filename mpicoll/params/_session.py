"""The life of a store on one rank: its communicators, its client, its host and their threads."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from functools import partial

from mpicoll._api.communicator import Communicator
from mpicoll._base import helper_threads, shutdown
from mpicoll._core import engine
from mpicoll._launch import hooks
from mpicoll._launch.mpi import MPI
from mpicoll.errors import Error, PeerError
from mpicoll.params import _checkpoint, _tuning, _waiting, _wire
from mpicoll.params._client import Client
from mpicoll.params._host import Host
from mpicoll.params._placement import Placed
from mpicoll.params._shard import Shard


class Session:
    """Making one is collective."""

    def __init__(
        self,
        comm: Communicator,
        workers: range,
        hosts: range,
        variables: Mapping[str, Placed],
        shards: Mapping[int, Shard],
        sync: bool,
    ) -> None:
        works, hosts_blocks = comm.rank in workers, comm.rank in hosts
        self._rank = comm.rank
        self._closed = False
        self._stopping = False
        role = comm.split(int(works))
        assert role is not None
        self._role = role
        self.workers = role if works else None
        self.servers = None if works else role
        # Saves have a communicator of their own, as they may run beside the user's collectives.
        self._hosts = comm.split(0 if hosts_blocks else None)
        self._wire = wire = _wire.Wire(comm)

        self._attendance = attendance = _waiting.Attendance(wire, workers)
        self.host = self.client = None
        self._threads: list[threading.Thread] = []
        if self._hosts is not None:
            save = partial(_checkpoint.save, self._hosts, hosts, variables, shards)
            self.host = Host(comm, wire, hosts, attendance, variables, shards, sync, save)
        if works:
            self.client = Client(comm, wire, hosts, attendance, self.host)
            if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
                self._start_thread(partial(self._refill, self.client))
            if self.host:
                self._start_thread(partial(self._serve, self.host))
        shutdown.add(shutdown.Stage.STORES, self._at_exit)

    def close(self, limit: float) -> None:
        """Finishes this rank's calls, then hosts its blocks until all workers have closed."""
        if self._closed:
            return
        try:
            if self.client is not None:
                if farewell := self.client.leave(limit):
                    farewell.wait()
                self._close_role()  # Workers that wait for this one in a collective now find out.
                if self.host and self.client.failure is None:
                    self.host.serve("close", limit)
                self.client.raise_unseen()
            elif self.host and not self.host.finished:
                self.host.serve("close", limit)
        finally:
            self.abandon()

    def abandon(self, error: BaseException | None = None) -> None:
        """Closes without raising, and without waiting long for anyone.

        A worker's blocks stay available in the background while others need them.
        """
        if self._closed:
            return
        if self.client is not None:
            self.client.abandon()
        elif self.host is not None:
            how = "before its workers" if error is None else f"with {error!r:.400}"
            self.host.stop(PeerError(f"the server on rank {self._rank} left the store {how}"))
        self._closed = True
        self._attendance.forget()
        self._close_role(error)
        host = self.host
        if host and not _waiting.wait_until(lambda: host.finished, _tuning.LEAVE_SECONDS):
            return
        self._stop_threads()
        shutdown.remove(shutdown.Stage.STORES, self._at_exit)
        if self._hosts is not None:
            self._hosts.close()
        self._wire.close()

    def _start_thread(self, work: Callable[[], None]) -> None:
        self._threads.append(helper_threads.Thread(target=work, name="mpicoll-params", daemon=True))
        self._threads[-1].start()

    def _refill(self, client: Client) -> None:
        while client.backlogged.wait() and not self._stopping:
            client.backlogged.clear()
            client.refill()

    def _serve(self, host: Host) -> None:
        """Keeps this rank's host going while the user's threads do other things."""
        while not (self._stopping or host.finished):
            if not host.step():
                engine.wait_any(host.awaited(), _tuning.WATCH_SECONDS, True)
        engine.drop_priority()

    def _stop_threads(self) -> None:
        self._stopping = True
        for thread in self._threads:
            while thread.is_alive() and self.client:
                self.client.backlogged.set()
                thread.join(_tuning.WATCH_SECONDS)

    def _close_role(self, error: BaseException | None = None) -> None:
        with contextlib.suppress(Error):  # Another thread is in a call on it.
            self._role.__exit__(None if error is None else type(error), error, None)

    def _at_exit(self) -> None:
        """The threads must not outlive MPI."""
        if hooks.failing():
            return
        self.abandon()
        if self.host is not None:
            self.host.stop(PeerError(f"rank {self._rank} has exited, and its blocks with it"))
        self._stop_threads()
