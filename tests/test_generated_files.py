"""The files that tools/generate.py writes are up to date."""

import runpy

import jobs
import pytest

FILES = runpy.run_path(str(jobs.ROOT / "tools/generate.py"))["FILES"]


@pytest.mark.parametrize("name", FILES)
def test_it_is_not_stale(name):
    stored = (jobs.ROOT / name).read_text(encoding="utf-8")
    assert stored == FILES[name](), "run `python tools/generate.py`"
