"""The framework behind ``mpicoll bench``. These are the names that a suite needs."""

from mpicoll._tools.bench.cases import Bench, Case, Contender, Meter, Skip, batch
from mpicoll._tools.bench.memory import EXTRA_MEMORY
from mpicoll._tools.bench.units import GiB, KiB, MiB

__all__ = [
    "EXTRA_MEMORY",
    "Bench",
    "Case",
    "Contender",
    "GiB",
    "KiB",
    "Meter",
    "MiB",
    "Skip",
    "batch",
]
