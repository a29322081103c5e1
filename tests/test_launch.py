"""Starting MPI: wrong launches, time limits, interfaces and child processes."""

import os
import sys
from pathlib import Path
from unittest import mock

import jobs
import mpi4py
import pytest

from mpicoll import LaunchError
from mpicoll._launch import launchers, library
from mpicoll._launch.launchers import find_launcher
from mpicoll._launch.network import use_interface

SIZE = "import mpicoll; print(mpicoll.init().size)"

# What the other family's mpiexec gives its second process.
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "2", "PMIX_RANK": "1", "PMIX_NAMESPACE": "job"}


def python(source, **options):
    return jobs.run([sys.executable, "-c", source], **options)


def test_another_librarys_launcher_is_refused_unless_ranks_are_independent():
    env, launcher, name = (
        (HYDRA, "Hydra's mpiexec (MPICH or Intel MPI)", "Open MPI")
        if jobs.is_open_mpi()
        else (OPEN_MPI, "Open MPI's mpiexec", "MPICH")
    )
    done = python(SIZE, env=env, check=False)
    assert done.returncode == 1
    for words in (
        f"LaunchError: init: {launcher} started 2 processes, but each is rank 0 of 1",
        f"the MPI library, {name}",
        "the library's own mpiexec",
        "MPICOLL_INDEPENDENT=1",
    ):
        assert words in done.stderr
    assert python(SIZE, env={**env, "MPICOLL_INDEPENDENT": "1"}).stdout == "1\n"


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}, None),
        ({"SLURM_STEP_NUM_TASKS": "4"}, ("srun --mpi=none", 4)),
        ({"SLURM_STEP_NUM_TASKS": "4", "PMIX_RANK": "0"}, ("srun --mpi=pmix", 4)),
        ({"SLURM_STEP_NUM_TASKS": "4", "OMPI_COMM_WORLD_SIZE": "1"}, ("Open MPI's mpiexec", 1)),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, env, expected):
    monkeypatch.setattr(os, "environ", env)
    launcher = find_launcher()
    assert (launcher and launcher[:2]) == expected


