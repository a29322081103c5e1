import json
import os
import signal
import subprocess
import sys
import threading
import tracemalloc

import jobs
import numpy as np
import pytest

from mpicoll import LaunchError
from mpicoll._runtime import trace_format, tracing
from mpicoll._runtime.tracing import Recorder, recorder
from mpicoll._tools.cli import main

LINE_A, LINE_B = ("allreduce", "solver.py", 10), ("barrier", "solver.py", 20)


@pytest.fixture
def folder(tmp_path):
    """Three ranks, each with its own clock. Rank 2 is late by 2 s, twice; rank 0 by 0.5 s, once."""
    for rank in range(3):
        trace, zero = Recorder(tmp_path, rank, 3), 1000.0 * rank
        for number in range(2):
            met = zero + 10 * number + 2
            times = met - (0 if rank == 2 else 2), met, met + 0.25
            trace.record(7, number, *LINE_A, 800, *times, rank=rank)
            trace.flush()
        if rank < 2:
            times = zero + 30 - 0.5 * rank, zero + 30, zero + 30
            trace.record(2**64 - 1, 0, *LINE_B, 0, *times, rank=rank)
        if rank == 1:
            trace.record(
                7, -1, "recv", "solver.py", 30, 8, zero + 1, zero + 4, zero + 4.125, rank=1
            )
        trace.flush()
    return tmp_path


