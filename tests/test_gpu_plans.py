"""Plans' calls on the stand-in, beside other communicators and beside ranks that fail."""

import textwrap

import gpus
import pytest
from test_notebooks import DRIVER, PEER, ZERO

# Three ranks in a line, each with a GPU. The two at the ends share a second communicator.
PRELUDE = """
    import random, threading, time
    import cupy, mpicoll, numpy as np, pytest
    from cuda_standin import counting, inject
    from mpicoll._backends.gpu import order

    world = mpicoll.init(gpu_sync=SYNC, timeout=60)
    world.select_device()
    rank, ends = world.rank, world.split(world.rank % 2)

    def line(comm):
        halo = comm.halo(mpicoll.Layout((6,), (3,)))
        check(halo.forward(block()))
        return halo

    def block(shift=0):
        return cupy.asarray([-1, rank + shift, rank + shift, -1])

    def check(u, shift=0):
        before, own, after = [r + shift if 0 <= r < 3 else -1 for r in (rank - 1, rank, rank + 1)]
        assert u.get().tolist() == [before, own, own, after]

    def total(comm):
        assert comm.allreduce(cupy.ones(3)).get().tolist() == [comm.size] * 3

    halo = line(world)
"""


@pytest.fixture(params=[True, False], ids=["waiting", "queued"])
def three(job, request):
    """three(source) runs after PRELUDE, and gives the job's stderr."""

    def run(source):
        program = f"SYNC = {request.param}{textwrap.dedent(PRELUDE)}{textwrap.dedent(source)}"
        stderr = job(3, program, env=gpus.standin(), timeout=120).stderr
        assert "stand-in:" not in stderr
        return stderr

    return run


def test_a_collective_goes_round_a_plans_call_that_waits_for_it(three):
    """Rank 0 launches the halo, rank 1 needs rank 2 for that, and rank 2 first needs rank 0."""
    stderr = three("""
        order.PATIENCE = 0.3
        for _ in range(2):  # The first time, the ends have yet to set up NCCL.
            handle = rank < 2 and halo.start.forward(block())
            time.sleep(0.2)
            total(ends)
            check(handle.wait() if handle else halo.forward(block()))
        order.PATIENCE = 60
        with counting() as used:
            total(ends)
        assert used["nccl-launch"] == (rank != 1)
    """)
    assert stderr.count("goes through host memory") == 1


def test_calls_in_one_order_stay_with_nccl(three):
    stderr = three("""
        order.PLANS_PATIENCE = 60
        other = line(world.split(0))
        total(ends)
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
        with counting() as used:
            for _ in range(3):
                time.sleep(0.05 * rank)
                with streams[0]:
                    first = halo.forward(block())
                with streams[1]:
                    second = other.forward(block(5))
                with streams[2]:
                    handle = halo.start.forward(block())
                    total(ends)
                cupy.cuda.Device().synchronize()
                check(first), check(second, 5), check(handle.wait())
        assert used["nccl-launch"] == 3 * (3 + (rank != 1))
    """)
    assert "host memory" not in stderr


def test_a_collective_waits_until_a_queued_plans_call_has_left_the_gpu(three):
    """Or rank 0 would launch the halo first, and rank 2 the sum."""
    three("""
        total(ends)
        u, x = block(), cupy.ones(3)
        if rank == 2:
            handle = ends.start.allreduce(x)
            time.sleep(0.5)
        halo.forward(u)
        found = handle.wait() if rank == 2 else ends.allreduce(x)
        assert found.get().tolist() == [ends.size] * 3
        check(u)
    """)


