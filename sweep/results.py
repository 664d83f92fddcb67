"""What a sweep is asked for, and what it finds."""

import traceback
from dataclasses import dataclass, field
from enum import Enum


class Verdict(str, Enum):
    """Of several findings, the one listed last is the model's verdict."""

    OK = "ok"
    RUNS = "runs"  # the plain model, which is all that --plain tries
    NO_RESIDUALS = "no residuals"
    SPELLED = "spells out mHC"
    LEFT_OUT = "left out"  # the plain model cannot be built or run
    INSENSITIVE = "insensitive"  # the output hardly depends on the mixers, so the checks prove little
    REFUSED = "refused"
    CRASHED = "crashed"
    WRONG = "wrong"


FAILURES = Verdict.WRONG, Verdict.REFUSED, Verdict.CRASHED


@dataclass(frozen=True)
class Settings:
    plain: bool
    compiled: frozenset[str]
    aot_eager: bool
    tolerance: float
    timeout: int
    memory: int


@dataclass
class Result:
    name: str
    verdict: Verdict = Verdict.OK
    findings: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)  # the largest of each check that ran
    left_out: dict[str, str] = field(default_factory=dict)  # checks that the plain model fails, wholly or in part
    loosened: dict[str, float] = field(default_factory=dict)  # checks that passed only by this wider yardstick
    effect: float | None = None  # how far random mixers move the output
    mixers: int = 0
    built: dict[str, object] = field(default_factory=dict)
    seconds: float = 0.0
    tracebacks: list[str] = field(default_factory=list)

    def add(self, verdict: Verdict, finding: str, error: Exception | None = None) -> None:
        self.verdict = max(self.verdict, verdict, key=list(Verdict).index)
        self.findings.append(finding)
        if error is not None:
            self.tracebacks.append("".join(traceback.format_exception(error)))
