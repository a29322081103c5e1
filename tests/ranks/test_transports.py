"""Choosing a transport, placing ranks on nodes, and memory that a node shares."""

import contextlib
import gc
import itertools
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import serial
from calls import INTO, blamed, check
from mpi4py import MPI
from samples import RECORD, assert_same, sample, samples

import mpicoll
from mpicoll._runtime import segment

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
several = pytest.mark.mpi(min_size=2)


def placements():
    """Every way to put the ranks on nodes, with nodes numbered by their first rank."""
    for labels in itertools.product(range(SIZE), repeat=SIZE) if SIZE <= 4 else ():
        if all(label <= max(labels[:rank], default=-1) + 1 for rank, label in enumerate(labels)):
            yield labels


def check_everything(comm, device):
    for name, length in itertools.product(serial.COLLECTIVES, [5, 20_001]):
        check(comm, device, name, samples(comm, length), INTO)


@pytest.mark.parametrize("labels", list(placements()), ids=lambda labels: "".join(map(str, labels)))
def test_every_placement(open_comm, device, labels):
    comm = open_comm("auto", labels=[90 - label for label in labels])
    node = labels[RANK]
    assert (comm.node_rank, comm.node_count) == (node, len(set(labels)))
    assert (comm.local_rank, comm.local_size) == (labels[:RANK].count(node), labels.count(node))
    check_everything(comm, device)


def broken(step, where):
    if not where:
        return contextlib.nullcontext()
    return mock.patch(f"mpicoll._runtime.segment.{step}", side_effect=OSError(28, "no room"))


