"""`mpicoll run` names hangs in compiled code and in polling loops, and disturbs nothing else."""

import re
import shutil
import sys
from pathlib import Path

import hosts
import jobs
import pytest

from mpicoll._base.locations import Place
from mpicoll._core import engine
from mpicoll._diagnosis.records import Comm, Published, Record, Thread, Transfer
from mpicoll._diagnosis.standstills import Standstill

RUN = ("-m", "mpicoll", "run")
# PyDLL keeps the GIL, as petsc4py and DOLFINx do.
START = """
import ctypes, sys, threading, time, tqdm; from mpi4py import MPI
world, rank, c = MPI.COMM_WORLD, MPI.COMM_WORLD.rank, ctypes.PyDLL("./compiled.so")
for _ in tqdm.tqdm([1]): c.prepare()
"""
OWN = "Split(7)#2.Create_group()#1"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    command = ["mpicc", "-shared", "-fPIC", "-Wl,-z,now", jobs.ROOT / "tests/compiled.c", "-o"]
    jobs.run([*command, folder / "compiled.so"])
    jobs.run([*command, folder / "tool.so", "-DTOOL"])
    return folder


@pytest.fixture
def run(built):
    def start(source, *options, ranks=2, start=START, **more):
        program = jobs.script(built, start + source.replace("\n        ", "\n").lstrip("\n"))
        return jobs.mpiexec(ranks, *RUN, *options, program, cwd=built, **more)

    return start


def report(done, start):
    """Its lines, without the padding."""
    assert done.stderr.count(start) == 1, done.stderr
    text = start + done.stderr.partition(start)[2]
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_calls_are_declared_as_in_mpis_header():
    header = jobs.run(["sh", "-c", "echo '#include <mpi.h>' | mpicc -E -P -x c -"]).stdout
    declared = dict(re.findall(r"\bint (MPI_\w+)\(((?:[^()]|\(\*\))*)\)", header))
    listed = (jobs.ROOT / "csrc/watch/calls.inc").read_text()
    types = {
        "c": "MPI_Comm", "f": "MPI_File", "w": "MPI_Win", "Co": r"MPI_Comm\*",
        "Fp": r"MPI_File\*", "Wq": r"MPI_Win\*", "rR": r"MPI_Request\*", "giOI": r"int\*",
        "dstuNk": "int", "n": "int|MPI_Count", "-": ".*",
    }  # fmt: skip
    names = {"d": "dest", "s": "source", "t": "(send)?tag", "u": "(recv)?tag", "g": "flag"}
    calls = re.findall(r'^(CALL|SIZED)\((\w+), \d+, \w+, "(.*)"\)', listed, re.MULTILINE)
    assert len(calls) > 100
    for form, name, roles in calls:
        large = [f"MPI_{name}_c"] if form == "SIZED" and "MPI_Send_c" in declared else []
        for function in f"MPI_{name}", *large:
            parameters = declared[function].split(",")
            assert len(parameters) == len(roles), function
            for role, parameter in zip(roles, parameters, strict=True):
                kind, called, array = re.fullmatch(
                    r"\s*(.*?)(\w+)(\[\])?\s*", parameter, re.S
                ).groups()
                wanted = next(pattern for some, pattern in types.items() if role in some)
                assert re.fullmatch(wanted, "".join(kind.split()) + "*" * bool(array)), function
                assert re.fullmatch(names.get(role, ".*"), called), function


def test_a_deadlock_across_languages(run):
    done = run("world.allreduce(1) if rank == 0 else c.sum()", check=False)
    assert done.returncode == 1
    assert report(done, "mpicoll.DeadlockError")[:3] == [
        "mpicoll.DeadlockError: ranks 0 and 1 wait for each other",
        "rank 0 allreduce job.py:4 in <module>",
        f"rank 1 MPI_Allreduce (collective 1) on {OWN} job.py:4 in <module>",
    ]


