"""Everything against everything: the connection alone and a whole GPT step, and both under autocast."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from benchmarks import contestants
from benchmarks.contestants import EAGER, OURS, PLAIN, STUBS, Build, Workload
from benchmarks.peers import BY_HAND, PEERS
from benchmarks.race import COPY, Race, copy_bytes, copying, race, started
from benchmarks.records import Result
from benchmarks.setting import Setting
from mhc_compile.tools.measure.timing import Estimate

WIDTHS = (256, 1024, 4096, 7168)
FLOOR = 10 + 15  # values moved per token, site and channel, forward and backward, if a token's row stays on chip


@functools.cache
def start_inductor(setting: Setting) -> None:
    """Pay what a process or a machine pays only once: imports, probing the compiler, building our CPU kernels."""
    small = contestants.gpt(setting, 1, (2, 8), 64)
    started(small.plain())
    started(small.ours())


def _everyone(workload: Workload) -> dict[str, Build]:
    peers = {name: functools.partial(workload.peer, name) for name in PEERS}
    return {PLAIN: workload.plain, OURS: workload.ours, **peers, EAGER: workload.eager}


def _precisions(workload: Workload) -> dict[str, Build]:
    narrow = functools.partial(workload.ours, stream_dtype=torch.bfloat16)
    return {PLAIN: workload.plain, OURS: workload.ours, "ours, bfloat16 streams": narrow}


def _run(setting: Setting, builds: Mapping[str, Build]) -> Race:
    compiles = setting.size([PLAIN, OURS, BY_HAND], [OURS]) if BY_HAND in builds else []
    if compiles:
        start_inductor(setting)
    optional = set(PEERS) - {BY_HAND}
    return race(setting, builds, 3 if setting.on_gpu else 10, 5, optional, compiles, with_memory=True)


def _result(where: str, run: Race, sites: int = 1, floor: np.ndarray | None = None) -> Result:
    """Where the stubs ran, times are net of theirs."""
    times = {name: (spent - run.times.get(STUBS, 0)) / sites for name, spent in run.times.items()}
    lines: dict[str, dict[str, Any]] = {}
    for name in (name for name in times if name not in (STUBS, COPY)):
        total = times[name].sum(1)
        forward, backward = 1000 * np.median(times[name], 0)
        lines[name] = {
            "forward_ms": forward,
            "backward_ms": backward,
            "total_ms": Estimate.of(1000 * total).median,
            "spread_ms": Estimate.of(1000 * total).spread,
            "over_ours": np.median(total / times[OURS].sum(1)),
            "over_floor": None if floor is None or name == PLAIN else np.median(total / floor),
            "peak_mib": run.memory[name].peak / 2**20,
            "cold_compile_s": run.cold.get(name),
            "warm_compile_s": run.warm.get(name),
        }
    return Result(where, contestants=lines, rounds=len(times[OURS]), notes=run.notes)


def _connection_size(setting: Setting, width: int) -> tuple[int, int, int]:
    """Sites, tokens and width. On the CPU wide streams get fewer tokens, or the eager peers would take minutes."""
    tokens = 8192 if setting.on_gpu else min(2048, (1 << 21) // width // 256 * 256)
    return setting.size((8, tokens, width), (2, 16, width // 64))


def connection(setting: Setting, width: int) -> Result:
    sites, tokens, width = _connection_size(setting, width)
    workload = contestants.connection(setting, sites, tokens, width)
    run = _run(setting, _everyone(workload) | {STUBS: workload.stubs, COPY: lambda: copying(setting)})
    rate = copy_bytes(setting) / run.total(COPY)
    where = f"The connection alone, per site: {setting.dtype}, {tokens} tokens, C = {width}, {sites} sites"
    result = _result(where, run, sites, FLOOR * tokens * width * setting.dtype.itemsize / rate)
    note = f"The floor is {FLOOR}C per token and site at the copy bandwidth, {np.median(rate) / 1e9:.1f} GB/s."
    return replace(result, width=width, notes=[note, *result.notes])


def _gpt(setting: Setting, autocast: bool = False) -> tuple[Workload, str]:
    layers, shape, width = setting.size((4, (4, 2048), 2048) if setting.on_gpu else (4, (4, 256), 512), (1, (2, 8), 16))
    workload = contestants.gpt(setting, layers, shape, width, as_stack=True, autocast=autocast)
    return workload, f"{shape[0] * shape[1]} tokens, C = {width}, {layers} layers"


def step(setting: Setting) -> Result:
    workload, size = _gpt(setting)
    return _result(f"A GPT step: {setting.dtype}, {size}", _run(setting, _everyone(workload)))


def autocast_connection(setting: Setting) -> Result:
    sites, tokens, width = _connection_size(setting, 4096 if setting.on_gpu else 1024)
    workload = contestants.connection(setting, sites, tokens, width, autocast=True)
    where = f"The connection alone under autocast, per site: {tokens} tokens, C = {width}, {sites} sites"
    return _result(where, _run(setting, _precisions(workload) | {STUBS: workload.stubs}), sites)


def autocast_step(setting: Setting) -> Result:
    workload, size = _gpt(setting, autocast=True)
    return _result(f"A GPT step under autocast: {size}", _run(setting, _precisions(workload)))
