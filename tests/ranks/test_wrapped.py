"""A wrapped communicator gives what the plain one gives."""

import array
import copy
import ctypes
import inspect
import itertools
import operator
import pickle
import weakref

import numpy as np
import pytest
from mpi4py import MPI

import mpicoll
from mpicoll._core import entries
from mpicoll._diagnosis import reports

pytestmark = pytest.mark.any_size
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LAST = SIZE - 1


@pytest.fixture(scope="module")
def comms():
    plain = MPI.COMM_WORLD.Dup()
    wrapped = mpicoll.wrap(plain)
    yield plain, wrapped
    wrapped.Free()


def reduce_scatter_in_place(comm, y, counts):
    if entries.owner(comm):
        comm.Reduce_scatter(MPI.IN_PLACE, y, counts)
    else:  # MPICH's own aborts for long, uneven pieces.
        comm.Reduce_scatter(y.copy(), y[: counts[RANK]], counts)


def calls(n):
    """Each takes a communicator and two arrays of `n * SIZE * SIZE` elements."""
    counts, own, place = [n * r for r in range(SIZE)], n * RANK, MPI.IN_PLACE
    gaps, total = [n * SIZE * r for r in range(SIZE)], sum(counts)
    pairs = [n * ((r + RANK) % SIZE) for r in range(SIZE)]
    at_root = RANK == LAST
    return [
        lambda c, x, y: c.Bcast([y, (n, 1)] if SIZE > 1 else y, LAST),
        lambda c, x, y: c.Allreduce(x.reshape(SIZE, -1).T, y.reshape(SIZE, -1).T),
        lambda c, x, y: c.Allreduce(place, recvbuf=y, op=MPI.PROD),
        lambda c, x, y: c.Reduce(place if at_root else x, y, root=LAST),
        lambda c, x, y: c.Scan(x, y),
        lambda c, x, y: c.Exscan(x, y),
        lambda c, x, y: (c.Exscan(place, y), RANK or y.fill(0)),
        lambda c, x, y: c.Reduce_scatter_block(x, y[: n * SIZE]),
        lambda c, x, y: (c.Reduce_scatter_block(place, y), y[n * SIZE :].fill(0)),
        lambda c, x, y: c.Reduce_scatter(x[:total], y[:own], counts),
        lambda c, x, y: c.Reduce_scatter(x[:total], y[:own]),
        lambda c, x, y: (reduce_scatter_in_place(c, y[:total], counts), y[own:].fill(0)),
        lambda c, x, y: c.Gather(place if at_root else x[:n], [y, n], LAST),
        lambda c, x, y: c.Scatter([x, n], place if at_root else y[:n], LAST),
        lambda c, x, y: c.Scatter(x, y[: n * SIZE], 0),
        lambda c, x, y: c.Allgather([x[:n], MPI.BYTE], [y[: n * SIZE], MPI.BYTE]),
        lambda c, x, y: c.Allgather(place, y),
        lambda c, x, y: c.Alltoall(x, y),
        lambda c, x, y: c.Alltoall(place, y),
        lambda c, x, y: c.Gatherv(x[:own], [y, counts], LAST),
        lambda c, x, y: c.Gatherv(x[:own], [y, (counts, gaps)], 0),
        lambda c, x, y: c.Gatherv(place if at_root else x[:own], [y, np.array(counts)], LAST),
        lambda c, x, y: c.Scatterv([x, counts], y[:own], 0),
        lambda c, x, y: c.Scatterv([x, (counts, gaps[::-1])], y[:own], LAST),
        lambda c, x, y: c.Allgatherv(x[:own], [y, (counts, np.cumsum([0, *counts[:-1]]) + n)]),
        lambda c, x, y: c.Allgatherv(place, [y, counts]),
        lambda c, x, y: c.Alltoallv([x, pairs], [y, pairs]),
        lambda c, x, y: c.Alltoallv(place, [y, pairs]),
        lambda c, x, y: c.Alltoallv([x, pairs], [y, (pairs, gaps if RANK else None)]),
        lambda c, x, y: c.Ibcast(y, LAST).Wait(),
        lambda c, x, y: c.Igather(x[:n], [y, n], LAST).Wait(),
        lambda c, x, y: c.Iscatter([x, n], y[:n], LAST).wait(),
        lambda c, x, y: c.Iallgather(x[:n].copy(), [y, n]).Wait(),
        lambda c, x, y: c.Ialltoall(x, y).Wait(),
        lambda c, x, y: c.Ireduce(x, y, MPI.PROD, LAST).Wait(),
        lambda c, x, y: c.Iscan(x, y).Wait(),
        lambda c, x, y: c.Igatherv(x[:own], [y, counts], LAST).Wait(),
        lambda c, x, y: MPI.Request.Waitall([c.Iallreduce(x, y), c.Ibarrier()]),
        lambda c, x, y: c.Sendrecv(x, (RANK + 1) % SIZE, 5, y, (RANK - 1) % SIZE),
    ]


