"""A deadlock is named long before any deadline, and nothing else is taken for one."""

import json
import sys
import textwrap

import hosts
import jobs
import pytest

from mpicoll._diagnosis.wait_graph import Blocked, Holdup, Kind, Need, Status, stuck, to_ask

# Searches then begin at once, and so have many chances to go wrong.
EAGER = f"""
import json, sys, threading, time
import numpy as np
from mpi4py import MPI
import mpicoll
from mpicoll._diagnosis import deadlocks
sys.path.insert(0, {str(jobs.ROOT / "benchmarks")!r})
import mpi4py_programs as programs
deadlocks.SEARCH_AFTER, programs.SLOW = 0.05, 0.7
"""


def eager(source):
    """The program's lines keep their numbers."""
    return f"exec({EAGER!r}); " + textwrap.dedent(source).lstrip("\n")


def message(source, tag=0):
    return Need(Kind.MESSAGE, 1, source, tag)


def status(*needs, either=False, **fields):
    known = {"ended": None, "rest": (), "looks": (0,), "issued": {1: 0}} | fields
    return Status((Blocked(0, 0, needs, either),), **known)


def test_who_is_stuck():
    def who(*statuses, proved=False):
        return set(stuck({p: each for p, each in enumerate(statuses) if each}, proved))

    pair = status(message((1,))), status(message((0,)))
    assert who(*pair, status(message((0,))), status(message((4,))), None) == {0, 1, 2}
    assert who(status(message((1, 2))), pair[1], None) == set()
    assert who(status(message((1,)), message((2,))), pair[1], None) == {0, 1}
    assert who(status(message((1,)), message((2,)), either=True), pair[1], None) == set()
    assert who(status(message((1,)), None, either=True), pair[1]) == set()
    assert who(pair[0], pair[1]._replace(sending=frozenset({(1, 0, 0)}))) == set()
    assert who(pair[0], pair[1]._replace(sending=frozenset({(1, 0, 5)}))) == {0, 1}
    arrival = status(Need(Kind.ARRIVAL, 1, range(2), 1), issued={1: 1})
    assert (who(arrival, pair[1]), who(arrival, arrival)) == ({0, 1}, set())

    flushed = [each._replace(flushed={0: (0,), 1: (0,)}) for each in pair]
    assert (who(*pair, proved=True), who(*flushed, proved=True)) == (set(), {0, 1})
    assert who(flushed[0], flushed[1]._replace(rest=None), proved=True) == set()
    counted = status(message((1,))._replace(counted=True), flushed={1: (0,)})
    for received, expected in (2, set()), (3, {0, 1}):
        receiver = counted._replace(packets={(1, 1): (0, received)})
        assert who(receiver, flushed[1]._replace(packets={(1, 0): (3, 0)}), proved=True) == expected
    sender = status(Need(Kind.RECEIPT, 1, (1,), 4), flushed={1: (0,)})
    assert who(sender, flushed[1], proved=True) == set()
    assert who(sender, flushed[1]._replace(unmatched=[(1, 0, 4)]), proved=True) == {0, 1}


