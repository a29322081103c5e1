"""Distributed k-means: each rank holds some of the samples, and all ranks hold the centres.

mpiexec -n 4 python examples/kmeans.py                    # scikit-learn's handwritten digits
mpiexec -n 4 python examples/kmeans.py points.npy --clusters 8 --output clusters.npz
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import mpicoll

BLOCK = 4096  # Samples whose distances to every centre are in memory at once.
LARGEST = 1e140  # Sums of squares must not overflow.


def open_samples(path: Path | None) -> np.ndarray:
    """All the samples, mapped rather than read, so that a rank touches only its own."""
    if path is None:
        try:
            from sklearn.datasets import load_digits
        except ImportError:
            raise ValueError("install scikit-learn for these, or name a .npy file") from None
        return load_digits().data
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
            raise ValueError("not a .npy file; write one with numpy.save")
    try:
        samples = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"cut short, or not an array of numbers ({error})") from None
    if samples.dtype.kind not in "biuf":
        raise ValueError(f"holds {samples.dtype}; k-means needs real numbers")
    if samples.ndim == 0 or samples.size == 0:
        raise ValueError(f"has shape {samples.shape}; it needs one sample in each row")
    return samples


def read_share(comm: mpicoll.Communicator, path: Path | None, clusters: int) -> np.ndarray:
    """This rank's samples, one to a row."""
    samples = open_samples(path)
    if len(samples) < clusters:
        raise ValueError(f"{len(samples)} samples cannot make {clusters} clusters")
    shares = np.array_split(samples, comm.size)
    points = np.array(shares[comm.rank], np.float64).reshape(-1, samples[0].size)
    if (bad := np.flatnonzero(~(np.abs(points) < LARGEST).all(axis=1))).size:
        row = sum(map(len, shares[: comm.rank])) + bad[0]
        raise ValueError(f"row {row} holds NaN or a value past {LARGEST:g}; drop or fill such rows")
    return points


def choose_centres(
    comm: mpicoll.Communicator, points: np.ndarray, clusters: int, seed: int
) -> np.ndarray:
    """k-means++, with the same choices on any number of ranks.

    Each centre is a sample, drawn in proportion to its squared distance from the earlier ones.
    Dividing each weight by an exponential variate and taking the largest makes just that draw.
    """
    first_row = comm.scan(len(points), exclusive=True)
    centres, weights = [], np.ones(len(points))
    for draw in range(clusters):
        random = np.random.Generator(np.random.PCG64([seed, draw]).advance(first_row))
        _, owner, index = comm.argmax(weights / -np.log(random.random(len(points))))
        centres.append(comm.broadcast(points[index] if comm.rank == owner else None, root=owner))
        distances = np.square(points - centres[-1]).sum(axis=1)
        weights = np.minimum(weights, distances) if draw else distances
    return np.array(centres)


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    origin = centres.mean(axis=0)  # Far from zero, the expanded square would lose its digits.
    centres = centres - origin
    halves = np.square(centres).sum(axis=1) / 2
    blocks = np.array_split(points, len(points) // BLOCK + 1)
    return np.concatenate([(halves - (x - origin) @ centres.T).argmin(axis=1) for x in blocks])


def refine(
    comm: mpicoll.Communicator, points: np.ndarray, centres: np.ndarray, most_steps: int
) -> tuple[np.ndarray, np.ndarray, int | None]:
    """Lloyd's algorithm. Gives the centres, this rank's labels, and the step that settled them."""
    centres, labels = centres.copy(), nearest(points, centres)
    for step in range(1, most_steps + 1):
        sums = np.zeros_like(centres)
        np.add.at(sums, labels, points)
        total = comm.allreduce({"sums": sums, "counts": np.bincount(labels, minlength=len(sums))})
        used = total["counts"] > 0
        centres[used] = total["sums"][used] / total["counts"][used, None]
        before, labels = labels, nearest(points, centres)
        if comm.allreduce(np.array_equal(before, labels), "and"):
            return centres, labels, step
    return centres, labels, None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="a .npy file of samples along its first axis")
    add("--clusters", type=int, default=10, help="default: 10")
    add("--steps", type=int, default=300, help="the most steps to take (default: 300)")
    add("--seed", type=int, default=0, help="for the starting centres (default: 0)")
    add("--output", type=Path, help="save `centres`, `labels` and `start` in this .npz file")
    args = parser.parse_args()
    if args.clusters < 1 or args.steps < 1 or args.seed < 0:
        parser.error("--clusters and --steps must be positive, and --seed not negative")
    if args.output and not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    return args


def main() -> int:
    args = parse_arguments()
    with mpicoll.init() as comm:
        name, problem, points = args.file or "handwritten digits", None, np.empty((0, 0))
        try:
            points = read_share(comm, args.file, args.clusters)
        except OSError as error:
            problem = error.strerror
        except ValueError as error:
            problem = str(error)
        if problem := next(filter(None, comm.allgather_object(problem)), None):
            if comm.rank == 0:
                print(f"kmeans: {name}: {problem}", file=sys.stderr, flush=True)
            from mpi4py import MPI

            MPI.Finalize()  # All ranks leave together, so there is no crash to report.
            return 1

        comm.print(comm)
        comm.print(f"{name}: {comm.allreduce(len(points))} samples of {points.shape[1]} values")
        start = choose_centres(comm, points, args.clusters, args.seed)
        centres, labels, step = refine(comm, points, start, args.steps)
        inertia = comm.allreduce(np.square(points - centres[labels]).sum())
        sizes = comm.allreduce(np.bincount(labels, minlength=args.clusters))
        outcome = f"converged at step {step}" if step else f"not converged by step {args.steps}"
        comm.print(f"{outcome}, inertia {inertia:.8g}")
        comm.print("cluster sizes:", *sizes)

        if args.output and (gathered := comm.gather(labels)) is not None:
            np.savez(args.output, centres=centres, labels=gathered, start=start)
    return 0


if __name__ == "__main__":
    sys.exit(main())