def test_the_calls_of_several_communicators_may_start_in_any_order(three):
    three("""
        order.PATIENCE = 0.2
        other, own = line(world.split(0)), random.Random(rank)
        total(ends)
        with counting() as used:
            for step in range(12):
                starts = {
                    "halo": lambda: halo.start.forward(block(step)),
                    "other": lambda: other.start.forward(block(step + 50)),
                    "sum": lambda: ends.start.allreduce(cupy.full(3, step)),
                }
                handles = {}
                for name in own.sample(list(starts), 3):
                    handles[name] = starts[name]()
                    time.sleep(own.choice([0, 0.03]))
                found = {name: handles[name].wait() for name in own.sample(list(starts), 3)}
                check(found["halo"], step), check(found["other"], step + 50)
                assert found["sum"].get().tolist() == [step * ends.size] * 3
        assert 0 < world.allreduce(used["nccl-launch"]) < 12 * 8  # Some went round, and not all.
    """)


def test_each_thread_may_have_a_plan_of_its_own(three):
    three("""
        from concurrent.futures import ThreadPoolExecutor

        def work(comm, plan, shift):
            cupy.cuda.Device(rank).use()
            pauses = random.Random(3 * shift + rank)
            with cupy.cuda.Stream(non_blocking=True):
                for step in range(12):
                    time.sleep(pauses.choice([0, 0, 0.02]))
                    check(plan.forward(block(shift + step)), shift + step)
                    if step % 3 == 0:
                        total(comm)

        other = world.split(0)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, [world, other], [halo, line(other)], [0, 100]))
    """)


def test_a_neighbour_that_never_comes_is_named(three):
    stderr = three("""
        from mpicoll._diagnosis import deadlocks

        deadlocks.SUSPECT_AFTER, world.timeout = 0, 5 if rank == 0 else 60
        text = "halo.forward .plan from job.py:.* timed out after 5 s: rank 1 did not make"
        with pytest.raises(mpicoll.PeerError if rank else mpicoll.CommTimeout, match=text):
            if rank == 1:
                world.recv_object(0)
            halo.forward(block())
    """)
    assert "ranks 0 and 1 wait for each other" in stderr


def test_a_stall_on_the_gpu_ends_at_the_deadline_and_frees_its_turn(three):
    three("""
        order.PLANS_PATIENCE = 60
        other = line(world.split(0))
        world.timeout = 2
        inject("stall")
        text = "forward.* timed out after 2 s: .*the exchange with rank.* stalled"
        with pytest.raises((mpicoll.CommTimeout, mpicoll.PeerError), match=text):
            halo.forward(block()).get()
            world.barrier()
        inject()
        with counting() as used:
            check(other.forward(block()))
        assert used["nccl-launch"] == 1
    """)


def test_an_error_in_a_guard_reaches_the_neighbours(three):
    three("""
        with pytest.raises(KeyError if rank == 1 else mpicoll.PeerError) as caught, world.guard():
            if rank == 1:
                raise KeyError("lost")
            halo.forward(block())
        assert "lost" in str(caught.value)
    """)


def test_a_neighbour_may_leave_once_it_has_done_its_part(three):
    three("""
        from mpicoll._base import devices

        if rank == 1:  # Its own GPU takes a second longer.
            end, reached = time.monotonic() + 1, devices.reached
            devices.reached = lambda event: reached(event) and time.monotonic() > end
        check(halo.forward(block()) if SYNC else halo.start.forward(block()).wait())
        world.close()
    """)


@pytest.mark.parametrize("sync", [True, False])
def test_a_notebook_recovers_from_a_cell_that_fails_on_one_rank(job, tmp_path, sync):
    step = "halo.forward(u).get().sum()"
    cells = [
        f"import cupy; comm = mpicoll.init(gpu_sync={sync}, timeout=30); _ = comm.select_device()",
        f"halo, u = comm.halo(mpicoll.Layout(3, 3), periodic=True), cupy.ones(3, int); {step}",
        f"1 / r; {step}",
        f"{step} // r if r else {step} and 1 / r",
        step,
    ]
    env = gpus.standin(IPYTHONDIR=str(tmp_path))
    told = job(3, DRIVER.format(cells=cells), env=env, timeout=120).stdout.splitlines()
    assert told == [f"None 3 {ZERO} {ZERO} 3", f"None 3 {PEER} 3 3", f"None 3 {PEER} 1 3"]
