"""Programs that the tests run under each way of starting a job."""

from typing import NamedTuple


class Failure(NamedTuple):
    statement: str
    status: int
    last_line: str


FAILURES = {
    "raise": Failure("raise ValueError('bad cell')", 1, "ValueError: bad cell"),
    "sys.exit": Failure("exit(3)", 3, "SystemExit: 3"),
    "SystemExit": Failure("raise SystemExit(4)", 4, "SystemExit: 4"),
    "message": Failure("exit('no input')", 1, "SystemExit: no input"),
}


def failing_job(failure):
    statement = "os.kill(os.getpid(), 9)" if failure == "kill" else FAILURES[failure].statement
    return f"""
        import os, threading, time, mpicoll
        from sys import exit

        def solve():
            {statement}

        comm = mpicoll.init()
        threading.Thread(target=time.sleep, args=[600]).start()
        log = open(f"log-{{comm.rank}}", "w")
        log.write("never closed")
        print(f"rank {{comm.rank}} began")
        comm.barrier()
        if comm.rank == 1:
            print("half a line", end="")
            solve()
        comm.barrier()
        print("passed the barrier")
    """


def assert_one_report(done, failure, size):
    assert done.stderr.count("Traceback") == 1, done.stderr
    assert f"mpicoll: rank 1 of {size} on " in done.stderr
    assert 'job.py", line 5, in solve' in done.stderr
    assert FAILURES[failure].last_line in done.stderr
    for text in ["half a line", *(f"rank {rank} began" for rank in range(size))]:
        assert text in done.stdout
    assert "passed the barrier" not in done.stdout


# Every kind of exchange, small and large, against NumPy. It prints each rank's place.
COLLECTIVES = """
    import numpy as np, mpicoll
    from numpy.testing import assert_array_equal as same

    comm = mpicoll.init()
    rank, size = comm.rank, comm.size
    for length in (7, 300_001):
        xs = [np.arange(length) * (r + 1) % 1009 + r for r in range(size)]
        x, total = xs[rank], np.sum(xs, axis=0)
        pieces = [np.array_split(each, size)[rank] for each in xs]
        same(comm.allreduce(x), total)
        same(comm.start.allreduce(x, "max").wait(), np.max(xs, axis=0))
        same(comm.reduce(x, root=1), total if rank == 1 else None)
        same(comm.scan(x), np.cumsum(xs, axis=0)[rank])
        same(comm.reduce_scatter(x), np.array_split(total, size)[rank])
        same(comm.broadcast(x if rank == size - 1 else None, root=size - 1), xs[-1])
        same(comm.allgather(x[rank:]), np.concatenate([xs[r][r:] for r in range(size)]))
        same(comm.gather(x), np.concatenate(xs) if rank == 0 else None)
        same(comm.scatter(x if rank == 1 else None, root=1), pieces[1])
        same(comm.alltoall(x), np.concatenate(pieces))
        same(comm.sendrecv(x, (rank + 1) % size, (rank - 1) % size), xs[rank - 1])
        same(comm.share(x if rank == 0 else None), xs[0])
    try:
        comm.allreduce(np.ones(2 if rank else 3))
    except mpicoll.MismatchError:
        comm.print(comm.node_rank, comm.node_count, comm.local_rank, comm.local_size, rank=None)
"""

# What COLLECTIVES prints on four ranks and two nodes.
PLACES = {
    "block": ["0 2 0 2", "0 2 1 2", "1 2 0 2", "1 2 1 2"],
    "cyclic": ["0 2 0 2", "1 2 0 2", "0 2 1 2", "1 2 1 2"],
}
