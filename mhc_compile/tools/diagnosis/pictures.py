"""A diagnosis as a picture. Figures are made without pyplot, so they need no display and leave no state."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mhc_compile.errors import MHCError
from mhc_compile.tools.diagnosis.records import Chain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN = 6  # matrices in a row
LABELLED = 5  # the most streams whose matrices have room for numbers


def new_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise MHCError("Plots need matplotlib. Install it with: pip install matplotlib") from error
    return Figure(figsize=(width, height), dpi=90, layout="constrained")


def save(figure: "Figure", path: str | os.PathLike[str]) -> None:
    target, formats = Path(path), sorted(figure.canvas.get_supported_filetypes())
    if target.suffix[1:].lower() not in formats:
        raise MHCError(f"The name {target} must end in a picture format: one of .{', .'.join(formats)}.")
    target.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(target)


def finish_axes(axes: Any, title: str, x_label: str, gains: bool = False) -> None:
    """Label a line plot. Gains are drawn around 1, on a log scale once they span a decade."""
    axes.set_title(title, fontsize="medium")
    axes.set_xlabel(x_label)
    axes.grid(alpha=0.3)
    axes.locator_params(axis="x", integer=True, nbins=6)
    if gains:
        low, high = axes.dataLim.intervaly
        if 0 < 10 * low < high:
            axes.set_yscale("log")
        elif 0.95 < low <= high < 1.05:
            axes.set_ylim(0.95, 1.05)


def draw(chains: list[Chain]) -> "Figure":
    count = len(chains)
    figure = new_figure(11, 7 * count)
    panels = figure.subfigures(count, squeeze=False)[:, 0]
    for index, (chain, panel) in enumerate(zip(chains, panels, strict=True)):
        panel.suptitle(f"Chain {index}: {chain.sites[0].name} to {chain.sites[-1].name}, {chain.mixing} mixing")
        curves, maps = panel.subfigures(2, height_ratios=(3, 4))
        _draw_curves(chain, *curves.subplots(1, 3))
        _draw_matrices(chain, maps)
    return figure


def _draw_curves(chain: Chain, single: Any, composed: Any, blend: Any) -> None:
    depths = range(len(chain.sites))
    for axes, label, values in (
        (single, "forward", [site.forward_gain for site in chain.sites]),
        (single, "backward", [site.backward_gain for site in chain.sites]),
        (composed, "forward, from the first site", [chain.spans[0, site].forward_gain for site in depths]),
        (composed, "backward, from the last site", [chain.spans[site, depths[-1]].backward_gain for site in depths]),
        (blend, "contrast, from the first site", [chain.spans[0, site].contrast for site in depths]),
        (blend, "spread of the streams", [site.spread for site in chain.sites]),
    ):
        axes.plot(depths, values, ".-", markersize=4, label=label)
        axes.legend(fontsize="small")
    finish_axes(single, "Gain of one site", "site", gains=True)
    finish_axes(composed, "Gain of the product", "site", gains=True)
    finish_axes(blend, "How far the streams differ", "site")
    blend.set_ylim(bottom=0)


def _draw_matrices(chain: Chain, panel: Any) -> None:
    count = len(chain.sites)
    shown = torch.linspace(0, count - 1, min(count, SHOWN), device="cpu").round().int().tolist()
    singles, products = panel.subplots(2, len(shown), squeeze=False)
    for site, single, product in zip(shown, singles, products, strict=True):
        _heat_map(single, chain.sites[site].matrix, f"site {site}")
        _heat_map(product, chain.spans[0, site].matrix, f"sites 0 to {site}")
    for axes in (singles[0], products[0]):
        axes.set_ylabel("to stream")
    for axes in products:
        axes.set_xlabel("from stream")


def _heat_map(axes: Any, matrix: Tensor, title: str) -> None:
    limit = max(1.0, matrix.nan_to_num(0, 0, 0).abs().max().item())
    axes.imshow(matrix.tolist(), cmap="RdBu", vmin=-limit, vmax=limit)
    axes.set(xticks=[], yticks=[])
    axes.set_title(title if len(matrix) <= LABELLED else f"{title}, ±{limit:.2g}", fontsize="medium")
    for row, values in enumerate(matrix.tolist() if len(matrix) <= LABELLED else ()):
        for column, value in enumerate(values):
            text = f"{value:.2f}" if abs(value) < 10 else f"{value:.0f}" if abs(value) < 1e4 else f"{value:.0e}"
            colour = "white" if abs(value) > 0.6 * limit else "black"
            axes.text(column, row, text, ha="center", va="center", fontsize=7, color=colour)
