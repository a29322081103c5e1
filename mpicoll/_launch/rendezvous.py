"""Joins processes that no launcher started into one MPI world.

Rank 0 starts a small server (``pmi_server.py``) that plays the launcher's part. Each rank makes
two connections to it: MPI talks PMI-1 over one, and a native thread listens on the other, the
lifeline, for the news that a rank has died.
"""

import contextlib
import errno
import hmac
import ipaddress
import json
import math
import os
import secrets
import select
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpicoll._base import shutdown
from mpicoll._base.rank_sets import spell
from mpicoll._core import _process
from mpicoll._launch import hooks, launchers, pmi_server
from mpicoll._launch.library import is_open_mpi, library_name
from mpicoll._launch.settings import Settings, split_address
from mpicoll.errors import LaunchError

# Seconds.
_RETRY = 0.05  # between attempts to connect
_ANSWER = 10.0  # for an answer that the server gives at once

_Endpoint = tuple[socket.AddressFamily, tuple[Any, ...]]


@contextlib.contextmanager
def joined(settings: Settings) -> Iterator[None]:
    """Waits for all ranks. MPI, if started inside the block, finds them."""
    if is_open_mpi():
        raise LaunchError(
            f"init: address= needs MPICH or a library derived from it, such as Intel MPI, but "
            f"this is {library_name()}. Start the job with mpiexec or srun, or use an environment "
            'with `pip install "mpicoll[mpich]"`.'
        )
    meeting = _Meeting(settings)
    pmi, lifeline = meeting.join()
    lost = f"mpicoll: rank {settings.rank} ends: it has lost rank 0's server at {settings.address}"
    _process.watch_lifeline(lifeline, f"{lost}\n".encode())
    # A forked child would hold the connections open, and so hide its parent's death.
    identities = {fd: os.fstat(fd) for fd in (pmi, lifeline)}
    os.register_at_fork(after_in_child=lambda: _close_inherited(identities))

    launchers.forget_launcher()
    os.environ.update(PMI_FD=str(pmi), PMI_RANK=str(settings.rank), PMI_SIZE=str(settings.size))
    try:
        yield
    finally:
        launchers.forget_launcher()


def _close_inherited(identities: dict[int, os.stat_result]) -> None:
    for fd, identity in identities.items():
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(fd), identity):
                os.close(fd)


