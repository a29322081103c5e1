"""Runs the tests of device arrays: on the stand-in, or with `make test-gpu` on real GPUs."""

import re
import shutil
import sys

import gpus
import jobs
import pytest

from mpicoll.strided import _gpu

LIMIT = 1800
MOST_FAILURES = 8
SKIP = "MPICOLL_TEST_GPU_SKIP"
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
RANK_TESTS = jobs.ROOT / "tests/ranks/gpu"
pytestmark = pytest.mark.timeout(LIMIT + 60)
pytest_plugins = ["gpu_summary"]


def run(command, folder, env, processes=1):
    """What went wrong in the job, if anything did."""
    env = {**env, "MPICOLL_TEST_GPU_JOB": "1"}
    done = jobs.run(command, cwd=folder, env=env, timeout=LIMIT, check=False)
    if done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED and int(env.get(SKIP, 0)):
        return None
    if done.returncode or "stand-in:" in done.stderr:
        return f"{done.stdout[-4000:]}\n{done.stderr}"
    assert len(re.findall(r"\d+ (?:passed|skipped).* in ", done.stdout)) == processes, done.stdout
    return None


def passes(command, folder, env):
    if failure := run(command, folder, env):
        pytest.fail(failure, pytrace=False)


def pass_on_ranks(ranks, tests, folder):
    """A failure ends its job, so another job goes on with the next test.

    On the stand-in, 2 ranks share a GPU, and 3 have one each and per-thread streams.
    """
    env = gpus.env(CUPY_CUDA_PER_THREAD_DEFAULT_STREAM=str(int(ranks == 3)))
    tests += ["--transports", "nccl"] if ranks == 1 else []
    command = ["mpiexec", "-n", ranks, sys.executable, *PYTEST, "--with-mpi", *tests]
    failures, begun = [], 0
    while len(failures) < MOST_FAILURES:
        (progress := folder / f"progress-{len(failures)}").mkdir()
        resumed = {**env, "MPICOLL_TEST_GPU_PROGRESS": str(progress), SKIP: str(begun)}
        if not (failure := run(command, folder, resumed, ranks)):
            break
        failures.append(failure)
        counts = [len(path.read_text().splitlines()) for path in progress.iterdir()]
        if ranks == 1 or len(counts) < ranks:  # One rank goes on by itself.
            break
        begun += min(counts)
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


# The tests that are likeliest to fail on a GPU come first.
@pytest.mark.parametrize("ranks", [2, 3, 1])
def test_on_ranks(ranks, tmp_path):
    pass_on_ranks(ranks, [RANK_TESTS, "--ignore", RANK_TESTS / "test_device_matrix.py"], tmp_path)


@pytest.mark.skipif(not gpus.CHOSEN, reason="run .ci/gpu")
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_kernel_compiles(architecture, tmp_path):
    source = jobs.script(tmp_path, _gpu.source(), "copy.cu")
    flags = [*_gpu.OPTIONS, f"-arch={architecture}", "-Werror=all-warnings", "-cubin"]
    jobs.run(["nvcc", *flags, source], cwd=tmp_path, timeout=300)
    assert b"copy_pieces" in (tmp_path / "copy.cubin").read_bytes()


def test_nvrtc_reads_no_freed_memory():
    """glibc overwrites what is freed, so that a rare crash of the compiler comes every time."""
    source = (
        "from cupy.cuda.compiler import compile_using_nvrtc; from mpicoll.strided import _gpu; "
        "print(b'copy_pieces' in compile_using_nvrtc(_gpu.source(), _gpu.OPTIONS)[0])"
    )
    env = gpus.env(MALLOC_PERTURB_="165", CUDA_CACHE_DISABLE="1")
    assert jobs.run([sys.executable, "-c", source], env=env, timeout=300).stdout == "True\n"


def test_one_process(tmp_path):
    passes([sys.executable, *PYTEST, jobs.ROOT / "tests/gpu"], tmp_path, gpus.env())


@gpus.needs_real
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_kernel_under_compute_sanitizer(tool, tmp_path):
    tests = [jobs.ROOT / "tests/gpu/test_copies.py", "-k", "not 32_bits and not stream"]
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    passes([*sanitizer, sys.executable, *PYTEST, *tests], tmp_path, {})


@pytest.mark.parametrize("ranks", [2, 3, 1])
def test_the_matrix(ranks, tmp_path):
    pass_on_ranks(ranks, [RANK_TESTS / "test_device_matrix.py"], tmp_path)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=gpus.needs_real), 2])
def test_the_benchmarks_run(ranks, tmp_path):
    options = ["--device", "gpu", "--quick", "--turns", "1", "--seconds", "0"]
    done = jobs.mpiexec(
        ranks, "-m", "mpicoll", "bench", *options, cwd=tmp_path, env=gpus.env(), timeout=600
    )
    assert "concatenate 512 pieces" in done.stdout and "allreduce host time" in done.stdout
