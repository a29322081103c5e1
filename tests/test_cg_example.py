"""examples/cg.py solves its problem, with the same bits on any number of ranks."""

import gzip
import re
import runpy

import jobs
import numpy as np
import pytest

sparse = pytest.importorskip("scipy.sparse")
scipy_io = pytest.importorskip("scipy.io")

CG = jobs.ROOT / "examples" / "cg.py"
BANNER = "%%MatrixMarket matrix coordinate real symmetric\n"
SMALL = BANNER + "% a comment\n2 2 3\n1 1 1.5\n2 1 -1\n2 2 2000\n"


@pytest.fixture(scope="module")
def read_matrix():
    return runpy.run_path(str(CG))["read_matrix"]


@pytest.mark.slow
@pytest.mark.parametrize("problem", ["poisson", "file"])
def test_iterates_have_the_same_bits_on_any_number_of_ranks(tmp_path, problem):
    arguments = ["--poisson", 13]
    if problem == "file":
        rng = np.random.default_rng(0)
        m = rng.normal(size=(101, 101)) * (rng.random((101, 101)) < 0.05)
        arguments = [tmp_path / "a.mtx"]
        scipy_io.mmwrite(
            arguments[0], sparse.coo_array(m @ m.T + np.eye(101)), symmetry="symmetric"
        )
    outputs = [jobs.mpiexec(ranks, CG, *arguments, "--every", 1).stdout for ranks in (1, 2, 3, 4)]
    assert outputs[1:] == outputs[:1] * 3
    count, error = re.search(r"after (\d+) iterations, with an error of (.*)", outputs[0]).groups()
    assert len(set(re.findall(r"of x (\w+)", outputs[0]))) == int(count) > 10
    assert float(error) < 1e-8


def test_a_rank_may_have_no_rows(tmp_path):
    (tmp_path / "a.mtx").write_text(SMALL)
    assert "converged after 2 iterations" in jobs.mpiexec(3, CG, tmp_path / "a.mtx").stdout


def test_a_bad_file_ends_the_job_with_one_message(tmp_path):
    (tmp_path / "a.mtx").write_text(SMALL.replace("1.5", "1,5"))
    done = jobs.mpiexec(2, CG, tmp_path / "a.mtx", check=False)
    assert done.returncode
    assert done.stderr.count("is not two integers and a number") == 1
    assert "a.mtx: line 4" in done.stderr


def test_files_as_people_save_them(read_matrix, tmp_path):
    text = "\ufeff\n" + SMALL.replace("2000", "+2.0D+03 % last").replace("\n", " \r\n\r\n")
    (tmp_path / "a.mtx.gz").write_bytes(gzip.compress(text.encode()))
    assert read_matrix(tmp_path / "a.mtx.gz").toarray().tolist() == [[1.5, -1], [-1, 2000]]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (SMALL, "", "line 1 must read"),
        ("real", "complex", "line 1 must read"),
        ("1.5", "1.5 7", "line 4 is not"),
        ("2 2 3", "2 2 4", "count its entries"),
        ("2 1 -1", "2 0 -1", "between 1 and 2"),
        ("1.5", "nan", "finite"),
        ("2 2 3", "2 2 4\n1 2 -1", "one triangle"),
        ("symmetric", "general", "not symmetric"),
        ("1.5", "-1.5", "not positive definite"),
    ],
)
def test_bad_files(read_matrix, tmp_path, old, new, words):
    (tmp_path / "a.mtx").write_text(SMALL.replace(old, new))
    with pytest.raises(ValueError, match=words):
        read_matrix(tmp_path / "a.mtx")
