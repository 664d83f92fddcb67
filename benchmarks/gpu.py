"""``python -m benchmarks.gpu``: a first visit to a GPU, within a time limit.

Each stage is a process of its own, which is stopped when its share of the time is up. Time that a stage leaves
passes to the later ones. What most people run comes first: float32 streams under autocast, at width 768.
"""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import torch
import typer

import simulator

ROOT = Path(__file__).resolve().parents[1]
TESTS = ("-m", "gpu", "tests/gpu")
GPU_ROWS = ("gpu-gpt2", "gpu-gpt2-bfloat16", "gpu-connection", "gpu-llama-4096", "gpu-single-pass", "gpu-llama-7168")
PASSED, FAILED, LATE = "passed", "failed", "ran out of time"


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: list[str]  # of python -m
    ends_by: float  # as a share of the whole time
    environment: dict[str, str] = field(default_factory=dict)


def stages(toy: bool, output: Path) -> list[Stage]:
    on_gpu = torch.cuda.is_available()
    workers = min(8, (os.cpu_count() or 1) // 2)
    parallel = ["-n", str(workers)] if workers > 1 and importlib.util.find_spec("xdist") and not toy else []
    device = ["--device", "cuda" if on_gpu else "cpu"]
    check = ["mhc_compile.cli", "check", *device, *(["--width", "16", "--tokens", "4"] if toy else [])]
    benchmarks = ["benchmarks", *device, *(["--toy"] if toy else []), "--output", str(output)]
    first, *later = *GPU_ROWS, "autocast", *(["autocast-step"] if toy else ["autocast-step", "targets", "peers"])
    planned = [
        Stage("check", check, 0.15),
        Stage("GPT-2", [*benchmarks, first], 0.4),
        Stage("tests", ["pytest", "-q", *parallel, *TESTS], 0.6),
        Stage("tuning", [*check, "--tune"], 0.75, {"MHC_CACHE_DIR": str(output / "tuned")}),  # no other run reads it
        Stage("benchmarks", [*benchmarks, *later], 0.98),
        Stage("summary", [*benchmarks, first, *later, "--show"], 1.0),
    ]
    return [stage for stage in planned if on_gpu or stage.name != "tuning"]


def run(stage: Stage, seconds: float) -> str:
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | stage.environment
    command = [sys.executable, "-m", *(["simulator"] if simulator.is_running() else []), *stage.arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return FAILED if process.wait(max(0.0, seconds)) else PASSED
        except subprocess.TimeoutExpired:
            return LATE
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its own group, with its workers and compilers


def main(
    toy: Annotated[
        bool, typer.Option("--toy", help="Run the stages at tiny sizes; without a GPU, on the CPU.")
    ] = False,
    minutes: Annotated[float, typer.Option(min=0, help="The time for all stages together.")] = 9.75,
    output: Annotated[Path | None, typer.Option(help="By default results/cuda or results/toy.")] = None,
) -> None:
    """Run the check, the GPU tests, the tile search and the benchmarks. It needs no network and no installation."""
    if not toy and not torch.cuda.is_available():
        raise SystemExit("There is no GPU here. --toy runs the same stages on the CPU.")
    folder = output.resolve() if output else ROOT / "results" / ("toy" if toy else "cuda")
    start, outcomes = time.monotonic(), {}
    for stage in stages(toy, folder):
        print(f"== {stage.name}", flush=True)
        outcomes[stage.name] = run(stage, start + 60 * minutes * stage.ends_by - time.monotonic())
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    if LATE in outcomes.values():
        print("--minutes gives more time, and python -m benchmarks NAME runs a missing row.")
    if FAILED in outcomes.values() or LATE in (outcomes["check"], outcomes["tests"]):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