@pytest.mark.parametrize("late", [5000, 128])
def test_a_search_among_12_800_ranks_asks_one_of_each_node(late):
    nodes, need = [rank // 128 for rank in range(12_800)], Need(Kind.ARRIVAL, 1, range(12_800), 1)

    def answer(rank):
        local = range(rank // 128 * 128, rank // 128 * 128 + 128)
        if rank != local[0]:
            holdup = Holdup([local[0]], [])
        else:
            holdup = Holdup([late], []) if late in local else Holdup([late // 128 * 128], local)
        return status(need, issued={1: 1}, holdups={(1, 1): holdup})

    def search(thorough):
        asked, new, statuses = set(), {0}, {}
        while new:
            statuses |= {rank: answer(rank) for rank in new - {late}}
            asked |= new
            new = to_ask(statuses, asked, nodes, thorough)
        return asked

    firsts = set(range(0, 12_800, 128))
    assert search(thorough=False) == firsts | {late}
    assert search(thorough=True) == firsts | {r for r in range(12_800) if nodes[r] == nodes[late]}


ON_NODES_OF_4 = """
    from mpicoll._runtime import placement
    placement.node_labels = lambda comm: [rank // 4 for rank in range(comm.size)]
    world = mpicoll.init()
    rank, size = world.rank, world.size
"""
LATE = """
    channel, asked = world._state.group.channel, []
    send = channel.send
    def counted(processes, kind, *rest):
        asked.extend(set(processes) - {rank} if kind == "inquiry" else ())
        send(processes, kind, *rest)
    deadlocks.SEARCH_AFTER, deadlocks.THOROUGH_AFTER = 100, 100
    world.barrier()
    deadlocks.SEARCH_AFTER, deadlocks.THOROUGH_AFTER = 0.5, float(sys.argv[1])
    channel.send = counted
    time.sleep(2.5 * (rank == 6))
    world.barrier()
    channel.send = send
    world.print(json.dumps(world.allgather_object(asked)))
"""


@pytest.mark.parametrize("ranks", [8, pytest.param(17, marks=pytest.mark.slow)])
def test_a_late_rank_costs_a_question_for_each_node(job, ranks):
    asked = json.loads(job(ranks, eager(ON_NODES_OF_4 + LATE), "100", timeout=200).stdout)
    firsts = set(range(0, ranks, 4))
    assert {rank for rank in range(ranks) if asked[rank]} <= firsts
    assert set().union(*asked) - firsts == {6}


@pytest.mark.slow
def test_in_a_long_wait_a_rank_asks_its_nodes_first_once(job):
    asked = json.loads(job(12, eager(ON_NODES_OF_4 + LATE), "0.7", timeout=200).stdout)
    assert set().union(*asked[::4]) - {0, 4, 8} == {5, 6, 7}
    assert all(asked[rank] in ([], [rank // 4 * 4]) for rank in range(12) if rank % 4)


def test_ranks_that_the_proof_did_not_need_hear_the_verdict(job):
    source = """
    other, deadlocks.THOROUGH_AFTER = world.split(0), 100
    stalls.Watch._hopeless = lambda *_: None  # A PeerError may otherwise come first.
    try:
        other.recv(1) if rank == 6 else other.barrier()
    except mpicoll.DeadlockError as error:
        world.print(world.allgather_object(error.missing))
    """
    program = eager("    from mpicoll._diagnosis import stalls" + ON_NODES_OF_4 + source)
    assert json.loads(job(8, program, timeout=200).stdout) == [[6]] * 6 + [[1], [6]]


def test_a_cycle_of_collectives_is_found_behind_ranks_that_work(job):
    source = """
    a, b, deadlocks.THOROUGH_AFTER = world.split(0), world.split(0), 1
    if rank in (1, 5):
        try:
            (a if rank == 1 else b).barrier()
        except (mpicoll.DeadlockError, mpicoll.PeerError) as error:
            print(str(error).splitlines()[0])
    done = world.start.barrier()
    while not done.done():
        time.sleep(0.05)
    """
    assert "ranks 1 and 5 wait for each other" in job(6, eager(ON_NODES_OF_4 + source)).stdout


def test_a_lower_ranks_search_does_not_keep_a_cycle_from_its_proof(job):
    source = """
        world = mpicoll.init()
        comm = world.split(0)
        if world.rank == 0:
            print(world.recv_object(mpicoll.ANY))
            world.recv_object(mpicoll.ANY)
            world.send(0, 1)
        elif world.rank == 1:
            while not world.probe(timeout=0.05):
                pass
            world.recv(0)
        else:
            time.sleep(0.3)
            try:
                comm.recv(5 - world.rank)
            except (mpicoll.DeadlockError, mpicoll.PeerError) as error:
                world.send_object(str(error), 0)
    """
    assert "ranks 2 and 3 wait for each other" in job(4, eager(source)).stdout


NATIVE = """
    world, reports = mpicoll.init(), {}
    def wrong_tag(comm):
        if comm.rank == 0:
            comm.recv(1)
        else:
            comm.rank == 1 and comm.send(np.ones(2), 0, tag=3)
            comm.barrier()
    def two_communicators(comm):
        (comm.split(0) if comm.rank else (comm.split(0), comm)[1]).allreduce(1)
    def long_sends(comm):
        comm.send(np.ones(1 << 21), (comm.rank + 1) % comm.size)
    def exchange(comm):
        comm.sendrecv(1, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, tag=comm.rank)
    for case in wrong_tag, two_communicators, long_sends, exchange:
        try:
            case(world.split(0))
        except mpicoll.DeadlockError as error:
            reports[case.__name__] = str(error), error.missing
        except mpicoll.PeerError:  # From a rank that heard the verdict sooner.
            pass
        reports = {k: v for each in world.allgather_object(reports)[::-1] for k, v in each.items()}
    world.print(json.dumps(reports))
"""


def check_native(output):
    reports = {
        name: " ".join(text.split())
        for name, (text, _) in json.loads(output.splitlines()[0]).items()
    }
    assert reports["wrong_tag"].startswith("ranks 0 and 1 wait for each other rank 0 recv(source=1")
    assert "job.py:4 in wrong_tag" in reports["wrong_tag"]
    assert "unmatched: tag 3 from rank 1, sent at job.py:6" in reports["wrong_tag"]
    assert "rank 0 allreduce on split(0)#2 job.py:9" in reports["two_communicators"]
    assert "rank 1 allreduce on split(0)#2.split(0)#1 job.py:9" in reports["two_communicators"]
    assert "Last calls of" in reports["two_communicators"]
    assert "rank 0 send(dest=1, tag=0)" in reports["long_sends"]
    assert "unmatched: tag 1 from rank 1" in reports["exchange"]


@pytest.mark.parametrize("transport", ["shm", pytest.param("mpi", marks=pytest.mark.slow)])
def test_deadlocks_of_mpicolls_calls(job, transport):
    check_native(job(2, eager(NATIVE), env={"MPICOLL_TRANSPORT": transport}).stdout)


@pytest.mark.slow
def test_without_threads(job):
    check_native(job(2, eager(NATIVE), env={"MPI4PY_RC_THREAD_LEVEL": "single"}).stdout)


def test_a_wrong_tag_from_a_rank_that_has_left(job):
    source = """
        import mpicoll
        comm = mpicoll.init()
        if comm.rank:
            comm.send(1, 0, tag=3)
        else:
            comm.recv(1)
    """
    report = job(2, source, check=False).stderr
    assert "recv(source=1, tag=0) at job.py:6" in report
    assert "unmatched: tag 3 from rank 1, sent at job.py:4" in report


def test_a_cycle_is_ended_while_another_rank_works(job):
    source = """
        world = mpicoll.init()
        comm = world.split(0)
        if comm.rank < 2:
            handles = [comm.start.recv(1 - comm.rank, tag=tag) for tag in (1, 2)]
            try:
                handles[mpicoll.wait_any(handles)].wait()
            except (mpicoll.DeadlockError, mpicoll.PeerError) as error:
                world.send_object(str(error), 2)
        else:
            while not world.probe(timeout=0.05):
                pass
            print(world.recv_object(0), world.recv_object(1))
    """
    assert "recv(source=1, tag=1) on split(0)#1 or recv(" in job(3, eager(source)).stdout


def test_only_the_first_deadline_is_brought_forward(job):
    source = """
        world = mpicoll.init()
        other = world.split(0)
        if world.rank:
            world.print(world.recv(0), rank=1)
        else:
            try:
                other.recv(1, timeout=200)
            except mpicoll.CommTimeout as error:
                world.send(error.missing[0] + 6, 1)
    """
    assert job(2, eager(source)).stdout == "7\n"


def test_a_wait_with_an_end_of_its_own_is_no_proof(job):
    source = """
        comm = mpicoll.init()
        if comm.rank:
            handle = comm.start.recv(0)
            try:
                handle.wait(timeout=1.5)
            except TimeoutError:
                comm.send(7, 0)
            print(handle.wait())
        else:
            comm.send(comm.recv(1), 1)
    """
    assert job(2, eager(source)).stdout == "7\n"


def test_an_idle_pool_does_not_hide_a_deadlock_and_a_busy_thread_gives_a_warning(job):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        from mpicoll._diagnosis import reports
        comm, warned, deadlocks.SUSPECT_AFTER = mpicoll.wrap(MPI.COMM_WORLD), [], 0
        say, reports.say = reports.say, lambda text: (say(text), warned.append(text))
        def work():
            while comm.rank == 0 and not warned:
                time.sleep(0.01)
        ThreadPoolExecutor(2).submit(work)
        try:
            comm.recv(source=1 - comm.rank)
        except mpicoll.DeadlockError:
            pass
    """
    warning = job(2, eager(source)).stderr
    assert "may be a deadlock, but another thread, or a timer, may yet act on rank 0" in warning


def test_an_exception_reaches_a_wildcard_where_the_program_owns_mpi(job):
    source = """
        from mpi4py import MPI
        import mpicoll
        comm = mpicoll.init()
        if comm.rank == 1:
            raise RuntimeError("the cause")
        try:
            comm.recv_object(0 if comm.rank else mpicoll.ANY)
        except mpicoll.Error as error:
            print(comm.rank, "the cause" in str(error))
    """
    assert sorted(job(3, source, check=False).stdout.splitlines()) == ["0 True", "2 True"]


def test_reports_show_callers_last_calls_and_other_lines(job):
    source = """
        import mpicoll, numpy as np
        comm = mpicoll.init(same_line=True)
        def total(x): return comm.allreduce(np.ones(x))
        for step in range(3):
            comm.barrier()
        try:
            if comm.rank:
                total(2)
            else:
                total(1)
        except mpicoll.MismatchError as error:
            comm.print(error)
        try:
            comm.rank or comm.barrier()
            comm.rank and comm.barrier()
        except mpicoll.MismatchError as error:
            comm.print(error)
    """
    report = job(2, source).stdout
    for line in 8, 10:
        assert f"job.py:3 in total, from job.py:{line} in <module>" in report
    assert "Last calls of ranks 0-1: barrier at job.py:5 (3 times)\n" in report
    assert "ranks disagree in collective 5: source line" in report


WRAPPED = """
    world, reports = mpicoll.wrap(MPI.COMM_WORLD), {}
    for name in sys.argv[1:]:
        try:
            (programs.WRONG | programs.CORRECT)[name](world.Dup())
            outcome = "silent"
        except mpicoll.Error as error:
            outcome = f"{type(error).__name__}: {error}"
        reports[name] = min(MPI.COMM_WORLD.allgather(outcome))
    world.rank or print(json.dumps(reports))
"""
DEADLOCKS = {
    "message_other_tag": "unmatched: tag 3 from rank 1, sent at mpi4py_programs.py:",
    "message_other_tag_in_request": "Waitall for Irecv(source=1, tag=1) on Dup()#",
    "message_long_sends_first": "Send(dest=1, tag=0)",
    "collective_other_communicator": ".Dup()#1  mpi4py_programs.py:",
    "message_other_communicator": "ssend(dest=0, tag=0)",
    "message_receives_first": "Recv(source=1, tag=ANY)",
    "message_wildcards_first": "recv(source=ANY, tag=ANY)",
    "message_waits_first": "waitany for irecv(source=1, tag=1)",
    "message_waits_for_long_send": "Wait for Isend(dest=1, tag=0)",
    "collective_before_message": "Ibarrier on Dup()#",
}
MISMATCHES = {
    "count": "other_count receives_more_than_sent other_counts other_counts_started",
    "datatype": "other_datatype other_datatype_started other_derived_datatype",
    "op": "other_op other_op_of_objects",
    "root": "other_root",
    "periods": "other_grid",
    "call": "other_call other_order blocking_against_started",
}
# Finalising is left out, as MPI may object to the messages and collectives that were abandoned.
ABRUPT = (
    "    sys.stdout.flush(); MPI.COMM_WORLD.Barrier(); time.sleep(0.3); import os; os._exit(0)\n"
)


def check_deadlocks(output, names):
    reports = json.loads(output.splitlines()[0])
    for name in names:
        assert reports[name].startswith("DeadlockError: ranks 0 and 1 wait for each other\n")
        assert DEADLOCKS[name] in reports[name]


@pytest.mark.parametrize("count", [4, pytest.param(len(DEADLOCKS), marks=pytest.mark.slow)])
def test_deadlocks_of_mpi4pys_calls(job, count):
    names = list(DEADLOCKS)[:count]
    check_deadlocks(job(2, eager(WRAPPED + ABRUPT), *names, check=False, timeout=120).stdout, names)


def test_mismatches_of_mpi4pys_calls(job):
    terms = {f"collective_{n}": term for term, names in MISMATCHES.items() for n in names.split()}
    output = job(2, eager(WRAPPED + ABRUPT), *terms, check=False).stdout
    for name, report in json.loads(output.splitlines()[0]).items():
        title = report.partition("\n")[0]
        assert title.startswith("MismatchError: ranks disagree in collective"), name
        assert title.rpartition(": ")[2].startswith(terms.pop(name)), report
    assert not terms


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("message_missing_send", "DeadlockError: rank 0 waits for rank 1, which has ended"),
        ("collective_missing", "PeerError: Reduce (collective 1) cannot finish on rank 0: rank 1"),
    ],
)
def test_a_wait_for_a_rank_that_has_ended(name, error):
    program = jobs.ROOT / "benchmarks/mpi4py_programs.py", name
    report = jobs.mpiexec(2, "-m", "mpicoll", "run", *program, check=False).stderr
    assert error in report


@pytest.mark.slow
def test_no_correct_program_is_ended(job):
    source = WRAPPED.replace("sys.argv[1:]", "programs.CORRECT")
    done = job(2, eager(source), timeout=250)
    assert set(json.loads(done.stdout).values()) == {"silent"}, done.stdout
    assert "mpicoll" not in done.stderr


@pytest.mark.slow
def test_across_hosts(tmp_path):
    if reason := hosts.missing() or (jobs.is_open_mpi() and "the two hosts use MPICH's launcher"):
        pytest.skip(reason)
    with hosts.two_hosts() as pair:
        start = [*pair.mpiexec(1), sys.executable]
        names = [name for name in DEADLOCKS if "other" in name]  # A network may buffer long sends.
        check_native(jobs.run([*start, jobs.script(tmp_path, eager(NATIVE))]).stdout)
        program = jobs.script(tmp_path, eager(WRAPPED + ABRUPT))
        check_deadlocks(jobs.run([*start, program, *names], check=False).stdout, names)
