"""`mpicoll run` runs a program as python does, with its communicators checked."""

import importlib.util
import json
import os
import sys

import jobs
import pytest

RUN = ("-m", "mpicoll", "run")


@pytest.fixture
def run(tmp_path):
    def start(ranks, source, *options, **more):
        return jobs.mpiexec(
            ranks, *RUN, *options, jobs.script(tmp_path, source), cwd=tmp_path, **more
        )

    return start


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"]])
def test_the_program_sees_what_it_would_under_python(tmp_path, program):
    source = """
        import os, sys
        print(__name__, __file__, __spec__ and __spec__.name, sorted(globals()), sys.argv, sys.path)
        print(os.environ["PYTHONPATH"], sys.modules["sitecustomize"].own, "numpy" in sys.modules)
        def fail():
            raise KeyError("the cause")
        fail()
    """
    jobs.script(tmp_path, source)
    (tmp_path / "site").mkdir()
    jobs.script(tmp_path / "site", "own = 'the site'", "sitecustomize.py")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    words = [*program, "--timeout", "-m", "--", "a b", "-h"]
    plain, wrapped = (
        jobs.run(
            [sys.executable, *way, *words], cwd=tmp_path, env={"PYTHONPATH": path}, check=False
        )
        for way in ((), RUN)
    )
    assert "the site False" in plain.stdout and "the cause" in plain.stderr
    assert (wrapped.returncode, wrapped.stdout, wrapped.stderr) == (1, plain.stdout, plain.stderr)


@pytest.mark.parametrize(
    "words", [[], ["-m"], ["--timeout", "0", "a.py"], ["--timeout", "nan", "a"]]
)
def test_bad_commands_are_refused(words):
    done = jobs.run([sys.executable, *RUN, *words], check=False)
    assert done.returncode == 2
    assert "mpicoll run: error:" in done.stderr


def test_mpi4pys_settings_are_honoured_and_exit_handlers_may_communicate(run):
    source = """
        import atexit, pickle, time, mpi4py

        @atexit.register
        def last():
            time.sleep(2 * MPI.COMM_WORLD.rank)
            assert MPI.COMM_WORLD.sendrecv(1, 1 - MPI.COMM_WORLD.rank) == 1
            MPI.Finalize()
            print("finalised")

        mpi4py.rc.initialize = False
        from mpi4py import MPI
        assert not MPI.Is_initialized()
        assert MPI.Init_thread(MPI.THREAD_FUNNELED) == MPI.Query_thread() == MPI.THREAD_FUNNELED
        world = MPI.COMM_WORLD
        assert type(world) is MPI.Intracomm and pickle.loads(pickle.dumps(world)) is world
        try:
            world.bcast(None, root=world.rank)
        except Exception as error:
            print(type(error).__name__)
    """
    assert sorted(run(2, source).stdout.split()) == ["MismatchError"] * 2 + ["finalised"] * 2


def test_an_exit_status_ends_the_job(run):
    source = """
        import sys
        from mpi4py import MPI
        sys.exit(3) if MPI.COMM_WORLD.rank else MPI.COMM_WORLD.recv()
    """
    done = run(2, source, check=False)
    assert done.returncode == 3 and "has ended with status 3" in done.stderr


def test_ranks_that_all_exit_with_a_status_may_finish_their_work(run, tmp_path):
    source = """
        import sys, time
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 0:
            time.sleep(3)
            open("report", "w").write("written")
        sys.exit(1)
    """
    done = run(2, source, check=False)
    assert (done.returncode, (tmp_path / "report").read_text()) == (1, "written")
    assert "mpicoll" not in done.stderr


def test_what_mpicoll_needs_for_itself_stays_out_of_the_programs_way(run, tmp_path):
    for name in "secrets", "random", "logging":
        jobs.script(tmp_path, "own = True", f"{name}.py")
    source = """
        import json, os, sys, threading, time, random
        from mpi4py import MPI
        import secrets, logging
        assert secrets.own and logging.own and random is sys.modules["random"]
        assert threading.active_count() == 1 and "numpy" not in sys.modules

        node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        os.environ["OMP_NUM_THREADS"] = str(node.allreduce(1) - 1)
        from numpy.linalg import norm
        import threadpoolctl
        assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} <= {1}

        dumps = lambda obj, protocol=None: json.dumps(obj).encode()
        MPI.pickle.__init__(dumps, lambda buffer: json.loads(buffer.tobytes()))
        time.sleep(1.5 * node.rank)
        print(node.send((1, 2), 0) if node.rank else node.recv(source=1), node.bcast((3,)))
    """
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "")
    done = run(2, source, env=threads)
    assert (sorted(done.stdout.splitlines()), done.stderr) == (["None [3]", "[1, 2] [3]"], "")


