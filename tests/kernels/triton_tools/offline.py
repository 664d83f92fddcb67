"""Compile a step's launches for a chip that is not there, and read the compiler's reports.

It needs a process without TRITON_INTERPRET:

    python -m tests.kernels.triton_tools.offline '[{"target": "sm_90", "dtype": "bfloat16"}]'

prints one list of reports for each case, as JSON. A case holds the arguments of `compile_step`.
"""

import collections
import functools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from mhc_compile.definition import Rule
from mhc_compile.kernels import triton as path
from mhc_compile.kernels.triton import runtime
from mhc_compile.kernels.triton.launches import cached
from tests.kernels.triton_tools.cases import CHIPS, step_arguments


def compile_step(
    target="sm_90",
    dtype="bfloat16",
    branch=None,
    n=4,
    mixing="sinkhorn",
    tokens=8192,
    width=4096,
    writes=1,
    only=None,
    blends="",
    rule=None,
):
    """(grid, compiled kernel) for each launch of a step, compiled by Triton's own launcher from the real arguments."""
    lanes = 64 if target.startswith("gfx9") else 32
    gpu = GPUTarget("cuda", int(target[3:]), 32) if target.startswith("sm_") else GPUTarget("hip", target, lanes)
    driver = SimpleNamespace(
        get_current_device=lambda: target, get_current_stream=lambda _: 0, get_current_target=lambda: gpu
    )
    triton.runtime.driver.set_active(driver)
    launches = []

    def compile_only(kernel, grid, *arguments, **constants):
        if only is None or kernel.__name__ in only:
            launches.append((grid, kernel.warmup(*arguments, grid=grid, **constants)))

    dtypes = getattr(torch, dtype), getattr(torch, branch or dtype)
    forward, backward = step_arguments(Rule(n, mixing, **rule or {}), tokens, width, writes, *dtypes, blends=blends)
    with mock.patch.multiple(runtime, launch=compile_only, chip=lambda _: CHIPS[target]):
        cached.cache_clear()
        path.forward(*forward)
        path.backward(*backward)
    return launches


@functools.cache
def dump(kernel, *flags):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *flags, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def instructions(kernel):
    """Counts of each opcode in the whole kernel, and in its longest loop."""
    rows = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", dump(kernel, "-sass"))
    jumps = [(re.search(r"0x([0-9a-f]+)", rest), at) for at, opcode, rest in rows if opcode.startswith("BRA")]
    spans = [(int(to[1], 16), int(at, 16)) for to, at in jumps if to]
    first, last = max([(0, 0), *spans], key=lambda span: span[1] - span[0])
    loop = [opcode for at, opcode, _ in rows if first <= int(at, 16) <= last]
    return collections.Counter(opcode for _, opcode, _ in rows), collections.Counter(loop)


def report(grid, kernel, disassemble=False):
    facts = {"name": kernel.name, "hash": kernel.hash, "grid": grid, "shared": kernel.metadata.shared}
    facts["tensor_memory"] = getattr(kernel.metadata, "tmem_size", 0) or 0
    if "cubin" not in kernel.asm:
        keys = ("vgpr_count", "private_segment_fixed_size")
        registers, spills = (re.search(rf"\.{key}:\s+(\d+)", kernel.asm["amdgcn"])[1] for key in keys)
    else:
        registers, spills = re.search(r"REG:(\d+) STACK:(\d+)", dump(kernel, "-res-usage")).groups()
        if disassemble:
            facts["opcodes"], facts["loop"] = instructions(kernel)
    return facts | {"registers": int(registers), "spills": int(spills), "warps": kernel.metadata.num_warps}


def main(cases):
    reports = []
    for case in cases:
        disassemble = case.pop("disassemble", False)
        reports.append([report(*launch, disassemble) for launch in compile_step(**case)])
    print(json.dumps(reports))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
