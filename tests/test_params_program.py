"""Programs, their files, placement and the row kernels. None of it needs MPI."""

import itertools
import json
import math
import pickle
import sys

import fsspec
import jobs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpicoll._core import rows as kernels
from mpicoll.params import SGD, Adagrad, Program, Variable, _placement, _rows, _shard


def sample_program():
    return Program(
        {"layer.0/é": Variable((3, 4), ">f4", SGD(0.1), axis=-1, init=np.arange(4) / 7)},
        count=Variable((), "uint64", init=2**64 - 1),
        table=Variable((50, 2), "bfloat16", Adagrad(0.5, eps=1e-6), init=0.1),
        flags=Variable(3, bool, "assign", init=[True, False, True]),
        best=Variable(2, "float16", "assign", init=-np.inf),
        wave=Variable((0, 2), complex, init=1 - 2j),
    )


def test_importing_starts_no_mpi():
    code = "import sys, mpicoll.params; assert not {'mpi4py.MPI', 'cupy'} & set(sys.modules)"
    jobs.run([sys.executable, "-c", code])


def test_a_variable_normalises_and_copies_what_it_is_given():
    init = np.arange(6.0).reshape(3, 2).T
    variable = Variable([2, 3], ">f4", axis=-1, init=init)
    init[0, 0] = 9
    assert (variable.shape, variable.dtype, variable.axis) == ((2, 3), np.float32, 1)
    assert variable.init.tolist() == [[0, 2, 4], [1, 3, 5]]
    assert variable.nbytes == 24
    assert variable == Variable((2, 3), "float32", "add", 1, [[0, 2, 4], [1, 3, 5]])
    assert variable != Variable((2, 3), "float32", "add", 1, init)
    with pytest.raises(AttributeError, match="immutable"):
        variable.shape = (6,)


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: Variable((2, -1)), ValueError, "shape"),
        (lambda: Variable((2**40, 2**40)), ValueError, "bytes"),
        (lambda: Variable(2, object), TypeError, "dtype"),
        (lambda: Variable(2, "float33"), TypeError, "float33"),
        (lambda: Variable(2, update="sum"), ValueError, "'sum'.*assign"),
        (lambda: Variable(2, update=SGD), TypeError, "update"),
        (lambda: Variable(2, int, SGD(0.1)), TypeError, "int64"),
        (lambda: Variable(2, complex, Adagrad(0.1)), TypeError, "complex128"),
        (lambda: Variable(2, bool), TypeError, "bool"),
        (lambda: Variable(2, axis=1), ValueError, "axis is 1"),
        (lambda: Variable(2, init=[1, 2, 3]), ValueError, r"\(3,\)"),
        (lambda: Variable(2, int, init=0.5), ValueError, "0.5"),
        (lambda: Variable(2, "uint8", init=-1), ValueError, "-1"),
        (lambda: Variable(2, "float16", init=1e9), ValueError, "float16"),
        (lambda: Variable(2, init=1j), TypeError, "1j"),
        (lambda: Variable(2, init="zeros"), TypeError, "init"),
        (lambda: SGD("0.1"), TypeError, "lr"),
        (lambda: SGD(math.nan), ValueError, "lr"),
        (lambda: Adagrad(0.1, eps=0), ValueError, "eps"),
        (lambda: Program(w=np.zeros(2)), TypeError, "Variable"),
        (lambda: Program({1: Variable(2)}), TypeError, "name"),
        (lambda: Program({"w": Variable(2)}, w=Variable(3)), ValueError, "both"),
        (
            lambda: Program({"w.adagrad": Variable(2)}, w=Variable(2, update=Adagrad(1))),
            ValueError,
            "optimiser state",
        ),
    ],
)
def test_bad_descriptions_are_refused(make, kind, words):
    with pytest.raises(kind, match=words):
        make()


def test_a_program_survives_saving_and_pickling(tmp_path):
    program = sample_program()
    Program().save(tmp_path / "a" / "b")
    program.save(tmp_path / "a" / "b")
    assert [path.name for path in (tmp_path / "a" / "b").iterdir()] == ["program.json"]
    memory = fsspec.filesystem("memory")
    program.save(tmp_path.name, fs=memory)
    for copy in [
        Program.load(tmp_path / "a" / "b"),
        Program.load(tmp_path / "a" / "b" / "program.json"),
        Program.load(f"memory://{tmp_path.name}"),
        pickle.loads(pickle.dumps(program)),
    ]:
        assert copy == program
        assert list(copy) == list(program)
        assert all(copy[name].init.tobytes() == program[name].init.tobytes() for name in program)


