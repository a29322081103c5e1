"""The releases' programs and files work unchanged. test_checkpoint_format.py has the rest."""

import json
import shutil

import jobs
import ml_dtypes
import numpy as np
import pytest
from test_docs import blocks, run_samples

from mpicoll import io, params
from mpicoll._tools.cli import main

FIRST, SECOND = "f3ed37c", "8bd6dff"
DATA = jobs.ROOT / "tests" / "data"
PAGES = """README docs/array-files docs/checkpoints docs/clusters
    docs/collectives docs/exact-sums docs/failures docs/gpu docs/input-files docs/irregular-data
    docs/migrating docs/mpi4py docs/named-variables docs/pitfalls docs/split-tensors docs/testing"""


def released(release, path):
    show = ["git", "-C", jobs.ROOT, "show", f"{release}:{path}"]
    if not shutil.which("git") or (source := jobs.run(show, check=False)).returncode:
        pytest.skip("it needs the repository's history")
    return source.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", PAGES.split())
def test_the_manuals_samples(tmp_path, name):
    page = tmp_path / "page.md"
    page.write_text(released(SECOND, f"{name}.md"), encoding="utf-8")
    run_samples(page, tmp_path)


@pytest.mark.parametrize("release", [FIRST, pytest.param(SECOND, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("cg.py --poisson 16", "converged after"),
        ("fft.py field.npy", "strongest mode (0, 0, 0), amplitude 1"),
        ("heat.py --size 16 --steps 9 --every 4 --checkpoints saves", "finished at step 9"),
        ("kmeans.py points.npy", "converged"),
        pytest.param("softmax.py", "held-out accuracy: 0.9", marks=pytest.mark.slow),
    ],
    ids=lambda value: value.split()[0],
)
@pytest.mark.slow
def test_examples(job, tmp_path, release, command, printed):
    name, *arguments = command.split()
    source = released(release, f"examples/{name}")
    np.save(tmp_path / "field.npy", np.ones((4, 6, 8)))
    np.save(tmp_path / "points.npy", np.arange(600).reshape(200, 3) % 97)
    assert printed in job(3, source, *arguments, timeout=120).stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fem", "particles"])
def test_the_second_releases_new_examples(job, tmp_path, name):
    (tmp_path / "cg.py").write_text(released(SECOND, "examples/cg.py"), encoding="utf-8")
    job(2, released(SECOND, f"examples/{name}.py"), "--output", "result.npy", timeout=200)
    assert np.isfinite(np.load(tmp_path / "result.npy")).all()


def test_the_manuals_reader_opens_the_checkpoints_of_its_release(tmp_path):
    """Today's checkpoints have a later format, and today's page has a reader for that."""
    page = tmp_path / "page.md"
    page.write_text(released(SECOND, "docs/checkpoint-format.md"), encoding="utf-8")
    exec(blocks(page, "python")[0].content, sample := {})
    folder = DATA / "checkpoint-v2"
    assert np.array_equal(sample["read"](folder, "rows"), io.load(None, folder)["rows"])


def test_a_stored_program():
    assert params.Program.load(DATA / "program-v1") == params.Program(
        w=params.Variable((2, 3), "f4", update=params.Adagrad(0.1), init=np.arange(3, dtype="f4")),
        n=params.Variable((), "int64", update="assign", init=7),
    )


@pytest.mark.parametrize(("name", "waited"), [("trace-v1", 0.0609), ("trace-8bd6dff", 0.0885)])
def test_a_stored_trace(tmp_path, capsys, name, waited):
    options = ["--timeline", f"{tmp_path}/timeline.json", "--plot", f"{tmp_path}/plot.svg"]
    assert main(["trace", str(DATA / name), "--json", *options]) == 0
    summary = json.loads(capsys.readouterr().out)
    calls = {line["call"]: line["calls"] for line in summary["lines"]}
    assert calls == {"init": 2, "allreduce": 6, "send": 1, "recv": 1}
    late = summary["ranks"][0]
    assert (late["rank"], late["late_at"]) == (1, "allreduce at solver.py:6")
    assert late["waited_for"] == pytest.approx(waited, abs=1e-4)


# What the second release's io.write was given, in dtypes that the formats lack.
WRITTEN = {
    "bf16": np.array([1.5, -2, 3], ml_dtypes.bfloat16),
    "days": np.array(["2024-02-29", "NaT"], "M8[D]"),
    "words": np.array(["Tromsø", "Oslo"]),
    "records": np.array([(1, "a")], [("n", "i2"), ("s", "U2")]),
}


@pytest.mark.parametrize("name", ["written.h5", "written.zarr"])
def test_a_stored_array_file(name):
    for key, written in WRITTEN.items():
        read = io.read(None, DATA / f"arrays-{SECOND}" / name, name=key)
        assert (read.dtype, read.shape) == (written.dtype, written.shape)
        assert read.tobytes() == written.tobytes()
