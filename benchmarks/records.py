"""What a benchmark gives, as it is stored in JSON."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mhc_compile.tools.measure.timing import Estimate


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str  # "×", "%", "C", " B", " MiB", " µs", " ms" or " s"
    spread: float | None = None  # the interquartile range over the rounds
    at_least: float | None = None
    at_most: float | None = None

    @classmethod
    def of(cls, name: str, samples: ArrayLike, unit: str, **target: float | None) -> "Figure":
        estimate = Estimate.of(samples)
        return cls(name, estimate.median, unit, estimate.spread, **target)

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


@dataclass
class Result:
    """``contestants`` has a line of a comparison for each name. ``width`` places it in the plot."""

    where: str
    figures: list[Figure] = field(default_factory=list)
    contestants: dict[str, dict[str, Any]] = field(default_factory=dict)
    width: int | None = None
    rounds: int | None = None
    notes: list[str] = field(default_factory=list)


def percent_over(times: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    return 100 * (times / baseline - 1)


def median(records: Sequence[Any]) -> Any:
    """Of each number in records of one form. All else is the first's."""
    first = records[0]
    if isinstance(first, dict):
        return {key: median([record[key] for record in records]) for key in first}
    if isinstance(first, list):
        return [median(items) for items in zip(*records, strict=False)]
    return statistics.median(records) if isinstance(first, float) else first