@several
@pytest.mark.parametrize(
    ("step", "ranks"), [("create", range(SIZE)), ("create", [0]), ("attach", [SIZE - 1])]
)
@pytest.mark.parametrize(
    "labels", [None, [rank // 2 for rank in range(SIZE)]], ids=["one", "pairs"]
)
def test_all_ranks_fall_back_together(open_comm, device, capfd, step, ranks, labels):
    if labels and step == "attach":
        ranks = [1]
    with broken(step, RANK in ranks):
        comm = open_comm("auto", labels=labels, fresh=True)
    assert comm._transport_name == "mpi"
    assert "no room" in comm._transport_report
    check_everything(comm, device)
    assert capfd.readouterr() == ("", "")


@several
def test_shared_memory_that_was_asked_for_is_had_or_refused(open_comm):
    labels = [555] * SIZE
    with broken("attach", RANK == SIZE - 1), pytest.raises(mpicoll.LaunchError, match="no room"):
        open_comm("shm", labels)
    assert open_comm("shm", labels).allreduce(1) == SIZE


@several
def test_a_named_file_serves_where_proc_is_closed(open_comm, device):
    attach, paths = segment.attach, []

    def attach_by_name(shared, use):
        paths.append(Path(shared.path))
        if RANK == SIZE - 1 and shared.path.startswith("/proc"):
            raise PermissionError(shared.path)
        assert paths[-1].stat().st_mode & 0o777 == 0o600
        return attach(shared, use)

    with mock.patch.object(segment, "attach", attach_by_name):
        comm = open_comm("auto", fresh=True)
    assert comm._transport_name == "shm"
    check_everything(comm, device)
    assert not paths[-1].exists()


@pytest.mark.any_size
@pytest.mark.mpi(min_size=3)
def test_many_agreements_in_a_row(comm, device):
    check_everything(comm, device)
    for turn in range(100):
        x = np.full(2, turn, ">i8" if turn % 7 == RANK else "i8")
        assert comm.allreduce(x).tolist() == [SIZE * turn] * 2
    with blamed(comm, SIZE - 1):
        comm.allreduce(1, "total" if RANK == SIZE - 1 else "sum")


@several
@pytest.mark.parametrize("odd", [{"transport": "mpi"}, {"check": False}])
def test_ranks_must_agree_on_how_they_talk(odd):
    with pytest.raises(mpicoll.Error, match=next(iter(odd))):
        mpicoll.init(**(odd if RANK == 1 else {}))


@pytest.mark.parametrize("wrong", [{"transport": "pigeon"}, {"timeout": -1}])
def test_a_bad_option_on_one_rank_raises_on_all(wrong):
    with pytest.raises(mpicoll.Error if RANK else ValueError, match=next(iter(wrong))):
        mpicoll.init(**({} if RANK else wrong))


def test_closing_gives_back_files_and_mappings(new_comm):
    def cycle():
        with new_comm() as comm:
            comm.allreduce(np.ones(100_000))
            comm.share(np.ones(100_000))
        mappings = Path("/proc/self/maps").read_text().count("memfd:mpicoll")
        return len(os.listdir("/proc/self/fd")), mappings

    first, *_, last = np.array([cycle() for _ in range(4)])
    assert (last <= first).all()


def shared_copy(comm, x):
    shared = comm.shared_empty(x.shape, x.dtype)
    shared[...] = x
    return shared


@pytest.mark.transports("shm")
@pytest.mark.parametrize("name", serial.COLLECTIVES)
def test_collectives_on_shared_arrays(comm, name):
    # Peers map a rank's shared memory during the first call that uses it, and read it from then on.
    for length, sharers in itertools.product([7, 3001, 70_001, 70_001], [range(SIZE), [SIZE - 1]]):
        xs = samples(comm, length)
        expected = getattr(serial, name)(xs, RANK)
        x = shared_copy(comm, xs[RANK]) if RANK in sharers else xs[RANK].copy()
        out = None if expected is None else shared_copy(comm, np.zeros_like(expected))
        getattr(comm, name)(x, out=out)
        assert_same(x, xs[RANK])
        x[...] = np.nan  # No peer may still be reading it.
        if expected is not None:
            assert_same(out, expected)


@pytest.mark.transports("shm", "cyclic")
@pytest.mark.parametrize("name", ["allreduce", "scan", "broadcast", "alltoall"])
def test_shared_arrays_in_place_and_in_part(comm, name):
    blocks = samples(comm, (SIZE * 100, 802))
    for part in (np.s_[:], np.s_[SIZE:], np.s_[:, ::2]):
        block = shared_copy(comm, blocks[RANK])
        getattr(comm, name)(block[part], out=block[part])
        expected = blocks[RANK].copy()
        expected[part] = getattr(serial, name)([each[part] for each in blocks], RANK)
        assert_same(block, expected)


@several
def test_a_late_peer_cannot_write_to_memory_that_has_found_another_use(open_comm, meet):
    comm, other = open_comm("shm"), open_comm("shm")
    x = shared_copy(comm, np.ones(10**6))
    for _ in range(2):
        comm.allreduce(x, out=x)
    if RANK == 0:
        comm.timeout = 0.05
        with pytest.raises(mpicoll.CommTimeout):
            comm.allreduce(x, out=x)
        del x
        gc.collect()
    later = shared_copy(other, np.full(10**6, 7.0))
    meet()
    if RANK:
        with pytest.raises(mpicoll.Error):
            comm.allreduce(x, out=x)
    meet()
    assert (later == 7).all()


def test_shared_arrays_are_ordinary_and_need_no_peer(new_comm):
    comm = new_comm()
    kinds = [((3, 4), "float32"), (0, float), ((), "int8"), (5, RECORD), (10**5, "int16")] * RANK
    arrays = [comm.shared_empty(*kind) for kind in kinds]
    for seed, (x, kind) in enumerate(zip(arrays, kinds, strict=True)):
        assert x.flags.c_contiguous and x.flags.aligned
        x[...] = sample(*kind, seed=seed)
    comm.close()
    for seed, (x, kind) in enumerate(zip(arrays, kinds, strict=True)):
        assert_same(x, sample(*kind, seed=seed))


@pytest.mark.transports("mpi", "shm")
def test_shared_empty_refuses_nonsense(comm):
    for shape, dtype in [(3, object), (-1, float), (1.5, float)]:
        with pytest.raises((TypeError, ValueError)):
            comm.shared_empty(shape, dtype)


@pytest.mark.parametrize("x", [sample((300, 401)).T, sample(3, RECORD), sample((0, 2)), sample(())])
def test_share_gives_the_roots_array_read_only(new_comm, x):
    comm, source = new_comm(), x.copy(order="K")
    shared = comm.share(source if RANK == SIZE - 1 else None, root=SIZE - 1)
    source[...] = np.zeros((), x.dtype)
    comm.close()
    assert_same(shared, x)
    assert not shared.flags.writeable


def test_share_needs_an_array_on_the_root(comm):
    with blamed(comm, 0):
        comm.share(None)


@several
@pytest.mark.transports("shm", "block", "cyclic", "uneven")
def test_share_stores_one_copy_on_a_node(comm, gathered):
    shared = comm.share(None if RANK else sample(200_000))
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, disk, inode, *_ = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        if start <= shared.ctypes.data < end:
            break
    assert permissions.endswith("s") or comm.local_size == 1
    assert len(set(gathered((comm.node_rank, disk, inode)))) == comm.node_count
