"""Opening a store, and the calls on it."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Mapping
from types import EllipsisType, TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors
from mpicoll._launch.library import load_mpi
from mpicoll._runtime.handles import Handle, seconds
from mpicoll.errors import Error, PeerError
from mpicoll.io import _fs
from mpicoll.params import _checkpoint, _transfers, _wire
from mpicoll.params._placement import Block, Placed, place
from mpicoll.params._program import Program
from mpicoll.params._shard import Shard

if TYPE_CHECKING:
    from mpicoll.params._client import Client
    from mpicoll.params._session import Session

Timeout: TypeAlias = float | EllipsisType | None


class Store:
    """One rank's access to the variables of a program. ``params.open`` makes it.

    Any number of threads may share it. One worker's calls take effect in the order made. A
    ``timeout`` counts from the call, defaults to the communicator's, and may be None for no limit;
    when it passes, ``CommTimeout`` names the rank at fault and the store is closed.
    """

    program: Program
    """As given to ``open``."""
    mode: Literal["async", "sync"]
    """As given to ``open``."""
    is_server: bool
    """Whether this rank only serves. With ``servers=0`` no rank does."""
    workers: Communicator | None
    """The workers' communicator, or None on a server. It closes with the store."""
    servers: Communicator | None
    """The servers' communicator, or None on a worker. It closes with the store."""

    def __init__(
        self,
        comm: Communicator,
        program: Program,
        mode: Literal["async", "sync"],
        variables: Mapping[str, Placed],
        session: Session,
    ) -> None:
        self.program = program
        self.mode = mode
        self.is_server = session.client is None
        self.workers = session.workers
        self.servers = session.servers
        self._comm = comm
        self._variables = variables
        self._session = session

    def send(self, name: str, x: Any, rows: Any = None, *, timeout: Timeout = ...) -> Handle:
        """Starts an update of the variable, or of ``rows`` of it, in which repeated rows add up.

        The handle is done once the hosts have applied the update, or in sync mode hold it. Leave
        ``x`` alone until then.
        """
        client, placed, limit = self._begin("send", name, timeout)
        if rows is None:
            return client.start("send", name, limit, _transfers.send(placed, x))
        return client.start("send", name, limit, _transfers.send_rows(placed, x, rows))

    def get(self, name: str, out: Any = None, *, timeout: Timeout = ...) -> Handle:
        """Starts to fetch the whole variable. The handle gives a new array, or ``out``."""
        client, placed, limit = self._begin("get", name, timeout)
        return client.start("get", name, limit, _transfers.get(placed, out))

    def prefetch(self, name: str, rows: Any, out: Any = None, *, timeout: Timeout = ...) -> Handle:
        """Starts to fetch ``variable[rows]``. The handle gives a new array, or ``out``."""
        client, placed, limit = self._begin("prefetch", name, timeout)
        return client.start("prefetch", name, limit, _transfers.prefetch(placed, rows, out))

    def batch_barrier(self, *, wait: bool = True, timeout: Timeout = ...) -> Handle | None:
        """Waits for all workers' sends so far. In sync mode they are applied here, as one step.

        With ``wait=False`` it gives a handle, and later calls queue behind it.
        """
        return self._barrier(_wire.BATCH, wait, timeout)

    def fetch_barrier(self, *, wait: bool = True, timeout: Timeout = ...) -> Handle | None:
        """Waits until all workers have been served their gets so far. It ends a sync step."""
        return self._barrier(_wire.FETCH, wait, timeout)

    def wait(self, *, timeout: Timeout = ...) -> None:
        """Waits for all this worker's calls so far. Raises any error that no handle has raised."""
        self._client("wait").drain("wait", self._limit("wait", timeout))

    def save(
        self,
        path: _fs.Path,
        *,
        fs: _fs.FileSystem | None = None,
        keep: int | None = None,
        timeout: Timeout = ...,
    ) -> None:
        """Writes the variables and optimiser state as a checkpoint of ``mpicoll.io``.

        Every worker that has not closed calls it. It holds all updates sent before it, or in sync
        mode all finished steps. ``keep`` removes older checkpoints as it does in ``io.save``.
        """
        client, limit = self._client("save"), self._limit("save", timeout)
        try:
            note, cause = _checkpoint.note_for(path, fs, keep), None
        except Exception as error:
            note, cause = _wire.SaveNote(problem=str(error)), error
        try:
            client.meet(_wire.SAVE, limit, pickle.dumps(note)).wait()
        except PeerError:
            if cause is None:
                raise
            cause.add_note("in store.save")
            raise cause from None

    def serve(self, *, timeout: Timeout = ...) -> None:
        """Answers the workers until all have closed.

        Raises ``CommTimeout`` if no host has heard from any of them for ``timeout`` seconds.
        """
        if not self.is_server or self._session.host is None:
            raise Error(
                f"serve: rank {self._comm.rank} is a worker; call it only if store.is_server"
            )
        self._session.host.serve("serve", self._limit("serve", timeout))

    def placement(self, name: str) -> list[Block]:
        """The variable's blocks, in order along its axis, each with the rank that holds it."""
        return list(self._placed("placement", name).blocks)

    def close(self, *, timeout: Timeout = ...) -> None:
        """Finishes this worker's calls and drops out of later barriers. It may be repeated.

        A rank that holds blocks goes on to serve them until all workers have closed.
        """
        self._session.close(self._limit("close", timeout))

    def __enter__(self) -> Store:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and error.code in (0, None)):
            self.close()
        else:
            self._session.abandon(error)

    def __repr__(self) -> str:
        role = "server" if self.is_server else "worker"
        return f"<Store of {list(self.program)}, {self.mode}, {role} on rank {self._comm.rank}>"

    def _begin(self, call: str, name: str, timeout: Timeout) -> tuple[Client, Placed, float]:
        return self._client(call), self._placed(call, name), self._limit(call, timeout)

    def _barrier(self, kind: int, wait: bool, timeout: Timeout) -> Handle | None:
        call = _wire.MEETINGS[kind]
        handle = self._client(call).meet(kind, self._limit(call, timeout))
        if not wait:
            return handle
        handle.wait()
        return None

    def _client(self, call: str) -> Client:
        if self._session.client is None:
            raise Error(f"{call}: rank {self._comm.rank} is a server, which only calls serve()")
        return self._session.client

    def _placed(self, call: str, name: str) -> Placed:
        if not isinstance(name, str):
            raise TypeError(f"{call}: a variable's name must come first, not {name!r:.80}")
        if name not in self._variables:
            names = ", ".join(map(repr, self.program)) or "none"
            raise KeyError(f"{call}: there is no variable {name!r}; the program has {names:.400}")
        return self._variables[name]

    def _limit(self, call: str, timeout: Timeout) -> float:
        return self._comm._state.context.timeout if timeout is ... else seconds(timeout, call)