def test_every_object_for_an_intracommunicator_is_checked(run):
    source = """
        import ctypes, numpy as np
        from mpi4py import MPI
        from mpi4py.util import pkl5
        world, library = MPI.COMM_WORLD, ctypes.CDLL(MPI.__file__)

        def compiled_dup():
            handle = ctypes.c_void_p()
            library.MPI_Comm_dup(ctypes.c_void_p(world.handle), ctypes.byref(handle))
            return MPI.Comm.fromhandle(handle.value), handle

        def check(comm):
            (pkl5.Intracomm(comm) if world.rank else comm).Barrier()
            try:
                comm.allreduce(1) if world.rank else MPI.Comm.f2py(comm.py2f()).Barrier()
            except Exception as error:
                world.rank or print(type(error).__name__)

        check(world)
        for _ in range(2):  # MPI may use the handle again.
            comm, handle = compiled_dup()
            check(comm)
            assert library.MPI_Comm_free(ctypes.byref(handle)) == 0
        assert world.Split(world.rank).allreduce(1) == 1
        later, request = world.Idup()
        request.Wait()
        check(later)
        check(world.Split(world.rank).Create_intercomm(0, world, 1 - world.rank).Merge())
    """
    done = run(2, source)
    assert (done.stdout.split(), done.stderr) == (["MismatchError"] * 5, "")


STARTED_IN_C = """
    import ctypes, importlib.util, os, sys, mpi4py
    library = ctypes.CDLL(importlib.util.find_spec("mpi4py.MPI").origin)
"""


def test_mpi_may_be_started_by_compiled_code(run):
    source = """
    mpi4py.rc.initialize = False
    from mpi4py import MPI
    import numpy as np
    library.MPI_Init(None, None)
    MPI.COMM_WORLD.Bcast(np.zeros(3, "i8" if MPI.COMM_WORLD.rank else "f8"))
    """
    assert "MismatchError" in run(2, STARTED_IN_C + source, check=False).stderr
    source = """
    library.MPI_Init(None, None)
    assert "mpi4py.MPI" not in sys.modules
    if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "0":
        from mpi4py import MPI
        print(MPI.COMM_WORLD.size, MPI.COMM_WORLD.Get_errhandler() == MPI.ERRORS_RETURN)
    library.MPI_Finalize()
    """
    assert run(2, STARTED_IN_C + source).stdout == "2 True\n"


def test_a_failure_names_the_collective_in_which_lines_differed(run):
    source = """
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        comm.bcast(0) if comm.rank else (
            comm.bcast(0))
        if comm.rank == 0:
            comm.bcast("title")
        steps = comm.bcast(10)
        size = comm.bcast(20)
        steps + size
    """
    report = run(2, source, check=False).stderr
    rows = report.partition("lines differed in collective 2, a possible cause\n")[2].splitlines()
    assert "TypeError" in report and "job.py:6" in rows[0] and "job.py:7" in rows[1], report


def test_a_last_call_that_no_rank_waited_for_is_compared(run):
    source = """
        from mpi4py import MPI
        for step in range(3 + MPI.COMM_WORLD.rank):
            MPI.COMM_WORLD.gather(step)
    """
    done = run(2, source, check=False)
    assert done.returncode and "ranks disagree in collective 4: call" in done.stderr
    assert "made no more" in done.stderr and "job.py:3" in done.stderr


@pytest.mark.parametrize("change", ['mpi4py.__version__ = "5.0.0"', "del MPI._addressof"])
def test_an_unknown_mpi4py_runs_unchecked_and_says_so(run, change):
    source = f"""
        import mpi4py
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        from mpi4py import MPI
        {change}
        MPI.Init()
        print(MPI.COMM_WORLD.allreduce(1), hasattr(MPI.Comm.bcast, "original"))
    """
    done = run(2, source)
    assert done.stdout == "2 False\n" * 2
    assert done.stderr.count("mpi4py's calls are not checked") == 1


def test_strict_finds_what_mpi_lets_pass(run):
    source = f"""
        import sys
        from mpi4py import MPI
        import mpicoll
        sys.path.insert(0, {str(jobs.ROOT / "benchmarks")!r})
        import mpi4py_programs as programs

        for name in "tags_out_of_order null_peers short_message_in_long_buffer".split():
            programs.CORRECT[name](MPI.COMM_WORLD)
        for name in "other_datatype buffer_changed_before_wait".split():
            try:
                programs.WRONG["message_" + name](MPI.COMM_WORLD)
            except mpicoll.Error as error:
                print(error, flush=True)
        comm, x = MPI.COMM_WORLD, programs.np.zeros(4)
        comm.Irecv(x, 1 - comm.rank)
        for buffer in x[3:], [x.copy(), 5, "d"]:
            try:
                comm.Send(buffer, 1 - comm.rank)
            except mpicoll.Error as error:
                print(error, flush=True)
        comm.Barrier()
    """
    done = run(2, source, "--strict", check=False)
    for words in (
        "32 bytes of int64",
        "was changed while",
        "overlaps that of the Irecv",
        "8 bytes past",
    ):
        assert words in done.stdout, done.stderr
    assert done.returncode and "never completed\n  Irecv at job.py:15" in done.stderr


def test_a_program_may_use_mpicoll_too(run):
    source = """
        import mpicoll
        comm = mpicoll.init()
        from mpi4py import MPI
        with mpicoll.init(MPI.COMM_WORLD.Dup()) as other:
            comm.print(comm.allreduce(1), other.allreduce(2), MPI.COMM_WORLD.allreduce(3))
    """
    assert run(2, source).stdout == "2 4 6\n"


