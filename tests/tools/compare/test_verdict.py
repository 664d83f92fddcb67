"""The gaps, their intervals and the words for them, on runs whose answers are known."""

import json
import math

import pytest

from mhc_compile import Comparison
from mhc_compile.tools.compare.outcomes import student
from mhc_compile.tools.compare.records import Run


def comparison(gaps, slope=-0.1, levels=(2.0, 3.0, 4.0)):
    """The plain model's loss changes by ``slope`` when its steps double, and mhc's step takes 1.5 times as long."""

    def record(name, seed, length, loss, pace=0.1, **more):
        return Run(name, seed, length, 10, [0, length], [0, pace * length], [5.0, loss], step_seconds=pace, **more)

    runs, reruns = [], []
    for seed, (gap, level) in enumerate(zip(gaps, levels, strict=False)):
        runs += [record("plain", seed, 100, level), record("mhc", seed, 100, level + gap, 0.15, plain_length=150)]
        reruns += [record("plain", seed, size, level + slope * math.log2(size / 100)) for size in (150, 200)]
    return Comparison({"variants": {"plain": {}, "mhc": {}}}, {}, runs, reruns, finished=True)


@pytest.mark.parametrize(("freedom", "quantile"), [(1, 12.706), (2, 4.303), (9, 2.262), (1000, 1.962)])
def test_students_quantiles(freedom, quantile):
    assert student(freedom) == pytest.approx(quantile, abs=1e-3)


def test_gaps_are_paired_and_the_break_even_is_where_they_close():
    result, half = comparison([-0.04, -0.05, -0.06]), 4.303 * 0.01 / math.sqrt(3)
    outcome, gaps = result.outcomes["mhc"], (-0.05, -0.05 - half, -0.05 + half)
    assert tuple(vars(outcome.equal_steps).values()) == pytest.approx(gaps, abs=1e-5)
    assert outcome.equal_time.value == pytest.approx(-0.05 + 0.1 * math.log2(1.5))
    value, high, low = (2 ** (-gap / 0.1) - 1 for gap in gaps)
    assert tuple(vars(outcome.break_even).values()) == pytest.approx((value, low, high), abs=1e-3)
    cells = [cell.strip() for cell in result.to_markdown().splitlines()[3].split("|")[2:-1]]
    assert cells == ["2.950 ±0.990", "-0.050 (-0.075 to -0.025)", "+0.008 (-0.016 to +0.033)", "41% (19% to 68%)"]
    assert "steps, it beats the plain model" in result.verdict and "time, the gap is within the noise" in result.verdict
    assert json.loads(result.to_json())["outcomes"]["mhc"]["overhead"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (comparison([-0.01, -0.05, -0.09]), ["steps, the gap is within the noise", "41% (0% to over 100%)"]),
        (comparison([0.04, 0.05, 0.06]), ["steps, the plain model wins", "no lead"]),
        (comparison([-0.3, -0.31, -0.32]), ["time, it beats the plain model", "overhead is over 100%. Here"]),
        (comparison([-1e-5] * 3), ["steps, the gap is too small to matter", "no lead"]),
        (comparison([-0.05]), ["may be noise", "One seed"]),
        (comparison([-0.05] * 3, levels=[2.0] * 3), ["may be noise", "Every seed gave the same run"]),
        (comparison([0.01] * 3, slope=0.1), ["ends worse with twice the steps"]),
        (comparison([-1e-5] * 3, -1e-4, [0.002, 0.003, 0.004]), ["beats the plain model: -0.000010"]),
    ],
)
def test_the_verdict_says_what_the_runs_show(result, words):
    assert all(phrase in result.verdict for phrase in words), result.verdict


@pytest.mark.parametrize("victim", [0, 3])
def test_one_diverged_seed_voids_the_gaps_but_not_the_output(victim):
    result = comparison([-0.04, -0.05, -0.06])
    failed = result.runs[victim]
    failed.diverged, failed.steps, failed.seconds, failed.losses = 40, [0], [0], [5.0]
    assert result.outcomes["mhc"].equal_steps is None and "1 of 3 diverged" in str(result)
    assert result.verdict.startswith(f"{failed.variant} diverged at step 40 of seed {failed.seed}")
    assert [line.get_label() for line in result.plot().axes[0].lines] == ["plain", "mhc"]


def test_a_longer_plain_run_that_diverges_is_no_win():
    result = comparison([-0.04, -0.05, -0.06])
    result.reruns[0].diverged = 120
    outcome = result.outcomes["mhc"]
    assert outcome.equal_steps and outcome.equal_time is None and outcome.break_even is None
    assert "diverged when given 150 steps of seed 0" in result.verdict