@pytest.fixture
def report(capsys):
    def read(folder, *options):
        assert main(["trace", str(folder), "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    return read


def test_waits_are_charged_to_the_last_rank(folder, report):
    summary = report(folder)
    assert [(r["rank"], r["waited_for"], r["waiting"], r["late_at"]) for r in summary["ranks"]] == [
        (2, 8.0, 0.0, "allreduce at solver.py:10"),
        (0, 0.5, 4.0, "barrier at solver.py:20"),
        (1, 0.0, 6.5, None),  # Two of its waits overlap.
    ]
    assert [list(line.values()) for line in summary["lines"]] == [
        [*LINE_A, "", 6, 4800, 8.0, 1.5],
        ["recv", "solver.py", 30, "", 1, 8, 3.0, 0.125],
        [*LINE_B, "", 2, 0, 0.5, 0.0],
    ]
    assert summary["notes"] == []


def test_the_text_names_the_rank_and_the_line(folder, capsys):
    assert main(["trace", str(folder), "--top", "1"]) == 0
    text = capsys.readouterr().out
    assert "Others wait most for rank 2: 8.00 s, mostly in allreduce at solver.py:10." in text
    assert "solver.py:30" not in text


def test_overlapping_calls_get_tracks_of_their_own(folder, report):
    report(folder)
    events = json.loads((folder / "timeline.json").read_text())["traceEvents"]
    slices = [(e["name"], e["tid"], e["dur"]) for e in events if e["pid"] == 2 and e["ph"] == "X"]
    assert slices[:4] == [
        ("allreduce", 1, 2.25e6),
        ("waiting", 1, 2e6),
        ("recv", 2, 3.125e6),
        ("waiting", 2, 3e6),
    ]


def test_a_shortened_timeline_is_noted(folder, report):
    assert "lacks the last 6 calls" in report(folder, "--timeline-calls", "3")["notes"][0]


def test_a_file_cut_anywhere_after_its_header_is_read_up_to_there(folder, report):
    path = folder / "rank-00002.trace"
    whole = path.read_bytes()
    for length in range(whole.index(b"\n") + 1, len(whole), 13):
        path.write_bytes(whole[:length])
        (cut,) = [rank for rank in report(folder)["ranks"] if rank["rank"] == 2]
        assert cut["calls"] == (length >= whole.rindex(b'{"sites"'))


def test_missing_and_stale_files_are_noted(folder, report):
    (folder / "rank-00001.trace").unlink()
    assert "no trace of rank 1" in report(folder)["notes"][0]
    Recorder(folder, 0, 1)
    summary = report(folder)
    assert (summary["size"], len(summary["ranks"])) == (1, 1)
    assert "earlier job" in summary["notes"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9] + b"\x55" + data[-8:], "is damaged after byte"),
        (lambda data: data.replace(b'"count": 1', b'"count": -1'), "is damaged after byte"),
        (lambda data: data.replace(b'"version": 2', b'"version": 3'), "has trace format 3"),
        (lambda data: data.replace(b'"rank": 1', b'"rank": 0'), "both hold rank 0"),
        (lambda data: b"rank,time\n0,1.5\n", "is not an mpicoll trace"),
    ],
)
def test_a_bad_file_is_named(folder, capsys, damage, message):
    path = folder / "rank-00001.trace"
    path.write_bytes(damage(path.read_bytes()))
    assert main(["trace", str(folder)]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert path.name in error


def test_a_header_that_claims_millions_of_ranks_takes_no_memory(tmp_path, report):
    Recorder(tmp_path, 0, 1 << 24).flush()
    assert "no trace of 16,777,215 ranks" in report(tmp_path)["notes"][0]


def test_a_program_whose_name_is_not_utf8(tmp_path, capsys):
    trace = Recorder(tmp_path, 0, 1)
    trace.record(7, 0, "barrier", os.fsdecode(b"l\xf6ser.py"), 10, 0, 1.0, 2.0, 3.0, rank=0)
    trace.flush()
    assert main(["trace", str(tmp_path)]) == 0
    assert r"l\udcf6ser.py:10" in capsys.readouterr().out


def test_a_folder_without_a_trace(tmp_path, capsys):
    assert main(["trace", str(tmp_path)]) == 1
    assert "MPICOLL_TRACE" in capsys.readouterr().err


def test_a_folder_that_cannot_be_made(tmp_path, monkeypatch):
    assert recorder(0, 1) is None
    (tmp_path / "file").touch()
    monkeypatch.setenv("MPICOLL_TRACE", str(tmp_path / "file" / "trace"))
    with pytest.raises(LaunchError, match="cannot write a trace"):
        recorder(0, 1)


def test_threads_lose_no_record_and_memory_is_bounded(tmp_path, report, monkeypatch):
    monkeypatch.setattr(tracing, "_BATCH", 64)
    monkeypatch.setattr(tracing, "_MOST_SITES", 64)
    monkeypatch.setattr(tracing, "_PERIOD", 600)
    trace = Recorder(tmp_path, 0, 1)

    def work(group):
        for number in range(5000):
            trace.record(group, number, "barrier", "generated.py", number, 0, 0.0, 1.0, 2.0, rank=0)

    threads = [threading.Thread(target=work, args=[group]) for group in range(4)]
    tracemalloc.start()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    trace.flush()
    assert held < 200_000  # the records alone come to more than a million bytes
    assert report(tmp_path, "--timeline-calls", "1")["ranks"][0]["calls"] == 20_000


@pytest.mark.parametrize("ending", ["", "comm.rank == 0 and 1 / 0; comm.barrier()"])
def test_a_real_job(job, tmp_path, report, ending):
    source = f"""
        import time, numpy as np, mpicoll
        comm = mpicoll.init()
        for step in range(3):
            time.sleep(0.5 * (comm.rank == 1))
            comm.allreduce(np.ones(10))
        comm.start.allgather(np.ones(1000)).wait()
        comm.split(0).barrier()
        comm.sendrecv(np.ones(4), (comm.rank + 1) % 3, (comm.rank - 1) % 3)
        time.sleep(0.5)
        {ending}
    """
    done = job(3, source, env={"MPICOLL_TRACE": "trace"}, check=False)
    assert bool(done.returncode) == bool(ending), done.stderr
    summary = report(tmp_path / "trace")
    assert summary["ranks"][0]["rank"] == 1
    lines = {line["line"]: line for line in summary["lines"]}
    assert summary["lines"][0] == lines[5]
    assert lines[5]["file"].endswith("job.py")
    assert (lines[5]["call"], lines[5]["calls"], lines[5]["bytes"]) == ("allreduce", 9, 720)
    assert lines[5]["waiting"] > lines[5]["moving"]
    assert (lines[6]["call"], lines[6]["bytes"]) == ("allgather", 24_000)
    assert {7, 8} <= lines.keys()


def write_chain(folder, size, slow, **opening):
    """Ranks in a line. Each waits 9 s of every 10 for its neighbour on the side of the slow one."""
    for rank in range(size):
        records = np.zeros(4, trace_format.RECORD)
        records["number"], records["rank"] = -1, rank
        records["met"] = records["left"] = 10 * np.arange(1, 5)
        records["entered"] = records["awaited"] = records["met"] - 9 * (rank != slow)
        records["peer"] = rank + np.sign(slow - rank)
        header = {"format": trace_format.NAME, "version": 2, "rank": rank, "size": size}
        header |= {"host": f"node{rank // 128:04}.cluster.example", "started": 0, "clock": 0}
        opening |= {"sites": [["forward", "/home/" + "deep/" * 30 + "model.py", 8]], "count": 4}
        opening["crc32"] = trace_format.checksum(records)
        text = f"{json.dumps(header)}\n{json.dumps(opening)}\n"
        (folder / trace_format.file_name(rank)).write_bytes(text.encode() + records.tobytes())


def test_a_chain_of_waits_is_charged_to_its_end(tmp_path, report):
    write_chain(tmp_path, 6, slow=4)
    summary = report(tmp_path)
    assert [(r["rank"], round(r["waited_for"])) for r in summary["ranks"][:2]] == [(4, 180), (0, 0)]
    assert np.array_equal(summary["matrix"], 36 * np.eye(6)[[1, 2, 3, 4, 4, 4]] * (1 - np.eye(6)))


def test_many_ranks_fit_a_screen_and_a_picture(tmp_path, capsys):
    write_chain(tmp_path, 1000, slow=777, unchecked={"MPI_Allreduce": 12})
    assert main(["trace", str(tmp_path), "--plot", str(tmp_path / "plot.png")]) == 0
    *lines, _ = capsys.readouterr().out.splitlines()
    assert len(lines) < 30 and max(map(len, lines)) <= 80
    assert "Others wait most for rank 777: 35,964 s, mostly in forward at model.py:8." in lines
    assert any(line.startswith("25% of the MPI calls were checked.") for line in lines)
    assert any(line.split()[:2] == ["777", "█" * 28] for line in lines)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_reader_that_leaves_causes_no_message(folder, options):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "mpicoll", "trace", folder, *options]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=60, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_every_wait_for_a_peer_is_charged_to_the_slow_rank(job, tmp_path, report):
    source = """
        import time, numpy as np, mpicoll
        from mpi4py import MPI
        comm = mpicoll.init().split(0, -MPI.COMM_WORLD.rank)  # The world's rank 0 is the slow one.
        mpi, slow, x = mpicoll.wrap(comm.mpi), comm.rank == 2, np.zeros(1 << 20)
        halo = comm.halo(mpicoll.Layout((3,), (3,)))
        up, down = [1, 2, None][comm.rank], [None, 0, 1][comm.rank]
        for call in (
            lambda: [halo.forward(x[:3]) for _ in range(2)],
            lambda: [halo.start.forward(x[:3]).wait() for _ in range(2)],
            lambda: (slow or comm.recv(mpicoll.ANY), comm.send(x, down)),
            lambda: (comm.recv(down), comm.send(x, up)),
            lambda: (slow or mpi.recv(source=up), down is None or mpi.send(1, down)),
            lambda: (slow or mpi.Irecv(x, up).Wait(), down is None or mpi.Send(x, down)),
            lambda: (h := comm.start.barrier(), slow or time.sleep(0.8), h.wait()),
        ):
            comm.barrier()
            time.sleep(0.4 * slow)
            call()
    """
    job(3, source, env={"MPICOLL_TRACE": "trace"})
    summary = report(tmp_path / "trace")
    slow, *others = summary["ranks"]
    assert slow["rank"] == 0
    assert slow["waited_for"] > 0.8 * 0.4 * 11 > 4 * max(each["waited_for"] for each in others)
    waiting = np.bincount(*zip(*((c["line"], c["waiting"]) for c in summary["lines"]), strict=True))
    assert np.array_equal(waiting[8:15] > 0.3, [True] * 6 + [False])  # The last is overlapped.


