"""``python -m benchmarks.gpu``: the GPU tests, the tile search and the benchmarks, within a time limit.

Each stage is a process of its own, which is stopped when its share of the time is up. Time that a stage leaves
passes to the later ones. The benchmarks store each row as it ends, and run those with targets first.
"""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
import typer

ROOT = Path(__file__).resolve().parents[1]
TESTS = ("-m", "gpu", "tests/gpu", "tests/kernels/test_triton.py")
GPU_ROWS = ("gpu-connection", "gpu-llama-4096", "gpu-single-pass", "gpu-llama-7168")
PASSED, FAILED, LATE = "passed", "failed", "ran out of time"


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: list[str]  # of python -m
    ends_by: float  # as a share of the whole time


def stages(toy: bool, output: Path) -> list[Stage]:
    workers = min(8, (os.cpu_count() or 1) // 2)
    parallel = ["-n", str(workers)] if workers > 1 and importlib.util.find_spec("xdist") else []
    size = ["--toy"] if toy else []
    benchmarks = ["benchmarks", *size, "--output", str(output), *GPU_ROWS]
    more = ["autocast-step"] if toy else ["autocast", "autocast-step", "targets", "peers"]
    return [
        Stage("tests", ["pytest", "-q", *parallel, *TESTS], 0.28),
        Stage("tile search", ["benchmarks.tiles", *size, "--output", str(output / "tiles.json")], 0.48),
        Stage("benchmarks", [*benchmarks, *more], 0.97),
        Stage("summary", [*benchmarks, *more, "--show"], 1.0),
    ]


def run(stage: Stage, seconds: float) -> str:
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", *stage.arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return FAILED if process.wait(max(0.0, seconds)) else PASSED
        except subprocess.TimeoutExpired:
            return LATE
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its own group, with its workers and compilers


def main(
    toy: Annotated[bool, typer.Option("--toy", help="Run the stages at tiny sizes on the CPU.")] = False,
    minutes: Annotated[float, typer.Option(min=0, help="The time for all stages together.")] = 9.75,
    output: Annotated[Path | None, typer.Option(help="By default results/cuda or results/toy.")] = None,
) -> None:
    """Run the GPU tests, the tile search and the benchmarks. It needs no network and no installed package."""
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
    if FAILED in outcomes.values() or outcomes["tests"] == LATE:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
