"""examples/particles.py and examples/fem.py, against serial answers that are found another way."""

import runpy

import jobs
import numpy as np
import pytest

pytest.importorskip("scipy")

EXAMPLES = jobs.ROOT / "examples"
RANKS = [pytest.param(1, marks=pytest.mark.slow), 3, pytest.param(4, marks=pytest.mark.slow)]


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.slow
def test_particles_move_as_under_the_forces_of_all_pairs(tmp_path, ranks):
    side, steps, path = 14, 120, tmp_path / "x.npy"
    jobs.mpiexec(
        ranks, EXAMPLES / "particles.py", "--side", side, "--steps", steps, "--output", path
    )
    example = runpy.run_path(str(EXAMPLES / "particles.py"))
    length, step = side * example["SPACING"], example["TIME_STEP"]
    _, x, v = example["lattice"](np.arange(side**2), side).values()

    def forces():
        apart = (x[:, None] - x + length / 2) % length - length / 2
        r = np.linalg.norm(apart, axis=2) + np.diag(np.full(len(x), np.inf))
        return np.einsum("ij,ijk->ik", (48 * r**-14 - 24 * r**-8) * (r <= example["CUTOFF"]), apart)

    f = forces()
    for _ in range(steps):
        x += step * v + step**2 / 2 * f
        v += step / 2 * (f + (f := forces()))
    assert ((x < 0) | (x > length)).any(), "some particle should cross an edge"
    np.testing.assert_allclose(np.load(path), x % length, atol=1e-8)


@pytest.mark.parametrize("ranks", RANKS)
def test_finite_elements_give_the_direct_solution(tmp_path, monkeypatch, ranks):
    jobs.mpiexec(ranks, EXAMPLES / "fem.py", "--nodes", 300, "--output", tmp_path / "u.npy")
    monkeypatch.syspath_prepend(EXAMPLES)
    nodes, triangles = runpy.run_path(str(EXAMPLES / "fem.py"))["disc"](300)
    points, free = nodes["point"], nodes["free"]
    matrix, load, u = np.zeros((len(free), len(free))), np.zeros(len(free)), np.zeros(len(free))
    for corners in triangles:
        basis = np.column_stack([np.ones(3), points[corners]])
        gradients, area = np.linalg.inv(basis)[1:], abs(np.linalg.det(basis)) / 2
        matrix[np.ix_(corners, corners)] += area * gradients.T @ gradients
        load[corners] += 4 * area / 3
    u[free] = np.linalg.solve(matrix[np.ix_(free, free)], load[free])
    np.testing.assert_allclose(np.load(tmp_path / "u.npy"), u, atol=1e-9)
    np.testing.assert_allclose(u, 1 - (points**2).sum(axis=1), atol=0.01)
