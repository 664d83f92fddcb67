"""A comparison in tables and in plain words."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

import numpy
from rich import box
from rich.table import Column, Table

from mhc_compile.tools.compare.outcomes import Interval, Outcome
from mhc_compile.tools.compare.records import PLAIN, Run
from mhc_compile.tools.diagnosis.tables import number

Variants = Mapping[str, Sequence[Run]]


def tables(variants: Variants, outcomes: Mapping[str, Outcome], style: box.Box) -> list[Table]:
    """What each variant gains, and what it costs."""
    gains = _table(style, "Loss", "Against plain", "At equal time", "Break-even overhead")
    costs = _table(style, "Parameters", "Step, ms", "Overhead", "Forward gain", "Backward gain")
    digits = _digits(variants)
    for name, runs in variants.items():
        own = outcomes.get(name, Outcome(0, 0))
        gaps = (_gap(gap, digits) if gap else "" for gap in (own.equal_steps, own.equal_time))
        cells = (cell if style is box.MARKDOWN else cell.replace(" (", "\n(") for cell in (*gaps, _break_even(own)))
        gains.add_row(name, _loss(runs, digits), *cells)
        times = [run.step_seconds for run in runs if run.step_seconds]
        costs.add_row(
            name,
            f"{runs[0].parameters:,}" if runs else "",
            f"{1000 * fmean(times):.1f}" if times else "",
            "" if own.overhead is None else f"{own.overhead:+.0%}",
            *(_worst(runs, figure) for figure in ("forward_gain", "backward_gain")),
        )
    return [gains, costs]


def verdict(variants: Variants, outcomes: Mapping[str, Outcome], reruns: Sequence[Run]) -> list[str]:
    """A paragraph for each variant, and any caution that holds for all."""
    plain, digits = variants[PLAIN], _digits(variants)
    paragraphs = []
    for name, runs in variants.items():
        if failed := [f"at step {run.diverged} of seed {run.seed}" for run in runs if run.diverged is not None]:
            paragraphs.append(f"{name} diverged {', '.join(failed)}, so it is not compared. Try a lower learning rate.")
        elif name in outcomes and outcomes[name].equal_steps:
            paragraphs.append(_judge(name, outcomes[name], digits))
    if any(own.equal_steps and own.equal_steps.low is None for own in outcomes.values()):
        paragraphs.append(
            "One seed cannot tell a gap from noise. Run at least three."
            if len(plain) == 1
            else "Every seed gave the same run, so the noise is unknown. Shuffle the training data."
        )
    first = {run.seed: run for run in plain}
    doubled = [run.loss - first[run.seed].loss for run in reruns if run.length == 2 * first[run.seed].length]
    if failed := [f"{run.length} steps of seed {run.seed}" for run in reruns if run.diverged is not None]:
        paragraphs.append(f"The plain model diverged when given {', '.join(failed)}. Try a lower learning rate.")
    elif doubled and fmean(doubled) > 0:
        paragraphs.append(
            "The plain model ends worse with twice the steps, as when it overfits. More time is then no help to it, "
            "so go by the gap at equal steps."
        )
    return paragraphs


def _judge(name: str, outcome: Outcome, digits: int) -> str:
    sentences = [
        f"At equal {what}, {_standing(gap, digits)}: {_gap(gap, digits)}."
        for what, gap in (("steps", outcome.equal_steps), ("time", outcome.equal_time))
        if gap
    ]
    if outcome.break_even and round(outcome.break_even.value, 2) > 0:
        sentences.append(
            f"The plain model catches up once a step's overhead is {_break_even(outcome)}. "
            f"Here it is {outcome.overhead:.0%}."
        )
    elif outcome.break_even:
        sentences.append("It has no lead at equal steps that would pay for a slower step.")
    return f"{name}: {' '.join(sentences)}"


def _standing(gap: Interval, digits: int) -> str:
    if gap.low is None or gap.high is None:
        return "the gap may be noise"
    if gap.low <= 0 <= gap.high:
        return "the gap is within the noise"
    if round(gap.value, digits) == 0:
        return "the gap is too small to matter"
    return "it beats the plain model" if gap.high < 0 else "the plain model wins"


def _table(style: box.Box, *headers: str) -> Table:
    columns = (Column(header, justify="right", overflow="fold") for header in headers)
    return Table(Column("Variant", overflow="fold"), *columns, box=style, show_edge=style is box.MARKDOWN)


def _digits(variants: Variants) -> int:
    """Decimal places enough for four figures of the plain model's loss."""
    size = max((abs(run.loss) for run in variants[PLAIN] if run.diverged is None), default=0)
    return max(3, 3 - math.floor(math.log10(size or 1)))


def _loss(runs: Sequence[Run], digits: int) -> str:
    if failed := sum(run.diverged is not None for run in runs):
        return f"{failed} of {len(runs)} diverged"
    losses = [run.loss for run in runs]
    spread = f" ±{stdev(losses):.{digits}f}" if len(losses) > 1 else ""
    return f"{fmean(losses):.{digits}f}{spread}" if losses else ""


def _gap(gap: Interval, digits: int) -> str:
    ends = "" if gap.low is None else f" ({gap.low:+.{digits}f} to {gap.high:+.{digits}f})"
    return f"{gap.value:+.{digits}f}{ends}"


def _break_even(outcome: Outcome) -> str:
    def percent(value: float | None) -> str:
        return f"over {value:.0%}" if value and value == outcome.reach else f"{value or 0:.0%}"

    if (found := outcome.break_even) is None:
        return ""
    value, low, high = map(percent, (found.value, found.low, found.high))
    return value if low == high else f"{value} ({low} to {high})"


def _worst(runs: Sequence[Run], figure: str) -> str:
    values = [figures[figure] for run in runs for figures in run.figures]
    return number(numpy.array(values, dtype=float).max()) if values else ""
