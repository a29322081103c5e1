"""Input shared out among ranks: each file and each sample goes to exactly one."""

import gzip
import itertools

import h5py
import numpy as np
import pytest
from formats import bytes_read

import mpicoll
from mpicoll import io
from mpicoll.io import feed
from mpicoll.io._arrays import ranges
from mpicoll.io._feeder import batches as feeding
from mpicoll.io._feeder import shared_text, text
from mpicoll.io._feeder import stored as arrays

pytestmark = pytest.mark.transports("shm", "cyclic")
several = pytest.mark.mpi(min_size=2)


@pytest.fixture
def write(comm, shared_path, meet):
    """write(name, content) makes a file of bytes, or of an array, that all ranks see."""

    def write(name, content):
        path = shared_path / name
        if comm.rank == 0:
            if isinstance(content, bytes):
                path.write_bytes(content)
            elif ".npy" in name:
                with (gzip.open if name.endswith(".gz") else open)(path, "wb") as file:
                    np.save(file, content)
            else:
                np.savetxt(path, content, delimiter=",", header="numbers", comments="")
        meet()
        return path

    return write


@pytest.mark.parametrize("count", [0, 2, 10])
def test_files_go_out_in_runs_of_rank_0s_order(comm, count):
    files = [f"part-{7 * i % 10}" for i in range(count)]
    listed = np.random.default_rng(comm.rank).permutation(files).tolist() if comm.rank else files
    assert io.shard_files(comm, listed) == np.array_split(files, comm.size)[comm.rank].tolist()


def test_files_are_balanced_by_bytes(comm, write, gathered):
    sizes = [1200, *[100] * 12 * (comm.size - 1), 0]
    files = [write(f"{i}", bytes(size)) for i, size in enumerate(sizes)]
    mine = io.shard_files(comm, files[::-1] if comm.rank else files, by="bytes")
    assert sum(path.stat().st_size for path in mine) == 1200
    assert sorted(path for share in gathered(mine) for path in share) == sorted(files)
    with pytest.raises(FileNotFoundError, match=r"absent\.txt"):
        io.shard_files(comm, [*files, "absent.txt"], by="bytes")


@several
def test_different_sets_of_files_raise(comm):
    with pytest.raises(mpicoll.MismatchError, match=r"rank  1 +lacks b; adds c"):
        io.shard_files(comm, ["a", "c" if comm.rank == 1 else "b"])
    with pytest.raises(mpicoll.MismatchError, match="shard_files: by"):
        io.shard_files(comm, ["a"], by="bytes" if comm.rank else "count")


@pytest.mark.parametrize("length", [0, 1, 24, 25, 29, 47])
def test_ranks_get_disjoint_samples_and_as_many_batches(comm, write, monkeypatch, length):
    monkeypatch.setattr(feeding, "_CHUNK_VALUES", 90)
    monkeypatch.setattr(arrays, "_WINDOW", 250)
    monkeypatch.setattr(ranges, "LOCAL", ranges.LOCAL._replace(skip_bytes=200 * (comm.rank % 2)))
    x = np.arange(3.0 * length).reshape(-1, 3)
    files = {
        "c": write("c.npy", x),
        "fortran": write("f.npy", np.asfortranarray(x, ">f4")),
        "packed": write("c.npy.gz", x),
        "text": write("x.csv.gz", x) if length else write("x.csv", b""),
    }
    if comm.rank % 2:
        files = dict(reversed(files.items()))
    for batch_size, drop_last in [(1, False), (3, False), (3, True), (100, False)]:
        size = batch_size * comm.size
        starts = range(0, length - (length % size if drop_last else 0), size)
        batches = feed(files, dict.fromkeys(files, 3), batch_size, comm=comm, drop_last=drop_last)
        for at, batch in zip(starts, batches, strict=True):
            wanted = np.array_split(x[at : at + size], comm.size)[comm.rank]
            for name in files:
                np.testing.assert_array_equal(batch[name], wanted, strict=True)
            assert comm.allreduce(len(wanted)) == len(x[at : at + size])


def outcome(files, batch_size, comm=None):
    """The samples of all ranks, and the error that ends them."""
    samples = []
    try:
        for batch in feed(files, dict.fromkeys(files, 3), batch_size, comm=comm):
            samples += (batch["x"] if comm is None else comm.allgather(batch["x"])).tolist()
    except ValueError as error:
        return samples, str(error).partition(": ")[2]
    return samples, None


@pytest.mark.slow
@pytest.mark.transports("shm")
@pytest.mark.parametrize("names", ["", "a,b,c"])
@pytest.mark.parametrize(
    "odd", ["", "# 1,2", "1,2,x", "1,2,", "1,2", ",,", "1," * 1500 + "1,2,3", "#" * 3000], ids=len
)
def test_text_read_in_shares_gives_what_one_process_reads(comm, write, monkeypatch, names, odd):
    for name, value in [("_LARGEST_BLOCK", 64), ("_OVERHANG", 4), ("_LONGEST_LINE", 1000)]:
        monkeypatch.setattr(shared_text, name, value)
    monkeypatch.setattr(text, "_BLOCK_BYTES", 200)
    monkeypatch.setattr(text, "_FIRST_BYTES", 200)
    monkeypatch.setattr(feeding, "_CHUNK_VALUES", 60)
    for place, end in zip(range(40, 45), itertools.cycle(["\n", "\r\n", "\r"])):
        lines = [f"{row}.5,{row},{-row}" for row in range(70)]
        lines.insert(place, odd)
        files = {name: write(f"{name}{place}", end.join([names, *lines]).encode()) for name in "xy"}
        samples, error = outcome(files, 2, comm)
        alone, expected = outcome(files, 2 * comm.size)
        assert error == expected
        assert samples == alone[: len(samples) if error else None]
        assert len(samples) >= len(alone) - 2 * comm.size


