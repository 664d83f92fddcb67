"""The CPU connection against that of the last release, in two processes that take turns. It needs the git history."""

import contextlib
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.records import Figure, Result
from benchmarks.setting import Setting

RELEASE = "9bbd8a1"
ROOT = Path(__file__).resolve().parents[1]
INSTRUCTION_SETS = ("AVX512", "AVX2", "DEFAULT")

# Each checkout runs this with its own benchmarks package. It prints its peak memory, then a time for each line read.
_WORKER = """
import sys, torch
from benchmarks import contestants
from benchmarks.race import measure_memory, started, time_step
from benchmarks.setting import Setting

torch.set_num_threads(1)
workload = contestants.connection(Setting(torch.device("cpu"), {toy}), {sites}, {tokens}, {width})
ours, stubs = started(workload.ours()), started(workload.stubs())
print(measure_memory(ours, torch.device("cpu")).peak / 2**20, flush=True)
for _ in sys.stdin:
    print(sum(time_step(ours)) - sum(time_step(stubs)), flush=True)
"""


def _take_turns(code: str, folders: list[Path], instructions: str, rounds: int) -> tuple[list[float], np.ndarray]:
    cache = folders[0] / instructions  # Inductor would reuse code that it wrote for other vectors
    environment = os.environ | {"ATEN_CPU_CAPABILITY": instructions.lower(), "TORCHINDUCTOR_CACHE_DIR": str(cache)}
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", code],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    cwd=folder,
                    env=environment,
                )
            )
            for folder in folders
        ]

        def answer(index: int, asks: bool = True) -> float:
            worker = workers[index]
            assert worker.stdin and worker.stdout
            worker.stdin.write(b"\n" * asks)
            return float(worker.stdout.readline())

        peaks, times = [answer(index, asks=False) for index in (0, 1)], np.zeros((rounds, 2))
        for done in range(rounds):
            for index in (done % 2, 1 - done % 2):
                times[done, index] = answer(index)
    return peaks, times


def row(setting: Setting) -> Result:
    (sites, tokens, width), rounds = setting.size(((24, 2048, 512), round(15 * setting.patience)), ((2, 16, 16), 2))
    code = _WORKER.format(toy=setting.toy, sites=sites, tokens=tokens, width=width)
    best = torch.backends.cpu.get_cpu_capability()
    available = INSTRUCTION_SETS[INSTRUCTION_SETS.index(best) if best in INSTRUCTION_SETS else -1 :]
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        for instructions in setting.size(available, available[:1]):
            peaks, times = _take_turns(code, [Path(folder), ROOT], instructions, rounds)
            least = 1.15 if instructions == best else 1
            figures.append(
                Figure.of(f"Speed against {RELEASE}, {instructions}", times[:, 0] / times[:, 1], "×", at_least=least)
            )
            figures.append(Figure.of(f"Ours per site, {instructions}", 1000 * times[:, 1] / sites, " ms"))
    figures += [Figure(f"Peak: {name}", peak, " MiB") for name, peak in zip((RELEASE, "ours"), peaks, strict=True)]
    return Result(f"Connection, float32, {tokens} tokens, C = {width}, {sites} sites, 1 thread", figures, rounds=rounds)
