"""Timing steps in turns, so that a change in the machine's speed falls on all alike."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from mhc_compile.tools.measure.step import Step

MOST_ROUNDS = 500
# CPython keeps frames in chunks of 16 KiB, and maps a new chunk for every call that crosses the end of one. A step
# whose inner loop lands there takes much longer, so steps are run beneath up to a chunk of frames.
MOST_DEPTH = 180


@dataclass(frozen=True)
class Estimate:
    median: float
    spread: float  # the interquartile range

    @classmethod
    def of(cls, samples: ArrayLike) -> "Estimate":
        low, median, high = np.percentile(np.asarray(samples), [25, 50, 75])
        return cls(float(median), float(high - low))


def _now(devices: Iterable[torch.device]) -> float:
    for device in devices:
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def time_step(step: Step) -> tuple[float, float]:
    """The seconds of the forward and of the backward."""
    inputs, devices = step.inputs(), step.accelerators()
    start = _now(devices)
    outputs = step.forward(inputs)
    middle = _now(devices)
    step.backward(outputs)
    end = _now(devices)
    step.clear()
    return middle - start, end - middle


def time_compile(step: Step) -> float:
    """How many seconds longer a new step's first run takes than its second."""
    first, second = sum(time_step(step)), sum(time_step(step))
    return max(0.0, first - second)


def _time_beneath(depth: int, step: Step) -> tuple[float, float]:
    return _time_beneath(depth - 1, step) if depth else time_step(step)


def interleave(steps: Mapping[str, Step], seconds: float, rounds: int) -> dict[str, np.ndarray]:
    """``time_step`` of each, as ``[rounds, 2]``, for at least so many seconds and rounds. The order keeps changing."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in steps}
    shuffler, deadline = np.random.default_rng(0), time.perf_counter() + seconds
    for done in range(MOST_ROUNDS):
        if done >= rounds and time.perf_counter() >= deadline:
            break
        for name in shuffler.permutation(list(steps)):
            samples[name].append(_time_beneath(int(shuffler.integers(MOST_DEPTH)), steps[name]))
    return {name: np.array(times) for name, times in samples.items()}
