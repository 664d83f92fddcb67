"""``mhc-compile compare``: does mHC help your model, or a small GPT?"""

import contextlib
import importlib.util
import re
import sys
import zlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from torch import Tensor

from mhc_compile.cli import targets
from mhc_compile.definition import MIXINGS
from mhc_compile.errors import MHCError
from mhc_compile.lab import language
from mhc_compile.lab.text import as_tokens, python_text
from mhc_compile.tools import compare as tool
from mhc_compile.tools.compare.records import PLAIN
from mhc_compile.tools.compare.settings import DEFAULT_VARIANTS

_REQUIRED = ("build", "loss", "training", "validation")
_TARGET = "train.py:make for your own model, or a text file for the small GPT. By default, Python's standard library."


def _count(text: str) -> Any:
    return typer.Option(min=1, help=text)


def compare(
    target: Annotated[str | None, typer.Argument(help=_TARGET)] = None,
    mixing: Annotated[
        list[str] | None, typer.Option(help=f"One of {', '.join(MIXINGS)}. Repeat it for several; the GPT runs all.")
    ] = None,
    variant: Annotated[
        list[str] | None, typer.Option(metavar="NAME:KEY=VALUE,...", help="A variant, as two:streams=2. Repeat it.")
    ] = None,
    streams: Annotated[int | None, typer.Option(min=2, help="Residual streams; 4 by default.")] = None,
    steps: Annotated[int | None, _count("Training steps for each variant and seed; 1000 by default.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="The peak rate; 0.003 for the GPT.")] = None,
    mixer_learning_rate: Annotated[float | None, typer.Option(help="The mixers' own peak rate.")] = None,
    seeds: Annotated[int | None, _count("How many seeds, counted from 0; 3 by default.")] = None,
    evaluations: Annotated[int | None, _count("Points on each curve; 10 by default.")] = None,
    equal_time: Annotated[
        bool | None, typer.Option(help="Also train the plain model for longer, as by default, to judge equal time.")
    ] = None,
    compile: Annotated[bool | None, typer.Option(help="Train every variant under Inductor.")] = None,
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda.")] = None,
    threads: Annotated[int | None, _count("CPU threads. By default, PyTorch's choice.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the results, and to resume from; comparison by default.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A keyword for your function.")
    ] = None,
    layers: Annotated[int | None, _count("The GPT's layers, of two sites each; 4 by default.")] = None,
    width: Annotated[int | None, _count("The GPT's channels, a multiple of 4; 64 by default.")] = None,
    batch: Annotated[int | None, _count("The GPT's windows of text in a step; 8 by default.")] = None,
    context: Annotated[int | None, _count("Bytes in a window; 64 by default.")] = None,
) -> None:
    """Train a model with mHC and without, on the same weights, batches and seeds, and say whether it pays."""
    if threads is not None:
        torch.set_num_threads(threads)
    sizes = _given(layers=layers, width=width, batch=batch, context=context)
    variants = _variants(mixing or [], variant or [])
    flags = _given(streams=streams, learning_rate=learning_rate, mixer_learning_rate=mixer_learning_rate, steps=steps)
    flags |= _given(
        seeds=seeds, evaluations=evaluations, equal_time=equal_time, compile=compile, device=device, out=out
    )
    with contextlib.redirect_stdout(sys.stderr):
        if match := re.fullmatch(r"(.*\.py):([^/\\]*)", target or ""):
            if sizes:
                raise MHCError(
                    f"--{next(iter(sizes))} is for the built-in GPT. Give your function keywords with --set."
                )
            case = _own_case(Path(match[1]).expanduser(), match[2], dict(map(targets._setting, settings or ())))
        elif settings:
            raise MHCError("--set gives keywords to a function of yours, as in: compare train.py:make --set depth=4.")
        else:
            case = _gpt_case(target, language.Sizes(**sizes), variants)
        if variants:
            flags["variants"] = (
                variants if variants.keys() - {PLAIN} else {**(case.get("variants") or DEFAULT_VARIANTS), **variants}
            )
        result = tool.compare(**{"out": "comparison", **case, **flags})
    Console().print(result)


def _given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _variants(mixings: list[str], texts: list[str]) -> dict[str, dict[str, Any]]:
    variants: dict[str, dict[str, Any]] = {mixing: {"mixing": mixing} for mixing in mixings}
    for text in texts:
        name, _, rest = text.partition(":")
        pairs = re.split(r",\s*(?=[\w.]+=)", rest.strip()) if rest else []
        if ":" not in text or not all(re.match(r"[\w.]+=", pair) for pair in pairs):
            raise MHCError(f"--variant takes NAME:KEY=VALUE,..., as in two:streams=2,mixing=identity, not {text!r}.")
        if name in variants:
            raise MHCError(f"Two variants are named {name!r}. Give each a name of its own.")
        variants[name] = dict(map(targets._setting, pairs))
    return variants


def _own_case(path: Path, function: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """The file's folder stays on the path, as a script's does: ``build`` may import its neighbours much later."""
    if not path.is_file():
        raise MHCError(f"There is no file {path}.")
    sys.path.insert(0, str(path.resolve().parent))
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "_mhc_comparison"
    spec: Any = importlib.util.spec_from_file_location(name, path)  # under its own name, loaders' workers find it
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with targets.blamed_on(f"Could not run {path}:{function}"):
        spec.loader.exec_module(module)
        if not callable(make := getattr(module, function, None)):
            raise MHCError(f"{path} has no function {function!r}.")
        made = make(**keywords)
    case = dict(zip(_REQUIRED, made, strict=True)) if isinstance(made, tuple | list) and len(made) == 4 else made
    if not isinstance(case, Mapping) or not case.keys() >= set(_REQUIRED):
        raise MHCError(
            f"{path}:{function} must return ({', '.join(_REQUIRED)}), or a dict of these and other keywords of "
            f"mhc_compile.compare, not {made!r:.80}."
        )
    return {"about": {"set": keywords}, **case}


def _gpt_case(file: str | None, sizes: language.Sizes, variants: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A variant's ``layers`` and ``width`` become its ``build``."""
    tokens = python_text() if file is None else _read(Path(file))
    training, validation = language.split(tokens, sizes)
    resized = {}
    for name, own in variants.items():
        if changes := {key: own.pop(key) for key in ("layers", "width") if key in own}:
            own["build"], resized[name] = replace(sizes, **changes).build, changes
    source = "Python's standard library" if file is None else Path(file).name
    text = f"{source}, {len(tokens):,} bytes"
    typer.echo(f"{text}. {2 * sizes.layers} sites of width {sizes.width}, {sizes.batch * sizes.context} tokens a step.")
    return {
        "build": sizes.build,
        "loss": language.loss,
        "training": training,
        "validation": validation,
        "variants": _variants(list(MIXINGS), []),
        "learning_rate": language.LEARNING_RATE,
        "about": {**asdict(sizes), "resized": resized, "text": text, "text_crc32": zlib.crc32(tokens.numpy().data)},
    }


def _read(path: Path) -> Tensor:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise MHCError(f"Cannot read the text file {path}: {error.strerror}.") from error
    if not content:
        raise MHCError(f"The text file {path} is empty. Name another, or none to use Python's standard library.")
    return as_tokens(content)
