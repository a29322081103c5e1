"""examples/ocean.py, against the same equations in serial NumPy, bit for bit."""

import re

import jobs
import netCDF4
import numpy as np
import pytest
import xarray
from matplotlib.image import imread

OCEAN = jobs.ROOT / "examples" / "ocean.py"
FRAMES, STEPS = 9, 10
OPTIONS = ["run", "--rows=23", f"--frames={FRAMES}", f"--steps={STEPS}", "--every=4"]

# The example, whose last rank is killed on the way to frame 7. Its checkpoint is of frame 4.
KILLED = f"""
    import itertools, signal, sys
    from mpi4py import MPI

    sys.path.append("{OCEAN.parent}")
    import ocean

    advance, frames = ocean.advance, itertools.count(1)

    def killed(*arguments):
        if next(frames) == 7 and MPI.COMM_WORLD.rank == MPI.COMM_WORLD.size - 1:
            signal.raise_signal(signal.SIGKILL)
        advance(*arguments)

    ocean.advance = killed
    ocean.main()
"""


def serial(basin):
    """The times, and the surface at each."""
    with netCDF4.Dataset(basin) as file:
        assert file["depth"].dtype == np.int16
        depth, dx = file["depth"][:].filled(0), file["x"][1] - file["x"][0]
    dt = 0.5 * dx / np.sqrt(9.81 * depth.max())
    j, i = (np.indices(depth.shape) + 0.5) / len(depth)
    h = (depth > 0) * 2 * np.maximum(1 - ((j - 0.4) ** 2 + (i - 0.3) ** 2) / 0.08**2, 0) ** 2
    walled = np.pad(depth, 1)
    deep_u = np.minimum(walled[1:-1, 1:], walled[1:-1, :-1])
    deep_v = np.minimum(walled[1:, 1:-1], walled[:-1, 1:-1])
    u, v, frames = np.zeros_like(deep_u), np.zeros_like(deep_v), [h]
    for step in range(1, FRAMES * STEPS + 1):
        u -= (deep_u > 0) * (9.81 * (dt / dx) * np.diff(h, axis=1, prepend=0, append=0))
        v -= (deep_v > 0) * (9.81 * (dt / dx) * np.diff(h, axis=0, prepend=0, append=0))
        h = h - dt / dx * (np.diff(deep_u * u, axis=1) + np.diff(deep_v * v, axis=0))
        frames += [h] * (step % STEPS == 0)
    assert not depth.all() and h[depth > 0].all()  # There is land, and waves are everywhere else.
    return np.arange(FRAMES + 1) * STEPS * dt, np.where(depth > 0, frames, np.nan)


def check(folder):
    times, heights = serial(folder / "basin.nc")
    with xarray.open_dataset(folder / "surface.nc", decode_times=False) as found:
        assert (found.height.dims, found.height.units) == (("time", "y", "x"), "m")
        np.testing.assert_array_equal(found.time, times)
        np.testing.assert_array_equal(found.height, heights)
        np.testing.assert_allclose(found.volume, found.volume[0].item(), 1e-12)
    assert imread(folder / "ocean.png").std() > 0.1


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return {"NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp("numba"))}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 4])
def test_the_surface_is_the_serial_one(tmp_path, env, ranks):
    done = jobs.mpiexec(ranks, OCEAN, *OPTIONS, cwd=tmp_path, env=env, timeout=200)
    assert f"{FRAMES + 1}/{FRAMES + 1}" in done.stderr
    check(tmp_path / "run")


@pytest.mark.slow
def test_a_killed_run_goes_on_with_other_ranks(tmp_path, env, job):
    assert job(2, KILLED, *OPTIONS, env=env, timeout=200, check=False).returncode
    with netCDF4.Dataset(tmp_path / "run/surface.nc") as file:
        assert len(file["time"]) == 7
    done = jobs.mpiexec(3, OCEAN, *OPTIONS, cwd=tmp_path, env=env, timeout=200)
    assert done.stdout == "starting at frame 5 on 3 ranks\n"
    check(tmp_path / "run")


def test_the_tutorial_quotes_the_example():
    tutorial = (jobs.ROOT / "docs/tutorial.md").read_text()
    lines = "".join(re.findall(r"(?s)```py\n(.*?)```", tutorial)).splitlines()
    assert len(lines) > 10
    assert not [line for line in lines if line.strip(" .") not in OCEAN.read_text()]
