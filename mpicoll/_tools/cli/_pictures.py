"""What the commands that have ``--plot`` share."""

import importlib.util
from pathlib import Path


class PlotError(ValueError):
    """The picture could not be saved."""


def check(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise PlotError(f"--plot: {path} must end in .png, .svg or .pdf")
    if not importlib.util.find_spec("matplotlib"):
        raise PlotError("--plot needs matplotlib: pip install matplotlib")