def test_a_communicator_that_compiled_code_hands_back(run):
    source = """
        comm = MPI.Comm.f2py(c.handle())
        comm.Barrier()
        comm.recv(source=0) if rank == 0 else c.barrier()
    """
    rows = report(run(source, check=False), "mpicoll.DeadlockError")
    assert rows[1] == f"rank 0 recv(source=0, tag=ANY) on {OWN} job.py:6 in <module>"
    assert rows[2].startswith("rank 1 MPI_Barrier") and OWN in rows[2]


@pytest.mark.slow
def test_an_exit_handler_that_waits_in_compiled_code_does_not_bring_a_second_report(run):
    source = """
        import atexit
        from mpicoll._launch import hooks
        hooks._ABORT = 60
        rank or atexit.register(c.barrier)
        world.recv(source=1 - rank)
    """
    assert run(source, check=False).stderr.count("mpicoll.DeadlockError") == 1


def test_a_wrong_tag_where_every_rank_holds_its_gil(run):
    source = """
        c.barrier(); c.barrier()
        if rank:
            c.send_to(1, 3); c.sum()
        else:
            c.receive_from(0, 4)
    """
    assert report(run(source, check=False), "mpicoll.DeadlockError")[1:4] == [
        f"rank 0 MPI_Waitall for MPI_Recv_init(source=0, tag=4) on {OWN} job.py:8 in <module> "
        "unmatched: tag 3 from rank 1",
        f"rank 1 MPI_Allreduce (collective 3) on {OWN} job.py:6 in <module>",
        f"Last calls of rank 1: MPI_Barrier (2 times) (collectives on {OWN})",
    ]


def test_compiled_code_that_starts_mpi_for_one_thread(run):
    start = 'import ctypes; c = ctypes.PyDLL("./compiled.so"); c.start(); c.prepare()\n'
    source = "c.barrier() if c.rank() else c.sum()"
    rows = report(run(source, start=start, check=False), "mpicoll.DeadlockError")
    assert rows[1].startswith("rank 0 MPI_Allreduce") and rows[2].startswith("rank 1 MPI_Barrier")


@pytest.mark.slow
def test_files_and_windows_have_their_own_collectives(run):
    source = """
        grid = world.Create_cart([2])
        file = MPI.File.Open(grid, "a", MPI.MODE_CREATE | MPI.MODE_RDWR)
        window = MPI.Win.Allocate(8, comm=grid)
        window.Free() if rank else file.Close()
    """
    rows = report(run(source, check=False), "mpicoll.DeadlockError")
    assert rows[1].startswith("rank 0 MPI_File_close (collective 1) on Cart_create()#3.File_open()")
    assert rows[2].startswith("rank 1 MPI_Win_free (collective 1) on Cart_create()#3.Win_allocate")


@pytest.mark.slow
def test_across_hosts(built):
    if reason := hosts.missing() or (jobs.is_open_mpi() and "the two hosts use MPICH's launcher"):
        pytest.skip(reason)
    with hosts.two_hosts() as pair:

        def run(source, **options):
            program = jobs.script(built, START.replace("./", f"{built}/") + source)
            return jobs.run([*pair.mpiexec(1), sys.executable, *RUN, program], **options)

        done = run("(c.send_to(1, 3), c.sum()) if rank else c.receive_from(0, 4)", check=False)
        assert report(done, "mpicoll.DeadlockError")[1].endswith("unmatched: tag 3 from rank 1")
        done = run("c.sum()", env={"MPI4PY_RC_THREAD_LEVEL": "funneled"})
        assert report(done, "mpicoll: ")[0].endswith("between nodes that needs MPI_THREAD_MULTIPLE")


def test_a_serial_stand_in_for_mpi_keeps_its_own_calls(run, built):
    """As MUMPS has, in Ipopt."""
    stand_in = "int MPI_Init(void* a, void* b) { return 7; } int f() { return MPI_Init(0, 0) + 1; }"
    source = jobs.script(built, stand_in, "serial.c")
    jobs.run(["cc", "-shared", "-fPIC", source, "-o", built / "serial.so"])
    start = 'import ctypes, sys; print(ctypes.CDLL("./serial.so").f(), "mpi4py" in sys.modules)\n'
    assert run("", ranks=1, start=start + START).stdout == "8 False\n"


