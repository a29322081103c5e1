"""Messages past 2 GiB, and machines that are short of shared memory or strict about it."""

import errno
import platform
import shutil
import sys
from pathlib import Path

import jobs
import pytest

GIB = 2**30

WORKOUT = """
    import numpy as np
    import mpicoll

    comm = mpicoll.init()
    first = np.arange(9 * 2**20)
    shared = comm.shared_empty(first.shape, first.dtype)
    shared[:] = first + comm.rank
    for x in (shared, first + comm.rank):
        assert np.array_equal(comm.allreduce(x), 2 * first + 1)
        assert np.array_equal(comm.broadcast(x, root=1), first + 1)
        assert np.array_equal(comm.allgather(x), np.concatenate([first, first + 1]))
        assert np.array_equal(comm.sendrecv(x, 1 - comm.rank, 1 - comm.rank), first + 1 - comm.rank)
    assert np.array_equal(comm.share(first), first)
    comm.print("right")
"""


def needs_memory(gib):
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(fields["MemAvailable:"]) * 1024
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()) != "max":
        free = min(free, int(text))
    if free < gib * GIB:
        pytest.skip(f"needs {gib} GiB of free memory")


@pytest.mark.slow
def test_messages_past_2_gib(job):
    needs_memory(7)
    source = """
        import numpy as np
        import mpicoll

        # Bytes count up to a prime and start again, so one that lands out of place is seen.
        PERIOD = np.arange(251, dtype="uint8")
        STRETCH = np.tile(PERIOD, 2**12)

        def stretches(x):
            for start in range(0, len(x), len(STRETCH)):
                part = x[start : start + len(STRETCH)]
                yield part, STRETCH[: len(part)]

        def fill(x, factor):
            for part, pattern in stretches(x):
                np.multiply(pattern, factor, out=part)

        def holds(x, factor):
            return all(np.array_equal(part, pattern * factor) for part, pattern in stretches(x))

        large, piece = 2**31 + 17, int(1.1 * 2**30)
        block = np.empty(2 * piece + 1, "uint8")
        for transport in ("mpi", "shm"):
            comm = mpicoll.init(transport=transport)
            if pair := comm.split(0 if comm.rank < 2 else None):
                x = block[:large]
                fill(x, 1 + pair.rank)
                pair.reduce(x, root=1, out=x)
                pair.broadcast(x, root=1, out=x)
                assert holds(x, 3)
                if transport == "mpi":
                    fill(x, 5 + pair.rank)
                    pair.recv(0, out=x) if pair.rank else pair.send(x, 1)
                    assert holds(x, 5)
                pair.close()

            # Rank 1's own piece is already in its place in the result.
            pieces = np.split(block, [piece, 2 * piece])
            mine = pieces[comm.rank]
            fill(mine, 7 + comm.rank)
            mine[-1] = 100 + comm.rank
            if comm.gather(mine, root=1, out=block if comm.rank == 1 else None) is not None:
                assert holds(pieces[0][:-1], 7) and holds(pieces[1][:-1], 8)
                assert [each[-1] for each in pieces] == [100, 101, 102]
                block[-1] = 0
            comm.close()
    """
    job(3, source, timeout=280)


@pytest.mark.slow
def test_a_large_allreduce_needs_little_more_memory(job):
    needs_memory(5)
    source = """
        import resource
        import numpy as np
        import mpicoll

        def peak_mib():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

        mpicoll.init().close()
        x, out = np.ones(2**27), np.ones(2**27)
        before = peak_mib()
        for transport in ("shm", "mpi"):
            with mpicoll.init(transport=transport) as comm:
                comm.allreduce(x, out=out)
                comm.allreduce(out[::-1], out=out[::-1])
            assert out.min() == out.max() == 4
            assert peak_mib() - before <= 64, (transport, peak_mib() - before)
    """
    job(2, source, timeout=200)


@pytest.mark.slow
def test_a_python_without_memfd_create(job):
    """conda-forge builds Python against a glibc that lacks the call."""
    before = """
    import os
    vars(os).pop("memfd_create", None)
    """
    after = """
    assert comm._transport_name == "shm" and "memfd:mpicoll" in open("/proc/self/maps").read()
    """
    assert job(2, before + WORKOUT + after).stdout == "right\n"