class _Meeting:
    """One rank's way into the job."""

    def __init__(self, settings: Settings) -> None:
        assert settings.address is not None
        self._settings = settings
        self._address = settings.address
        self._where = f"process {os.getpid()} on {socket.gethostname()}"
        self._token = os.environ.get("MPICOLL_TOKEN", "")
        self._deadline = time.monotonic() + (settings.init_timeout or math.inf)
        self._server: subprocess.Popen[bytes] | None = None

    def join(self) -> tuple[int, int]:
        """The descriptors of the PMI connection and the lifeline, once all ranks have come."""
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._await_server)
            if self._settings.rank == 0:
                self._serve()
            try:
                lifeline = on_failure.enter_context(self._connect())
                key = self._introduce(lifeline, "lifeline")
                self._receive(lifeline, self._remaining() + _ANSWER)
                pmi = on_failure.enter_context(self._connect())
                self._introduce(pmi, "pmi", key)
            except OSError as error:
                raise self._failure(f"rank 0's server was lost ({error})") from None
            on_failure.pop_all()
        shutdown.add(shutdown.Stage.LAUNCH, self._await_other_ranks)
        for connection in (pmi, lifeline):
            connection.settimeout(None)
        return pmi.detach(), lifeline.detach()

    def _endpoints(self) -> list[_Endpoint]:
        host, port = split_address(self._address)
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        for *_, where in found:
            ip = ipaddress.ip_address(where[0])
            if ip.is_unspecified:
                raise self._failure(f"{host} names no one host. Give an address of rank 0's host")
            if not ip.is_loopback and not self._token:
                raise self._failure(
                    "other hosts can reach this address, so it needs a secret. Set MPICOLL_TOKEN "
                    "to the same value for all ranks, such as the output of `openssl rand -hex 16`"
                )
        return [(family, where) for family, _, _, _, where in found]

    def _serve(self) -> None:
        try:
            family, where = min(self._endpoints(), key=lambda endpoint: endpoint[0])  # IPv4 first
            listener = socket.create_server(where, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                self._report_second_rank_0()
            reason = str(error.strerror).partition(" (")[0]
            raise self._failure(
                f"rank 0 cannot listen there ({reason}). The address must be one of "
                f"{socket.gethostname()}'s own, with a free port"
            ) from None
        with listener:
            # A thread could not serve: MPI_Init holds the GIL while it waits for answers.
            self._server = subprocess.Popen(
                [sys.executable, "-I", "-S", pmi_server.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                bufsize=0,
            )
            orders = {"fd": listener.fileno(), "size": self._settings.size, "token": self._token}
        assert self._server.stdin is not None
        self._server.stdin.write(pmi_server.encode({**orders, "owner": self._where}))

    def _report_second_rank_0(self) -> None:
        """If what holds the port is another rank 0, has it tell all ranks of the clash."""
        with (
            contextlib.suppress(OSError),
            socket.create_connection(split_address(self._address), _ANSWER) as connection,
        ):
            self._introduce(connection, "lifeline")

    def _connect(self) -> socket.socket:
        """Keeps trying, since rank 0 may start later, and its name may not resolve until then."""
        while True:
            try:
                return self._connect_once()
            except OSError as error:
                if not self._remaining():
                    raise self._failure(
                        f"rank 0 is missing: nothing answered within "
                        f"{self._settings.init_timeout:g} s ({error.strerror or error}). Start "
                        "rank 0 on that host, or raise init_timeout"
                    ) from None
            time.sleep(_RETRY)

    def _connect_once(self) -> socket.socket:
        failure = OSError("no address")
        for family, where in self._endpoints():
            connection = socket.socket(family)
            try:
                connection.settimeout(max(1.0, min(_ANSWER, self._remaining())))
                connection.connect(where)
                if connection.getsockname() == connection.getpeername():
                    raise ConnectionRefusedError("TCP connected the socket to itself")
            except OSError as error:
                connection.close()
                failure = error
            else:
                pmi_server.keep_alive(connection)
                return connection
        raise failure

    def _introduce(self, connection: socket.socket, purpose: str, key: str = "") -> str:
        """Each side proves that it knows the token, without sending it. Gives this rank's key."""
        patience = max(_ANSWER if self._server else 1.0, min(self._remaining(), 3 * _ANSWER))
        greeting = self._receive(connection, patience)
        if greeting.get("mpicoll") != pmi_server.VERSION:
            raise self._failure("what answers there is not this version of mpicoll")
        key, nonce = key or secrets.token_hex(16), secrets.token_hex(16)
        hello = {
            "purpose": purpose,
            "rank": self._settings.rank,
            "size": self._settings.size,
            "where": self._where,
            "node": _node_identity(),
            "patience": self._remaining(),
            "key": key,
            "nonce": nonce,
            "proof": pmi_server.proof(self._token, "rank", str(greeting.get("nonce"))),
        }
        connection.sendall(pmi_server.encode(hello))
        answer = str(self._receive(connection, _ANSWER).get("proof")).encode()
        if not hmac.compare_digest(answer, pmi_server.proof(self._token, "server", nonce).encode()):
            raise self._failure("the server there does not know MPICOLL_TOKEN")
        return key

    def _receive(self, connection: socket.socket, seconds: float) -> dict[str, Any]:
        """One message, and not a byte more: what follows it is for another reader."""
        connection.settimeout(None if seconds > 1e9 else seconds)
        line = bytearray()
        while not line.endswith(b"\n") and len(line) < pmi_server.LONGEST_ANSWER:
            if not (byte := connection.recv(1)):
                raise ConnectionError("it closed the connection")
            line += byte
        try:
            message = dict(json.loads(line))
        except (TypeError, ValueError):
            raise self._failure("another program is using that port. Choose a free one") from None
        if "error" in message:
            missing = f"{spell(message['missing'])} did not come " if "missing" in message else ""
            raise self._failure(f"{missing}{message['error']}")
        return message

    def _remaining(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def _failure(self, reason: str) -> LaunchError:
        who = f"rank {self._settings.rank} of {self._settings.size}"
        return LaunchError(f"init: {who} cannot join the job at {self._address}: {reason}.")

    def _await_server(self) -> None:
        """Lets the server give its last answers. It ends by itself, unless a rank is stuck."""
        if self._server is not None:
            try:
                self._server.communicate(timeout=_ANSWER)
            except subprocess.TimeoutExpired:
                self._server.kill()
                self._server.communicate()

    def _await_other_ranks(self) -> None:
        """Rank 0 leaves last: in a container, its end would take the server with it."""
        if self._server and self._server.stdout and not hooks.failing():
            select.select([self._server.stdout], [], [], _ANSWER)


def _node_identity() -> str:
    """Equal for processes that can share memory. Containers on one machine may not."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        marks += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("ipc", "pid")]
        marks.append(str(os.stat("/dev/shm").st_dev))
    return " ".join(marks)
