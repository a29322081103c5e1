"""Sets of ranks, spelled for messages."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_MOST_RANGES = 12


def spell(ranks: Iterable[int]) -> str:
    """``rank 3`` or ``ranks 0-2,4-7``."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ",".join(str(lo) if lo == hi else f"{lo}-{hi}" for lo, hi in runs[:_MOST_RANGES])
    if len(runs) > _MOST_RANGES:
        text += f",... ({len(ordered)} in all)"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def group(values: Iterable[tuple[int, _Key]]) -> dict[_Key, list[int]]:
    """The ranks that hold each value, given (rank, value) pairs."""
    groups: dict[_Key, list[int]] = {}
    for rank, value in values:
        groups.setdefault(value, []).append(rank)
    return groups


def table(rows: Iterable[tuple[int, tuple[str, ...]]], most: int = 10) -> str:
    """Indented, aligned lines with one line for all the ranks whose cells are the same."""
    groups = list(group(rows).items())
    lines = [(spell(ranks).replace("rank ", "rank  "), *cells) for cells, ranks in groups[:most]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    if len(groups) > most:
        text.append(f"  and {spell(r for _, ranks in groups[most:] for r in ranks)}, not shown")
    return "\n".join(text)