@pytest.mark.slow
def test_a_rank_that_has_ended_and_a_call_through_ctypes(run):
    source = "rank and ctypes.PyDLL(MPI.__file__).MPI_Barrier(ctypes.c_void_p(world.handle))"
    title, _, row, *_ = report(run(source, check=False), "mpicoll.DeadlockError")
    assert title.endswith("rank 1 waits for rank 0, which has ended")
    assert row == "rank 1 MPI_Barrier (collective 3) job.py:4 in <module>"  # After two splits.


def test_a_timeout_ends_a_master_that_polls(run):
    source = "c.send_to(1, 3) if rank else None; c.poll_for(4)"
    rows = report(run(source, "--timeout", "1.5", check=False), "mpicoll.CommTimeout")
    assert rows[0].endswith("every rank waits, and no call has completed anywhere for 1.5 s")
    assert rows[1] == (
        f"rank 0 polls MPI_Iprobe(source=ANY, tag=4) on {OWN} job.py:4 in <module> "
        "unmatched: tag 3 from rank 1"
    )


@pytest.mark.slow
def test_a_timeout_ends_a_compiled_call_that_waits_for_a_slow_rank(run):
    done = run("c.sum() if rank else time.sleep(600)", "--timeout", "1", check=False)
    title, *rows = report(done, "mpicoll.CommTimeout")[:3]
    assert title.endswith("MPI_Allreduce timed out after 1 s on rank 1")
    assert "rank 0 is not waiting" in rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("poll", "shown"),
    [
        ("world.Iprobe(tag=4)", "MPI_Iprobe(source=ANY, tag=4)"),
        ("request.Test()", "MPI_Test for MPI_Irecv(source=1, tag=4)"),
        ("handle.done()", "recv(source=1, tag=4)"),
        ("comm.probe(1, tag=4, timeout=0)", "probe(source=1, tag=4)"),
    ],
)
def test_a_standstill_is_reported_once_and_the_job_goes_on(run, poll, shown):
    source = f"""
        import mpicoll, os
        comm, request = mpicoll.init(), world.irecv(source=1, tag=4)
        handle, began = comm.start.recv(1, tag=4), time.monotonic()
        if rank:
            world.send(1, 0, tag=3); comm.send(1, 0, tag=3); world.recv(source=0)
        else:
            while not {poll} and time.monotonic() < began + 16:
                time.sleep(0.01)
            world.send(world.recv(tag=3), 1); comm.recv(1, tag=3)
        request.Cancel(); request.Wait(); print("went on")
    """
    done = run(source)
    rows = report(done, "mpicoll: every rank waits, and no call has completed anywhere for 1")
    assert rows[1].startswith(f"rank 0 polls {shown} job.py:1")
    assert rows[1].endswith("unmatched: tag 3 from rank 1, sent at job.py:8")
    assert rows[2] == "rank 1 recv(source=0, tag=ANY) job.py:8 in <module>"
    assert done.stdout.count("went on") == 2


@pytest.mark.slow
def test_correct_programs_that_stand_still_are_left_alone(run):
    source = """
        import signal
        c.reduce_slowly()

        free = ctypes.CDLL("./compiled.so")  # Another thread sends late.
        if rank:
            threading.Timer(3, free.send_to, [1, 5]).start()
        else:
            c.receive_from(0, 5)
        free.barrier()

        signal.signal(signal.SIGALRM, lambda *_: c.send_to(1, 6))  # So does a signal's handler.
        if rank:
            signal.alarm(3); world.recv(source=0)
        else:
            c.receive_from(0, 6); world.send(1, 1)

        began = time.monotonic()  # Ranks that work, and only peek at their messages.
        while time.monotonic() < began + 7 and not world.Iprobe(tag=9):
            sum(range(2_000_000))
    """
    assert "mpicoll" not in run(source, "--timeout", "5").stderr


