"""What ``explain`` finds, which the tables and the page show."""

from dataclasses import dataclass, field

from mhc_compile.records import Decisions
from mhc_compile.tools.report.graphs import Graph


@dataclass(repr=False)
class Findings(Decisions):
    model: str = ""
    model_parameters: int = 0  # without the mixers
    graphs: list[Graph] = field(default_factory=list)
