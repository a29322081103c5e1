"""What a run found, and its JSON form."""

import dataclasses
import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

FORMAT = 1


@dataclass(frozen=True)
class Figure:
    """One contender's median over its turns, with the quartiles."""

    name: str
    median: float
    low: float
    high: float
    turns: int
    yardstick: bool = False

    @classmethod
    def of(cls, name: str, turns: list[float], yardstick: bool = False) -> Self:
        if len(turns) == 1:
            return cls(name, turns[0], turns[0], turns[0], 1, yardstick)
        low, median, high = statistics.quantiles(turns, method="inclusive")
        return cls(name, median, low, high, len(turns), yardstick)


@dataclass(frozen=True)
class Row:
    """One case. The first figure is mpicoll's."""

    suite: str
    case: str
    nbytes: int
    unit: str
    figures: list[Figure]

    def ratios(self) -> dict[str, float]:
        """How many times faster mpicoll is than each other contender. Only times have ratios."""
        ours, *others = self.figures
        return {each.name: each.median / ours.median for each in others if self.unit == "s"}

    def ratio_to_best(self) -> float | None:
        peers = {each.name for each in self.figures if not each.yardstick}
        return min((ratio for name, ratio in self.ratios().items() if name in peers), default=None)


@dataclass
class Results:
    machine: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    #: Reasons, by the name of the suite or case.
    skipped: dict[str, str] = field(default_factory=dict)
    wrong: dict[str, str] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            if (found := stored["format"]) != FORMAT:
                raise ValueError(f"its format is {found}, and this release reads {FORMAT}")
            rows = [
                Row(**{**row, "figures": [Figure(**each) for each in row["figures"]]})
                for row in stored["rows"]
            ]
            return cls(stored["machine"], rows, stored["skipped"], stored["wrong"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not from `mpicoll bench --json`: {error}") from None


def grouped(rows: Iterable[Row], *fields: str) -> dict[tuple[Any, ...], list[Row]]:
    """Rows by the values of some fields, in order of first appearance."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(getattr(row, name) for name in fields), []).append(row)
    return groups


def contender_names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(figure.name for row in rows for figure in row.figures))


def mean_ratios(rows: Iterable[Row]) -> dict[str, float]:
    """The geometric mean of the ratios to each contender."""
    ratios: dict[str, list[float]] = {}
    for row in rows:
        for name, ratio in row.ratios().items():
            ratios.setdefault(name, []).append(ratio)
    return {name: statistics.geometric_mean(values) for name, values in ratios.items()}