def test_a_killed_job_shows_the_call_that_it_was_in(tmp_path, report):
    source = """
        import os, pathlib, time, numpy as np
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        while comm.rank == 0:
            time.sleep(0.05)
            if b'["Bcast"' in pathlib.Path("trace/rank-00001.trace").read_bytes():
                os.kill(os.getpid(), 9)
        comm.Bcast(np.zeros(4))
    """
    path = jobs.script(tmp_path, source)
    jobs.mpiexec(2, "-m", "mpicoll", "run", "--trace", "trace", path, cwd=tmp_path, check=False)
    pending = {each["rank"]: each["pending"] for each in report(tmp_path / "trace")["ranks"]}
    assert pending == {0: None, 1: f"Bcast at {path}:8"}


def test_calls_from_compiled_code_count_as_unchecked(tmp_path, capsys):
    source = """
        import ctypes
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        comm.Ibarrier().Wait()
        for _ in range(3):
            ctypes.CDLL(None).MPI_Barrier(ctypes.c_void_p(comm.handle))
    """
    path = jobs.script(tmp_path, source)
    jobs.mpiexec(2, "-m", "mpicoll", "run", "--trace", "trace", path, cwd=tmp_path)
    assert main(["trace", str(tmp_path / "trace")]) == 0
    told = "25% of the MPI calls were checked. The rest count as compute: 6 MPI_Barrier."
    assert told in capsys.readouterr().out