@pytest.mark.slow
def test_a_small_dev_shm(tmp_path):
    private = ["unshare", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m shm /dev/shm"
    if not shutil.which("unshare") or jobs.run([*private, mount], check=False).returncode:
        pytest.skip("needs root, to mount a /dev/shm of its own")
    program = ["mpiexec", "-n", 2, sys.executable, jobs.script(tmp_path, WORKOUT)]
    done = jobs.run([*private, f'{mount} && exec "$@"', "sh", *program], cwd=tmp_path, timeout=120)
    assert (done.stdout, done.stderr) == ("right\n", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "late", "transport"),
    [(ranks, late, "auto") for ranks in ("both", "one", "writes") for late in (False, True)]
    + [("both", False, "mpi")],
)
def test_process_vm_readv_refused(job, ranks, late, transport):
    """A late refusal comes when direct reads have already worked."""
    calls = {"x86_64": (310, 311), "aarch64": (270, 271)}.get(platform.machine())
    if calls is None:
        pytest.skip("the system calls' numbers are known for x86-64 and AArch64 only")
    sandbox = f"""
    import ctypes, os, struct

    LOAD, JUMP_IF_EQUAL, RETURN, ALLOW, FAIL = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2
    steps = [
        (LOAD, 0, 0, 0),
        (JUMP_IF_EQUAL, 1, 0, {calls[ranks == "writes"]}),
        (JUMP_IF_EQUAL, 0, 1, {calls[1]}),
        (RETURN, 0, 0, FAIL | {errno.EPERM}),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc = ctypes.CDLL(None)
    assert libc.prctl(NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    if {ranks != "one"} or "1" in map(os.environ.get, ["PMI_RANK", "PMIX_RANK"]):
        assert libc.prctl(SET_SECCOMP, FILTER, program, 0, 0) == 0
        assert libc.process_vm_writev(0, 0, 0, 0, 0, 0) == -1
    """
    eager = "init(); comm._state.endpoint.native.tuning.direct_handicap = 0"
    workout = WORKOUT.replace("init()", eager)
    env = {"MPICOLL_TRANSPORT": transport}
    done = job(2, workout * late + sandbox + workout, env=env, timeout=120)
    assert (done.stdout, done.stderr) == ("right\n" * (1 + late), "")


def test_shared_memory_has_no_name_to_leave_behind_after_sigkill(job, tmp_path):
    source = """
        import os, signal
        from pathlib import Path
        import numpy as np
        from mpi4py import MPI
        import mpicoll

        def mapped():
            lines = map(str.split, Path("/proc/self/maps").read_text().splitlines())
            return {" ".join(words[5:]) for words in lines if words[1].endswith("s")}

        MPI.COMM_WORLD.Dup().Barrier()
        before = mapped()
        comm = mpicoll.init(transport="shm")
        kept = comm.shared_empty(10**6, "f8"), comm.share(np.ones(10**6))
        comm.allreduce(kept[0], "max")
        Path(f"mapped{comm.rank}").write_text("\\n".join(mapped() - before))
        comm.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert job(2, source, check=False).returncode != 0
    for rank in range(2):
        names = (tmp_path / f"mapped{rank}").read_text().splitlines()
        assert names and all(name.endswith("(deleted)") for name in names), names


def test_started_calls_share_their_threads(job):
    source = """
        import os
        import numpy as np
        import mpicoll

        comm, threads = mpicoll.init(), set()

        def add(a, b):
            threads.add(os.readlink("/proc/thread-self"))
            return a + b

        handles = [comm.start.allreduce(np.full(1, n), add) for n in range(100)]
        assert mpicoll.wait_all(handles) == list(range(0, 200, 2))
        assert all(comm.start.allreduce(1, add).wait() == 2 for _ in range(100))
        comm.print(len(threads))
    """
    assert job(2, source).stdout == "1\n"


WITHOUT_THREADS = """
    import contextlib, resource, threading
    import numpy as np
    import mpicoll

    comm = mpicoll.init()
    other = comm.split(0)
    by_function = np.arange(3), lambda left, right: left + right  # Python has a part in this call.
    comm.allreduce(*by_function)
    if comm.rank == 0:  # There is room for a few arrays, but not for a stack.
        with open("/proc/self/statm") as sizes:
            used = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**22, resource.RLIM_INFINITY))
        with contextlib.suppress(RuntimeError):  # The C library keeps some old stacks.
            while True:
                threading.Thread(target=threading.Event().wait, daemon=True).start()
"""


def test_a_started_call_when_no_thread_can_be_made(job):
    source = """
    try:
        comm.start.allreduce(*by_function).wait()
    except mpicoll.Error as error:
        message = str(error)
    comm.close()
    assert "cannot start a thread" in message, message
    comm.print(other.start.allreduce(1).wait(), other.allreduce(*by_function))
    """
    assert job(2, WITHOUT_THREADS + source).stdout == "2 [0 2 4]\n"


def test_a_failure_is_reported_when_no_thread_can_be_made(job):
    source = """
    assert comm.rank, "the cause"
    comm.barrier()
    """
    done = job(2, WITHOUT_THREADS + source, check=False)
    assert done.returncode and "excepthook" not in done.stderr, done.stderr
    assert "rank 0 of 2" in done.stderr and "AssertionError: the cause" in done.stderr


def test_shared_arrays_hold_no_descriptors(job):
    source = """
        import os
        import resource
        import numpy as np
        import mpicoll

        comm = mpicoll.init()
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        before = len(os.listdir("/proc/self/fd"))
        table = comm.share({n: np.full(n % 5, n) for n in range(1100)})
        singles = [comm.share(np.full(3, n)) for n in range(100)]
        assert all(array.tolist() == [n] * (n % 5) for n, array in table.items())
        assert all(array.tolist() == [n] * 3 for n, array in enumerate(singles))
        comm.print(len(os.listdir("/proc/self/fd")) - before)
    """
    assert job(2, source).stdout == "0\n"
