"""Geometry without MPI: boxes, the layouts made of them, and who sends what to whom."""

from mpicoll._layout.boxes import (
    Box,
    Table,
    check_tiling,
    checked_shape,
    intersect,
    slices_within,
    table_of,
)
from mpicoll._layout.layout import Layout
from mpicoll._layout.transfers import Moves, halo, redistribution

__all__ = [
    "Box",
    "Layout",
    "Moves",
    "Table",
    "check_tiling",
    "checked_shape",
    "halo",
    "intersect",
    "redistribution",
    "slices_within",
    "table_of",
]
