"""Makes each test in tests/ranks an item of this pytest run, once for each number of ranks.

A job of that many ranks runs pytest too, with the plugin `in_step`, and is told over a socket which
test to run next. A failure ends the job, since its ranks may be out of step; the next item starts
a new one.
"""

import concurrent.futures
import contextlib
import functools
import json
import select
import socket
import sys
import tempfile
from pathlib import Path

import jobs
import pytest

FLAGS = ["-m", "pytest", "--with-mpi", "-p", "no:cacheprovider", "-p", "no:xdist", "--timeout=0"]
START_LIMIT, LAST_WORDS = 120, 2  # Seconds.


@functools.cache
def listed(config):
    """By file, the tests' names and marks on each number of ranks."""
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

    found = {}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for tests in pool.map(collect, sizes(config)):
            for size, nodeid, marks in tests:
                found.setdefault(nodeid.partition("::")[0], []).append((size, nodeid, marks))
    return found


def sizes(config):
    chosen = config.getoption("--ranks") or ("1,2,3,4,17" if config.getoption("--all") else "2,3")
    return list(map(int, chosen.split(",")))


def _passed_on(config):
    chosen = config.getoption("--transports")
    return [f"--rootdir={config.rootpath}", *([f"--transports={chosen}"] if chosen else [])]


class RankFile(pytest.File):
    def collect(self):
        for size, nodeid, marks in listed(self.config).get(self.nodeid, []):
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
            files = [config.rootpath / path for path in listed(config)]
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