def test_other_tools_and_child_processes_are_unaffected(run, built):
    source = """
        import os, subprocess
        c.barrier()
        maps = subprocess.run(["cat", "/proc/self/maps"], capture_output=True, text=True).stdout
        rank or print(os.environ["LD_PRELOAD"], "tool.so" in maps, "/watch." in maps, flush=True)
        if not os.fork():
            os._exit(0)
        os.wait()
        world.Allreduce(MPI.IN_PLACE, [bytearray(8), MPI.INT])
        c.sum() if rank else world.Barrier()
    """
    tool = str(built / "tool.so")
    program = jobs.script(built, START + source.replace("\n        ", "\n"))
    command = ["mpiexec", "-n", 2, "env", f"LD_PRELOAD={tool}", sys.executable, *RUN, program]
    done = jobs.run(command, cwd=built, check=False)
    assert f"{tool} True False" in done.stdout
    assert done.stdout.count("the tool saw a barrier") >= 2
    assert "MPI_Allreduce" in report(done, "mpicoll.DeadlockError")[2]


def test_address_sanitizer_stays_first(tmp_path):
    runtime = jobs.run(["cc", "-print-file-name=libasan.so"]).stdout.strip()
    if not Path(runtime).exists():
        pytest.skip("the compiler has no AddressSanitizer")
    source = (
        "import os; print(os.environ['LD_PRELOAD'], '/watch.' in open('/proc/self/maps').read())"
    )
    env = {"LD_PRELOAD": f"{runtime} libm.so.6", "ASAN_OPTIONS": "detect_leaks=0"}
    done = jobs.run([sys.executable, *RUN, jobs.script(tmp_path, source)], env=env)
    assert done.stdout == f"{runtime} libm.so.6 True\n"


def test_only_what_mpi_has_is_exported(run):
    source = """
        from mpicoll._diagnosis import preloaded
        process, has_it = ctypes.CDLL(None), hasattr(ctypes.CDLL(MPI.__file__), "PMPI_Bcast_c")
        assert bool(process.dlsym(None, b"MPI_Bcast_c")) == has_it
        assert has_it or not hasattr(process, "MPI_Bcast_c")
        before = preloaded.mpi_calls()
        c.sum(); c.sum(); world.Allreduce(MPI.IN_PLACE, [bytearray(8), MPI.INT]); world.bcast(1)
        assert dict(preloaded.mpi_calls().items() - before.items()) == {"MPI_Allreduce": 2}
    """
    run(source)


@pytest.mark.parametrize("is_there", [True, False])
def test_a_library_in_an_odd_folder_or_none(tmp_path, is_there):
    folder = tmp_path / "a b:$LIB"
    folder.mkdir()
    if is_there:
        shutil.copy(Path(engine.__file__).with_name("watch.lazy.so"), folder)
    program = jobs.script(tmp_path, "import os; print(os.environ.get('LD_PRELOAD'))")
    start = (
        f"from mpicoll._core import engine; engine.__file__ = {str(folder / 'engine.so')!r}; "
        "from mpicoll._tools.cli import main; main()"
    )
    done = jobs.run([sys.executable, "-c", start, "run", program])
    line = "mpicoll: waits in compiled code are not watched: its library was not preloaded\n"
    assert (done.stdout, done.stderr) == ("None\n", "" if is_there else line)


@pytest.mark.slow
def test_the_benchmark_runs():
    done = jobs.mpiexec(2, *RUN, "-m", "mpicoll", "bench", "--suite", "watched", "--quick")
    assert "MPI_Send and MPI_Recv" in done.stdout


# The rules of the proof, on made-up records of a job whose ranks share one communicator.


def message(kind, peer, tag=0, items=1, comm=1):
    return Transfer("MPI_Any", kind, comm, 0, peer, tag, items)


