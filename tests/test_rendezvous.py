"""Jobs that no launcher started, on loopback. test_hosts.py has those that span hosts."""

import contextlib
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import jobs
import pytest
from processes import free_address, nothing_left, together, wait_until
from programs import COLLECTIVES, failing_job

from mpicoll._launch.pmi_server import process_mapping
from mpicoll._launch.settings import split_address

OPEN_MPI = jobs.is_open_mpi()
needs_mpich = pytest.mark.skipif(OPEN_MPI, reason="address= needs MPICH")

SUM = "import mpicoll; print(mpicoll.init().allreduce(1))"


@pytest.fixture
def rank(tmp_path, monkeypatch):
    """rank(number, size) is the command of one process of the job at rank.address."""

    def command(number, size, source=SUM, **settings):
        settings = {"address": command.address, "rank": number, "size": size, **settings}
        variables = [f"MPICOLL_{name.upper()}={value}" for name, value in settings.items()]
        return ["env", *variables, sys.executable, jobs.script(tmp_path, source)]

    command.address = free_address()
    monkeypatch.chdir(tmp_path)
    with nothing_left(monkeypatch):
        yield command


def listening(address):
    with contextlib.suppress(ConnectionRefusedError), socket.create_connection(address):
        return True
    return False


@pytest.mark.skipif(not OPEN_MPI, reason="MPICH can do it")
def test_open_mpi_is_refused(rank):
    done = jobs.run(rank(0, 2), check=False)
    assert "LaunchError: init: address= needs MPICH" in done.stderr


@needs_mpich
def test_processes_form_a_world(rank):
    first, *others = together([rank(number, 3, COLLECTIVES) for number in range(3)])
    assert [(done.returncode, done.stderr) for done in (first, *others)] == [(0, "")] * 3
    assert first.stdout.splitlines() == [f"0 1 {number} 3" for number in range(3)]


@needs_mpich
def test_arguments_give_a_real_mpi_world_and_init_is_repeatable(tmp_path):
    source = f"""
        import sys, mpicoll
        place = dict(address="{free_address()}", rank=int(sys.argv[1]), size=int(sys.argv[2]))
        comms = [mpicoll.init(**place), mpicoll.init(**place), mpicoll.init()]
        from mpi4py import MPI
        print(MPI.COMM_WORLD.allgather(place["rank"]), [comm.allreduce(1) for comm in comms])
        try:
            mpicoll.init(**place | dict(size=5))
        except mpicoll.LaunchError as error:
            print("MPI is already running" in str(error))
    """
    command = [sys.executable, jobs.script(tmp_path, source)]
    assert jobs.run([*command, 0, 1]).stdout == "[0] [1, 1, 1]\nTrue\n"
    for done in together([[*command, number, 2] for number in range(2)]):
        assert done.stdout == "[0, 1] [2, 2, 2]\nTrue\n", done.stderr


@needs_mpich
def test_strays_do_no_harm_and_only_the_address_is_open(rank):
    host, port = address = split_address(rank.address)
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as strays:
        first = pool.submit(jobs.run, rank(0, 2, token="right"))
        wait_until(lambda: listening(address), "rank 0 to listen")
        assert not listening(("127.0.0.2", port))
        for noise in (b"", b"GET / HTTP/1.0\r\n\r\n", b"[]\n", b'{"proof": 1}\n', b"\xff" * 50_000):
            strays.enter_context(socket.create_connection((host, port))).sendall(noise)
        stranger = jobs.run(rank(1, 2, token="wrong"), check=False)
        assert "MPICOLL_TOKEN differs" in stranger.stderr
        assert jobs.run(rank(1, 2, token="right")).stdout == "2\n"
        assert (first.result().stdout, first.result().stderr) == ("2\n", "")


@needs_mpich
def test_missing_ranks_are_named_to_all(rank):
    # Both have imported mpicoll before either's clock starts.
    source = """
        import glob, os, time, mpicoll
        open(f"ready-{os.getpid()}", "w").close()
        while len(glob.glob("ready-*")) < 2:
            time.sleep(0.01)
        mpicoll.init()
    """
    for done in together([rank(n, 6, source, init_timeout=t) for n, t in ((0, 600), (2, 3))]):
        assert "ranks 1,3-5 did not come within init_timeout" in done.stderr


@needs_mpich
def test_a_missing_rank_0_is_named(rank):
    done = jobs.run(rank(1, 2, init_timeout=0.3), check=False)
    assert "rank 0 is missing: nothing answered within 0.3 s" in done.stderr


@needs_mpich
@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([(0, 3), (1, 3), (1, 3)], "duplicate rank 1, claimed by process"),
        ([(0, 2), (0, 2)], "duplicate rank 0, claimed by process"),
        ([(0, 2), (1, 3)], "has size 3 and rank 0 has size 2"),
    ],
)
def test_clashes_are_named_to_all(rank, places, message):
    for done in together([rank(*place) for place in places]):
        assert done.returncode == 1
        assert message in done.stderr


@needs_mpich
def test_a_port_in_use_is_explained(rank):
    with socket.create_server(split_address(rank.address)):
        done = jobs.run(rank(0, 2, init_timeout=1), check=False)
    assert "rank 0 cannot listen there (Address already in use" in done.stderr


@needs_mpich
@pytest.mark.parametrize(("failure", "status"), [("sys.exit", 3), ("kill", 1)])
def test_if_one_process_dies_the_others_end(rank, failure, status):
    source = failing_job(failure)
    first, _, last = together([rank(number, 3, source) for number in range(3)])
    for done in (first, last):
        assert done.returncode == status
        assert "ends because rank 1 (process" in done.stderr


@needs_mpich
def test_a_forked_child_does_not_hide_the_death_of_rank_0(rank):
    source = """
        import os, time, mpicoll
        comm = mpicoll.init()
        other = comm.broadcast(os.getpid(), root=1)
        if comm.rank == 0:
            if not os.fork():
                while os.path.exists(f"/proc/{other}"):
                    time.sleep(0.1)
            os.kill(os.getpid(), 9)
        time.sleep(600)
    """
    _, other = together([rank(number, 2, source) for number in range(2)])
    assert other.returncode == 1
    assert "ends because rank 0 (process" in other.stderr


@pytest.mark.parametrize(
    ("nodes", "blocks"),
    [
        ("aaaa", "(0,1,1)"),
        ("aabbcc", "(0,3,2)"),
        ("xyxyx", "(0,2,1)"),
        ("aaabcb", "(0,1,3),(1,2,1),(1,1,1)"),
    ],
)
def test_process_mapping(nodes, blocks):
    assert process_mapping(list(nodes)) == f"(vector,{blocks})"
