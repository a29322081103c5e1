"""A cell that fails on one rank never pairs with the next cell."""

import sys

import jobs
import pytest

# Each rank runs the cells in an IPython shell. With "sync", none begins a cell before all have
# ended the last, as under %%px. Without, the failed rank runs ahead.
DRIVER = """
    import contextlib, io, sys, time
    from IPython.core.interactiveshell import InteractiveShell
    from mpi4py import MPI

    world, shell, shown = MPI.COMM_WORLD, InteractiveShell.instance(), []
    first = "import time, numpy as np, mpicoll; comm = mpicoll.init(timeout=30); r = comm.rank"
    for cell in [first, *{cells!r}]:
        if isinstance(cell, tuple):
            cell = cell[1] if world.rank == cell[0] else ""
        with contextlib.redirect_stdout(io.StringIO()):
            result = shell.run_cell(cell)
        error = result.error_before_exec or result.error_in_exec
        shown.append(type(error).__name__ if error else str(result.result))
        if error and type(error).__name__ == "PeerError":
            assert "this cell has failed on rank" in str(error), error
        if "sync" in sys.argv:
            request = world.Ibarrier()
            while not request.Test():
                time.sleep(0.001)
    for line in world.gather(" ".join(shown[1:])) or ():
        print(line)
"""
NEXT = "comm.allreduce(100)"
ZERO, PEER = "ZeroDivisionError", "PeerError"

STORIES = {
    "before a collective": (
        ["1 / r; comm.allreduce(1)", NEXT],
        [f"{ZERO} 300", f"{PEER} 300", f"{PEER} 300"],
    ),
    "after the last collective, and run again": (
        ["n = comm.allreduce(1); n // r"] * 2 + [NEXT, "comm.split(r % 2).allreduce(1)"],
        [f"{ZERO} {ZERO} 300 2", "3 3 300 1", "1 1 300 2"],
    ),
    "on all ranks": (["comm.allreduce(1 1)", NEXT], ["SyntaxError 300"] * 3),
    "in a cell of one rank": (
        [(1, "1 / 0"), NEXT],
        ["None 300", f"{ZERO} 300", "None 300"],
    ),
    "on different ranks in turn": (
        ["1 // r", "1 // (r - 1); comm.allreduce(1)", NEXT],
        [f"{ZERO} {PEER} 300", f"1 {ZERO} 300", f"0 {PEER} 300"],
    ),
    "and the others catch their errors": (
        [
            "1 / r\nfor _ in range(3):\n try: comm.barrier()\n except mpicoll.PeerError: pass",
            NEXT,
        ],
        [f"{ZERO} 300", "None 300", "None 300"],
    ),
    "before a started call on another communicator": (
        [
            "own = comm.split(0)",
            "1 / r; own.start.sort(np.ones(2)).wait()",
            "own.start.allreduce(100).wait()",
        ],
        [f"None {ZERO} 300", f"None {PEER} 300", f"None {PEER} 300"],
    ),
    "before a ring of messages": (
        [
            "1 / r; comm.sendrecv(1, (r + 1) % 3, (r - 1) % 3)",
            "comm.sendrecv(100, (r + 1) % 3, (r - 1) % 3)",
        ],
        [f"{ZERO} 100", f"{PEER} 100", "1 100"],
    ),
    "before a long message": (
        [
            "1 / r; comm.send(np.ones(10**6), 0 if r == 1 else None)",
            "comm.sendrecv(100, 0 if r == 1 else None, None if r else 1)",
        ],
        [f"{ZERO} 100", f"{PEER} None", "None None"],
    ),
    "before a halo": (
        [
            "halo = comm.halo(mpicoll.Layout(3, 3), periodic=True)",
            "1 / r; halo.forward(np.array([0, 1, 0]))",
            "halo.forward(np.array([0, 100, 0])).sum()",
        ],
        [f"None {ZERO} 300", f"None {PEER} 300", f"None {PEER} 300"],
    ),
    "in the last cell": (["1 // r"], [ZERO, "1", "0"]),
}


@pytest.mark.parametrize(
    ("pace", "transport"),
    [("sync", "shm"), ("ahead", "shm"), pytest.param("ahead", "mpi", marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_a_rank_fails(job, tmp_path, pace, transport):
    """One job tells all the stories, so each also shows that the one before has left no trace."""
    cells = [cell for story, _ in STORIES.values() for cell in story]
    expected = [" ".join(told[rank] for _, told in STORIES.values()) for rank in range(3)]
    env = {"MPICOLL_TRANSPORT": transport, "IPYTHONDIR": str(tmp_path)}
    done = job(3, DRIVER.format(cells=cells), pace, env=env, timeout=120)
    assert done.stdout.splitlines() == expected


@pytest.mark.slow
def test_under_ipyparallel(tmp_path):
    source = """
        import ipyparallel

        with ipyparallel.Cluster(engines="mpi", n=2, log_level=40) as client:
            def run(cell):
                done = client[:].execute(cell, silent=False)
                done.wait(60)
                assert done.ready()
                return done

            run("import mpicoll; comm = mpicoll.init()").get()
            errors = run("1 / comm.rank; comm.allreduce(1)").get(return_exceptions=True)
            stuck = run("comm.split(0).recv(1 - comm.rank)").get(return_exceptions=True)
            assert "DeadlockError" in [error.ename for error in stuck]
            run("total = comm.allreduce(100)").get()
            print([error.ename for error in errors], client[:]["total"])
    """
    command = [sys.executable, jobs.script(tmp_path, source)]
    done = jobs.run(command, cwd=tmp_path, env={"IPYTHONDIR": str(tmp_path)}, timeout=200)
    assert done.stdout.endswith("['ZeroDivisionError', 'PeerError'] [200, 200]\n")
