"""Every call that can block is in the table of waits, and idle threads hide no deadlock."""

import json
import re
import sys

import jobs
import pytest

import mpicoll
from mpicoll import io, params

# Rank 0 makes the call, after both have run what comes before it. Rank 1 waits for something else.
PROGRAM = """
    import json, signal, sys
    import numpy as np
    import mpicoll
    from mpicoll import io, params

    world, found, x = mpicoll.init(), {}, np.arange(4.0)
    from mpicoll._diagnosis import deadlocks
    deadlocks.SEARCH_AFTER, deadlocks._ROUND_TIME, deadlocks._STAGGER = 0.02, 0.02, 0.2
    rows, program = mpicoll.Layout((8,), 2), params.Program(w=params.Variable((4,)))
    for name, (before, call, instead) in json.loads(sys.argv[1]).items():
        comm, other = world.split(0), world.split(0)
        exec(before)
        try:
            exec(instead if world.rank else call)
        except mpicoll.Error as error:
            found[name] = f"{type(error).__name__}: {error}"
        if "store" in before:
            store.__exit__(OSError, OSError(), None)
        found[name] = min(world.allgather_object(found.get(name, "nothing")))
    world.print(json.dumps(found))
"""
HALO, GHOSTS = "halo = comm.halo(rows)", "ghosts = comm.ghosts(4, [0, 7])"
STORE = "store = params.open(comm, program)"
SERVED = "store = params.open(comm, program, servers=1)"
SERIES = "series = io.Series(comm, 'series.nc')"

COMMUNICATOR = """
    allgather(x) allgather_object(1) allreduce(x) alltoall(x) alltoall_object([1,2]) argmax(x)
    argmin(x) assemble(x,rows) barrier() broadcast(x) broadcast_object(1)
    distribute(np.ones(8),rows) exact_dot(x,x) exact_sum(x) exact_vdot(x,x)
    exchange_halo(np.ones(6),rows) gather(x) gather_object(1) ghosts(4,[0]) halo(rows)
    partition(np.ones((2,2))) print(1,rank=None) probe(1) recv(1) recv_object(1)
    redistribute(x,rows,rows) reduce(x) reduce_axes(x,rows) reduce_scatter(x) route(x,[0,0,1,1])
    scan(x) scatter(x)
    scatter_object([1,2]) send(np.ones(1<<21),1) send_object(bytes(1<<24),1) sendrecv(x,1,1)
    share(x) sort(x) split(0)
"""
FILES = """
    Series(comm,'a.nc') info(comm,'a.npy') latest(comm,'.') load(comm,'a') read(comm,'a.npy')
    save(comm,'a',{}) shard_files(comm,[]) write(comm,'a.npy',io.Block(x,axis=0))
"""


def listed(owner, prefix, calls):
    names = {call: call.partition("(")[0] for call in calls.split()}
    return {f"{owner}.{n}": ("", f"{owner}.{call}", prefix + n) for call, n in names.items()}


# What comes before, the call, and how the report names it.
BLOCKING = {
    **listed("comm", "", COMMUNICATOR),
    **listed("io", "io.", FILES),
    "comm.guard": ("", "with comm.guard(): pass", "guard"),
    "comm.close": ("", "handle = comm.start.barrier(); comm.close(); handle.wait()", "barrier"),
    "comm.watch_signal": ("", "comm.watch_signal(signal.SIGUSR1).requested()", "allreduce"),
    "halo.forward": (HALO, "halo.forward(np.ones(6))", "halo.forward (plan from <string>:1)"),
    "halo.reverse": (HALO, "halo.start.reverse(np.ones(6)).wait()", "halo.reverse (plan from"),
    "ghosts.forward": (GHOSTS, "ghosts.forward(x)", "ghosts.forward (plan from"),
    "ghosts.reverse": (GHOSTS, "ghosts.reverse(x[:2].copy(), x)", "ghosts.reverse (plan from"),
    "mpicoll.wait_all": ("", "mpicoll.wait_all([comm.start.recv(1)])", "recv(source=1"),
    "mpicoll.wait_any": (
        "",
        "many = [comm.start.recv(1, tag=i) for i in range(600)]\n"
        "many[mpicoll.wait_any(many)].wait()",
        "recv(source=1, tag=0) on split(0)",
    ),
    "mpicoll.wait_any of two kinds": (
        STORE,
        "two = [comm.start.recv(1), store.batch_barrier(wait=False)]\n"
        "two[mpicoll.wait_any(two)].wait()",
        " or ",
    ),
    "io.feed": (
        "np.savetxt('a.txt', x)",
        "list(io.feed({'x': 'a.txt'}, {'x': 1}, 2, comm=comm))",
        "",
    ),
    "series.append": (SERIES, "series.append(0, {'e': 1})", "io.Series.append"),
    "series.truncate": (SERIES, "series.truncate(0)", "io.Series.truncate"),
    "params.open": ("", "params.open(comm, program)", "params.open"),
    "store.batch_barrier": (STORE, "store.batch_barrier()", "store.batch_barrier()"),
    "store.fetch_barrier": (STORE, "store.fetch_barrier()", "store.fetch_barrier()"),
    "store.save": (STORE, "store.save('b')", "store.save()"),
    "store.close": (STORE, "store.close()", "store.close()"),
    "store.get": (SERVED, "store.get('w').wait()", "store.get('w')"),
    "store.prefetch": (SERVED, "store.prefetch('w', [0]).wait()", "store.prefetch('w')"),
    "store.send": (SERVED, "store.send('w', x).wait()", "store.send('w')"),
    "store.wait": (SERVED, "store.send('w', x); store.wait()", "store.send('w')"),
    "store.serve": (SERVED, "other.barrier()", "store.serve()"),
    "a plan against another": (f"{HALO}; {GHOSTS}", "halo.forward(np.ones(6))", "ghosts.forward"),
}
INSTEAD = {"store.serve": "store.serve()", "a plan against another": "ghosts.forward(x)"}
QUICK = (
    *("halo.forward", "a plan against another", "mpicoll.wait_any", "io.save"),
    *("mpicoll.wait_any of two kinds", "store.batch_barrier", "store.get", "store.serve"),
)

