"""``mhc-compile explain``."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.syntax import Syntax

from mhc_compile.cli import targets
from mhc_compile.tools import report


def explain(
    target: targets.Name,
    save: Annotated[Path | None, typer.Option(help="Write the page, the JSON and the graphs to this folder.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Print each graph's diff after the tables.")] = False,
    batch: targets.Batch = 1,
    length: targets.Length = None,
    device: targets.Device = None,
    dtype: targets.Dtype = None,
    inputs: targets.Inputs = None,
    settings: targets.Settings = None,
    streams: targets.Streams = None,
    mixing: targets.Mixing = None,
    iterations: targets.Iterations = None,
    single_pass: targets.SinglePass = None,
    static: targets.Static = None,
    include: targets.Include = None,
    exclude: targets.Exclude = None,
    recompute: targets.Recompute = None,
    kernels: targets.Kernels = None,
    stream_dtype: targets.StreamDtype = None,
) -> None:
    """Show which residual adds of a model become mHC connections. It needs no weights."""
    options = targets.options(
        streams=streams,
        mixing=mixing,
        iterations=iterations,
        single_pass=single_pass,
        static=static,
        include=include,
        exclude=exclude,
        recompute=recompute,
        kernels=kernels,
        stream_dtype=stream_dtype,
    )
    if as_json and diff:
        raise typer.BadParameter("--json and --diff both print to standard output. Use --save for both.")
    advice = "Give other inputs with --input, or use --device cpu if its code needs real values."
    with Console(stderr=True).status("Tracing the model"), contextlib.redirect_stdout(sys.stderr):
        built = targets.load(
            target,
            weights=False,
            batch=batch,
            length=length,
            device=device,
            dtype=dtype,
            inputs=inputs,
            settings=settings,
        )
        with targets.blamed_on(f"{target} failed on its example inputs", advice):
            result = report.explain(built.model, built.args, built.kwargs, **options)

    console = Console(width=None if sys.stdout.isatty() else 140)
    if as_json:
        typer.echo(result.to_json())
    else:
        console.print(result)
    for graph in result.graphs if diff else ():
        console.print(Syntax("", "diff", theme="ansi_dark").highlight(graph.diff()), soft_wrap=True, end="")
    if save is not None:
        typer.echo(f"Saved {result.save(save)}", err=True)
