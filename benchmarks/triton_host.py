"""What the Triton path costs the host: compiling at the first step, and Python at every step.

It needs no GPU. The kernels are compiled for an H100, and Triton's real launcher hands them to ``idle_driver.c``.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.records import Figure, Result
from benchmarks.setting import Setting
from mhc_compile.definition import Rule

WIDTH = 4096


def row(setting: Setting) -> Result:
    block, rounds = setting.size((12, 500), (1, 2))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        source = Path(__file__).with_name("idle_driver.c")
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True)
        library.with_suffix("").symlink_to(library)
        environment = os.environ | {"TRITON_LIBCUDA_PATH": folder, "TRITON_CACHE_DIR": folder, "TRITON_INTERPRET": "0"}
        command = [sys.executable, "-m", __name__, str(library), str(block), str(rounds)]
        output = subprocess.check_output(command, env=environment, cwd=source.parents[1])
    first, *later = json.loads(output)
    times = 1e6 * np.array(later) / block
    figures = [
        Figure("Compiling at the first step", sum(first), " s", at_most=10),
        Figure.of("Host time per site", times.sum(1), " µs", at_most=170),
        Figure.of("Of that, forward", times[:, 0], " µs"),
    ]
    return Result(f"Triton on an idle driver, bfloat16, C = {WIDTH}, a block of {block}", figures, rounds=rounds)


def _use_idle_driver(library: str) -> None:
    ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    from mhc_compile.kernels.triton import runtime, verify

    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    mock.patch.object(runtime, "require").start()  # the tensors are on the CPU
    mock.patch.object(verify, "confirm").start()  # and nothing runs


def _step(streams: torch.Tensor, branch: torch.Tensor, mixer: list[torch.Tensor], sites: int) -> list[float]:
    """The seconds that a chain's ops take forward and backward, called as a compiled graph calls them."""
    how, forward, backward = (Rule().text, "triton"), torch.ops.mhc.forward.directly, torch.ops.mhc.backward.directly
    start = time.perf_counter()
    read, gates, statistics = forward([streams, *mixer], *how)
    for _ in range(sites):
        streams, read, gates, statistics = forward([streams, *mixer, branch, gates], *how)
    middle = time.perf_counter()
    seeds: list[Any] = [None, read, None]
    for writes in reversed(range(sites + 1)):
        backward([*mixer, statistics, streams, *[branch, gates] * writes], *seeds, *how)
        seeds = [streams, read, gates]
    return [middle - start, time.perf_counter() - middle]


def main(library: str, block: str, rounds: str) -> None:
    _use_idle_driver(library)
    mixer = [torch.zeros(24, 4 * WIDTH), torch.zeros(24), torch.zeros(3)]
    streams = torch.zeros(1, 4, WIDTH, dtype=torch.bfloat16)
    print(json.dumps([_step(streams, streams[:, 0].clone(), mixer, int(block)) for _ in range(1 + int(rounds))]))


if __name__ == "__main__":
    main(*sys.argv[1:])
