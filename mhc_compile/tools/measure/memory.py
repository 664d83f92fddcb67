"""The memory that a step takes, as torch's allocator sees it."""

import json
import os
import tempfile
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import profiler

from mhc_compile.tools.measure.step import Step

_BACKWARD = "the backward of the measured step"
_SILENT = "6"  # or the profiler logs each start and stop


@dataclass(frozen=True)
class Memory:
    """Bytes beyond those in use before the step."""

    saved: int  # between the forward and the backward
    peak: int


def measure_memory(step: Step, device: torch.device) -> Memory:
    """Run a step that has run before."""
    return _from_counters(step, device) if device.type == "cuda" else _from_profile(step)


def _from_counters(step: Step, device: torch.device) -> Memory:
    inputs = step.inputs()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    outputs = step.forward(inputs)
    saved = torch.cuda.memory_allocated(device)
    step.backward(outputs)
    step.clear()
    return Memory(saved - before, torch.cuda.max_memory_allocated(device) - before)


def _from_profile(step: Step) -> Memory:
    """The CPU allocator keeps no counters, but tells the profiler of each block."""
    inputs = step.inputs()
    with (
        mock.patch.dict(os.environ, KINETO_LOG_LEVEL=os.environ.get("KINETO_LOG_LEVEL", _SILENT)),
        profiler.profile(activities=[profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profile,
    ):
        outputs = step.forward(inputs)
        with profiler.record_function(_BACKWARD):
            step.backward(outputs)
        step.clear()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profile.export_chrome_trace(str(path))
        return _replay(json.loads(path.read_text())["traceEvents"])


def _replay(events: list[dict[str, Any]]) -> Memory:
    blocks: dict[int, int] = {}
    live = saved = peak = 0
    for event in sorted((item for item in events if item.get("name") in ("[memory]", _BACKWARD)), key=itemgetter("ts")):
        if event["name"] == _BACKWARD:
            saved = live
            continue
        address, size = event["args"]["Addr"], max(0, event["args"]["Bytes"])
        live += size - blocks.get(address, 0)  # freeing a block from before the step changes nothing
        blocks[address], peak = size, max(peak, live)
    return Memory(saved, peak)
