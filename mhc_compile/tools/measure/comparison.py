"""``benchmark``: a model as it is and with mHC, each eager and compiled."""

import contextlib
import functools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mhc_compile.api import prepare
from mhc_compile.backend import backend
from mhc_compile.compat import isolation, modules
from mhc_compile.compat.tensors import tree_leaves
from mhc_compile.errors import MHCError
from mhc_compile.model.preserving import arguments
from mhc_compile.optim.averages import copied_on_purpose
from mhc_compile.options import Options
from mhc_compile.tools.measure import copies
from mhc_compile.tools.measure.memory import measure_memory
from mhc_compile.tools.measure.result import Benchmark, Variant
from mhc_compile.tools.measure.step import Step
from mhc_compile.tools.measure.timing import Estimate, interleave, time_compile, time_step

SECONDS, ROUNDS = 5.0, 5  # the least that the timing takes of each
PLAIN_EAGER, BASELINE = "plain eager", "plain compiled"


def benchmark(model: nn.Module, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any) -> Benchmark:
    """Measure tokens per second, peak memory and compile time, on copies of the model. The result prints as a table.

    A step is a forward pass in the model's own mode and a backward pass, from the output's ``loss`` or else from all
    its tensors. Under ``torch.no_grad()``, or if no output has a gradient, it is the forward pass alone.
    """
    parsed, model = Options.parse(options), modules.unwrap(model)
    args, kwargs = arguments(model, args, kwargs)
    if not isinstance(model, nn.Module):
        raise MHCError("benchmark works on copies of the model, so it needs an nn.Module. Wrap the function in one.")
    inputs = [item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
    device = next(iter([*model.parameters(), *inputs]), torch.empty(0)).device
    if device.type == "meta":
        raise MHCError("A model on the meta device cannot be timed. Build it on a real device, with random weights.")

    with same_randomness(device), isolation.scratch_graphs():
        steps = _steps(model, args, kwargs, parsed)
        _start_inductor(device)
        compiles = {name: _compile(step) for name, step in steps.items() if name != PLAIN_EAGER}
        seconds = {name: times.sum(1) for name, times in interleave(steps, SECONDS, ROUNDS).items()}
        peaks = {name: _weight_bytes(step.model) + measure_memory(step, device).peak for name, step in steps.items()}

    tokens = count_tokens(inputs)
    variants = tuple(
        Variant(
            name,
            tokens / float(np.median(times)),
            Estimate.of(times),
            Estimate.of(times / seconds[BASELINE]),
            peaks[name],
            *compiles.get(name, (None, None)),
        )
        for name, times in seconds.items()
    )
    return Benchmark(
        type(model).__name__, describe(device), tokens, steps[BASELINE].trains, len(seconds[BASELINE]), variants
    )


def count_tokens(inputs: list[Tensor]) -> int:
    """In the first input, each id is a token, as is each row of features, or else each image."""
    if not inputs:
        return 1
    first = inputs[0]
    if first.ndim > 3:
        return len(first)
    return first.shape[:-1].numel() if first.is_floating_point() else first.numel()


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{threads} CPU thread{'s' * (threads > 1)}" if device.type == "cpu" else str(device)


def _steps(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> dict[str, Step]:
    with torch.inference_mode(False), copied_on_purpose():
        plain = copies.plain_copy(model)
        mixed = prepare(copies.twin(plain), args, kwargs, **copies.mhc_options(model, options))
    probe = Step(plain, plain, args, kwargs, trains=torch.is_grad_enabled())
    trains = bool(probe.forward(probe.inputs()))
    step = functools.partial(Step, args=args, kwargs=kwargs, trains=trains)
    return {
        PLAIN_EAGER: step(plain, plain),
        BASELINE: step(plain, isolation.compile_apart(plain, "inductor", options.inductor)),
        "mHC eager": step(mixed, mixed),
        "mHC compiled": step(mixed, isolation.compile_apart(mixed, backend, options.inductor)),
    }


def _start_inductor(device: torch.device) -> None:
    """Pay for Inductor's imports and its probing of the compiler now, or the first variant would."""
    layer = nn.Sequential(nn.Linear(8, 8, device=device), nn.SiLU())
    inputs = (torch.ones(8, 8, device=device),)
    time_step(Step(layer, isolation.compile_apart(layer, "inductor", {}), inputs, trains=torch.is_grad_enabled()))


def _compile(step: Step) -> tuple[float, str | None]:
    before = isolation.cache_lookups()
    seconds = time_compile(step)
    lookups = isolation.cache_lookups() - before
    states = {("hit",): "warm", ("miss",): "cold", ("hit", "miss"): "partly warm"}
    return seconds, states.get(tuple(sorted(lookups)))


def _weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@contextlib.contextmanager
def same_randomness(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
