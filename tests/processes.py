"""Watching processes: several at once, and whether any is left."""

import contextlib
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs


def wait_until(condition, what, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.1)


def together(commands, **options):
    """Runs commands side by side, and gives their results whatever their status."""
    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(lambda words: jobs.run(words, check=False, **options), commands))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def nothing_left(monkeypatch):
    """Asserts that the processes started in the block end, along with all that they started."""
    mark = uuid.uuid4().hex
    monkeypatch.setenv("STARTED_BY_TEST", mark)
    yield
    wait_until(lambda: not _marked(mark), "every process of the job to end", timeout=20)


def _marked(mark):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark.encode() in (process / "environ").read_bytes():
                found.append(process.name)
    return found
