"""Molecular dynamics of Lennard-Jones particles in a periodic square.

    mpiexec -n 4 python examples/particles.py --side 40 --steps 200

Each rank owns the particles in its block of cells. In every step, those that have left it move to
their new owners, and copies of those near its edges go to the ranks that feel their force. Both are
one call of route. Needs SciPy.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

import mpicoll

Array = NDArray[Any]
CUTOFF, SPACING, TIME_STEP = 2.5, 1.15, 0.004
DIRECTIONS = [each for each in itertools.product((-1, 0, 1), repeat=2) if any(each)]


class Box:
    """The square, in cells no narrower than the cutoff, which a layout deals out to the ranks."""

    def __init__(self, comm: mpicoll.Communicator, length: float) -> None:
        self.comm, self.length, self.cells = comm, length, int(length / CUTOFF)
        self.layout = mpicoll.Layout.balanced((self.cells, self.cells), comm.size)

    def cell_of(self, positions: Array) -> Array:
        return np.minimum((positions * (self.cells / self.length)).astype(int), self.cells - 1)

    def migrate(self, particles: dict[str, Array]) -> dict[str, Array]:
        particles["position"] %= self.length
        return self.comm.route(particles, self.layout.owner(self.cell_of(particles["position"])))

    def ghosts(self, positions: Array) -> Array:
        """The positions of other ranks' particles in the cells next to this rank's."""
        around = (self.cell_of(positions)[:, np.newaxis] + DIRECTIONS) % self.cells
        ranks = np.sort(self.layout.owner(around), axis=1)
        rows, columns = np.nonzero((np.diff(ranks, prepend=-1) > 0) & (ranks != self.comm.rank))
        return self.comm.route(positions, ranks[rows, columns], rows=rows)

    def forces(self, positions: Array) -> tuple[Array, float]:
        """On this rank's particles, and their share of the potential energy."""
        known = np.concatenate([positions, self.ghosts(positions)]) % self.length
        pairs = KDTree(known, boxsize=self.length).query_pairs(CUTOFF, output_type="ndarray")
        i, j = np.concatenate([pairs, pairs[:, ::-1]]).T
        i, j = i[i < len(positions)], j[i < len(positions)]
        apart = known[i] - known[j]
        apart -= self.length * np.round(apart / self.length)
        squared = (apart**2).sum(axis=1)
        inverse6 = squared**-3
        forces = np.zeros_like(positions)
        np.add.at(forces, i, (24 * inverse6 * (2 * inverse6 - 1) / squared)[:, np.newaxis] * apart)
        at_cutoff = CUTOFF**-12 - CUTOFF**-6
        return forces, float(2 * (inverse6**2 - inverse6 - at_cutoff).sum())


def lattice(ids: Array, side: int) -> dict[str, Array]:
    """The particles with these ids at the start. Their velocities depend on the ids alone."""
    return {
        "id": ids,
        "position": (np.stack(np.divmod(ids, side), axis=1) + 0.5) * SPACING,
        "velocity": 2 * np.sin(np.outer(ids**2 % 1009, [1.0, 2.3])),
    }


def simulate(comm: mpicoll.Communicator, args: argparse.Namespace) -> None:
    box = Box(comm, args.side * SPACING)
    particles = box.migrate(lattice(np.arange(comm.rank, args.side**2, comm.size), args.side))
    forces, potential = box.forces(particles["position"])
    for step in range(args.steps + 1):
        if step:  # Velocity Verlet.
            particles["velocity"] += TIME_STEP / 2 * forces
            particles["position"] += TIME_STEP * particles["velocity"]
            particles = box.migrate(particles)
            forces, potential = box.forces(particles["position"])
            particles["velocity"] += TIME_STEP / 2 * forces
        if step % args.every == 0:
            energy = potential + (particles["velocity"] ** 2).sum() / 2
            found = comm.allreduce(
                {"energy": energy, "fullest": len(forces)}, {"energy": "sum", "fullest": "max"}
            )
            comm.print(
                f"step {step}: energy {found['energy']:.6f}, at most {found['fullest']} on a rank"
            )
    if args.output:
        _, positions = comm.sort(particles["id"], particles["position"])
        mpicoll.io.write(comm, args.output, mpicoll.io.Block(positions))


def main() -> None:
    parser = argparse.ArgumentParser(description="Molecular dynamics in a periodic square.")
    parser.add_argument("--side", type=int, default=40, help="particles along each edge")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--every", type=int, default=50, help="steps between reports")
    parser.add_argument("--output", type=Path, help="a .npy file for the last positions, by id")
    args = parser.parse_args()
    if args.side * SPACING < 2 * CUTOFF or args.steps < 0 or args.every < 1:
        parser.error("--side must be at least 5, --every positive, and --steps not negative")
    with mpicoll.init() as comm:
        simulate(comm, args)


if __name__ == "__main__":
    main()
