"""The executor and the shared-memory protocol, among threads. `.ci/sanitize` runs these too."""

import numpy as np
import pytest
import serial
from calls import Style, check
from samples import LAYOUTS, Host, assert_same, samples
from threads import Node, run

import mpicoll


@pytest.mark.slow
@pytest.mark.parametrize(("size", "domains"), [(2, ()), (3, ()), (5, (0, 1, 0, 1, 1))])
@pytest.mark.parametrize("handicap", [0, np.inf], ids=["direct", "ring"])
def test_drawn_collectives(size, domains, handicap):
    def work(comm):
        shared, own = np.random.default_rng(size), np.random.default_rng([size, comm.rank])
        comm.process[1].tuning.direct_handicap = handicap
        for seed in range(60):
            name = serial.COLLECTIVES[seed % len(serial.COLLECTIVES)]
            length = shared.choice([0, 3, 400, 5000, 40_001, 150_000])
            options = {"root": int(shared.integers(size))} if name in serial.ROOTED else {}
            layouts = own.choice(["plain", "plain", "plain", *LAYOUTS], 2)
            style = Style(layouts[0], own.choice([None, "x", layouts[1]]), bool(own.integers(2)))
            check(comm, Host(), name, samples(comm, length, seed=seed), style, **options)

    with Node(size, domains) as node:
        run(node.communicator(), work)


def test_messages_of_all_protocols_on_communicators_that_come_and_go():
    lengths = [1, 300, 5000, 70_000] * 10

    def work(comm):
        others = [rank for rank in range(comm.size) if rank != comm.rank]
        sends = [
            comm.start.send(np.full(n, t), r, tag=t) for t, n in enumerate(lengths) for r in others
        ]
        total = comm.start.allreduce(np.ones(30_000))
        for tag in reversed(range(len(lengths))):
            for _ in others:
                assert_same(comm.recv(mpicoll.ANY, tag=tag), np.full(lengths[tag], tag))
        mpicoll.wait_all(sends)
        assert (total.wait() == comm.size).all()
        assert comm.allgather_object("x" * 9000) == ["x" * 9000] * comm.size
        comm.start.send(np.ones(5000), others[0], tag=99).wait()  # Nobody receives it.

    with Node(3) as node:
        for _ in range(4):
            run(node.communicator(), work)


@pytest.mark.slow
def test_a_node_of_128_ranks():
    def work(comm):
        x, sizes = np.full(128 * 40, comm.rank), {}
        for name, given, expected in [
            ("allreduce", x[:1], [127 * 64]),
            ("allreduce", x, np.full(len(x), 127 * 64)),
            ("allgather", x[:2], np.arange(128).repeat(2)),
            ("alltoall", x, np.arange(128).repeat(40)),
            ("broadcast", x, np.zeros_like(x)),
            ("scan", x, np.full(len(x), comm.rank * (comm.rank + 1) // 2)),
        ]:
            assert_same(getattr(comm, name)(given), np.asarray(expected))
            sizes[name] = comm.instructions
        assert max(sizes.values()) < 8 * comm.size, sizes

    def mapped():
        return np.array([file.mapped_bytes() for _, _, file in node.processes])

    with Node(128, [rank // 16 for rank in range(128)], one_mapping=False) as node:
        first = node.communicator()
        before = mapped()
        second = node.communicator()
        run(second, lambda comm: comm.allreduce(1.0))
        assert (mapped() - before).max() <= 2**20
        run(first, work)
