"""Count a step's memory traffic in the interpreter, for an H100, bfloat16 and 8192 tokens:

    TRITON_INTERPRET=1 python -m tests.kernels.triton_tools.traffic

The interpreter runs 16 tokens and counts how many times over each launch moves each of its tensors. That
is multiplied by the tensor's size in the full launch, so weights and partial sums count at their real size.
Figures are per token, in units of C stream values. `unique` counts an element once per launch and
direction, as if caches were perfect within a launch and cold between launches. `requested` counts every
element of every program's every access.
"""

import functools
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from mhc_compile.definition import Rule
from mhc_compile.kernels import triton as path
from mhc_compile.kernels.triton import runtime
from tests.kernels.triton_tools.cases import step_arguments
from tests.kernels.triton_tools.watch import tensors, watching

TOKENS, SAMPLE = 8192, 16
# Programs that differ only along this axis of the grid fetch the same values again.
REPEATED_ALONG = {("write_project", "weight"): 0, ("write_project", "gates"): 1, ("gradients", "weight"): 1}


class Traffic(NamedTuple):
    name: str
    unique: float
    requested: float


@functools.cache
def count(
    direction,
    width,
    writes=1,
    mixing="sinkhorn",
    dtype=torch.bfloat16,
    tokens=TOKENS,
    blends="",
    single_pass=False,
    static=False,
):
    """The traffic of each launch of the "forward" or "backward" of a site that is `writes` into its block."""

    def run(tokens, device):
        arguments = step_arguments(
            Rule(4, mixing, 1, single_pass, static), tokens, width, writes, dtype, device=device, blends=blends
        )
        getattr(path, direction)(*arguments[direction == "backward"])

    with watching() as sampled:
        run(SAMPLE, "cpu")
    full = []
    with mock.patch.object(runtime, "launch", lambda kernel, grid, *rest, **__: full.append((kernel, grid, rest))):
        run(tokens, "meta")

    rows, unit = [], tokens * width * dtype.itemsize
    for sample, (kernel, grid, arguments) in zip(sampled, full, strict=True):
        unique = requested = 0
        for buffer, (name, tensor) in zip(sample.buffers, tensors(kernel, arguments), strict=True):
            scale = tensor.numel() * tensor.element_size() / max(buffer.size, 1) / unit
            axis = REPEATED_ALONG.get((sample.name, name))
            again = 1 if axis is None else grid[axis] / sample.grid[axis]
            unique += buffer.unique * scale
            requested += buffer.requested * scale * again
        rows.append(Traffic(sample.name, unique, requested))
    return rows


def total(rows):
    return Traffic("total", sum(row.unique for row in rows), sum(row.requested for row in rows))


def block_mean(block, width, **case):
    """The backward, averaged over a block's sites. From three writes to twelve, each adds the same."""
    one, two, three, twelve = (
        np.array(total(count("backward", width, writes, **case))[1:]) for writes in (1, 2, 3, 12)
    )
    sites = [one, two, *np.linspace(three, twelve, 10)]
    return Traffic("mean", *sum(sites[:block]) / block)


def main(width=4096):
    def show(title, rows):
        print(f"{title:24}", *(f"{row.name} {row.unique:.2f} ({row.requested:.2f})" for row in rows), sep="  ")

    for case in ({}, {"single_pass": True}, {"static": True}):
        print(f"C = {width}, {case}: unique (requested)")
        for direction, writes in (("forward", 1), *(("backward", writes) for writes in (1, 2, 3, 12))):
            rows = count(direction, width, writes, **case)
            show(f"{direction}, writes = {writes}", [*rows, total(rows)])
        for block in (2, 8, 12):
            show(f"backward, block of {block}", [block_mean(block, width, **case)])


if __name__ == "__main__":
    main()
