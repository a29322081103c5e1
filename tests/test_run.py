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
    assert run(2, source, check=False).returncode == 3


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
