"""An H100's step overhead, computed from the bytes and operations of every launch on the simulator.

A launch counts each of its tensors once, as if caches were perfect within a launch and cold between launches. Products
and attention count by their operations. The rates below are assumptions, and the rest is counted.
"""

import collections
import json
import math
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import contestants
from benchmarks.records import Figure, Result
from benchmarks.setting import Setting
from mhc_compile.tools.measure.timing import time_step

COPY, PRODUCTS, ATTENTION = 3.0e12, 650e12, 350e12  # bytes, operations and operations a second
INDUCTOR_SHARE, OUR_SHARES = 0.9, (0.8, 0.6)  # of the copy's bandwidth
OURS = ("write_project", "read", "replay", "norm_gradients", "coefficient_gradients", "gradients", "add_partials")
GPT2_MOST_BYTES = 95, None, 25
GPT2_OPTIONS: list[dict[str, Any]] = [
    {},
    {"stream_dtype": "bfloat16"},
    {"stream_dtype": "bfloat16", "single_pass": True, "recompute": 2},
]
ASSUMED = (
    f"Computed, not measured. Assumed: a copy moves {COPY / 1e12:g} TB/s, and Inductor's kernels {INDUCTOR_SHARE:.0%} "
    f"of that; products run at {PRODUCTS / 1e12:g} TFLOP/s and attention at {ATTENTION / 1e12:g}."
)


def row(setting: Setting, llama_width: int | None = None) -> Result:
    """The simulator needs a process of its own."""
    command = [sys.executable, "-m", "simulator", __name__, json.dumps([setting.toy, llama_width])]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True)
    if done.returncode == 77:
        return Result("", notes=["The row was skipped, because the simulator cannot run here."])
    done.check_returncode()
    where, unit, plain, *mixed = json.loads(done.stdout.splitlines()[-1])
    figures = [Figure("The plain step", 1e3 * seconds(plain, 1), " ms")]
    for counts, most in zip(mixed, (None,) if llama_width else GPT2_MOST_BYTES, strict=False):
        name = ", ".join(f"{key}={value}" for key, value in counts["options"].items()) or "Default"
        extra = counts["ours"] + counts["Inductor"] - plain["Inductor"]
        figures.append(
            Figure(
                f"{name}: moved beyond the plain model, per token, channel and site", extra / unit, " B", at_most=most
            )
        )
        for share in OUR_SHARES:
            overhead = 100 * (seconds(counts, share) / seconds(plain, share) - 1)
            figures.append(Figure(f"{name}: overhead with our kernels at {share:.0%} of a copy", overhead, "%"))
    return Result(f"H100, computed: {where}", figures, notes=[ASSUMED])


def seconds(counts: dict[str, Any], share: float) -> float:
    moving = (counts["ours"] / share + counts["Inductor"] / INDUCTOR_SHARE) / COPY
    return moving + counts["products"] / PRODUCTS + counts["attention"] / ATTENTION


def count(launches: Iterable[Any]) -> dict[str, int]:
    """The bytes of our kernels and of Inductor's, and the operations of products and of attention."""
    counts = collections.Counter(dict.fromkeys(("ours", "Inductor", "products", "attention"), 0))
    for name, _, operands in launches:
        if name in ("mm", "addmm"):
            left, right = (operand.shape for operand in operands[-3:-1])
            counts["products"] += 2 * math.prod(left) * right[1]
        elif "attention" in name and not name.startswith("triton"):  # causal: half of 2 products forward, of 5 backward
            counts["attention"] += (5 if "backward" in name else 2) * math.prod(query := operands[0].shape) * query[-2]
        else:
            sizes = [(item.name, item.bytes * (1 + item.name.startswith("in_out"))) for item in operands]
            unread = "streams" if name == "read" and "out" not in dict(sizes) else None  # in single-pass
            counts["ours" if name in OURS else "Inductor"] += sum(size for key, size in sizes if key != unread)
    return counts


def main(toy: bool, llama_width: int | None) -> None:
    from mhc_compile.kernels.triton import verify
    from simulator.device import log, state

    state.execute = state.poison = 0
    mock.patch.object(verify, "confirm").start()  # there are no results to compare
    torch.backends.cuda.enable_flash_sdp(True)
    setting = Setting(torch.device("cuda"), toy)
    if llama_width is None:
        workload, where, unit = contestants.gpt2(setting)
    else:
        layers, shape, width = setting.size((12, (2, 4096), llama_width), (1, (2, 8), 64))
        workload, unit = contestants.llama(setting, layers, shape, width), math.prod(shape) * width * 2 * layers
        where = f"{layers} Llama blocks, bfloat16, {math.prod(shape)} tokens, C = {width}"
    found = []
    for options in (None, *(GPT2_OPTIONS if llama_width is None and not toy else [{}])):
        torch.compiler.reset()
        step = workload.plain() if options is None else workload.ours(**options)
        for _ in range(2):
            log.clear()
            time_step(step)
        found.append({**count(log), "options": options})
    print(json.dumps([where, unit, *found]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