@pytest.mark.parametrize(("dtype", "n"), [("f8", 1), ("i2", 0), ("c8", 3), ("u4", 20_000)])
def test_buffers(comms, dtype, n):
    n = min(n, 500_000 // SIZE**2)
    for index, call in enumerate(calls(n)[0 if n else 2 :]):
        results = []
        for comm in comms:
            x, y = np.random.default_rng(RANK).integers(1, 4, (2, n * SIZE * SIZE)).astype(dtype)
            call(comm, x, y)
            results.append(np.stack([x, y]))
        assert np.array_equal(*results), index


@pytest.mark.parametrize("op", ["MIN", "MAX", "BAND", "BOR", "BXOR", "LAND", "LOR", "LXOR"])
def test_ops(comms, op):
    for dtype in "?i" if op[0] == "L" else "ib":
        x = np.random.default_rng(RANK).integers(-2, 3, 50).astype(dtype)
        results = np.empty((2, 50), dtype)
        for comm, out in zip(comms, results, strict=True):
            comm.Allreduce(x, out, getattr(MPI, op))
        assert np.array_equal(*results)


def test_a_request_keeps_its_buffers_until_it_is_complete(comms):
    x = np.ones(3)
    request, alive = MPI.Request(comms[1].Ibcast(x)), weakref.ref(x)
    del x
    assert alive() is not None and request.Wait()


def test_objects(comms):
    numbers = [
        0.1 * 10**RANK,
        np.float64(0.3) / (RANK + 1),
        2**62,
        RANK % 2 == 0,
        [1, 0.5][RANK % 2],
    ]
    for value in [*numbers, float("nan") if RANK else 1.0, 2**70, f"<{RANK}>", [RANK]]:
        plain, wrapped = (
            [
                *(comm.allreduce(value, op) for op in (MPI.SUM, MPI.MAX, MPI.LOR, operator.add)),
                comm.reduce(value, root=LAST),
                comm.scan(value),
                comm.exscan(value),
                comm.bcast(value, LAST),
                comm.gather(value, LAST),
                comm.scatter([(value, r) for r in range(SIZE)], LAST),
                comm.scatter(None),
                comm.allgather(value),
                comm.alltoall([value] * SIZE),
            ]
            for comm in comms
        )
        assert repr(wrapped) == repr(plain)


def test_the_engine_reduces_plain_buffers(comms):
    """Only the engine's maximum is sure to keep a NaN, from whichever rank it comes."""
    for source in range(SIZE):
        x = np.full(4, np.nan if source == RANK else 1.0)
        comms[1].Allreduce(MPI.IN_PLACE, x, MPI.MAX)
        assert np.isnan(x).all()


def test_ranks_for_which_the_engine_is_suited_or_not_stay_in_step(comms):
    """After each odd call they ask each other first, for some dozens of calls."""
    counts = [2] * SIZE
    for turn in range(200):
        odd = turn in (3, 4, 150) and RANK == LAST
        x, y = np.full(2, turn + RANK, "f8"), np.zeros(2 * SIZE)
        comms[1].Allgatherv(memoryview(x) if odd else x, [y, counts])
        assert y.tolist() == np.repeat(turn + np.arange(SIZE), 2).tolist()
        comms[1].Alltoallv([y, [16] * SIZE, MPI.BYTE] if odd else [y, counts], [y.copy(), counts])
        if SIZE > 1 and turn in (0, 10, 140):
            with pytest.raises(mpicoll.MismatchError, match="expects 8 bytes"):
                comms[1].Allgatherv(x, [y, [2] * LAST + [1] if RANK == 0 else counts])


def test_raw_bytes_and_arrays_of_bytes_reduce_together(comms):
    for comm in comms:
        for odd in (bytearray, memoryview):
            x, y = np.full(SIZE, RANK, "u1"), np.zeros(SIZE, "u1")
            given = odd(x) if RANK == LAST else x
            comm.Allreduce(given, y, MPI.MAX)
            assert y.tolist() == [LAST] * SIZE
            comm.Reduce_scatter(given, y[:1], [1] * SIZE, MPI.MIN)
            assert y[0] == 0
        with pytest.raises(ValueError, match="mismatch in send and receive"):
            comm.Allreduce(x, [y, MPI.BYTE], MPI.BOR)


def test_every_buffer_that_mpi4py_takes_is_read():
    """A rank whose call is not understood skips the check, in which its peers wait for it."""
    memories = [bytearray(8), (ctypes.c_double * 1)(), array.array("B", [0] * 8), np.zeros(())]
    memories += [np.zeros(8, "B").view(code) for code in ("?", "B", "b", "d", "f", "F", "S1")]
    rests = [[0], [1], [np.int8(1)], [None], [(1, 0)], [[1]], [([1], [0])], [1, 0, "B"]]
    rests += [[kind] for kind in ("B", "f8", MPI.BYTE, MPI.CHAR)]
    rests += [[None, None], [None, None, None], [0, MPI.DOUBLE]]
    buffers = [*memories, np.zeros(0), MPI.buffer.allocate(8)]
    buffers += [[memory, *rest] for memory in memories for rest in rests]
    buffers += [[nothing, 0, MPI.DOUBLE] for nothing in (None, MPI.BOTTOM)]
    firsts = [("Allreduce", np.zeros(8, "B")), ("Allreduce", np.zeros(1))]
    firsts += [(name, MPI.IN_PLACE) for name in ("Allreduce", "Allgather", "Allgatherv")]
    plain = MPI.COMM_SELF.Dup()
    wrapped = mpicoll.wrap(plain)
    taken = 0
    for (name, first), buffer in itertools.product(firsts, buffers):
        try:
            getattr(plain, name)(first, buffer)
        except (MPI.Exception, TypeError, ValueError, KeyError):
            continue
        taken += 1
        entry = inspect.getattr_static(wrapped, name)
        assert entries.describe(entry, wrapped, first, buffer), (name, first, buffer)
    assert taken > 100
    wrapped.Free()


def test_a_message_that_is_too_long_raises_as_in_mpi4py(comms):
    for comm in comms:
        sending = comm.Isend(np.ones(4), (RANK + 1) % SIZE)
        try:
            comm.Recv(np.zeros(2), (RANK - 1) % SIZE)
            outcome = MPI.SUCCESS  # Some libraries miss it in a message to oneself.
        except MPI.Exception as error:
            outcome = error.Get_error_class()
        sending.Wait()
        assert outcome == MPI.ERR_TRUNCATE or SIZE == 1


def test_derived_communicators_are_wrapped(comms):
    plain, wrapped = comms
    grid = wrapped.Create_cart([SIZE], [True])
    later, request = wrapped.Idup()
    request.Wait()
    made = [grid, grid.Sub([True]), grid.Dup(), later, wrapped.Split(0, -RANK)]
    made += [wrapped.Create_group(wrapped.group), wrapped.Split_type(MPI.COMM_TYPE_SHARED)]
    assert (type(wrapped), type(grid), wrapped.handle) == (type(plain), MPI.Cartcomm, plain.handle)
    assert grid.neighbor_allgather(RANK) == [(RANK - 1) % SIZE, (RANK + 1) % SIZE]
    if SIZE > 1:
        with pytest.raises(mpicoll.MismatchError, match=r"Rank \d+ sends 16 bytes of float64, but"):
            grid.Neighbor_allgather(np.ones(2), np.empty(6))
    for comm in made:
        if comm.size > 1:
            with pytest.raises(mpicoll.MismatchError, match="root"):
                comm.bcast(None, comm.rank)
        assert comm.allreduce(1) == comm.size
        same_handle = MPI.Intracomm(comm)
        comm.Free()
        assert entries.owner(same_handle) is None
    assert entries.owner(plain) is None and mpicoll.wrap(wrapped) is wrapped


def test_an_object_without_a_pickle_raises_on_its_rank_alone(comms):
    grid = comms[1].Create_cart([SIZE], [True])
    names = "bcast gather allgather reduce allreduce scan neighbor_allgather scatter alltoall"
    for name in names.split() * 2:
        call, each = getattr(grid, name), name in ("scatter", "alltoall")
        if RANK == 0:
            with pytest.raises(TypeError, match="pickle"):
                call([(n for n in ())] * SIZE if each else (n for n in ()))
        call([1] * SIZE if each else 1)
    assert grid.allreduce(1) == SIZE
    grid.Free()


def test_short_rooted_calls_from_every_root_and_any_memory(comms):
    """Ranks take turns with a derived datatype, or memory that is not NumPy's."""
    spaced = MPI.DOUBLE.Create_resized(0, 16).Commit()
    for turn, root in enumerate([*range(SIZE)] * 4):
        is_odd, results = turn >= SIZE and turn // SIZE % SIZE == RANK, []
        kind = spaced if is_odd and turn % 2 else MPI.DOUBLE
        for comm in comms:
            arrays = np.random.default_rng([RANK, turn]).integers(9, size=(8, 6 * SIZE)) * 1.0
            a, b, c, d, e, f, g, h = (memoryview(x) if is_odd else x for x in arrays)
            comm.Bcast([a, 3, kind], root)
            comm.Gather([b, 3, kind], [c, 3, kind], root)
            comm.Gather(MPI.IN_PLACE if root == RANK else [b, 3, kind], [d, 3, kind], root)
            comm.Scatter([e, 3, kind], [f, 3, kind], root)
            comm.Reduce(g, h, MPI.MAX, root)
            pieces = [bytes([r]) * (30_000 if (r + turn) % 3 == 0 else r) for r in range(SIZE)]
            found = [comm.gather(pieces[RANK], root), comm.scatter(pieces, root)]
            found += [comm.bcast(pieces[RANK], root), comm.reduce(pieces[RANK], root=root)]
            results.append([arrays.tolist(), found])
        assert results[0] == results[1], turn
    spaced.Free()


def test_a_repeat_waits_only_where_mpi_would(comms):
    """Rank 0 comes to each call only when the last rank has left it."""
    plain, wrapped = comms
    # Each rank is its own neighbour too, since Open MPI hangs if one only sends or only receives.
    sources = [RANK, LAST] if RANK == 0 else [RANK]
    path = wrapped.Create_dist_graph_adjacent(sources, [RANK, 0] if RANK == LAST else [RANK])
    x, y = np.ones(2), np.zeros(2 * SIZE)
    for call in [
        lambda: wrapped.Bcast(x, LAST),
        lambda: wrapped.Scatter(y, x, LAST),
        lambda: wrapped.Reduce(x, y[:2]),
        lambda: wrapped.Gather(x, y),
        lambda: wrapped.bcast(RANK, LAST),
        lambda: wrapped.scatter(range(SIZE), LAST),
        lambda: wrapped.gather(RANK),
        lambda: wrapped.reduce(RANK),
        lambda: path.Neighbor_allgather(x, np.zeros(2 * len(sources))),
    ]:
        first = call()
        if RANK == 0 < LAST:
            plain.recv(source=LAST)
        assert [call() for _ in range(3)] == [first] * 3
        if RANK == LAST > 0:
            plain.send(None, 0)
    path.Free()


@pytest.mark.parametrize("slip", ["datatype", "count", "call", "root"])
def test_no_rank_takes_data_from_a_repeat_that_does_not_match(comms, slip):
    if SIZE == 1:
        pytest.skip("one rank always agrees")
    comm = comms[1].Split(RANK // 2 if RANK < 2 else MPI.UNDEFINED)
    if not comm:
        return
    x = np.full(4, 1.0 - RANK)
    for root, n in itertools.product((0, 1), (2, 4)):
        comm.Bcast(np.zeros(n), root)
    with pytest.raises((mpicoll.MismatchError, mpicoll.PeerError)) as caught:
        if RANK and slip != "call":
            wrong = {"datatype": x.view("i8"), "count": x[:2]}.get(slip, x)
            comm.Bcast(wrong, int(slip == "root"))
        elif RANK or slip != "call":
            comm.Bcast(x)
        comm.allreduce(1)
    assert x.tolist() == [1 - RANK] * 4
    if RANK:
        title, *rows = str(caught.value).splitlines()
        assert title.startswith("ranks disagree in collective 5 on Split(0)")
        assert "Bcast(" in rows[1] and all("test_wrapped.py" in row for row in rows[:2])
    comm.Free()


def test_a_freed_communicators_state_serves_the_next(comms):
    states = set()
    for turn in range(40):
        comm = comms[1].Split(0, -RANK if turn == 30 else RANK)
        if SIZE > 1:
            states.add(entries.owner(comm).state)
        assert [comm.bcast(turn + comm.rank) for _ in range(1 + (turn == 20))][-1] == turn
        assert MPI.Intracomm(comm).allreduce(1) == SIZE
        comm.Free()
    assert len(states) < 30


def test_a_datatype_that_is_not_the_arrays_is_named(comms, monkeypatch):
    monkeypatch.setattr(reports, "say", (said := []).append)
    for dtype, named in ("c16", MPI.DOUBLE), ("u4", MPI.INT), ("u1", MPI.DOUBLE), ("f2", MPI.INT):
        comms[1].Bcast([np.zeros(8, dtype), named])
    [warning] = said
    assert "an array of float16 is passed as MPI.INT at test_wrapped.py" in warning


def test_methods_look_like_mpi4pys(comms):
    method = MPI.Comm.bcast
    assert pickle.loads(pickle.dumps(method)) is copy.deepcopy(method) is method
    assert inspect.getfullargspec(method) == inspect.getfullargspec(method.original)
    assert repr(method) == repr(method.original) and weakref.ref(method)() is method
    for bound in MPI.COMM_WORLD.bcast, MPI.Request.Waitall:
        assert pickle.loads(pickle.dumps(bound)) == bound
    assert list(inspect.signature(comms[1].bcast).parameters) == ["obj", "root"]


@pytest.mark.parametrize(
    "comm", [None, MPI.COMM_NULL, MPI.Intracomm(), MPI.Intercomm()], ids=lambda c: type(c).__name__
)
def test_only_intracommunicators_can_be_wrapped(comm):
    with pytest.raises(TypeError, match="must be an mpi4py intracommunicator"):
        mpicoll.wrap(comm)


@pytest.mark.slow
def test_a_report_leaves_alone_a_handle_that_was_freed_through_another_object():
    plain = MPI.COMM_WORLD.Dup()
    plain.Set_name("mesh")
    wrapped = mpicoll.wrap(plain)
    wrapped.Barrier()
    group = entries.owner(wrapped).state.group
    assert group.name == "mesh"
    plain.Free()
    assert (group.name, group.unmatched()) == ("", [])
