"""Jobs under a real Slurm, and the scripts in slurm/."""

import json
import sys

import jobs
import numpy as np
import pytest
from processes import nothing_left, wait_until
from programs import COLLECTIVES, PLACES, assert_one_report, failing_job

import slurm

SCRIPTS = jobs.ROOT / "slurm"
SIZE = "import mpicoll; print(mpicoll.init().size)"

OPEN_MPI = jobs.is_open_mpi()
needs_pmi2 = pytest.mark.skipif(OPEN_MPI, reason="Open MPI cannot use srun --mpi=pmi2")


@pytest.fixture(scope="module")
def _cluster():
    if reason := slurm.missing():
        pytest.skip(reason)
    with slurm.cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = _cluster.shm_files()
    with nothing_left(monkeypatch):
        yield _cluster
        _cluster.clear()
    assert _cluster.shm_files() == before


@pytest.fixture
def srun(cluster, tmp_path):
    def run(options, source, **more):
        program = jobs.script(tmp_path, source)
        return cluster.run("srun", "--nodes=2", *options.split(), sys.executable, program, **more)

    return run


@pytest.fixture
def sbatch(cluster, tmp_path):
    """Submits a job, and gives its number and a function that reads its log."""

    def submit(*words, **options):
        number = cluster.run("sbatch", "--parsable", *words, **options).stdout.strip()
        log = tmp_path / f"slurm-{number}.out"
        return number, lambda: log.read_text() if log.exists() else ""

    return submit


def assert_completes(cluster, number, log):
    def state():
        return cluster.job(number)["JobState"]

    wait_until(lambda: state() in ("COMPLETED", "FAILED"), f"job {number} to end", timeout=200)
    assert state() == "COMPLETED", log()


@needs_pmi2
@pytest.mark.parametrize("placement", PLACES)
def test_collectives(srun, placement):
    options = f"--mpi=pmi2 --ntasks=4 --ntasks-per-node=2 --distribution={placement}"
    assert srun(options, COLLECTIVES, timeout=120).stdout.splitlines() == PLACES[placement]


@needs_pmi2
@pytest.mark.parametrize("failure", ["raise", "sys.exit"])
def test_a_failure_ends_the_step(srun, failure):
    done = srun("--mpi=pmi2 --ntasks=3", failing_job(failure), check=False)
    assert done.returncode
    assert_one_report(done, failure, 3)


@needs_pmi2
def test_a_kill_ends_the_step(srun):
    done = srun("--mpi=pmi2 --ntasks=3 --kill-on-bad-exit", failing_job("kill"), check=False)
    assert done.returncode
    assert "passed the barrier" not in done.stdout


@needs_pmi2
def test_a_rank_that_leaves_early_ends_the_step(srun):
    source = "import mpicoll; comm = mpicoll.init(); comm.rank == 2 or comm.barrier()"
    done = srun("--mpi=pmi2 --ntasks=3", source, check=False)
    assert done.returncode
    assert done.stderr.count("mpicoll.PeerError") == 1, done.stderr


@needs_pmi2
def test_slurm_can_read_the_longest_value_that_mpi_is_offered(srun):
    source = """
        import os
        from mpicoll._launch.slurm import short_pmi_values

        def ask(request):
            os.write(int(os.environ["PMI_FD"]), f"cmd={request}\\n".encode())
            answer = os.read(int(os.environ["PMI_FD"]), 4096).decode()
            return dict(word.split("=", 1) for word in answer.split())

        with short_pmi_values():
            ask("init pmi_version=1 pmi_subversion=1")
            value = "v" * (int(ask("get_maxes")["vallen_max"]) - 1)
            where = f"kvsname={ask('get_my_kvsname')['kvsname']} key={'k' * 63}"
            ask(f"put {where} value={value}")
        ask("barrier_in")
        print(ask(f"get {where}").get("value") == value)
        ask("finalize")
    """
    done = srun("--mpi=pmi2 --ntasks=2", source)
    assert done.stdout.split() == ["True", "True"]
    assert "error" not in done.stderr


@pytest.mark.parametrize("plugin", ["none", "pmi2"] if OPEN_MPI else ["none"])
def test_the_wrong_plugin_is_refused(srun, plugin):
    done = srun(f"--mpi={plugin} --ntasks=2", SIZE, check=False)
    assert done.returncode == 1
    assert f"srun --mpi={plugin} started 2 processes, but each is rank 0 of 1" in done.stderr
    assert f"Start the job with `srun --mpi={'pmix' if OPEN_MPI else 'pmi2'}`" in done.stderr


@pytest.mark.parametrize("plugin", ["none", "pmi2"])
def test_a_task_farm_can_opt_out(srun, plugin):
    source = f"{SIZE}; import os; assert os.environ['SLURM_STEP_NUM_TASKS'] == '2'"
    done = srun(f"--mpi={plugin} --ntasks=2", source, env={"MPICOLL_INDEPENDENT": "1"})
    assert done.stdout.split() == ["1", "1"]