VERSION_1 = """{"format": "mpicoll.params.Program", "version": 1, "variables": {
  "é": {"shape": [3, 2], "dtype": "int16", "update": "assign", "axis": 1,
        "init": {"shape": [2], "base64": "AQD+/w=="}},
  "b": {"shape": [2.0], "dtype": "float32", "update": {"rule": "sgd", "lr": 0.5}, "init": [1, 2]}}}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_loads_however_an_editor_saved_it(tmp_path, encoding):
    (tmp_path / "program.json").write_text(VERSION_1, encoding, newline="\r\n")
    assert Program.load(tmp_path) == {
        "é": Variable((3, 2), "int16", "assign", 1, [1, -2]),
        "b": Variable(2, "float32", SGD(0.5), init=[1, 2]),
    }


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("}}}", "}", "not valid JSON.*line"),
        ("mpicoll.params.Program", "other", "not a saved Program"),
        ('"version": 1', '"version": 2', "version 2.*newer mpicoll"),
        ('"axis"', '"axes"', "'é'.*unknown field 'axes'"),
        ('"shape": [3, 2], ', "", "lacks the field 'shape'"),
        ('"int16"', "null", "dtype"),
        ('"b"', '"é"', "twice"),
        ("AQD+/w==", "AQA=", "2 bytes.*takes 4"),
        ("AQD+/w==", "AQD+/w=!", "base64"),
        ('"sgd"', '"adam"', "'adam'"),
        ("0.5", '"0.5"', "'b'.*lr"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(tmp_path, old, new, words):
    (tmp_path / "program.json").write_text(VERSION_1.replace(old, new), "utf-8")
    with pytest.raises(ValueError, match=f"program.json: .*{words}"):
        Program.load(tmp_path)


def test_the_file_is_strict_json_and_a_missing_one_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"program\.json"):
        Program.load(tmp_path)
    sample_program().save(tmp_path)
    document = json.loads((tmp_path / "program.json").read_text(), parse_constant=pytest.fail)
    assert document["version"] == 1


def test_blocks_are_large_enough_and_balanced():
    program = Program(
        {f"small{n}": Variable(1000 + n) for n in range(40)},
        wide=Variable((100, 1001), axis=1),
        two=Variable((170, 100)),
        short=Variable((2, 20_000)),
        almost=Variable(2 * 8192 - 1),
    )
    placed = _placement.place(program, range(5, 9))
    assert [block.shape[1] for block in placed["wide"].blocks] == [251, 250, 250, 250]
    counts = {name: len({block.rank for block in each.blocks}) for name, each in placed.items()}
    assert {"wide": 4, "two": 2, "short": 2, "almost": 1, "small0": 1}.items() <= counts.items()
    blocks = [block for each in placed.values() for block in each.blocks]
    loads = [sum(block.nbytes for block in blocks if block.rank == rank) for rank in range(5, 9)]
    assert sum(loads) == sum(variable.nbytes for variable in program.values())
    assert max(loads) < 1.05 * min(loads)
    backwards = _placement.place(Program(dict(reversed(list(program.items())))), range(5, 9))
    assert all(backwards[name].blocks == placed[name].blocks for name in program)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), max_size=4), st.integers(1, 40))
def test_runs_cover_a_box_in_order(spans, most):
    box = tuple(slice(start, start + length) for start, length in spans)
    whole = np.arange(8 ** len(box)).reshape((8,) * len(box))
    flat, reached = whole[box].ravel(), 0
    for index, start, stop in _placement._runs(box, most):
        assert start == reached < stop <= start + most
        assert whole[index].ravel().tolist() == flat[start:stop].tolist()
        reached = stop
    assert reached == flat.size


@given(st.lists(st.integers(-30, 29), max_size=80), st.sets(st.integers(1, 29), max_size=6))
def test_a_route_has_each_id_once_in_its_block(ids, cuts):
    edges = np.array([0, *sorted(cuts), 30])
    route = _rows.Route(*kernels.route(np.array(ids, np.int64), edges))
    wanted = [at % 30 for at in ids]
    distinct = list(dict.fromkeys(wanted))
    by_slot = [at for lo, hi in itertools.pairwise(edges) for at in distinct if lo <= at < hi]
    assert (route.ids + np.repeat(edges[:-1], np.diff(route.bounds))).tolist() == by_slot
    assert route.firsts.tolist() == [wanted.index(at) for at in by_slot]
    assert sorted([*route.firsts, *route.repeats]) == list(range(len(ids)))
    assert [by_slot[slot] for slot in route.repeat_slots] == [wanted[at] for at in route.repeats]


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("width", [1, 2, 67])
def test_row_kernels_match_numpy(dtype, width):
    random = np.random.default_rng(0)
    table = (random.random((40, width + 3)) * 120).astype(dtype)
    values = (random.random((100, width)) * 120).astype(dtype) * (1 + 2j if "c" in dtype else 1)
    ids = random.integers(40, size=100)
    expected = table.copy()
    np.add.at(expected[:, 1:-2], ids, values)
    _rows.add(table[:, 1:-2], ids, values)
    np.testing.assert_array_equal(table, expected)
    np.testing.assert_array_equal(_rows.take(table[:, 1:-2], ids), expected[ids, 1:-2])


def test_row_kernels_stay_within_their_tables():
    table, row = np.zeros((3, 4)), np.ones((1, 4))
    assert kernels.route(np.array([0, -3, 3]), np.array([0, 3])) == 2
    assert kernels.route(np.array([-(2**63)]), np.array([0, 3])) == 0
    for arguments, kind in [
        ((table, np.array([3]), row, None), IndexError),
        ((table, np.array([-1]), row, None), IndexError),
        ((table, None, row, None), ValueError),
        ((table, np.array([0]), row.astype("f4"), None), ValueError),
        ((table[:, ::2], np.array([0]), row[:, :2], None), TypeError),
    ]:
        with pytest.raises(kind):
            kernels.copy(*arguments)
    assert not table.any()


def test_held_rows_take_memory_by_distinct_id_and_not_by_send():
    total = _shard._RowSum(1000)
    for step in range(500):
        total.add(np.array([step % 5, 7]), np.ones((2, 1)))
        assert sum(len(ids) for ids, _ in total._parts) <= 12
    ids, sums = total.total()
    assert dict(zip(ids, sums[:, 0], strict=True)) == {**dict.fromkeys(range(5), 100), 7: 500}
