"""The benchmark harness: that it measures what it says, and notices wrong results."""

import json
import sys
from types import SimpleNamespace

import jobs
import pytest

from mpicoll._tools.bench import suites, units
from mpicoll._tools.bench.results import Figure, Results, Row
from mpicoll._tools.bench.workload import Workload

BENCHMARKS = jobs.ROOT / "benchmarks"
BRIEFLY = ["--turns", "1", "--seconds", "0"]

# Its times are sleeps, which can only be held to a lower bound.
TOY = """
    import contextlib, time
    import numpy as np
    from mpicoll._tools.bench import EXTRA_MEMORY, Case, Contender, Meter, MiB, Skip

    def cases(bench):
        def contender(name, call, verify=lambda _: True, **options):
            return Contender(name, call, verify, **options)

        def slow_last_rank():
            yield [contender("ours", lambda: time.sleep(0.06 * bench.rank), calls=2)]

        def order():
            log = []
            nap = lambda: time.sleep(0.005)
            yield [contender(n, nap, prepare=lambda span, n=n: log.append((n, span)))
                   for n in "ab"]
            assert bench.mpi.bcast(log) == log
            assert [span for _, span in log] == sorted({span for _, span in log})
            assert "".join(name for name, _ in log).endswith("abbaab")

        def solo():
            @contextlib.contextmanager
            def serve():
                while bench.rank == 1 and bench.mpi.recv(source=0):
                    bench.mpi.send("pong", 0)
                yield
                if bench.rank == 0:
                    bench.mpi.send(None, 1)
            ping = lambda: bench.mpi.sendrecv("ping", 1)
            yield [contender("ours", ping, lambda reply: reply == "pong", turn=serve)]

        def meter():
            (bench.folder / str(bench.rank)).touch()
            yield [contender("ours", lambda: 10 + bench.rank)]

        def memory():
            yield [contender("ours", lambda: np.ones(64 * MiB, "u1").max())]

        def skipped():
            bench.need_memory(1 << 50)
            yield []

        def wrong():
            yield [contender("ours", int), contender("peer", int, lambda _: bench.rank == 0)]

        yield Case("wrong", 8, wrong)
        yield Case("slow last rank", 8, slow_last_rank)
        yield Case("order", 8, order)
        yield Case("solo", 8, solo, solo=True)
        yield Case("meter", 8, meter, meter=Meter("pages", lambda call: (call(), None)))
        yield Case("memory", 8, memory, meter=EXTRA_MEMORY)
        yield Case("skipped", 8, skipped)
"""


def bench(folder, ranks, *arguments, **options):
    options = {"cwd": folder, "timeout": 240, **options}
    return jobs.mpiexec(ranks, "-m", "mpicoll", "bench", *arguments, **options)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    suite = jobs.script(folder, TOY, "toy.py")
    arguments = ["--turns", 3, "--seconds", 0, "--json", "toy.json", "--plot", "toy.png"]
    job = bench(folder, 2, "--suite", suite, *arguments, check=False)
    assert (folder / "toy.json").exists(), job.stderr
    results = Results.load(folder / "toy.json")
    ours = {row.case: row.figures[0] for row in results.rows}
    return SimpleNamespace(folder=folder, job=job, results=results, ours=ours)


def test_the_slowest_rank_sets_the_time(toy):
    assert toy.ours["slow last rank"].low >= 0.03


def test_contenders_take_turns(toy):
    assert toy.ours["order"].turns == toy.ours["solo"].turns == 3


def test_a_meter_reports_the_largest_rank(toy):
    assert toy.ours["meter"].median == 11
    assert "11.0 pages" in toy.job.stdout


def test_memory_that_a_call_frees_again_is_seen(toy):
    assert toy.ours["memory"].median == pytest.approx(64 * units.MiB, rel=0.2)


def test_a_wrong_result_on_one_rank_fails_the_run_and_gets_no_figure(toy):
    assert toy.job.returncode != 0
    assert toy.results.wrong == {"toy: wrong, 8 B": "peer gave a wrong result on rank 1"}
    assert "FAILED toy: wrong" in toy.job.stdout
    assert "wrong" not in toy.ours


def test_a_case_too_large_for_the_host_is_skipped(toy):
    assert "free memory" in toy.results.skipped["toy: skipped, 8 B"]


