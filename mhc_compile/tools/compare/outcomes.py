"""From runs to gaps. Every gap is taken seed by seed, so what the two runs of a seed share is no noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy
from numpy.typing import ArrayLike

from mhc_compile.tools.compare.records import PLAIN, Run

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Interval:
    """An estimate and its 95% interval. One seed, or seeds that are all alike, give no interval."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Outcome:
    """A variant against the plain model. A gap below 0 favours the variant. None is unmeasured, or diverged."""

    seeds: int
    diverged: int  # of those seeds
    overhead: float | None = None  # 0.5 where a step takes half as long again as the plain model's
    equal_steps: Interval | None = None
    equal_time: Interval | None = None
    break_even: Interval | None = None  # the overhead at which the plain model draws level: from 0 to ``reach``
    reach: float | None = None  # the overhead that the plain model's longest runs stand for


def student(freedom: int) -> float:
    """Student's two-sided quantile. With t = √freedom·tan θ, the density of θ is cos θ to the power freedom − 1."""
    edges = numpy.linspace(0, math.pi / 2, 20_001)
    mass = numpy.cumsum(numpy.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(numpy.interp(CONFIDENCE * mass[-1], mass, edges[1:]))


def _bounds(gaps: ArrayLike, independent: bool) -> list[numpy.ndarray]:
    """The mean over the first axis, which is the seeds', and the ends of its interval if there is one."""
    values = numpy.asarray(gaps)
    mean = values.mean(0)
    if not independent:
        return [mean]
    half = student(len(values) - 1) * values.std(0, ddof=1) / math.sqrt(len(values))
    return [mean, mean - half, mean + half]


def _gap(runs: Sequence[Run], others: Sequence[Run], independent: bool) -> Interval | None:
    gaps = [run.loss - other.loss for run, other in zip(runs, others, strict=True)]
    return Interval(*map(float, _bounds(gaps, independent))) if numpy.isfinite(gaps).all() else None


def _break_even(runs: Sequence[Run], ladders: Sequence[dict[int, Run]], independent: bool) -> tuple[Interval, float]:
    """Where the gap and the ends of its interval reach 0, as the plain model is given more steps.

    Between the lengths that it was trained for, its loss is taken as linear in the logarithm of the length.
    """
    length = runs[0].length
    lengths = numpy.geomspace(length, min(map(max, ladders)), 2001)
    gaps = [
        run.loss - numpy.interp(numpy.log(lengths), numpy.log(sorted(own)), [own[key].loss for key in sorted(own)])
        for run, own in zip(runs, ladders, strict=True)
    ]
    overheads = (lengths / length - 1).tolist()
    value, *ends = (overheads[(gap >= 0).argmax() if gap.max() >= 0 else -1] for gap in _bounds(gaps, independent))
    return Interval(value, *reversed(ends)), overheads[-1]


def outcome(variant: str, runs: Sequence[Run], reruns: Sequence[Run]) -> Outcome:
    """Of runs that have ended. One seed that diverged voids a gap: the rest would flatter the variant."""
    own, plain = ([run for run in runs if run.variant == name] for name in (variant, PLAIN))
    diverged = sum(run.diverged is not None for run in own)
    if not own or any(run.diverged is not None for run in (*own, *plain)):
        return Outcome(len(own), diverged)
    independent = len({run.loss for run in plain}) > 1
    overhead = fmean(run.step_seconds / other.step_seconds for run, other in zip(own, plain, strict=True)) - 1
    equal_steps = _gap(own, plain, independent)
    ladders = [{other.length: other for other in (*plain, *reruns) if other.seed == run.seed} for run in own]
    if not all({run.plain_length, 2 * run.length} <= ladder.keys() for run, ladder in zip(own, ladders, strict=True)):
        return Outcome(len(own), 0, overhead, equal_steps)
    matched = [ladder[run.plain_length or 0] for run, ladder in zip(own, ladders, strict=True)]
    sound = all(run.diverged is None for run in reruns)
    break_even = _break_even(own, ladders, independent) if sound else (None, None)
    return Outcome(len(own), 0, overhead, equal_steps, _gap(own, matched, independent), *break_even)
