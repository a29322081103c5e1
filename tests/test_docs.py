"""The manual is true: samples run, commands exist, and links lead somewhere.

A page's Python blocks, in order, are one program. It runs in an empty folder on 2 ranks, or on as
many as a comment such as ``<!-- ranks: 4 -->`` in the page says.
"""

import argparse
import importlib
import re
import shlex
from urllib.parse import unquote, urlsplit

import gpus
import jobs
import pytest
from markdown_it import MarkdownIt

README = jobs.ROOT / "README.md"
PAGES = [README, *sorted((jobs.ROOT / "docs").glob("*.md"))]


def tokens(page):
    for token in MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")):
        yield token
        yield from token.children or []


def blocks(page, *languages):
    return [each for each in tokens(page) if each.type == "fence" and each.info in languages]


def links(page):
    targets = (each.attrs.get("href") or each.attrs.get("src") for each in tokens(page))
    return [urlsplit(unquote(target)) for target in targets if target]


def anchors(page):
    found = list(tokens(page))
    titles = [found[i + 1].content for i, each in enumerate(found) if each.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.mark.slow
@each_of([page for page in PAGES if blocks(page, "python")])
def test_samples_run(page, tmp_path):
    run_samples(page, tmp_path)


def run_samples(page, tmp_path):
    program = ""
    for block in blocks(page, "python"):  # at their own lines, so that tracebacks fit the page
        program += "\n" * (block.map[0] + 1 - program.count("\n")) + block.content
    path = tmp_path / f"{page.stem}-page.py"
    path.write_text(program, encoding="utf-8")
    folder = tmp_path / "empty"
    folder.mkdir()
    asked = re.search(r"<!-- ranks: (\d+) -->", page.read_text(encoding="utf-8"))
    env = gpus.env() if "cupy" in program else None
    jobs.mpiexec(asked[1] if asked else 2, path, cwd=folder, env=env, timeout=180)


def test_the_sample_collective_works(job):
    (sample,) = blocks(jobs.ROOT / "docs/architecture.md", "python")
    program = """
import numpy as np, mpicoll
comm = mpicoll.init()
for length in 3, 100_000:
    rotated = Rotation.rotate(comm.start, np.full(length, comm.rank)).wait()
    assert np.array_equal(rotated, np.full(length, (comm.rank - 1) % 3))
try:
    Rotation.rotate(comm, np.zeros(comm.rank))
except mpicoll.MismatchError as error:
    comm.print(error)
"""
    assert "ranks disagree in collective 3: shape" in job(3, sample.content + program).stdout


@each_of([*PAGES, jobs.ROOT / "CONTRIBUTING.md"])
def test_links_lead_somewhere(page):
    broken = []
    for link in links(page):
        target = page.parent / link.path if link.path else page
        if not link.scheme and not (
            target.exists() and (not link.fragment or link.fragment in anchors(target))
        ):
            broken.append(link.geturl())
    assert not broken


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {jobs.ROOT / link.path for link in links(README)}


@each_of([page for page in PAGES if blocks(page, "sh", "bash", "shell")])
def test_commands_exist(page):
    makefile = (jobs.ROOT / "Makefile").read_text()
    for block in blocks(page, "sh", "bash", "shell"):
        text = re.sub(r"#.*", "", block.content.replace("\\\n", " "))
        for path in re.findall(r"(?<![\w/])(?:benchmarks|examples|slurm)/[\w.-]+", text):
            assert (jobs.ROOT / path).exists()
        for target in re.findall(r"\bmake ([a-z-]+)", text):
            assert re.search(rf"^{target}:", makefile, re.MULTILINE)
        for name, rest in re.findall(r"(?<!\S)mpicoll ([a-z]+)([^\n|&;>]*)", text):
            parser = argparse.ArgumentParser(name, allow_abbrev=False)
            importlib.import_module(f"mpicoll._tools.cli.{name}").configure(parser)
            if "--help" not in rest:
                parser.parse_args(shlex.split(rest))
