"""What ``diagnose`` finds in one chain. Every figure is computed for each token, then averaged over the tokens."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

FIGURES = ("forward_gain", "backward_gain", "norm", "distance", "contrast")


@dataclass(frozen=True, eq=False)
class Span:
    """The product of the matrices of consecutive sites: what the skip path alone does to the streams."""

    matrix: Tensor  # [n, n]; entry [i, j] is the share of stream j in the new stream i
    forward_gain: float  # the largest |row sum|
    backward_gain: float  # the largest |column sum|
    norm: float  # the largest row sum of |entries|, in which signs cannot cancel
    distance: float  # from doubly stochastic: the most that a row or column sum misses 1, or an entry falls below 0
    contrast: float  # how far the rows differ: 1 for the identity, and 0 once the streams are fully blended


@dataclass(frozen=True, eq=False)
class Site(Span):
    """One residual add, with the figures of its own matrix."""

    name: str  # that of the mixer beside the add, such as "blocks.0.mhc1"
    module: str
    source: str
    mixer: str  # the mixer before it in the chain, which made its post and matrix, and unless single-pass its pre
    pre: Tensor  # [n]: the weights with which its branch reads the streams
    post: Tensor  # [n]: the weights with which the branch's output is written
    spread: float  # of the streams that it writes: their distance from their mean, over their size


@dataclass(frozen=True, eq=False, repr=False)
class Chain:
    sites: list[Site]
    spans: Mapping[tuple[int, int], Span]  # by the indices of the first and the last site, both included
    readout: Tensor  # [n]: the weights of the last read
    mixing: str
    tokens: int

    def worst(self, figure: str) -> float:
        """The largest value of one of a span's figures, over every range of sites."""
        return largest(getattr(span, figure) for span in self.spans.values())

    @property
    def whole(self) -> Span:
        return self.spans[0, len(self.sites) - 1]

    def __repr__(self) -> str:
        return f"<Chain of {len(self.sites)} sites from {self.sites[0].name}>"


def largest(values: Iterable[float]) -> float:
    """Python's ``max`` would hide the NaN of a model that has diverged."""
    return torch.tensor(list(values), dtype=torch.float64, device="cpu").max().item()
