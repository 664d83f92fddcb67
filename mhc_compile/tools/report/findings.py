"""What ``explain`` finds, which the tables and the page show."""

import collections
from dataclasses import dataclass, field

import torch

from mhc_compile.passes import cost
from mhc_compile.records import Decisions, Site
from mhc_compile.tools.report.graphs import Graph


@dataclass(repr=False)
class Findings(Decisions):
    model: str = ""
    model_parameters: int = 0  # without the mixers
    graphs: list[Graph] = field(default_factory=list)

    @property
    def forward_bytes_per_token(self) -> int:
        """The memory traffic of all sites on the Triton kernels."""
        return sum(
            cost.forward_traffic(site.streams, site.single_pass or site.static) * _row_bytes(site)
            for site in self.sites
        )

    @property
    def backward_bytes_per_token(self) -> int:
        """The same for the backward, with the replays of the sites that have a block."""
        total, written = 0, collections.Counter[int | None]()
        for site in self.sites:
            total += cost.backward_traffic(
                site.streams, written[site.block], site.single_pass or site.static
            ) * _row_bytes(site)
            written[site.block] += site.block is not None
        return total


def _row_bytes(site: Site) -> int:
    return site.width * getattr(torch, site.dtype).itemsize
