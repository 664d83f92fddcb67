"""The command line."""

import json
import random
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from sweep import models
from sweep.results import FAILURES, Result, Settings, Verdict
from sweep.runner import sweep

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    names: Annotated[list[str] | None, typer.Argument(help="As in llama or timm/resnet. By default, all.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Models to run at once.")] = 1,
    plain: Annotated[bool, typer.Option("--plain", help="Only build and run the plain models.")] = False,
    sample: Annotated[int, typer.Option("--compile", min=0, help="Also compile this many of the models.")] = 0,
    aot_eager: Annotated[bool, typer.Option("--aot-eager", help="Stop after AOTAutograd: no code generation.")] = False,
    seed: Annotated[int, typer.Option(help="Picks the models to compile.")] = 0,
    tolerance: Annotated[float, typer.Option(help="Largest error, as a share of a tensor's largest value.")] = 1e-4,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds for a model; ten times that if compiled.")] = 60,
    memory: Annotated[int, typer.Option(min=1, help="GiB that a model may allocate.")] = 6,
    out: Annotated[Path, typer.Option(help="Gets one line of JSON for each model.")] = Path("results/sweep.jsonl"),
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Print tracebacks.")] = False,
) -> None:
    """Check mHC on toy versions of the models of transformers and timm. Fails if one is wrong, refused or crashed."""
    known = models.names()
    chosen = list(dict.fromkeys(names or known))
    if unknown := [name for name in chosen if name not in known]:
        raise typer.BadParameter(f"no such model: {', '.join(unknown)}")
    compiled = frozenset(random.Random(seed).sample(chosen, min(sample, len(chosen))))
    settings = Settings(plain, compiled, aot_eager, tolerance, timeout, memory)

    results = []
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w") as file:
        for result in sweep(chosen, settings, jobs):
            results.append(result)
            print(json.dumps(asdict(result)), file=file, flush=True)
            if result.verdict not in (Verdict.OK, Verdict.RUNS):
                print(f"{result.name:32} {result.verdict.value:15} {' | '.join(result.findings)}".strip(), flush=True)
            if verbose and result.tracebacks:
                print(*result.tracebacks, sep="\n", flush=True)
    Console().print(_summary(results))
    raise typer.Exit(any(result.verdict in FAILURES for result in results))


def _summary(results: list[Result]) -> Table:
    table = Table("", "transformers", "timm", caption=f"{sum(result.seconds for result in results):.0f} s")

    def row(label: str, members: list[Result]) -> None:
        if members:
            counts = Counter(result.name.startswith("timm/") for result in members)
            table.add_row(label, str(counts[False]), str(counts[True]))

    for verdict in Verdict:
        row(verdict.value, [result for result in results if result.verdict is verdict])
    table.add_section()
    row("all", results)
    row("with mixers", [result for result in results if result.mixers])
    row("with a wider tolerance", [result for result in results if result.loosened])
    row("with layers that never ran", [result for result in results if result.built.get("idle")])
    table.add_section()
    for check in dict.fromkeys(check for result in results for check in [*result.errors, *result.left_out]):
        row(f"{check}: compared", [result for result in results if check in result.errors])
        row(
            f"{check}: left out",
            [result for result in results if check in result.left_out.keys() - result.errors.keys()],
        )
    return table


if __name__ == "__main__":
    app()
