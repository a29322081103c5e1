"""Starts the processes that tests need, each under a time limit."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent

# The environment's own MPI comes first; Open MPI needs leave to run as root and to oversubscribe.
ENV = {
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMP_NUM_THREADS": "1",
    # Unbuffered, print writes a line in pieces, and those of different ranks mix.
    "PYTHONUNBUFFERED": "",
}


def run(command, *, timeout=60, env=None, cwd=None, check=True):
    """Runs a command to its end, and gives its status, stdout and stderr."""
    command = [str(word) for word in command]
    with subprocess.Popen(
        command,
        env={**os.environ, **ENV, **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            stdout, stderr = _stop(process)
            raise AssertionError(f"{command} ran past {timeout} s\n{stdout}\n{stderr}") from None
        except BaseException:
            _stop(process)
            raise
    if check and process.returncode:
        raise AssertionError(f"{command} exited {process.returncode}\n{stdout}\n{stderr}")
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def start(command, cwd, log):
    """Starts a command that `finish` must end."""
    return subprocess.Popen(
        [str(word) for word in command],
        env={**os.environ, **ENV},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )


def finish(process, timeout):
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(timeout)
    _stop(process)
    return process.returncode


def _stop(process):
    # SIGTERM first: a launcher passes it on to ranks outside its process group.
    for signum in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signum)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=5)
    return "", ""


def mpiexec(ranks, *arguments, **options):
    """Runs Python with these arguments on this many ranks."""
    return run(["mpiexec", "-n", ranks, sys.executable, *arguments], **options)


def script(folder, source, name="job.py"):
    """Saves a program, so that reports can name its file and lines."""
    path = folder / name
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


def is_open_mpi():
    version = run(["mpiexec", "--version"], check=False).stdout
    return "Open MPI" in version or "OpenRTE" in version
