"""The pictures of a comparison. A line is the mean over the seeds, and its band their range."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy

from mhc_compile.tools.compare.records import PLAIN, Run
from mhc_compile.tools.diagnosis.pictures import finish_axes, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _shared(seeds: Sequence[Sequence[float]]) -> numpy.ndarray:
    """``[seeds, points]``. The curves end where the first seed diverged."""
    return numpy.array(list(zip(*seeds, strict=False)), dtype=float).reshape(-1, len(seeds)).T


def _band(axes: Any, variants: Mapping[str, Any], name: str, x: Any, values: numpy.ndarray) -> None:
    colour, x = "black" if name == PLAIN else f"C{list(variants).index(name) - 1}", x[: values.shape[1]]
    axes.plot(x, values.mean(0), ".-", markersize=4, linewidth=1.2, color=colour, label=name)
    axes.fill_between(x, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)


def draw_losses(variants: Mapping[str, Sequence[Run]], reruns: Sequence[Run]) -> "Figure":
    """The untrained model's loss is left out, since it would flatten the rest."""
    figure = new_figure(11, 3.6)
    by_step, by_time, gap = figure.subplots(1, 3)
    plain = _shared([run.losses for run in variants[PLAIN]])
    for name, runs in variants.items():
        losses, seconds = _shared([run.losses for run in runs]), _shared([run.seconds for run in runs]).mean(0)
        _band(by_step, variants, name, runs[0].steps[1:], losses[:, 1:])
        _band(by_time, variants, name, seconds[1:], losses[:, 1:])
        _band(gap, variants, name, runs[0].steps, losses[:, : plain.shape[1]] - plain[:, : losses.shape[1]])
    if reruns:
        pace = numpy.mean([run.step_seconds for run in variants[PLAIN]])  # as timed beside the others
        ends = [pace * run.length for run in reruns], [run.loss for run in reruns]
        by_time.legend(by_time.plot(*ends, "kx", markersize=4), ["ends of other plain runs"], fontsize="small")
    finish_axes(by_step, "Validation loss", "step")
    finish_axes(by_time, "Validation loss against time", "seconds of training")
    finish_axes(gap, "Loss minus the plain model's", "step")
    by_step.legend(fontsize="small")
    return figure


def draw_gains(variants: Mapping[str, Sequence[Run]]) -> "Figure":
    figure = new_figure(11, 6)
    forward, backward = figure.subplots(2, 3)
    mixed = {name: runs for name, runs in variants.items() if runs[0].figures}
    for axes, key, title in (
        (forward[0], "forward_gain", "Worst forward gain in training"),
        (backward[0], "backward_gain", "Worst backward gain in training"),
    ):
        for name, runs in mixed.items():
            _band(axes, variants, name, runs[0].steps, _shared([[own[key] for own in run.figures] for run in runs]))
        finish_axes(axes, title, "step", gains=True)
    for axes, key, title in (
        (forward[1], "forward_gain", "Final forward gain, from the first site"),
        (backward[1], "backward_gain", "Final backward gain, from the last site"),
        (forward[2], "contrast", "Final contrast, from the first site"),
        (backward[2], "spread", "Final spread of the streams"),
    ):
        for name, runs in mixed.items():
            values = _shared([run.depth.get(key, []) for run in runs])
            _band(axes, variants, name, range(values.shape[1]), values)
        finish_axes(axes, title, "site", gains=key != "spread")
    if mixed:
        forward[0].legend(fontsize="small")
    return figure
