"""Makes each test in tests/ranks an item of this pytest run, for some numbers of ranks.

A job of that many ranks runs pytest too, with the plugin `in_step`, and is told over a socket which
test to run next. A failure ends the job, since its ranks may be out of step; the next item starts
a new one.

A test has a variant for each number of ranks and each transport. `_chosen` says which of them run.
"""

import concurrent.futures
import contextlib
import fcntl
import functools
import json
import select
import socket
import sys
import tempfile
import zlib
from pathlib import Path

import jobs
import pytest

FLAGS = ["-m", "pytest", "--with-mpi", "-p", "no:cacheprovider", "-p", "no:xdist", "--timeout=0"]
START_LIMIT, LAST_WORDS = 120, 2  # Seconds.


@functools.cache
def listed(config):
    """By file, the tests' names and marks on each number of ranks. Or else why there are none."""
    with _shared_by_workers(config) as saved:
        if not (text := saved.read()):
            try:
                text = json.dumps(_list(config))
            except AssertionError as error:
                text = json.dumps(str(error))
            saved.write(text)
    return json.loads(text)


@contextlib.contextmanager
def _shared_by_workers(config):
    run = getattr(config, "workerinput", {}).get("testrunuid")
    with open(listing_of(run), "a+") if run else tempfile.TemporaryFile("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        yield file


def listing_of(run):
    return Path(tempfile.gettempdir(), f"mpicoll-tests-{run}.json")


def _list(config):
    paths = {Path(argument.partition("::")[0]).resolve() for argument in config.args}
    folder = config.rootpath / "tests/ranks"
    paths = [path for path in paths if folder in path.parents] if folder not in paths else []
    if any(Path(argument).resolve() in folder.parents for argument in config.args):
        paths = []

    def collect(size):
        with tempfile.TemporaryDirectory() as scratch:
            listing = Path(scratch, "tests.json")
            options = [f"--list-for={size}:{listing}", *_passed_on(config), *(paths or [folder])]
            jobs.run([sys.executable, *FLAGS, *options], cwd=scratch, timeout=START_LIMIT)
            return [(size, *each) for each in json.loads(listing.read_text())]

    variants, found = {}, {}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for tests in pool.map(collect, sizes(config)):
            for size, case, nodeid, marks in tests:
                variants.setdefault(case, []).append((size, nodeid, marks))
    for case, each in variants.items():
        found.setdefault(case.partition("::")[0], []).extend(_chosen(config, case, each))
    return found


def _chosen(config, case, variants):
    """By default one variant of a test runs. With --all one on each number of ranks does, and on
    three, which have each kind of transport, all do. So do all with --ranks, unless --turns."""
    turn, turns = zlib.crc32(case.encode()), config.getoption("--turns")
    if config.getoption("--ranks") and turns is None:
        return variants
    if not (config.getoption("--all") or config.getoption("--ranks")):
        return [variants[turn % len(variants)]]
    chosen = []
    for size in sizes(config):
        own = [variant for variant in variants if variant[0] == size]
        whole = not own or (size == 3 and turns is None)
        chosen += own if whole else [own[(turn + size + (turns or 0)) % len(own)]]
    return chosen


def sizes(config):
    chosen = config.getoption("--ranks") or ("1,2,3,4,17" if config.getoption("--all") else "2,3")
    return list(map(int, chosen.split(",")))


def _passed_on(config):
    chosen = config.getoption("--transports")
    return [f"--rootdir={config.rootpath}", *([f"--transports={chosen}"] if chosen else [])]


class RankFile(pytest.File):
    def collect(self):
        if isinstance(found := listed(self.config), str):
            raise self.CollectError(found)
        for size, nodeid, marks in found.get(self.nodeid, []):
            name = f"{nodeid.partition('::')[2]}[{size}-ranks]"
            item = RankItem.from_parent(self, name=name, size=size, test=nodeid)
            for mark in marks:
                item.add_marker(mark)
            yield item


class RankItem(pytest.Item):
    def __init__(self, *, size, test, **options):
        super().__init__(**options)
        self.size, self.test = size, test

    def runtest(self):
        if Job.current is None or Job.current.size != self.size:
            Job.end()
            Job.current = Job(self.config, self.size)
        try:
            reports = Job.current.run(self.test)
        except BaseException:
            Job.end(kill=True)
            raise
        failures = [
            f"FAILED on rank {report['rank']} of {self.size}\n{report['text']}"
            for report in reports
            if report["outcome"] == "failed"
        ]
        if failures or len(reports) < self.size:
            pytest.fail("\n".join([*failures, Job.end(kill=True)]), pytrace=False)
        if reports[0]["outcome"] == "skipped":
            pytest.skip(reports[0]["text"])

    def reportinfo(self):
        return self.path, 0, self.name


class Job:
    current = None

    def __init__(self, config, size):
        self.size, self._stack = size, contextlib.ExitStack()
        scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._log = self._stack.enter_context(open(scratch / "log", "w+"))  # noqa: SIM115
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(str(scratch / "socket"))
            server.listen(size)
            server.settimeout(START_LIMIT)
            files = [
                config.rootpath / path
                for path, tests in listed(config).items()
                if any(test[0] == size for test in tests)
            ]
            options = [f"--serve={scratch / 'socket'}", *_passed_on(config), *files]
            command = ["mpiexec", "-n", size, sys.executable, *FLAGS, *options]
            self._process = jobs.start(command, scratch, self._log)
            Job.current, self._ranks = self, []
            for _ in range(size):
                self._ranks.append(server.accept()[0])

    def run(self, test):
        """The reports of the ranks. After a failure, only of those that soon give one."""
        for rank in self._ranks:
            rank.sendall(f"{test}\n".encode())
        reports, silent, patience = [], set(self._ranks), None
        while silent and (ready := select.select(silent, [], [], patience)[0]):
            silent -= set(ready)
            lines = [rank.makefile().readline() for rank in ready]
            reports += [json.loads(line) for line in lines if line]
            if not all(lines) or any(report["outcome"] == "failed" for report in reports):
                patience = LAST_WORDS
        return reports

    @classmethod
    def end(cls, kill=False):
        """Gives what the job has printed. Unless it is killed, it must end well."""
        job, cls.current = cls.current, None
        if job is None:
            return ""
        with job._stack:
            for rank in job._ranks:
                rank.close()
            status = jobs.finish(job._process, 0 if kill else START_LIMIT)
            job._log.seek(0)
            output = job._log.read()[-4000:]
        assert kill or status == 0, f"the job of {job.size} ranks ended with {status}\n{output}"
        return output
