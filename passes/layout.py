"""The decisions that a rewrite carries out. Two calls with equal layouts can share one compiled graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from mhc_compile.definition import Rule
from mhc_compile.options import Tuning
from mhc_compile.passes.sums import Split
from mhc_compile.passes.trunk import Route

Item = TypeVar("Item")


class Spec(NamedTuple):
    """What a compiled graph assumes of an added input. Sizes that follow the trunk's are left out."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    placement: object = None


class Connection(NamedTuple):
    """What to emit for one site."""

    split: Split
    route: Route | None  # from the streams that it continues; None where it opens a chain
    opening: int | None  # the mixer that opens the chain
    early: Any  # None, or in format 1 what hands that mixer's read to the branch
    mixer: int
    axis: int
    rule: Rule
    tuning: Tuning

    @property
    def add(self) -> fx.Node:
        return self.split.adds[-1]

    def stream_dtype(self, example: torch.Tensor) -> torch.dtype:
        """For a sum like the example."""
        return self.tuning.stream_dtype or example.dtype


class Arrival(NamedTuple):
    """A graph input that brings streams."""

    input: int
    axis: int
    streams: Spec
    gates: Spec


class Departure(NamedTuple):
    """A graph output that takes streams along."""

    output: int
    route: Route


class Layout(NamedTuple):
    """The rewritten graph takes the original inputs, the tensors of each mixer, then streams and gates for each
    arrival. It returns the original outputs, then streams and gates for each departure."""

    connections: tuple[Connection, ...] = ()
    mixers: tuple[tuple[Spec, ...], ...] = ()
    arrivals: tuple[Arrival, ...] = ()
    departures: tuple[Departure, ...] = ()
    spelled: Tuning | None = None  # in place of all those: how to run the mHC that the model spells out

    def split_inputs(self, inputs: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item], list[tuple[Item, Item]]]:
        """The original inputs, the mixers' tensors, and each arrival's pair."""
        rest, pairs = _split_pairs(inputs, len(self.arrivals))
        own = len(rest) - sum(map(len, self.mixers))
        return rest[:own], rest[own:], pairs

    def split_outputs(self, outputs: Sequence[Item]) -> tuple[Sequence[Item], list[tuple[Item, Item]]]:
        """The original outputs, and each departure's pair."""
        return _split_pairs(outputs, len(self.departures))


def _split_pairs(items: Sequence[Item], count: int) -> tuple[Sequence[Item], list[tuple[Item, Item]]]:
    own = len(items) - 2 * count
    return items[:own], list(zip(items[own::2], items[own + 1 :: 2], strict=True))
