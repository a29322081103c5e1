"""Linear finite elements for Poisson's equation on an unstructured mesh of triangles.

    mpiexec -n 4 python examples/fem.py --nodes 20000

Solves -Δu = 4 on the unit disc with u = 0 on its rim, whose solution is 1 - r². Ranks own triangles
and nodes, whose ids are in no useful order. A rank assembles the matrix of its own triangles only.
One plan of ghosts fetches the values at their nodes, and sums what they contribute into the nodes'
owners. Needs SciPy.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from cg import conjugate_gradients
from numpy.typing import NDArray
from scipy import sparse
from scipy.spatial import Delaunay

import mpicoll

Array = NDArray[Any]


def disc(count: int) -> tuple[dict[str, Array], Array]:
    """About this many nodes, in a sunflower's pattern and on the rim, and their triangles."""
    rim, k = int(3.5 * count**0.5), np.arange(count)
    radii = np.append(np.sqrt((k + 0.5) / (count + rim / 2)), np.ones(rim))
    angles = np.append(k * np.pi * (3 - 5**0.5), np.arange(rim) * 2 * np.pi / rim)
    points = radii[:, np.newaxis] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    nodes = {"id": np.arange(count + rim), "point": points, "free": radii < 1}
    return nodes, Delaunay(points).simplices


def sector(comm: mpicoll.Communicator, points: Array) -> Array:
    """The rank for each point: the disc is cut like a cake."""
    turns = np.arctan2(points[:, 1], points[:, 0]) / (2 * np.pi)
    return np.floor(turns * comm.size).astype(int) % comm.size


class Stiffness:
    """The sum of all ranks' matrices, on the nodes off the rim, and the load vector."""

    def __init__(self, comm: mpicoll.Communicator, nodes: dict[str, Array], triangles: Array):
        touched, corners = np.unique(triangles, return_inverse=True)
        self.ghosts, self.free = comm.ghosts(nodes["id"], touched), nodes["free"]
        corners = corners.reshape(-1, 3)
        points = self.ghosts.forward(nodes["point"])[corners]

        edges = np.roll(points, 1, axis=1) - np.roll(points, -1, axis=1)  # Opposite each corner.
        areas = abs(np.linalg.det(edges[:, :2])) / 2
        entries = edges @ edges.transpose(0, 2, 1) / (4 * areas[:, np.newaxis, np.newaxis])
        places = np.repeat(corners, 3), np.tile(corners, 3).ravel()
        self.local = sparse.csr_array((entries.ravel(), places), shape=(len(touched),) * 2)
        loads = np.bincount(corners.ravel(), np.repeat(4 * areas / 3, 3), len(touched))
        self.diagonal = self.assembled(self.local.diagonal())
        self.load = self.assembled(loads.astype(float)) * self.free

    def assembled(self, contributions: Array) -> Array:
        return self.ghosts.reverse(contributions, np.zeros(len(self.free)))

    def __matmul__(self, x: Array) -> Array:
        product: Array = self.assembled(self.local @ self.ghosts.forward(x)) * self.free
        return product


def solve(comm: mpicoll.Communicator, args: argparse.Namespace) -> None:
    nodes, triangles = disc(args.nodes)
    centres = nodes["point"][triangles].mean(axis=1)
    share = slice(comm.rank, None, comm.size)  # As if each rank had read a part of a mesh file.
    nodes = {key: array[share] for key, array in nodes.items()}
    nodes = comm.route(nodes, sector(comm, nodes["point"]))
    a = Stiffness(comm, nodes, comm.route(triangles[share], sector(comm, centres[share])))

    iterates = enumerate(itertools.islice(conjugate_gradients(comm, a, a.load), 10 * args.nodes), 1)
    count, u = next((count, u) for count, (u, residual) in iterates if residual < 1e-11)
    exact = 1 - (nodes["point"] ** 2).sum(axis=1)
    error = comm.allreduce(abs(u - exact).max(initial=0), "max")
    comm.print(f"converged after {count} iterations, to within {error:.1e} of 1 - r^2")
    if args.output:
        mpicoll.io.write(comm, args.output, mpicoll.io.Block(comm.sort(nodes["id"], u)[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Finite elements on an unstructured mesh.")
    parser.add_argument("--nodes", type=int, default=20_000, help="inside the disc")
    parser.add_argument("--output", type=Path, help="a .npy file for the solution, by node")
    args = parser.parse_args()
    if args.nodes < 4:
        parser.error("--nodes must be at least 4")
    with mpicoll.init() as comm:
        solve(comm, args)


if __name__ == "__main__":
    main()