@several
@pytest.mark.transports("shm")
@pytest.mark.parametrize(
    ("row", "odd", "values"),
    [
        ("a,{}", '"b\n' + "c,7\n" * 40 + 'd",-1', [-1]),
        ("a,{}", '"b\nc,7\nd",-1', [-1]),
        ("a,{}", "Total,-1", [-1]),
        ("{}", "", [-2]),
        ("{}", "\n" * 99, [-2] * 100),
    ],
    ids=["long cell", "short cell", "total", "blank", "blanks"],
)
def test_rows_do_not_depend_on_where_shares_end(comm, write, monkeypatch, row, odd, values):
    monkeypatch.setattr(shared_text, "_LARGEST_BLOCK", 64)
    monkeypatch.setattr(text, "_BLOCK_BYTES", 200)
    monkeypatch.setattr(text, "_FIRST_BYTES", 200)
    for place in range(100, 118):
        rows = [row.format(value) for value in ["x", *range(150)]]
        rows.insert(1 + place, odd)
        path = write(f"x{place}", "\n".join(rows).encode())
        batches = feed({"x": path}, {"x": ()}, 16, comm=comm, columns="x", missing=-2)
        read = np.concatenate([comm.allgather(batch["x"]) for batch in batches])
        assert read.tolist() == [*range(place), *values, *range(place, 150)]


@several
@pytest.mark.transports("shm")
@pytest.mark.parametrize("kind", ["csv", "hdf5 gzip"])
def test_each_rank_reads_about_its_share(comm, shared_path, meet, monkeypatch, kind):
    monkeypatch.setattr(arrays, "_WINDOW", 1 << 19)
    x = np.random.default_rng(0).random((60_000, 4))
    path = shared_path / "x"
    if comm.rank == 0 and kind == "csv":
        path.write_text("a,b,c,d\n" + "%r,%r,%r,%r\n" * len(x) % tuple(x.ravel().tolist()))
    elif comm.rank == 0:
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=x, chunks=(1000, 4), compression=1)
    meet()
    for _ in range(2):  # The first time, modules are read too.
        before = bytes_read()
        batches = [batch["x"] for batch in feed({"x": path}, {"x": 4}, 500, comm=comm)]
    assert bytes_read() - before < 1.4 * path.stat().st_size / comm.size
    mine = x.reshape(-1, comm.size, 500, 4)[:, comm.rank]
    np.testing.assert_array_equal(np.array(batches), mine)


@pytest.mark.parametrize("kind", ["text", "npy"])
def test_the_first_bad_value_raises_on_all_ranks_after_the_same_batch(comm, write, kind):
    for bad in range(12, 12 + comm.size):
        x = np.arange(40.0)
        x[bad : bad + 2] = 0.5
        path = write(f"{bad}.{kind}", x)
        place = f"line {bad + 2}" if kind == "text" else rf"element \[{bad}\]"
        seen = []
        with pytest.raises(ValueError, match=f"{path}, {place}") as caught:
            for batch in feed({"x": path}, {"x": ()}, 1, comm=comm, dtype=int):
                seen += comm.allgather(batch["x"]).tolist()
        assert seen == list(range(12))
        assert isinstance(caught.value, mpicoll.PeerError) == (comm.rank != bad - 12)


def test_faults_of_the_whole_file_raise_on_all_ranks(comm, write):
    files = {"x": write("x.txt", b"1 2\n3 4\n5\n"), "y": write("y.npy", np.arange(6))}
    with pytest.raises(ValueError, match=r"x\.txt, line 3: the file ends with 1 of the 2"):
        list(feed(files, {"x": 2, "y": 2}, 1, comm=comm))
    with pytest.raises(ValueError, match=r"'x' ends in .*x\.txt, line 3, after 5 samples"):
        list(feed(files, {"x": 1, "y": 1}, 1, comm=comm))


@several
def test_ranks_that_see_different_files_raise(comm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if comm.rank:
        (tmp_path / "x.txt").write_text("1 2 3")
    with pytest.raises(FileNotFoundError, match=r"failed on rank 0: .*x\.txt"):
        feed({"x": "x.txt"}, {"x": 1}, 1, comm=comm)
    if not comm.rank:
        (tmp_path / "x.txt").write_text("1 2")
    with pytest.raises(mpicoll.MismatchError, match=r"content of x.txt\n +rank  0 +version 1"):
        list(feed({"x": "x.txt"}, {"x": 1}, 1, comm=comm))


@several
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"files": {"x": "other.txt"}}, "path of 'x'"),
        ({"files": {"y": "x.txt"}, "dims": {"y": 1}}, "names"),
        ({"dims": {"x": 2}}, "dims of 'x'"),
        ({"batch_size": 2}, "batch_size"),
        ({"drop_last": True}, "drop_last"),
        ({"dtype": int}, "dtype of 'x'"),
    ],
)
def test_different_arguments_raise(comm, change, words):
    arguments = {"files": {"x": "x.txt"}, "dims": {"x": 1}, "batch_size": 1, "comm": comm}
    with pytest.raises(mpicoll.MismatchError, match=f"ranks disagree in feed: {words}"):
        feed(**arguments | (change if comm.rank else {}))


def test_a_loop_may_be_left_early(comm, write):
    path = write("x.npy", np.arange(10**6))
    for _ in range(2):
        for batch in feed({"x": path}, {"x": ()}, 1, comm=comm):
            assert comm.allgather(batch["x"]).tolist() == list(range(comm.size))
            break
