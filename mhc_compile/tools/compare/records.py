"""What is measured while a model trains."""

import math
from dataclasses import dataclass, field

PLAIN = "plain"  # the variant that every other is set against


@dataclass
class Run:
    """One variant under one seed, on a schedule of ``length`` steps. The lists have an entry for each evaluation."""

    variant: str
    seed: int
    length: int
    parameters: int
    steps: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # at the median step's pace, which leaves compilation out
    losses: list[float] = field(default_factory=list)  # on the validation batches
    figures: list[dict[str, float]] = field(default_factory=list)  # Diagnosis.scalars; empty without mixers
    step_seconds: float = 0.0  # the median
    depth: dict[str, list[float]] = field(default_factory=dict)  # the latest, for each site of the longest chain
    diverged: int | None = None  # the step at which it did
    plain_length: int | None = None  # the steps that the plain model takes in this run's time

    @property
    def ended(self) -> bool:
        return self.diverged is not None or self.length in self.steps

    @property
    def loss(self) -> float:
        """The final one."""
        return math.nan if self.diverged is not None else self.losses[-1]
