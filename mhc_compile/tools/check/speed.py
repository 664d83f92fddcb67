"""Timing one site's kernels, in turns with each other and with a copy."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from mhc_compile.compat.tensors import tree_leaves
from mhc_compile.kernels.variants import TOKENS, KernelPath, Sample, Variant
from mhc_compile.tools.measure.step import Step
from mhc_compile.tools.measure.timing import interleave, time_step

STREAM_BYTES = 1 << 28  # far more than a cache holds
SECONDS, ROUNDS = 1.0, 3  # the least that a timing takes of each
LONGEST_CALL, BURST = 0.1, 0.005  # seconds

Call = Callable[[], object]


def _step(call: Call, device: torch.device, repeats: int = 1) -> Step:
    def run(on_device: Tensor) -> None:
        for _ in range(repeats):
            call()

    return Step(nn.Module(), run, (torch.empty(0, device=device),), trains=False)


def _once(call: Call, device: torch.device) -> float:
    call()
    return sum(time_step(_step(call, device)))


def seconds(calls: Mapping[str, Call], device: torch.device) -> dict[str, np.ndarray]:
    """Of each call in each round. Short calls run in bursts, so that the wait for the device counts for little."""
    repeats = {name: min(50, 1 + int(BURST / _once(call, device))) for name, call in calls.items()}
    steps = {name: _step(call, device, repeats[name]) for name, call in calls.items()}
    return {name: times.sum(1) / repeats[name] for name, times in interleave(steps, SECONDS, ROUNDS).items()}


def large_sample(variant: Variant, path: KernelPath, tokens: int | None) -> Sample:
    """By default its streams outgrow the caches, unless the device is too slow for so many."""
    small = Sample.of(variant)
    if tokens is not None:
        return small.to(variant.device, tokens)
    most, tokens = STREAM_BYTES // small.base[0].nbytes, TOKENS
    while True:
        sample = small.to(variant.device, tokens)
        if tokens >= most or _once(lambda sample=sample: sample.forward(path), variant.device) > LONGEST_CALL:  # type: ignore[misc]
            return sample
        tokens = min(most, 4 * tokens)


def directions(sample: Sample, path: KernelPath) -> dict[str, Call]:
    statistics = sample.forward(path)[3]
    return {"forward": lambda: sample.forward(path), "backward": lambda: sample.backward(path, statistics)}


def _bytes(*tensors: object) -> int:
    return sum(item.nbytes for item in tree_leaves(tensors) if isinstance(item, Tensor))


def bandwidths(sample: Sample, path: KernelPath) -> dict[str, tuple[float, float]]:
    """The median seconds and the bytes of each direction and of a copy. Each argument and result counts once."""
    calls, target = directions(sample, path), torch.empty_like(sample.base)
    moved = {name: _bytes(call(), sample.base, sample.branches, sample.gates) for name, call in calls.items()}
    moved |= {"backward": moved["backward"] + _bytes(sample.seeds), "copy": 2 * target.nbytes}
    times = seconds(calls | {"copy": lambda: target.copy_(sample.base)}, target.device)
    return {name: (float(np.median(times[name])), moved[name]) for name in moved}
