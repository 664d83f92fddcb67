"""Run one site on a device as a model would, and say what happened."""

import importlib.metadata
import math
import os
import platform
import shutil
import warnings
from collections.abc import Callable, Iterable

import torch

from mhc_compile import kernels
from mhc_compile.errors import MHCError, MHCWarning
from mhc_compile.kernels import cache, checked, reference, variants
from mhc_compile.kernels.variants import Error, KernelPath, Variant
from mhc_compile.tools.check import speed
from mhc_compile.tools.check.result import Check, Speed
from mhc_compile.tools.measure.comparison import describe

WRITES = (0, 1, 2, 4)  # a chain's opening, and each kind of site in a recompute block. The last is tuned.


def check(
    variant: Variant, tokens: int | None = None, tune: bool = False, progress: Callable[[str], object] = lambda _: None
) -> Check:
    """Nothing is taken from an earlier verdict. Whatever a model's run would warn of is a problem."""
    if tune and variant.device.type != "cuda":
        raise MHCError(f"Only the Triton kernels have tiles to tune, and they do not run on {variant.device}.")
    steps = [
        variant._replace(blends=(False,) * count, branch_dtype=variant.branch_dtype if count else None)
        for count in WRITES
    ]
    facts = _versions(variant.device) | {"step": str(steps[1])}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MHCWarning)
        progress("Building the kernels")
        name, paths, problems = _paths(steps)
    problems += [str(item.message) for item in caught if item.category is MHCWarning]
    facts["kernel path"] = name

    progress("Comparing them with the definition")
    errors = _worst(error for step, path in zip(steps, paths, strict=True) for error in variants.errors(step, path))
    if wrong := [error.name for error in errors if not error.is_tolerable]:
        problems.append(f'These are wrong: {", ".join(wrong)}. Please report this, and use kernels="reference".')
        shutil.rmtree(cache.folder() / "passed", ignore_errors=True)  # so that no model relies on an earlier verdict

    tuned = None
    if tune and name == "triton" and not wrong:
        from mhc_compile.tools.check import search  # it imports Triton

        tuned = search.tune(steps[-1], speed.large_sample(steps[-1], paths[-1], tokens), progress)
        paths = [checked.verified(step) for step in steps]
    elif tune:
        problems.append("Nothing was tuned.")
    if name == "triton":
        overrides = dict(pair for path in paths for pair in getattr(path, "overrides", ()))
        facts["tiles"] = "; ".join(f"{kernel} {tuple(tile)}" for kernel, tile in overrides.items()) or "built in"

    progress("Timing a site")
    sample = speed.large_sample(steps[1], paths[1], tokens)
    facts["timed on"] = f"{len(sample.base):,} tokens"
    return Check(facts, errors, _speeds(speed.bandwidths(sample, paths[1])), tuned, problems)


def _paths(steps: list[Variant]) -> tuple[str, list[KernelPath], list[str]]:
    """The name of what ``kernels="auto"`` takes, that path for each step, and what stopped it."""
    device, dtype = steps[0].device, steps[0].dtype
    if device.type == "cpu" and dtype is not torch.float16:
        try:
            kernels.require("cpp", steps[0].rule, device, dtype)
        except MHCError as error:
            return "reference", [reference] * len(steps), [str(error)]
    if (name := kernels.choose("auto", device, dtype, steps[0].rule)) != "auto":
        return name, [kernels.load(name)] * len(steps), []
    paths = list(map(checked.Checked(falls_back=True).path, steps))
    return "reference" if reference in paths else "triton", paths, []


def _worst(errors: Iterable[Error]) -> list[Error]:
    worst: dict[str, Error] = {}
    for error in errors:
        error = error._replace(size=math.inf) if math.isnan(error.size) else error
        worst[error.name] = max(worst.get(error.name, error), error, key=lambda item: item.size / item.tolerance)
    return list(worst.values())


def _speeds(measured: dict[str, tuple[float, float]]) -> list[Speed]:
    forward, backward, copy = (measured[name] for name in ("forward", "backward", "copy"))
    both = forward[0] + backward[0], forward[1] + backward[1]
    rows = {"forward": forward, "backward": backward, "both": both, "a copy of the streams": copy}
    return [Speed(name, time, size / time, size / time / (copy[1] / copy[0])) for name, (time, size) in rows.items()]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _versions(device: torch.device) -> dict[str, str]:
    builds = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    facts = {
        "mhc-compile": _version("mhc-compile"),
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "torch": ", ".join([torch.__version__, *(f"{name} {version}" for name, version in builds.items() if version)]),
        "Triton": _version("triton"),
        "device": f"{device}: {describe(device)}",
    }
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts["device"] += f", capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    elif device.type == "cpu":
        facts["device"] += f", {torch.backends.cpu.get_cpu_capability()}"
    variable, names = ("CXX", ("g++", "clang++")) if device.type == "cpu" else ("CC", ("gcc", "clang"))
    compiler = os.environ.get(variable) or next(filter(None, map(shutil.which, names)), "not found")
    return facts | {"compiler": compiler, "cache": str(cache.folder())}
