"""What ``compare`` found."""

import json
import os
import platform
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from rich import box
from rich.console import Console, Group
from rich.text import Text

from mhc_compile.tools.compare import plots, wording
from mhc_compile.tools.compare.outcomes import Outcome, outcome
from mhc_compile.tools.compare.records import PLAIN, Run
from mhc_compile.tools.diagnosis import pictures

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False)
class Comparison:
    settings: dict[str, Any]
    fingerprint: dict[str, Any] = field(default_factory=dict)  # of the code and the data
    runs: list[Run] = field(default_factory=list)  # of each variant and seed
    reruns: list[Run] = field(default_factory=list)  # of the plain model, on schedules of other lengths
    training: list[Run] = field(default_factory=list)  # those under way, which count for nothing yet
    finished: bool = False

    def by_variant(self) -> dict[str, list[Run]]:
        """Each variant's runs, in the order of their seeds."""
        return {name: [run for run in self.runs if run.variant == name] for name in self.settings["variants"]}

    @property
    def outcomes(self) -> dict[str, Outcome]:
        return {name: outcome(name, self.runs, self.reruns) for name in self.settings["variants"] if name != PLAIN}

    @property
    def verdict(self) -> str:
        unfinished = [] if self.finished else ["The comparison has not finished. These figures are of the runs so far."]
        return "\n\n".join([*unfinished, *wording.verdict(self.by_variant(), self.outcomes, self.reruns)])

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the loss against steps and against time, and its gap to the plain model. The suffix sets the format."""
        return _saved(plots.draw_losses(self.by_variant(), self.reruns), path)

    def plot_gains(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the worst gains through training, and the final gains, contrast and spread against depth."""
        return _saved(plots.draw_gains(self.by_variant()), path)

    def to_json(self) -> str:
        """The verdict and every measurement. A figure that is not finite is null, since JSON has no NaN."""
        record = {
            "verdict": self.verdict,
            "outcomes": {name: asdict(own) for name, own in self.outcomes.items()},
            "versions": {"python": platform.python_version(), "torch": torch.__version__},
        }
        return json.dumps(as_json(record | asdict(self)), indent=1)

    def to_markdown(self) -> str:
        tables = (_rendered(table, 400).strip() for table in self._tables(box.MARKDOWN))
        return "\n\n".join([*tables, self.verdict]) + "\n"

    def _tables(self, style: box.Box) -> list[Any]:
        return wording.tables(self.by_variant(), self.outcomes, style)

    def __rich__(self) -> Group:
        gains, costs = self._tables(box.SIMPLE_HEAD)
        return Group(gains, "", costs, "", Text(self.verdict))

    def __repr__(self) -> str:
        return _rendered(self, 120)


def as_json(value: Any) -> Any:
    """The value as it is after a trip through a JSON file."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda name: None)


def _rendered(item: Any, width: int) -> str:
    console = Console(width=width, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(item)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _saved(figure: "Figure", path: str | os.PathLike[str] | None) -> "Figure":
    if path is not None:
        pictures.save(figure, path)
    return figure