def test_a_new_step_is_no_child_even_with_the_same_pmi_variables(monkeypatch):
    cray = {"PMI_JOBID": "7", "PMI_RANK": "0", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
    monkeypatch.setattr(os, "environ", cray)
    launchers.take_place(None, None, alone=False)
    assert launchers.place_is_taken(None, None)
    cray["SLURM_STEP_ID"] = "1"
    assert not launchers.place_is_taken(None, None)


def test_independent_processes_may_launch_whole_jobs(job):
    source = f"""
        import subprocess, sys, mpicoll
        size = mpicoll.init().size
        command = ["mpiexec", "-n", "2", sys.executable, "-c", {SIZE!r}]
        print(size, *subprocess.check_output(command, text=True).split())
    """
    env = {"MPICOLL_INDEPENDENT": "1"}
    assert job(2, SIZE, env=env).stdout == "1\n1\n"
    if not jobs.is_open_mpi():  # Its mpiexec refuses to run within another.
        assert job(2, source, env=env).stdout == "1 2 2\n" * 2


@pytest.mark.parametrize(
    ("version", "name"),
    [
        ("MPICH Version:\t4.2.1\nMPICH Release date: 2024", "MPICH 4.2.1"),
        ("Open MPI v4.1.6, package: Open MPI\0", "Open MPI 4.1.6"),
        (
            "MPI VERSION    : CRAY MPICH version 8.1.28.15 (ANL base 3.4a2)\nMPI BUILD INFO : Wed",
            "CRAY MPICH version 8.1.28.15 (ANL base 3.4a2)",
        ),
    ],
)
def test_libraries_are_named_in_their_own_words(monkeypatch, version, name):
    monkeypatch.setattr(library, "load_mpi", lambda: mock.Mock(Get_library_version=lambda: version))
    assert library.library_name() == name


@pytest.mark.skipif(
    not any(Path(mpi4py.__file__).parent.glob("MPI.mpich*")), reason="mpi4py is linked to its MPI"
)
def test_no_mpi_library_is_explained():
    done = python(SIZE, env={"MPI4PY_LIBMPI": "/nowhere/libmpi.so"}, check=False)
    assert "LaunchError: init: mpi4py cannot load an MPI library" in done.stderr
    assert "mpicoll[mpich]" in done.stderr


def test_init_after_finalize_is_refused():
    done = python(f"from mpi4py import MPI; MPI.Finalize(); {SIZE}", check=False)
    assert "LaunchError: init: MPI has been finalised" in done.stderr


def test_the_program_may_finalise_the_mpi_that_mpicoll_started(job):
    source = """
        import mpicoll
        comm = mpicoll.init()
        from mpi4py import MPI
        comm.print(MPI.Query_thread() == MPI.THREAD_MULTIPLE, comm.allreduce(1))
        MPI.Finalize()
    """
    assert job(2, source).stdout == "True 2\n"


@pytest.mark.parametrize("start", ["", "from mpi4py import MPI"], ids=["MPI", "mpicoll"])
def test_init_timeout_bounds_the_start(job, start):
    source = f"""
        import os, time, mpicoll
        {start}
        if "1" in (os.environ.get("PMI_RANK"), os.environ.get("PMIX_RANK")):
            time.sleep(600)
        mpicoll.init(init_timeout=1, abort_on_error=True)
    """
    done = job(2, source, check=False)
    assert done.returncode
    expected = "not all 2 ranks have called init" if start else "Init) did not finish within 1 s"
    assert expected in done.stderr


def test_iface_leaves_the_users_choices_alone(monkeypatch):
    own = {"UCX_NET_DEVICES": "mlx5_0:1", "OMPI_MCA_btl_tcp_if_exclude": "docker0"}
    monkeypatch.setattr(os, "environ", dict(own))
    use_interface("lo")
    assert os.environ.items() >= own.items()
    assert os.environ["NCCL_SOCKET_IFNAME"] == os.environ["FI_TCP_IFACE"] == "lo"
    assert "OMPI_MCA_btl_tcp_if_include" not in os.environ


def test_freeing_memory_leaks_none_in_mpi(job):
    source = """
        import mmap, mpicoll
        from mpicoll._tools.bench.memory import resident

        comm = mpicoll.init()
        before = resident("RssAnon")
        for _ in range(100_000):
            mmap.mmap(-1, 65536).close()
        comm.print(comm.allreduce(resident("RssAnon") - before, "max"))
    """
    assert int(job(2, source).stdout) < 7 << 20  # UCX, left to itself, would keep 14 MiB.


def test_an_unknown_iface_is_refused():
    with pytest.raises(LaunchError, match=r"no network interface 'ib9'.*\blo\b"):
        use_interface("ib9")


def test_a_child_mpiexec_works_after_import(tmp_path):
    child = jobs.script(tmp_path, "import mpicoll; comm = mpicoll.init(); comm.print(comm.size)")
    command = ["mpiexec", "-n", "2", sys.executable, str(child)]
    assert python(f"import mpicoll, subprocess; subprocess.run({command})").stdout == "2\n"


def test_children_leave_the_job_unharmed(job):
    source = """
        import multiprocessing, os, subprocess, sys, warnings, mpicoll

        def refused(call):
            try:
                call()
            except mpicoll.Error:
                sys.exit(7)

        def status(method, *arguments, target):
            child = multiprocessing.get_context(method).Process(target=target, args=arguments)
            child.start()
            child.join()
            return child.exitcode

        if __name__ == "__main__":
            comm = mpicoll.init()
            comm.barrier()
            statuses = []
            if comm.rank == 1:
                for ending in ("sys.exit(0)", "sys.exit(3)", "1 / 0", "refused(comm.barrier)"):
                    if not (pid := os.fork()):
                        exec(ending)
                        sys.exit(99)
                    statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                statuses.append(status("fork", lambda: comm.allreduce(1.0), target=refused))
                statuses.append(status("fork", mpicoll.init, target=refused))
                statuses.append(status("spawn", 5, target=sys.exit))
                statuses.append(status("spawn", mpicoll.init, target=refused))
                alone = "import mpicoll; exit(10 + mpicoll.init().size)"
                env = {**os.environ, "MPICOLL_INDEPENDENT": "1"}
                statuses.append(subprocess.run([sys.executable, "-c", alone], env=env).returncode)
            comm.print(statuses, comm.allreduce(1), rank=1)
    """
    done = job(2, source)
    assert done.stdout == "[0, 3, 1, 7, 7, 7, 5, 7, 11] 2\n"
    assert "ends the job" not in done.stderr


@pytest.mark.parametrize(
    ("statement", "env"),
    [
        ("print(*words)", {}),
        ("comm.print(*words, rank=comm.rank)", {"PYTHONUNBUFFERED": "1"}),
    ],
    ids=["print", "comm.print unbuffered"],
)
def test_lines_printed_at_once_stay_whole(job, monkeypatch, statement, env):
    """Many tests rely on this, whatever the environment that they are run from."""
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    source = f"""
        import mpicoll
        comm = mpicoll.init()
        words = [comm.rank] * 10
        for _ in range(100):
            comm.barrier()
            {statement}
    """
    lines = job(3, source, env=env).stdout.splitlines()
    assert sorted(lines) == [" ".join(rank * 10) for rank in "012" for _ in range(100)]
