"""The launcher's part in a job that has none: admits ranks, and serves MPI's PMI-1 requests.

It runs as a script, in a process of its own, and imports only the standard library. Its first
line of input gives the listening socket, the job's size, the token and who started it. It writes a
line once only rank 0 is left.

A connection opens with lines of JSON: the server's greeting, the rank's hello, the server's proof.
A lifeline then gets ``{"complete": true}`` when all ranks have come, and at the very end a verdict:
one byte of exit status and a message. Before the job is complete, any answer may be an ``error``.
"""

import asyncio
import contextlib
import dataclasses
import hmac
import itertools
import json
import os
import resource
import secrets
import signal
import socket
import sys
from typing import Any

VERSION = 1
LONGEST_ANSWER = 1 << 20

_LONGEST_REQUEST = 1 << 14
_LONGEST_VALUE = 1024

# Seconds.
_HELLO = 30.0  # for a new connection to say who it is
_LINGER = 3.0  # for late ranks to learn why the job failed to form
_SILENCE = 60  # of a dead link or host, until the job ends


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def proof(token: str, role: str, nonce: str) -> str:
    key = token.encode(errors="surrogateescape")
    return hmac.new(key, f"{role} {nonce}".encode(errors="replace"), "sha256").hexdigest()


def keep_alive(connection: socket.socket) -> None:
    """Makes a connection fail once its peer has been unreachable for too long."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, _SILENCE // 4),
        (socket.TCP_KEEPINTVL, _SILENCE // 4),
        (socket.TCP_USER_TIMEOUT, _SILENCE * 1000),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def process_mapping(nodes: list[str]) -> str:
    """PMI's spelling of each rank's node: repeated (first node, nodes, ranks on each) blocks."""
    numbers: dict[str, int] = {}
    placed = [numbers.setdefault(node, len(numbers)) for node in nodes]
    period = next(n for n in range(1, len(placed) + 1) if placed[n:] == placed[:-n])
    blocks: list[list[int]] = []
    for node, run in itertools.groupby(placed[:period]):
        count = len(list(run))
        if blocks and blocks[-1][2] == count and blocks[-1][0] + blocks[-1][1] == node:
            blocks[-1][1] += 1
        else:
            blocks.append([node, 1, count])
    return "(vector," + ",".join(f"({a},{b},{c})" for a, b, c in blocks) + ")"


@dataclasses.dataclass
class _Client:
    number: int
    where: str
    node: str
    key: str  # ties its two connections together
    lifeline: asyncio.StreamWriter
    finished: bool = False


class _PmiJob:
    def __init__(self, size: int, token: str, owner: str, listening: str) -> None:
        self.name = f"mpicoll_{secrets.token_hex(8)}"  # MPI names shared memory after it
        self.size = size
        self.token = token
        self.owner = owner  # the process that started the server, and so the true rank 0
        self.listening = listening
        self.ranks: dict[int, _Client] = {}
        self.running = set(range(size))
        self.arrivals = 0
        self.strangers = 0  # connections with the wrong token
        self.complete = False
        self.failed = False
        self.refusal: dict[str, Any] | None = None
        self.values: dict[str, str] = {}
        self.in_barrier: list[asyncio.StreamWriter] = []
        self.over = asyncio.Event()

    # Admission

    async def connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serves one connection. Whatever a stranger does ends only its own."""
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError),
            contextlib.suppress(asyncio.CancelledError),
        ):
            keep_alive(writer.get_extra_info("socket"))
            nonce = secrets.token_hex(16)
            writer.write(encode({"mpicoll": VERSION, "nonce": nonce}))
            hello = json.loads(await asyncio.wait_for(reader.readline(), _HELLO))
            if not hmac.compare_digest(hello["proof"], proof(self.token, "rank", nonce)):
                self.strangers += 1
                writer.write(encode({"error": "its MPICOLL_TOKEN differs from rank 0's"}))
                return
            welcome = encode({"proof": proof(self.token, "server", hello["nonce"])})
            if hello["purpose"] == "pmi":
                rank = self.ranks[hello["rank"]]
                if self.complete and hmac.compare_digest(hello["key"], rank.key):
                    writer.write(welcome)
                    await self.serve_pmi(rank, reader, writer)
            elif refusal := self.objection(hello):
                writer.write(encode(refusal))
            else:
                writer.write(welcome)
                await self.hold_lifeline(hello, reader, writer)

    def objection(self, hello: dict[str, Any]) -> dict[str, Any] | None:
        number, where = int(hello["rank"]), str(hello["where"])
        if self.complete:
            holder = f", with rank {number} in {self.ranks[number].where}" * (number in self.ranks)
            return {"error": f"duplicate rank: that job is already running{holder}"}
        self.arrivals += 1
        if hello["size"] != self.size or not 0 <= number < self.size:
            self.refuse(
                f"rank {number} ({where}) has size {hello['size']} and rank 0 has size "
                f"{self.size}. Give all ranks the same size"
            )
        elif number in self.ranks or (number == 0 and where != self.owner):
            first = self.ranks[number].where if number else self.owner
            self.refuse(
                f"duplicate rank {number}, claimed by {first} and by {where}. "
                f"Give each process its own rank from 0 to {self.size - 1}"
            )
        if self.refusal and self.arrivals >= self.size:
            self.over.set()
        return self.refusal

    async def hold_lifeline(
        self, hello: dict[str, Any], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        rank = _Client(
            int(hello["rank"]), str(hello["where"]), str(hello["node"]), hello["key"], writer
        )
        asyncio.get_running_loop().call_later(min(hello["patience"], 1e9), self.give_up)
        self.ranks[rank.number] = rank
        if len(self.ranks) == self.size:
            self.begin()
        with contextlib.suppress(OSError):
            await reader.read(1)
        if not self.complete:
            self.refuse(f"rank {rank.number} ({rank.where}) left before all ranks had come")
        elif not rank.finished:
            self.end(1, f"rank {rank.number} ({rank.where}) died or cannot be reached")

    def begin(self) -> None:
        self.complete = True
        mapping = process_mapping([self.ranks[number].node for number in range(self.size)])
        if len(mapping) < _LONGEST_VALUE:  # without it, MPI compares host names
            self.values["PMI_process_mapping"] = mapping
        for rank in self.ranks.values():
            rank.lifeline.write(encode({"complete": True}))
        self.note_who_runs()

    def give_up(self) -> None:
        reason = f"within init_timeout, while rank 0 listened on {self.listening}"
        if self.strangers:
            reason += f". Connections refused for a different MPICOLL_TOKEN: {self.strangers}"
        self.refuse(reason, missing=[n for n in range(self.size) if n not in self.ranks])

    def refuse(self, reason: str, **details: Any) -> None:
        """Fails a job that has not formed."""
        if self.complete or self.refusal:
            return
        self.refusal = {"error": reason, **details}
        for rank in self.ranks.values():
            rank.lifeline.write(encode(self.refusal))
        asyncio.get_running_loop().call_later(0 if details else _LINGER, self.over.set)

    def end(self, status: int, reason: str, culprit: _Client | None = None) -> None:
        """Fails a running job."""
        if self.over.is_set():
            return
        self.failed = True
        for rank in self.ranks.values():
            if not rank.finished:
                text = f"mpicoll: rank {rank.number} ends because {reason}\n"
                self.dismiss(rank, status, "" if rank is culprit else text)
        self.over.set()

    def finish(self, rank: _Client) -> None:
        self.dismiss(rank, 0, "")
        self.running.discard(rank.number)
        self.note_who_runs()

    def note_who_runs(self) -> None:
        if not self.running:
            self.over.set()
        elif self.running == {0}:
            with contextlib.suppress(OSError):
                os.write(sys.stdout.fileno(), b"\n")

    def dismiss(self, rank: _Client, status: int, text: str) -> None:
        rank.finished = True
        rank.lifeline.write(bytes([status]) + text.encode(errors="replace"))
        rank.lifeline.close()

    # PMI-1

    async def serve_pmi(
        self, rank: _Client, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        while line := await reader.readline():
            words = (word.partition("=") for word in line.decode(errors="replace").split())
            request = {name: value for name, _, value in words}
            command = request.get("cmd")
            if command == "barrier_in":
                self.in_barrier.append(writer)
                if len(self.in_barrier) == self.size:
                    for waiting in self.in_barrier:
                        waiting.write(b"cmd=barrier_out rc=0\n")
                    self.in_barrier.clear()
            elif command == "abort":
                status = int(request.get("exitcode", 1)) & 0xFF or 1
                self.end(status, f"rank {rank.number} ({rank.where}) ended the job", rank)
            elif command == "finalize":
                writer.write(b"cmd=finalize_ack rc=0\n")
                self.finish(rank)
            elif answer := self.answer(command, request):
                writer.write(f"cmd={answer}\n".encode())
            else:
                asked = line.decode(errors="replace").strip()
                self.end(1, f"rank {rank.number} asked for what needs a launcher ({asked})")

    def answer(self, command: str | None, request: dict[str, str]) -> str | None:
        match command:
            case "init":
                return "response_to_init pmi_version=1 pmi_subversion=1 rc=0"
            case "get_maxes":
                return f"maxes kvsname_max=256 keylen_max=64 vallen_max={_LONGEST_VALUE} rc=0"
            case "get_appnum":
                return "appnum appnum=0 rc=0"
            case "get_universe_size":
                return f"universe_size size={self.size} rc=0"
            case "get_my_kvsname":
                return f"my_kvsname kvsname={self.name} rc=0"
            case "put":
                self.values[request["key"]] = request["value"]
                return "put_result rc=0"
            case "get" if request["key"] in self.values:
                return f"get_result rc=0 value={self.values[request['key']]}"
            case "get":
                return "get_result rc=-1 msg=key_not_found"
        return None


async def _serve(fd: int, size: int, token: str, owner: str) -> None:
    listener = socket.socket(fileno=fd)
    job = _PmiJob(size, token, owner, listener.getsockname()[0])
    loop = asyncio.get_running_loop()

    def rank_0_left() -> None:
        loop.remove_reader(sys.stdin)
        job.refuse("rank 0 left before all ranks had come")

    loop.add_reader(sys.stdin, rank_0_left)
    server = await asyncio.start_server(
        job.connection, sock=listener, limit=_LONGEST_REQUEST, backlog=socket.SOMAXCONN
    )
    await job.over.wait()
    server.close()
    # Ranks must act on their verdict before their MPI finds its connection closed.
    await asyncio.sleep(0.2 if job.failed else 0)


def main() -> None:
    # Signals meant for the job are the ranks' business. The server ends when they do.
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if orders := sys.stdin.readline():
        asyncio.run(_serve(**json.loads(orders)))


if __name__ == "__main__":
    main()