def open(
    comm: Communicator,
    program: Program,
    servers: int = 0,
    mode: Literal["async", "sync"] = "async",
    restore: _fs.Path | None = None,
    *,
    fs: _fs.FileSystem | None = None,
) -> Store:
    """Creates the program's variables over the ranks of ``comm``, all of which must call it.

    The last ``servers`` ranks hold the blocks. With 0, every rank is a worker and holds blocks too,
    which a background thread serves. In ``"async"`` mode updates apply as they arrive; in
    ``"sync"`` mode, together at ``batch_barrier``. ``restore`` names a checkpoint to start from.
    """
    if not hasattr(comm, "allgather_object"):
        raise TypeError(f"params.open: comm must come from mpicoll.init(), not {comm!r:.80}")
    collective_errors.agree(
        comm,
        "params.open",
        lambda: _settings(comm, program, servers, mode, restore),
        "All ranks must open the same program, with the same servers, mode and restore.",
    )
    workers = range(comm.size - servers)
    hosts = range(len(workers), comm.size) or workers
    variables = place(program, hosts)
    shards = collective_errors.run(comm, "params.open", lambda: _shards(variables, comm.rank))
    if restore is not None:
        _checkpoint.restore(comm, variables, shards, restore, fs)

    from mpicoll.params._session import Session  # It needs MPI, which must not start on import.

    session = Session(comm, workers, hosts, variables, shards, mode == "sync")
    return Store(comm, program, mode, variables, session)


def _settings(
    comm: Communicator, program: Program, servers: int, mode: str, restore: _fs.Path | None
) -> dict[str, str]:
    """Checks the arguments of ``open``, and spells those that ranks must share."""
    if not isinstance(program, Program):
        raise TypeError(f"program must be a params.Program, not {program!r:.80}")
    if isinstance(servers, bool) or not hasattr(servers, "__index__"):
        raise TypeError(f"servers must be an integer, not {servers!r}")
    if not 0 <= servers < comm.size:
        raise ValueError(
            f"servers is {servers}, but must be from 0 to {comm.size - 1}, so that a worker is "
            f"left among the {comm.size} ranks"
        )
    if mode not in ("async", "sync"):
        raise ValueError(f'mode is {mode!r}, but must be "async" or "sync"')
    mpi = load_mpi()
    if not servers and (level := mpi.Query_thread()) < mpi.THREAD_MULTIPLE:
        names = {mpi.THREAD_SINGLE: "SINGLE", mpi.THREAD_FUNNELED: "FUNNELED"}
        raise Error(
            "servers=0 serves from a background thread, which needs MPI_THREAD_MULTIPLE, but the "
            f"thread level is MPI_THREAD_{names.get(level, 'SERIALIZED')}. Start MPI with "
            "MPI_THREAD_MULTIPLE, or set some ranks aside with servers=1 or more"
        )
    return {
        **{f"variable {name!r}": repr(variable) for name, variable in program.items()},
        "servers": str(operator.index(servers)),
        "mode": mode,
        "restore": "None" if restore is None else _fs.spell(restore),
    }


def _shards(variables: Mapping[str, Placed], rank: int) -> dict[int, Shard]:
    return {
        placed.number: Shard(placed.variable, block)
        for placed in variables.values()
        for block in placed.blocks
        if block.rank == rank
    }
