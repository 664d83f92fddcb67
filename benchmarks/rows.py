"""The list of benchmarks, and running one of them into the results folder."""

import gc
import json
import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import comparisons, eager, everyday, release, targets, traffic, triton_host, wired
from benchmarks.records import Result, median
from benchmarks.setting import Setting
from mhc_compile.compat import dynamo


@dataclass(frozen=True)
class Row:
    run: Callable[[Setting], Result]
    group: str
    device: str | None = None  # the only kind that it runs on unless it is named


ROWS = {
    "cpu-connection-1": Row(partial(targets.cpu_connection, threads=1), "targets", "cpu"),
    "cpu-connection-2": Row(partial(targets.cpu_connection, threads=2), "targets", "cpu"),
    "cpu-connection-7168": Row(partial(targets.cpu_connection, threads=2, wide=True), "targets", "cpu"),
    "cpu-floor": Row(targets.cpu_floor, "targets", "cpu"),
    "cpu-release": Row(release.row, "targets", "cpu"),
    "cpu-step": Row(targets.cpu_step, "targets", "cpu"),
    "cpu-scaling": Row(targets.cpu_scaling, "targets", "cpu"),
    "cpu-decode": Row(targets.cpu_decode, "targets", "cpu"),
    "cpu-host": Row(targets.cpu_host, "targets", "cpu"),
    "cpu-variants": Row(targets.cpu_variants, "targets", "cpu"),
    "cpu-blended-step": Row(targets.cpu_blended_step, "targets", "cpu"),
    "cpu-eager-step": Row(eager.step, "targets", "cpu"),
    "cpu-generate": Row(eager.generation, "targets", "cpu"),
    "cpu-eager-memory": Row(eager.memory, "targets", "cpu"),
    **{f"cpu-{name}": Row(run, "targets", "cpu") for name, run in everyday.ROWS.items()},
    "triton-host": Row(triton_host.row, "targets", "cpu"),
    "gpu-gpt2": Row(targets.gpu_gpt2, "targets", "cuda"),
    "gpu-gpt2-bfloat16": Row(partial(targets.gpu_gpt2, stream_dtype="bfloat16"), "targets", "cuda"),
    "gpu-connection": Row(targets.gpu_connection, "targets", "cuda"),
    "gpu-llama-4096": Row(partial(targets.gpu_llama, width=4096, most=10), "targets", "cuda"),
    "gpu-single-pass": Row(
        partial(targets.gpu_llama, width=4096, most=6.7, single_pass=True, recompute=2), "targets", "cuda"
    ),
    "gpu-llama-7168": Row(partial(targets.gpu_llama, width=7168, most=6.7), "targets", "cuda"),
    "spelled": Row(wired.spelled, "targets"),
    "layer": Row(wired.layer, "targets"),
    "mixings": Row(wired.mixings, "targets"),
    "memory": Row(targets.memory, "targets"),
    "memory-blocks": Row(targets.memory_blocks, "targets"),
    "compile": Row(partial(targets.compile_time, most=1.3), "targets"),
    "compile-plain-path": Row(partial(targets.compile_time, most=2, kernels="reference"), "targets"),
    **{f"width-{width}": Row(partial(comparisons.connection, width=width), "peers") for width in comparisons.WIDTHS},
    "step": Row(comparisons.step, "peers"),
    "autocast": Row(comparisons.autocast_connection, "peers"),
    "autocast-step": Row(comparisons.autocast_step, "peers", "cuda"),  # most CPUs have no fast bfloat16 products
    "computed-gpt2": Row(traffic.row, "computed", "cpu"),
    **{
        f"computed-llama-{width}": Row(partial(traffic.row, llama_width=width), "computed", "cpu")
        for width in (2048, 4096, 7168)
    },
}
GROUPS = ("targets", "peers", "computed")  # the last runs only when it is named
REPEATS = (
    "cpu-connection-2",
    "cpu-connection-7168",
    "gpu-gpt2-bfloat16",
    "gpu-single-pass",
    "gpu-llama-7168",
    "compile-plain-path",
    "width-1024",
    "width-4096",
    "computed-llama-2048",
    "computed-llama-7168",
)  # the code of other rows


def _belongs(name: str, setting: Setting) -> bool:
    return name not in REPEATS if setting.toy else ROWS[name].device in (None, setting.device.type)


def select(names: Sequence[str], setting: Setting) -> list[str]:
    """The rows that names and groups stand for. A group has those for the device, or at toy size one of a kind."""
    chosen = []
    for name in names or GROUPS[:-1]:
        members = [key for key, row in ROWS.items() if row.group == name]
        chosen += [key for key in members if _belongs(key, setting)]
        chosen += [] if members else [name]
    return list(dict.fromkeys(chosen))


def run(name: str, setting: Setting, folder: Path) -> dict[str, Any]:
    """Run a row, and store it as ``name.json``. A row that needs an absent package is skipped with a note."""
    torch.compiler.reset()
    gc.collect()
    torch.manual_seed(0)
    start = time.perf_counter()
    try:
        with dynamo.no_recompile_limit():
            result = ROWS[name].run(setting)
    except ModuleNotFoundError as error:
        result = Result(name, notes=[f"{name} was skipped: {error}"])
    return _store({"name": name, **asdict(result), "seconds": time.perf_counter() - start, **setting.machine()}, folder)


def run_apart(name: str, setting: Setting, folder: Path, processes: int) -> dict[str, Any]:
    """Run a row in so many processes, one after another, and store the median of each of its numbers."""
    records = []
    for _ in range(processes):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            records.append(process.submit(run, name, setting, folder).result())
    return _store(median(records) | {"processes": processes}, folder)


def _store(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{record['name']}.json").write_text(json.dumps(record, indent=2))
    return record


def stored(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for name in ROWS if (path := folder / f"{name}.json").exists()]