@pytest.mark.parametrize("call", ["Barrier()", "recv(source=1)"])
def test_a_timeout_names_the_slow_rank(run, call):
    source = f"""
        import time
        from mpi4py import MPI
        time.sleep(600) if MPI.COMM_WORLD.rank else MPI.COMM_WORLD.{call}
    """
    report = run(2, source, "--timeout", "0.5", check=False).stderr
    assert "mpicoll.CommTimeout" in report and "timed out after 0.5 s: rank 1 did not" in report
    assert "raise --timeout" in report


def test_same_line(run):
    source = """
        from mpi4py import MPI
        if MPI.COMM_WORLD.allreduce(1) and MPI.COMM_WORLD.rank:
            MPI.COMM_WORLD.allreduce(1)
        else:
            MPI.COMM_WORLD.allreduce(1)
    """
    report = run(2, source, "--same-line", check=False).stderr
    assert "ranks disagree in collective 2: source line" in report
    assert "job.py:3" in report and "job.py:5" in report


def test_a_trace_gives_time_by_line_and_the_late_rank(run, tmp_path):
    source = """
        import time, numpy as np
        from mpi4py import MPI
        comm, x = MPI.COMM_WORLD.Dup(), np.ones(1000)
        for step in range(3):
            time.sleep(comm.rank / 2)
            comm.Allreduce(MPI.IN_PLACE, x)
            comm.Recv(x, 1) if comm.rank == 0 else comm.Isend(x, 0).Wait()
            assert comm.bcast(step) == step and comm.allreduce(1) == 2
        assert x.tolist() == [8] * 1000
    """
    run(2, source, "--trace", "trace")
    command = [sys.executable, "-m", "mpicoll", "trace", tmp_path / "trace", "--json"]
    summary = json.loads(jobs.run(command).stdout)
    lines = {(line["call"], line["line"]): line for line in summary["lines"]}
    assert {("Dup", 3), ("Recv", 7), ("Isend", 7), ("Wait", 7), ("bcast", 8)} <= lines.keys()
    assert (lines["Allreduce", 6]["calls"], lines["Allreduce", 6]["bytes"]) == (6, 48000)
    assert lines["Allreduce", 6]["waiting"] > 0 < lines["Allreduce", 6]["moving"]
    late = next(rank for rank in summary["ranks"] if rank["rank"] == 1)
    assert late["late_at"] == f"Allreduce at {tmp_path / 'job.py'}:6"


def test_a_signal_tells_where_the_ranks_are(run):
    source = """
        import os, signal, sys, time
        from mpi4py import MPI; from mpicoll._diagnosis import reports
        comm, said = MPI.COMM_WORLD, [""]; reports.say = said.append
        comm.Barrier()
        while comm.rank == 0 and "waiting in" not in said[-1]:
            os.kill(os.getpid(), signal.SIGUSR2)
            for _ in range(25):
                time.sleep(0.1)
        print(comm.allreduce(said[-1]) * (1 - comm.rank), end="")
    """
    title, *rows, calls = run(2, source).stdout.splitlines()
    assert title == "mpicoll: where the ranks are"
    assert [" ".join(row.split()) for row in rows] == [
        "rank 0 running job.py:8 in <module>",
        "rank 1 waiting in allreduce job.py:9 in <module>",
    ]
    assert calls == "Last calls of ranks 0-1: Barrier at job.py:4"


@pytest.mark.slow
def test_futures_keep_working(tmp_path):
    source = """
        from mpi4py.futures import MPIPoolExecutor
        if __name__ == "__main__":
            with MPIPoolExecutor() as pool:
                print(sum(pool.map(abs, range(-50, 0))))
    """
    done = jobs.mpiexec(3, *RUN, "-m", "mpi4py.futures", jobs.script(tmp_path, source))
    assert (done.stdout, done.stderr) == ("1275\n", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "package"), [("fft", "mpi4py_fft"), ("pylops", "pylops_mpi"), ("petsc", "petsc4py")]
)
def test_real_packages_give_their_usual_answers(name, package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    program = jobs.ROOT / "benchmarks/packages.py", name, 2
    plain, wrapped = (jobs.mpiexec(2, *way, *program, timeout=200) for way in ((), RUN))
    assert float(wrapped.stdout.split()[0]) == float(plain.stdout.split()[0])


def test_a_constructor_that_raised_may_be_made_again(run):
    source = """
        import mpicoll, pytest
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        for make, bad, good in (world.Split, "x", 0), (world.Dup, 1, None):
            for failing in [0], [0, 0], [0, 1], [0, 0, 1]:
                for _ in range(failing.count(world.rank)):
                    pytest.raises(TypeError, make, bad)
                assert make(good).allreduce(1) == 2

        pytest.raises(TypeError, world.Split, "x")
        world.Barrier()
        with pytest.raises(mpicoll.MismatchError):  # Only a retry goes without a meeting.
            world.Split(0) if world.rank else world.Barrier()
    """
    run(2, source)