# They wait for no other rank, but for `init` and `wrap`, which come before there is a table.
NEVER_BLOCK = """
    comm.select_device comm.shared_empty halo.close ghosts.close series.close store.placement
    mpicoll.init mpicoll.wrap
"""


def test_every_public_call_is_listed():
    owners = {"comm": mpicoll.Communicator, "halo": mpicoll.Halo, "ghosts": mpicoll.Ghosts}
    owners |= {"series": io.Series, "store": params.Store}
    owners |= {"mpicoll": mpicoll, "io": io, "params": params}
    public = {
        f"{prefix}.{name}"
        for prefix, owner in owners.items()
        for name in getattr(owner, "__all__", dir(owner))
        if name[0].islower() and callable(getattr(owner, name))
    }
    assert "comm.allreduce" in public
    assert public - BLOCKING.keys() == set(NEVER_BLOCK.split())


@pytest.mark.parametrize(
    "names", [QUICK, pytest.param(BLOCKING, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_blocking_calls_are_found_in_a_deadlock(job, names):
    cases = {n: (*BLOCKING[n][:2], INSTEAD.get(n, "other.allreduce(1)")) for n in names}
    found = json.loads(job(2, PROGRAM, json.dumps(cases), timeout=240).stdout.splitlines()[-1])
    for name in names:
        title, *rows = found[name].splitlines()[:3]
        assert title == "DeadlockError: ranks 0 and 1 wait for each other", (name, found[name])
        assert BLOCKING[name][2] in "".join(rows), found[name]


def test_a_save_goes_by_its_own_name(job):
    source = """
        import numpy as np, mpicoll
        comm = mpicoll.init()
        mpicoll.io.save(comm, "first", {"x": 1})
        mpicoll.io.save(comm, "second", {"x": 1}) if comm.rank else comm.barrier()
    """
    report = job(2, source, check=False).stderr
    assert re.search(r"rank  1  io.save +job.py:4", report), report
    assert "Last calls of ranks 0-1: io.save at job.py:3\n" in report


THREADS = """
    import multiprocessing, time
    from concurrent.futures import ProcessPoolExecutor
    import numpy as np, rich.progress, tqdm
    import mpicoll
    from mpicoll import io, params

    pool, executor = multiprocessing.Pool(1), ProcessPoolExecutor(1)
    executor.submit(abs, 1).result()
    comm = mpicoll.init()
    from mpicoll._diagnosis import deadlocks
    deadlocks.SEARCH_AFTER = 0.05
    io.write(comm, "a.zarr", {"x": io.Block(np.ones(2), axis=0)})
    store = params.open(comm, params.Program(w=params.Variable((4,))))

    if comm.rank == 0:  # A pool that has a task may yet send.
        pool.apply_async(time.sleep, [1.5], callback=lambda _: comm.send(1, 1))
    other = comm.split(0)
    other.send(comm.recv(0), 0) if comm.rank else other.recv(1)
    print("went on")
    for _ in tqdm.tqdm(rich.progress.track(range(2))):
        comm.recv(1 - comm.rank)
"""


def test_threads_that_cannot_send_hide_no_deadlock(job):
    done = job(2, THREADS, check=False)
    assert done.stdout.count("went on") == 2, done.stderr
    frames, _, report = done.stderr.partition("mpicoll.DeadlockError: ")
    assert report.startswith("ranks 0 and 1 wait for each other")
    assert "mpicoll/_" not in frames


def test_pytest_does_not_swallow_a_report(tmp_path):
    source = """
        import os, mpicoll
        def test_it():
            comm = mpicoll.init()
            try:
                comm.recv(1 - comm.rank)
            finally:
                os._exit(0)  # As a job that hangs later shows no summary either.
    """
    command = "-m", "pytest", "-p", "no:cacheprovider", jobs.script(tmp_path, source, "test_a.py")
    done = jobs.run(["mpiexec", "-n", 2, sys.executable, *command], cwd=tmp_path, check=False)
    assert done.stderr.count("mpicoll.DeadlockError: ranks 0 and 1 wait for each other") == 1
