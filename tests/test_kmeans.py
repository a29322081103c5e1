"""examples/kmeans.py against scikit-learn."""

import jobs
import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

EXAMPLE = jobs.ROOT / "examples/kmeans.py"


def kmeans(folder, ranks, *arguments):
    done = jobs.mpiexec(ranks, EXAMPLE, *arguments, "--output", "out.npz", cwd=folder, timeout=180)
    return done.stdout, dict(np.load(folder / "out.npz"))


def assert_as_scikit_learn(points, result):
    peer = KMeans(len(result["start"]), init=result["start"], n_init=1, tol=0).fit(points)
    np.testing.assert_array_equal(result["labels"], peer.labels_)
    np.testing.assert_allclose(result["centres"], peer.cluster_centers_, atol=1e-9)
    return peer


@pytest.mark.slow
def test_digits_on_any_number_of_ranks(tmp_path):
    starts = []
    for ranks in (1, 3, 4):
        report, result = kmeans(tmp_path, ranks)
        peer = assert_as_scikit_learn(load_digits().data, result)
        assert "1797 samples of 64 values" in report
        assert f"inertia {peer.inertia_:.8g}" in report
        starts.append(result["start"])
    assert np.array_equal(starts[0], starts[1]) and np.array_equal(starts[0], starts[2])


def test_a_users_images_far_from_zero_in_another_order(tmp_path):
    images = np.random.default_rng(0).normal(1e9, 1, (200, 2, 3))
    np.save(tmp_path / "my points.npy", np.asfortranarray(images, ">f8"))
    _, result = kmeans(tmp_path, 2, "my points.npy", "--clusters", 4)
    assert_as_scikit_learn(images.reshape(200, 6), result)


def test_fewer_samples_than_ranks(tmp_path):
    np.save(tmp_path / "two.npy", np.array([5, 9], "uint8"))
    _, result = kmeans(tmp_path, 3, "two.npy", "--clusters", 2)
    assert result["centres"][result["labels"]].tolist() == [[5], [9]]


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("1,2\n3,4\n"), "not a .npy file"),
        (lambda path: np.save(path, [[1, 2], [3, 4], [5, np.nan]]), "row 2 holds NaN"),
    ],
    ids=["missing", "text", "nan"],
)
def test_a_bad_file_is_named_once(tmp_path, write, complaint):
    write(tmp_path / "bad.npy")
    done = jobs.mpiexec(2, EXAMPLE, "bad.npy", "--clusters", 2, cwd=tmp_path, check=False)
    assert done.returncode != 0
    assert done.stderr.count(f"bad.npy: {complaint}") == 1
    assert "Traceback" not in done.stderr