def in_terminal(cluster, *command):
    source = "import pty, sys; pty.spawn(sys.argv[1:])"
    return cluster.run(sys.executable, "-c", source, *command).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "shell",
    ["salloc -n2 srun --interactive --preserve-env --pty", "srun -n2 --pty"],
    ids=["salloc", "srun"],
)
def test_a_terminal_is_one_rank_and_its_steps_are_checked(cluster, tmp_path, shell):
    python = f"{sys.executable} {jobs.script(tmp_path, SIZE.replace('print(', 'print(0, '))}"
    commands = f"test -t 0 && {{ {python}; srun --overlap -n2 {python}; }}; true"
    output = in_terminal(cluster, *shell.split(), "bash", "-c", commands)
    assert output.splitlines().count("0 1") == 1, output
    assert "srun --mpi=none started 2 processes, but each is rank 0 of 1" in output


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["srun -n2", "srun -n2 --mpi=pmi2", "mpiexec -n 2"])
@pytest.mark.parametrize("run", ["", "exec"])
def test_a_batch_job_owes_nothing_to_the_job_that_submits_it(cluster, tmp_path, launcher, run):
    if OPEN_MPI and "pmi2" in launcher:
        pytest.skip("Open MPI cannot use srun --mpi=pmi2")
    wrap = f"--wrap={run} {sys.executable} -c '{SIZE}'"
    source = f"""
        import os, subprocess, mpicoll
        rank = int(os.environ["SLURM_PROCID"]) if {launcher == "srun -n2"} else mpicoll.init().rank
        if rank == 0:
            subprocess.run(["sbatch", "--parsable", "-n1", "--output=log", {wrap!r}])
    """
    number = cluster.run(*launcher.split(), sys.executable, jobs.script(tmp_path, source)).stdout
    log = (tmp_path / "log").read_text
    assert_completes(cluster, number.strip(), log)
    assert log() == "1\n"


def test_a_step_owes_nothing_to_the_mpiexec_of_its_caller(cluster):
    stale = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}
    assert cluster.run("srun", "-n1", sys.executable, "-c", SIZE, env=stale).stdout == "1\n"


def test_doctor_reports_the_wrong_plugin_once(cluster):
    command = [sys.executable, "-m", "mpicoll", "doctor", "--json"]
    done = cluster.run("srun", "--ntasks=2", *command, check=False)
    assert done.returncode == 1
    (problem,) = [f for f in json.loads(done.stdout)["findings"] if f["status"] == "problem"]
    assert "srun --mpi=pmi" in problem["fix"]


def test_plain_python_in_a_batch_job_is_one_rank(cluster, sbatch):
    number, log = sbatch("--ntasks=4", f"--wrap=python -c '{SIZE}'")
    assert_completes(cluster, number, log)
    assert log() == "1\n"


@pytest.mark.slow
@needs_pmi2
def test_the_cpu_script(cluster, sbatch, tmp_path):
    source = "import sys, mpicoll; c = mpicoll.init(); c.print(c.size, c.node_count, sys.argv[1:])"
    number, log = sbatch(SCRIPTS / "cpu.sbatch", jobs.script(tmp_path, source), "two words")
    assert_completes(cluster, number, log)
    assert "4 2 ['two words']" in log()


@pytest.mark.slow
@needs_pmi2
def test_the_benchmark_script(cluster, sbatch, tmp_path):
    options = ["--case", "allreduce", "--sizes", "8", "--turns", "1", "--seconds", "0"]
    number, log = sbatch(SCRIPTS / "bench.sbatch", *options)
    assert_completes(cluster, number, log)
    assert "2 rank(s) on 2 node(s)" in log()
    assert "allreduce" in (tmp_path / f"bench-{number}.json").read_text()


@pytest.mark.slow
@needs_pmi2
def test_the_gpu_scripts_commands(cluster, sbatch, tmp_path):
    """The cluster has no GPUs to ask for, so this runs the script without that line."""
    lines = (SCRIPTS / "gpu.sbatch").read_text().splitlines(keepends=True)
    script = tmp_path / "gpu.sbatch"
    script.write_text("".join(line for line in lines if not line.startswith("#SBATCH --gpus")))
    number, log = sbatch("--ntasks-per-node=1", "--cpus-per-task=2", script, "-c", SIZE)
    assert_completes(cluster, number, log)
    assert log().endswith("2\n2\n")


@pytest.mark.slow
@needs_pmi2
def test_the_preemptible_script_requeues_and_ends_with_the_same_field(cluster, sbatch, tmp_path):
    heat = jobs.ROOT / "examples" / "heat.py"
    problem = ["--size", "32", "--steps", "3000", "--every", "3000"]
    script = ["--ntasks-per-node=1", SCRIPTS / "preemptible.sbatch", *problem]

    # The first run must not finish before the signal comes, so it waits for one in its first step.
    program = f"""
        import os, runpy, signal, mpicoll
        watch = mpicoll.Communicator.watch_signal

        def watch_and_wait(comm, signum):
            stop = watch(comm, signum)
            if "SLURM_RESTART_COUNT" not in os.environ:
                requested = stop.requested
                def wait():
                    while not requested():
                        pass
                    return True
                stop.requested = wait
            return stop

        mpicoll.Communicator.watch_signal = watch_and_wait
        runpy.run_path({str(heat)!r}, run_name="__main__")
    """
    env = {"PROGRAM": str(jobs.script(tmp_path, program))}
    number, log = sbatch(*script, "--output", "requeued.npy", env=env)
    wait_until(lambda: "starting at step 0" in log(), "the job to start")
    cluster.run("scancel", "--signal=USR1", number)
    jobs.run([sys.executable, heat, *problem, "--output", "straight.npy"])
    wait_until(lambda: "finished at step 3000" in log(), "the second run", timeout=200)
    assert_completes(cluster, number, log)

    assert cluster.job(number)["Restarts"] == "1"
    stopped = int(log().partition("stopped at step ")[2].split()[0])
    assert 0 < stopped < 3000
    assert f"starting at step {stopped} " in log()
    np.testing.assert_array_equal(np.load("requeued.npy"), np.load("straight.npy"))
