"""Running contestants against each other: compile times, interleaved timings and memory."""

import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.contestants import Build
from benchmarks.records import Figure
from benchmarks.setting import Setting
from mhc_compile.compat import isolation
from mhc_compile.tools.measure.memory import Memory, measure_memory
from mhc_compile.tools.measure.step import Step
from mhc_compile.tools.measure.timing import interleave, time_compile, time_step

COPY = "copy"


@dataclass
class Race:
    times: dict[str, np.ndarray] = field(default_factory=dict)  # [rounds, 2]: seconds forward and backward
    memory: dict[str, Memory] = field(default_factory=dict)
    cold: dict[str, float] = field(default_factory=dict)  # compile times
    warm: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def total(self, name: str, less: str | None = None) -> np.ndarray:
        """A step's seconds in each round."""
        return self.times[name].sum(1) - (self.times[less].sum(1) if less else 0)

    def peaks(self, *but: str) -> list[Figure]:
        return [
            Figure(f"Peak: {name}", used.peak / 2**20, " MiB") for name, used in self.memory.items() if name not in but
        ]


def copy_bytes(setting: Setting) -> int:
    """Far more than any cache holds."""
    return setting.size(1 << (30 if setting.on_gpu else 28), 1 << 12)


def copying(setting: Setting) -> Step:
    """A step that moves ``copy_bytes``: half read, half written."""
    source, target = torch.ones(2, copy_bytes(setting) // 8, device=setting.device)
    return Step(nn.Module(), lambda: target.copy_(source), (), trains=False)


def compile_in(folder: Path, build: Build) -> tuple[Step, float]:
    """A new step and its compile time, which is cold if the cache folder is empty."""
    with isolation.cache_folder(folder):
        step = build()
        return step, time_compile(step)


def started(step: Step) -> Step:
    """Compile a step, and let the allocator settle."""
    time_step(step)
    time_step(step)
    return step


def race(
    setting: Setting,
    builds: Mapping[str, Build],
    seconds: float,
    rounds: int,
    optional: Collection[str] = (),
    compiles: Collection[str] = (),
    with_memory: bool = False,
) -> Race:
    """An ``optional`` contestant that fails is left out with a note. ``compiles`` get their compile times taken."""
    result, steps = Race(), {}
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: Path(folder, str(index)) for index, name in enumerate(compiles)}
        for name, cache in caches.items():
            torch.compiler.reset()
            result.cold[name] = compile_in(cache, builds[name])[1]
        torch.compiler.reset()
        for name, build in builds.items():
            try:
                if name in caches:
                    steps[name], result.warm[name] = compile_in(caches[name], build)
                else:
                    steps[name] = started(build())
            except Exception as error:
                if name not in optional:
                    raise
                result.notes.append(f"{name} was skipped: {error!s:.200}")
        least = setting.size((seconds * setting.patience, max(3, round(rounds * setting.patience))), (0, 2))
        result.times = interleave(steps, *least)
        if with_memory:
            result.memory = {name: measure_memory(step, setting.device) for name, step in steps.items()}
    return result
