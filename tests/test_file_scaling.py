"""Files cost a rank messages and pickles only for the ranks that matter. See docs/scaling.md."""

import json

import pytest

# The array is one chunk of the Zarr store, so one rank trades with each of the others.
FILES = """
    import json, pickle, sys
    import numpy as np

    def counted_loads(data, *, loads=pickle.loads, **options):
        if "_diagnosis" not in sys._getframe(1).f_code.co_filename:  # Not the control channel's.
            loaded.append(len(data))
        return loads(data, **options)

    loaded, pickle.loads = [], counted_loads

    import mpicoll
    from mpicoll import io
    from mpicoll.io._arrays import exchange, tiles

    comm = mpicoll.init(transport="mpi", timeout=250)
    rank, size, found, peers = comm.rank, comm.size, {}, set()
    sent = lambda: np.array([comm._state.endpoint.packets(peer)[0] for peer in range(size)])
    swap = exchange._Exchange.swap

    def counted_swap(*arguments):
        before = sent()
        swap(*arguments)
        peers.update(np.flatnonzero(sent() - before).tolist())

    def counted(name, call):
        loaded.clear(), peers.clear()
        result = call()
        found[name] = np.array([len(loaded) if rank else 0, len(peers)])
        return result

    exchange._Exchange.swap = counted_swap
    exchange._MOST_WASTE, tiles.LARGE_BYTES = 0, 1  # So that it is exchanged as a long one is.
    whole = np.arange(size * 64.0).reshape(-1, 8)
    x = np.split(whole, np.arange(1, size) * 8 + 4)[rank]
    own = np.split(whole, size)[rank]
    # The program's own messages must not be taken for a file's.
    mine = comm.start.recv(mpicoll.ANY, tag=mpicoll.ANY)
    counted("write", lambda: io.write(comm, "x.zarr", {"x": io.Block(x, axis=0)}))
    io.write(comm, "x.npy", io.Block(x, axis=0))
    assert np.array_equal(counted("read", lambda: io.read(comm, "x.zarr")), own)
    counted("save", lambda: io.save(comm, "saved", {"x": io.Block(x, axis=0)}))
    assert np.array_equal(counted("load", lambda: io.load(comm, "saved", {"x": 0}))["x"], own)
    batches = counted("feed", lambda: list(io.feed({"x": "x.npy"}, {"x": 8}, 8, comm=comm)))
    assert np.array_equal(batches[0]["x"].reshape(8, 8), own)
    comm.send(7, rank)
    assert mine.wait() == 7
    most, total = comm.allreduce(found, "max"), comm.allreduce(found)
    comm.print(json.dumps({name: [int(most[name][0]), int(total[name][1])] for name in found}))
"""


@pytest.mark.parametrize("ranks", [8, pytest.param(17, marks=pytest.mark.slow)])
def test_pickles_and_peers_of_a_rank(job, ranks):
    pytest.importorskip("zarr")
    found = json.loads(job(ranks, FILES, timeout=280).stdout)
    pairs = {"write": ranks - 1, "read": ranks - 1, "save": 0, "load": 0, "feed": 0}
    assert {name: each[1] for name, each in found.items()} == pairs
    # Rank 0 aside, a rank loads only rank 0's few decisions.
    assert {name: each[0] for name, each in found.items() if each[0] > 7} == {}


def test_an_exchange_that_is_interrupted_closes_the_communicator(job):
    """Its receives are still posted, and would take the next file's bytes."""
    source = """
        import signal
        import numpy as np
        from mpi4py import MPI
        import mpicoll
        from mpicoll.io._arrays import exchange, tiles

        comm = mpicoll.init()
        if comm.rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            swap = exchange._Exchange(comm, np.empty(0), (), None, np.dtype(float)).swap
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.5)
                swap({}, {1: np.empty(3)})
            except KeyboardInterrupt:
                try:
                    comm.barrier()
                except mpicoll.Error as error:
                    print(error)
        MPI.COMM_WORLD.Barrier()
    """
    assert "closed, because rank 0 gave up after KeyboardInterrupt" in job(2, source).stdout
