"""Type checkers see what the calls give, and the stub agrees with the methods."""

import ast
import inspect
import sys

import jobs
import pytest
from test_docs import blocks

from mpicoll._api import methods

STUB = ast.parse((jobs.ROOT / "mpicoll/_api/methods.pyi").read_text())
CLASSES = {node.name: node.body for node in STUB.body if isinstance(node, ast.ClassDef)}
EXAMPLES = "cg fem fft heat kmeans ocean particles softmax"
PAGES = "collectives irregular-data exact-sums split-tensors tracing"

# Both checkers report a comment that ignores no error.
USES = """
    # pyright: reportUnnecessaryTypeIgnoreComment=true
    from typing import Any, assert_type

    import numpy as np
    from mpi4py import MPI
    from numpy.typing import NDArray

    import mpicoll

    Floats = NDArray[np.float32]


    def use(comm: mpicoll.Communicator, x: Floats, n: NDArray[np.int64]) -> None:
        assert_type(comm.allreduce(x, MPI.SUM), Floats)
        assert_type(comm.allreduce(1), int)
        assert_type(comm.allreduce(1, "mean"), float)
        assert_type(comm.allreduce({"e": 1.0}, {"e": "min"}), dict[str, Any])
        assert_type(comm.gather(x), Floats | None)
        assert_type(comm.start.allgather(x), mpicoll.Handle[Floats])
        assert_type(mpicoll.wait_all([comm.start.scan(x, np.hypot)]), list[Floats])
        assert_type(comm.route(x, n, return_sizes=True), tuple[Floats, list[int]])
        assert_type(comm.sort(n, x), tuple[NDArray[np.int64], Floats])
        assert_type(comm.ghosts(3, n).start.forward(x).wait(), Floats)
        assert_type(comm.exact_dot(x, x), float)
        assert_type(comm.start.gather(x).wait(), Floats | None)
        assert_type(comm.start.allreduce(1, "mean"), mpicoll.Handle[float])
        comm.start.allreduce(x, "summ")  # type: ignore
        assert_type(comm.partition(x), NDArray[np.intp])
        comm.gather(x).sum()  # type: ignore
        comm.allreduce(x, "summ")  # type: ignore
        comm.ghosts(3, n).reverse(x, x, "mean")  # type: ignore
"""


def test_the_stub_has_each_method_with_its_parameters():
    for name in "ArrayMethods", "Methods", "OwnCalls":
        declared = {
            key: value for key, value in vars(getattr(methods, name)).items() if key[0] != "_"
        }
        assert {node.name for node in CLASSES[name]} == declared.keys()
        for node in CLASSES[name]:
            real = inspect.signature(declared[node.name]).parameters.values()
            stated = [
                (a.arg, a in node.args.kwonlyargs) for a in node.args.args + node.args.kwonlyargs
            ]
            assert stated == [(each.name, each.kind == each.KEYWORD_ONLY) for each in real]


@pytest.mark.slow
@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_checkers_accept_the_samples_and_see_mistakes(tmp_path, checker):
    pytest.importorskip(checker)
    files = [
        jobs.script(tmp_path, USES, "uses.py"),
        *(jobs.ROOT / f"examples/{name}.py" for name in EXAMPLES.split()),
    ]
    for page in PAGES.split():
        files.append(tmp_path / f"{page.replace('-', '_')}_page.py")
        samples = blocks(jobs.ROOT / "docs" / f"{page}.md", "python")
        files[-1].write_text("".join(block.content for block in samples))
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {jobs.ROOT}\nignore_missing_imports = True\n"
        "follow_imports = silent\nwarn_unused_ignores = True\n"
    )
    (tmp_path / "pyrightconfig.json").write_text(
        f'{{"extraPaths": ["{jobs.ROOT}"], "reportMissingImports": false,'
        ' "useLibraryCodeForTypes": false}'
    )
    options = ["--pythonpath", sys.executable] * (checker == "pyright")
    jobs.run([sys.executable, "-m", checker, *options, *files], cwd=tmp_path, timeout=280)
