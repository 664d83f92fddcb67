"""What ``check`` found. As text it is Markdown, to be pasted into a bug report."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from mhc_compile.kernels.variants import Error


class Speed(NamedTuple):
    name: str
    seconds: float
    bytes_per_second: float
    share_of_copy: float


class Trial(NamedTuple):
    kernel: str
    tile: tuple[int, ...]
    relative: float | None  # the time of its direction, over that with the built-in tile
    problem: str | None
    chosen: bool = False


class Tuned(NamedTuple):
    file: str
    trials: list[Trial]


@dataclass(frozen=True)
class Check:
    facts: dict[str, str]  # versions, the device, the step and its kernel path
    errors: list[Error]
    speeds: list[Speed]
    tuned: Tuned | None
    problems: list[str]

    def to_json(self) -> str:
        tuned = self.tuned and {"file": self.tuned.file, "trials": [trial._asdict() for trial in self.tuned.trials]}
        errors = [
            {**error._asdict(), "size": error.size if error.size < float("inf") else None} for error in self.errors
        ]
        parts = {"errors": errors, "speeds": [speed._asdict() for speed in self.speeds], "tuned": tuned}
        return json.dumps(
            {"works": not self.problems, "problems": self.problems, "facts": self.facts, **parts}, indent=2
        )

    def __rich__(self) -> Group:
        errors = [
            (item.name, f"{item.size:.1e}", f"{item.tolerance:.0e}", "ok" if item.is_tolerable else "WRONG")
            for item in self.errors
        ]
        speeds = [
            (item.name, f"{1e3 * item.seconds:.3f}", f"{item.bytes_per_second / 1e9:,.1f}", f"{item.share_of_copy:.0%}")
            for item in self.speeds
        ]
        trials = [
            (item.kernel, str(tuple(item.tile)), item.problem or f"{item.relative:.3f}×", "chosen" * item.chosen)
            for item in (self.tuned.trials if self.tuned else ())
        ]
        tables: dict[Sequence[str], Sequence[Sequence[str]]] = {
            ("mhc-compile check", ""): list(self.facts.items()),
            ("Against the definition in float64", "error", "tolerance", ""): errors,
            ("One site", "ms", "GB/s", "of a copy"): speeds,
            ("Kernel", "tokens, columns, warps, stages, programs", "time", ""): trials,
        }
        lines = [f"Later runs read these tiles from {self.tuned.file}"] if self.tuned else []
        lines += [f"PROBLEM: {problem}" for problem in self.problems] or ["The installation works."]
        return Group(*(_table(headers, rows) for headers, rows in tables.items() if rows), *map(Text, lines))


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(*headers, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(Text, row))
    return table