def collective(call, number=1, kind="collective"):
    return Transfer(call, kind, 1, number, -2, 0, 1)


def thread(*transfers, **fields):
    call = "MPI_Wait" if transfers else ""
    return Thread(1, "python", True, call, transfers, None, False, 0, False, 0, ())._replace(
        **fields
    )


def still(*threads, made=(), pending=(), **fields):
    """``made`` has each rank's collectives, from the last backwards."""
    records = {}
    for rank, own in enumerate(threads):
        calls = made[rank] if made else ()
        comms = {1: Comm(1, "", rank, len(threads), False, len(calls), calls, ())}
        own, requests = own if isinstance(own, list) else [own], pending[rank] if pending else ()
        records[rank] = Record(0, rank, 0, 2000, 0, 0, own, requests, comms)._replace(**fields)
    return Standstill(records)


def test_what_can_never_complete():
    def holds(*threads, **more):
        return still(*threads, **more).nothing_can_complete(soon=600)

    first, second = thread(message("receive", 1)), thread(message("receive", 0))
    assert holds(first, second)
    assert not holds(first, second._replace(polling=True))
    assert not holds(first, second, pending=[(), [message("send", 0)]])
    assert holds(first, second, pending=[(), [message("send", 0, tag=5)]])
    assert holds(first, second, pending=[(), [message("send", 0, tag=5, comm=9)]])
    assert not holds(first, second, pending=[(), [message("send", 1, comm=9)]])
    assert not holds(thread(message("receive", -1, -1)), thread(message("send", 0, tag=5)))
    assert not holds(first, thread(message("receive", 0, items=1 << 30)))
    assert not holds(first, thread(message("receive", 0, comm=0)))
    assert not holds(first, thread(message("other", -2)))

    bcast, barrier = thread(collective("Bcast")), thread(collective("Barrier"))
    assert holds(bcast, second, made=[["Bcast"], []])
    assert not holds(bcast, second, made=[["Bcast"], ["Bcast"]])
    assert holds(bcast, barrier, made=[["Bcast"], ["Barrier"]])
    assert not holds(
        bcast, thread(collective("Barrier", 2)), made=[["Bcast"], ["Barrier", "Bcast"]]
    )
    assert not holds(thread(collective("N", kind="neighborhood")), second, made=[["N"], []])

    assert still(first, thread(message("receive", 0, comm=0))).may_await_others()
    assert not still(first, second).may_await_others()

    own = Published("recv", only_peers_can_end=True)
    assert holds(first, thread(published=own))
    assert not holds(first, thread(published=own._replace(remaining=30)))
    assert not holds(first, thread(published=own._replace(only_peers_can_end=False)))
    assert still(first, thread(message("receive", -1))).markers() == {0: {1}, 1: {0, 1}}


def test_which_threads_are_at_rest():
    def rests(before, after=None, **fields):
        waiting = thread(message("receive", 0))
        earlier, last = (
            still([waiting, each._replace(task=2)], **fields) for each in (before, after or before)
        )
        return last.is_at_rest(earlier, earlier)

    parked, own = thread(parked=True), thread(published=Published("recv"))
    assert rests(parked) and not rests(parked, parked._replace(switches=1))
    assert not rests(parked, markers=1) and not rests(parked, alarm_ms=3000)
    assert not rests(thread()) and rests(thread(stack=[Place("/lib/tqdm/_monitor.py", 1, "run")]))
    assert not rests(own) and rests(own, own._replace(polls=2))


def test_a_job_of_12_800_ranks_needs_one_marker_and_two_rows():
    ranks = 12_800
    waits = [thread(message("receive", 1)), *[thread(collective("Barrier"))] * (ranks - 1)]
    job = still(*waits, made=[[], *[["Barrier"]] * (ranks - 1)])
    assert job.nothing_can_complete(600) and job.markers() == {1: {0}}
    assert [row.split()[1] for row in job.table().splitlines()] == ["0", "1-12799"]