def test_a_run_shows_progress_and_leaves_only_the_files_asked_for(toy):
    assert "7/7" in toy.job.stderr
    files = {path.name for path in toy.folder.iterdir()} - {"__pycache__"}
    assert files == {"toy.py", "toy.json", "toy.png"}
    assert (toy.folder / "toy.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_every_suite_runs(tmp_path):
    bench(tmp_path, 2, "--suite", "all", "--quick", "--json", "all.json", *BRIEFLY)
    ran = {row.suite for row in Results.load(tmp_path / "all.json").rows}
    on_cpu = {name for name in suites.names() if suites.device(suites.load(name)) == "cpu"}
    assert ran == on_cpu - {"watched"}  # Which needs `mpicoll run`.


def test_filters_on_ranks_that_do_not_divide_the_sizes(tmp_path):
    filters = ["--case", "*scatter", "--case", "scan", "--sizes", "8,100KiB"]
    bench(tmp_path, 3, *filters, "--json", "some.json", *BRIEFLY)
    assert {(row.case, row.nbytes) for row in Results.load(tmp_path / "some.json").rows} == {
        (case, size) for case in ("scan", "scatter", "reduce_scatter") for size in (8, 102400)
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--suite", "colectives"], "no suite 'colectives': choose from"),
        (["--case", "nothing"], "no case matches"),
        (["--sizes", "8,lots"], "'lots' is not a size"),
        (["--json", "absent/run.json"], "cannot write absent/run.json"),
        (["--plot", "run.doc"], "must end in .png"),
    ],
)
def test_bad_options_are_refused_before_the_run(tmp_path, arguments, message):
    job = jobs.run(
        [sys.executable, "-m", "mpicoll", "bench", *arguments], cwd=tmp_path, check=False
    )
    assert job.returncode == 2
    assert message in job.stderr


def test_sizes_are_read_and_spelled():
    texts = ["8", "8B", "64k", "1 MiB", "2GB"]
    assert [units.parse_bytes(text) for text in texts] == [8, 8, 65536, 2**20, 2**31]
    assert [units.spell_bytes(size) for size in (8, 12800, 2**27)] == ["8 B", "12.5 KiB", "128 MiB"]
    times = [units.spell(seconds, "s") for seconds in (3.1e-7, 9.7e-5, 0.0128, 2)]
    assert times == ["0.310 µs", "97.0 µs", "12.8 ms", "2.00 s"]


def test_a_workload_notices_stale_and_damaged_results():
    ranks = [Workload(SimpleNamespace(rank=r, size=2), "allreduce", units.MiB) for r in range(2)]
    [first], [second] = (each.rounds for each in ranks)
    for each in ranks:
        each.prepare(1)
    first.out[:] = first.x + second.x
    assert ranks[0].verify(None)
    first.out[-1] += 1
    assert not ranks[0].verify(None)
    first.out[-1] -= 1
    ranks[0].prepare(2)
    assert not ranks[0].verify(None)


def saved_run(path, mpi, peer_times, ranks=2):
    """mpicoll takes 1 µs everywhere, and a yardstick beats everything."""
    machine = {"ranks": ranks, "hosts": 1, "bound": True, "cpu": "Z80", "mpi": mpi}
    machine |= dict.fromkeys(["mpi4py", "numpy", "python"], "1")
    rows = []
    for nbytes, micros in zip((8, 1024), peer_times, strict=True):
        figures = [Figure.of("mpicoll", [1e-6]), Figure.of("mpi4py", [micros * 1e-6])]
        figures.append(Figure.of("copy", [1e-7], yardstick=True))
        rows.append(Row("collectives", "allreduce", nbytes, "s", figures))
    Results(machine, rows).save(path)
    return path


def report(folder, *files, **options):
    return jobs.run([sys.executable, BENCHMARKS / "report.py", *files, "--into", folder], **options)


def test_the_report_takes_median_runs_and_the_best_mpi(tmp_path):
    runs = [("A", [9, 1]), ("A", [8, 0.5]), ("A", [1, 0.25]), ("B", [2, 8])]
    report(tmp_path, *(saved_run(tmp_path / f"{i}.json", *run) for i, run in enumerate(runs)))
    sections = (tmp_path / "tables.md").read_text().split("### Against the best peer on ")[1:]
    assert {text.splitlines()[0]: text.splitlines()[4] for text in sections} == {
        "any MPI": "| allreduce | 2.00x | **0.500x** | 1.00x |",
        "A": "| allreduce | 8.00x | **0.500x** | 2.00x |",
        "B": "| allreduce | 2.00x | 8.00x | 4.00x |",
    }
    assert (tmp_path / "collectives.png").stat().st_size


def test_the_report_refuses_unlike_runs_and_other_files(tmp_path):
    two, four = (saved_run(tmp_path / f"{n}.json", "A", [1, 1], ranks=n) for n in (2, 4))
    assert "differ in ranks (4 against 2)" in report(tmp_path, two, four, check=False).stderr
    four.write_text(json.dumps({"format": 2}))
    assert "its format is 2" in report(tmp_path, two, four, check=False).stderr


@pytest.mark.slow
def test_compare_runs_an_environment_and_reports(tmp_path):
    script = [sys.executable, BENCHMARKS / "compare.py", tmp_path, "--env", sys.prefix]
    jobs.run([*script, "--ranks", 1, "--", "--case", "barrier", *BRIEFLY], timeout=120)
    assert "| barrier |" in (tmp_path / "tables.md").read_text()
