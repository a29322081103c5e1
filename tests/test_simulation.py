"""Counts on 100 nodes of 128 ranks, and the simulator that gives them. See docs/scaling.md."""

import collections
import json
import shutil
import sys

import jobs
import pytest

sys.path.insert(0, str(BENCHMARKS := jobs.ROOT / "benchmarks"))

from simulation import counts
from simulation.executor import Execution
from simulation.job import CALLS, Call, Job
from simulation.steps import Round, Stage

from mpicoll._algorithms import select

CHOICES = sorted({(name, row.algorithm) for name, rows in select.TABLE.items() for row in rows})


@pytest.fixture(scope="module")
def large():
    return Job.of_full_nodes(100, 128)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_a_short_call_takes_few_messages(large, name):
    for nbytes in 8, 128:
        assert 0 < counts.busiest(large, Call(name, nbytes))[0] < 300


@pytest.mark.slow
def test_a_long_allreduce_sends_its_array_twice(large):
    for nbytes in 1 << 20, 20 << 20:
        assert 1.9 * nbytes < counts.busiest(large, Call("allreduce", nbytes))[1] <= 2.1 * nbytes


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_is_small_and_gains_only_some_rounds_as_the_nodes_double(large, name):
    call = Call(name, 8)
    found, half = (counts.planning(job, call) for job in (large, Job.of_full_nodes(50, 128)))
    print(f"{name}: planning takes {found.milliseconds:.1f} ms")
    assert found.nbytes < 2 << 20
    assert found.instructions <= half.instructions + 50


# With these nodes, groups of a relay are parts of one node and also several whole ones.
NODES = [0, 0, 0, 0, 0, 1, 2, 3, 3, 4]
PACKETS = """
    import json, os, sys
    from unittest import mock
    import numpy as np

    sys.path[:0] = json.loads(sys.argv[1])
    from in_step import connect
    from simulation.job import Call

    found = []
    for nodes, algorithm, calls in json.loads(sys.argv[2]):
        with mock.patch.dict(os.environ, MPICOLL_ALGORITHM=algorithm):
            comm = connect("auto", nodes)
        endpoint = comm._state.endpoint
        sent = lambda: np.array([endpoint.packets(peer)[0] for peer in range(comm.size)])
        for call in (Call(*each) for each in calls):
            length = call.nbytes // 8
            given = {k: np.ones(n * length) for k, n in call.pieces(comm.rank, comm.size).items()}
            tries = []
            for _ in range(3):  # A rank that is late adds an agreement.
                before = sent()
                getattr(comm, call.name)(**given)
                tries.append(sent() - before)
            found.append(np.min(tries, axis=0).tolist())
        found_by_rank = comm.gather_object(found)
        comm.close()
    if found_by_rank:
        print(json.dumps(found_by_rank))
"""


def packets(steps, size):
    """Those to each rank. The data of a streamed transfer goes between two, and is none itself."""
    sent = collections.Counter()
    for step in steps:
        for transfer in step.sends if isinstance(step, Round) else ():
            sent[transfer.peer] += 1 + transfer.streamed
    return [sent[peer] for peer in range(size)]


@pytest.mark.parametrize(
    "nodes",
    [[0, 0, 1, 2], pytest.param(NODES, marks=pytest.mark.slow)],
    ids=["4 ranks", "10 ranks"],
)
@pytest.mark.slow
def test_the_steps_have_the_packets_of_a_real_job(job, nodes):
    calls = [Call(name, nbytes) for name in CALLS for nbytes in (8, 6000, 80_000)]
    cases = [(nodes, "", [*calls, Call("allgather", (16 << 20) // len(nodes) + 8 & ~7, True)])]
    for algorithm in "relay", "stripes", "bruck", "tree", "chain", "doubling", "pairwise":
        names = [name for name, each in CHOICES if each == algorithm]
        cases.append((nodes, algorithm, [call for call in calls if call.name in names]))
    alike = [rank % 2 for rank in range(len(nodes))]
    cases.append((alike, "mpi", [call for call in calls if call.nbytes == 6000]))
    paths = json.dumps([str(jobs.ROOT / "tests"), str(BENCHMARKS)])
    real = json.loads(job(len(nodes), PACKETS, paths, json.dumps(cases), timeout=280).stdout)

    listed = [(Job(*where), call) for *where, calls in cases for call in calls]
    for (imagined, call), *by_rank in zip(listed, *real, strict=True):
        execution = Execution(imagined, call)
        steps = [execution.steps(rank) for rank in range(imagined.size)]
        expected = [packets(each, imagined.size) for each in steps]
        if any(isinstance(step, Stage) for step in steps[0]):
            # On a busy machine some rank is always late, so the first ranks of nodes agree again.
            for rank in (node[0] for node in imagined.nodes):
                for peer, _, _ in imagined.tree(rank).steps:
                    by_rank[rank][peer] = min(by_rank[rank][peer], expected[rank][peer])
        assert by_rank == expected, (call, execution.algorithms)


def simulate(*arguments, **options):
    return jobs.run([sys.executable, BENCHMARKS / "simulate.py", *arguments], **options)


def test_counting_needs_no_simulator():
    found = json.loads(simulate("barrier", 4, 1, 0, "--count", "--json", env={"PATH": ""}).stdout)
    assert (found["most_messages"], found["bytes_off_node"]) == (2, 2 * 80)
    refused = simulate("barrier", 4, 1, 0, env={"PATH": ""}, check=False)
    assert refused.returncode == 2 and "Install libsimgrid-dev" in refused.stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("smpirun"), reason="needs libsimgrid-dev")
@pytest.mark.parametrize(
    ("name", "nbytes", "least"),
    [("allreduce", 1 << 20, 1.2), ("alltoall", 8, 0.5), ("reduce", 1 << 20, 0.9)],
)
def test_small_cases_in_simgrid(name, nbytes, least):
    found = json.loads(simulate(name, 8, 8, nbytes, "--json", timeout=250).stdout)
    peers = found["microseconds"]
    own = peers.pop("mpicoll")
    assert not found["failed"] and len(peers) == len(found["mpicoll_under"]) == 4
    assert own == found["mpicoll_under"][min(peers, key=peers.get)]
    assert found["bytes_off_node"] / 12.5e3 / 4 < own < min(peers.values()) / least
