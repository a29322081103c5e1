"""examples/fft.py against numpy.fft.fftn."""

import gpus
import jobs
import numpy as np
import pytest
from samples import sample

EXAMPLE = jobs.ROOT / "examples/fft.py"


@pytest.mark.parametrize(
    ("ranks", "shape", "dtype"),
    [(1, (4, 5, 6), "int16"), (3, (2, 7, 1), ">f4"), (4, (9, 16, 7), "complex128")],
)
@pytest.mark.slow
def test_the_spectrum_is_numpys(tmp_path, ranks, shape, dtype):
    field = np.asfortranarray(sample(shape, np.dtype(dtype).name), dtype)
    np.save(tmp_path / "my field.npy", field)
    jobs.mpiexec(ranks, EXAMPLE, "my field.npy", "--output", "out.npy", cwd=tmp_path)
    expected = np.fft.fftn(field.astype(np.complex128))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-9)


def test_on_gpus(tmp_path, job):
    source = f"""
        import runpy

        if {not gpus.REAL}:
            import cuda_standin

            cuda_standin.transform_on_host()
        runpy.run_path("{EXAMPLE}", run_name="__main__")
    """
    field = sample((9, 6, 7))
    np.save(tmp_path / "field.npy", field)
    job(3, source, "field.npy", "--output=out.npy", "--device=gpu", env=gpus.env(), timeout=200)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), np.fft.fftn(field), atol=1e-9)


def test_it_finds_the_wave_in_the_noise():
    assert "strongest mode (3, 5, 7), amplitude " in jobs.mpiexec(4, EXAMPLE).stdout


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: np.save(path, np.ones((2, 2))), "needs numbers on 3 axes"),
        (lambda path: path.write_text("1,2,3\n4,5,6\n"), "not a whole .npy file"),
    ],
)
def test_a_wrong_file_is_named_once(tmp_path, write, words):
    write(tmp_path / "field.npy")
    done = jobs.mpiexec(2, EXAMPLE, "field.npy", cwd=tmp_path, check=False)
    assert done.returncode and "Error" not in done.stderr
    assert done.stderr.count("fft: field.npy: ") == 1 and words in done.stderr
