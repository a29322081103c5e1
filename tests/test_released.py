"""The first release's programs and files work unchanged. test_checkpoint_format.py has the rest."""

import json
import shutil

import jobs
import numpy as np
import pytest

from mpicoll import params
from mpicoll._tools.cli import main

RELEASE = "f3ed37c"
DATA = jobs.ROOT / "tests" / "data"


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
def test_examples(job, tmp_path, command, printed):
    name, *arguments = command.split()
    show = ["git", "-C", jobs.ROOT, "show", f"{RELEASE}:examples/{name}"]
    if not shutil.which("git") or (source := jobs.run(show, check=False)).returncode:
        pytest.skip("it needs the repository's history")
    np.save(tmp_path / "field.npy", np.ones((4, 6, 8)))
    np.save(tmp_path / "points.npy", np.arange(600).reshape(200, 3) % 97)
    assert printed in job(3, source.stdout, *arguments, timeout=120).stdout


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
