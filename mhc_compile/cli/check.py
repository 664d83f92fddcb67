"""``mhc-compile check``."""

import contextlib
import sys
from typing import Annotated

import torch
import typer
from rich.console import Console

from mhc_compile.errors import MHCError
from mhc_compile.kernels.variants import Variant, uses_tf32
from mhc_compile.options import STREAM_DTYPES, Architecture
from mhc_compile.tools import check as tool


def check(
    device: Annotated[str | None, typer.Option(help="By default the accelerator, where there is one.")] = None,
    width: Annotated[int, typer.Option(min=1, help="The model's hidden size.")] = 768,
    streams: Annotated[int, typer.Option(min=2, help="The number of streams.")] = 4,
    dtype: Annotated[str, typer.Option(help="The streams' dtype.")] = "float32",
    branch_dtype: Annotated[
        str | None, typer.Option(help="The branch outputs'. Beside float32 streams it is bfloat16, as under autocast.")
    ] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="To time on; by default more than any cache holds.")] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Search the GPU kernels' tiles, for later runs.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Test the kernels on your device, and time them. The exit status is 1 if there is a problem."""
    own = _dtype("--dtype", dtype)
    branch = _dtype("--branch-dtype", branch_dtype or ("bfloat16" if own is torch.float32 else dtype))
    if own not in (branch, torch.float32):
        raise MHCError(f"--branch-dtype must be {dtype}: only float32 streams take branch outputs of another dtype.")
    rule = Architecture(streams).rule
    variant = Variant(rule, width, _device(device), own, branch_dtype=branch, tf32=uses_tf32(own, branch))
    with Console(stderr=True).status("Starting") as status, contextlib.redirect_stdout(sys.stderr):
        result = tool.check(variant, tokens, tune, status.update)
    if as_json:
        typer.echo(result.to_json())
    else:
        Console(width=200).print(result, soft_wrap=True)
    raise typer.Exit(bool(result.problems))


def _dtype(option: str, name: str) -> torch.dtype:
    if (dtype := STREAM_DTYPES.get(name.removeprefix("torch."))) is None:
        raise MHCError(f"{option} must be one of {', '.join(STREAM_DTYPES)}, not {name!r}.")
    return dtype


def _device(name: str | None) -> torch.device:
    try:
        device = torch.zeros(1, device=name or torch.accelerator.current_accelerator(check_available=True)).device
    except Exception as error:  # each kind of device has an error of its own
        cause = str(error).strip().partition("\n")[0]
        raise MHCError(f"torch {torch.__version__} cannot use the device {name!r}: {cause}") from error
    if device.type == "meta":
        raise MHCError("The meta device runs no kernel. Name a real one with --device.")
    return device
