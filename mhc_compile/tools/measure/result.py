"""What ``benchmark`` found."""

import json
from dataclasses import asdict, dataclass

from rich.console import Console
from rich.table import Column, Table

from mhc_compile.records import readable_bytes
from mhc_compile.tools.measure.timing import Estimate


@dataclass(frozen=True)
class Variant:
    name: str
    tokens_per_second: float
    seconds: Estimate  # of one step
    relative: Estimate  # to the compiled plain model's step of the same round
    peak_bytes: int  # the weights, and the most that a step allocates
    compile_seconds: float | None  # for eager mHC, Dynamo's tracing
    cache: str | None  # what Inductor's graph cache was: "cold", "warm" or "partly warm"


@dataclass(frozen=True, repr=False)
class Benchmark:
    model: str
    device: str
    tokens: int  # in one step
    backward: bool
    rounds: int
    variants: tuple[Variant, ...]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def __rich__(self) -> Table:
        figures = ("tokens/s", "step ms", "relative", "peak memory", "compile time")
        passes = "forward and backward" if self.backward else "forward only"
        table = Table(
            Column(no_wrap=True),
            *(Column(header, justify="right") for header in figures),
            title=f"{self.model} on {self.device}: {self.tokens:,} tokens, {passes}",
            caption=f"Medians of {self.rounds} interleaved rounds, ± half the interquartile range. "
            "Cold or warm is the state of Inductor's graph cache.",
            collapse_padding=True,
            pad_edge=False,
        )
        for variant in self.variants:
            taken = variant.compile_seconds
            table.add_row(
                variant.name,
                f"{variant.tokens_per_second:,.0f}",
                f"{1000 * variant.seconds.median:.1f} ± {500 * variant.seconds.spread:.1f}",
                f"{variant.relative.median:.2f}×",
                readable_bytes(variant.peak_bytes),
                "-" if taken is None else f"{taken:.1f} s {variant.cache or ''}".strip(),
            )
        return table

    def __repr__(self) -> str:
        console = Console(width=100, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return capture.get()
