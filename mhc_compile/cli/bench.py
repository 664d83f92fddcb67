"""``mhc-compile bench``."""

import contextlib
import sys
from typing import Annotated

import torch
import typer
from rich.console import Console

from mhc_compile.cli import targets
from mhc_compile.errors import MHCError
from mhc_compile.tools.measure import benchmark


def bench(
    target: targets.Name,
    inference: Annotated[bool, typer.Option("--inference", help="Time the forward pass alone, in eval mode.")] = False,
    autocast: Annotated[bool, typer.Option("--autocast", help="Run under bfloat16 autocast.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    batch: targets.Batch = 1,
    length: targets.Length = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda; by default cuda, where there is one.")] = None,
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
    stream_dtype: Annotated[str | None, typer.Option(help="The streams' dtype; by default the trunk's.")] = None,
) -> None:
    """Measure a model's speed, memory and compile time with mHC and without, on random weights."""
    architecture = {"streams": streams, "mixing": mixing, "iterations": iterations, "single_pass": single_pass}
    tuning = {"recompute": recompute, "kernels": kernels, "stream_dtype": stream_dtype}
    options = targets.options(static=static, include=include, exclude=exclude, **architecture, **tuning)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "meta":
        raise MHCError("A model on the meta device cannot be timed. Use --device cpu or --device cuda.")
    with Console(stderr=True).status("Compiling and timing four variants"), contextlib.redirect_stdout(sys.stderr):
        built = targets.load(
            target, batch=batch, length=length, device=device, dtype=dtype, inputs=inputs, settings=settings
        )
        if isinstance(built.model, torch.nn.Module):
            built.model.train(not inference)
        with (
            targets.blamed_on(f"{target} failed on its example inputs", "Give other inputs with --input."),
            torch.set_grad_enabled(not inference),
            torch.autocast(torch.device(device).type, torch.bfloat16, enabled=autocast),
        ):
            result = benchmark(built.model, built.args, built.kwargs, **options)
    if as_json:
        typer.echo(result.to_json())
    else:
        Console().print(result)
